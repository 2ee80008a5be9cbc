//! `fit` and `grams`: one aggregate over an input.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::common::{config_err, exec_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::SessionContext;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use kronfusion::frontend::{Call, Models, Output, describe_key, estimate, open};
use kronfusion::{Failure, Fit, Grams, Stored};
use kronfusion_core::{ModelArgument, Options};
use kronfusion_report::summary::{self, plural};
use parking_lot::Mutex;

use crate::Outcome;
use crate::arguments::{Aggregate, Running};
use crate::print::{self, Printer};

/// The groups that the summary shows in full, and the problems that it lists.
const GROUPS_SHOWN: usize = 10;

/// The results of a call, where they are to go, and the name of its input.
pub(super) async fn begin(
    ctx: &SessionContext,
    (flags, group_by): (&Aggregate, &[String]),
    mut call: Call<'_>,
    start: Option<&str>,
    running: &Running,
) -> Result<(SendableRecordBatchStream, Option<Output>, String)> {
    if start.is_some() && call.method.estimator().model != ModelArgument::Start {
        return config_err!("--start is only for --method flip-flop");
    }
    call.options.extend(flags.samples.options(flags.labels.as_deref())?);
    // The modes of the mean may go by names that only the input knows.
    let mut known = call.options.clone();
    known.remove("mean");
    Options::parse(call.method, &known)
        .map_err(|error| Failure::carry(DataFusionError::Configuration, error))?;
    let input = flags.samples.input(group_by)?;
    let output = super::prepare(ctx, flags.output.as_ref(), flags.labels.as_deref(), running).await?;

    let source = open(&ctx.runtime_env(), &flags.samples.inputs, &input.dialect).await?;
    let start = match start {
        Some(path) => Some(Models::read(ctx, path).await?),
        None => None,
    };
    let inputs = || source.files().into_iter().chain(start.iter().flat_map(|models| models.files.clone()));
    output.iter().try_for_each(|output| output.spare(inputs()))?;
    let batches = estimate(ctx, &*source, &input, Call { start: start.as_ref(), ..call }).await?;
    Ok((batches, output, source.to_string()))
}

pub async fn run(
    ctx: &SessionContext,
    (flags, group_by): (&Aggregate, &[String]),
    call: Call<'_>,
    start: Option<&str>,
    running: &Running,
) -> Result<Outcome> {
    let (batches, output, input) = begin(ctx, (flags, group_by), call, start, running).await?;
    let (schema, printer) =
        (batches.schema(), flags.format.map(|format| Printer::new(format, batches.schema())));
    let printer = if output.is_some() { printer.map(Printer::held_back) } else { printer };
    let report = Arc::new(Mutex::new(Report { input, printer, ..Report::default() }));
    let observer = Arc::clone(&report);
    let observed = batches.map(move |batch| observer.lock().observe(batch?));
    match output {
        Some(output) => output.write(Box::pin(RecordBatchStreamAdapter::new(schema, observed))).await?,
        None => observed.try_for_each(|_| async { Ok(()) }).await?,
    }
    std::mem::take(&mut *report.lock()).finish()
}

/// What is printed about a result.
#[derive(Default)]
struct Report {
    input: String,
    /// Prints the whole result, in place of the summary.
    printer: Option<Printer>,
    summaries: Vec<String>,
    /// Those of the fits that have a summary.
    penalties: Vec<Vec<f64>>,
    groups: usize,
    problems: Vec<String>,
}

impl Report {
    /// Fails on a result that must not be written.
    fn observe(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let Some((results, keys)) = batch.columns().split_last() else { return Ok(batch) };
        let key_columns = batch.project(&(0..keys.len()).collect_vec())?;
        let problems =
            results.as_struct().column_by_name("problem").map(|problems| problems.as_string::<i32>());
        for row in 0..batch.num_rows() {
            let problem =
                problems.filter(|problems| problems.is_valid(row)).map(|problems| problems.value(row));
            let problem = problem.or(results.is_null(row).then_some("there are no samples"));
            if let Some(problem) = problem.filter(|_| keys.is_empty()) {
                return exec_err!("{}: {problem}", self.input);
            }
            let key = || describe_key(&key_columns, row);
            self.problems.extend(problem.map(|problem| format!("{}: {problem}", key())));
            self.groups += 1;
            if self.groups <= GROUPS_SHOWN && self.printer.is_none() {
                let text = match problems {
                    Some(_) => Fit::from_row(results, row).map(|fit| {
                        let text = fit.as_ref().map(summary::fit);
                        self.penalties.extend(fit.and_then(|fit| fit.rho));
                        text
                    }),
                    None => Grams::from_row(results, row).map(|grams| grams.as_ref().map(summary::grams)),
                };
                let text = text.or_else(|error| exec_err!("{error}"))?.unwrap_or("no samples\n".into());
                self.summaries.push(if keys.is_empty() { text } else { format!("== {} ==\n{text}", key()) });
            }
        }
        self.printer.iter_mut().try_for_each(|printer| printer.push(&batch))?;
        Ok(batch)
    }

    fn finish(mut self) -> Result<Outcome> {
        match self.groups.checked_sub(GROUPS_SHOWN) {
            Some(more @ 1..) => {
                self.summaries.push(format!("and {} more, of {}\n", more, plural(self.groups, "group")))
            }
            _ if self.groups == 0 => self.summaries.push("there are no groups\n".into()),
            _ => {}
        }
        self.summaries
            .extend(summary::unequal_penalties(&self.penalties).map(|note| format!("note: {note}\n")));
        self.printer.map_or_else(
            || print::text(print::visible(&self.summaries.join("\n")).as_bytes()),
            Printer::finish,
        )?;
        if self.problems.is_empty() {
            return Ok(Outcome::Done);
        }
        let listed = self.problems.iter().take(GROUPS_SHOWN).join("\n  ");
        print::note(format!(
            "{} of {} without a model:\n  {listed}",
            self.problems.len(),
            plural(self.groups, "group")
        ));
        Ok(Outcome::SomeGroupsHaveNoModel)
    }
}
