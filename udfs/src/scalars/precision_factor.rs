//! `precision_factor`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::matrix_rows;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "precision_factor(model, mode)",
    description: "The precision factor of a mode, as a list of rows.",
    example: "SELECT precision_factor(model, 1) FROM fitted",
};

pub(crate) static SPEC: Spec = Spec {
    name: "precision_factor",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Model, Takes::Integer],
    arity: 2..=2,
    returns: |_| result(matrix_rows(&[]).data_type().clone()),
    invoke: |call| {
        Ok(matrix_rows(&call.per_mode(|model, mode| Ok(model.factors()[mode].dense().into_owned()))?))
    },
};
