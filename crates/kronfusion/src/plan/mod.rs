//! The physical planning rule, and the nodes that it adds.
//!
//! A session has one query planner, which may be the user's, so this works on the finished plan instead.

mod calls;
mod job;
mod joins;
mod locate;
mod order;
mod passes;
mod stock;
mod unnest;
mod unprinted;
mod windows;
mod wrapper;

use std::sync::Arc;

pub use calls::{has_estimator, scans};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::AggregateUDF;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode, AggregateOutputMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use itertools::Itertools;
pub use job::with_config;
pub(crate) use joins::HoldModels;
pub use joins::holds_left;
use kronfusion_udfs::execution::{Estimator, RunSlot, TensorAgg, is_tensor_function};
pub(crate) use order::InFileOrder;
pub use order::partitioned_as;
pub use passes::{Pass, Placement};
use stock::{Tags, Untagged};
pub(crate) use unnest::ModelsBelowUnnest;
pub use unprinted::Unprinted;
pub(crate) use windows::UnorderedWindowsFirst;
pub use wrapper::{Behaviour, Rows, Wrapper};

use crate::table::TensorScanExec;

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
        bind_plan(plan, config, true)
    }
}

/// Applies our last planning rule to a stage that a worker runs. The groups that need more passes are left for its driver.
pub fn bind_stage(plan: Arc<dyn ExecutionPlan>, config: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
    bind_plan(plan, config, false)
}

/// Whether [`bind_stage`] puts this node back, so that it need not travel.
pub fn is_binding(node: &Arc<dyn ExecutionPlan>) -> bool {
    node.is::<Wrapper<locate::NameRows>>()
        || node.is::<Wrapper<locate::NameGroups>>()
        || node.is::<Wrapper<Tags>>()
}

/// Whether a plan has any of our scans or functions.
pub fn has_tensors(plan: &Arc<dyn ExecutionPlan>) -> Result<bool> {
    plan.exists(|node| {
        Ok(node.is::<TensorScanExec>() || our_aggregate(node).is_some() || calls_tensor_function(node)?)
    })
}

/// The node, if it is an aggregate with any of our calls.
pub fn our_aggregate(node: &Arc<dyn ExecutionPlan>) -> Option<&AggregateExec> {
    node.downcast_ref::<AggregateExec>().filter(|node| node.aggr_expr().iter().any(|call| is_ours(call)))
}

