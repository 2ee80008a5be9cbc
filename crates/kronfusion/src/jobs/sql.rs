//! Running a user's SQL.

use std::sync::Arc;

use datafusion::catalog::default_table_source::source_as_provider;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{TableReference, plan_err};
use datafusion::datasource::listing::ListingTable;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use itertools::Itertools;

use crate::ParquetTable;
use crate::sources::Source;
use crate::store::{self, Address};

/// Gives a source a name in SQL.
pub fn register_table(ctx: &SessionContext, name: &str, source: &dyn Source) -> Result<()> {
    // SQL reads a name in lower case unless it is quoted.
    for name in [TableReference::from(name), TableReference::bare(name)].into_iter().dedup() {
        ctx.register_table(name, source.table(false)?)?;
    }
    Ok(())
}

/// Runs a statement. The target of a `COPY` appears whole or not at all, and replaces nothing unless `overwrite`.
pub async fn execute(
    ctx: &SessionContext,
    statement: Statement,
    overwrite: bool,
) -> Result<SendableRecordBatchStream> {
    match ctx.state().statement_to_plan(statement).await? {
        LogicalPlan::Copy(copy) => {
            let (schema, inputs) = (Arc::clone(copy.output_schema.inner()), files_read(&copy.input)?);
            Ok(Box::pin(MemoryStream::try_new(
                store::copy(ctx, copy, inputs, overwrite).await?,
                schema,
                None,
            )?))
        }
        LogicalPlan::Analyze(analyze) if matches!(*analyze.input, LogicalPlan::Copy(_)) => {
            plan_err!("EXPLAIN ANALYZE would run the COPY without its safeguards; analyse its query alone")
        }
        plan => ctx.execute_logical_plan(plan).await?.execute_stream().await,
    }
}

fn files_read(plan: &LogicalPlan) -> Result<Vec<Address>> {
    let mut files = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(table) = source_as_provider(&scan.source)
        {
            files.extend(table.downcast_ref::<ParquetTable>().into_iter().flat_map(ParquetTable::addresses));
            for url in table.downcast_ref::<ListingTable>().into_iter().flat_map(ListingTable::table_paths) {
                files.push(Address::parse(url.as_str())?);
            }
            files.extend(
                table.get_logical_plan().map(|view| files_read(&view)).transpose()?.unwrap_or_default(),
            );
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(files)
}
