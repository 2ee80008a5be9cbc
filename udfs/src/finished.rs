//! The column that the last stage of one of our aggregates gives, when a plan node stands ready above it.
//!
//! An aggregate can neither scan again nor name its group. So beside each result it leaves what the plan must take
//! up: the state of a group that needs more passes, or the fault of one whose cells make no tensor.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, StructArray};
use datafusion::arrow::datatypes::{DataType, Field, Fields};

fn fields(result: &DataType, rest: &DataType) -> Fields {
    vec![Field::new("result", result.clone(), true), Field::new("rest", rest.clone(), true)].into()
}

pub(crate) fn data_type(result: &DataType, rest: &DataType) -> DataType {
    DataType::Struct(fields(result, rest))
}

pub(crate) fn join(result: ArrayRef, rest: ArrayRef) -> ArrayRef {
    Arc::new(StructArray::new(fields(result.data_type(), rest.data_type()), vec![result, rest], None))
}

/// The results of such a column, and what was left beside them, which is null where nothing was.
pub fn split(column: &ArrayRef) -> (&ArrayRef, &ArrayRef) {
    let members = column.as_struct();
    (members.column(0), members.column(1))
}
