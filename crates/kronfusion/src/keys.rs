//! The keys of groups.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::{SortColumn, lexsort_to_indices, take_record_batch};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::error::Result;
use itertools::Itertools;

/// Sorts results by all their columns but the one at `result`.
pub(crate) fn sorted_by_keys(rows: &RecordBatch, result: usize) -> Result<RecordBatch> {
    let keys = rows.columns().iter().enumerate().filter(|&(at, _)| at != result);
    let keys = keys.map(|(_, key)| SortColumn { values: Arc::clone(key), options: None }).collect_vec();
    Ok(take_record_batch(rows, &lexsort_to_indices(&keys, None)?)?)
}

/// A row of keys in words, as in `site = north, day = 2`.
pub fn describe_key(keys: &RecordBatch, row: usize) -> String {
    let value = |key: &ArrayRef| {
        if key.is_null(row) { "NULL".into() } else { array_value_to_string(key, row).unwrap_or_default() }
    };
    let pairs = keys.schema_ref().fields().iter().zip(keys.columns());
    pairs.map(|(field, key)| format!("{} = {}", field.name(), value(key))).join(", ")
}
