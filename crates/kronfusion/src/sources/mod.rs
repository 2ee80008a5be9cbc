//! Where rows come from. Jobs and SQL know a source only by this trait.

mod column;
mod kept;
mod memory;
mod npy;
mod text;

use std::fmt;
use std::sync::Arc;

pub use column::is_unnamed;
pub(crate) use column::stray;
use datafusion::catalog::TableProvider;
use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
pub(crate) use kept::Kept;
pub use kept::drain;
use kronfusion_core::Shape;
use kronfusion_udfs::execution::Subsampling;
pub use memory::Memory;

use crate::ParquetTable;
use crate::input::Input;
use crate::store::{Address, Format, Location};

/// Rows that can be scanned any number of times. It displays as messages name it.
pub trait Source: fmt::Display + Send + Sync {
    /// Its rows. If `numbered`, a last column counts them from 0.
    fn table(&self, numbered: bool) -> Result<Arc<dyn TableProvider>>;

    /// The number of its rows.
    fn rows(&self) -> usize;

    /// The files that it reads, which no output may replace.
    fn files(&self) -> Vec<Address> {
        Vec::new()
    }

    /// The columns that cannot be read, each with the cause.
    fn faults(&self) -> &[(String, kronfusion_core::Error)] {
        &[]
    }

    /// Adds the place of a malformed sample in these `columns` to its error, unless the scan has done so.
    fn locate(&self, error: DataFusionError, _input: &Input, _columns: &[String]) -> DataFusionError {
        error
    }

    /// How few samples an estimator should keep, if reading them again costs less than keeping them.
    fn subsampling(&self) -> Option<Subsampling> {
        None
    }
}

/// What a text or `.npy` file does not say about itself.
#[derive(Debug, Clone, Default)]
pub struct Dialect {
    /// What separates the fields, if not what the extension says.
    pub delimiter: Option<u8>,
    /// The lines before the header.
    pub skip_rows: usize,
    /// Whether the first line names the columns. It does by default, unless that is in doubt.
    pub header: Option<bool>,
    /// Whether one and a half is written 1,5.
    pub decimal_comma: bool,
    /// The shape of a sample. An array that has just this shape is one.
    pub shape: Option<Shape>,
}

/// The source at some paths, globs or URLs, whose extensions give their format. Any that is not known is Parquet.
pub async fn open(
    runtime: &RuntimeEnv,
    inputs: &[impl AsRef<str>],
    dialect: &Dialect,
) -> Result<Arc<dyn Source>> {
    let formats = inputs.iter().map(|input| {
        Format::of(input.as_ref()).filter(|format| [Format::Csv, Format::Tsv, Format::Npy].contains(format))
    });
    let (formats, mut objects): (Vec<_>, _) =
        (formats.map(|format| format.map(|format| format == Format::Npy)).collect(), Vec::new());
    for input in inputs.iter().map(AsRef::as_ref).filter(|_| formats.iter().any(Option::is_some)) {
        let found = Location::parse(runtime, input)?.objects(runtime).await?;
        if found.is_empty() || formats.iter().any(|format| *format != formats[0]) {
            return exec_err!(
                "{input}: {}",
                if found.is_empty() {
                    "it does not exist"
                } else {
                    "the inputs are of several formats; give those of one"
                }
            );
        }
        // Spark writes a folder of parts, beside files of its own.
        objects.extend(
            found.into_iter().map(|(object, _)| object).filter(|object| Format::of(object.name()).is_some()),
        );
    }
    // Release 0.1.0 stored statistics as Parquet under any name.
    let is_parquet = match objects.first() {
        Some(first) => first.size() > 4 && first.read(0..4).await? == b"PAR1"[..],
        None => true,
    };
    if is_parquet {
        return Ok(Arc::new(ParquetTable::open(runtime, inputs).await?));
    }
    let more = if inputs.len() > 1 { format!(" and {} more", inputs.len() - 1) } else { String::new() };
    let (name, files) =
        (format!("{}{more}", inputs[0].as_ref()), objects.iter().map(|object| object.address()).collect());
    let rows = match formats[0] {
        Some(true) => npy::open(&name, objects, dialect.shape.as_ref(), runtime).await?,
        _ => text::open(&name, objects, dialect, runtime).await?,
    };
    Ok(Arc::new(rows.of_files(files)))
}

impl Source for ParquetTable {
    fn table(&self, numbered: bool) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(if numbered { self.clone().with_row_numbers() } else { self.clone() }))
    }

    fn rows(&self) -> usize {
        self.rows()
    }

    fn files(&self) -> Vec<Address> {
        self.addresses()
    }

    fn faults(&self) -> &[(String, kronfusion_core::Error)] {
        self.faults()
    }
}
