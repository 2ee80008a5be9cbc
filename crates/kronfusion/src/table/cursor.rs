//! Reading one row group into batches of the table's schema.

use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt64Array,
};
use datafusion::arrow::compute::{CastOptions, filter_record_batch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::nested_struct::cast_column;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{ScalarValue, exec_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;
use kronfusion_arrow::Conversion;
use kronfusion_arrow::pages::{RowGroupReader, Selection};
use kronfusion_udfs::Failure;
use kronfusion_udfs::execution::{OrFail, to_datafusion};
use tokio::sync::OnceCell;

use super::part::{Part, Partitions};
use super::remote::{Pages, Remote};
use crate::store::Object;

/// What a scan does with each batch.
#[derive(Debug)]
pub struct Reading {
    /// The columns of the table that are read.
    pub schema: SchemaRef,
    /// The condition on them.
    pub filter: Option<Arc<dyn PhysicalExpr>>,
    /// Those of them that are returned.
    pub output: Vec<usize>,
    /// The one that numbers the rows.
    pub row_numbers: Option<usize>,
}

/// Where a column's values come from in one file.
#[derive(Debug, Clone)]
pub(super) enum Origin {
    /// This one of the columns that are read from it.
    Stored(usize),
    /// The same, with its cells in another order than the table's.
    Converted(usize, Box<Conversion>),
    /// A hive partition, or NULL.
    Constant(ScalarValue),
}

/// The positions of the columns to read from a part, and the origin of each column of the table.
type Origins = (Arc<[usize]>, Arc<[Origin]>);

impl Reading {
    /// The columns to read from a part, and where each column of the schema comes from.
    pub(super) fn origins(&self, part: &Part) -> Result<Origins> {
        let names = part.metadata.schema().fields().iter().enumerate().map(|(at, field)| (field.name(), at));
        let names: std::collections::HashMap<_, _> = names.collect();
        let stored = self
            .schema
            .fields()
            .iter()
            .filter_map(|field| names.get(field.name()).copied())
            .sorted()
            .collect_vec();
        let origin = |field: &datafusion::arrow::datatypes::FieldRef| {
            if let Some(at) = names.get(field.name()).and_then(|column| stored.binary_search(column).ok()) {
                let conversion =
                    Conversion::new(part.metadata.schema().field(stored[at]), field).in_column(field)?;
                return Ok(conversion
                    .map_or(Origin::Stored(at), |conversion| Origin::Converted(at, conversion.into())));
            }
            let value = part
                .partitions
                .iter()
                .rfind(|(key, _)| key == field.name())
                .and_then(|(_, value)| value.clone());
            Ok(Origin::Constant(match value {
                Some(text) => ScalarValue::try_from_string(text, field.data_type())?,
                None => ScalarValue::try_from(field.data_type())?,
            }))
        };
        let origins = self.schema.fields().iter().map(origin).collect::<Result<_>>()?;
        Ok((stored.into(), origins))
    }
}

/// A row group to read.
#[derive(Debug)]
pub(super) struct Work {
    pub object: Object,
    pub partitions: Partitions,
    pub selection: Selection,
    pub origins: Arc<[Origin]>,
    pub batch_rows: usize,
    pub stored_bytes: u64,
    /// The rows before it in its file, and in the table.
    pub rows_before: (usize, usize),
}

/// Where in a file a batch came from.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    work: Arc<Work>,
    /// The batch before filtering, within the row group.
    pub(super) rows: std::ops::Range<usize>,
    kept: Option<BooleanArray>,
}

impl Place {
    pub(super) fn file(&self) -> &str {
        self.work.object.name()
    }

    /// The share of the row group's bytes that the batch stands for.
    pub(super) fn stored_bytes(&self) -> u64 {
        let upto = |row: usize| {
            (u128::from(self.work.stored_bytes) * row as u128 / self.work.selection.rows() as u128) as u64
        };
        upto(self.rows.end) - upto(self.rows.start)
    }

    /// Narrows this to one row of the batch.
    pub fn row(mut self, row: usize) -> Self {
        let row = self
            .kept
            .take()
            .map_or(Some(row), |kept| kept.iter().positions(|kept| kept == Some(true)).nth(row));
        if let Some(row) = row.and_then(|row| self.rows.clone().nth(row)) {
            self.rows = row..row + 1;
        }
        self
    }

    /// The error of a malformed sample, with this place before its message.
    pub fn blame(&self, cause: &kronfusion_core::Error) -> DataFusionError {
        to_datafusion(cause.clone().map(|message| message.after(format!("{self}, "))))
    }
}

/// Rows count from 1.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) =
            (self.work.rows_before.0 + self.rows.start + 1, self.work.rows_before.0 + self.rows.end);
        if first == last {
            write!(f, "{}, row {first}", self.file())
        } else {
            write!(f, "{}, rows {first} to {last}", self.file())
        }
    }
}

/// A row group that is being read. Partitions take turns to decode its batches, and compute side by side.
pub(super) struct Cursor {
    work: Arc<Work>,
    pub remote: Option<Arc<Remote>>,
    reader: OnceCell<Mutex<RowGroupReader<Pages>>>,
    /// The batches that no partition has claimed.
    unclaimed: AtomicUsize,
}

