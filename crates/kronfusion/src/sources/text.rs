//! CSV and TSV files. They are parsed once and kept, as an estimator may scan them many times.

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::csv::ReaderBuilder;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use itertools::{Itertools, izip};
use kronfusion_core::{Message, Part, message};
use kronfusion_udfs::execution::fail;
use rayon::prelude::*;
use tokio::runtime::Handle;

use super::column::TextColumn;
use super::kept::blocking;
use super::{Dialect, Kept, Memory};
use crate::store::{Format, Object};

/// The bytes of one request, and the fields of one batch.
const BLOCK_BYTES: u64 = 4 << 20;
const BATCH_FIELDS: usize = 1 << 18;

/// An object's bytes in turn, for a thread that may block.
struct Blocks {
    object: Object,
    start: u64,
    block: Bytes,
}

impl Read for Blocks {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.block.is_empty() && self.start < self.object.size() {
            let range = self.start..self.object.size().min(self.start + BLOCK_BYTES);
            self.block = Handle::current().block_on(self.object.read(range)).map_err(io::Error::other)?;
            self.start += self.block.len() as u64;
        }
        (&mut self.block).reader().read(into)
    }
}

struct TextFile {
    object: Object,
    dialect: Dialect,
}

impl TextFile {
    fn refuse<T>(&self, message: Message) -> Result<T> {
        fail(DataFusionError::Execution, message.after(format!("{}: ", self.object.name())))
    }

    fn delimiter(&self) -> u8 {
        self.dialect.delimiter.unwrap_or(if Format::of(self.object.name()) == Some(Format::Tsv) {
            b'\t'
        } else {
            b','
        })
    }

