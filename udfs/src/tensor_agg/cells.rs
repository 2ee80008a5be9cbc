//! Gathering the cells of many tensors from rows in any order.
//!
//! Cells stay a list until the end. A dense state would cost a whole tensor for each group that a spill or a
//! partial aggregate has seen one cell of.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BooleanArray, BooleanBufferBuilder, Int64Array,
    LargeListArray, PrimitiveArray, StringArray, UInt32Array,
};
use datafusion::arrow::buffer::{OffsetBuffer, ScalarBuffer};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{
    ArrowNativeType, DataType, Field, Float32Type, Float64Type, Int64Type, UInt32Type,
};
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::{Itertools, izip};
use kronfusion_arrow::{Error, tensor};
use kronfusion_core::{Axes, Message, Part, Shape, Width, message};

use crate::error::OrFail;
use crate::finished;
use crate::memory::machine_memory;

/// Where the values of one row go.
#[derive(Debug, Clone, Copy)]
struct Place {
    group: u32,
    /// In runs of as many cells as a row has.
    position: u32,
}

/// The types that cells are gathered in.
pub(super) trait Float: ArrowNativeType {
    type Arrow: ArrowPrimitiveType<Native = Self>;
    const WIDTH: Width;

    fn narrow(value: f64) -> Self;
}

impl Float for f32 {
    type Arrow = Float32Type;
    const WIDTH: Width = Width::F32;

    fn narrow(value: f64) -> Self {
        value as f32
    }
}

impl Float for f64 {
    type Arrow = Float64Type;
    const WIDTH: Width = Width::F64;

    fn narrow(value: f64) -> Self {
        value
    }
}

/// Some rows, with a run of values for each.
#[derive(Debug, Clone)]
struct Rows<T: Float> {
    places: Vec<Place>,
    values: ScalarBuffer<T>,
}

impl<T: Float> Rows<T> {
    fn iter(&self, run: usize) -> impl Iterator<Item = (Place, &[T])> {
        self.places.iter().copied().zip(self.values.chunks_exact(run))
    }

    fn of<'a>(rows: impl Iterator<Item = (Place, &'a [T])>) -> Self {
        let (mut places, mut values) = (Vec::new(), Vec::new());
        for (place, own) in rows {
            places.push(place);
            values.extend_from_slice(own);
        }
        values.shrink_to_fit();
        Self { places, values: values.into() }
    }
}

/// The most that a cell takes while it is gathered. Emitting it takes as much again.
pub(super) const CELL_BYTES: usize = 2 * (size_of::<Place>() + size_of::<f64>());

/// Most runs are one value, for which a call to `memcpy` is slow.
fn copy<T: Float>(from: &[T], to: &mut [T]) {
    if let [value] = *from { to[0] = value } else { to[..from.len()].copy_from_slice(from) }
}

#[derive(Debug, Clone)]
pub(super) struct Cells<T: Float> {
    shape: Shape,
    axes: Axes,
    /// How many cells a row has.
    run: usize,
    /// The value of a cell that has no row, if that is allowed.
    fill: Option<f64>,
    leaves_faults: bool,
    groups: usize,
    /// In the order of arrival, a batch at a time, so that growing never copies.
    batches: Vec<Rows<T>>,
    bytes: usize,
}

impl<T: Float> Cells<T> {
    pub fn new(axes: Axes, run: usize, fill: Option<f64>, leaves_faults: bool) -> Result<Self> {
        let shape = axes.shape().clone();
        if !(0..shape.order()).any(|mode| shape.stride(mode) == run) {
            return plan_err!(
                "tensor_agg was given {run} cells in a row, which are not the last modes of shape {shape}"
            );
        }
        Ok(Self { shape, axes, run, fill, leaves_faults, groups: 0, batches: Vec::new(), bytes: 0 })
    }

    pub fn at_least(&mut self, groups: usize) -> &mut Self {
        self.groups = self.groups.max(groups);
        self
    }

    fn append(&mut self, rows: Rows<T>, groups: usize) {
        self.at_least(groups).bytes +=
            rows.places.capacity() * size_of::<Place>() + size_of_val(&rows.values[..]);
        self.batches.push(rows);
    }

