//! The files of a table: which of a folder's files they are, their footers and their hive partitions.

use std::sync::Arc;

use datafusion::arrow::datatypes::TimeUnit;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::datasource::file_format::parquet::Int96Coercer;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt, stream};
use kronfusion_arrow::pages::arrow_metadata;
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::file::metadata::{FooterTail, ParquetMetaDataReader};
use percent_encoding::percent_decode_str;

use crate::store::{Location, Logs, Object, is_named_as_part};

/// The largest footer that is read.
const MOST_FOOTER_BYTES: u64 = 256 << 20;
/// What to fetch from the end of a file in the hope that it holds the whole footer.
const TAIL: u64 = 64 << 10;

/// How many footers are fetched side by side, which hides the latency of a store.
pub(super) const FOOTERS_AT_ONCE: usize = 32;

/// One Parquet file.
#[derive(Debug, Clone)]
pub(super) struct Part {
    pub object: Object,
    pub metadata: ArrowReaderMetadata,
    /// The `key=value` folders that it is in.
    pub partitions: Partitions,
}

pub(super) type Partitions = Arc<[(String, Option<String>)]>;

impl Part {
    pub fn rows(&self) -> usize {
        self.metadata
            .metadata()
            .row_groups()
            .iter()
            .map(|group| group.num_rows() as usize)
            .fold(0, usize::saturating_add)
    }
}

/// Lists the inputs once and reads every footer. Later scans see these versions of these files and no others.
pub(super) async fn discover(runtime: &RuntimeEnv, inputs: &[String]) -> Result<Vec<Part>> {
    let (mut parts, mut logs) = (Vec::new(), Logs::default());
    for input in inputs {
        let location = Location::parse(runtime, input)?;
        let objects = location.objects(runtime).await?;
        logs.refuse(&location, &objects).await?;
        let (exists, before) =
            (!objects.is_empty() || location.address.local.is_some_and(|local| local.exists()), parts.len());
        // The shell expands data/site=* to several inputs, whose own names then hold the partition.
        let several = inputs.len() > 1;
        parts.extend(read_all(objects, several).await?);
        if parts.len() == before {
            return exec_err!(
                "{input}: {}",
                if exists { "there is no Parquet file in it" } else { "it does not exist" }
            );
        }
    }
    Ok(parts)
}

/// Reads the footers of objects, each given with its path below its input.
pub(super) async fn read_all(objects: Vec<(Object, String)>, whole_names: bool) -> Result<Vec<Part>> {
    let reads: Vec<_> = objects.into_iter().map(|(object, below)| read(object, below, whole_names)).collect();
    Ok(stream::iter(reads)
        .buffered(FOOTERS_AT_ONCE)
        .try_collect::<Vec<_>>()
        .await?
        .into_iter()
        .flatten()
        .collect())
}

/// `None` for a file in a folder that neither by its name nor by its first bytes is Parquet, such as a README.
async fn read(object: Object, below: String, whole_name: bool) -> Result<Option<Part>> {
    let metadata = match footer(&object).await? {
        Ok(metadata) => metadata,
        Err(fault) => {
            if !is_named_as_part(&below) && (object.size() < 4 || object.read(0..4).await? != b"PAR1"[..]) {
                return Ok(None);
            }
            return exec_err!("{}: {fault}; restore it, or leave it out", object.name());
        }
    };
    let mut folders = if whole_name { object.name() } else { &below }.split('/');
    folders.next_back();
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let value = |text: &str| {
        Some(decode(text)).filter(|text| !["__HIVE_DEFAULT_PARTITION__", "NULL", ""].contains(&text.as_str()))
    };
    let partitions = folders
        .filter_map(|folder| folder.split_once('='))
        .map(|(key, text)| (decode(key), value(text)))
        .collect();
    Ok(Some(Part { object, metadata, partitions }))
}

/// The footer, or else what is wrong with the file. The outer error is one of the store.
pub(super) async fn footer(object: &Object) -> Result<Result<ArrowReaderMetadata, String>> {
    let size = object.size();
    if size == 0 {
        return Ok(Err("the file is empty".into()));
    }
    let mut tail = object.read(size.saturating_sub(TAIL)..size).await?;
    let end = tail.last_chunk().and_then(|end| FooterTail::try_new(end).ok());
    let Some(end) = end.filter(|end| end.metadata_length() as u64 + 12 <= size) else {
        return Ok(Err("the file is cut short, or is not Parquet".into()));
    };
    let length = end.metadata_length() + 8;
    if end.is_encrypted_footer() {
        return Ok(Err("the file is encrypted, which is not supported".into()));
    }
    if length as u64 > MOST_FOOTER_BYTES {
        return Ok(Err(format!("its footer is larger than {} MB", MOST_FOOTER_BYTES >> 20)));
    }
    if length > tail.len() {
        tail = object.read(size - length as u64..size).await?;
    }
    let decode = || {
        let footer = ParquetMetaDataReader::decode_metadata(&tail[tail.len() - length..tail.len() - 8])?;
        in_microseconds(arrow_metadata(footer)?)
    };
    let decoded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(decode));
    let metadata =
        match decoded.map_err(|_| exec_datafusion_err!("{}: its footer is damaged", object.name()))? {
            Ok(metadata) => metadata,
            Err(error) if error.to_string().contains("utf-8") => {
                return Ok(Err(
                    "its footer is damaged, or has metadata that is not UTF-8 as Parquet requires".into(),
                ));
            }
            Err(error) => return Ok(Err(format!("its footer is damaged ({error})"))),
        };
    let inside = |chunk: &parquet::file::metadata::ColumnChunkMetaData| {
        let (start, length) =
            (chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()), chunk.compressed_size());
        start >= 0 && length >= 0 && start as u64 + length as u64 <= size
    };
    let sound = metadata
        .metadata()
        .row_groups()
        .iter()
        .all(|group| group.num_rows() >= 0 && group.columns().iter().all(inside));
    Ok(if sound { Ok(metadata) } else { Err("its footer points outside the file".into()) })
}

/// Reads the INT96 timestamps of Spark and Hive in microseconds. Nanoseconds would wrap around past the year 2262,
/// and 9999-12-31 is a usual value. A stored Arrow schema knows their unit, and is left as it is.
fn in_microseconds(metadata: ArrowReaderMetadata) -> parquet::errors::Result<ArrowReaderMetadata> {
    let pairs = metadata.metadata().file_metadata().key_value_metadata();
    let typed = pairs.into_iter().flatten().any(|pair| pair.key == ARROW_SCHEMA_META_KEY);
    let coerced =
        Int96Coercer::new(metadata.parquet_schema(), metadata.schema(), &TimeUnit::Microsecond).coerce();
    match coerced.filter(|_| !typed) {
        Some(schema) => ArrowReaderMetadata::try_new(
            Arc::clone(metadata.metadata()),
            ArrowReaderOptions::new().with_schema(schema.into()),
        ),
        None => Ok(metadata),
    }
}
