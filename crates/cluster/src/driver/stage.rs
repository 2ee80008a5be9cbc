//! Which part of a plan runs on the workers.
//!
//! A stage is a scan with all the operators above it that take each row by itself, up to the first half of an
//! aggregate. It gives the same result when its row groups are shared out in any way, so any share can be
//! repeated elsewhere. datafusion-distributed's own planner would make one run of the whole query, which can
//! neither survive a worker nor scan again.

use std::sync::Arc;

use datafusion::common::{JoinType, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ExecutionPlanProperties, ReplaceChildrenOptions, collect,
};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use kronfusion::execution::{Behaviour, NameRows, Pass, Rows, TensorScanExec, Wrapper, holds_left, scans};
use kronfusion::{Fit, Stored};

use super::Cluster;
use super::scan::Scan;
use super::spool::Spool;

type Plan = Arc<dyn ExecutionPlan>;

/// Puts each largest stage of a plan on the workers.
#[derive(Debug)]
pub struct OnWorkers;

impl PhysicalOptimizerRule for OnWorkers {
    fn name(&self) -> &str {
        "kronfusion_on_workers"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        place(&plan)
    }
}

fn place(node: &Plan) -> Result<Plan> {
    let on_workers = |stage: Plan| Wrapper::around(stage, Workers::default());
    let inputs: Vec<_> = match node.children()[..] {
        _ if node.is::<Wrapper<Workers>>() => return Ok(Arc::clone(node)),
        _ if is_stage(node) => return Ok(on_workers(Arc::clone(node))),
        [input] if is_stage(input) => vec![on_workers(limited(node, input).unwrap_or(Arc::clone(input)))],
        ref inputs => inputs.iter().copied().map(place).collect::<Result<_>>()?,
    };
    if inputs.iter().zip(node.children()).all(|(new, old)| Arc::ptr_eq(new, old)) {
        return Ok(Arc::clone(node));
    }
    // Each partition of a union is in the order of its constants, which is lost when workers' results are joined.
    let ordered = |(input, required): (Plan, Option<OrderingRequirements>)| match required
        .map(|any| any.into_single())
    {
        Some(order) if !input.equivalence_properties().ordering_satisfy_requirement(order.clone())? => {
            Ok(Arc::new(SortExec::new(order.into(), input).with_preserve_partitioning(true)) as Plan)
        }
        _ => Ok(input),
    };
    with_children(
        node,
        inputs.into_iter().zip(node.required_input_ordering()).map(ordered).collect::<Result<_>>()?,
    )
}

/// Whether a node has a limit that datafusion-proto, which keeps 32 bits of it, would change.
fn has_huge_limit(node: &Plan) -> bool {
    node.fetch().is_some_and(|rows| u32::try_from(rows).is_err())
}

fn with_children(node: &Plan, children: Vec<Plan>) -> Result<Plan> {
    Arc::clone(node)
        .replace_children(children, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
}

fn is_stage(node: &Plan) -> bool {
    if let Some(scan) = node.downcast_ref::<TensorScanExec>() {
        // Files of models are small, and often lie where only the driver can read them.
        return !scan
            .stored_schemas()
            .any(|schema| schema.fields().iter().any(|field| Fit::is(field.data_type())));
    }
    let by_row = node.is::<ProjectionExec>()
        || node.is::<FilterExec>()
        || node.is::<UnnestExec>()
        || node.is::<UnionExec>()
        || node.is::<LocalLimitExec>()
        || node.is::<Wrapper<NameRows>>()
        || node.is::<Wrapper<Pass>>()
        || node.downcast_ref::<AggregateExec>().is_some_and(|aggregate| {
            // The states of several workers would be merged in any order.
            *aggregate.mode() == AggregateMode::Partial && !scans(node).iter().any(|scan| scan.is_in_order())
        });
    !has_huge_limit(node)
        && (by_row || broadcasts(node))
        && node.children().into_iter().skip(usize::from(!by_row)).all(is_stage)
}

/// Whether a node is a join that holds its whole left side, and need not know which of those rows found a match.
fn broadcasts(node: &Plan) -> bool {
    use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
    let by_row = |kind: &JoinType| matches!(kind, Inner | Right | RightSemi | RightAnti | RightMark);
    holds_left(node)
        && node.downcast_ref::<HashJoinExec>().is_none_or(|join| !join.null_aware && by_row(join.join_type()))
        && node.downcast_ref::<NestedLoopJoinExec>().is_none_or(|join| by_row(join.join_type()))
}

/// The rows of `input` that a node with a `LIMIT` could keep.
fn limited(node: &Plan, input: &Plan) -> Option<Plan> {
    let (rows, input) = (node.fetch().filter(|_| !has_huge_limit(node))?, Arc::clone(input));
    match node.downcast_ref::<SortExec>() {
        Some(sort) => Some(Arc::new(
            SortExec::new(sort.expr().clone(), input).with_preserve_partitioning(true).with_fetch(Some(rows)),
        )),
        None => node.is::<CoalescePartitionsExec>().then(|| Arc::new(LocalLimitExec::new(input, rows)) as _),
    }
}

/// The stage with the left side of each join replaced by its rows.
fn with_broadcasts(node: Plan, context: &Arc<TaskContext>) -> BoxFuture<'_, Result<Plan>> {
    async move {
        let mut children: Vec<Plan> = Vec::new();
        for (at, child) in node.children().into_iter().cloned().enumerate() {
            children.push(if at == 0 && broadcasts(&node) {
                let side = place(&child)?;
                let (schema, rows) = (side.schema(), collect(side, Arc::clone(context)).await?);
                MemorySourceConfig::try_new_exec(&[rows], schema, None)?
            } else {
                with_broadcasts(child, context).await?
            });
        }
        if children.is_empty() { Ok(node) } else { with_children(&node, children) }
    }
    .boxed()
}

/// Runs its input on the workers.
#[derive(Debug, Default)]
struct Workers {
    metrics: ExecutionPlanMetricsSet,
}

impl Behaviour for Workers {
    const NAME: &str = "WorkersExec";

    fn describe(&self) -> String {
        "runs=a share of the row groups on each worker".into()
    }

    fn fresh(&self) -> Self {
        Self::default()
    }

    fn output(&self, input: &Plan) -> Rows {
        Rows::Gathered(input.schema())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        input: &Plan,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let cluster = context.session_config().get_extension::<Cluster>();
        let cluster =
            cluster.ok_or_else(|| internal_datafusion_err!("a plan for workers runs without any"))?;
        let (stage, metrics) = (Arc::clone(input), self.metrics.clone());
        let batches = stream::once(async move {
            let stage = with_broadcasts(stage, &context).await?;
            let spools = Scan::run(cluster.links()?, stage, context, metrics).await?;
            Ok::<_, DataFusionError>(stream::iter(spools).flat_map(Spool::into_batches))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches.try_flatten())))
    }
}
