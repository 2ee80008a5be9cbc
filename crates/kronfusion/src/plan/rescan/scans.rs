//! The loop of scans, each of which advances every unfinished estimate by a step.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::exec_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use futures::TryStreamExt;
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, GramAccumulator, Grams, Scans, Stage};
use kronfusion_udfs::execution::{Run, to_datafusion};
use rayon::prelude::*;

use super::Traces;
use crate::plan::{Placement, Wrapper};

/// An estimate that needs more scans.
pub(super) struct Pending {
    /// Which of the aggregate's calls it is of, and the key of its group as one row.
    pub call: usize,
    pub key: Vec<ArrayRef>,
    pub scans: Box<Scans>,
}

/// Scans until every estimate is done. The fits are in the order of `pending`.
pub(super) async fn finish(
    aggregate: &AggregateExec,
    pending: Vec<Pending>,
    context: &Arc<TaskContext>,
    run: &Arc<Run>,
) -> Result<Vec<Fit>> {
    refuse_volatile(aggregate)?;
    let (mut pending, mut done) = (pending.into_iter().enumerate().collect_vec(), Vec::new());
    while !pending.is_empty() {
        let (places, waiting): (Vec<_>, Vec<_>) = pending.into_iter().unzip();
        let (totals, job) = (scan(aggregate, &waiting, context).await?, run.job());
        let parallel = run.fits_parallel_solvers();
        let advance = move |(Pending { call, key, scans }, total): (Pending, _)| {
            Ok((call, key, scans.advance(total, &job)?))
        };
        let stages = SpawnedTask::spawn_blocking(move || {
            let each_thread = if parallel { 1 } else { usize::MAX };
            waiting
                .into_par_iter()
                .zip(totals)
                .with_min_len(each_thread)
                .map(advance)
                .collect::<kronfusion_core::Result<Vec<_>>>()
        });
        let stages = stages.await.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?;
        pending = Vec::new();
        for (place, (call, key, stage)) in places.into_iter().zip(stages.map_err(to_datafusion)?) {
            match stage {
                Stage::Done(fit) => done.push((place, *fit)),
                Stage::Scan(scans) => pending.push((place, Pending { call, key, scans })),
            }
        }
    }
    Ok(done.into_iter().sorted_by_key(|(place, _)| *place).map(|(_, fit)| fit).collect())
}

/// The partial traces of each estimate, over the whole input.
async fn scan(
    aggregate: &AggregateExec,
    pending: &[Pending],
    context: &Arc<TaskContext>,
) -> Result<Vec<GramAccumulator>> {
    let mut plan = Wrapper::around(reset_plan_states(Arc::new(aggregate.clone()))?, Traces::of(pending)?);
    if let Some(placement) = context.session_config().get_extension::<Placement>() {
        plan = placement.0.optimize(plan, context.session_config().options())?;
    }
    let (mut batches, mut totals) = (plan.execute(0, Arc::clone(context))?, Vec::new());
    // Each worker gives a row for every estimate.
    let mut places = (0..pending.len()).cycle();
    while let Some(batch) = batches.try_next().await? {
        for (row, place) in (0..batch.num_rows()).zip(&mut places) {
            if totals.len() == place {
                totals.push(pending[place].scans.tracer().accumulator().map_err(to_datafusion)?);
            }
            if let Some(part) = Grams::from_row(batch.column(0), row).map_err(to_datafusion)? {
                totals[place].merge(part).map_err(to_datafusion)?;
            }
        }
    }
    Ok(totals)
}

fn refuse_volatile(aggregate: &AggregateExec) -> Result<()> {
    let volatile = |node: &dyn ExecutionPlan| {
        let found = node.apply_expressions(&mut |expr| {
            Ok(if is_volatile(expr) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })?;
        Ok::<_, DataFusionError>(found == TreeNodeRecursion::Stop)
    };
    if volatile(aggregate)? || aggregate.input().exists(|node| volatile(node.as_ref()))? {
        return exec_err!(
            "the samples do not fit in memory and must be scanned again, but a volatile function such as random() \
             would give other rows each time; COPY the rows to a file first, or raise the memory limit"
        );
    }
    Ok(())
}
