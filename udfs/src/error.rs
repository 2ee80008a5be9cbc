//! Errors on their way through DataFusion.

use std::fmt;

use datafusion::arrow::datatypes::Field;
use datafusion::error::DataFusionError;
use kronfusion_arrow::Error;
use kronfusion_core::{Error as Core, Message};

/// An error of kronfusion inside a [`DataFusionError`], with its cause and cure as data.
///
/// Its source is the plain DataFusion error of the right kind, which is what `find_root` gives.
#[derive(Debug)]
pub struct Failure {
    /// What went wrong.
    pub error: Core,
    /// The row of a malformed sample in its batch, until a scan has turned that into a place.
    pub row: Option<usize>,
    root: DataFusionError,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Failure {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.root)
    }
}

impl Failure {
    /// The one that caused an error, if any did.
    pub fn of(error: &DataFusionError) -> Option<&Self> {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| (*error).source());
        causes.filter_map(|cause| cause.downcast_ref()).last()
    }

    /// The DataFusion error of this `kind`, such as [`DataFusionError::Plan`], that carries `error`.
    pub fn carry(kind: impl FnOnce(String) -> DataFusionError, error: Core) -> DataFusionError {
        DataFusionError::External(Box::new(Self { root: kind(error.to_string()), error, row: None }))
    }
}

/// The DataFusion error of this `kind` for a message that names a setting, which each front end spells its own way.
pub fn fail<T>(kind: fn(String) -> DataFusionError, message: Message) -> datafusion::error::Result<T> {
    Err(Failure::carry(kind, Core::Input(message)))
}

/// The DataFusion error of the right kind.
pub fn to_datafusion(error: impl Into<Error>) -> DataFusionError {
    let error = error.into();
    let row = if let Error::Sample { row, .. } = error { Some(row) } else { None };
    let error = error.into_cause();
    let root = match error {
        Core::Option(_) => DataFusionError::Plan,
        Core::Memory(_) => DataFusionError::ResourcesExhausted,
        Core::Input(_) | Core::ShapesDiffer(_) | Core::NoEstimate(_) | Core::Cancelled => {
            DataFusionError::Execution
        }
    }(error.to_string());
    DataFusionError::External(Box::new(Failure { error, row, root }))
}

/// Converts errors with `?`.
pub trait OrFail<T> {
    /// The same result with a DataFusion error.
    fn or_fail(self) -> datafusion::error::Result<T>;

    /// Also names the column whose values or type are at fault.
    fn in_column(self, field: &Field) -> datafusion::error::Result<T>;
}

impl<T, E: Into<Error>> OrFail<T> for Result<T, E> {
    fn or_fail(self) -> datafusion::error::Result<T> {
        self.map_err(to_datafusion)
    }

    fn in_column(self, field: &Field) -> datafusion::error::Result<T> {
        self.map_err(|error| error.into().in_column(field.name())).or_fail()
    }
}
