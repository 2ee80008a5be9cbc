//! The SQL functions for the `datafusion` package, which has its own copy of DataFusion.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
use datafusion_ffi::udaf::FFI_AggregateUDF;
use datafusion_ffi::udf::FFI_ScalarUDF;
use kronfusion::{Fit, Stored};
use kronfusion_udfs::execution::planned_function;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// Turns a model into bytes that all rows share. Our own planner adds it by itself, which the host's cannot.
const PACK: &str = "pack_model";

type Capsules<'py> = Vec<Bound<'py, PyCapsule>>;

/// The scalar functions and the aggregates.
#[pyfunction]
pub fn functions(py: Python<'_>) -> PyResult<(Capsules<'_>, Capsules<'_>)> {
    let scalars = kronfusion::scalar_functions();
    let scalars =
        scalars.iter().map(ScalarUDF::name).chain([PACK]).filter_map(planned_function).map(|function| {
            let function = FFI_ScalarUDF::from(Arc::new(ScalarUDF::from(Foreign(function))));
            PyCapsule::new_with_value(py, function, c"datafusion_scalar_udf")
        });
    let aggregates = kronfusion::aggregate_functions().into_iter().map(|function| {
        PyCapsule::new_with_value(py, FFI_AggregateUDF::from(Arc::new(function)), c"datafusion_aggregate_udf")
    });
    Ok((scalars.collect::<PyResult<_>>()?, aggregates.collect::<PyResult<_>>()?))
}

/// A function that makes up for what the FFI loses: it gives every constant as a column, and has none of our rules.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Foreign(ScalarUDF);

fn is_constant(column: &ArrayRef) -> bool {
    let first = column.slice(0, column.len().min(1)).to_data();
    !column.is_empty() && (1..column.len()).all(|row| column.slice(row, 1).to_data() == first)
}

impl ScalarUDFImpl for Foreign {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        Ok(types.to_vec())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    /// The host folds a shape into a literal only after it has fixed the types, so those must not depend on it.
    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        self.0.return_field_from_args(ReturnFieldArgs {
            scalar_arguments: &vec![None; args.arg_fields.len()],
            ..args
        })
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        for at in 0..call.args.len() {
            let column = call.args[at].to_array(call.number_rows)?;
            let pack = (Fit::is(column.data_type()) && self.name() != PACK)
                .then_some(PACK)
                .and_then(planned_function);
            // Packed models are told apart by their digests, which is quicker than comparing them.
            if (at > 0 || pack.is_some())
                && *column.data_type() != DataType::BinaryView
                && is_constant(&column)
            {
                call.args[at] = ColumnarValue::Scalar(ScalarValue::try_from_array(&column, 0)?);
            }
            if let Some(pack) = pack {
                let args = vec![call.args[at].clone()];
                call.args[at] = pack.inner().invoke_with_args(ScalarFunctionArgs { args, ..call.clone() })?;
            }
        }
        let rows = call.number_rows;
        self.0.inner().invoke_with_args(call)?.into_array(rows).map(ColumnarValue::Array)
    }
}