    /// The text after the rows that are skipped, in UTF-8 or in the encoding that its byte order mark names.
    fn text(&self) -> Result<impl io::BufRead + use<>> {
        let blocks = Blocks { object: self.object.clone(), start: 0, block: Bytes::new() };
        let bytes: Box<dyn Read> = if self.object.name().ends_with(".gz") {
            Box::new(MultiGzDecoder::new(blocks))
        } else {
            Box::new(blocks)
        };
        let mut text = BufReader::with_capacity(
            1 << 16,
            DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes),
        );
        (0..self.dialect.skip_rows).try_for_each(|_| io::BufRead::skip_until(&mut text, b'\n').map(drop))?;
        Ok(text)
    }

    fn records(&self) -> Result<impl Iterator<Item = csv::Result<csv::StringRecord>> + use<>> {
        Ok(csv::ReaderBuilder::new()
            .delimiter(self.delimiter())
            .has_headers(false)
            .from_reader(self.text()?)
            .into_records())
    }

    /// Names the first line that cannot be read, if there is one.
    fn diagnose<T>(&self, otherwise: DataFusionError) -> Result<T> {
        let Some(fault) = self.records()?.find_map(Result::err) else { return Err(otherwise) };
        let line = fault.position().map_or(0, csv::Position::line) + self.dialect.skip_rows as u64;
        self.refuse(match fault.kind() {
            csv::ErrorKind::Utf8 { .. } => message![format!("line {line} is not UTF-8 text"); "save the file as UTF-8"],
            csv::ErrorKind::UnequalLengths { expected_len, len, .. } => message![
                format!("the first line has {expected_len} fields and line {line} has {len}");
                "if lines come before the header give their number with ", Part::setting("skip_rows"),
                format!(", if the separator is not {:?} give ", char::from(self.delimiter())), Part::setting("delimiter"), ", and otherwise correct that line"
            ],
            _ => fault.to_string().into(),
        })
    }

    fn columns(&self) -> Result<Vec<TextColumn>> {
        let first = match self.records()?.next() {
            None => return self.refuse("it is empty".into()),
            Some(Err(fault)) => return self.diagnose(DataFusionError::External(fault.into())),
            Some(Ok(first)) => first,
        };
        let names = first
            .iter()
            .map(|name| if self.dialect.header == Some(false) { "" } else { name.trim() })
            .collect_vec();
        if let [only] = names[..]
            && let Some(other) = only.chars().find(|c| ",;\t|".contains(*c))
        {
            return self.refuse(message![format!("it has one column, whose name holds a {other:?}"); "if that separates the columns, give it with ", Part::setting("delimiter")]);
        }
        if self.dialect.header.is_none()
            && 2 * names.iter().filter(|name| name.is_empty()).count() > names.len() + 1
        {
            return self.refuse(message![
                "most columns have no name in its first line";
                "if lines come before the header give their number with ", Part::setting("skip_rows"), ", and otherwise give ", Part::set("header", "yes")
            ]);
        }
        // pandas numbers the columns that have no names.
        let numbers: Option<Vec<f64>> =
            names.iter().filter(|name| !name.is_empty()).map(|name| name.parse().ok()).collect();
        if self.dialect.header.is_none()
            && numbers.is_some_and(|numbers| !numbers.iter().tuple_windows().all(|(a, b)| b - a == 1.0))
        {
            return self.refuse(message![
                "its first line has only numbers"; "say whether those name the columns, with ", Part::set("header", "yes"), " or ", Part::set("header", "no")
            ]);
        }
        if let Some(name) = names.iter().filter(|name| !name.is_empty()).duplicates().next() {
            return self.refuse(message![format!("two columns are named \"{name}\""); "rename one"]);
        }
        Ok(names
            .into_iter()
            .enumerate()
            .map(|(at, name)| TextColumn::new(name, at, self.dialect.header == Some(false)))
            .collect())
    }

    /// Gives each batch to `push` in the types of its `columns`, for as long as those hold. They are widened where not.
    fn parse(
        &self,
        columns: &mut [TextColumn],
        mut push: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let own = self.columns()?;
        let places: Option<Vec<usize>> =
            match own.iter().map(TextColumn::name).eq(columns.iter().map(TextColumn::name)) {
                true => Some((0..own.len()).collect()),
                false => columns
                    .iter()
                    .map(|column| own.iter().position(|other| other.name() == column.name()))
                    .collect(),
            };
        let Some(places) = places.filter(|places| places.len() == own.len()) else {
            return self.refuse(
                message!["its columns are not those of the first file"; "give files with the same header"],
            );
        };
        let fields = own.iter().map(|column| Field::new(column.name(), DataType::Utf8, true)).collect_vec();
        let has_header = self.dialect.header != Some(false);
        let reader = ReaderBuilder::new(Arc::new(Schema::new(fields)))
            .with_header(has_header)
            .with_delimiter(self.delimiter());
        let mut row = 1 + usize::from(has_header) + self.dialect.skip_rows;
        let mut batches =
            reader.with_batch_size((BATCH_FIELDS / own.len()).max(64)).build_buffered(self.text()?)?;
        let mut next = batches.next();
        while let Some(batch) = next {
            let (batch, mut values) = (batch.or_else(|fault| self.diagnose(fault.into()))?, Vec::new());
            let read =
                |(column, &at): (&mut TextColumn, &usize)| column.read(batch.column(at), row, &self.dialect);
            // This thread splits the next batch into fields while the others read the numbers of this one.
            next = rayon::in_place_scope(|scope| {
                scope.spawn(|_| {
                    values = izip!(&mut *columns, &places).collect_vec().into_par_iter().map(read).collect()
                });
                batches.next()
            });
            row += batch.num_rows();
            // Spreadsheets save rows that were once used as separators alone.
            let is_used = (0..batch.num_rows())
                .map(|at| Some(batch.columns().iter().any(|text| text.is_valid(at))))
                .collect();
            let typed = RecordBatch::try_from_iter_with_nullable(
                izip!(&*columns, values).map(|(column, values)| (column.name(), values, true)),
            )?;
            push(filter_record_batch(&typed, &is_used)?)?;
        }
        Ok(())
    }
}

/// The rows of some files in turn. A column is of whole numbers, of numbers or of text, whichever holds all its values.
pub(super) async fn open(
    name: &str,
    objects: Vec<Object>,
    dialect: &Dialect,
    runtime: &RuntimeEnv,
) -> Result<Memory> {
    let files = objects.into_iter().map(|object| TextFile { object, dialect: dialect.clone() }).collect_vec();
    let runtime = runtime.clone();
    let read = move || {
        let mut columns = files[0].columns()?;
        // If a later batch has widened a type, the second reading knows them all.
        loop {
            let (mut kept, mut is_whole) = (None::<Kept>, true);
            for file in &files {
                file.parse(&mut columns, |batch| {
                    let kept = kept.get_or_insert_with(|| Kept::new(batch.schema(), &runtime));
                    is_whole &= kept.schema == batch.schema();
                    if is_whole { kept.push(batch) } else { Ok(()) }
                })?;
            }
            if is_whole {
                let schema = Arc::new(Schema::new(columns.iter().map(TextColumn::field).collect_vec()));
                let mut kept = kept.unwrap_or_else(|| Kept::new(Arc::clone(&schema), &runtime));
                kept.schema = schema;
                return Ok(kept);
            }
        }
    };
    Memory::of_kept(name, blocking(read).await?)
}
