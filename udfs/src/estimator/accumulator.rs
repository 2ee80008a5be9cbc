//! The DataFusion accumulators: one for many groups, and the same with one group for a whole table.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Error, Grams, Lease, ModelArgument};

use super::Aggregation;
use super::group::{Ending, Group};
use super::reader::Found;
use crate::error::OrFail;
use crate::finished;

#[derive(Debug, Clone)]
pub(super) struct Groups {
    call: Arc<Aggregation>,
    /// Whether a plan node takes up the groups that need more passes.
    rescans: bool,
    /// Whether there is a `GROUP BY`.
    grouped: bool,
    groups: Vec<Group>,
    /// What the groups hold on the heap.
    bytes: usize,
}

/// The group of a row. No indices at all stand for one group.
fn group_of(indices: &[usize], row: usize) -> usize {
    indices.get(row).copied().unwrap_or(0)
}

impl Groups {
    pub fn new(call: Aggregation, rescans: bool, grouped: bool) -> Self {
        Self { call: Arc::new(call), rescans, grouped, groups: Vec::new(), bytes: 0 }
    }

    /// Changes one group, and keeps count of the memory.
    fn edit<T>(&mut self, group: usize, change: impl FnOnce(&mut Group, &Aggregation) -> T) -> T {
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
        let whitening =
            call.model_at.filter(|_| call.estimate.method.estimator().model == ModelArgument::Whitening);
        // A row without a model to whiten by is skipped, like one without a sample.
        let with_model = whitening.and_then(|at| values[at].logical_nulls()).map(|valid| {
            let wanted = |row| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row));
            valid.iter().enumerate().map(|(row, valid)| Some(valid && wanted(row))).collect::<BooleanArray>()
        });
        let filter = with_model.as_ref().or(filter);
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
                let merged = part.check_semidefinite().and_then(|()| {
                    self.edit(group_of(indices, row), |group, call| group.push_statistics(call, part))
                });
                merged.map_err(|error| kronfusion_arrow::Error::from(error).at(row))
            };
            return rows().try_for_each(&mut merge).in_column(&call.field);
        };
        reader.read(&|at| Ok(Arc::clone(&values[at])), indices, filter, |group, found| {
            self.edit(group, |group, call| match found {
                Found::Complete(run) => group.accumulator(call, &run.axes)?.push(&run.samples),
                Found::Incomplete(run) => group.drop_samples(call, run),
                Found::Shapeless => {
                    group.drop_row();
                    Ok(())
                }
            })
        })
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![Group::states(self.take(emit_to).into_iter().map(Some).collect())?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], indices: &[usize], total: usize) -> Result<()> {
        self.groups.resize_with(total, Group::default);
        (0..states[0].len()).try_for_each(|row| {
            self.edit(group_of(indices, row), |group, call| group.merge(call, &states[0], row))
        })
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let mut rows = Self { call: Arc::clone(&self.call), groups: Vec::new(), bytes: 0, ..*self };
        rows.update_batch(values, &(0..values[0].len()).collect_vec(), filter, values[0].len())?;
        rows.state(EmitTo::All)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let groups = self.take(emit_to);
        let endings = self.call.for_each(groups, |group| match group.finish(&self.call, self.rescans) {
            // Only a model has a `problem`, and one group without a result must not fail the others.
            Err(Error::NoEstimate(_)) if self.grouped => Ok(Ending::Done(None)),
            ending => ending.or_fail(),
        })?;
        let split = |ending| match ending {
            Ending::Done(outcome) => (outcome, None),
            Ending::Unfinished(group) => (None, Some(group)),
        };
        let (outcomes, unfinished) = endings.into_iter().map(split).unzip();
        let results = self.call.column(outcomes);
        Ok(if self.rescans { finished::join(results, Group::states(unfinished)?) } else { results })
    }

    fn size(&self) -> usize {
        self.bytes + self.groups.capacity() * size_of::<Group>()
    }
}

/// An aggregate without `GROUP BY`, or over a window.
#[derive(Debug)]
pub(super) struct Whole {
    groups: Groups,
    /// The memory of the state, if there is a run to take it from. A window has none, and repeats its evaluation.
    ///
    /// DataFusion would fail the query when the pool is overdrawn, as this state cannot spill. A lease makes the
    /// operators that can spill give way instead.
    lease: Option<Lease>,
}

impl Whole {
    pub fn new(groups: Groups, in_run: bool) -> Self {
        Self { lease: in_run.then(|| groups.call.estimate.job.lease()), groups }
    }

    fn account(&mut self) -> Result<()> {
        let bytes = self.groups.size();
        let granted = self.lease.as_mut().is_none_or(|lease| lease.resize(bytes, false));
        if granted { Ok(()) } else { Err(Error::out_of_memory("the statistics", bytes)).or_fail() }
    }

    fn groups(&mut self) -> &mut Groups {
        self.groups.groups.resize_with(1, Group::default);
        &mut self.groups
    }
}

impl Accumulator for Whole {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.groups.update_batch(values, &[], None, 1).and_then(|()| self.account())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.groups().state(EmitTo::All)?.iter().map(|state| ScalarValue::try_from_array(state, 0)).collect()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.groups.merge_batch(states, &[], 1).and_then(|()| self.account())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let result = if self.lease.is_some() {
            self.groups().evaluate(EmitTo::All)
        } else {
            self.groups().clone().evaluate(EmitTo::All)
        };
        ScalarValue::try_from_array(&result?, 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + if self.lease.is_some() { 0 } else { self.groups.size() }
    }
}
