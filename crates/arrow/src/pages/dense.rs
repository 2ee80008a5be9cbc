//! Reading a column of dense numeric tensors from its pages.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use arrow::array::{ArrayData, ArrayRef, FixedSizeListArray, LargeListArray, ListArray, make_array};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use bytes::Bytes;
use parquet::basic::{Encoding, Repetition, Type as Physical};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::errors::ParquetError;
use parquet::schema::types::{ColumnDescriptor, ColumnPath, Type};

use super::Levels;
use crate::Result;
use crate::layout::list_sizes;

/// Checks the levels of each page, and has the parquet crate decode its values as those of a flat column.
pub(super) struct DenseColumn {
    data_type: DataType,
    pages: Box<dyn PageReader>,
    levels: Levels,
    stripped: Sender<Page>,
    values: ColumnReader,
    rows_read: usize,
}

impl DenseColumn {
    /// Whether the column is nested lists of numbers that are stored as they are in Arrow, or only wider.
    pub fn suits(data_type: &DataType, column: &ColumnDescriptor) -> bool {
        use DataType::*;
        let (sizes, cells) = list_sizes(data_type);
        let stored_plainly = matches!(
            (cells, column.physical_type()),
            (Float32, Physical::FLOAT)
                | (Float64, Physical::DOUBLE)
                | (Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32, Physical::INT32)
                | (Int64 | UInt64, Physical::INT64)
        );
        stored_plainly
            && (1..=kronfusion_core::MAX_ORDER).contains(&sizes.len())
            && sizes.len() as i16 == column.max_rep_level()
    }

    pub fn new(data_type: &DataType, column: &ColumnDescriptor, pages: Box<dyn PageReader>) -> Result<Self> {
        let sizes = list_sizes(data_type).0.into_iter().map(|size| size.map(|size| size as usize)).collect();
        let flat = Type::primitive_type_builder("value", column.physical_type())
            .with_repetition(Repetition::REQUIRED)
            .build()?;
        let (stripped, queue) = channel();
        let flat = ColumnDescriptor::new(Arc::new(flat), 0, 0, ColumnPath::from("value"));
        let (values, levels) = (
            get_column_reader(Arc::new(flat), Box::new(Queue(queue))),
            Levels::new(sizes, column.max_def_level() as u8),
        );
        Ok(Self { data_type: data_type.clone(), pages, levels, stripped, values, rows_read: 0 })
    }

    /// The next `rows` rows, or `None` if they are not all dense tensors of the shape of the first.
    pub fn read(&mut self, rows: usize) -> Result<Option<ArrayRef>> {
        while self.levels.whole_rows() < self.rows_read + rows {
            let regular = match self.pages.get_next_page()? {
                Some(page) => self.strip(page).and_then(|page| self.stripped.send(page).ok()),
                None => self.levels.end().filter(|()| self.levels.whole_rows() >= self.rows_read + rows),
            };
            if regular.is_none() {
                return Ok(None);
            }
        }
        let count = |sizes: &Vec<usize>| sizes.iter().try_fold(rows, |count, &size| count.checked_mul(size));
        let Some((count, sizes)) = self.levels.sizes().and_then(|sizes| Some((count(&sizes)?, sizes))) else {
            return Ok(None);
        };
        if count > kronfusion_core::MAX_CELLS {
            return Ok(None);
        }
        self.rows_read += rows;
        let cells = self.read_cells(count)?;
        Self::nest(&self.data_type, &sizes, rows, cells).map(Some)
    }

