//! The Arrow schema of a footer, for files that the parquet crate would turn down.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use flatbuffers::InvalidFlatbuffer;
use itertools::Itertools;
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{ConvertedType, Repetition};
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

/// Derives the Arrow schema of a file.
pub fn arrow_metadata(footer: ParquetMetaData) -> Result<ArrowReaderMetadata> {
    let derive = |footer: &Arc<ParquetMetaData>| {
        ArrowReaderMetadata::try_new(Arc::clone(footer), ArrowReaderOptions::new())
    };
    let footer = Arc::new(without_zero_offsets(footer)?);
    derive(&footer).or_else(|_| {
        let file = footer.file_metadata();
        let schema = Arc::new(SchemaDescriptor::new(three_levels(&file.schema_descr().root_schema_ptr())?));
        let (writer, orders) = (file.created_by().map(Into::into), file.column_orders().cloned());
        let stored =
            file.key_value_metadata().into_iter().flatten().find(|entry| entry.key == ARROW_SCHEMA_META_KEY);
        let tags = stored.and_then(|entry| as_text(entry.value.as_ref()?));
        let tags = tags.map(|schema| vec![KeyValue::new(ARROW_SCHEMA_META_KEY.into(), schema)]);
        let file = FileMetaData::new(file.version(), file.num_rows(), writer, tags, schema, orders);
        derive(&Arc::new(ParquetMetaData::new(file, footer.row_groups().to_vec())))
    })
}

/// Some writers give a dictionary page the offset 0 when there is none.
fn without_zero_offsets(footer: ParquetMetaData) -> Result<ParquetMetaData> {
    let zero = |chunk: &ColumnChunkMetaData| chunk.dictionary_page_offset() == Some(0);
    if !footer.row_groups().iter().flat_map(|group| group.columns()).any(zero) {
        return Ok(footer);
    }
    let mut builder = footer.into_builder();
    let mut groups = builder.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()).filter(|chunk| zero(chunk)) {
        *chunk = chunk.clone().into_builder().set_dictionary_page_offset(None).build()?;
    }
    Ok(builder.set_row_groups(groups).build())
}

/// A stored Arrow schema with any metadata that is not text blotted out. Ray has put a pickle there.
fn as_text(encoded: &str) -> Option<String> {
    const MOST_REPAIRS: usize = 1000;
    let mut bytes = BASE64_STANDARD.decode(encoded).ok()?;
    let start = if bytes.starts_with(&[0xff; 4]) { 8 } else { 0 };
    for _ in 0..MOST_REPAIRS {
        let message = bytes.get_mut(start..)?;
        match arrow::ipc::root_as_message(message).map(drop) {
            Ok(()) => return Some(BASE64_STANDARD.encode(bytes)),
            Err(InvalidFlatbuffer::Utf8Error { range, .. }) => message.get_mut(range)?.fill(b'?'),
            Err(_) => return None,
        }
    }
    None
}

/// Spells the legacy two-level lists of lists, as Spark and Avro write them, in the standard three levels.
///
/// A repeated list becomes a repeated group of one required list, which has the same levels.
fn three_levels(node: &TypePtr) -> Result<TypePtr> {
    if node.is_primitive() {
        return Ok(Arc::clone(node));
    }
    let (info, fields) = (node.get_basic_info(), node.get_fields().iter().map(three_levels).try_collect()?);
    if !(info.has_repetition()
        && info.repetition() == Repetition::REPEATED
        && info.converted_type() == ConvertedType::LIST)
    {
        return Ok(Arc::new(Type::GroupType { basic_info: info.clone(), fields }));
    }
    let element = Type::group_type_builder("element")
        .with_repetition(Repetition::REQUIRED)
        .with_converted_type(ConvertedType::LIST);
    let element = Arc::new(element.with_fields(fields).build()?);
    Ok(Arc::new(
        Type::group_type_builder("list")
            .with_repetition(Repetition::REPEATED)
            .with_fields(vec![element])
            .build()?,
    ))
}
