//! `score` and `impute`: a result for each sample under a model.

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use kronfusion::frontend::{Models, PerSample, Scoring, Words, open};
use kronfusion_report::summary::plural;

use crate::Outcome;
use crate::arguments::{Running, Score};
use crate::print::{self, Printer};

/// The groups without a model that are named.
const GROUPS_SHOWN: usize = 5;

pub async fn run(
    ctx: &SessionContext,
    (flags, wanted): (&Score, PerSample),
    running: &Running,
    words: Words,
) -> Result<Outcome> {
    let mut options = flags.samples.options(flags.labels.as_deref())?;
    if wanted == PerSample::Filled {
        options.insert("missing".into(), "em".into());
    }
    let input = flags.samples.input(&[])?;
    let output = super::prepare(ctx, flags.output.as_ref(), flags.labels.as_deref(), running).await?;
    let models = Models::read(ctx, &flags.model).await?;
    let source = open(&ctx.runtime_env(), &flags.samples.inputs, &input.dialect).await?;
    output.iter().try_for_each(|output| output.spare([source.files(), models.files.clone()].concat()))?;

    let mut scoring = Scoring::new(ctx, &*source, input, &models, options).await?;
    let (note, (scores, gaps)) = (scoring.note.take(), scoring.table(wanted).await?);
    match output {
        Some(output) => output.write(scores).await?,
        None => Printer::all(flags.format, scores).await?,
    }
    note.iter().for_each(|note| print::note(format!("note: {}", note.worded(&words))));
    for (_, fault) in source.faults() {
        print::note(format!("note: a column is left out: {}", fault.message().worded(&words)));
    }
    let gaps = gaps.lock();
    if gaps.samples > 0 {
        print::note(format!("note: null results for {}, dropped or null", plural(gaps.samples, "sample")));
    }
    if gaps.groups.is_empty() {
        return Ok(Outcome::Done);
    }
    let (count, named) =
        (plural(gaps.groups.len(), "group"), gaps.groups.iter().sorted().take(GROUPS_SHOWN).join("\n  "));
    print::note(format!("{models} has no model for {count}, whose samples have null results:\n  {named}"));
    Ok(Outcome::SomeGroupsHaveNoModel)
}
