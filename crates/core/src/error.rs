//! The ways an estimate can fail.

/// A result with the error type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a computation gave no result. Every message names the cause and, where there is one, the cure.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An option is unknown or its value is out of range.
    #[error("{0}")]
    Option(String),
    /// Samples, statistics or a model are malformed, or do not go together.
    #[error("{0}")]
    Input(String),
    /// The job needs more memory than it may use.
    #[error("{0}")]
    Memory(String),
    /// The input is sound, but it has no estimate or the solver gave up.
    ///
    /// Estimators report this in [`Fit::model`](crate::Fit::model), so that one group of a query
    /// does not fail the others.
    #[error("{0}")]
    NoEstimate(String),
    /// The job's [`Monitor`](crate::Monitor) asked to stop.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// The refusal of a job that needs `bytes` for `purpose`.
    pub fn out_of_memory(purpose: &str, bytes: usize) -> Self {
        let megabytes = bytes as f64 / f64::from(1 << 20);
        let size = if megabytes < 1024.0 {
            format!("{megabytes:.1} MB")
        } else {
            format!("{:.1} GB", megabytes / 1024.0)
        };
        Self::Memory(format!(
            "{purpose} would need {size} of memory, which the memory limit does not leave; \
             raise the limit (--memory-limit), use fewer threads, or use smaller modes"
        ))
    }
}

/// Returns early with a formatted [`Error`] of the given variant unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $variant:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$variant(format!($($message)+)).into());
        }
    };
}
