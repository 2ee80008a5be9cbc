//! Files of models.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::Fit;

use crate::ParquetTable;
use crate::frontend::ROW_NUMBER;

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
    /// Reads the rows that meet a condition in SQL, or all of them, in their order.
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
        // Threads give their batches in any order.
        let mut batches = frame.collect().await?;
        batches.sort_by_key(|batch| batch[ROW_NUMBER].as_primitive::<UInt64Type>().values().first().copied());
        let mut keys = concat_batches(&schema, &batches)?;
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

/// A row of keys in words, as in `site = north, day = 2`.
pub fn describe_key(keys: &RecordBatch, row: usize) -> String {
    let value = |key: &ArrayRef| {
        if key.is_null(row) { "NULL".into() } else { array_value_to_string(key, row).unwrap_or_default() }
    };
    let pairs = keys.schema_ref().fields().iter().zip(keys.columns());
    pairs.map(|(field, key)| format!("{} = {}", field.name(), value(key))).join(", ")
}
