//! Why a task failed, as it travels from worker to worker and to the driver.

use datafusion::error::DataFusionError;
use kronfusion::Failure;
use kronfusion::execution::is_unreachable;
use kronfusion::frontend::cause;
use kronfusion_core::{Error, Part, Plain, message};
use serde::{Deserialize, Serialize};
use tonic::{Code, Status};

use crate::network::root_cause;

/// A fault travels in a header, and a longer one might not fit.
const MOST_BYTES: usize = 3000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Fault {
    /// Other workers could succeed where this one failed.
    Worker { name: String, cause: String },
    /// Every worker would fail alike.
    Query(Error),
}

impl Fault {
    /// The fault behind an error of the worker with this name, or of the connection to it.
    pub fn of(error: &DataFusionError, name: &str) -> Self {
        if let Some(passed_on) = Self::decode(error) {
            return passed_on;
        }
        let text = || {
            let text = cause(error, &Plain);
            text[..text.floor_char_boundary(MOST_BYTES / 2)].to_owned()
        };
        let fits = |error: &Error| serde_json::to_string(error).is_ok_and(|json| json.len() <= MOST_BYTES);
        let mut causes =
            std::iter::successors(Some(error as &dyn std::error::Error), |error| (*error).source());
        let error = match (causes.find_map(|cause| cause.downcast_ref::<Status>()), Failure::of(error)) {
            (Some(status), _) if status.code() == Code::Unauthenticated => {
                Error::Input(status.message().into())
            }
            (Some(status), _) => {
                let cause =
                    std::error::Error::source(status).map_or_else(|| status.message().into(), root_cause);
                return Self::Worker { name: name.into(), cause };
            }
            _ if is_unreachable(error) => return Self::Worker { name: name.into(), cause: text() },
            (_, Some(Failure { error, .. })) if fits(error) => error.clone(),
            (_, None) if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {
                Error::Memory(message!["out of memory"; "raise ", Part::setting("memory_limit")])
            }
            _ => Error::Input(text().into()),
        };
        Self::Query(error.map(|message| message.and(format!(" (on worker {name})").into())))
    }

    /// datafusion-distributed carries only the text of an error.
    pub fn encode(&self) -> DataFusionError {
        DataFusionError::Execution(serde_json::to_string(self).unwrap_or_default())
    }

    /// `None` for an error that no worker or connection caused.
    pub fn decode(error: &DataFusionError) -> Option<Self> {
        serde_json::from_str(&error.find_root().message()).ok()
    }
}
