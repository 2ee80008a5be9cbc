//! Samples in one buffer, in any memory order, as NumPy holds them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, FixedSizeListArray, PrimitiveArray, downcast_primitive_array};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Field, FieldRef};
use itertools::Itertools;
use kronfusion_core::{Axes, ensure};

use crate::{Error, Result, Tag, is_number};

/// Gives the samples of an array as a tensor column, some rows at a time.
#[derive(Debug)]
pub struct Strided {
    values: ArrayRef,
    axes: Axes,
    /// From one sample to the next, in values.
    step: usize,
    /// Where each cell is within a sample, unless the whole array is row-major.
    cells: Option<Vec<usize>>,
}

impl Strided {
    /// `rows` samples in `values`. `strides` has the step between samples and then that of each mode, in values.
    pub fn new(values: ArrayRef, rows: usize, axes: Axes, strides: &[usize]) -> Result<Self> {
        let (shape, data_type) = (axes.shape(), values.data_type());
        ensure!(
            is_number(data_type) && data_type.is_primitive(),
            Input,
            "the cells are of type {data_type}, not numbers"
        );
        let sizes = [&[rows], shape.sizes()].concat();
        let reach =
            sizes.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1).saturating_mul(*stride));
        let inside = rows == 0 || reach.fold(0, usize::saturating_add) < values.len();
        ensure!(
            inside && strides.len() == sizes.len(),
            Input,
            "the strides of an array do not fit its values"
        );
        let row_major = [shape.cells()].into_iter().chain((0..shape.order()).map(|mode| shape.stride(mode)));
        let packed = itertools::izip!(&sizes, strides, row_major)
            .all(|(&size, &found, usual)| size <= 1 || found == usual);
        let cells = (!packed).then(|| shape.positions(&strides[1..]));
        Ok(Self { values, axes, step: strides[0], cells })
    }

    /// Whether reading it makes a copy.
    pub fn copies(&self) -> bool {
        self.cells.is_some()
    }

    fn item(&self) -> FieldRef {
        Field::new_list_field(self.values.data_type().clone(), true).into()
    }

    /// The field of the column, which keeps the type of the values.
    pub fn field(&self, name: &str) -> Field {
        let data_type = DataType::FixedSizeList(self.item(), self.axes.shape().cells() as i32);
        Field::new(name, data_type, true).with_metadata(Tag::metadata(&self.axes))
    }

    /// Some rows of the column.
    pub fn read(&self, rows: Range<usize>) -> Result<ArrayRef> {
        let (values, p) = (self.values.as_ref(), self.axes.shape().cells());
        let values: ArrayRef = match &self.cells {
            None => values.slice(rows.start * p, rows.len() * p),
            Some(cells) => downcast_primitive_array!(
                values => Arc::new(gather(values, &rows.map(|row| row * self.step).collect_vec(), cells)),
                other => return Err(Error::input(format!("the cells are of type {other}, not numbers")))
            ),
        };
        Ok(Arc::new(FixedSizeListArray::try_new(self.item(), p as i32, values, None)?))
    }
}

fn gather<T: ArrowPrimitiveType>(
    values: &PrimitiveArray<T>,
    starts: &[usize],
    cells: &[usize],
) -> PrimitiveArray<T> {
    // A few cells of all rows at a time, so that a column-major array is read along its cache lines.
    const BLOCK: usize = 8;
    let (from, mut to) = (&values.values()[..], vec![T::default_value(); starts.len() * cells.len()]);
    for (block, places) in cells.chunks(BLOCK).enumerate() {
        for (sample, start) in to.chunks_exact_mut(cells.len()).zip(starts) {
            sample[block * BLOCK..].iter_mut().zip(places).for_each(|(cell, at)| *cell = from[start + at]);
        }
    }
    PrimitiveArray::new(to.into(), None).with_data_type(values.data_type().clone())
}
