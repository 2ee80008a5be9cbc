//! `report`: a file of models or of tests as a page.

use std::path::Path;

use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use kronfusion::frontend::{ModelFile, Output, describe_key, read_tests_file};
use kronfusion_report::{Group, Report};

use crate::arguments::{self, Running};
use crate::{Outcome, print};

pub async fn run(ctx: &SessionContext, flags: &arguments::Report, running: &Running) -> Result<Outcome> {
    let output = Output::prepare(ctx, &flags.output, running.overwrite).await?;
    // The folders above a file are nobody else's business.
    let name = Path::new(&flags.model).file_stem().unwrap_or_default().to_string_lossy();
    let title = flags.title.as_deref().unwrap_or(&name);
    let report = match read_tests_file(ctx, &flags.model, flags.filter.as_deref()).await? {
        Some((pairs, files)) => output.spare(files).map(|()| Report::of_tests(title, &pairs))?,
        None => {
            let (groups, left_out) = groups(ctx, flags, &output).await?;
            Report::new(title, &groups, left_out)
        }
    };
    output.write_bytes(report.map_err(|error| exec_datafusion_err!("{error}"))?.page()).await?;
    print::text(format!("wrote {}\n", flags.output))?;
    Ok(Outcome::Done)
}

/// The first groups of a model file, and how many more it has.
async fn groups(
    ctx: &SessionContext,
    flags: &arguments::Report,
    output: &Output,
) -> Result<(Vec<Group>, usize)> {
    let file = ModelFile::read(ctx, &flags.model, flags.filter.as_deref()).await?;
    output.spare(file.files.clone())?;
    let rows = (0..file.models.len()).filter(|&row| file.models.is_valid(row));
    let mut groups = Vec::new();
    for row in rows.clone().take(Report::GROUPS) {
        groups.extend(file.fit(row)?.map(|fit| Group {
            key: describe_key(&file.keys, row),
            fit,
            tests: None,
        }));
    }
    match (&mut groups[..], &flags.tests) {
        ([], _) => return exec_err!("{}: it has no model, as no group had samples", flags.model),
        (_, None) => {}
        ([group], Some(path)) => {
            let Some((pairs, files)) = read_tests_file(ctx, path, None).await? else {
                return exec_err!("{path}: it has no tests, as kronfusion test --output writes");
            };
            output.spare(files)?;
            group.tests = Some(pairs);
        }
        _ => return exec_err!("--tests marks the edges of one model; choose one with --where"),
    }
    let left_out = rows.count() - groups.len();
    Ok((groups, left_out))
}
