//! `fit` and `grams`: one aggregate over an input.

use std::sync::{Arc, Mutex, PoisonError};

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::common::{config_datafusion_err, config_err, exec_err};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::SessionContext;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use kronfusion::frontend::{Selected, describe_key, sorted_by_keys};
use kronfusion::{Fit, Grams, Method, ParquetTable, Stored, expr_fn};
use kronfusion_core::Options;
use kronfusion_report::summary::{self, plural};
use serde_json::{Map, Value, json};

use super::models::Models;
use crate::Outcome;
use crate::arguments::{self, Aggregate, Running};
use crate::print::{self, Printer};

/// The groups that the summary shows in full, and the problems that it lists.
const GROUPS_SHOWN: usize = 10;
/// A result up to this size is put in the order of its keys. A larger one is streamed as it comes.
const SORTED_BYTES: usize = 64 << 20;

pub async fn grams(ctx: &SessionContext, flags: &Aggregate, running: &Running) -> Result<Outcome> {
    run(ctx, Method::Grams, flags, Map::new(), None, running).await
}

pub async fn fit(ctx: &SessionContext, flags: &arguments::Fit, running: &Running) -> Result<Outcome> {
    // JSON has no NaN or infinity, and as text they fail the check of the option.
    let number = |value: f64| if value.is_finite() { json!(value) } else { json!(value.to_string()) };
    let list = |values: Vec<Value>| (!values.is_empty()).then_some(Value::Array(values));
    let options = [
        ("rho", list(flags.rho.iter().copied().map(number).collect())),
        ("edges", list(flags.edges.iter().copied().map(Value::from).collect())),
        ("shrinkage", flags.shrinkage.map(number)),
        ("updates", flags.updates.clone().map(Value::from)),
        ("tol", flags.tol.map(number)),
        ("max_iterations", flags.max_iterations.map(Value::from)),
    ];
    let options = options.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
    let method = match flags.method {
        arguments::Method::FlipFlop => Method::FlipFlop,
        _ if flags.start.is_some() => return config_err!("--start is only for --method flip-flop"),
        arguments::Method::Teralasso => Method::TeraLasso,
        arguments::Method::Gemini => Method::Gemini,
        arguments::Method::Tlasso => Method::Tlasso,
    };
    if method == Method::FlipFlop && (!flags.rho.is_empty() || !flags.edges.is_empty()) {
        return config_err!(
            "--rho and --edges are for the sparse methods; add --method teralasso, gemini or tlasso"
        );
    }
    run(ctx, method, &flags.aggregate, options, flags.start.as_deref(), running).await
}

async fn run(
    ctx: &SessionContext,
    method: Method,
    flags: &Aggregate,
    mut options: Map<String, Value>,
    start: Option<&str>,
    running: &Running,
) -> Result<Outcome> {
    options.extend([("mean".into(), json!(flags.mean)), ("missing".into(), json!(flags.source.missing))]);
    Options::parse(method, &options).map_err(|error| config_datafusion_err!("{error}"))?;
    options
        .insert("labels".into(), json!(flags.labels.as_deref().map(crate::values::read_labels).transpose()?));
    let output = super::prepare(ctx, flags.output.as_ref(), running).await?;

    let table = ParquetTable::open(&ctx.runtime_env(), &flags.source.inputs).await?;
    let Selected { mut frame, samples, keys, .. } =
        flags.source.input(&flags.group_by)?.select(ctx, &table.clone().into()).await?;
    let (options, name) = (Value::Object(options), if method == Method::Grams { "grams" } else { "model" });
    if flags.group_by.iter().any(|key| key == name) {
        return config_err!(
            "the result's own column is named {name}, so it cannot group by one of that name; use kronfusion sql"
        );
    }
    let call = match start {
        Some(start) => {
            let models = Models::read(ctx, start).await?;
            if !models.keys.is_empty() && models.keys != flags.group_by {
                return exec_err!(
                    "{start} has a model for each {}; give the same to --group-by",
                    models.keys.join(",")
                );
            }
            let model;
            (frame, model, _) = models.attach(ctx, frame, &keys)?;
            expr_fn::flip_flop_from(samples, model, options)
        }
        None => expr_fn::estimate(method, samples, options),
    };
    let batches =
        in_key_order(frame.aggregate(keys, vec![call.alias(name)])?.execute_stream().await?).await?;

    let (schema, printer) =
        (batches.schema(), flags.format.map(|format| Printer::new(format, batches.schema())));
    let report = Arc::new(Mutex::new(Report { input: table.to_string(), printer, ..Report::default() }));
    let observer = Arc::clone(&report);
    let observed =
        batches.map(move |batch| observer.lock().unwrap_or_else(PoisonError::into_inner).observe(batch?));
    match output {
        Some(output) => output.write(Box::pin(RecordBatchStreamAdapter::new(schema, observed))).await?,
        None => observed.try_for_each(|_| async { Ok(()) }).await?,
    }
    std::mem::take(&mut *report.lock().unwrap_or_else(PoisonError::into_inner)).finish()
}

/// Sorts a result of moderate size by all its columns but the last.
async fn in_key_order(mut batches: SendableRecordBatchStream) -> Result<SendableRecordBatchStream> {
    let (schema, mut held, mut bytes) = (batches.schema(), Vec::new(), 0);
    while schema.fields().len() > 1 && bytes <= SORTED_BYTES {
        let Some(batch) = batches.try_next().await? else {
            let all = concat_batches(&schema, &std::mem::take(&mut held))?;
            let sorted = sorted_by_keys(&all, all.num_columns() - 1)?;
            return Ok(Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter([Ok(sorted)]))));
        };
        bytes += batch.get_array_memory_size();
        held.push(batch);
    }
    Ok(Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter(held).map(Ok).chain(batches))))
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
            if keys.is_empty() && (problem.is_some() || results.is_null(row)) {
                return exec_err!("{}: {}", self.input, problem.unwrap_or("there are no samples"));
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
        crate::progress::suspend(|| {
            eprintln!(
                "{} of {} without a model:\n  {}",
                self.problems.len(),
                plural(self.groups, "group"),
                print::visible(&listed)
            )
        });
        Ok(Outcome::SomeGroupsHaveProblems)
    }
}