    /// The rows of the groups to emit, and how many each has.
    fn take(&mut self, emit_to: EmitTo) -> (Vec<Rows<T>>, Vec<usize>) {
        let (groups, run) =
            (if let EmitTo::First(groups) = emit_to { groups } else { self.groups }, self.run);
        let mut batches = std::mem::take(&mut self.batches);
        (self.groups, self.bytes) = (self.groups - groups, 0);
        if self.groups > 0 {
            let all = || batches.iter().flat_map(|rows| rows.iter(run));
            let later = all().filter_map(|(place, values)| {
                Some((Place { group: place.group.checked_sub(groups as u32)?, ..place }, values))
            });
            self.append(Rows::of(later), 0);
            batches = vec![Rows::of(all().filter(|(place, _)| place.group < groups as u32))];
        }
        let mut counts = vec![0; groups];
        batches.iter().flat_map(|rows| &rows.places).for_each(|place| counts[place.group as usize] += 1);
        (batches, counts)
    }

    /// The values of some rows, with a NaN for each null.
    fn values(&self, array: &ArrayRef) -> Result<ScalarBuffer<T>> {
        let numbers =
            cast(array.as_fixed_size_list_opt().map_or(array, |lists| lists.values()), &T::Arrow::DATA_TYPE)?;
        let nulls = [(numbers.logical_nulls(), 1), (array.logical_nulls(), self.run)];
        let own = numbers.as_primitive::<T::Arrow>().values();
        if nulls.iter().all(|(valid, _)| valid.is_none()) {
            return Ok(own.clone());
        }
        let mut values = own.to_vec();
        for (valid, run) in nulls {
            valid.iter().for_each(|valid| {
                (!valid.inner())
                    .set_indices()
                    .for_each(|at| values[at * run..][..run].fill(T::narrow(f64::NAN)))
            });
        }
        Ok(values.into())
    }

