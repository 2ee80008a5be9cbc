//! The physical planning rule, and the nodes that it adds.
//!
//! A session has one query planner, which may be the user's, so this works on the finished plan instead.

mod job;
mod joins;
mod locate;
mod rescan;
mod stock;
mod wrapper;

use std::sync::Arc;

use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode, AggregateOutputMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use itertools::Itertools;
pub(crate) use joins::HoldModels;
pub use joins::holds_left;
use kronfusion_udfs::execution::{Estimator, RunSlot, TensorAgg, is_tensor_function};
pub use locate::Rows;
pub use rescan::Traces;
use stock::{Tags, Untagged};
pub use wrapper::{Behaviour, Wrapper};

use crate::table::TensorScanExec;

/// The rule that moves the scans of a plan to workers, as an extension of the driver's `SessionConfig`.
#[derive(Debug)]
pub struct Placement(pub Arc<dyn PhysicalOptimizerRule + Send + Sync>);

/// Connects the tensor functions of a plan to its memory pool, and lets them scan again and name what is at fault.
#[derive(Debug)]
pub struct TensorPlans;

impl PhysicalOptimizerRule for TensorPlans {
    fn name(&self) -> &str {
        "kronfusion_tensor_plans"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // Operators gather rows into batches of this many, which for tensors could be gigabytes.
        let configured = config.execution.batch_size.get();
        let batch_rows =
            scans(&plan).iter().filter_map(|scan| scan.batch_rows()).min().filter(|&rows| rows < configured);
        let (slot, mut bound, mut grouped) = (RunSlot::default(), false, false);
        let rewrite = |node: Arc<dyn ExecutionPlan>| {
            if let Some((filter, rows)) = node.downcast_ref::<FilterExec>().zip(batch_rows) {
                return Ok(Transformed::yes(Arc::new(filter.with_batch_size(rows)?) as _));
            }
            if let Some(join) = joins::fitting_once(&node, &slot)? {
                return Ok(Transformed::yes(join));
            }
            let Some(aggregate) = node
                .downcast_ref::<AggregateExec>()
                .filter(|node| node.aggr_expr().iter().any(|call| is_ours(call)))
            else {
                return Ok(if calls_tensor_function(&node)? {
                    Transformed::yes(locate::wrap(node))
                } else {
                    Transformed::no(node)
                });
            };
            bound = true;
            grouped |= !aggregate.group_expr().is_empty() && has_estimator(aggregate);
            let raw = aggregate.mode().input_mode() == AggregateInputMode::Raw;
            let untagged = aggregate
                .aggr_expr()
                .iter()
                .map(|call| Untagged::of(call, aggregate.input()).filter(|_| raw))
                .collect_vec();
            let calls = aggregate
                .aggr_expr()
                .iter()
                .zip(&untagged)
                .map(|(call, untagged)| bind(call, aggregate, &slot, untagged.as_ref()));
            let mut node =
                locate::wrap(Arc::new(aggregate.with_new_aggr_exprs(calls.collect::<Result<Vec<_>>>()?)));
            if untagged.iter().any(Option::is_some) {
                node = Wrapper::around(node, Tags::new(untagged.into_iter().flatten().collect()));
            }
            if aggregate.mode().output_mode() == AggregateOutputMode::Final {
                node = rescan::wrap(locate::name_groups(node, aggregate, &slot), aggregate, &slot);
            }
            Ok(Transformed::yes(node))
        };
        let plan = plan.transform_up(rewrite).data()?;
        if !bound && batch_rows.is_none() {
            return Ok(plan);
        }
        let job = job::Job::new(slot, job::Batches { rows: batch_rows, grouped });
        Ok(Wrapper::around(plan.transform_up(with_one_writer).data()?, job))
    }
}

/// Merges the inputs of a repartition, which in DataFusion 55 deadlocks when two of them spill at once
/// (<https://github.com/apache/datafusion/issues/24883>). The inputs still run in parallel.
fn with_one_writer(node: Arc<dyn ExecutionPlan>) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    let shared = |node: &&RepartitionExec| {
        !node.preserve_order() && node.input().output_partitioning().partition_count() > 1
    };
    let Some(repartition) = node.downcast_ref().filter(shared) else { return Ok(Transformed::no(node)) };
    let merged = Arc::new(CoalescePartitionsExec::new(Arc::clone(repartition.input())));
    Ok(Transformed::yes(Arc::new(RepartitionExec::try_new(merged, repartition.partitioning().clone())?)))
}

/// How many columns of an aggregate's result are the group's key.
fn key_columns(aggregate: &AggregateExec) -> usize {
    aggregate.schema().fields().len() - aggregate.aggr_expr().len()
}

/// The stage of an aggregate that sees its rows, from the last stage down.
fn first_stage(plan: &Arc<dyn ExecutionPlan>) -> Result<&AggregateExec> {
    std::iter::successors(Some(plan), |node| node.children().first().copied())
        .filter_map(|node| node.downcast_ref::<AggregateExec>())
        .find(|stage| stage.mode().input_mode() == AggregateInputMode::Raw)
        .ok_or_else(|| internal_datafusion_err!("an aggregate has no first stage"))
}

/// Whether any call of an aggregate is an estimator.
pub fn has_estimator(aggregate: &AggregateExec) -> bool {
    aggregate.aggr_expr().iter().any(|call| call.fun().inner().is::<Estimator>())
}

fn is_ours(call: &AggregateFunctionExpr) -> bool {
    call.fun().inner().is::<Estimator>() || call.fun().inner().is::<TensorAgg>()
}

/// The same call, using the run in `slot`.
fn bind(
    call: &Arc<AggregateFunctionExpr>,
    aggregate: &AggregateExec,
    slot: &RunSlot,
    untagged: Option<&Untagged>,
) -> Result<Arc<AggregateFunctionExpr>> {
    let function = call.fun().inner();
    let estimator = function
        .downcast_ref::<Estimator>()
        .map(|function| function.bind(slot, untagged.map(|untagged| Arc::clone(&untagged.field))));
    let Some(bound) = estimator.or_else(|| Some(function.downcast_ref::<TensorAgg>()?.bind(slot))) else {
        return Ok(Arc::clone(call));
    };
    let builder = AggregateExprBuilder::new(Arc::new(bound), call.expressions())
        .schema(aggregate.input_schema())
        .alias(call.name());
    let builder = builder.order_by(call.order_bys().to_vec()).with_distinct(call.is_distinct());
    Ok(Arc::new(builder.human_display(call.human_display().unwrap_or(call.name())).build()?))
}

fn calls_tensor_function(node: &Arc<dyn ExecutionPlan>) -> Result<bool> {
    has_expression(node, |expr| {
        expr.downcast_ref::<ScalarFunctionExpr>().is_some_and(|call| is_tensor_function(call.fun()))
    })
}

/// Whether any part of a node's expressions is `wanted`.
fn has_expression(
    node: &Arc<dyn ExecutionPlan>,
    wanted: impl Fn(&Arc<dyn PhysicalExpr>) -> bool,
) -> Result<bool> {
    let found = node.apply_expressions(&mut |expr| {
        let found = expr.exists(|expr| Ok(wanted(expr)))?;
        Ok(if found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(found == TreeNodeRecursion::Stop)
}

/// Our scans in a plan.
pub fn scans(plan: &Arc<dyn ExecutionPlan>) -> Vec<&TensorScanExec> {
    plan.downcast_ref().into_iter().chain(plan.children().into_iter().flat_map(scans)).collect()
}
