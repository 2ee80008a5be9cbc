//! The ways an estimate can fail.

use serde::{Deserialize, Serialize};

use crate::{Message, Part, message};

/// A result with the error type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a computation gave no result. Programs steer by the variant, and people read the [`Message`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// An option is unknown or its value is out of range.
    #[error("{0}")]
    Option(Message),
    /// Samples, statistics or a model are malformed, or do not go together.
    #[error("{0}")]
    Input(Message),
    /// Samples that belong together have different shapes.
    #[error("{0}")]
    ShapesDiffer(Message),
    /// The job needs more memory than it may use.
    #[error("{0}")]
    Memory(Message),
    /// The input is sound, but it has no estimate or the solver gave up.
    ///
    /// Estimators report this in [`Fit::model`](crate::Fit::model), so that one group of a query
    /// does not fail the others.
    #[error("{0}")]
    NoEstimate(Message),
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
        Self::Memory(message![
            format!("{purpose} would need {size} of memory, which the memory limit does not leave");
            "raise ", Part::setting("memory_limit"), ", use fewer threads, or use smaller modes"
        ])
    }

    /// The cause and the cure.
    pub fn message(&self) -> Message {
        let mut found = Message::from("cancelled");
        self.clone().map(|message| std::mem::replace(&mut found, message));
        found
    }

    /// The same kind of error with another message.
    pub fn map(self, change: impl FnOnce(Message) -> Message) -> Self {
        match self {
            Self::Option(message) => Self::Option(change(message)),
            Self::Input(message) => Self::Input(change(message)),
            Self::ShapesDiffer(message) => Self::ShapesDiffer(change(message)),
            Self::Memory(message) => Self::Memory(change(message)),
            Self::NoEstimate(message) => Self::NoEstimate(change(message)),
            Self::Cancelled => Self::Cancelled,
        }
    }
}

/// Returns early with an [`Error`] of the given variant. It takes a format string, or a [`message!`] in brackets.
#[macro_export]
macro_rules! bail {
    ($variant:ident, [$($parts:tt)+] $(,)?) => {
        return Err($crate::Error::$variant($crate::message![$($parts)+]).into())
    };
    ($variant:ident, $($format:tt)+) => {
        return Err($crate::Error::$variant(format!($($format)+).into()).into())
    };
}

/// Calls [`bail!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)+);
        }
    };
}
