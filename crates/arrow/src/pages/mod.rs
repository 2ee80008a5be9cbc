//! Reading a Parquet row group in batches, a page at a time.
//!
//! Columns of dense numeric tensors skip the expansion of their levels, which makes them some ten times
//! faster to read. Every other column goes to the stock reader, and so does the rest of a tensor column
//! from its first null or ragged row on. The arrays are the same either way.

mod dense;
mod footer;
mod levels;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use dense::DenseColumn;
pub use footer::arrow_metadata;
use itertools::Itertools;
pub use levels::Levels;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as Physical;
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::ChunkReader;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::statistics::Statistics;

use crate::{Result, Tag};

/// Some top-level columns of one row group.
#[derive(Debug, Clone)]
pub struct Selection {
    /// The footer of the file.
    pub metadata: ArrowReaderMetadata,
    /// The row group.
    pub row_group: usize,
    /// Indices into the file's Arrow schema, ascending.
    pub columns: Arc<[usize]>,
}

impl Selection {
    /// The rows of the row group.
    pub fn rows(&self) -> usize {
        self.metadata.metadata().row_group(self.row_group).num_rows().max(0) as usize
    }

    /// Each column chunk, with the top-level column that it belongs to.
    pub fn chunks(&self) -> impl Iterator<Item = (usize, &ColumnChunkMetaData)> {
        let chunks = self.metadata.metadata().row_group(self.row_group).columns().iter().enumerate();
        let chunks =
            chunks.map(|(leaf, chunk)| (self.metadata.parquet_schema().get_column_root_idx(leaf), chunk));
        chunks.filter(|(column, _)| self.columns.binary_search(column).is_ok())
    }

    /// The bytes that a row takes once it is decoded and its sparse tensors are dense, on average.
    pub fn row_bytes(&self) -> usize {
        let of_column = |(column, chunks): (usize, Vec<&ColumnChunkMetaData>)| {
            let stored = chunks
                .iter()
                .map(|chunk| decoded_bytes(chunk))
                .fold(0, usize::saturating_add)
                .div_ceil(self.rows().max(1));
            let field = self.metadata.schema().field(column);
            if !matches!(field.data_type(), DataType::Struct(_)) {
                return stored;
            }
            let tagged = Tag::of(field).ok().and_then(|tag| tag.stored_shape).map(|shape| shape.cells());
            let dense = tagged.unwrap_or_else(|| {
                chunks.iter().filter_map(|chunk| spark_size(chunk)).fold(1, usize::saturating_mul)
            });
            stored.max(dense.saturating_mul(size_of::<f64>()))
        };
        self.chunks().into_group_map().into_iter().map(of_column).fold(0, usize::saturating_add)
    }
}

fn decoded_bytes(chunk: &ColumnChunkMetaData) -> usize {
    let width = match chunk.column_type() {
        Physical::BOOLEAN | Physical::INT32 | Physical::FLOAT => 4,
        Physical::FIXED_LEN_BYTE_ARRAY => i64::from(chunk.column_descr().type_length()).max(4),
        _ => 8,
    };
    let text = chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size());
    let text = if chunk.column_type() == Physical::BYTE_ARRAY { text } else { 0 };
    chunk.num_values().saturating_mul(width).saturating_add(text).max(0) as usize
}

/// The largest size in a member of a Spark vector or matrix that gives one.
fn spark_size(chunk: &ColumnChunkMetaData) -> Option<usize> {
    let Statistics::Int32(statistics) = chunk.statistics()? else { return None };
    let sizes = ["size", "numRows", "numCols"].contains(&chunk.column_descr().name());
    usize::try_from(*statistics.max_opt().filter(|_| sizes)?).ok()
}

enum Reader {
    Dense(usize, Box<DenseColumn>),
    Stock(Vec<usize>, ParquetRecordBatchReader),
}

/// Yields the selected columns in batches of a fixed number of rows, but for the last.
pub struct RowGroupReader<R> {
    source: R,
    selection: Selection,
    batch_rows: usize,
    rows_read: usize,
    readers: Vec<Reader>,
}