fn bind_plan(
    plan: Arc<dyn ExecutionPlan>,
    config: &ConfigOptions,
    runs_passes: bool,
) -> Result<Arc<dyn ExecutionPlan>> {
    // Operators gather rows into batches of this many, which for tensors could be gigabytes.
    let configured = config.execution.batch_size.get();
    let batch_rows =
        scans(&plan).iter().filter_map(|scan| scan.batch_rows()).min().filter(|&rows| rows < configured);
    let (slot, mut bound, mut state_bytes) = (RunSlot::default(), false, None);
    let rewrite = |node: Arc<dyn ExecutionPlan>| {
        if let Some((filter, rows)) = node.downcast_ref::<FilterExec>().zip(batch_rows) {
            return Ok(Transformed::yes(Arc::new(filter.with_batch_size(rows)?) as _));
        }
        if let Some(join) = joins::fitting_once(&node, &slot)? {
            return Ok(Transformed::yes(join));
        }
        let Some(aggregate) = our_aggregate(&node) else {
            return Ok(if calls_tensor_function(&node)? {
                Transformed::yes(locate::wrap(unprinted::hide_models(node)?))
            } else {
                Transformed::no(node)
            });
        };
        bound = true;
        if !aggregate.group_expr().is_empty() {
            state_bytes = state_bytes.max(Some(group_bytes(aggregate)));
        }
        bind_aggregate(aggregate, &slot, runs_passes).map(Transformed::yes)
    };
    let plan = plan.transform_up(rewrite).data()?;
    if !bound && batch_rows.is_none() {
        return Ok(plan);
    }
    let job = job::Job::new(slot, job::Batches { rows: batch_rows, state_bytes });
    Ok(Wrapper::around(plan.transform_up(with_one_writer).data()?, job))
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

fn is_ours(call: &AggregateFunctionExpr) -> bool {
    call.fun().inner().is::<Estimator>() || call.fun().inner().is::<TensorAgg>()
}

/// About the bytes of one group's states, as far as planning can tell.
fn group_bytes(aggregate: &AggregateExec) -> usize {
    /// What a group may keep of its samples without asking, and a guess where only the rows tell the shape.
    const LEAST: usize = 64 << 10;
    let of_call = |call: &Arc<AggregateFunctionExpr>| {
        if call.fun().inner().is::<TensorAgg>() {
            return TensorAgg::state_bytes(&call.expressions()).unwrap_or(LEAST);
        }
        let axes = calls::aggregation(aggregate, call, None).ok().and_then(|call| call.reader?.axes());
        axes.map_or(0, |axes| kronfusion_core::GramAccumulator::bytes_for(axes.shape())).max(LEAST)
    };
    aggregate.aggr_expr().iter().filter(|call| is_ours(call)).map(of_call).fold(0, usize::saturating_add)
}

/// The same aggregate, using the run in `slot`, below the nodes that finish its work.
fn bind_aggregate(
    aggregate: &AggregateExec,
    slot: &RunSlot,
    runs_passes: bool,
) -> Result<Arc<dyn ExecutionPlan>> {
    let raw = aggregate.mode().input_mode() == AggregateInputMode::Raw;
    let untagged = |call: &Arc<AggregateFunctionExpr>| Untagged::of(call, aggregate.input()).filter(|_| raw);
    let untagged = aggregate.aggr_expr().iter().map(untagged).collect_vec();
    let calls = aggregate.aggr_expr().iter().zip(&untagged);
    let calls: Vec<_> =
        calls.map(|(call, untagged)| bind(call, aggregate, slot, untagged.as_ref())).try_collect()?;
    let keys = calls::key_columns(aggregate);
    let columns = |leaves: fn(&AggregateFunctionExpr) -> bool| {
        calls.iter().positions(|call| leaves(call)).map(|at| keys + at).collect_vec()
    };
    let (faults, rescans) = (columns(locate::leaves_faults), columns(passes::rescans));
    let bound = match faults.is_empty() && rescans.is_empty() {
        true => aggregate.with_new_aggr_exprs(calls),
        false => {
            let (group_by, filters) = (aggregate.group_expr().clone(), aggregate.filter_expr().to_vec());
            let (input, schema) = (Arc::clone(aggregate.input()), aggregate.input_schema());
            AggregateExec::try_new(*aggregate.mode(), group_by, calls, filters, input, schema)?
        }
    };
    let mut node = locate::wrap(Arc::new(bound));
    if untagged.iter().any(Option::is_some) {
        node = Wrapper::around(node, Tags::new(untagged.into_iter().flatten().collect()));
    }
    if !faults.is_empty() {
        node = Wrapper::around(node, locate::NameGroups { keys, columns: faults });
    }
    if runs_passes && !rescans.is_empty() {
        let passes = passes::Passes::new(slot, keys, rescans, &node)?;
        node = Wrapper::around(node, passes);
    }
    Ok(node)
}

/// The same call, using the run in `slot`. In a last stage it leaves to the plan what it cannot do itself.
fn bind(
    call: &Arc<AggregateFunctionExpr>,
    aggregate: &AggregateExec,
    slot: &RunSlot,
    untagged: Option<&Untagged>,
) -> Result<Arc<AggregateFunctionExpr>> {
    let (function, last) = (call.fun().inner(), aggregate.mode().output_mode() == AggregateOutputMode::Final);
    let bound: AggregateUDF = match function.downcast_ref::<Estimator>() {
        Some(estimator) => {
            let stored = untagged.map(|untagged| Arc::clone(&untagged.field));
            estimator.clone().with_rescans(last && estimator.may_rescan()).bind(slot, stored)
        }
        None if function.is::<TensorAgg>() => TensorAgg::leaving_faults(last).into(),
        None => return Ok(Arc::clone(call)),
    };
    let builder =
        AggregateExprBuilder::new(Arc::new(bound), call.expressions()).schema(aggregate.input_schema());
    let builder =
        builder.alias(call.name()).order_by(call.order_bys().to_vec()).with_distinct(call.is_distinct());
    Ok(Arc::new(builder.human_display(call.human_display().unwrap_or(call.name())).build()?))
}

fn calls_tensor_function(node: &Arc<dyn ExecutionPlan>) -> Result<bool> {
    calls::has_expression(node, |expr| {
        expr.downcast_ref::<ScalarFunctionExpr>().is_some_and(|call| is_tensor_function(call.fun()))
    })
}
