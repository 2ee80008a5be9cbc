//! Gathering the cells of many tensors from rows in any order.
//!
//! Cells stay a list until the end. A dense state would cost a whole tensor for each group that a spill or a
//! partial aggregate has seen one cell of.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder, Float64Array, Int64Array, LargeListArray,
    StringArray, UInt32Array,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Int64Type, UInt32Type};
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::{Itertools, izip};
use kronfusion_arrow::{Error, tensor};
use kronfusion_core::{Axes, Message, Part, Shape, Width, message};

use crate::error::OrFail;
use crate::finished;
use crate::memory::machine_memory;

/// Marks a position whose value is null. Positions are below 2³¹.
const NULL: u32 = 1 << 31;

#[derive(Debug, Clone, Copy)]
struct Cell {
    group: u32,
    position: u32,
    value: f64,
}

/// What a cell takes while it is gathered. Emitting it takes as much again.
pub(super) const CELL_BYTES: usize = 2 * size_of::<Cell>();

#[derive(Debug, Clone)]
pub(super) struct Cells {
    shape: Shape,
    width: Width,
    axes: Axes,
    /// The value of a cell that has no row, if that is allowed.
    fill: Option<f64>,
    leaves_faults: bool,
    groups: usize,
    /// In the order of arrival, a batch at a time, so that growing never copies.
    batches: Vec<Vec<Cell>>,
    held: usize,
}

impl Cells {
    pub fn new(axes: Axes, width: Width, fill: Option<f64>, leaves_faults: bool) -> Self {
        Self {
            shape: axes.shape().clone(),
            width,
            axes,
            fill,
            leaves_faults,
            groups: 0,
            batches: Vec::new(),
            held: 0,
        }
    }

    pub fn at_least(&mut self, groups: usize) -> &mut Self {
        self.groups = self.groups.max(groups);
        self
    }

    fn append(&mut self, cells: Vec<Cell>, groups: usize) {
        self.at_least(groups).held += cells.capacity();
        self.batches.push(cells);
    }

    /// The cells of the groups to emit, and how many each has.
    fn take(&mut self, emit_to: EmitTo) -> (Vec<Vec<Cell>>, Vec<usize>) {
        let groups = if let EmitTo::First(groups) = emit_to { groups } else { self.groups };
        let mut batches = std::mem::take(&mut self.batches);
        (self.groups, self.held) = (self.groups - groups, 0);
        if self.groups > 0 {
            let later =
                batches.iter_mut().flat_map(|cells| cells.extract_if(.., |cell| cell.group >= groups as u32));
            let later = later.map(|cell| Cell { group: cell.group - groups as u32, ..cell }).collect();
            self.append(later, 0);
        }
        let mut counts = vec![0; groups];
        batches.iter().flatten().for_each(|cell| counts[cell.group as usize] += 1);
        (batches, counts)
    }

    /// One column of indices for each mode.
    fn index_columns(&self, indices: &ArrayRef, wanted: impl Fn(usize) -> bool) -> Result<Vec<ArrayRef>> {
        let order = self.shape.order();
        let mismatch = |count: usize| {
            exec_err!(
                "tensor_agg was given {count} indices for shape {}, which has {order} modes",
                self.shape
            )
        };
        if let Some(members) = indices.as_struct_opt() {
            return if members.num_columns() == order {
                Ok(members.columns().to_vec())
            } else {
                mismatch(members.num_columns())
            };
        }
        let lists = cast(indices, &DataType::new_large_list(DataType::Int64, true))?;
        let lists = lists.as_list::<i64>();
        let used = |row: &usize| lists.is_valid(*row) && wanted(*row);
        if let Some(row) = (0..lists.len()).filter(used).find(|&row| lists.value_length(row) != order as i64)
        {
            return mismatch(lists.value_length(row) as usize);
        }
        let at = |mode: i64| {
            (0..lists.len())
                .map(|row| used(&row).then(|| lists.value_offsets()[row] + mode))
                .collect::<Int64Array>()
        };
        Ok((0..order as i64).map(|mode| take(lists.values(), &at(mode), None)).try_collect()?)
    }

