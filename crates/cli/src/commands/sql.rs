//! `sql`: statements from an argument or a file.

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;
use itertools::Itertools;
use kronfusion::frontend::{execute, open, register_table};

use crate::Outcome;
use crate::arguments::{Running, Sql};
use crate::print::Printer;
use crate::values::read_text;

pub async fn run(ctx: &SessionContext, flags: &Sql, running: &Running) -> Result<Outcome> {
    let text = flags.file.as_deref().map(read_text).transpose()?.or(flags.query.clone()).unwrap_or_default();
    let statements = DFParser::parse_sql(&text)?;
    for (name, inputs) in flags.table.iter().cloned().into_group_map() {
        register_table(ctx, &name, &*open(&ctx.runtime_env(), &inputs, &Default::default()).await?)?;
    }
    for statement in statements {
        Printer::all(flags.format, execute(ctx, statement, running.overwrite).await?).await?;
    }
    Ok(Outcome::Done)
}
