//! Files of models.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::{SortColumn, concat_batches, lexsort_to_indices, take_record_batch};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::Fit;

use crate::ParquetTable;

/// The rows of a file with one column of models. Its other columns are their keys.
#[derive(Debug, Clone)]
pub struct ModelFile {
    name: String,
    /// The column of models.
    pub models: ArrayRef,
    /// The other columns.
    pub keys: RecordBatch,
}

impl ModelFile {
    /// Reads the rows that meet a condition in SQL, or all of them, in the order of their keys.
    pub async fn read(ctx: &SessionContext, path: &str, filter: Option<&str>) -> Result<Self> {
        let table = ParquetTable::open(&ctx.runtime_env(), &[path]).await?.with_row_numbers();
        let mut frame = ctx.read_table(Arc::new(table))?;
        let schema = Arc::clone(frame.schema().inner());
        let Ok(at) = schema.fields().iter().positions(|field| Fit::is(field.data_type())).exactly_one()
        else {
            return exec_err!(
                "{path}: it should have one column of models, as kronfusion fit --output writes"
            );
        };
        if let Some(filter) = filter {
            frame = frame.clone().filter(frame.parse_sql_expr(filter)?)?;
        }
        // A GROUP BY writes its rows in any order. The row number, which comes last, settles ties.
        let mut keys = sorted_by_keys(&concat_batches(&schema, &frame.collect().await?)?, at)?;
        keys.remove_column(keys.num_columns() - 1);
        if keys.num_rows() == 0 {
            return exec_err!(
                "{path}: it has no model{}",
                if filter.is_some() { " that meets the condition" } else { "" }
            );
        }
        Ok(Self { name: path.into(), models: keys.remove_column(at), keys })
    }

    /// The fit in a row, unless its group had no samples.
    pub fn fit(&self, row: usize) -> Result<Option<Fit>> {
        Fit::from_row(&self.models, row).map_err(|error| exec_datafusion_err!("{}: {error}", self.name))
    }
}

/// Sorts results by all their columns but the one at `result`.
pub fn sorted_by_keys(rows: &RecordBatch, result: usize) -> Result<RecordBatch> {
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
