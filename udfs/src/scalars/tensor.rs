//! `tensor`.

use std::sync::LazyLock;

use datafusion::arrow::array::{Array, ArrayRef, new_null_array};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Expr, ReturnFieldArgs};
use kronfusion_arrow::{Hints, Layout, Tensors, parse_dtype, tensor};
use kronfusion_core::{Axes, Width, parse_labels};
use serde_json::{Map, Value};

use crate::arguments::{self, Doc};
use crate::error::OrFail;
use crate::scalar::{Call, Scalar, Spec, Takes};

const DOC: Doc = Doc {
    syntax: "tensor(values, shape [, options])",
    description: "A tensor from a flat list, raw bytes or a Spark vector. Options: `order` ('C' for row-major, the \
                  default, or 'F' for column-major) and `dtype` (the type of raw little-endian bytes, such as \
                  'f32' or 'i16'). A tensor that has a shape may have its modes split or joined, but not reordered.",
    example: "SELECT tensor([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3], {order: 'F'})",
};

pub(crate) static SPEC: Spec = Spec {
    name: "tensor",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 2..=3,
    returns,
    invoke,
};

/// For a shape that is no literal yet. The optimiser may fold it into one, and the type must not follow.
static VARIABLE: Spec = Spec {
    name: "tensor",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Any],
    arity: 2..=3,
    returns: |args| returns(&ReturnFieldArgs { scalar_arguments: &[], ..*args }),
    invoke,
};

/// The call that keeps the type which this one has now, if it might not.
pub(crate) fn pin_type(expr: &Expr) -> Option<Expr> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let ours =
        call.func.inner().downcast_ref::<Scalar>().is_some_and(|scalar| std::ptr::eq(scalar.spec, &SPEC));
    (ours && call.args.get(1)?.as_literal().is_none()).then(|| VARIABLE.udf().call(call.args.clone()))
}

fn returns(args: &ReturnFieldArgs<'_>) -> Result<Field> {
    let (values, literal) =
        (&args.arg_fields[0], |at: usize| args.scalar_arguments.get(at).copied().flatten());
    let Some(shape) = literal(1).filter(|shape| !shape.is_null()).map(arguments::shape).transpose()? else {
        return Ok(typed(values, None, None));
    };
    let (mut axes, mut dtype, mut rounding) = (Axes::from(shape.clone()), None, None);
    if !values.data_type().is_null() {
        axes = Layout::new(values, Hints { shape: Some(shape), ..Hints::default() })
            .and_then(|layout| layout.axes())
            .in_column(values)?
            .unwrap_or(axes);
    }
    // Programs name modes and indices with JSON text, which unlike a struct is a literal from the start.
    if let Some(text) = literal(2).filter(|options| options.try_as_str().is_some()) {
        let options = arguments::options(text)?;
        (dtype, rounding) = (hints(&options)?.dtype, options.get("rounding").and_then(Value::as_f64));
        let names = options
            .get("names")
            .filter(|names| !names.is_null())
            .map(|names| serde_json::from_value::<Vec<String>>(names.clone()));
        let names = names.transpose().map_err(|_| plan_datafusion_err!("names is one name per mode"))?;
        let labels = options.get("labels").map(parse_labels).transpose();
        axes = labels
            .and_then(|labels| axes.with_names(names.map(Into::into))?.with_labels(labels))
            .or_fail()?;
    }
    Ok(tensor::with_rounding(typed(values, Some(&axes), dtype), rounding))
}

/// The result has the name of its input, so that errors further on name the stored column.
fn typed(values: &Field, axes: Option<&Axes>, dtype: Option<DataType>) -> Field {
    let layout = Layout::new(values, Hints { dtype, ..Hints::default() }).ok();
    let field = tensor::field(values.name(), axes, layout.as_ref().map_or(Width::F64, Layout::width));
    tensor::with_rounding(field, layout.and_then(|layout| layout.rounding()))
}

fn hints(options: &Map<String, Value>) -> Result<Hints> {
    let mut hints = Hints::default();
    for (name, value) in options.iter().filter(|(_, value)| !value.is_null()) {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        match name.to_ascii_lowercase().as_str() {
            "order" => hints.order = text.parse().or_fail()?,
            "dtype" => hints.dtype = Some(parse_dtype(&text).or_fail()?),
            "names" | "labels" | "rounding" => {}
            _ => return plan_err!("tensor has no option '{name}'; the valid options are order, dtype"),
        }
    }
    Ok(hints)
}

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let hints = match call.args.args.get(2) {
        None => Hints::default(),
        Some(ColumnarValue::Scalar(options)) => hints(&arguments::options(options)?)?,
        Some(ColumnarValue::Array(_)) => return plan_err!("options must be constant"),
    };
    let (field, values) = (call.field(0), call.array(0)?);
    if field.data_type().is_null() {
        return Ok(new_null_array(call.args.return_field.data_type(), call.rows()));
    }
    let shapes = call.args.args[1].to_array(1)?;
    let (mut tensors, mut start) = (Tensors::default(), 0);
    // A constant shape is one stretch of rows.
    for end in (1..=shapes.len()).filter(|&end| {
        end == shapes.len() || shapes.slice(end, 1).to_data() != shapes.slice(end - 1, 1).to_data()
    }) {
        let shape = ScalarValue::try_from_array(&shapes, start)?;
        let rows = if end == shapes.len() { call.rows() } else { end } - start;
        if !shape.is_null() {
            let hints = Hints { shape: Some(arguments::shape(&shape)?), ..hints.clone() };
            let stretch =
                Layout::new(field, hints).and_then(|layout| layout.read(&values.slice(start, rows)));
            let stretch = stretch.map_err(|error| error.map_row(|row| row + start)).in_column(field)?;
            tensors.holes.extend(stretch.holes.iter().map(|row| row + start));
            for mut run in stretch.runs {
                run.rows.iter_mut().for_each(|row| *row += start);
                tensors.runs.push(run);
            }
        }
        start = end;
    }
    call.tensors(&tensors).in_column(field)
}
