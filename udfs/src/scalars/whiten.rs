//! `whiten`.

use std::sync::LazyLock;

use kronfusion_core::Model;

use crate::arguments::Doc;
use crate::scalar::{Spec, Takes, like_samples};

const DOC: Doc = Doc {
    syntax: "whiten(x, model [, options])",
    description: "The sample less the model's mean, times the symmetric root of its precision. Under the \
                  model, the cells of the result are independent with variance 1. It has the options \
                  of `log_likelihood`, and imputes any missing cells first.",
    example: "SELECT whiten(x, (SELECT model FROM fitted)) FROM trials LIMIT 1",
};

pub(crate) static SPEC: Spec = Spec {
    name: "whiten",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any, Takes::SharedModel, Takes::Any],
    arity: 2..=3,
    returns: |args| like_samples("whitened", &args.arg_fields[0]),
    invoke: |call| call.per_sample(None, Model::whiten),
};
