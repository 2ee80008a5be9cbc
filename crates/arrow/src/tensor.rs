//! Making tensor columns.
//!
//! A column is an `arrow.fixed_shape_tensor` where its shape is known in advance, and otherwise a struct of
//! flat `data` and its `shape`.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, FixedSizeListArray, Int64Array, LargeListArray, ListArray, StructArray, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use itertools::Itertools;
use kronfusion_core::{Axes, Shape, Width};

use crate::tag::ROUNDING_KEY;
use crate::{Error, Hints, Layout, Result, Tag, Tensors, numbers};

fn item(width: Width) -> FieldRef {
    Arc::new(Field::new_list_field(
        if width == Width::F32 { DataType::Float32 } else { DataType::Float64 },
        true,
    ))
}

fn members(width: Width) -> Fields {
    let shape = Field::new("shape", DataType::new_list(DataType::Int64, true), true);
    vec![Field::new("data", DataType::LargeList(item(width)), true), shape].into()
}

/// The field of a tensor column, which has a fixed shape if `axes` are known.
pub fn field(name: &str, axes: Option<&Axes>, width: Width) -> Field {
    match axes {
        Some(axes) => {
            let data_type = DataType::FixedSizeList(item(width), axes.shape().cells() as i32);
            Field::new(name, data_type, true).with_metadata(Tag::metadata(axes))
        }
        None => Field::new(name, DataType::Struct(members(width)), true),
    }
}

/// Records the values' relative rounding error, if it is larger than the type of the field suggests.
pub fn with_rounding(mut field: Field, rounding: Option<f64>) -> Field {
    let own = Layout::new(&field, Hints::default()).ok().and_then(|layout| layout.rounding());
    if let Some(rounding) = rounding.filter(|_| rounding > own) {
        field.metadata_mut().insert(ROUNDING_KEY.into(), format!("{rounding:e}"));
    }
    field
}

/// The relative rounding error of a column of numbers or of tensors.
pub fn rounding(field: &Field) -> f64 {
    let stated = field.metadata().get(ROUNDING_KEY).and_then(|text| text.parse().ok());
    let of_tensors = || Layout::new(field, Hints::default()).ok()?.rounding();
    stated.or_else(of_tensors).unwrap_or_else(|| numbers::rounding(field.data_type()))
}

/// What goes in some consecutive rows.
enum Content<'a> {
    Null,
    Hole,
    Values(&'a Shape, ArrayRef),
}

/// The column of `rows` rows that [`field`] describes. Rows that `tensors` lacks are null, and its holes are all null cells.
pub fn array(tensors: &Tensors, rows: usize, shape: Option<&Shape>, width: Width) -> Result<ArrayRef> {
    let mut contents = tensors.holes.iter().map(|&row| (row, 1, Content::Hole)).collect_vec();
    for run in &tensors.runs {
        shape
            .iter()
            .try_for_each(|shape| shape.expect(run.samples.shape()))
            .map_err(|error| Error::from(error).at(run.rows[0]))?;
        let mut at = 0;
        for adjacent in run.rows.chunk_by(|a, b| a + 1 == *b) {
            let values =
                cast(&numbers::values(&run.samples.slice(at..at + adjacent.len())), item(width).data_type())?;
            contents.push((adjacent[0], adjacent.len(), Content::Values(run.samples.shape(), values)));
            at += adjacent.len();
        }
    }
    contents.sort_by_key(|&(row, ..)| row);

    let (mut parts, mut valid, mut lengths, mut shapes) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::<&[usize]>::new());
    let mut append = |count: usize, content: Content<'_>, sizes| {
        let cells = match &content {
            Content::Values(shape, _) => shape.cells(),
            blank => shape.map_or(usize::from(matches!(blank, Content::Hole)), Shape::cells),
        };
        valid.extend(std::iter::repeat_n(!matches!(content, Content::Null), count));
        lengths.extend(std::iter::repeat_n(cells, count));
        shapes.extend(std::iter::repeat_n(sizes, count));
        parts.push(if let Content::Values(_, values) = content {
            values
        } else {
            new_null_array(item(width).data_type(), count * cells)
        });
    };
    let mut next = 0;
    for (row, count, content) in contents {
        if row > next {
            append(row - next, Content::Null, &[][..]);
        }
        let sizes = if let Content::Values(shape, _) = content { shape.sizes() } else { &[1] };
        append(count, content, sizes);
        next = row + count;
    }
    if rows > next || rows == 0 {
        append(rows - next, Content::Null, &[][..]);
    }

    let values = concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?;
    let valid = Some(NullBuffer::from(valid)).filter(|valid| valid.null_count() > 0);
    if let Some(shape) = shape {
        return Ok(Arc::new(FixedSizeListArray::try_new(item(width), shape.cells() as i32, values, valid)?));
    }
    let steps = OffsetBuffer::from_lengths(shapes.iter().map(|sizes| sizes.len()));
    let sizes = shapes.iter().flat_map(|sizes| sizes.iter().map(|&d| d as i64)).collect();
    shaped((OffsetBuffer::from_lengths(lengths), &values), (steps, sizes), valid, width)
}

/// The struct form, from the offsets and the items of its `data` and its `shape`.
pub fn shaped(
    data: (OffsetBuffer<i64>, &dyn Array),
    shape: (OffsetBuffer<i32>, Vec<i64>),
    valid: Option<NullBuffer>,
    width: Width,
) -> Result<ArrayRef> {
    let data =
        LargeListArray::try_new(item(width), data.0, cast(data.1, item(width).data_type())?, valid.clone())?;
    let size = Arc::new(Field::new_list_field(DataType::Int64, true));
    let shape = ListArray::try_new(size, shape.0, Arc::new(Int64Array::from(shape.1)), valid.clone())?;
    Ok(Arc::new(StructArray::try_new(members(width), vec![Arc::new(data), Arc::new(shape)], valid)?))
}
