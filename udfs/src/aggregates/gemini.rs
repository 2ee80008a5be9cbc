//! `gemini`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, Method, gemini};

use crate::arguments::Doc;
use crate::estimator::{ModelArgument, Spec};

const DOC: Doc = Doc {
    syntax: "gemini(x or grams [, options])",
    description: "A sparse product model from one scan: the graphical lasso on the correlations of each \
                  mode Gram. `rho` is on the correlation scale. Options: `rho`, `edges`, `tol`, \
                  `max_iterations`, `mean`, `missing`, `labels`.",
    example: "SELECT gemini(x) AS model FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    method: Method::Gemini,
    model: ModelArgument::None,
    doc: LazyLock::new(|| DOC.build()),
    returns: Fit::data_type,
    evaluate: |groups| {
        Ok(Fit::to_array(&groups.with_grams(|grams, options, job| gemini(&grams, options, job))?))
    },
};
