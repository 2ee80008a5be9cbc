//! `test` and `compare`: one result for the whole input, which is a table of its own.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use kronfusion::Method;
use kronfusion::frontend::{Call, Output};
use kronfusion_arrow::stored::{read_predictions, read_tests};
use kronfusion_report::summary;

use super::estimate::begin;
use crate::Outcome;
use crate::arguments::{Aggregate, Compare, Running, Test};
use crate::print::{self, Printer};

pub async fn test(ctx: &SessionContext, flags: &Test, running: &Running) -> Result<Outcome> {
    let method = if flags.compare.is_some() { Method::AllDifferences } else { Method::AllTests };
    let call = Call {
        unit: flags.unit.clone(),
        compare: flags.compare.clone(),
        ..Call::new(method, flags.options.0.clone())
    };
    let (result, output) = result(ctx, &flags.aggregate, call, running).await?;
    let read = read_tests(&result).map_err(|error| exec_datafusion_err!("{error}"))?;
    let (tests, rows) = read.ok_or_else(|| exec_datafusion_err!("the tests have no model"))?;
    finish(rows.into(), &summary::tests(&tests), &flags.aggregate, output).await
}

pub async fn compare(ctx: &SessionContext, flags: &Compare, running: &Running) -> Result<Outcome> {
    let call = Call { unit: flags.unit.clone(), ..Call::new(Method::CompareModels, flags.options.0.clone()) };
    let (result, output) = result(ctx, &flags.aggregate, call, running).await?;
    let rows = result.as_list::<i64>().value(0);
    let predictions = read_predictions(&rows).map_err(|error| exec_datafusion_err!("{error}"))?;
    finish(
        rows.as_struct().into(),
        &summary::predictions(&predictions, flags.unit.as_deref()),
        &flags.aggregate,
        output,
    )
    .await
}

async fn result(
    ctx: &SessionContext,
    flags: &Aggregate,
    call: Call<'_>,
    running: &Running,
) -> Result<(ArrayRef, Option<Output>)> {
    let (mut batches, output, input) = begin(ctx, (flags, &[]), call, None, running).await?;
    match batches.try_next().await?.map(|mut batch| batch.remove_column(0)) {
        Some(result) if result.is_valid(0) => Ok((result, output)),
        _ => exec_err!("{input}: there are no samples"),
    }
}

async fn finish(
    rows: RecordBatch,
    summary: &str,
    flags: &Aggregate,
    output: Option<Output>,
) -> Result<Outcome> {
    let stream = || MemoryStream::try_new(vec![rows.clone()], rows.schema(), None).map(Box::pin);
    if let Some(output) = output {
        output.write(stream()?).await?;
    }
    match flags.format {
        Some(format) => Printer::all(format, stream()?).await?,
        None => print::text(print::visible(summary).as_bytes())?,
    }
    Ok(Outcome::Done)
}
