//! Constant arguments, and how arguments appear in the names of columns.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Column, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, DocSection, Documentation, Expr, LogicalPlan};
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;
use kronfusion_core::Shape;
use serde_json::{Map, Value};

use crate::error::OrFail;

/// The reference text of a function.
#[derive(Debug)]
pub(crate) struct Doc {
    pub syntax: &'static str,
    pub description: &'static str,
    pub example: &'static str,
}

impl Doc {
    pub fn build(&self) -> Documentation {
        documentation(self.syntax, self.description, self.example)
    }
}

pub(crate) fn documentation(syntax: &str, description: &str, example: &str) -> Documentation {
    let section = DocSection { include: true, label: "Tensor Functions", description: None };
    Documentation::builder(section, description, syntax).with_sql_example(example).build()
}

/// The value of an expression that needs no input.
pub(crate) fn constant(expr: &Arc<dyn PhysicalExpr>, what: &str) -> Result<ScalarValue> {
    match expr.evaluate(&RecordBatch::new_empty(Arc::new(Schema::empty()))) {
        Ok(ColumnarValue::Scalar(value)) => Ok(value),
        _ => plan_err!("{what} must be constant"),
    }
}

/// A constant as JSON, which is how core takes options. What JSON lacks, such as NaN, becomes text.
pub fn to_json(value: &ScalarValue) -> Result<Value> {
    let items = |array: &dyn Array| {
        (0..array.len()).map(|row| to_json(&ScalarValue::try_from_array(array, row)?)).try_collect()
    };
    Ok(match value {
        _ if value.is_null() => Value::Null,
        ScalarValue::List(list) => Value::Array(items(&list.value(0))?),
        ScalarValue::LargeList(list) => Value::Array(items(&list.value(0))?),
        ScalarValue::FixedSizeList(list) => Value::Array(items(&list.value(0))?),
        ScalarValue::Struct(members) => {
            let member = |(name, column): (&str, &ArrayRef)| {
                Ok((name.into(), to_json(&ScalarValue::try_from_array(column, 0)?)?))
            };
            Value::Object(
                members
                    .column_names()
                    .into_iter()
                    .zip(members.columns())
                    .map(member)
                    .collect::<Result<_>>()?,
            )
        }
        _ => {
            let text = value.cast_to(&DataType::Utf8)?.to_string();
            text.parse()
                .ok()
                .filter(|_| value.data_type().is_numeric())
                .map_or(Value::String(text), Value::Number)
        }
    })
}

/// Options, from a struct or from the JSON text that planning turns it into.
pub(crate) fn options(value: &ScalarValue) -> Result<Map<String, Value>> {
    let json = match to_json(value)? {
        Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
        json => json,
    };
    serde_json::from_value(json)
        .map_err(|_| plan_datafusion_err!("options are one struct, such as {{tol: 1e-8}}, not {value}"))
}

/// A constant as JSON text. DataFusion copies any other literal once for every row, but shares a view.
pub(crate) fn as_text(json: impl Into<Value>) -> Expr {
    Expr::Literal(ScalarValue::Utf8View(Some(json.into().to_string())), None)
}

/// A shape, from a list or from its JSON text.
pub(crate) fn shape(value: &ScalarValue) -> Result<Shape> {
    let sizes: Option<Vec<i64>> = match to_json(value)? {
        Value::String(text) => serde_json::from_str(&text).ok(),
        json => serde_json::from_value(json).ok(),
    };
    Shape::new(sizes.ok_or_else(|| {
        plan_datafusion_err!("a shape is a list of whole numbers, such as [3, 4], not {value}")
    })?)
    .or_fail()
}

/// What stands for an argument in a column's name: short for long constants, and different for different subqueries.
pub(crate) fn displayed(argument: &Expr) -> Expr {
    let name = argument.schema_name().to_string();
    let name = match argument {
        Expr::ScalarSubquery(subquery) => {
            // Only the tables, as the optimiser rewrites the rest without renaming anything.
            let mut tables = Vec::new();
            _ = subquery.subquery.apply_with_subqueries(|plan| {
                if let LogicalPlan::TableScan(scan) = plan {
                    tables.push(scan.table_name.to_string());
                }
                Ok(TreeNodeRecursion::Continue)
            });
            format!("{name} FROM {}", tables.iter().sorted().dedup().join(" "))
        }
        _ if argument.any_column_refs() || name.len() <= 24 => name,
        _ => format!("#{:08x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(name) as u32),
    };
    Expr::Column(Column::from_name(name))
}
