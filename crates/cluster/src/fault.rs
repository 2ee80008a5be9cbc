//! Why a task failed, as it travels from a worker to the driver.

use datafusion::error::DataFusionError;
use kronfusion::Failure;
use kronfusion::execution::is_unreachable;
use kronfusion::frontend::cause;
use kronfusion_core::{Error, Part, Plain, message};
use serde::{Deserialize, Serialize};

/// A fault travels in a header, and a longer one might not fit.
const MOST_BYTES: usize = 3000;

#[derive(Debug, Serialize, Deserialize)]
pub enum Fault {
    /// Another worker could succeed where this one failed.
    Worker(String),
    /// Every worker would fail alike.
    Query(Error),
}

impl Fault {
    pub fn of(error: &DataFusionError) -> Self {
        let text = || {
            let text = cause(error, &Plain);
            text[..text.floor_char_boundary(MOST_BYTES / 2)].to_owned()
        };
        let fits = |error: &Error| serde_json::to_string(error).is_ok_and(|json| json.len() <= MOST_BYTES);
        match (Failure::of(error), error.find_root()) {
            _ if is_unreachable(error) => Self::Worker(text()),
            (Some(Failure { error, .. }), _) if fits(error) => Self::Query(error.clone()),
            (None, DataFusionError::ResourcesExhausted(_)) => {
                Self::Query(Error::Memory(message!["out of memory"; "raise ", Part::setting("memory_limit")]))
            }
            _ => Self::Query(Error::Input(text().into())),
        }
    }

    /// datafusion-distributed carries only the text of an error.
    pub fn encode(&self) -> DataFusionError {
        DataFusionError::Execution(serde_json::to_string(self).unwrap_or_default())
    }

    /// `None` for an error that no task has sent.
    pub fn decode(error: &DataFusionError) -> Option<Self> {
        serde_json::from_str(&error.find_root().message()).ok()
    }
}
