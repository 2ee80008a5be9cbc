//! Sorting the samples of a batch into their groups.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray};
use datafusion::arrow::compute::filter;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::error::Result;
use itertools::Itertools;
use kronfusion_arrow::{Error, Hints, Layout};
use kronfusion_core::{Axes, Missing, Samples};

use crate::error::OrFail;

/// Reads the sample argument of an aggregate.
#[derive(Debug, Clone)]
pub struct SampleReader {
    field: FieldRef,
    /// `None` for the literal NULL.
    layout: Option<Layout>,
    missing: Missing,
}

impl SampleReader {
    pub(super) fn new(field: &FieldRef, missing: Missing) -> Result<Self> {
        let layout = (!field.data_type().is_null()).then(|| Layout::new(field, Hints::default()));
        Ok(Self { field: Arc::clone(field), layout: layout.transpose().in_column(field)?, missing })
    }

    /// The shape, names and labels, if the field tells them.
    pub(super) fn axes(&self) -> Option<Axes> {
        self.layout.as_ref()?.axes().ok()?
    }

    /// Calls `push(group, axes, samples)` for the complete samples in the rows that are `wanted`.
    ///
    /// `groups` has the group of each row, or nothing if there is only one. Returns the rows that were dropped.
    pub fn read(
        &self,
        array: &ArrayRef,
        groups: &[usize],
        wanted: Option<&BooleanArray>,
        mut push: impl FnMut(usize, &Axes, &Samples) -> kronfusion_arrow::Result<()>,
    ) -> Result<Vec<usize>> {
        let Some(layout) = &self.layout else { return Ok(Vec::new()) };
        let kept = wanted.map(|wanted| wanted.iter().positions(|wanted| wanted == Some(true)).collect_vec());
        let original = |row: usize| kept.as_ref().map_or(row, |kept| kept[row]);
        let array = wanted.map_or_else(|| Ok(Arc::clone(array)), |wanted| filter(array, wanted))?;
        let mut sort = || {
            // Not checked earlier, as the final stage of an aggregate may not know a tag that the first one does.
            let tensors = layout.require_shape()?.read(&array)?.finite(self.missing)?;
            for run in &tensors.runs {
                let mut push = |group: usize, at: usize, samples: &Samples| {
                    push(group, &run.axes, samples).map_err(|error| match error {
                        Error::Core(kronfusion_core::Error::Input(_)) => error.at(run.rows[at]),
                        other => other,
                    })
                };
                if groups.is_empty() {
                    push(0, 0, &run.samples)?;
                    continue;
                }
                let members = run
                    .rows
                    .iter()
                    .enumerate()
                    .map(|(at, &row)| (groups[original(row)], at))
                    .sorted()
                    .collect_vec();
                for members in members.chunk_by(|a, b| a.0 == b.0) {
                    let ((group, first), (_, last)) = (members[0], members[members.len() - 1]);
                    let samples = match last - first + 1 == members.len() {
                        true => run.samples.slice(first..last + 1),
                        false => run.samples.take(&members.iter().map(|&(_, at)| at).collect_vec()),
                    };
                    push(group, first, &samples)?;
                }
            }
            Ok(tensors.holes.into_iter().map(original).collect())
        };
        sort().map_err(|error: Error| error.map_row(original)).in_column(&self.field)
    }
}