    /// The page without its levels, once they have passed.
    fn strip(&mut self, page: Page) -> Option<Page> {
        let (mut values, count, encoding) = (page.buffer().clone(), page.num_values(), page.encoding());
        let mut take = |length: Option<u32>| {
            let length = match length {
                Some(length) => length as usize,
                None => u32::from_le_bytes(*values.first_chunk()?) as usize + 4,
            };
            (length <= values.len()).then(|| values.split_to(length))
        };
        let (repetition, definition): (Bytes, Bytes) = match page {
            Page::DictionaryPage { .. } => return Some(page),
            Page::DataPage {
                rep_level_encoding: Encoding::RLE, def_level_encoding: Encoding::RLE, ..
            } => (take(None)?.slice(4..), take(None)?.slice(4..)),
            Page::DataPage { .. } => return None,
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                (take(Some(rep_levels_byte_len))?, take(Some(def_levels_byte_len))?)
            }
        };
        self.levels.page(&repetition, &definition, count as usize)?;
        let (def_level_encoding, rep_level_encoding) = (Encoding::RLE, Encoding::RLE);
        Some(Page::DataPage {
            buf: values,
            num_values: count,
            encoding,
            def_level_encoding,
            rep_level_encoding,
            statistics: None,
        })
    }

    fn read_cells(&mut self, count: usize) -> Result<ArrayRef> {
        fn narrow<T: ArrowNativeType>(values: Vec<i32>, truncate: impl Fn(i32) -> T) -> Buffer {
            Buffer::from_vec(values.iter().copied().map(truncate).collect())
        }
        let cells = list_sizes(&self.data_type).1;
        let buffer = match (&mut self.values, cells) {
            (ColumnReader::FloatColumnReader(reader), _) => Buffer::from_vec(decode(reader, count)?),
            (ColumnReader::DoubleColumnReader(reader), _) => Buffer::from_vec(decode(reader, count)?),
            (ColumnReader::Int64ColumnReader(reader), _) => Buffer::from_vec(decode(reader, count)?),
            (ColumnReader::Int32ColumnReader(reader), DataType::Int8 | DataType::UInt8) => {
                narrow(decode(reader, count)?, |x| x as u8)
            }
            (ColumnReader::Int32ColumnReader(reader), DataType::Int16 | DataType::UInt16) => {
                narrow(decode(reader, count)?, |x| x as u16)
            }
            (ColumnReader::Int32ColumnReader(reader), _) => Buffer::from_vec(decode(reader, count)?),
            _ => return Err(ParquetError::General(format!("no page reader for {cells}")).into()),
        };
        Ok(make_array(ArrayData::builder(cells.clone()).len(count).add_buffer(buffer).build()?))
    }

    /// Wraps cells in `lists` lists of the given type and sizes.
    fn nest(data_type: &DataType, sizes: &[usize], lists: usize, cells: ArrayRef) -> Result<ArrayRef> {
        let (
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
            [size, inner @ ..],
        ) = (data_type, sizes)
        else {
            return Ok(cells);
        };
        let (items, item) = (Self::nest(item.data_type(), inner, lists * size, cells)?, Arc::clone(item));
        Ok(match data_type {
            DataType::List(_) => Arc::new(ListArray::try_new(
                item,
                OffsetBuffer::from_repeated_length(*size, lists),
                items,
                None,
            )?),
            DataType::LargeList(_) => Arc::new(LargeListArray::try_new(
                item,
                OffsetBuffer::from_repeated_length(*size, lists),
                items,
                None,
            )?),
            _ => Arc::new(FixedSizeListArray::try_new(item, *size as i32, items, None)?),
        })
    }
}

fn decode<T: parquet::data_type::DataType>(
    reader: &mut ColumnReaderImpl<T>,
    count: usize,
) -> Result<Vec<T::T>> {
    /// The reader zeroes what it is about to fill, which for so few values is done in the first cache.
    const AT_ONCE: usize = 4096;
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|error| ParquetError::General(error.to_string()))?;
    for done in (0..count).step_by(AT_ONCE) {
        reader.read_records(AT_ONCE.min(count - done), None, None, &mut values)?;
    }
    if values.len() < count {
        return Err(ParquetError::EOF("a page has fewer values than its levels say".into()).into());
    }
    Ok(values)
}

/// The pages whose levels have been stripped, as the value decoder asks for them.
struct Queue(Receiver<Page>);

impl Iterator for Queue {
    type Item = parquet::errors::Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        // The decoder would take a page without values for the end of the column.
        self.0.try_iter().find(|page| page.is_dictionary_page() || page.num_values() > 0).map(Ok)
    }
}

impl PageReader for Queue {
    fn get_next_page(&mut self) -> parquet::errors::Result<Option<Page>> {
        self.next().transpose()
    }

    fn peek_next_page(&mut self) -> parquet::errors::Result<Option<PageMetadata>> {
        Err(ParquetError::General("a flat column is read without peeking".into()))
    }

    fn skip_next_page(&mut self) -> parquet::errors::Result<()> {
        self.get_next_page().map(drop)
    }
}
