//! What turns the rows of a long table into arguments for `tensor_agg`. SQL has no name for these.

use std::cmp::Ordering;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, cast, take};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::utils::{SingleRowListArrayBuilder, normalize_float_zero};
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Expr, lit};
use kronfusion_arrow::{Error, incomplete};
use kronfusion_core::{Error as Core, message};

use crate::arguments::Doc;
use crate::error::OrFail;
use crate::scalar::{Call, Spec, Takes, result};

pub(crate) static ALL: [&Spec; 2] = [&INDEX_OF, &FINITE];

static INDEX_OF: Spec = Spec {
    name: "index_of",
    doc: LazyLock::new(|| Doc { syntax: "index_of(value, levels)", description: "", example: "" }.build()),
    takes: &[Takes::Any],
    arity: 2..=2,
    returns: |_| result(DataType::Int64),
    invoke: look_up,
};

static FINITE: Spec = Spec {
    name: "finite",
    doc: LazyLock::new(|| Doc { syntax: "finite(value, or_missing)", description: "", example: "" }.build()),
    takes: &[Takes::Any],
    arity: 2..=2,
    returns: |args| result(args.arg_fields[0].data_type().clone()),
    invoke: check,
};

/// The place of a value among the ascending `levels`, from 1.
pub fn index_of(value: Expr, levels: ArrayRef) -> Expr {
    INDEX_OF.udf().call(vec![value, lit(SingleRowListArrayBuilder::new(levels).build_list_scalar())])
}

/// The value itself, checked while its file and row are still known.
pub fn finite(value: Expr, or_missing: bool) -> Expr {
    FINITE.udf().call(vec![value, lit(or_missing)])
}

fn look_up(call: &Call<'_>) -> Result<ArrayRef> {
    let ColumnarValue::Scalar(ScalarValue::List(levels)) = &call.args.args[1] else {
        return internal_err!("the levels of an index are no list");
    };
    let (values, levels) = (normalize_float_zero(&call.array(0)?), normalize_float_zero(&levels.value(0)));
    let places = |values: &ArrayRef| -> Result<Int64Array> {
        let compare = make_comparator(values, &levels, SortOptions::default())?;
        let search = |row: usize| {
            let (mut low, mut high) = (0, levels.len());
            while low < high {
                let middle = low.midpoint(high);
                match compare(row, middle) {
                    Ordering::Less => high = middle,
                    Ordering::Equal => return Some(middle as i64 + 1),
                    Ordering::Greater => low = middle + 1,
                }
            }
            None
        };
        Ok((0..values.len()).map(search).collect())
    };
    // A batch has few distinct values, and Arrow finds those faster than we could look up each row.
    match cast(&values, &DataType::Dictionary(DataType::Int32.into(), values.data_type().clone().into())) {
        Ok(packed) => {
            let packed = packed.as_any_dictionary();
            Ok(take(&places(packed.values())?, packed.keys(), None)?)
        }
        Err(_) => Ok(Arc::new(places(&values)?)),
    }
}

fn check(call: &Call<'_>) -> Result<ArrayRef> {
    let values = call.array(0)?;
    let numbers = cast(&values, &DataType::Float64)?;
    let numbers = numbers.as_primitive::<Float64Type>();
    if numbers.null_count() == 0 && numbers.values().iter().fold(true, |sound, x| sound & x.is_finite()) {
        return Ok(values);
    }
    let or_missing = matches!(call.args.args[1], ColumnarValue::Scalar(ScalarValue::Boolean(Some(true))));
    let fault = |value: Option<f64>| match value {
        Some(value) if value.is_infinite() => {
            Some(Error::from(Core::Input(message![format!("a cell is an infinity ({value})"); "correct it"])))
        }
        Some(value) if !value.is_nan() => None,
        _ if or_missing => None,
        _ => Some(incomplete(if value.is_some() { "a cell is NaN" } else { "a cell is null" }.into())),
    };
    match numbers.iter().enumerate().find_map(|(row, value)| Some(fault(value)?.at(row))) {
        Some(error) => Err(error).in_column(call.field(0)),
        None => Ok(values),
    }
}
