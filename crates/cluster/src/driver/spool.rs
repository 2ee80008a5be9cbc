//! The rows of a query, held back until they are whole. The engine cannot resume a query, and a second run gives its
//! rows in another order, so any that had been passed on would count twice.

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use futures::{StreamExt, TryStreamExt, stream};
use kronfusion_udfs::execution::pool_size;

use crate::flight::Batches;

/// The same batches, once the last has come. Those beyond an eighth of the memory limit wait in temporary files.
pub async fn whole(mut batches: Batches, schema: SchemaRef, context: &TaskContext) -> Result<Batches> {
    let files = SpillManager::new(
        context.runtime_env(),
        SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0),
        schema,
    );
    let (memory, mut held, mut spilled) =
        (MemoryConsumer::new("WorkersExec").register(context.memory_pool()), Vec::new(), Vec::new());
    while let Some(batch) = batches.try_next().await? {
        memory.grow(get_record_batch_memory_size(&batch));
        held.push(batch);
        if memory.size() > pool_size(&context.runtime_env()) / 8 {
            spilled.extend(
                files.spill_record_batch_and_finish(&std::mem::take(&mut held), "the workers' result")?,
            );
            memory.free();
        }
    }
    let spilled = stream::iter(spilled).map(move |file| files.read_spill_as_stream_unbuffered(file, None));
    let held = stream::iter(held).inspect(move |batch| memory.shrink(get_record_batch_memory_size(batch)));
    Ok(spilled.try_flatten().chain(held.map(Ok)).boxed())
}