impl Cursor {
    /// `held` counts the bytes that have been fetched for a scan.
    pub fn new(work: &Arc<Work>, held: &Arc<AtomicU64>) -> Self {
        let remote = (!work.object.is_local()).then(|| Self::remote(work, held));
        let unclaimed = AtomicUsize::new(work.selection.rows().div_ceil(work.batch_rows));
        Self { work: Arc::clone(work), remote, reader: OnceCell::new(), unclaimed }
    }

    fn remote(work: &Work, held: &Arc<AtomicU64>) -> Arc<Remote> {
        let chunks = work
            .selection
            .chunks()
            .map(|(_, chunk)| chunk.byte_range())
            .map(|(start, length)| start..start + length);
        Arc::new(Remote::new(work.object.clone(), chunks, Arc::clone(held)))
    }

    pub fn unclaimed(&self) -> usize {
        self.unclaimed.load(Relaxed)
    }

    /// Whether there was a batch left, which the caller must now [`read`](Self::read).
    pub fn claim(&self) -> bool {
        self.unclaimed.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    /// The next batch, filtered. `None` if another partition has met a fault.
    pub async fn read(self: &Arc<Self>, reading: &Reading) -> Result<Option<(RecordBatch, Place)>> {
        let open = || async {
            let source = match &self.remote {
                Some(remote) => Pages::Remote(Arc::clone(remote)),
                None => Pages::Local(Arc::new(
                    self.work
                        .object
                        .open()
                        .await?
                        .ok_or_else(|| self.damaged("its store is not the file system"))?,
                )),
            };
            Ok::<_, DataFusionError>(Mutex::new(RowGroupReader::new(
                source,
                self.work.selection.clone(),
                self.work.batch_rows,
            )))
        };
        self.reader.get_or_try_init(open).await?;
        // Decoding a local file here leaves its values in this core's cache for the operator above.
        let decoded = if self.remote.is_none() {
            self.decode()
        } else {
            let cursor = Arc::clone(self);
            SpawnedTask::spawn_blocking(move || cursor.decode())
                .await
                .map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
        };
        decoded?
            .map(|(rows, arrays)| {
                self.assemble(reading, Place { work: Arc::clone(&self.work), rows, kept: None }, &arrays)
            })
            .transpose()
    }

    fn damaged(&self, fault: impl fmt::Display) -> DataFusionError {
        exec_datafusion_err!("{}: {fault}", self.work.object.name())
    }

    fn decode(&self) -> Result<Option<(std::ops::Range<usize>, Vec<ArrayRef>)>> {
        let Some(mut reader) = self.reader.get().map(|reader| reader.lock()) else {
            return Ok(None);
        };
        let first = reader.rows_read();
        let explain = |error: kronfusion_arrow::Error| {
            // The parquet crate passes a fault of the store on as text, so the store keeps the fault itself.
            self.remote.as_ref().and_then(|remote| remote.fault()).unwrap_or_else(|| {
                let row_group = self.work.selection.row_group + 1;
                self.damaged(format!(
                    "row group {row_group} is damaged ({error}); restore the file, or leave it out"
                ))
            })
        };
        Ok(reader.next().transpose().map_err(explain)?.map(|(rows, arrays)| (first..first + rows, arrays)))
    }

    fn assemble(
        &self,
        reading: &Reading,
        mut place: Place,
        stored: &[ArrayRef],
    ) -> Result<(RecordBatch, Place)> {
        let (rows, exact) = (place.rows.len(), CastOptions { safe: false, ..CastOptions::default() });
        let column = |(at, field): (usize, &datafusion::arrow::datatypes::FieldRef)| {
            let values = match self.work.origins.get(at).filter(|_| reading.row_numbers != Some(at)) {
                Some(Origin::Stored(at)) => Arc::clone(&stored[*at]),
                Some(Origin::Converted(at, conversion)) => {
                    let converted = conversion.apply(&stored[*at]);
                    converted.map_err(|error| place.blame(&error.in_column(field.name()).into_cause()))?
                }
                Some(Origin::Constant(value)) => value.to_array_of_size(rows)?,
                None => Arc::new(UInt64Array::from_iter_values(
                    place.rows.clone().map(|row| (self.work.rows_before.1 + row) as u64),
                )),
            };
            if values.data_type() == field.data_type() {
                return Ok(values);
            }
            // Members of structs go by name, and those that a part lacks are null.
            cast_column(&values, field.data_type(), &exact).map_err(|error| self.damaged(error))
        };
        let columns = reading.schema.fields().iter().enumerate().map(column);
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(
            Arc::clone(&reading.schema),
            columns.collect::<Result<_>>()?,
            &options,
        )?;
        let Some(filter) = &reading.filter else { return Ok((batch.project(&reading.output)?, place)) };
        let kept =
            filter.evaluate(&batch).and_then(|kept| kept.into_array(rows)).map_err(
                |error| match Failure::of(&error).filter(|failure| failure.row.is_some()) {
                    Some(failure) => place.blame(&failure.error),
                    None => error,
                },
            )?;
        let kept = kept.as_boolean_opt().cloned().unwrap_or_else(|| BooleanArray::new_null(kept.len()));
        let batch = filter_record_batch(&batch.project(&reading.output)?, &kept)?;
        place.kept = Some(kept);
        Ok((batch, place))
    }
}
