//! `relative_error`.

use std::sync::LazyLock;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::error::Result;
use kronfusion_arrow::stored::Column;

use crate::arguments::Doc;
use crate::scalar::{Call, Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "relative_error(estimate, truth, 'frobenius' or 'operator')",
    description: "The error of an estimate A of the truth B, both of one kind: ‖I − B^−½ A B^−½‖ for \
                  product models and matrices, and ‖A − B‖ / ‖B‖ for the Kronecker sums of the other kinds.",
    example: "SELECT relative_error(gemini(x), flip_flop(x), 'operator') FROM trials",
};

pub(crate) static SPEC: Spec = Spec {
    name: "relative_error",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 3..=3,
    returns: |_| result(DataType::Float64),
    invoke,
};

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let norms = cast(&call.array(2)?, &DataType::Utf8)?;
    let norm =
        |row: usize| norms.is_valid(row).then(|| norms.as_string::<i32>().value(row).parse()).transpose();
    Ok(f64::array(call.per_pair(|estimate, truth, row| {
        norm(row)?.map(|norm| estimate.relative_error(truth, norm)).transpose()
    })?))
}
