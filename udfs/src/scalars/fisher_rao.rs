//! `fisher_rao`.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use kronfusion_arrow::stored::Column;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "fisher_rao(a, b)",
    description: "The Fisher–Rao distance between two product models or two positive definite matrices: \
                  ‖log λ‖₂ / √2, for the eigenvalues λ of B⁻¹A.",
    example: "SELECT site, fisher_rao(model, (SELECT model FROM fitted)) FROM (SELECT site, flip_flop(x) AS model FROM trials GROUP BY site)",
};

pub(crate) static SPEC: Spec = Spec {
    name: "fisher_rao",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 2..=2,
    returns: |_| result(DataType::Float64),
    invoke: |call| Ok(f64::array(call.per_pair(|a, b, _| a.fisher_rao(b).map(Some))?)),
};
