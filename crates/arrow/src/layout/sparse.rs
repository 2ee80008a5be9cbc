//! Rows that list their nonzero cells, and Spark's vectors and matrices, each row of which may or may not.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, PrimitiveArray, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float64Type, Int64Type};
use kronfusion_core::{MAX_CELLS, Samples, Shape, ensure};

use super::{Emit, Found, Lists, list_sizes};
use crate::{Error, Result, numbers};

/// Spark's `type` of a sparse row. A dense one has 1.
const SPARSE: i64 = 0;

/// A member that is a list of numbers in each row.
struct Member<'a, T: ArrowPrimitiveType> {
    array: &'a ArrayRef,
    lists: Lists<'a>,
    values: PrimitiveArray<T>,
}

impl<'a, T: ArrowPrimitiveType> Member<'a, T> {
    fn new(members: &'a StructArray, name: &str) -> Result<Self> {
        let array = &members[name];
        let lists =
            Lists::of(array).ok_or_else(|| Error::input(format!("its member {name} is not a list")))?;
        Ok(Self { array, values: cast(lists.values, &T::DATA_TYPE)?.as_primitive().clone(), lists })
    }

    /// `None` if the list or one of its items is null.
    fn get(&self, row: usize) -> Option<&[T::Native]> {
        let Range { start, end } = self.lists.items(row..row + 1);
        let whole = self.array.is_valid(row)
            && self.values.nulls().is_none_or(|valid| valid.slice(start, end - start).null_count() == 0);
        whole.then(|| &self.values.values()[start..end])
    }

    fn require(&self, row: usize) -> Result<&[T::Native]> {
        self.get(row).ok_or_else(|| Error::input("a sparse sample has null indices or a null shape"))
    }
}

fn integers(members: &StructArray, name: &str) -> Result<Int64Array> {
    Ok(cast(&members[name], &DataType::Int64)?.as_primitive().clone())
}

/// Dense rows, gathered into runs of one shape.
struct Dense {
    shape: Option<Shape>,
    values: Vec<f64>,
    first: usize,
}

impl Dense {
    /// Room for the next row, all zeros.
    fn next(&mut self, shape: &Shape) -> &mut [f64] {
        let start = self.values.len();
        self.values.resize(start + shape.cells(), 0.0);
        &mut self.values[start..]
    }
}

/// Reads each row by asking for its shape, and then for its cells, given its `values`.
fn densify(
    members: &StructArray,
    shape_of: impl Fn(usize, &[f64]) -> Result<Shape>,
    fill: impl Fn(usize, &[f64], &mut [f64]) -> Result<()>,
    emit: Emit<'_>,
) -> Result<()> {
    let stored = Member::<Float64Type>::new(members, "values")?;
    let rounding = numbers::rounding(list_sizes(stored.array.data_type()).1);
    let (mut dense, mut total) = (Dense { shape: None, values: Vec::new(), first: 0 }, 0usize);
    for row in 0..=members.len() {
        let values = (row < members.len()).then(|| stored.get(row)).flatten();
        let shape = values.map(|values| shape_of(row, values)).transpose().map_err(|error| error.at(row))?;
        if shape != dense.shape {
            let run =
                std::mem::replace(&mut dense, Dense { shape: shape.clone(), values: Vec::new(), first: row });
            if let Some(shape) = run.shape {
                emit(Found::Samples(run.first, Samples::new(shape, run.values)?.with_rounding(rounding)))?;
            }
        }
        match values.zip(shape) {
            Some((values, shape)) => {
                total += shape.cells();
                ensure!(
                    total <= MAX_CELLS / 4,
                    Input,
                    "sparse samples of shape {shape} are too large to make dense in batches of this size"
                );
                fill(row, values, dense.next(&shape)).map_err(|error| error.at(row))?;
            }
            None if row < members.len() => emit(Found::Hole(row))?,
            None => {}
        }
    }
    Ok(())
}

/// Puts values at flat positions, which must all differ.
fn place(positions: impl Iterator<Item = i64>, values: &[f64], cells: &mut [f64]) -> Result<()> {
    let mut positions: Vec<i64> = positions.collect();
    let (listed, count) = (positions.len(), values.len());
    ensure!(listed == count, Input, "a sparse sample has {listed} indices for {count} values");
    for (&position, &value) in positions.iter().zip(values) {
        let size = cells.len();
        let cell = usize::try_from(position).ok().and_then(|position| cells.get_mut(position));
        *cell.ok_or_else(|| {
            Error::input(format!("a sparse sample has an index outside its {size} cells"))
        })? = value;
    }
    positions.sort_unstable();
    ensure!(
        positions.windows(2).all(|pair| pair[0] != pair[1]),
        Input,
        "a sparse sample lists one cell twice"
    );
    Ok(())
}

