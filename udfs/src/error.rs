//! Errors on their way through DataFusion.

use datafusion::arrow::datatypes::Field;
use datafusion::error::DataFusionError;
use kronfusion_arrow::Error;
use kronfusion_core::Error as Core;

/// The DataFusion error of the right kind. A malformed sample keeps its type, so that a scan can add its place.
pub fn to_datafusion(error: impl Into<Error>) -> DataFusionError {
    match error.into() {
        Error::Core(Core::Option(message)) => DataFusionError::Plan(message),
        Error::Core(Core::Memory(message)) => DataFusionError::ResourcesExhausted(message),
        Error::Core(other) => DataFusionError::Execution(other.to_string()),
        other => DataFusionError::External(Box::new(other)),
    }
}

/// The row and the message, if the cause of an error is a malformed sample.
pub fn sample_error(error: &DataFusionError) -> Option<(usize, &str)> {
    let DataFusionError::External(cause) = error.find_root() else { return None };
    let Error::Sample { row, message } = cause.downcast_ref()? else { return None };
    Some((*row, message))
}

/// Converts errors with `?`.
pub(crate) trait OrFail<T> {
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
