//! The Arrow schema of a footer, for files that the parquet crate would turn down.

use std::sync::Arc;

use itertools::Itertools;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{ConvertedType, Repetition};
use parquet::errors::Result;
use parquet::file::metadata::{FileMetaData, ParquetMetaData};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

/// Derives the Arrow schema of a file.
pub fn arrow_metadata(footer: ParquetMetaData) -> Result<ArrowReaderMetadata> {
    let derive = |footer: &Arc<ParquetMetaData>, skip_arrow_schema: bool| {
        ArrowReaderMetadata::try_new(
            Arc::clone(footer),
            ArrowReaderOptions::new().with_skip_arrow_metadata(skip_arrow_schema),
        )
    };
    let footer = Arc::new(footer);
    derive(&footer, false).or_else(|_| {
        // Ray has put a pickle in the Arrow schema, where only text may be. The Parquet schema still has the types.
        let file = footer.file_metadata();
        let schema = Arc::new(SchemaDescriptor::new(three_levels(&file.schema_descr().root_schema_ptr())?));
        let (writer, orders) = (file.created_by().map(Into::into), file.column_orders().cloned());
        let file = FileMetaData::new(file.version(), file.num_rows(), writer, None, schema, orders);
        derive(&Arc::new(ParquetMetaData::new(file, footer.row_groups().to_vec())), true)
    })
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
