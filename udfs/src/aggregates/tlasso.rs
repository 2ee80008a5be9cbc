//! `tlasso`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, Method};

use crate::arguments::Doc;
use crate::estimator::{ModelArgument, Spec};

const DOC: Doc = Doc {
    syntax: "tlasso(x [, options])",
    description: "A sparse product model: the graphical lasso on each mode's correlations with the other \
                  modes whitened, in turn, until nothing moves. `rho` is on the correlation scale. \
                  Options: `rho`, `edges`, `tol`, `max_iterations`, `mean`, `missing`, `labels`.",
    example: "SELECT tlasso(x, {rho: 0.05}) AS model FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    method: Method::Tlasso,
    model: ModelArgument::None,
    doc: LazyLock::new(|| DOC.build()),
    returns: Fit::data_type,
    evaluate: |groups| groups.iterate(),
};
