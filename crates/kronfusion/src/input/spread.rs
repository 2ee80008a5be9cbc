//! From tensors back to the rows and columns that their table had.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, UInt64Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::error::Result;
use itertools::Itertools;
use kronfusion_arrow::tensor;
use kronfusion_core::{Axes, Shape, Width};

/// Which modes of a sample are rows of its table, and which columns have its cells. The rows are the first modes.
#[derive(Debug, Clone)]
pub(crate) struct Spread {
    /// The name and the values of each index column.
    indices: Vec<(String, ArrayRef)>,
    columns: Vec<String>,
    /// The axes of all the cells, if the table tells them.
    axes: Option<Axes>,
    is_whole: bool,
}

/// A field with its values.
pub(crate) type Named = (FieldRef, ArrayRef);

impl Spread {
    /// A sample in one row of one column.
    pub fn whole(column: &str) -> Self {
        Self { indices: Vec::new(), columns: vec![column.into()], axes: None, is_whole: true }
    }

    pub fn over(indices: Vec<(String, ArrayRef)>, columns: Vec<String>, axes: Option<Axes>) -> Self {
        Self { indices, columns, axes, is_whole: false }
    }

    /// The columns of the table, from `tensors` of a fixed shape and the `others` that each sample has.
    pub fn apply(
        &self,
        mut others: Vec<Named>,
        (field, tensors): Named,
        shape: &Shape,
    ) -> Result<Vec<Named>> {
        if self.is_whole {
            others.push((Arc::new(field.as_ref().clone().with_name(&self.columns[0])), tensors));
            return Ok(others);
        }
        let rows: usize = self.indices.iter().map(|(_, levels)| levels.len()).product();
        let (tensors, width) = (tensors.as_fixed_size_list(), shape.cells() / rows / self.columns.len());
        let each_row = |at: &dyn Fn(usize) -> usize| {
            UInt64Array::from_iter_values((0..tensors.len() * rows).map(|row| at(row) as u64))
        };
        for (_, values) in &mut others {
            *values = take(values, &each_row(&|row| row / rows), None)?;
        }
        let mut stride = rows;
        for (name, levels) in &self.indices {
            stride /= levels.len();
            let values = take(levels, &each_row(&|row| row / stride % levels.len()), None)?;
            others.push((Field::new(name, levels.data_type().clone(), true).into(), values));
        }
        let sizes = self.axes.as_ref().map_or(shape, Axes::shape).sizes();
        let inner = Shape::new(sizes.iter().copied().skip(self.indices.len() + 1))
            .ok()
            .filter(|_| width > 1)
            .map(Axes::from);
        for (column, name) in self.columns.iter().enumerate() {
            let starts = (0..tensors.len() * rows).map(|row| (row * self.columns.len() + column) * width);
            let places = starts.flat_map(|start| start..start + width).map(|at| at as u64).collect_vec();
            let cells = take(tensors.values(), &UInt64Array::from(places), None)?;
            let field = inner.as_ref().map_or_else(
                || Field::new(name, DataType::Float64, true),
                |inner| tensor::field(name, Some(inner), Width::F64),
            );
            let values = match field.data_type() {
                DataType::FixedSizeList(item, size) => {
                    Arc::new(FixedSizeListArray::try_new(Arc::clone(item), *size, cells, None)?)
                }
                _ => cells,
            };
            others.push((field.into(), values));
        }
        Ok(others)
    }
}
