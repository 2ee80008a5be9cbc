//! `teralasso`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, Method, teralasso};

use crate::arguments::Doc;
use crate::estimator::{ModelArgument, Spec};

const DOC: Doc = Doc {
    syntax: "teralasso(x or grams [, options])",
    description: "The sparse Kronecker-sum model. Without `rho` or `edges` it chooses the penalty on a \
                  path. `rho` is in the units of the samples' variance. Options: `rho`, `edges`, `tol`, \
                  `max_iterations`, `mean`, `missing`, `labels`.",
    example: "SELECT teralasso(x, {edges: [5, 7]}) AS model FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    method: Method::TeraLasso,
    model: ModelArgument::None,
    doc: LazyLock::new(|| DOC.build()),
    returns: Fit::data_type,
    evaluate: |groups| {
        Ok(Fit::to_array(&groups.with_grams(|grams, options, job| teralasso(&grams, options, job))?))
    },
};
