//! What the command line and Python ask for, each written once as a plan.

mod estimate;
mod models;
mod ordered;
mod score;
mod sql;

use datafusion::error::DataFusionError;
pub use estimate::{Call, estimate};
use kronfusion_core::{Part, Wording, message};
use kronfusion_udfs::Failure;
pub use models::{ModelFile, Models, read_tests_file};
pub use score::{Gaps, Numbers, PerSample, Scoring};
pub use sql::{execute, register_table};

/// The cause and the cure of an error in the words of a front end, without the layers that it has passed through.
pub fn cause(error: &DataFusionError, wording: &dyn Wording) -> String {
    if let Some(failure) = Failure::of(error) {
        return failure.error.message().worded(wording);
    }
    match error.find_root() {
        DataFusionError::Internal(message) => {
            format!("{message}; this is a fault of kronfusion or DataFusion, so please report it")
        }
        DataFusionError::ResourcesExhausted(detail) => {
            message!["out of memory"; "raise ", Part::setting("memory_limit"), format!(" or use fewer threads ({detail})")]
                .worded(wording)
        }
        DataFusionError::SQL(error, _) => error.to_string(),
        root => root.message().into_owned(),
    }
}
