//! `partial_traces`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Grams, Method};

use crate::arguments::Doc;
use crate::estimator::{ModelArgument, Spec};

const DOC: Doc = Doc {
    syntax: "partial_traces(x, model [, options])",
    description: "The mode Grams of the centred samples after each mode is multiplied by the symmetric \
                  root of a product model's factor. They are all the identity at the maximum-likelihood \
                  model. `mean` defaults to the one that the model was fitted with. Options: `mean`, \
                  `missing`, `labels`.",
    example: "SELECT partial_traces(x, (SELECT model FROM fitted))['gram'][1] FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    method: Method::PartialTraces,
    model: ModelArgument::Whitening,
    doc: LazyLock::new(|| DOC.build()),
    returns: Grams::data_type,
    evaluate: |groups| groups.statistics(),
};