impl<R: ChunkReader + Clone + 'static> RowGroupReader<R> {
    /// Reads nothing yet.
    pub fn new(source: R, selection: Selection, batch_rows: usize) -> Self {
        Self { source, selection, batch_rows: batch_rows.max(1), rows_read: 0, readers: Vec::new() }
    }

    /// The rows that have been yielded.
    pub fn rows_read(&self) -> usize {
        self.rows_read
    }

    /// The rows that have not.
    fn rows_left(&self) -> usize {
        self.selection.rows() - self.rows_read
    }

    /// How many columns are being read from their pages.
    pub fn dense_columns(&self) -> usize {
        self.readers.iter().filter(|reader| matches!(reader, Reader::Dense(..))).count()
    }

    fn open(&self) -> Result<Vec<Reader>> {
        let (mut readers, mut others) = (Vec::new(), Vec::new());
        for (column, chunk) in self.selection.chunks() {
            let data_type = self.selection.metadata.schema().field(column).data_type();
            if DenseColumn::suits(data_type, chunk.column_descr()) {
                let pages = SerializedPageReader::new(
                    Arc::new(self.source.clone()),
                    chunk,
                    self.selection.rows(),
                    None,
                )?;
                readers.push(Reader::Dense(
                    column,
                    DenseColumn::new(data_type, chunk.column_descr(), Box::new(pages))?.into(),
                ));
            } else if others.last() != Some(&column) {
                others.push(column);
            }
        }
        if !others.is_empty() {
            readers.push(self.stock(others)?);
        }
        Ok(readers)
    }

    /// The stock reader of some columns, from the next row on.
    fn stock(&self, columns: Vec<usize>) -> Result<Reader> {
        let Selection { metadata, row_group, .. } = &self.selection;
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.source.clone(), metadata.clone())
                .with_projection(ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied()))
                .with_row_groups(vec![*row_group])
                .with_batch_size(self.batch_rows);
        if self.rows_read > 0 {
            builder = builder.with_offset(self.rows_read);
        }
        Ok(Reader::Stock(columns, builder.build()?))
    }

    fn read(&mut self, rows: usize) -> Result<Vec<ArrayRef>> {
        if self.rows_read == 0 {
            self.readers = self.open()?;
        }
        let mut arrays = Vec::with_capacity(self.selection.columns.len());
        for at in 0..self.readers.len() {
            if let Reader::Dense(column, dense) = &mut self.readers[at] {
                let column = *column;
                match dense.read(rows)? {
                    Some(array) => arrays.push((column, array)),
                    None => self.readers[at] = self.stock(vec![column])?,
                }
            }
            if let Reader::Stock(columns, stock) = &mut self.readers[at] {
                let batch: Option<RecordBatch> =
                    stock.next().transpose()?.filter(|batch| batch.num_rows() == rows);
                let batch = batch.ok_or_else(|| {
                    ParquetError::EOF("a column has fewer rows than the footer says".into())
                })?;
                arrays.extend(columns.iter().copied().zip(batch.columns().iter().cloned()));
            }
        }
        Ok(arrays.into_iter().sorted_by_key(|(column, _)| *column).map(|(_, array)| array).collect())
    }
}

impl<R: ChunkReader + Clone + 'static> Iterator for RowGroupReader<R> {
    /// The number of rows, and an array for each selected column.
    type Item = Result<(usize, Vec<ArrayRef>)>;

    fn next(&mut self) -> Option<Self::Item> {
        let rows = Some(self.batch_rows.min(self.rows_left())).filter(|&rows| rows > 0)?;
        // The parquet crate's decoders index by what a page says, and so may panic on a damaged one.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.read(rows)));
        let outcome =
            outcome.unwrap_or_else(|_| Err(ParquetError::General("a page is damaged".into()).into()));
        self.rows_read += if outcome.is_ok() { rows } else { self.rows_left() };
        Some(outcome.map(|arrays| (rows, arrays)))
    }
}
