//! The loop over passes. Each is one query, which advances every unfinished estimate by a step.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::internal_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::TryStreamExt;
use itertools::Itertools;
use kronfusion_core::{Accumulator, Error, Estimation, Part, Request, Step, message};
use kronfusion_udfs::execution::{Aggregation, Estimator, OrFail, Run, fail};

use super::pass::{Pass, Wanted};
use crate::plan::calls::aggregation;
use crate::plan::wrapper::Wrapper;

/// A rule for the query of each further pass, such as one that moves it to workers. It extends a `SessionConfig`.
#[derive(Debug)]
pub struct Placement(pub Arc<dyn PhysicalOptimizerRule + Send + Sync>);

/// One group's estimate, on its way.
pub(super) struct Pending {
    /// Which of the aggregate's calls it is of, and the key of its group as one row.
    call: usize,
    key: Vec<ArrayRef>,
    estimation: Estimation,
    /// The pass that it asked for last, once that has been run.
    pass: Option<Accumulator>,
}

/// Runs the passes for the estimators of one aggregate.
pub(super) struct Driver {
    /// The stage of the aggregate that sees its rows.
    aggregate: AggregateExec,
    /// `None` for a call that is no estimator.
    calls: Vec<Option<Aggregation>>,
    run: Arc<Run>,
}

impl Driver {
    pub fn new(aggregate: &AggregateExec, run: Arc<Run>) -> Result<Self> {
        let calls = aggregate.aggr_expr().iter().map(|call| {
            call.fun()
                .inner()
                .is::<Estimator>()
                .then(|| aggregation(aggregate, call, Some(Arc::clone(&run))))
                .transpose()
        });
        Ok(Self { aggregate: aggregate.clone(), calls: calls.try_collect()?, run })
    }

    fn call(&self, at: usize) -> Result<&Aggregation> {
        self.calls[at].as_ref().ok_or_else(|| internal_datafusion_err!("the stages of an aggregate differ"))
    }

    /// Takes up one row of the states that a call left.
    pub fn resume(&self, call: usize, key: Vec<ArrayRef>, states: &ArrayRef, row: usize) -> Result<Pending> {
        let estimation = self.call(call)?.resume(states, row)?;
        let estimation =
            estimation.ok_or_else(|| internal_datafusion_err!("an unfinished group has no samples"))?;
        Ok(Pending { call, key, estimation, pass: None })
    }

    /// Runs passes until every estimate is done. Returns the result of each as one row, in the order of `pending`.
    pub async fn finish(
        self: &Arc<Self>,
        pending: Vec<Pending>,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<ArrayRef>> {
        let (mut pending, mut done) = (pending.into_iter().enumerate().collect_vec(), Vec::new());
        while let Some(call) = pending.first().map(|(_, first)| first.call) {
            let driver = Arc::clone(self);
            let advance = |(place, mut one): (usize, Pending)| {
                let step = match one.estimation.advance(one.pass.take().map(Ok)) {
                    // As in the aggregate, one group without a result must not fail the others.
                    Err(Error::NoEstimate(_)) if !one.key.is_empty() => None,
                    step => Some(step.or_fail()?),
                };
                Ok((place, one, step))
            };
            let steps = SpawnedTask::spawn_blocking(move || driver.call(call)?.for_each(pending, advance));
            let mut requests = Vec::new();
            pending = Vec::new();
            for (place, one, step) in
                steps.await.map_err(|error| DataFusionError::ExecutionJoin(error.into()))??
            {
                match step {
                    None => done.push((place, self.call(one.call)?.column(vec![None]))),
                    Some(Step::Done(outcome)) => {
                        done.push((place, self.call(one.call)?.column(vec![Some(outcome)])))
                    }
                    Some(Step::Pass(request)) => {
                        requests.push((Wanted { call: one.call, key: one.key.clone() }, request));
                        pending.push((place, one));
                    }
                }
            }
            let passes = if requests.is_empty() { Vec::new() } else { self.query(requests, context).await? };
            pending.iter_mut().zip(passes).for_each(|((_, one), pass)| one.pass = Some(pass));
        }
        Ok(done.into_iter().sorted_by_key(|(place, _)| *place).map(|(_, result)| result).collect())
    }

    /// Runs each request over all rows of its group, in one query.
    async fn query(
        &self,
        requests: Vec<(Wanted, Request)>,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<Accumulator>> {
        refuse_volatile(&self.aggregate)?;
        let mut plan =
            Wrapper::around(reset_plan_states(Arc::new(self.aggregate.clone()))?, Pass::of(&requests)?);
        if let Some(placement) = context.session_config().get_extension::<Placement>() {
            plan = placement.0.optimize(plan, context.session_config().options())?;
        }
        let mut totals =
            requests.iter().map(|(_, request)| request.accumulator(&self.run.job())).collect_vec();
        let mut batches = execute_stream(plan, Arc::clone(context))?;
        while let Some(batch) = batches.try_next().await? {
            Pass::merge(&batch, &mut totals)?;
        }
        Ok(totals)
    }
}

fn refuse_volatile(aggregate: &AggregateExec) -> Result<()> {
    let volatile = |node: &dyn ExecutionPlan| {
        let found = node.apply_expressions(&mut |expr| {
            Ok(if is_volatile(expr) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })?;
        Ok::<_, DataFusionError>(found == TreeNodeRecursion::Stop)
    };
    if volatile(aggregate)? || aggregate.input().exists(|node| volatile(node.as_ref()))? {
        let message = message![
            "the samples do not fit in memory and must be scanned again, but a volatile function such as random() \
             would give other rows each time";
            "COPY the rows to a file first, or raise ", Part::setting("memory_limit")
        ];
        return fail(DataFusionError::Execution, message);
    }
    Ok(())
}
