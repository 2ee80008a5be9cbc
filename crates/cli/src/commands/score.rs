//! `score`: how well a model explains each sample.

use std::collections::HashSet;

use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::prelude::{SessionContext, ident, lit};
use itertools::Itertools;
use kronfusion::frontend::{ROW_NUMBER, Selected};
use kronfusion::{ParquetTable, expr_fn};
use kronfusion_report::summary::plural;
use serde_json::json;

use super::models::Models;
use crate::Outcome;
use crate::arguments::{Running, Score};
use crate::print::Printer;

const SCORES: [&str; 2] = ["log_likelihood", "mahalanobis"];

pub async fn run(ctx: &SessionContext, flags: &Score, running: &Running) -> Result<Outcome> {
    let output = super::prepare(ctx, flags.output.as_ref(), running).await?;
    let models = Models::read(ctx, &flags.model).await?;
    let table = ParquetTable::open(&ctx.runtime_env(), &flags.source.inputs).await?.with_row_numbers();
    let Selected { frame, samples, keys, sources } =
        flags.source.input(&models.keys)?.select(ctx, &table.into()).await?;

    let sources: HashSet<_> = sources.into_iter().collect();
    let names = frame.schema().fields().iter().map(|field| field.name().clone());
    let kept = names.filter(|name| !sources.contains(name) && !SCORES.contains(&name.as_str())).collect_vec();
    let columns = |names: &[String]| names.iter().map(ident).collect_vec();
    let others = kept.iter().filter(|name| *name != ROW_NUMBER).cloned().collect_vec();
    // The samples of a long table have no rows of their own, and go by their names.
    let order = if others.len() < kept.len() { vec![ident(ROW_NUMBER)] } else { columns(&others) };

    let (frame, model, peak) = models.attach(ctx, frame, &keys)?;
    let distance = expr_fn::mahalanobis(samples, model, json!({ "missing": flags.source.missing }));
    // One whitening gives both scores.
    let [likelihood, mahalanobis] = SCORES;
    let squared: Expr = ident(mahalanobis) * ident(mahalanobis);
    let scores = frame
        .select([columns(&kept), vec![distance.alias(mahalanobis), peak.alias(likelihood)]].concat())?
        .with_column(likelihood, ident(likelihood) - squared / lit(2.0))?
        // Anything computed after the sort would be shared out between threads, and lose the order.
        .sort_by(order)?
        .select([columns(&others), SCORES.map(ident).into()].concat())?
        .execute_stream()
        .await?;
    match output {
        Some(output) => output.write(scores).await?,
        None => Printer::all(flags.format, scores).await?,
    }
    if models.problems == 0 {
        return Ok(Outcome::Done);
    }
    eprintln!(
        "{} has no model for {}, whose samples have null scores",
        flags.model,
        plural(models.problems, "group")
    );
    Ok(Outcome::SomeGroupsHaveProblems)
}
