//! The DataFusion accumulators: one for many groups, and the same with one group for a whole table.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use itertools::Itertools;
use kronfusion_arrow::stored::{Column, Stored};
use kronfusion_core::{Grams, SampleState};

use super::group::{Call, Finished, Group, Summary};
use crate::error::OrFail;

#[derive(Debug, Clone)]
pub(super) struct Groups {
    call: Arc<Call>,
    groups: Vec<Group>,
    /// What the groups hold on the heap.
    bytes: usize,
}

/// The group of a row. No indices at all stand for one group.
fn group_of(indices: &[usize], row: usize) -> usize {
    indices.get(row).copied().unwrap_or(0)
}

impl Groups {
    pub fn new(call: Call) -> Self {
        Self { call: Arc::new(call), groups: Vec::new(), bytes: 0 }
    }

    /// Changes one group, and keeps count of the memory.
    fn edit<T>(&mut self, group: usize, change: impl FnOnce(&mut Group, &Call) -> T) -> T {
        let group = &mut self.groups[group];
        self.bytes -= group.bytes();
        let result = change(group, &self.call);
        self.bytes += group.bytes();
        result
    }

    fn take(&mut self, emit_to: EmitTo) -> Vec<Group> {
        let groups = emit_to.take_needed(&mut self.groups);
        self.bytes -= groups.iter().map(Group::bytes).sum::<usize>();
        groups
    }

    fn set_models(
        &mut self,
        models: &ArrayRef,
        indices: &[usize],
        rows: impl Iterator<Item = usize>,
    ) -> Result<()> {
        // Neighbouring rows mostly have the same group and the very same view.
        let views = models.as_binary_view_opt().map(|packed| packed.views());
        let same = |a: usize, b: usize| match views {
            Some(views) => views[a] == views[b],
            None => models.slice(a, 1).to_data() == models.slice(b, 1).to_data(),
        };
        for row in rows.dedup_by(|&a, &b| group_of(indices, a) == group_of(indices, b) && same(a, b)) {
            self.groups[group_of(indices, row)].set_model(&self.call, models, row)?;
        }
        Ok(())
    }
}

impl GroupsAccumulator for Groups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        indices: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.groups.resize_with(total, Group::default);
        let call = Arc::clone(&self.call);
        let rows = || {
            (0..values[0].len())
                .filter(|&row| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row)))
        };
        if let Some(at) = call.model_at {
            self.set_models(&values[at], indices, rows())?;
        }
        let Some(reader) = &call.reader else {
            let mut merge = |row: usize| {
                let Some(part) = Grams::from_row(&values[0], row)? else { return Ok(()) };
                let asked = part.asked();
                let merged =
                    self.edit(group_of(indices, row), |group, call| group.merge_grams(call, part, asked));
                merged.map_err(|error| kronfusion_arrow::Error::from(error).at(row))
            };
            return rows().try_for_each(&mut merge).in_column(&call.field);
        };
        let dropped = reader.read(&values[0], indices, filter, |group, axes, samples| {
            self.edit(group, |group, call| match group.summary(call, axes)? {
                Some(Summary::Grams(grams)) => Ok(grams.push(samples)?),
                Some(Summary::Samples(kept)) => Ok(kept.push(samples)?),
                None => Ok(()),
            })
        })?;
        dropped.into_iter().for_each(|row| self.groups[group_of(indices, row)].dropped += 1);
        Ok(())
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let (mut grams, mut samples, mut dropped, mut models, mut means) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for group in self.take(emit_to) {
            let states = match group.summary {
                Some(Summary::Grams(grams)) => (grams.state().or_fail()?, None),
                Some(Summary::Samples(samples)) => (None, Some(samples.state().or_fail()?)),
                None => (None, None),
            };
            grams.push(states.0);
            samples.push(states.1);
            dropped.push(Some(group.dropped as i64));
            models.push(group.model.map(|(packed, _)| packed));
            means.push(group.stored_mean.map(|mean| mean.to_string()));
        }
        let summary = if self.call.spec.needs_samples() {
            SampleState::to_array(&samples)
        } else {
            Grams::to_array(&grams)
        };
        Ok(vec![summary, i64::array(dropped), Bytes::array(models), String::array(means)])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], indices: &[usize], total: usize) -> Result<()> {
        self.groups.resize_with(total, Group::default);
        let (summaries, dropped, means) =
            (&states[0], states[1].as_primitive::<Int64Type>(), states[3].as_string::<i32>());
        self.set_models(&states[2], indices, 0..summaries.len())?;
        for (row, mean) in means.iter().enumerate() {
            let merge = |group: &mut Group, call: &Call| -> kronfusion_arrow::Result<()> {
                group.dropped += dropped.value(row) as u64;
                if !call.spec.needs_samples() {
                    let (part, mean) = (Grams::from_row(summaries, row)?, mean.map(str::parse).transpose()?);
                    return Ok(part.map_or(Ok(()), |part| group.merge_grams(call, part, mean))?);
                }
                if let Some(part) = SampleState::from_row(summaries, row)?
                    && let Some(Summary::Samples(samples)) = group.summary(call, &part.axes)?
                {
                    samples.merge(part)?;
                }
                Ok(())
            };
            self.edit(group_of(indices, row), merge).in_column(&self.call.field)?;
        }
        Ok(())
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let mut rows = Self { call: Arc::clone(&self.call), groups: Vec::new(), bytes: 0 };
        rows.update_batch(values, &(0..values[0].len()).collect_vec(), filter, values[0].len())?;
        rows.state(EmitTo::All)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let groups = self.take(emit_to);
        (self.call.spec.evaluate)(Finished { call: &self.call, groups })
    }

    fn size(&self) -> usize {
        self.bytes + self.groups.capacity() * size_of::<Group>()
    }
}

/// An aggregate without `GROUP BY`, or over a window.
#[derive(Debug)]
pub(super) struct Whole {
    pub groups: Groups,
    /// Whether the state may be used up by its evaluation, which a window repeats.
    pub evaluated_once: bool,
}

impl Whole {
    fn groups(&mut self) -> &mut Groups {
        self.groups.groups.resize_with(1, Group::default);
        &mut self.groups
    }
}

impl Accumulator for Whole {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.groups.update_batch(values, &[], None, 1)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.groups().state(EmitTo::All)?.iter().map(|state| ScalarValue::try_from_array(state, 0)).collect()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.groups.merge_batch(states, &[], 1)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let result = if self.evaluated_once {
            self.groups().evaluate(EmitTo::All)
        } else {
            self.groups().clone().evaluate(EmitTo::All)
        };
        ScalarValue::try_from_array(&result?, 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.groups.size()
    }
}
