//! `sample_tensor`.

use std::sync::LazyLock;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::error::Result;
use itertools::Itertools;
use kronfusion_arrow::{Tensors, tensor};
use kronfusion_core::Width;

use crate::arguments::Doc;
use crate::error::OrFail;
use crate::scalar::{Call, Spec, Takes, rows_of};

const DOC: Doc = Doc {
    syntax: "sample_tensor(model, seed)",
    description: "A random sample from a model. The same model and seed give the same sample.",
    example: "SELECT sample_tensor((SELECT model FROM fitted), value) FROM generate_series(1, 2)",
};

pub(crate) static SPEC: Spec = Spec {
    name: "sample_tensor",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::SharedModel, Takes::Integer],
    arity: 2..=2,
    returns: |_| Ok(tensor::field("sample", None, Width::F64)),
    invoke,
};

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let (seeds, mut drawn) = (call.integers(1)?, Tensors::default());
    for (model, mut rows) in call.rows_by_model(0)? {
        rows.retain(|&row| seeds.is_valid(row));
        let values = model.sample(&rows.iter().map(|&row| seeds.value(row) as u64).collect_vec());
        drawn.runs.push(values.and_then(|values| rows_of(&model, rows, values)).or_fail()?);
    }
    drawn.runs.retain(|run| !run.rows.is_empty());
    call.tensors(&drawn).or_fail()
}
