//! `whiten`.

use std::sync::LazyLock;

use datafusion::arrow::array::ArrayRef;
use datafusion::error::Result;
use kronfusion_arrow::{Hints, Layout, Run, Tensors, tensor};
use kronfusion_core::{Samples, Width};

use crate::arguments::Doc;
use crate::error::OrFail;
use crate::scalar::{Call, Spec, Takes};

const DOC: Doc = Doc {
    syntax: "whiten(x, model [, options])",
    description: "The sample less the model's mean, times the symmetric root of its precision. Under the \
                  model, the cells of the result are independent with variance 1. With `{missing: 'drop'}` \
                  an incomplete sample gives NULL.",
    example: "SELECT whiten(x, (SELECT model FROM fitted)) FROM trials LIMIT 1",
};

pub(crate) static SPEC: Spec = Spec {
    name: "whiten",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any, Takes::SharedModel, Takes::Any],
    arity: 2..=3,
    returns: |args| {
        let axes = Layout::new(&args.arg_fields[0], Hints::default()).and_then(|layout| layout.axes());
        Ok(tensor::field("whitened", axes.ok().flatten().as_ref(), Width::F64))
    },
    invoke,
};

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let mut white = Tensors::default();
    call.score(|model, samples, run| {
        let values = model.whiten(samples)?;
        let values =
            run.axes.alignment(model.axes())?.map(|alignment| alignment.undo(&values)).unwrap_or(values);
        white.runs.push(Run { samples: Samples::new(run.axes.shape().clone(), values)?, ..run.clone() });
        Ok(())
    })?;
    call.tensors(&white).or_fail()
}
