use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Int32Array, ListArray, RecordBatch};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Field, Float32Type};
use bytes::Bytes;
use itertools::Itertools;
use kronfusion_arrow::pages::{RowGroupReader, Selection, arrow_metadata};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::writer::SerializedFileWriter;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Flaw {
    None,
    NullRow,
    NullCell,
    Ragged,
}

/// Nested lists with one flaw near row `at`.
fn column(sizes: &[usize], rows: usize, cells: &DataType, fixed: bool, flaw: Flaw, at: usize) -> ArrayRef {
    let p: usize = sizes.iter().product();
    let value = |i: usize| (flaw != Flaw::NullCell || i != at % rows * p).then_some((i * 37 % 101) as i32);
    let mut array = cast(&(0..rows * p).map(value).collect::<Int32Array>(), cells).unwrap();
    for (depth, &size) in sizes.iter().enumerate().rev() {
        let (item, lists) =
            (Arc::new(Field::new_list_field(array.data_type().clone(), true)), array.len() / size);
        let valid = (depth == 0 && flaw == Flaw::NullRow)
            .then(|| (0..rows).map(|row| row != at % rows).collect::<NullBuffer>());
        let mut lengths = vec![size; lists];
        if flaw == Flaw::Ragged && depth == at % sizes.len() {
            // The total stays the same.
            lengths[at % lists] += 1;
            lengths[(at + 1) % lists] -= 1;
        }
        array = match fixed && flaw != Flaw::Ragged {
            true => Arc::new(FixedSizeListArray::new(item, size as i32, array, valid)),
            false => Arc::new(ListArray::new(item, OffsetBuffer::from_lengths(lengths), array, valid)),
        };
    }
    array
}

fn write(column: ArrayRef, properties: WriterProperties) -> Bytes {
    let ids: ArrayRef = Arc::new(Int32Array::from_iter_values(0..column.len() as i32));
    let batch = RecordBatch::try_from_iter([("x", column), ("id", ids)]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap().into()
}

/// The columns of the first row group, and whether the first was read from its pages to the end.
fn read(file: &Bytes, batch_rows: usize) -> kronfusion_arrow::Result<(Vec<ArrayRef>, bool)> {
    let metadata = arrow_metadata(ParquetMetaDataReader::new().parse_and_finish(file)?)?;
    let columns = (0..metadata.schema().fields().len()).collect();
    let mut reader =
        RowGroupReader::new(file.clone(), Selection { metadata, row_group: 0, columns }, batch_rows);
    let batches: Vec<_> = reader.by_ref().collect::<Result<_, _>>()?;
    let join = |column: usize| {
        concat(&batches.iter().map(|(_, arrays)| arrays[column].as_ref()).collect_vec()).unwrap()
    };
    Ok(((0..batches[0].1.len()).map(join).collect(), reader.dense_columns() == 1))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_page_reader_equals_the_stock_reader(
        sizes in prop::collection::vec(1..12usize, 1..4),
        (rows, batch_rows, page_rows) in (1..40usize, 1..20usize, 1..50usize),
        cells in select({ use DataType::*; vec![Float32, Float64, Int8, UInt8, Int16, UInt16, Int32, UInt32, Int64, UInt64] }),
        (fixed, version_2, encoding) in (any::<bool>(), any::<bool>(), 0..5),
        codec in select(vec![Compression::UNCOMPRESSED, Compression::SNAPPY, Compression::LZ4_RAW, Compression::ZSTD(Default::default())]),
        (flaw, at) in (select(vec![Flaw::None, Flaw::None, Flaw::NullRow, Flaw::NullCell, Flaw::Ragged]), 0..1000usize),
    ) {
        let properties = WriterProperties::builder()
            .set_writer_version(if version_2 { WriterVersion::PARQUET_2_0 } else { WriterVersion::PARQUET_1_0 })
            .set_compression(codec)
            .set_write_batch_size(1)
            .set_data_page_row_count_limit(page_rows);
        let properties = match encoding {
            0 => properties,
            1 => properties.set_dictionary_page_size_limit(64),
            2 => properties.set_dictionary_enabled(false).set_encoding(Encoding::BYTE_STREAM_SPLIT),
            3 if cells.is_integer() => properties.set_dictionary_enabled(false).set_encoding(Encoding::DELTA_BINARY_PACKED),
            _ => properties.set_dictionary_enabled(false).set_encoding(Encoding::PLAIN),
        };
        let file = write(column(&sizes, rows, &cells, fixed, flaw, at), properties.build());
        let stock = ParquetRecordBatchReaderBuilder::try_new(file.clone()).unwrap().build().unwrap().next().unwrap().unwrap();
        let (ours, dense) = read(&file, batch_rows).unwrap();
        prop_assert_eq!(&ours[..], stock.columns());
        prop_assert!(flaw == Flaw::Ragged || dense == (flaw == Flaw::None));
    }
}

#[test]
fn a_damaged_page_gives_an_error_or_an_array_but_never_a_panic() {
    let properties =
        WriterProperties::builder().set_write_batch_size(1).set_data_page_row_count_limit(3).build();
    let file = write(column(&[3, 5], 9, &DataType::Float32, false, Flaw::None, 0), properties);
    let pages = ParquetMetaDataReader::new()
        .parse_and_finish(&file)
        .unwrap()
        .row_group(0)
        .column(0)
        .compressed_size() as usize;
    let outcomes = (4..4 + pages).cartesian_product([0x01, 0x40]).map(|(at, bit)| {
        let mut damaged = file.to_vec();
        damaged[at] ^= bit;
        read(&damaged.into(), 4).is_ok()
    });
    assert_eq!(outcomes.unique().count(), 2);
}

#[test]
fn legacy_two_level_lists_of_lists_are_read() {
    let schema =
        "message m { optional group x (LIST) { repeated group array (LIST) { repeated float array; } } }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut chunk = group.next_column().unwrap().unwrap();
    let values = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    chunk
        .typed::<parquet::data_type::FloatType>()
        .write_batch(&values, Some(&[3; 6]), Some(&[0, 2, 2, 1, 2, 2]))
        .unwrap();
    chunk.close().unwrap();
    group.close().unwrap();
    let (columns, dense) = read(&writer.into_inner().unwrap().into(), 8).unwrap();
    let rows = columns[0].as_list::<i32>().value(0);
    assert!(dense && rows.len() == 2);
    assert_eq!(rows.as_list::<i32>().value(1).as_primitive::<Float32Type>().values(), &values[3..]);
}
