//! Rows that are in memory, as a table whose batches are cut as those of a Parquet scan.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::stream;
use itertools::Itertools;
use kronfusion::frontend::batch_rows;
use kronfusion_arrow::{Hints, Layout};
use kronfusion_core::Missing;

const BATCH_ROWS: usize = 8192;

type Read = dyn Fn(Range<usize>) -> Result<Vec<ArrayRef>> + Send + Sync;

#[derive(Clone)]
pub struct Held {
    schema: SchemaRef,
    /// The rows of each batch.
    batches: Vec<Range<usize>>,
    read: Arc<Read>,
}

impl Held {
    /// `read` gives the columns of any rows within one of the `chunks`.
    pub fn new(
        schema: SchemaRef,
        chunks: impl IntoIterator<Item = Range<usize>>,
        row_bytes: usize,
        read: impl Fn(Range<usize>) -> Result<Vec<ArrayRef>> + Send + Sync + 'static,
    ) -> Self {
        let rows = batch_rows(schema.fields().len(), row_bytes).min(BATCH_ROWS);
        let cut = |chunk: Range<usize>| {
            chunk.clone().step_by(rows).map(move |start| start..chunk.end.min(start + rows))
        };
        Self { schema, batches: chunks.into_iter().flat_map(cut).collect(), read: Arc::new(read) }
    }

    /// Batches that take `bytes` in all.
    pub fn of_batches(schema: SchemaRef, batches: Vec<RecordBatch>, bytes: usize) -> Self {
        let mut rows = 0;
        let next = |batch: &RecordBatch| {
            rows += batch.num_rows();
            rows - batch.num_rows()..rows
        };
        let chunks = batches.iter().map(next).collect_vec();
        Self::new(schema, chunks.clone(), bytes / rows.max(1), move |rows| {
            let at = chunks.partition_point(|chunk| chunk.end <= rows.start);
            Ok(batches[at].slice(rows.start - chunks[at].start, rows.len()).columns().to_vec())
        })
    }

    /// Adds a column that counts the rows.
    pub fn with_row_numbers(self) -> Self {
        let read = move |rows: Range<usize>| {
            let numbers = UInt64Array::from_iter_values(rows.clone().map(|row| row as u64));
            Ok([(self.read)(rows)?, vec![Arc::new(numbers)]].concat())
        };
        Self {
            schema: kronfusion::frontend::numbered(&self.schema),
            batches: self.batches,
            read: Arc::new(read),
        }
    }

    /// All rows, in their order.
    pub fn stream(&self) -> SendableRecordBatchStream {
        let Self { schema, batches, read } = self.clone();
        let batches =
            batches.into_iter().map(move |rows| Ok(RecordBatch::try_new(Arc::clone(&schema), read(rows)?)?));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), stream::iter(batches)))
    }

    /// A table with a run of the batches for each thread.
    pub fn table(&self) -> Result<Arc<dyn TableProvider>> {
        let (count, parts) =
            (self.batches.len(), rayon::current_num_threads().min(self.batches.len()).max(1));
        let part = |at: usize| {
            let batches = self.batches[at * count / parts..(at + 1) * count / parts].to_vec();
            Arc::new(Self { batches, schema: Arc::clone(&self.schema), read: Arc::clone(&self.read) }) as _
        };
        Ok(Arc::new(StreamingTable::try_new(Arc::clone(&self.schema), (0..parts).map(part).collect())?))
    }

    /// The row of a column that has this fault, from 0. An error of a plan counts only within its batch.
    pub fn find(&self, column: &str, hints: &Hints, missing: Missing, fault: &str) -> Option<usize> {
        let (at, field) = self.schema.column_with_name(column)?;
        let layout = Layout::new(field, hints.clone()).ok()?;
        self.batches.iter().find_map(|rows| {
            match layout
                .read(&(self.read)(rows.clone()).ok()?[at])
                .and_then(|tensors| tensors.finite(missing))
            {
                Err(kronfusion_arrow::Error::Sample { row, message }) if fault.ends_with(&message) => {
                    Some(rows.start + row)
                }
                _ => None,
            }
        })
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Held({} batches)", self.batches.len())
    }
}

impl PartitionStream for Held {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.stream()
    }
}
