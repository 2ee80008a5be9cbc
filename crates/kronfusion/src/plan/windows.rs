//! Letting a window without `ORDER BY` see the order of the files, and not that of another window's sort.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Window};
use datafusion::optimizer::AnalyzerRule;
use itertools::Itertools;

/// Computes the windows of a `SELECT` that sort least first. DataFusion starts with those that sort most.
#[derive(Debug)]
pub(crate) struct UnorderedWindowsFirst;

fn as_window(plan: &LogicalPlan) -> Option<&Window> {
    if let LogicalPlan::Window(window) = plan { Some(window) } else { None }
}

/// Whether a window orders its rows, and how many keys it partitions them by if it does not.
fn sorting(window: &Window) -> (bool, usize) {
    match window.window_expr.first().map(|expr| expr.clone().unalias()) {
        Some(Expr::WindowFunction(call)) if call.params.order_by.is_empty() => {
            (false, call.params.partition_by.len())
        }
        _ => (true, 0),
    }
}

impl AnalyzerRule for UnorderedWindowsFirst {
    fn name(&self) -> &str {
        "kronfusion_unordered_windows_first"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let reorder = |plan: LogicalPlan| {
            let mut stack =
                std::iter::successors(as_window(&plan), |window| as_window(&window.input)).collect_vec();
            stack.reverse();
            let Some(input) = stack.first().map(|window| &window.input) else {
                return Ok(Transformed::no(plan));
            };
            let mut used = stack.iter().flat_map(|window| &window.window_expr).flat_map(Expr::column_refs);
            if stack.is_sorted_by_key(|window| sorting(window))
                || !used.all(|column| input.schema().has_column(column))
            {
                return Ok(Transformed::no(plan));
            }
            let mut rows = LogicalPlanBuilder::from(Arc::clone(input));
            for window in stack.iter().sorted_by_key(|window| sorting(window)) {
                rows = rows.window(window.window_expr.clone())?;
            }
            rows.project(plan.schema().columns().into_iter().map(Expr::Column))?.build().map(Transformed::yes)
        };
        plan.transform_down_with_subqueries(reorder).data()
    }
}
