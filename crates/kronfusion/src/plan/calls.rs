//! What the rules and nodes ask of a plan.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use itertools::Itertools;
use kronfusion_udfs::execution::{Aggregation, Estimator, Run};

use crate::table::TensorScanExec;

/// How many columns of an aggregate's result are the group's key.
pub(super) fn key_columns(aggregate: &AggregateExec) -> usize {
    aggregate.schema().fields().len() - aggregate.aggr_expr().len()
}

/// The stage of an aggregate that sees its rows, from the last stage down.
pub(super) fn first_stage(plan: &Arc<dyn ExecutionPlan>) -> Result<&AggregateExec> {
    std::iter::successors(Some(plan), |node| node.children().first().copied())
        .filter_map(|node| node.downcast_ref::<AggregateExec>())
        .find(|stage| stage.mode().input_mode() == AggregateInputMode::Raw)
        .ok_or_else(|| internal_datafusion_err!("an aggregate has no first stage"))
}

/// Whether any call of an aggregate is an estimator.
pub fn has_estimator(aggregate: &AggregateExec) -> bool {
    aggregate.aggr_expr().iter().any(|call| call.fun().inner().is::<Estimator>())
}

/// Whether any part of a node's expressions is `wanted`.
pub(super) fn has_expression(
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

/// One call of an estimator in an aggregate.
pub(super) fn aggregation(
    aggregate: &AggregateExec,
    call: &AggregateFunctionExpr,
    run: Option<Arc<Run>>,
) -> Result<Aggregation> {
    let (exprs, schema) = (call.expressions(), aggregate.input_schema());
    let fields: Vec<_> = exprs.iter().map(|expr| expr.return_field(&schema)).try_collect()?;
    let estimator = call.fun().inner().downcast_ref::<Estimator>();
    estimator
        .ok_or_else(|| internal_datafusion_err!("{} is no estimator", call.name()))?
        .aggregation(&exprs, &fields, run)
}

/// A schema in which these columns, which hold a result and what was left beside it, have the result alone.
pub(super) fn with_results(schema: &Schema, columns: &[usize]) -> SchemaRef {
    let mut fields = schema.fields().to_vec();
    for &at in columns {
        if let DataType::Struct(members) = fields[at].data_type() {
            fields[at] = Arc::new(fields[at].as_ref().clone().with_data_type(members[0].data_type().clone()));
        }
    }
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}
