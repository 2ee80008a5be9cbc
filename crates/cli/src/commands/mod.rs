//! The commands, one a file.

mod estimate;
mod inspect;
mod report;
mod score;
mod simulate;
mod sql;
pub mod worker;

use std::path::Path;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use kronfusion::Method;
use kronfusion::frontend::{Address, Output, PerSample, Words};

use crate::Outcome;
use crate::arguments::{Arguments, Command, Running};

pub async fn run(ctx: SessionContext, arguments: Arc<Arguments>, words: Words) -> Result<Outcome> {
    let (ctx, running) = (&ctx, &arguments.running);
    match &arguments.command {
        Command::Fit(fit) => {
            estimate::run(
                ctx,
                &fit.aggregate,
                (fit.method, fit.options.0.clone()),
                fit.start.as_deref(),
                running,
            )
            .await
        }
        Command::Grams(grams) => {
            estimate::run(ctx, &grams.aggregate, (Method::Grams, grams.options.0.clone()), None, running)
                .await
        }
        Command::Score(score) => score::run(ctx, (score, PerSample::Scores), running, words).await,
        Command::Impute(impute) => score::run(ctx, (impute, PerSample::Filled), running, words).await,
        Command::Sql(sql) => sql::run(ctx, sql, running).await,
        Command::Inspect(samples) => inspect::run(ctx, samples).await,
        Command::Simulate(simulate) => simulate::run(ctx, simulate, running).await,
        Command::Report(report) => report::run(ctx, report, running).await,
        Command::Worker(worker) => worker::run(ctx, worker, running).await,
    }
}

/// Checks an output, if there is to be one, and that it is not the job's file of `labels`.
async fn prepare(
    ctx: &SessionContext,
    target: Option<&String>,
    labels: Option<&Path>,
    running: &Running,
) -> Result<Option<Output>> {
    let Some(target) = target else { return Ok(None) };
    let output = Output::prepare(ctx, target, running.overwrite).await?;
    output.spare(labels.map(|labels| Address::parse(&labels.to_string_lossy())).transpose()?)?;
    Ok(Some(output))
}
