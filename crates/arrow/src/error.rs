//! What can be wrong with a column or a file.

use arrow::error::ArrowError;
use parquet::errors::ParquetError;

/// A result with the error type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a column or a file could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A fault that no one row has.
    #[error(transparent)]
    Core(#[from] kronfusion_core::Error),
    /// A malformed sample.
    #[error("{message}")]
    Sample {
        /// Its position in the array that was read.
        row: usize,
        /// What is wrong with it.
        message: String,
    },
    /// An Arrow kernel failed.
    #[error(transparent)]
    Arrow(#[from] ArrowError),
    /// A Parquet file is damaged, or could not be read.
    #[error(transparent)]
    Parquet(#[from] ParquetError),
}

impl Error {
    pub(crate) fn input(message: impl Into<String>) -> Self {
        kronfusion_core::Error::Input(message.into()).into()
    }

    /// Blames a row. An error that already does is moved to that row.
    pub fn at(self, row: usize) -> Self {
        Self::Sample { row, message: self.to_string() }
    }

    /// Names the column whose values or type are at fault.
    pub fn in_column(self, name: &str) -> Self {
        let named = |message: String| format!("column \"{name}\": {message}");
        match self {
            Self::Sample { row, message } => Self::Sample { row, message: named(message) },
            Self::Core(kronfusion_core::Error::Input(message)) => Self::input(named(message)),
            other => other,
        }
    }

    /// Follows the blamed row, if any, from a selection of rows back to the array it was taken from.
    pub fn map_row(self, original: impl FnOnce(usize) -> usize) -> Self {
        match self {
            Self::Sample { row, message } => Self::Sample { row: original(row), message },
            other => other,
        }
    }
}
