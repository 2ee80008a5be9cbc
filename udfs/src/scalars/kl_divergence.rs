//! `kl_divergence`.

use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use kronfusion_arrow::stored::Column;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "kl_divergence(a, b)",
    description: "The Kullback–Leibler divergence KL(a ‖ b) between two models of one shape and any \
                  kind, means included.",
    example: "SELECT kl_divergence(flip_flop(x), teralasso(x)) FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    name: "kl_divergence",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Model],
    arity: 2..=2,
    returns: |_| result(DataType::Float64),
    invoke: |call| Ok(f64::array(call.per_pair(|a, b, _| a.kl_divergence(b).map(Some))?)),
};
