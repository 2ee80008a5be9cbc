//! `mahalanobis`.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, column_of, result};

const DOC: Doc = Doc {
    syntax: "mahalanobis(x, model [, options])",
    description: "The distance of a sample from a model's mean, not squared. A typical sample of p cells \
                  is at √p. It has the options of `log_likelihood`.",
    example: "SELECT id FROM trials ORDER BY mahalanobis(x, (SELECT model FROM fitted)) DESC LIMIT 3",
};

pub(crate) static SPEC: Spec = Spec {
    name: "mahalanobis",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any, Takes::SharedModel, Takes::Any],
    arity: 2..=3,
    returns: |_| result(DataType::Float64),
    invoke: |call| Ok(column_of(&call.scores()?, |score| score.squared_distance.sqrt())),
};
