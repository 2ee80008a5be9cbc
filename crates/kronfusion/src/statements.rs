//! Running a user's SQL, and telling them why it failed.

use std::sync::Arc;

use datafusion::common::plan_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;

use crate::frontend::Output;

/// Runs a statement. The target of a `COPY` appears whole or not at all, and replaces nothing unless `overwrite`.
pub async fn execute(
    ctx: &SessionContext,
    statement: Statement,
    overwrite: bool,
) -> Result<SendableRecordBatchStream> {
    match ctx.state().statement_to_plan(statement).await? {
        LogicalPlan::Copy(copy) => {
            let schema = Arc::clone(copy.output_schema.inner());
            Ok(Box::pin(MemoryStream::try_new(Output::copy(ctx, copy, overwrite).await?, schema, None)?))
        }
        LogicalPlan::Analyze(analyze) if matches!(*analyze.input, LogicalPlan::Copy(_)) => {
            plan_err!("EXPLAIN ANALYZE would run the COPY without its safeguards; analyse its query alone")
        }
        plan => ctx.execute_logical_plan(plan).await?.execute_stream().await,
    }
}

/// The cause of an error, without the layers that it has passed through.
pub fn cause(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::Internal(message) => {
            format!("{message}; this is a fault of kronfusion or DataFusion, so please report it")
        }
        DataFusionError::ResourcesExhausted(message) if !message.contains("--memory-limit") => {
            format!("out of memory; raise --memory-limit or lower --threads ({message})")
        }
        DataFusionError::SQL(error, _) => error.to_string(),
        root => root.message().into_owned(),
    }
}
