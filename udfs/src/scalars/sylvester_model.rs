//! `sylvester_model`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, Kind, MAX_ORDER};

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "sylvester_model(f1, f2, …)",
    description: "The zero-mean model whose precision is the square of the Kronecker sum of symmetric positive \
                  definite factors, each a list of rows.",
    example: "SELECT sylvester_model([[2.0, -1.0], [-1.0, 2.0]], [[1.0, 0.0], [0.0, 4.0]])",
};

pub(crate) static SPEC: Spec = Spec {
    name: "sylvester_model",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 1..=MAX_ORDER,
    returns: |_| result(Fit::data_type()),
    invoke: |call| super::product_model::from_factors(call, Kind::Sylvester),
};
