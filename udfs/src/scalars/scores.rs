//! Both scores of a sample from one whitening, for the job that writes them. SQL has no name for this.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, StructArray};
use datafusion::arrow::datatypes::{DataType, Field, Fields};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use serde_json::Value;

use crate::arguments::{Doc, as_text};
use crate::scalar::{Call, Spec, Takes, column_of, result};

pub(crate) static SPEC: Spec = Spec {
    name: "scores",
    doc: LazyLock::new(|| Doc { syntax: "scores(x, model, options)", description: "", example: "" }.build()),
    takes: &[Takes::Any, Takes::SharedModel, Takes::Any],
    arity: 3..=3,
    returns: |_| result(DataType::Struct(members())),
    invoke,
};

/// The struct of a sample's `log_likelihood` and `mahalanobis`.
pub fn scores(sample: Expr, model: Expr, options: Value) -> Expr {
    SPEC.udf().call(vec![sample, model, as_text(options)])
}

fn members() -> Fields {
    ["log_likelihood", "mahalanobis"]
        .into_iter()
        .map(|name| Field::new(name, DataType::Float64, true))
        .collect()
}

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let scores = call.scores()?;
    let columns = vec![
        column_of(&scores, |score| score.log_likelihood),
        column_of(&scores, |score| score.squared_distance.sqrt()),
    ];
    Ok(Arc::new(StructArray::try_new(members(), columns, None)?))
}
