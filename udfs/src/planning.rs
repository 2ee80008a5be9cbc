//! What the functions need from the logical planner.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Union};
use datafusion::optimizer::AnalyzerRule;
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout, Tag};
use kronfusion_core::{Axes, MAX_ORDER};
use serde_json::json;

use crate::expr_fn;
use crate::scalars::tensor;

/// Plans a short list of positive integers, such as `[3, 4]`, as one literal.
///
/// DataFusion would fold it only after types are fixed, too late for `tensor(x, [3, 4])` to have its shape.
/// This planner has to come before DataFusion's own.
#[derive(Debug)]
pub struct ShapeLiterals;

impl ExprPlanner for ShapeLiterals {
    fn plan_array_literal(&self, items: Vec<Expr>, _: &DFSchema) -> Result<PlannerResult<Vec<Expr>>> {
        let size = |item: &Expr| {
            item.as_literal().filter(|size| matches!(size, ScalarValue::Int64(Some(1..)))).cloned()
        };
        Ok(match items.iter().map(size).collect::<Option<Vec<_>>>() {
            Some(sizes) if (1..=MAX_ORDER).contains(&sizes.len()) => PlannerResult::Planned(Expr::Literal(
                ScalarValue::List(ScalarValue::new_list_nullable(&sizes, &DataType::Int64)),
                None,
            )),
            _ => PlannerResult::Original(items),
        })
    }
}

/// Keeps tensors of different shapes from passing under one tag, and a call of `tensor` from changing its type.
#[derive(Debug)]
pub struct TensorChecks;

impl AnalyzerRule for TensorChecks {
    fn name(&self) -> &str {
        "kronfusion_tensor_checks"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let mut relabelled = false;
        plan.transform_up_with_subqueries(|plan| {
            if let LogicalPlan::Union(union) = &plan {
                check_union(union)?;
            }
            let schema = datafusion::logical_expr::utils::merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            let plan = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                let checked = expr.transform_up(|expr| match check_branches(&expr, &schema)? {
                    Some(axes) => Ok(Transformed::yes(labelled(expr, &axes))),
                    None => Ok(tensor::pin_type(&expr).map_or(Transformed::no(expr), Transformed::yes)),
                })?;
                Ok(checked.update_data(|expr| name.restore(expr)))
            })?;
            // The labels that an expression has kept are part of the schemas above it.
            relabelled |= plan.transformed;
            let is_stale =
                relabelled && matches!(plan.data, LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_));
            if is_stale { plan.map_data(LogicalPlan::recompute_schema) } else { Ok(plan) }
        })
        .data()
    }
}

fn check_union(union: &Union) -> Result<()> {
    for (column, field) in union.schema.fields().iter().enumerate() {
        let fields = union.inputs.iter().filter_map(|input| input.schema().fields().get(column));
        check_tags(
            fields.filter(|field| !field.data_type().is_null()).filter_map(|field| Tag::of(field).ok()),
            || format!("column \"{}\" of a UNION", field.name()),
        )?;
    }
    Ok(())
}

/// `CASE` and `coalesce` also put the values of several columns in one. They drop the tag, so this returns the
/// axes of branches that have labels.
fn check_branches(expr: &Expr, schema: &DFSchema) -> Result<Option<Axes>> {
    let branches = match expr {
        Expr::Case(case) => {
            case.when_then_expr.iter().map(|(_, then)| &**then).chain(case.else_expr.as_deref()).collect_vec()
        }
        Expr::ScalarFunction(call) if ["coalesce", "nvl"].contains(&call.name()) => {
            call.args.iter().collect()
        }
        _ => return Ok(None),
    };
    let tags = branches.iter().filter_map(|branch| Tag::of(&branch.to_field(schema).ok()?.1).ok());
    let tags = tags.filter(|tag| *tag != Tag::default()).collect_vec();
    // Our own scans have undone these.
    if tags.iter().any(|tag| tag.permutation.is_some() || tag.index_steps) {
        return plan_err!(
            "{} would drop the tag that says in what order the cells are stored; use tensor(x, shape) inside it",
            expr.schema_name()
        );
    }
    check_tags(tags.into_iter(), || expr.schema_name().to_string())?;
    let axes =
        |branch: &&Expr| Layout::new(&branch.to_field(schema).ok()?.1, Hints::default()).ok()?.axes().ok()?;
    Ok(branches.iter().filter_map(axes).find(|axes| axes.labels().is_some()))
}

fn labelled(values: Expr, axes: &Axes) -> Expr {
    expr_fn::tensor(values, axes.shape().sizes(), json!({ "names": axes.names(), "labels": axes.labels() }))
}

fn check_tags(tags: impl Iterator<Item = Tag>, place: impl Fn() -> String) -> Result<()> {
    match tags.tuple_windows().find_map(|(a, b)| a.expect(&b).err()) {
        Some(error) => plan_err!("{}: {error}", place()),
        None => Ok(()),
    }
}
