//! `thompson`.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use kronfusion_arrow::stored::Column;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "thompson(a, b)",
    description: "The Thompson distance between two product models or two positive definite matrices: the \
                  largest |log λ|, for the eigenvalues λ of B⁻¹A.",
    example: "SELECT thompson([[2.0, 0.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]])",
};

pub(crate) static SPEC: Spec = Spec {
    name: "thompson",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 2..=2,
    returns: |_| result(DataType::Float64),
    invoke: |call| Ok(f64::array(call.per_pair(|a, b, _| a.thompson(b).map(Some))?)),
};
