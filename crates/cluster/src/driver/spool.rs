//! The result of a task, held back until it is known to be whole, so that a retry counts no row twice.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::task::{sealed_schema, unseal};

/// The least that is worth a file.
const SMALLEST_FILE: usize = 1 << 20;

pub struct Spool {
    /// The earlier batches, which were written to temporary files.
    spilled: Vec<BoxStream<'static, Result<RecordBatch>>>,
    held: Vec<RecordBatch>,
    memory: MemoryReservation,
    most_bytes: usize,
    files: SpillManager,
}

impl Spool {
    pub fn new(most_bytes: usize, context: &TaskContext) -> Self {
        let metrics = SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        Self {
            spilled: Vec::new(),
            held: Vec::new(),
            memory: MemoryConsumer::new("WorkersExec").register(context.memory_pool()),
            most_bytes: most_bytes.max(SMALLEST_FILE),
            files: SpillManager::new(context.runtime_env(), metrics, sealed_schema()),
        }
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        self.memory.grow(get_record_batch_memory_size(&batch));
        self.held.push(batch);
        if self.memory.size() > self.most_bytes {
            let file = self
                .files
                .spill_record_batch_and_finish(&std::mem::take(&mut self.held), "a worker's result")?;
            let files = Arc::new(self.files.clone());
            let read = stream::iter(file).map(move |file| files.read_spill_as_stream_unbuffered(file, None));
            self.spilled.push(read.try_flatten().boxed());
            self.memory.free();
        }
        Ok(())
    }

    pub fn into_batches(self) -> impl futures::Stream<Item = Result<RecordBatch>> {
        let Self { spilled, held, memory, .. } = self;
        let held =
            stream::iter(held).inspect(move |batch| memory.shrink(get_record_batch_memory_size(batch)));
        let sealed = stream::iter(spilled).flatten().chain(held.map(Ok));
        sealed.map_ok(|sealed| stream::iter(unseal(&sealed))).try_flatten()
    }
}
