//! `report`: a model file as a page.

use std::path::Path;

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use kronfusion::frontend::{ModelFile, Output, describe_key};
use kronfusion_report::{Group, Report};

use crate::arguments::{self, Running};
use crate::{Outcome, print};

pub async fn run(ctx: &SessionContext, flags: &arguments::Report, running: &Running) -> Result<Outcome> {
    let output = Output::prepare(ctx, &flags.output, running.overwrite).await?;
    let file = ModelFile::read(ctx, &flags.model, flags.filter.as_deref()).await?;
    output.spare(file.files.clone())?;
    let rows = (0..file.models.len()).filter(|&row| file.models.is_valid(row));
    let mut groups = Vec::new();
    for row in rows.clone().take(Report::GROUPS) {
        groups.extend(file.fit(row)?.map(|fit| Group { key: describe_key(&file.keys, row), fit }));
    }
    if groups.is_empty() {
        return Err(exec_datafusion_err!("{}: it has no model, as no group had samples", flags.model));
    }
    // The folders above a file are nobody else's business.
    let name = Path::new(&flags.model).file_stem().unwrap_or_default().to_string_lossy();
    let report = Report::new(flags.title.as_deref().unwrap_or(&name), &groups, rows.count() - groups.len());
    output.write_bytes(report.map_err(|error| exec_datafusion_err!("{error}"))?.page()).await?;
    print::text(format!("wrote {}\n", flags.output))?;
    Ok(Outcome::Done)
}
