//! Keeping a model from being printed.
//!
//! A projection labels its metrics with the text of each expression, for each partition, and the text of a subquery is
//! its value. For a large model that takes seconds and several times its memory.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use kronfusion_udfs::execution::is_model;

/// A model, with a short text.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Unprinted(pub [Arc<dyn PhysicalExpr>; 1]);

/// A projection with its constant models unprinted, or any other node as it is.
pub(super) fn hide_models(node: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let Some(projection) = node.downcast_ref::<ProjectionExec>() else { return Ok(node) };
    let (schema, mut columns, mut hidden) = (projection.input().schema(), projection.expr().to_vec(), false);
    for column in &mut columns {
        let hide = |expr: Arc<dyn PhysicalExpr>| {
            let is_constant = expr.is::<ScalarSubqueryExpr>() || expr.is::<Literal>();
            Ok(match is_constant.then(|| expr.data_type(&schema)).transpose()? {
                Some(data_type) if data_type.is_nested() && is_model(&data_type) => {
                    Transformed::yes(Arc::new(Unprinted([expr])) as _)
                }
                _ => Transformed::no(expr),
            })
        };
        let changed = Arc::clone(&column.expr).transform_up(hide)?;
        (column.expr, hidden) = (changed.data, hidden || changed.transformed);
    }
    if hidden {
        Ok(Arc::new(ProjectionExec::try_new(columns, Arc::clone(projection.input()))?))
    } else {
        Ok(node)
    }
}

impl fmt::Display for Unprinted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<model>")
    }
}

impl PhysicalExpr for Unprinted {
    fn return_field(&self, schema: &Schema) -> Result<FieldRef> {
        self.0[0].return_field(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        self.0[0].evaluate(batch)
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        self.0.iter().collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn PhysicalExpr>>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self([children.remove(0)])))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
