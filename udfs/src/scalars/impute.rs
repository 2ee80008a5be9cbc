//! `impute`.

use std::sync::LazyLock;

use kronfusion_core::{Missing, Model};

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, like_samples};

const DOC: Doc = Doc {
    syntax: "impute(x, model [, options])",
    description: "The sample with each missing cell at its mean under the model, given the sample's other cells. Those \
                  stay as they are. Options: `missing_value`, `labels`.",
    example: "SELECT impute([2.0, NULL], product_model([[2.0, -1.0], [-1.0, 2.0]]))",
};

pub(crate) static SPEC: Spec = Spec {
    name: "impute",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any, Takes::SharedModel, Takes::Any],
    arity: 2..=3,
    returns: |args| like_samples("imputed", &args.arg_fields[0]),
    invoke: |call| call.per_sample(Some(Missing::Em), Model::impute),
};
