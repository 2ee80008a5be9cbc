//! What can be wrong with a column or a file.

use arrow::error::ArrowError;
use kronfusion_core::{Error as Core, Message};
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
    #[error("{cause}")]
    Sample {
        /// Its position in the array that was read.
        row: usize,
        /// What is wrong with it.
        cause: Core,
    },
    /// An Arrow kernel failed.
    #[error(transparent)]
    Arrow(#[from] ArrowError),
    /// A Parquet file is damaged, or could not be read.
    #[error(transparent)]
    Parquet(#[from] ParquetError),
}

impl Error {
    pub(crate) fn input(message: impl Into<Message>) -> Self {
        Core::Input(message.into()).into()
    }

    /// What is wrong, without the row.
    pub fn into_cause(self) -> Core {
        match self {
            Self::Core(cause) | Self::Sample { cause, .. } => cause,
            other => Core::Input(other.to_string().into()),
        }
    }

    /// Blames a row. An error that already does is moved to that row.
    pub fn at(self, row: usize) -> Self {
        Self::Sample { row, cause: self.into_cause() }
    }

    /// Names the column whose values or type are at fault.
    pub fn in_column(self, name: &str) -> Self {
        let named = |cause: Core| cause.map(|message| message.after(format!("column \"{name}\": ")));
        match self {
            Self::Sample { row, cause } => Self::Sample { row, cause: named(cause) },
            Self::Core(cause @ (Core::Input(_) | Core::ShapesDiffer(_))) => Self::Core(named(cause)),
            other => other,
        }
    }

    /// Follows the blamed row, if any, from a selection of rows back to the array it was taken from.
    pub fn map_row(self, original: impl FnOnce(usize) -> usize) -> Self {
        match self {
            Self::Sample { row, cause } => Self::Sample { row: original(row), cause },
            other => other,
        }
    }
}
