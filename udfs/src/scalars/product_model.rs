//! `product_model`.

use std::sync::LazyLock;

use datafusion::arrow::array::ArrayRef;
use datafusion::error::Result;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, Kind, MAX_ORDER, Model};

use crate::arguments::Doc;
use crate::error::OrFail;
use crate::scalar::{Call, Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "product_model(f1, f2, …)",
    description: "The zero-mean model whose precision is the Kronecker product of symmetric positive \
                  definite factors, each a list of rows.",
    example: "SELECT product_model([[2.0, -1.0], [-1.0, 2.0]], [[1.0, 0.0], [0.0, 4.0]])",
};

pub(crate) static SPEC: Spec = Spec {
    name: "product_model",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 1..=MAX_ORDER,
    returns: |_| result(Fit::data_type()),
    invoke: |call| from_factors(call, Kind::Product),
};

pub(super) fn from_factors(call: &Call<'_>, kind: Kind) -> Result<ArrayRef> {
    let model = |row: usize| {
        let factors: Option<Vec<_>> =
            (0..call.args.args.len()).map(|at| call.matrix(at, row)).collect::<Result<_>>()?;
        factors.map(|factors| Model::from_factors(kind, factors).map(Fit::given)).transpose().or_fail()
    };
    Ok(Fit::to_array(&(0..call.rows()).map(model).collect::<Result<Vec<_>>>()?))
}
