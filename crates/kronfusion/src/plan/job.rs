//! The root of a plan with tensors in it.

use parking_lot::Mutex;
use std::collections::HashSet;
use std::sync::Arc;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, stream};
use kronfusion_core::Error;
use kronfusion_udfs::Failure;
use kronfusion_udfs::execution::{Run, RunSlot, to_datafusion};

use super::wrapper::Behaviour;

/// Starts a [`Run`] for each execution, cancels it when the query is dropped, and keeps batches small.
#[derive(Debug)]
pub(super) struct Job {
    slot: RunSlot,
    batches: Batches,
    current: Arc<Mutex<Execution>>,
}

/// What limits the rows that operators gather in a batch.
#[derive(Debug, Clone, Copy)]
pub(super) struct Batches {
    /// The rows that fill a batch of a scan, if that is fewer than configured.
    pub rows: Option<usize>,
    /// The bytes of a row, if rows may be the states of groups.
    pub state_bytes: Option<usize>,
}

impl Batches {
    /// An aggregate spills and merges whole batches of states, so several must fit in each partition's share.
    fn limit(self, context: &TaskContext) -> Option<usize> {
        /// The batches of a merge, those that it reads ahead and those that it makes, in each partition.
        const BATCHES: usize = 16;
        let config = context.session_config();
        let of_states = match (context.memory_pool().memory_limit(), self.state_bytes) {
            (MemoryLimit::Finite(limit), Some(bytes)) => {
                Some((limit / (BATCHES * config.target_partitions()) / bytes.max(1)).max(2))
            }
            _ => None,
        };
        self.rows.into_iter().chain(of_states).min().filter(|&rows| rows < config.batch_size())
    }
}

#[derive(Debug, Default)]
struct Execution {
    run: Option<Arc<Run>>,
    partitions: HashSet<usize>,
    streams: usize,
}

impl Job {
    pub fn new(slot: RunSlot, batches: Batches) -> Self {
        Self { slot, batches, current: Arc::default() }
    }
}

/// Held by the stream of one partition.
struct Guard {
    execution: Arc<Mutex<Execution>>,
    finished: bool,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut execution = self.execution.lock();
        execution.streams -= 1;
        if execution.streams == 0 && !self.finished {
            std::mem::take(&mut *execution).run.iter().for_each(|run| run.cancel());
        }
    }
}

impl Behaviour for Job {
    const NAME: &str = "TensorJobExec";

    fn describe(&self) -> String {
        self.batches.rows.map_or_else(|| "batch_size=default".into(), |rows| format!("batch_size={rows}"))
    }

    fn fresh(&self) -> Self {
        Self::new(self.slot.clone(), self.batches)
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        mut context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let mut execution = self.current.lock();
        if execution.partitions.is_empty() || execution.partitions.contains(&partition) {
            execution.partitions.clear();
            self.slot.set(execution.run.insert(Arc::new(Run::new(&context))));
        }
        execution.partitions.insert(partition);
        execution.streams += 1;
        drop(execution);
        let guard = Guard { execution: Arc::clone(&self.current), finished: false };

        if let Some(rows) = self.batches.limit(&context) {
            context = with_config(&context, context.session_config().clone().with_batch_size(rows));
        }
        // A solver blocks the task that polls it. On a task of its own, it leaves the caller free to drop the query.
        let (mut batches, input) = (input.execute(partition, context)?, Arc::clone(input));
        let mut builder = RecordBatchReceiverStream::builder(input.schema(), 1);
        let (sender, schema) = (builder.tx(), input.schema());
        builder.spawn(async move {
            while let Some(batch) = batches.next().await {
                if sender.send(Ok(batch.map_err(|error| with_files(error, &input))?)).await.is_err() {
                    break;
                }
            }
            Ok(())
        });
        let guarded = stream::unfold((builder.build(), guard), |(mut batches, mut guard)| async move {
            let batch = batches.next().await;
            guard.finished = batch.is_none();
            Some((batch?, (batches, guard)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, guarded)))
    }
}

/// Different shapes may first meet when partitions are merged, far from their files. The scans know those.
fn with_files(error: DataFusionError, plan: &Arc<dyn ExecutionPlan>) -> DataFusionError {
    let files: Vec<_> = super::calls::scans(plan).iter().flat_map(|scan| scan.differing_shapes()).collect();
    match Failure::of(&error).map(|failure| failure.error.clone()) {
        Some(Error::ShapesDiffer(message)) if !files.is_empty() => {
            to_datafusion(Error::ShapesDiffer(message.or(format!(" ({})", files.join(", ")).into())))
        }
        _ => error,
    }
}

/// A context with the same functions and runtime, and another configuration.
pub fn with_config(context: &TaskContext, config: SessionConfig) -> Arc<TaskContext> {
    Arc::new(TaskContext::new(
        context.task_id(),
        context.session_id(),
        config,
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    ))
}
