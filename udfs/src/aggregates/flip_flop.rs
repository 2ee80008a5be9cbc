//! `flip_flop`.

use std::sync::LazyLock;

use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Fit, Method};

use crate::arguments::Doc;
use crate::estimator::{ModelArgument, Spec};

const DOC: Doc = Doc {
    syntax: "flip_flop(x [, start] [, options])",
    description: "The maximum-likelihood product model (tensor normal), for a table of any size. `start` \
                  is an earlier product model to iterate from. Options: `shrinkage`, `updates`, `tol`, \
                  `max_iterations`, `mean`, `missing`, `labels`.",
    example: "SELECT site, flip_flop(x, {shrinkage: 0.1}) AS model FROM trials GROUP BY site",
};

pub(crate) static SPEC: Spec = Spec {
    method: Method::FlipFlop,
    model: ModelArgument::Start,
    doc: LazyLock::new(|| DOC.build()),
    returns: Fit::data_type,
    evaluate: |groups| groups.iterate(),
};
