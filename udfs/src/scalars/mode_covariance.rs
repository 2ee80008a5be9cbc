//! `mode_covariance`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::matrix_rows;
use kronfusion_core::Model;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "mode_covariance(model, mode)",
    description: "The mode Gram that samples of the model have on average, as a list of rows.",
    example: "SELECT mode_covariance(model, 2) FROM fitted",
};

pub(crate) static SPEC: Spec = Spec {
    name: "mode_covariance",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Model, Takes::Integer],
    arity: 2..=2,
    returns: |_| result(matrix_rows(&[]).data_type().clone()),
    invoke: |call| Ok(matrix_rows(&call.per_mode(Model::mode_covariance)?)),
};
