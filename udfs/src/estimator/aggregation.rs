//! One call of an estimator in a query.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::error::Result;
use kronfusion_arrow::stored::{self, Stored};
use kronfusion_core::{self as core, Error, Estimate, Estimation, Grams, Outcome, Shape};
use rayon::prelude::*;

use super::SampleReader;
use super::group::Group;
use super::roles::Roles;
use crate::error::OrFail;
use crate::memory::machine_memory;
use crate::models::ModelCache;
use crate::run::Run;

/// What all groups of one call share.
#[derive(Debug)]
pub struct Aggregation {
    /// The estimator, its options and its job.
    pub estimate: Estimate,
    /// `None` if the input is stored statistics.
    pub reader: Option<SampleReader>,
    pub(super) field: FieldRef,
    /// Which argument is the model.
    pub(super) model_at: Option<usize>,
    pub(super) models: ModelCache,
    run: Option<Arc<Run>>,
}

impl Aggregation {
    pub(super) fn new(
        mut estimate: Estimate,
        field: &FieldRef,
        (roles, fields): (Roles, &[FieldRef]),
        run: Option<Arc<Run>>,
    ) -> Result<Self> {
        let (keys, model_at) =
            ([roles.unit, roles.group].map(|at| at.map(|at| (at, Arc::clone(&fields[at])))), roles.model);
        estimate.unit = roles.unit.map(|at| fields[at].name().clone());
        let reader =
            (!Grams::is(field.data_type())).then(|| SampleReader::new(field, keys, &estimate.options));
        let estimate = if reader.is_none() { estimate.for_statistics().or_fail()? } else { estimate };
        let (reader, field, models) = (reader.transpose()?, Arc::clone(field), ModelCache::default());
        let new = Self { estimate, reader, field, model_at, models, run };
        new.reader
            .iter()
            .filter_map(SampleReader::axes)
            .try_for_each(|axes| new.admit(axes.shape()))
            .or_fail()?;
        Ok(new)
    }

    /// Fails before any work if the options do not suit the shape, or the shape the memory.
    pub(super) fn admit(&self, shape: &Shape) -> core::Result<()> {
        let bytes = self.estimate.bytes(shape)?;
        if bytes > self.run.as_ref().map_or_else(machine_memory, |run| run.limit()) {
            return Err(Error::out_of_memory(&format!("{} on shape {shape}", self.estimate.method), bytes));
        }
        self.run.iter().for_each(|run| run.expect_solver(bytes));
        Ok(())
    }

    /// Starts the estimator on one row of the states that the aggregate left for the plan.
    pub fn resume(&self, states: &ArrayRef, row: usize) -> Result<Option<Estimation>> {
        let mut group = Group::default();
        group.merge(self, states, row)?;
        Ok(group.start(self))
    }

    /// Computes for each group: side by side, if there is memory for a solver on every thread.
    pub fn for_each<T: Send, U: Send>(
        &self,
        groups: Vec<T>,
        compute: impl Fn(T) -> Result<U> + Sync,
    ) -> Result<Vec<U>> {
        let one = |group| self.estimate.job.check().or_fail().and_then(|()| compute(group));
        if groups.len() > 1 && self.run.as_ref().is_none_or(|run| run.fits_parallel_solvers()) {
            groups.into_par_iter().map(one).collect()
        } else {
            groups.into_iter().map(one).collect()
        }
    }

    /// The column of some results.
    pub fn column(&self, outcomes: Vec<Option<Outcome>>) -> ArrayRef {
        stored::outcomes(self.estimate.method.estimator().returns(), outcomes)
    }
}
