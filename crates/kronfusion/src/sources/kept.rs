//! Rows that can be read only once, kept so that they can be read again.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchReader};
use datafusion::arrow::buffer::{Buffer, MutableBuffer};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use itertools::Itertools;
use kronfusion_udfs::execution::pool_size;
use parking_lot::Mutex;

use super::{Memory, Source};
use crate::table::batch_rows;

/// Batches in memory, until they fill a quarter of the memory limit. The rest go to a temporary file.
pub(crate) struct Kept {
    pub schema: SchemaRef,
    chunks: Vec<(Range<usize>, Chunk)>,
    memory: RecordBatchMemoryCounter,
    room: usize,
    /// The bytes of all rows.
    pub bytes: usize,
    file: Option<Mutex<File>>,
}

enum Chunk {
    Batch(RecordBatch),
    Stored(Range<u64>),
}

impl Kept {
    pub fn new(schema: SchemaRef, runtime: &RuntimeEnv) -> Self {
        let (memory, room) = (RecordBatchMemoryCounter::new(), pool_size(runtime) / 4);
        Self { schema, chunks: Vec::new(), memory, room, bytes: 0, file: None }
    }

    pub fn len(&self) -> usize {
        self.chunks.last().map_or(0, |(rows, _)| rows.end)
    }

    /// The rows that lie together.
    pub fn chunks(&self) -> Vec<Range<usize>> {
        self.chunks.iter().map(|(rows, _)| rows.clone()).collect()
    }

    /// Puts the chunks in the order of the first so many columns, and says whether all rows are then in that order.
    pub fn sort_chunks(&mut self, keys: usize) -> Result<bool> {
        let fields =
            self.schema.fields()[..keys].iter().map(|field| SortField::new(field.data_type().clone()));
        let (converter, mut sorted) = (RowConverter::new(fields.collect())?, Vec::new());
        for (at, (_, chunk)) in self.chunks.iter().enumerate() {
            let rows = converter.convert_columns(&self.batch(chunk)?.columns()[..keys])?;
            if !rows.iter().is_sorted() {
                return Ok(false);
            }
            sorted.extend(
                rows.iter().next().zip(rows.iter().next_back()).map(|(a, b)| (a.owned(), b.owned(), at)),
            );
        }
        sorted.sort();
        let mut chunks = std::mem::take(&mut self.chunks).into_iter().map(Some).collect_vec();
        for (rows, chunk) in sorted.iter().filter_map(|&(.., at)| chunks[at].take()) {
            self.chunks.push((self.len()..self.len() + rows.len(), chunk));
        }
        Ok(sorted.iter().tuple_windows().all(|(before, after)| before.1 <= after.0))
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        let bytes: usize = batch
            .columns()
            .iter()
            .map(|column| column.to_data().get_slice_memory_size())
            .process_results(|all| all.sum())?;
        self.bytes += bytes;
        if self.file.is_none() && self.memory.memory_usage() <= self.room {
            self.memory.count_batch(&batch);
            self.chunks.push((self.len()..self.len() + batch.num_rows(), Chunk::Batch(batch)));
            return Ok(());
        }
        let mut file = self.file.take().map_or_else(tempfile::tempfile, |file| Ok(file.into_inner()))?;
        let rows = batch_rows(batch.num_columns(), bytes / batch.num_rows().max(1));
        for start in (0..batch.num_rows()).step_by(rows) {
            let (piece, at) =
                (batch.slice(start, rows.min(batch.num_rows() - start)), file.stream_position()?);
            let mut writer = StreamWriter::try_new(BufWriter::new(&mut file), &self.schema)?;
            writer.write(&piece).and_then(|()| writer.finish())?;
            drop(writer);
            self.chunks.push((
                self.len()..self.len() + piece.num_rows(),
                Chunk::Stored(at..file.stream_position()?),
            ));
        }
        self.file = Some(Mutex::new(file));
        Ok(())
    }

    fn batch(&self, chunk: &Chunk) -> Result<RecordBatch> {
        let place = match chunk {
            Chunk::Batch(batch) => return Ok(batch.clone()),
            Chunk::Stored(place) => place,
        };
        let mut bytes = MutableBuffer::from_len_zeroed((place.end - place.start) as usize);
        self.file.iter().try_for_each(|file| read_at(&mut file.lock(), place.start, &mut bytes))?;
        let batch = StreamDecoder::new().decode(&mut Buffer::from(bytes))?;
        Ok(batch.unwrap_or_else(|| RecordBatch::new_empty(Arc::clone(&self.schema))))
    }

    /// Any of the rows.
    pub fn read(&self, rows: Range<usize>) -> Result<RecordBatch> {
        self.read_columns(rows, self.schema.fields().len())
    }

    /// The first so many columns of those.
    pub fn read_columns(&self, rows: Range<usize>, count: usize) -> Result<RecordBatch> {
        let first = self.chunks.partition_point(|(own, _)| own.end <= rows.start);
        let part = |(own, chunk): &(Range<usize>, Chunk)| {
            let start = rows.start.max(own.start);
            Ok(self.batch(chunk)?.slice(start - own.start, rows.end.min(own.end) - start))
        };
        let parts = self.chunks[first..]
            .iter()
            .take_while(|(own, _)| own.start < rows.end)
            .map(part)
            .collect::<Result<Vec<_>>>()?;
        let schema = if count == self.schema.fields().len() {
            Arc::clone(&self.schema)
        } else {
            self.schema.project(&(0..count).collect_vec())?.into()
        };
        Ok(concat_batches(&schema, &parts)?)
    }
}

pub(super) fn read_at(file: &mut File, start: u64, bytes: &mut [u8]) -> std::io::Result<()> {
    file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(bytes))
}

/// Runs work that blocks its thread.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    SpawnedTask::spawn_blocking(work).await.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
}

/// A stream of batches as a source.
pub async fn drain(
    mut reader: Box<dyn RecordBatchReader + Send>,
    runtime: &RuntimeEnv,
) -> Result<Arc<dyn Source>> {
    let mut kept = Kept::new(reader.schema(), runtime);
    // A batch at a time, so that a job that is dropped reads no further.
    loop {
        let more;
        (reader, kept, more) = blocking(move || {
            let more = reader.next().map(|batch| kept.push(batch?)).transpose()?.is_some();
            Ok((reader, kept, more))
        })
        .await?;
        if !more {
            return Ok(Arc::new(Memory::of_kept("the table", kept)?));
        }
    }
}