    /// One column of indices for each mode.
    fn index_columns(&self, indices: &ArrayRef, wanted: impl Fn(usize) -> bool) -> Result<Vec<ArrayRef>> {
        let fits = |count: usize| {
            (1..=self.shape.order()).contains(&count) && self.shape.stride(count - 1) == self.run
        };
        let order = (1..=self.shape.order()).rfind(|&count| fits(count)).unwrap_or(0);
        let mismatch = |count: usize| {
            exec_err!(
                "tensor_agg was given {count} indices for shape {}, which has {order} modes",
                self.shape
            )
        };
        if let Some(members) = indices.as_struct_opt() {
            return if fits(members.num_columns()) {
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
        let positions = positions.map(|position| position as usize).sorted().collect_vec();
        if let Some((&twice, _)) = positions.iter().tuple_windows().find(|(a, b)| a == b) {
            return message![format!("has cell {} more than once", self.describe(twice * self.run)); "name every column that tells samples apart with ", Part::setting("sample"), ", remove the repeated row, or average such rows first"];
        }
        let absent = (0..)
            .zip(&positions)
            .position(|(expected, &position)| expected != position)
            .unwrap_or(positions.len());
        message![
            format!("lacks cell {} of shape {}", self.describe(absent * self.run), self.shape);
            "use ", Part::set("missing", "em"), " if it is missing or ", Part::set("fill", 0), " if it is zero (in SQL, the last argument of \
            tensor_agg), or round indices that nearly agree"
        ]
    }
}

impl<T: Float> GroupsAccumulator for Cells<T> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        let wanted = |row: usize| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row));
        let mut cells = groups.iter().map(|&group| Place { group: group as u32, position: 0 }).collect_vec();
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
        let mut rows = Rows { places: cells, values: self.values(&values[0])? };
        if filter.is_some() {
            rows =
                Rows::of(rows.iter(self.run).enumerate().filter_map(|(at, row)| wanted(at).then_some(row)));
        }
        self.append(rows, total);
        Ok(())
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let ((batches, counts), run) = (self.take(emit_to), self.run);
        let offsets = |run: usize| OffsetBuffer::<i64>::from_lengths(counts.iter().map(|count| count * run));
        let (mut next, total) = (offsets(1).to_vec(), counts.iter().sum());
        let (mut positions, mut values) = (vec![0; total], vec![T::default(); total * run]);
        for rows in batches {
            for (place, own) in rows.iter(run) {
                let at = &mut next[place.group as usize];
                positions[*at as usize] = place.position;
                copy(own, &mut values[*at as usize * run..]);
                *at += 1;
            }
        }
        let list = |items: ArrayRef, run: usize| -> ArrayRef {
            Arc::new(LargeListArray::new(
                Field::new_list_field(items.data_type().clone(), true).into(),
                offsets(run),
                items,
                None,
            ))
        };
        Ok(vec![
            list(Arc::new(UInt32Array::from(positions)), 1),
            list(Arc::new(PrimitiveArray::<T::Arrow>::new(values.into(), None)), run),
        ])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let (positions, values) = (states[0].as_list::<i64>(), states[1].as_list::<i64>());
        let items = |lists: &LargeListArray| {
            lists.value_offsets()[0] as usize..lists.value_offsets()[groups.len()] as usize
        };
        let mut places = Vec::with_capacity(items(positions).len());
        let all = positions.values().as_primitive::<UInt32Type>().values();
        for (&group, (&start, &end)) in izip!(groups, positions.value_offsets().iter().tuple_windows()) {
            places.extend(
                all[start as usize..end as usize]
                    .iter()
                    .map(|&position| Place { group: group as u32, position }),
            );
        }
        let values = values
            .values()
            .as_primitive::<T::Arrow>()
            .values()
            .slice(items(values).start, items(values).len());
        self.append(Rows { places, values }, total);
        Ok(())
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let mut rows = Self::new(self.axes.clone(), self.run, self.fill, false)?;
        rows.update_batch(values, &(0..values[0].len()).collect_vec(), filter, values[0].len())?;
        rows.state(EmitTo::All)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let ((batches, counts), p, run) = (self.take(emit_to), self.shape.cells(), self.run);
        // Only groups with the right count get room, so a shape that is far too large costs nothing.
        let fits = |count: usize| count * run == p || self.fill.is_some() && (1..p).contains(&(count * run));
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
        let (mut values, mut seen) =
            (vec![T::narrow(self.fill.unwrap_or(0.0)); total], BooleanBufferBuilder::new(total / run));
        seen.append_n(total / run, false);
        let mut faulty = counts.iter().map(|&count| !fits(count) && count != 0).collect_vec();
        let starts = offsets.iter().map(|&offset| offset as usize / run).collect_vec();
        for rows in &batches {
            for (Place { group, position }, own) in
                rows.iter(run).filter(|(place, _)| fits(counts[place.group as usize]))
            {
                let at = starts[group as usize] + position as usize;
                if seen.get_bit(at) {
                    faulty[group as usize] = true;
                }
                seen.set_bit(at, true);
                copy(own, &mut values[at * run..]);
            }
        }

        let (mut faults, sizes) = (
            vec![None; counts.len()],
            self.shape.sizes().iter().map(|&d| d as i64).collect_vec().repeat(counts.len()),
        );
        if let Some(first) = faulty.iter().position(|&faulty| faulty) {
            let fault = self.fault(
                batches
                    .iter()
                    .flat_map(|rows| &rows.places)
                    .filter(|cell| cell.group as usize == first)
                    .map(|cell| cell.position),
            );
            if !self.leaves_faults {
                return exec_err!("a sample {fault}");
            }
            faults[first] = serde_json::to_string(&fault).ok();
        }
        let values = PrimitiveArray::<T::Arrow>::new(values.into(), None);
        let steps = OffsetBuffer::from_repeated_length(self.shape.order(), counts.len());
        let present = counts.iter().map(|&count| count > 0).collect();
        let tensors =
            tensor::shaped((offsets, &values), (steps, sizes), Some(present), T::WIDTH).or_fail()?;
        Ok(if self.leaves_faults {
            finished::join(tensors, Arc::new(StringArray::from(faults)))
        } else {
            tensors
        })
    }

    fn size(&self) -> usize {
        2 * self.bytes
    }
}
