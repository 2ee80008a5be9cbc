//! The commands, one a file.

pub mod estimate;
pub mod inspect;
mod models;
pub mod report;
pub mod score;
pub mod simulate;
pub mod sql;
pub mod worker;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use kronfusion::frontend::Output;

use crate::arguments::Running;

/// Checks an output, if there is to be one.
async fn prepare(ctx: &SessionContext, target: Option<&String>, running: &Running) -> Result<Option<Output>> {
    match target {
        Some(target) => Output::prepare(ctx, target, running.overwrite).await.map(Some),
        None => Ok(None),
    }
}
