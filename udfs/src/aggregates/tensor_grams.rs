//! `tensor_grams`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Grams, Method};

use crate::arguments::Doc;
use crate::estimator::{ModelArgument, Spec};

const DOC: Doc = Doc {
    syntax: "tensor_grams(x or grams [, options])",
    description: "The mode Grams of the samples: small statistics that can be stored, merged, and fitted \
                  by `teralasso` and `gemini`. Given statistics, it merges them, with the result of one \
                  scan of all their rows. Options: `mean`, `missing`, `labels`.",
    example: "SELECT site, tensor_grams(x)['n'] AS n FROM trials GROUP BY site",
};

pub(crate) static SPEC: Spec = Spec {
    method: Method::Grams,
    model: ModelArgument::None,
    doc: LazyLock::new(|| DOC.build()),
    returns: Grams::data_type,
    evaluate: |groups| groups.statistics(),
};
