//! The commands, one a file.

mod edges;
mod estimate;
mod guess;
mod inference;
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
use kronfusion::frontend::{Address, Call, Output, PerSample, Words};

use crate::Outcome;
use crate::arguments::{Arguments, Command, Running};

pub async fn run(ctx: SessionContext, arguments: Arc<Arguments>, words: Words) -> Result<Outcome> {
    let (ctx, running) = (&ctx, &arguments.running);
    match &arguments.command {
        Command::Fit(fit) => {
            let call = Call { unit: fit.unit.clone(), ..Call::new(fit.method, fit.options.0.clone()) };
            estimate::run(ctx, (&fit.aggregate, &fit.group_by), call, fit.start.as_deref(), running).await
        }
        Command::Grams(grams) => {
            let call = Call::new(Method::Grams, grams.options.0.clone());
            estimate::run(ctx, (&grams.aggregate, &grams.group_by), call, None, running).await
        }
        Command::Test(test) => inference::test(ctx, test, running).await,
        Command::Compare(compare) => inference::compare(ctx, compare, running).await,
        Command::Score(score) => score::run(ctx, (score, PerSample::Scores), running, words).await,
        Command::Impute(impute) => score::run(ctx, (impute, PerSample::Filled), running, words).await,
        Command::Edges(edges) => edges::run(ctx, edges, running).await,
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
    let output = Output::for_rows(ctx, target, running.overwrite).await?;
    output.spare(labels.map(|labels| Address::parse(&labels.to_string_lossy())).transpose()?)?;
    Ok(Some(output))
}