    fn describe(&self, position: usize) -> String {
        let index = |(mode, index): (usize, usize)| {
            let name = self.axes.names().map(|names| format!("{} = ", names[mode]));
            name.unwrap_or_default() + &self.axes.label(mode, index)
        };
        format!("[{}]", self.shape.indices(position).enumerate().map(index).join(", "))
    }

    /// What is wrong with a group whose cells are not each there once.
    fn fault(&self, positions: impl Iterator<Item = u32>) -> Message {
        let positions = positions.map(|position| (position & !NULL) as usize).sorted().collect_vec();
        if let Some((&twice, _)) = positions.iter().tuple_windows().find(|(a, b)| a == b) {
            return message![format!("has cell {} more than once", self.describe(twice)); "remove the repeated row, or average such rows first"];
        }
        let absent = (0..)
            .zip(&positions)
            .position(|(expected, &position)| expected != position)
            .unwrap_or(positions.len());
        message![
            format!("lacks cell {} of shape {}", self.describe(absent), self.shape);
            "use ", Part::set("missing", "em"), " if it is missing or ", Part::set("fill", 0), " if it is zero (in SQL, the last argument of \
            tensor_agg), or round indices that nearly agree"
        ]
    }
}

impl GroupsAccumulator for Cells {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        let wanted = |row: usize| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row));
        let numbers = cast(&values[0], &DataType::Float64)?;
        let cell = |(&group, &value): (&usize, &f64)| Cell { group: group as u32, position: 0, value };
        let mut cells =
            groups.iter().zip(numbers.as_primitive::<Float64Type>().values()).map(cell).collect_vec();
        for (mode, indices) in self.index_columns(&values[1], wanted)?.iter().enumerate() {
            let (indices, size) = (cast(indices, &DataType::Int64)?, self.shape.sizes()[mode] as u64);
            let (indices, mut inside) = (indices.as_primitive::<Int64Type>(), true);
            for (cell, index) in cells.iter_mut().zip(indices.values()) {
                let index = index.wrapping_sub(1) as u64;
                inside &= index < size;
                cell.position = cell.position.wrapping_mul(size as u32).wrapping_add(index as u32);
            }
            let outside = |&row: &usize| {
                wanted(row) && (indices.is_null(row) || indices.value(row).wrapping_sub(1) as u64 >= size)
            };
            if let Some(row) =
                (0..if inside && indices.null_count() == 0 { 0 } else { cells.len() }).find(outside)
            {
                let index = if indices.is_null(row) { "NULL".into() } else { indices.value(row).to_string() };
                let message = format!(
                    "tensor_agg was given index {index} in mode {}, whose indices are 1 to {size}",
                    mode + 1
                );
                return Err(Error::from(kronfusion_core::Error::Input(message.into())).at(row)).or_fail();
            }
        }
        if let Some(valid) = numbers.nulls() {
            cells
                .iter_mut()
                .zip(valid)
                .filter(|(_, valid)| !valid)
                .for_each(|(cell, _)| cell.position |= NULL);
        }
        if filter.is_some() {
            cells =
                cells.into_iter().enumerate().filter_map(|(row, cell)| wanted(row).then_some(cell)).collect();
        }
        self.append(cells, total);
        Ok(())
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let (batches, counts) = self.take(emit_to);
        let offsets = OffsetBuffer::<i64>::from_lengths(counts);
        let (mut next, total) = (offsets.to_vec(), offsets[offsets.len() - 1] as usize);
        let (mut positions, mut values) = (vec![0; total], vec![0.0; total]);
        for cell in batches.into_iter().flatten() {
            let at = &mut next[cell.group as usize];
            (positions[*at as usize], values[*at as usize]) = (cell.position, cell.value);
            *at += 1;
        }
        let list = |items: ArrayRef| -> ArrayRef {
            Arc::new(LargeListArray::new(
                Field::new_list_field(items.data_type().clone(), true).into(),
                offsets.clone(),
                items,
                None,
            ))
        };
        Ok(vec![list(Arc::new(UInt32Array::from(positions))), list(Arc::new(Float64Array::from(values)))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let (positions, values) = (states[0].as_list::<i64>(), states[1].as_list::<i64>());
        let range = |lists: &LargeListArray, row: usize| {
            lists.value_offsets()[row] as usize..lists.value_offsets()[row + 1] as usize
        };
        let mut cells = Vec::with_capacity((0..groups.len()).map(|row| range(values, row).len()).sum());
        let (all_positions, all_values) =
            (positions.values().as_primitive::<UInt32Type>(), values.values().as_primitive::<Float64Type>());
        for (row, &group) in groups.iter().enumerate() {
            let pairs = izip!(
                &all_positions.values()[range(positions, row)],
                &all_values.values()[range(values, row)]
            );
            cells.extend(pairs.map(|(&position, &value)| Cell { group: group as u32, position, value }));
        }
        self.append(cells, total);
        Ok(())
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let mut rows = Self::new(self.axes.clone(), self.width, self.fill, false);
        rows.update_batch(values, &(0..values[0].len()).collect_vec(), filter, values[0].len())?;
        rows.state(EmitTo::All)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let ((batches, counts), p) = (self.take(emit_to), self.shape.cells());
        // Only groups with the right count get room, so a shape that is far too large costs nothing.
        let fits = |count: usize| count == p || self.fill.is_some() && (1..p).contains(&count);
        let offsets =
            OffsetBuffer::<i64>::from_lengths(counts.iter().map(|&count| if fits(count) { p } else { 0 }));
        let total = offsets[counts.len()] as usize;
        if total.saturating_mul(size_of::<f64>()) > machine_memory() / 2 {
            let purpose = format!("filling in {} samples of shape {}", counts.len(), self.shape);
            return Err(kronfusion_core::Error::out_of_memory(
                &purpose,
                total.saturating_mul(size_of::<f64>()),
            ))
            .or_fail();
        }
        let (mut values, mut seen, mut valid) = (
            vec![self.fill.unwrap_or(0.0); total],
            BooleanBufferBuilder::new(total),
            BooleanBufferBuilder::new(total),
        );
        seen.append_n(total, false);
        valid.append_n(total, true);
        let mut faulty = counts.iter().map(|&count| !fits(count) && count != 0).collect_vec();
        for cell in batches.iter().flatten().filter(|cell| fits(counts[cell.group as usize])) {
            let at = offsets[cell.group as usize] as usize + (cell.position & !NULL) as usize;
            if seen.get_bit(at) {
                faulty[cell.group as usize] = true;
            }
            if cell.position & NULL != 0 {
                valid.set_bit(at, false);
            }
            seen.set_bit(at, true);
            values[at] = cell.value;
        }

        let (mut faults, sizes) = (
            vec![None; counts.len()],
            self.shape.sizes().iter().map(|&d| d as i64).collect_vec().repeat(counts.len()),
        );
        if let Some(first) = faulty.iter().position(|&faulty| faulty) {
            let fault = self.fault(
                batches
                    .iter()
                    .flatten()
                    .filter(|cell| cell.group as usize == first)
                    .map(|cell| cell.position),
            );
            if !self.leaves_faults {
                return exec_err!("a sample {fault}");
            }
            faults[first] = serde_json::to_string(&fault).ok();
        }
        let values = Float64Array::new(
            values.into(),
            Some(NullBuffer::new(valid.finish())).filter(|valid| valid.null_count() > 0),
        );
        let steps = OffsetBuffer::from_repeated_length(self.shape.order(), counts.len());
        let present = counts.iter().map(|&count| count > 0).collect();
        let tensors =
            tensor::shaped((offsets, &values), (steps, sizes), Some(present), self.width).or_fail()?;
        Ok(if self.leaves_faults {
            finished::join(tensors, Arc::new(StringArray::from(faults)))
        } else {
            tensors
        })
    }

    fn size(&self) -> usize {
        self.held * CELL_BYTES
    }
}
