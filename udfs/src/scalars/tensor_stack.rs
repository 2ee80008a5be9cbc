//! `tensor_stack`.

use std::sync::LazyLock;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{Field, FieldRef};
use datafusion::error::Result;
use datafusion::logical_expr::ReturnFieldArgs;
use kronfusion_arrow::Stack;

use crate::arguments::Doc;
use crate::error::OrFail;
use crate::scalar::{Call, Spec, Takes};

const DOC: Doc = Doc {
    syntax: "tensor_stack(a, b, …)",
    description: "One tensor from several columns, which become its first mode: a vector from numbers, a matrix \
                  from lists of one length, and so on. The names of the columns label that mode. It is NULL \
                  where all of them are, and has NaN where some are.",
    example: "SELECT tensor(tensor_stack(a, b, c, d), [2, 2]) FROM (VALUES (1, 2, 3, 4)) AS wide (a, b, c, d)",
};

pub(crate) static SPEC: Spec = Spec {
    name: "tensor_stack",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 1..=usize::MAX,
    returns,
    invoke,
};

fn stack(fields: &[FieldRef]) -> Result<Stack> {
    Stack::new(fields).or_fail()
}

fn returns(args: &ReturnFieldArgs<'_>) -> Result<Field> {
    stack(args.arg_fields)?.field().or_fail()
}

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let columns = (0..call.args.args.len()).map(|at| call.array(at)).collect::<Result<Vec<_>>>()?;
    stack(&call.args.arg_fields)?.read(&columns).and_then(|tensors| call.tensors(&tensors)).or_fail()
}
