//! The formats of files, and rows as text.

use std::io::Write;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::FieldRef;
use datafusion::arrow::json::WriterBuilder;
use datafusion::arrow::json::writer::{EncoderOptions, LineDelimited, make_encoder};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::error::{DataFusionError, Result};
use itertools::Itertools;

/// What the extension of a file says that it holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Parquet.
    Parquet,
    /// Text with commas between its fields.
    Csv,
    /// The same with tabs.
    Tsv,
    /// A JSON object on each line.
    Json,
    /// An array of NumPy.
    Npy,
    /// A graph in XML.
    GraphMl,
    /// One that is well known, and is neither read nor written here.
    Other,
}

impl Format {
    /// `None` if the name has no extension that is known. Text may be compressed with gzip.
    pub fn of(name: &str) -> Option<Self> {
        let name = name.trim_end_matches('/').to_ascii_lowercase();
        Some(match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
            "parquet" | "parq" | "pq" => Self::Parquet,
            "csv" => Self::Csv,
            "tsv" | "tab" => Self::Tsv,
            "json" | "jsonl" | "ndjson" => Self::Json,
            "npy" => Self::Npy,
            "graphml" => Self::GraphMl,
            "arrow" | "feather" | "gexf" | "gml" | "h5" | "html" | "mat" | "nc" | "npz" | "txt" | "xls"
            | "xlsx" | "xml" => Self::Other,
            _ => return None,
        })
    }

    /// Writes rows as JSON, as TSV, or else as CSV. In those two, lists and structs are JSON, and no text is a formula.
    pub fn write_text(self, batch: &RecordBatch, with_header: bool, out: impl Write) -> Result<()> {
        if self == Self::Json {
            return Ok(WriterBuilder::new()
                .with_explicit_nulls(true)
                .build::<_, LineDelimited>(out)
                .write(batch)?);
        }
        let (fields, options) = (batch.schema_ref().fields(), FormatOptions::default());
        let flat = |(field, array): (&FieldRef, &ArrayRef)| {
            if field.data_type().is_nested() {
                as_json(field, array, usize::MAX)
            } else {
                Ok(Arc::clone(array))
            }
        };
        let columns = fields.iter().zip(batch.columns()).map(flat).collect::<Result<Vec<_>>>()?;
        let formatters: Vec<_> =
            columns.iter().map(|column| ArrayFormatter::try_new(column, &options)).try_collect()?;
        // The writer looks through what is left of a field each time its buffer fills, and a model is one huge field.
        let room = columns
            .iter()
            .map(|column| column.get_buffer_memory_size())
            .max()
            .unwrap_or(0)
            .clamp(1 << 13, 1 << 26);
        let mut writer = csv::WriterBuilder::new()
            .delimiter(if self == Self::Tsv { b'\t' } else { b',' })
            .buffer_capacity(room)
            .from_writer(out);
        let failed = |error: csv::Error| DataFusionError::IoError(error.into());
        if with_header {
            writer
                .write_record(fields.iter().map(|field| not_a_formula(field.name().clone())))
                .map_err(failed)?;
        }
        for row in 0..batch.num_rows() {
            let values: Vec<_> = formatters
                .iter()
                .map(|column| column.value(row).try_to_string().map(not_a_formula))
                .try_collect()?;
            writer.write_record(values).map_err(failed)?;
        }
        Ok(writer.flush()?)
    }
}

/// Each value as JSON, cut short after so many characters.
pub fn as_json(field: &FieldRef, array: &ArrayRef, width: usize) -> Result<ArrayRef> {
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = make_encoder(field, array, &options)?;
    let mut encode = |row: usize| {
        let mut bytes = Vec::new();
        encoder.encode(row, &mut bytes);
        let json = String::from_utf8_lossy(&bytes);
        json.char_indices()
            .nth(width)
            .map_or_else(|| json.to_string(), |(cut, _)| format!("{}…", &json[..cut]))
    };
    Ok(Arc::new(
        (0..array.len()).map(|row| array.is_valid(row).then(|| encode(row))).collect::<StringArray>(),
    ))
}

/// Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first.
fn not_a_formula(text: String) -> String {
    let formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if formula { format!("'{text}") } else { text }
}
