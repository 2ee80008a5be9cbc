//! `sql`: statements from an argument or a file.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;
use itertools::Itertools;
use kronfusion::{Output, ParquetTable};

use crate::Outcome;
use crate::arguments::{Running, Sql, read_text};
use crate::print::Printer;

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
        match ctx.state().statement_to_plan(statement).await? {
            LogicalPlan::Copy(copy) => {
                let mut printer = Printer::new(flags.format, Arc::clone(copy.output_schema.inner()));
                Output::copy(ctx, copy, running.overwrite)
                    .await?
                    .iter()
                    .try_for_each(|count| printer.push(count))?;
                printer.finish()?;
            }
            LogicalPlan::Analyze(analyze) if matches!(*analyze.input, LogicalPlan::Copy(_)) => {
                return datafusion::common::plan_err!(
                    "EXPLAIN ANALYZE would run the COPY without its safeguards; analyse its query alone"
                );
            }
            plan => {
                Printer::all(flags.format, ctx.execute_logical_plan(plan).await?.execute_stream().await?)
                    .await?
            }
        }
    }
    Ok(Outcome::Done)
}
