//! What `omit`, `keep` and `join` do to each sample. SQL has no name for this.

use std::sync::LazyLock;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::Field;
use datafusion::common::{ScalarValue, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ReturnFieldArgs};
use kronfusion_arrow::{Hints, Layout, tensor};
use kronfusion_core::Selection;
use serde_json::json;

use crate::arguments::{Doc, as_text};
use crate::error::OrFail;
use crate::scalar::{Call, Spec, Takes};

pub(crate) static SPEC: Spec = Spec {
    name: "select_cells",
    doc: LazyLock::new(|| Doc { syntax: "select_cells(x, selection)", description: "", example: "" }.build()),
    takes: &[Takes::Any],
    arity: 2..=2,
    returns,
    invoke,
};

/// Some cells of each sample.
pub fn select_cells(samples: Expr, selection: &Selection) -> Expr {
    SPEC.udf().call(vec![samples, as_text(json!(selection))])
}

fn selection(text: Option<&ScalarValue>) -> Result<Selection> {
    let parsed = text.and_then(|text| serde_json::from_str(text.try_as_str()??).ok());
    parsed.ok_or_else(|| internal_datafusion_err!("a selection is malformed"))
}

fn returns(args: &ReturnFieldArgs<'_>) -> Result<Field> {
    let (samples, selection) = (&args.arg_fields[0], selection(args.scalar_arguments[1])?);
    let layout = Layout::new(samples, Hints::default()).in_column(samples)?;
    Ok(tensor::with_rounding(
        tensor::field(samples.name(), Some(&selection.axes), layout.width()),
        layout.rounding(),
    ))
}

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let text = ScalarValue::try_from_array(&call.args.args[1].to_array(1)?, 0)?;
    let (selection, samples) = (selection(Some(&text))?, call.array(0)?);
    let select = || {
        let mut tensors = Layout::new(call.field(0), Hints::default())?.read(&samples)?;
        for run in &mut tensors.runs {
            let selected = selection.apply(&run.samples);
            run.samples = selected.map_err(|error| kronfusion_arrow::Error::from(error).at(run.rows[0]))?;
        }
        call.tensors(&tensors)
    };
    select().in_column(call.field(0))
}
