//! Rows that can be read in any order, as a table whose batches are cut as those of a Parquet scan.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{FieldRef, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::stream;
use itertools::Itertools;
use kronfusion_arrow::{Conversion, Layout, settled};
use kronfusion_udfs::Failure;
use kronfusion_udfs::execution::{OrFail, Subsampling, to_datafusion};

use super::{Kept, Source};
use crate::input::Input;
use crate::store::Address;
use crate::table::{batch_rows, numbered};

const BATCH_ROWS: usize = 8192;

type Read = dyn Fn(Range<usize>) -> Result<Vec<ArrayRef>> + Send + Sync;

/// Rows in memory, or in a file that is as quick to read.
#[derive(Clone)]
pub struct Memory {
    name: Arc<str>,
    files: Vec<Address>,
    /// Whether reading the rows copies so many bytes that an estimator should not keep them.
    costly: bool,
    schema: SchemaRef,
    /// The rows of each batch.
    batches: Vec<Range<usize>>,
    read: Arc<Read>,
}

impl Memory {
    /// `read` gives the columns of any rows within one of the `chunks`.
    pub fn new(
        name: &str,
        schema: SchemaRef,
        chunks: impl IntoIterator<Item = Range<usize>>,
        row_bytes: usize,
        read: impl Fn(Range<usize>) -> Result<Vec<ArrayRef>> + Send + Sync + 'static,
    ) -> Self {
        let rows = batch_rows(schema.fields().len(), row_bytes).min(BATCH_ROWS);
        let cut = |chunk: Range<usize>| {
            chunk.clone().step_by(rows).map(move |start| start..chunk.end.min(start + rows))
        };
        Self {
            name: name.into(),
            files: Vec::new(),
            costly: false,
            schema,
            batches: chunks.into_iter().flat_map(cut).collect(),
            read: Arc::new(read),
        }
    }

    /// Reads each of these runs of rows whole, as storage that is compressed in chunks needs.
    pub fn in_batches(self, batches: Vec<Range<usize>>) -> Self {
        Self { batches, ..self }
    }

    /// Says which files the rows are from.
    pub(super) fn of_files(self, files: Vec<Address>) -> Self {
        Self { files, ..self }
    }

    /// Says whether keeping what `read` gives would double a large array.
    pub fn costly_to_keep(self, costly: bool) -> Self {
        Self { costly, ..self }
    }

    /// As in a scan of files, no tag is left that the cells' order depends on.
    pub(super) fn of_kept(name: &str, kept: Kept) -> Result<Self> {
        let stored = Arc::clone(&kept.schema);
        let settle = |field: &FieldRef| settled(field).map_or_else(|| Arc::clone(field), Arc::new);
        let fields = stored.fields().iter().map(settle).collect_vec();
        let convert = |(stored, wanted): (&FieldRef, &FieldRef)| Conversion::new(stored, wanted).or_fail();
        let conversions: Vec<_> = stored.fields().iter().zip(&fields).map(convert).try_collect()?;
        // Some of DataFusion's rules lose a table's own metadata, such as that of pandas, and then fail its check.
        let schema = Arc::new(Schema::new(fields));
        Ok(Self::new(name, schema, kept.chunks(), kept.bytes / kept.len().max(1), move |rows| {
            let batch = kept.read(rows)?;
            let convert = |(values, conversion): (&ArrayRef, &Option<Conversion>)| match conversion {
                Some(conversion) => conversion.apply(values).or_fail(),
                None => Ok(Arc::clone(values)),
            };
            batch.columns().iter().zip(&conversions).map(convert).collect()
        }))
    }

    fn with_row_numbers(self) -> Self {
        let read = move |rows: Range<usize>| {
            let numbers = UInt64Array::from_iter_values(rows.clone().map(|row| row as u64));
            Ok([(self.read)(rows)?, vec![Arc::new(numbers)]].concat())
        };
        Self {
            name: self.name,
            files: self.files,
            costly: self.costly,
            schema: numbered(&self.schema),
            batches: self.batches,
            read: Arc::new(read),
        }
    }

    /// All rows as one batch, if they are in one chunk.
    pub fn whole(&self) -> Result<RecordBatch> {
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), (self.read)(0..self.rows())?)?)
    }

    /// All rows, in their order.
    pub fn stream(&self) -> SendableRecordBatchStream {
        let Self { schema, batches, read, .. } = self.clone();
        let batches =
            batches.into_iter().map(move |rows| Ok(RecordBatch::try_new(Arc::clone(&schema), read(rows)?)?));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), stream::iter(batches)))
    }
}

impl Source for Memory {
    /// Each thread gets a run of the batches.
    fn table(&self, numbered: bool) -> Result<Arc<dyn TableProvider>> {
        let mut whole = if numbered { self.clone().with_row_numbers() } else { self.clone() };
        let batches = std::mem::take(&mut whole.batches);
        let (count, parts) = (batches.len(), rayon::current_num_threads().min(batches.len()).max(1));
        let part = |at: usize| {
            Arc::new(Self {
                batches: batches[at * count / parts..(at + 1) * count / parts].to_vec(),
                ..whole.clone()
            }) as _
        };
        Ok(Arc::new(StreamingTable::try_new(Arc::clone(&whole.schema), (0..parts).map(part).collect())?))
    }

    fn files(&self) -> Vec<Address> {
        self.files.clone()
    }

    fn rows(&self) -> usize {
        self.batches.iter().map(Range::len).sum()
    }

    /// An error of a plan counts rows only within its batch, so the first malformed sample is looked for again.
    fn locate(&self, error: DataFusionError, input: &Input, columns: &[String]) -> DataFusionError {
        let find = || {
            let ([column], None, Some(_)) = (columns, &input.filter, Failure::of(&error)?.row) else {
                return None;
            };
            let (at, field) = self.schema.column_with_name(column)?;
            let layout = Layout::new(field, input.hints.clone()).ok()?;
            self.batches.iter().find_map(|rows| {
                let tensors = layout.read(&(self.read)(rows.clone()).ok()?[at]);
                let fault = tensors.and_then(|mut tensors| tensors.keep_usable(input.missing)).err()?;
                let kronfusion_arrow::Error::Sample { row, .. } = fault else { return None };
                let place = format!("{self}, row {} (counting from 0), ", rows.start + row);
                Some(to_datafusion(fault.in_column(column).into_cause().map(|message| message.after(place))))
            })
        };
        find().unwrap_or(error)
    }

    fn subsampling(&self) -> Option<Subsampling> {
        self.costly.then_some(Subsampling { share: 1.0, most_bytes: 32 << 20 })
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} batches)", self.batches.len())
    }
}

impl PartitionStream for Memory {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.stream()
    }
}
