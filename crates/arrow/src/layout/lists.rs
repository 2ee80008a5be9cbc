//! Flat and nested lists, of any of Arrow's kinds.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use itertools::Itertools;
use kronfusion_core::{Shape, ensure};

use super::{Emit, Found};
use crate::{Error, Result, numbers};

/// The size of each level of nested lists where the type fixes it, and the type at the bottom.
pub(crate) fn list_sizes(mut data_type: &DataType) -> (Vec<Option<i32>>, &DataType) {
    let mut sizes = Vec::new();
    loop {
        let (item, size) = match data_type {
            DataType::List(item) | DataType::LargeList(item) => (item, None),
            DataType::FixedSizeList(item, size) => (item, Some(*size)),
            bottom => return (sizes, bottom),
        };
        sizes.push(size);
        data_type = item.data_type();
    }
}

/// One level of lists.
pub(crate) struct Lists<'a> {
    pub values: &'a ArrayRef,
    offsets: Offsets<'a>,
}

enum Offsets<'a> {
    Fixed(usize),
    Small(&'a [i32]),
    Large(&'a [i64]),
}

impl<'a> Lists<'a> {
    pub fn of(array: &'a dyn Array) -> Option<Self> {
        let (values, offsets) = match array.data_type() {
            DataType::FixedSizeList(_, size) => {
                (array.as_fixed_size_list().values(), Offsets::Fixed(*size as usize))
            }
            DataType::List(_) => {
                (array.as_list::<i32>().values(), Offsets::Small(array.as_list::<i32>().value_offsets()))
            }
            DataType::LargeList(_) => {
                (array.as_list::<i64>().values(), Offsets::Large(array.as_list::<i64>().value_offsets()))
            }
            _ => return None,
        };
        Some(Self { values, offsets })
    }

    /// Where the items of some lists are among the values.
    pub fn items(&self, lists: Range<usize>) -> Range<usize> {
        let at = |list: usize| match self.offsets {
            Offsets::Fixed(size) => list * size,
            Offsets::Small(offsets) => offsets[list] as usize,
            Offsets::Large(offsets) => offsets[list] as usize,
        };
        at(lists.start)..at(lists.end)
    }

    /// The length of some lists, of which there is at least one, if they all have the same.
    fn common_length(&self, lists: Range<usize>) -> Option<usize> {
        fn even<T: Copy + Eq + std::ops::Sub<Output = T>>(offsets: &[T]) -> bool {
            let step = offsets[1] - offsets[0];
            offsets.iter().zip(&offsets[1..]).fold(true, |even, (&start, &end)| even & (end - start == step))
        }
        let even = match self.offsets {
            Offsets::Fixed(_) => true,
            Offsets::Small(offsets) => even(&offsets[lists.start..=lists.end]),
            Offsets::Large(offsets) => even(&offsets[lists.start..=lists.end]),
        };
        even.then(|| self.items(lists.start..lists.start + 1).len())
    }
}

/// Why some rows are not tensors of one shape.
enum Flaw {
    Null,
    Ragged,
}

/// The common sizes of some rows, and all their cells.
fn descend(mut array: &ArrayRef, mut range: Range<usize>) -> Result<(Vec<usize>, ArrayRef), Flaw> {
    let mut sizes = Vec::new();
    loop {
        let Some(lists) = Lists::of(array).filter(|_| !range.is_empty()) else {
            return Ok((sizes, array.slice(range.start, range.len())));
        };
        if array.nulls().is_some_and(|valid| valid.slice(range.start, range.len()).null_count() > 0) {
            return Err(Flaw::Null);
        }
        sizes.push(lists.common_length(range.clone()).ok_or(Flaw::Ragged)?);
        (array, range) = (lists.values, lists.items(range));
    }
}

pub(super) fn read(array: &ArrayRef, emit: Emit<'_>) -> Result<()> {
    read_rows(array, 0..array.len(), emit)
}

/// Takes the rows at once if they are alike, and otherwise each half on its own.
fn read_rows(array: &ArrayRef, rows: Range<usize>, emit: Emit<'_>) -> Result<()> {
    let first = rows.start;
    match descend(array, rows.clone()) {
        Ok((sizes, _)) if sizes.contains(&0) => {
            Err(Error::input("a sample has an empty list; make it NULL to skip it").at(first))
        }
        Ok((sizes, cells)) => {
            let samples =
                Shape::new(sizes).map_err(Error::from).and_then(|shape| numbers::samples(&cells, shape));
            emit(Found::Samples(first, samples.map_err(|error| error.at(first))?))
        }
        Err(_) if rows.len() > 1 => {
            let middle = first + rows.len() / 2;
            read_rows(array, first..middle, emit)?;
            read_rows(array, middle..rows.end, emit)
        }
        Err(Flaw::Null) => emit(Found::Hole(first)),
        Err(Flaw::Ragged) => {
            Err(Error::input("a sample is ragged: its inner lists differ in length").at(first))
        }
    }
}

/// Reads a struct of flat `data` and its `shape`.
pub(super) fn read_shaped(array: &ArrayRef, emit: Emit<'_>) -> Result<()> {
    let members = array.as_struct();
    let (data, shapes) =
        (&members["data"], cast(&members["shape"], &DataType::new_large_list(DataType::Int64, true))?);
    let shapes = shapes.as_list::<i64>();
    let (sizes, offsets) = (shapes.values().as_primitive::<Int64Type>(), shapes.value_offsets());
    ensure!(shapes.null_count() + sizes.null_count() == 0, Input, "a sample has a null in its shape");
    let sizes_of = |row: &usize| &sizes.values()[offsets[*row] as usize..offsets[row + 1] as usize];
    for (sizes, mut rows) in &(0..array.len()).chunk_by(sizes_of) {
        let first = rows.next().unwrap_or_default();
        let shape = Shape::new(sizes.iter().copied()).map_err(|error| Error::from(error).at(first))?;
        read_rows(data, first..rows.last().unwrap_or(first) + 1, &mut |found| match found {
            Found::Samples(row, flat) => {
                super::check_fit(flat.shape(), &shape, |_, _| false).map_err(|error| error.at(row))?;
                emit(Found::Samples(row, flat.reshaped(shape.clone())?))
            }
            hole => emit(hole),
        })?;
    }
    Ok(())
}
