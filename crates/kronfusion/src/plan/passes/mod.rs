//! Finishing the estimates that need more passes than one.
//!
//! The aggregate below leaves the state of such a group beside its empty result. Once every group has been seen, all
//! of them advance together, with one query over the aggregate's input for each pass.

mod driver;
mod pass;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::interleave;
use datafusion::common::internal_datafusion_err;
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
pub use driver::Placement;
use driver::{Driver, Pending};
use futures::{TryStreamExt, stream};
use itertools::Itertools;
use kronfusion_udfs::execution::{Estimator, RunSlot, split};
use parking_lot::Mutex;
pub use pass::Pass;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::calls::{first_stage, with_results};
use super::wrapper::{Behaviour, Rows};

/// Whether the last stage of a call leaves its unfinished groups to a [`Passes`].
pub(super) fn rescans(call: &AggregateFunctionExpr) -> bool {
    call.fun().inner().downcast_ref::<Estimator>().is_some_and(Estimator::rescans)
}

type Outlet = (UnboundedReceiver<Result<RecordBatch>>, Arc<SpawnedTask<()>>);

#[derive(Debug, Clone)]
pub(super) struct Passes {
    slot: RunSlot,
    /// How many columns are the group's key, and which columns may be unfinished.
    keys: usize,
    columns: Vec<usize>,
    /// The stage that sees the rows, for when a [`Placement`] has hidden it.
    first: Arc<AggregateExec>,
    /// The partitions of this execution that have not been taken yet.
    outlets: Arc<Mutex<HashMap<usize, Outlet>>>,
}

impl Behaviour for Passes {
    const NAME: &str = "MultiScanExec";

    fn describe(&self) -> String {
        "repeats=scans of the input, for groups whose samples do not fit in memory".into()
    }

    fn fresh(&self) -> Self {
        Self { outlets: Arc::default(), ..self.clone() }
    }

    fn output(&self, input: &Arc<dyn ExecutionPlan>) -> Rows {
        Rows::Retyped(with_results(&input.schema(), &self.columns))
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let mut outlets = self.outlets.lock();
        if !outlets.contains_key(&partition) {
            // Unbounded, as a partition that waits for the scans must not be held up by one that is not being read.
            let (senders, receivers): (Vec<_>, Vec<_>) =
                (0..input.output_partitioning().partition_count()).map(|_| unbounded_channel()).unzip();
            let driver =
                Arc::new(SpawnedTask::spawn(self.fresh().drive(Arc::clone(input), context, senders)));
            *outlets =
                receivers.into_iter().map(|receiver| (receiver, Arc::clone(&driver))).enumerate().collect();
        }
        let outlet = outlets
            .remove(&partition)
            .ok_or_else(|| internal_datafusion_err!("there is no partition {partition}"))?;
        let batches = stream::unfold(outlet, |(mut receiver, driver)| async move {
            Some((receiver.recv().await?, (receiver, driver)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(with_results(&input.schema(), &self.columns), batches)))
    }
}

type Sender = UnboundedSender<Result<RecordBatch>>;

impl Passes {
    pub fn new(
        slot: &RunSlot,
        keys: usize,
        columns: Vec<usize>,
        input: &Arc<dyn ExecutionPlan>,
    ) -> Result<Self> {
        let first = Arc::new(first_stage(input)?.clone());
        Ok(Self { slot: slot.clone(), keys, columns, first, outlets: Arc::default() })
    }

    async fn drive(self, input: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>, senders: Vec<Sender>) {
        // On a task of its own, so that even a panic reaches the partitions as an error and not as their end.
        let outcome = SpawnedTask::spawn(self.forward(input, context, senders.clone())).await;
        if let Err(error) = outcome
            .unwrap_or_else(|error| Err(DataFusionError::ExecutionJoin(error.into())))
            .map_err(Arc::new)
        {
            senders
                .iter()
                .for_each(|sender| _ = sender.send(Err(DataFusionError::Shared(Arc::clone(&error)))));
        }
    }

    /// Passes batches on until one has an unfinished group. That one and the rest of its partition wait for the scans.
    async fn forward(
        self,
        input: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
        senders: Vec<Sender>,
    ) -> Result<()> {
        let run = self.slot.get().ok_or_else(|| internal_datafusion_err!("an aggregate has no run"))?;
        let first = first_stage(&input).unwrap_or(&self.first);
        let (driver, mut tasks) = (Arc::new(Driver::new(first, run)?), JoinSet::new());
        let schema = with_results(&input.schema(), &self.columns);
        for (partition, sender) in senders.into_iter().enumerate() {
            let mut batches = input.execute(partition, Arc::clone(&context))?;
            let (passes, driver, schema) = (self.clone(), Arc::clone(&driver), Arc::clone(&schema));
            tasks.spawn(async move {
                let (mut held, mut pending) = (Vec::new(), Vec::new());
                while let Some(batch) = batches.try_next().await? {
                    let (columns, unfinished) = passes.take_up(&batch, &driver, &mut pending)?;
                    let batch = RecordBatch::try_new(Arc::clone(&schema), columns)?;
                    if pending.is_empty() {
                        _ = sender.send(Ok(batch))
                    } else {
                        held.push((batch, unfinished))
                    }
                }
                Ok::<_, DataFusionError>(((sender, held), pending))
            });
        }
        let (mut waiting, mut pending) = (Vec::new(), Vec::new());
        while let Some(outcome) = tasks.join_next().await {
            let (partition, own) =
                outcome.map_err(|error| DataFusionError::ExecutionJoin(error.into()))??;
            waiting.push(partition);
            pending.extend(own);
        }
        let mut results = driver.finish(pending, &context).await?.into_iter();
        for (sender, held) in waiting {
            held.iter()
                .for_each(|(batch, unfinished)| _ = sender.send(fill_in(batch, unfinished, &mut results)));
        }
        Ok(())
    }

    /// Starts on the unfinished groups of a batch. Returns its results so far, and the places that they lack.
    fn take_up(
        &self,
        batch: &RecordBatch,
        driver: &Driver,
        pending: &mut Vec<Pending>,
    ) -> Result<(Vec<ArrayRef>, Vec<Place>)> {
        let (mut columns, mut unfinished) = (batch.columns().to_vec(), Vec::new());
        for &column in &self.columns {
            let (results, states) = split(batch.column(column));
            columns[column] = Arc::clone(results);
            for row in (0..batch.num_rows()).filter(|&row| states.is_valid(row)) {
                let key = batch.columns()[..self.keys].iter().map(|key| key.slice(row, 1)).collect();
                pending.push(driver.resume(column - self.keys, key, states, row)?);
                unfinished.push((column, row));
            }
        }
        Ok((columns, unfinished))
    }
}

/// A column and a row.
type Place = (usize, usize);

/// The batch with the next of the `results` in each of these places.
fn fill_in(
    batch: &RecordBatch,
    places: &[Place],
    results: &mut impl Iterator<Item = ArrayRef>,
) -> Result<RecordBatch> {
    let mut columns = batch.columns().to_vec();
    for places in places.chunk_by(|a, b| a.0 == b.0) {
        let (column, mut picks) =
            (&mut columns[places[0].0], (0..batch.num_rows()).map(|row| (0, row)).collect_vec());
        let arrays = [Arc::clone(column)].into_iter().chain(results.take(places.len())).collect_vec();
        (1..).zip(places).for_each(|(array, &(_, row))| picks[row] = (array, 0));
        *column = interleave(&arrays.iter().map(AsRef::as_ref).collect_vec(), &picks)?;
    }
    Ok(RecordBatch::try_new(batch.schema(), columns)?)
}