/// Reads `values` at flat `indices`, which are differences from the one before if `steps`.
pub(super) fn read_indexed(
    array: &ArrayRef,
    shape: Option<&Shape>,
    steps: bool,
    emit: Emit<'_>,
) -> Result<()> {
    let members = array.as_struct();
    let indices = Member::<Int64Type>::new(members, "indices")?;
    let shapes =
        members.column_by_name("shape").map(|_| Member::<Int64Type>::new(members, "shape")).transpose()?;
    let shape_of = |row: usize, _: &[f64]| match (&shapes, shape) {
        (Some(shapes), _) => Ok(Shape::new(shapes.require(row)?.iter().copied())?),
        (None, Some(shape)) => Ok(shape.flattened()),
        (None, None) => Err(Error::input("its sparse samples have no shape")),
    };
    let fill = |row: usize, values: &[f64], cells: &mut [f64]| {
        let positions = indices.require(row)?.iter().scan(0i64, |last, &index| {
            *last = if steps { last.saturating_add(index) } else { index };
            Some(*last)
        });
        place(positions, values, cells)
    };
    densify(members, shape_of, fill, emit)
}

pub(super) fn read_vectors(array: &ArrayRef, shape: Option<&Shape>, emit: Emit<'_>) -> Result<()> {
    let members = array.as_struct();
    let (kinds, sizes, indices) = (
        integers(members, "type")?,
        integers(members, "size")?,
        Member::<Int64Type>::new(members, "indices")?,
    );
    let shape_of = |row: usize, values: &[f64]| {
        let flat =
            Shape::new([if kinds.value(row) == SPARSE { sizes.value(row) } else { values.len() as i64 }])?;
        shape.iter().try_for_each(|shape| super::check_fit(&flat, shape, |_, _| false))?;
        Ok(flat)
    };
    let fill = |row: usize, values: &[f64], cells: &mut [f64]| match kinds.value(row) {
        SPARSE => place(indices.require(row)?.iter().copied(), values, cells),
        _ => {
            cells.copy_from_slice(values);
            Ok(())
        }
    };
    densify(members, shape_of, fill, emit)
}

/// Dense matrices are column-major and sparse ones compress their columns. `isTransposed` makes both by rows.
pub(super) fn read_matrices(array: &ArrayRef, emit: Emit<'_>) -> Result<()> {
    let members = array.as_struct();
    let [kinds, heights, widths, transposed] =
        ["type", "numRows", "numCols", "isTransposed"].map(|name| integers(members, name));
    let (kinds, heights, widths, transposed) = (kinds?, heights?, widths?, transposed?);
    let (starts, indices) =
        (Member::<Int64Type>::new(members, "colPtrs")?, Member::<Int64Type>::new(members, "rowIndices")?);
    let fill = |row: usize, values: &[f64], cells: &mut [f64]| {
        let (height, width, by_rows) = (heights.value(row), widths.value(row), transposed.value(row) != 0);
        let (lines, length) = if by_rows { (height, width) } else { (width, height) };
        let position = |line: i64, index: i64| match index {
            _ if !(0..length).contains(&index) => -1,
            _ if by_rows => line * width + index,
            _ => index * width + line,
        };
        if kinds.value(row) != SPARSE {
            let (has, needs) = (values.len(), cells.len());
            ensure!(has == needs, Input, "a {height}x{width} matrix has {has} values, not {needs}");
            (0..)
                .zip(values)
                .for_each(|(at, &value)| cells[position(at / length, at % length) as usize] = value);
            return Ok(());
        }
        let (starts, indices) = (starts.require(row)?, indices.require(row)?);
        let sound = starts.len() as i64 == lines + 1
            && starts.is_sorted()
            && (starts[0], starts[lines as usize]) == (0, indices.len() as i64);
        ensure!(sound, Input, "the colPtrs of a sparse matrix do not fit its shape and indices");
        let of_line = |(line, ends): (i64, &[i64])| {
            indices[ends[0] as usize..ends[1] as usize].iter().map(move |&index| position(line, index))
        };
        place((0..).zip(starts.windows(2)).flat_map(of_line), values, cells)
    };
    densify(members, |row, _| Ok(Shape::new([heights.value(row), widths.value(row)])?), fill, emit)
}
