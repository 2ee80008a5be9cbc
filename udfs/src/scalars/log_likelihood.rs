//! `log_likelihood`.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use kronfusion_arrow::stored::Column;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "log_likelihood(x, model [, options])",
    description: "The log density of a sample under a model. With `{missing: 'drop'}` an incomplete sample \
                  gives NULL. Options: `missing`, `labels`.",
    example: "SELECT avg(log_likelihood(x, (SELECT model FROM fitted))) FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    name: "log_likelihood",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any, Takes::SharedModel, Takes::Any],
    arity: 2..=3,
    returns: |_| result(DataType::Float64),
    invoke: |call| call.per_distance(|squared, model| model.log_density(squared)).map(f64::array),
};
