//! Results on standard output.

use std::borrow::Cow;
use std::io::{self, ErrorKind, Seek, Write};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::arrow::util::pretty::pretty_format_batches_with_schema;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use kronfusion::frontend;
use tempfile::SpooledTempFile;

use crate::arguments::Format;
use crate::progress;

/// The characters of a list or struct that a table shows.
const CELL_WIDTH: usize = 160;
/// The rows of one table. A longer result is printed as several, so that it need not be held whole.
const TABLE_ROWS: usize = 10_000;

/// Text that is held back stays in memory up to this size.
const HELD_BYTES: usize = 16 << 20;

/// Prints, and returns whether anybody is still reading. A reader that has had enough is no fault.
fn pass_on(mut text: impl io::Read) -> Result<bool> {
    match progress::suspend(|| {
        io::copy(&mut text, &mut io::stdout().lock()).and_then(|_| io::stdout().flush())
    }) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => exec_err!("standard output cannot be written: {error}"),
    }
}

pub fn text(text: impl AsRef<[u8]>) -> Result<()> {
    pass_on(text.as_ref()).map(drop)
}

/// A line on standard error, which may have gone away.
pub fn note(line: impl AsRef<str>) {
    _ = progress::suspend(|| writeln!(io::stderr(), "{}", visible(line.as_ref())));
}

/// Text with its control characters spelt out, so that a label cannot drive the terminal.
pub fn visible(text: &str) -> Cow<'_, str> {
    let hidden = |c: char| c.is_control() && c != '\n' && c != '\t';
    if !text.contains(hidden) {
        return text.into();
    }
    text.chars()
        .map(|c| if hidden(c) { c.escape_default().to_string() } else { c.into() })
        .collect::<String>()
        .into()
}

/// Prints the batches of one result as they come.
pub struct Printer {
    format: Format,
    schema: SchemaRef,
    /// The rows of the table that is being gathered.
    table: Vec<RecordBatch>,
    started: bool,
    /// The text so far, if it is held back until the end.
    held: Option<SpooledTempFile>,
    is_read: bool,
}

impl Printer {
    pub fn new(format: Format, schema: SchemaRef) -> Self {
        Self { format, schema, table: Vec::new(), started: false, held: None, is_read: true }
    }

    /// Prints nothing before [`Self::finish`], so that no reader can hold up or stop the writing of an output.
    pub fn held_back(self) -> Self {
        Self { held: Some(SpooledTempFile::new(HELD_BYTES)), ..self }
    }

    fn write(&mut self, text: &[u8]) -> Result<()> {
        match &mut self.held {
            Some(held) => held.write_all(text)?,
            None => self.is_read = pass_on(text)?,
        }
        Ok(())
    }

    pub async fn all(format: Format, mut batches: SendableRecordBatchStream) -> Result<()> {
        let mut printer = Self::new(format, batches.schema());
        while printer.is_read
            && let Some(batch) = batches.try_next().await?
        {
            printer.push(&batch)?;
        }
        printer.finish()
    }

    pub fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut bytes = Vec::new();
        match self.format {
            Format::Json => frontend::Format::Json.write_text(batch, false, &mut bytes)?,
            Format::Csv => frontend::Format::Csv.write_text(batch, !self.started, &mut bytes)?,
            Format::Table => {
                self.table.push(self.as_text(batch)?);
                let full = self.table.iter().map(RecordBatch::num_rows).sum::<usize>() >= TABLE_ROWS;
                return if full { self.flush() } else { Ok(()) };
            }
        }
        self.started = true;
        self.write(&bytes)
    }

    pub fn finish(mut self) -> Result<()> {
        // An empty result still has its header. A statement without columns has no result.
        if !self.started && !self.schema.fields().is_empty() {
            self.push(&RecordBatch::new_empty(Arc::clone(&self.schema)))?;
        }
        self.flush()?;
        if let Some(mut held) = self.held {
            held.rewind()?;
            pass_on(held)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.table);
        self.started = true;
        batches.first().map_or(Ok(()), |first| {
            self.write(
                format!("{}\n", pretty_format_batches_with_schema(first.schema(), &batches)?).as_bytes(),
            )
        })
    }

    /// The batch with nested values as JSON, and with all text made harmless for its reader.
    fn as_text(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let harmless = |text: &str| visible(text).into_owned();
        let column = |(field, array): (&FieldRef, &ArrayRef)| -> Result<ArrayRef> {
            Ok(match array.data_type() {
                nested if nested.is_nested() => frontend::as_json(field, array, CELL_WIDTH)?,
                DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View | DataType::Dictionary(..) => {
                    Arc::new(
                        cast(array, &DataType::Utf8)?
                            .as_string::<i32>()
                            .iter()
                            .map(|text| text.map(harmless))
                            .collect::<StringArray>(),
                    )
                }
                _ => Arc::clone(array),
            })
        };
        let columns =
            self.schema.fields().iter().zip(batch.columns()).map(column).collect::<Result<Vec<_>>>()?;
        let field = |(field, column): (&FieldRef, &ArrayRef)| {
            Field::new(harmless(field.name()), column.data_type().clone(), true)
        };
        Ok(RecordBatch::try_new(
            Arc::new(Schema::new(self.schema.fields().iter().zip(&columns).map(field).collect::<Vec<_>>())),
            columns,
        )?)
    }
}
