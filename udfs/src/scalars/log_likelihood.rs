//! `log_likelihood`.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, column_of, result};

const DOC: Doc = Doc {
    syntax: "log_likelihood(x, model [, options])",
    description: "The log density of a sample under a model. An incomplete sample gives that of its observed cells \
                  under `{missing: 'em'}`, which is the default for a model that was fitted so, and NULL under \
                  `{missing: 'drop'}`. Options: `missing`, `missing_value`, `labels`.",
    example: "SELECT avg(log_likelihood(x, (SELECT model FROM fitted))) FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    name: "log_likelihood",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any, Takes::SharedModel, Takes::Any],
    arity: 2..=3,
    returns: |_| result(DataType::Float64),
    invoke: |call| Ok(column_of(&call.scores()?, |score| score.log_likelihood)),
};
