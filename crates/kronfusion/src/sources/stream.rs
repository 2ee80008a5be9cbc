//! A stream of batches, which can be read only once, as a source.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatchReader;
use datafusion::catalog::TableProvider;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::Result;
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::prelude::SessionContext;
use futures::{StreamExt, TryStreamExt, stream};
use kronfusion_udfs::execution::memory_limit;
use tempfile::TempDir;

use super::{Memory, Source};
use crate::ParquetTable;
use crate::store::Output;

const NAME: &str = "the table";

/// Keeps the batches of a stream, or writes them to a temporary file if they fill half of the memory limit.
pub async fn drain(
    mut reader: Box<dyn RecordBatchReader + Send>,
    ctx: &SessionContext,
) -> Result<Arc<dyn Source>> {
    let schema = reader.schema();
    let mut builder = RecordBatchReceiverStream::builder(Arc::clone(&schema), 2);
    let sender = builder.tx();
    builder.spawn_blocking(move || {
        _ = reader.try_for_each(|batch| sender.blocking_send(batch.map_err(Into::into)).map_err(drop));
        Ok(())
    });
    let (mut rest, mut batches, mut memory) = (builder.build(), Vec::new(), RecordBatchMemoryCounter::new());
    let room = memory_limit(&ctx.task_ctx()) / 2;
    while memory.memory_usage() <= room {
        let Some(batch) = rest.try_next().await? else {
            return Ok(Arc::new(Memory::of_batches(NAME, &schema, batches, memory.memory_usage())?));
        };
        memory.count_batch(&batch);
        batches.push(batch);
    }
    let folder = TempDir::new()?;
    let file = folder.path().join("stream.parquet").display().to_string();
    let all = RecordBatchStreamAdapter::new(schema, stream::iter(batches).map(Ok).chain(rest));
    Output::prepare(ctx, &file, false).await?.write(Box::pin(all)).await?;
    Ok(Arc::new(Spilled { table: ParquetTable::open(&ctx.runtime_env(), &[file]).await?, _folder: folder }))
}

struct Spilled {
    table: ParquetTable,
    _folder: TempDir,
}

impl Source for Spilled {
    fn table(&self, numbered: bool) -> Result<Arc<dyn TableProvider>> {
        self.table.table(numbered)
    }
}

impl fmt::Display for Spilled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAME)
    }
}
