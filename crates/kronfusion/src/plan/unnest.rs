//! Keeping a model from being copied for each of its edges.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Projection, Unnest};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, Grams};

/// Computes what a query takes from a model or from statistics below an `unnest`, which would repeat them whole.
#[derive(Debug)]
pub(crate) struct ModelsBelowUnnest;

impl OptimizerRule for ModelsBelowUnnest {
    fn name(&self) -> &str {
        "kronfusion_models_below_unnest"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let lowered = match &plan {
            LogicalPlan::Projection(projection) => lower(projection)?,
            _ => None,
        };
        Ok(lowered.map_or(Transformed::no(plan), Transformed::yes))
    }
}

/// `None` unless the projection takes something from a column of models that the `unnest` below it passes on.
fn lower(projection: &Projection) -> Result<Option<LogicalPlan>> {
    let LogicalPlan::Unnest(Unnest { input, exec_columns, options, .. }) = &*projection.input else {
        return Ok(None);
    };
    let stored =
        input.schema().iter().filter(|(_, field)| Fit::is(field.data_type()) || Grams::is(field.data_type()));
    let large: HashSet<_> =
        stored.map(Column::from).filter(|column| !exec_columns.contains(column)).collect();
    let mut below = Vec::new();
    let mut replace = |expr: Expr| {
        let of_large =
            expr.any_column_refs() && expr.column_refs().into_iter().all(|column| large.contains(column));
        if !(matches!(expr, Expr::ScalarFunction(_)) && of_large && !expr.is_volatile()) {
            return Ok(Transformed::no(expr));
        }
        let name = format!("kronfusion part {} of {}", below.len(), input.schema().fields().len());
        below.push(expr.alias(&name));
        Ok(Transformed::new(Expr::Column(Column::from_name(name)), true, TreeNodeRecursion::Jump))
    };
    let mut above = Vec::new();
    for (expr, (table, field)) in projection.expr.iter().zip(projection.schema.iter()) {
        let lowered = expr.clone().unalias().transform_down(&mut replace).data()?;
        above.push(lowered.alias_qualified(table.cloned(), field.name()));
    }
    if below.is_empty() {
        return Ok(None);
    }
    let used: HashSet<_> = above.iter().flat_map(Expr::column_refs).collect();
    let kept = input
        .schema()
        .columns()
        .into_iter()
        .filter(|column| !large.contains(column) || used.contains(column));
    let plan = LogicalPlanBuilder::from(Arc::clone(input))
        .project(kept.map(Expr::Column).chain(below).collect_vec())?;
    plan.unnest_columns_with_options(exec_columns.clone(), options.clone())?.project(above)?.build().map(Some)
}
