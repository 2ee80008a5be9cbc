//! `sql`: statements from an argument or a file.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;
use itertools::Itertools;
use kronfusion::ParquetTable;

use crate::Outcome;
use crate::arguments::{Running, Sql};
use crate::print::Printer;
use crate::values::read_text;

pub async fn run(ctx: &SessionContext, flags: &Sql, running: &Running) -> Result<Outcome> {
    let text = flags.file.as_deref().map(read_text).transpose()?.or(flags.query.clone()).unwrap_or_default();
    let statements = DFParser::parse_sql(&text)?;
    for (name, inputs) in flags.table.iter().cloned().into_group_map() {
        ctx.register_table(
            TableReference::from(name),
            Arc::new(ParquetTable::open(&ctx.runtime_env(), &inputs).await?),
        )?;
    }
    for statement in statements {
        Printer::all(flags.format, kronfusion::frontend::execute(ctx, statement, running.overwrite).await?)
            .await?;
    }
    Ok(Outcome::Done)
}
