//! Finishing the estimates whose samples did not fit in memory.
//!
//! The aggregate below leaves such an estimate with the [`Run`], and a ticket in its row. Once every group has
//! been seen, all of them advance together, one scan of the aggregate's input at a time.

mod scans;
mod traces;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::interleave;
use datafusion::common::internal_datafusion_err;
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{TryStreamExt, stream};
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::Fit;
use kronfusion_udfs::execution::{Estimator, Run, RunSlot};
use scans::Pending;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
pub use traces::Traces;

use super::wrapper::{Behaviour, Wrapper};

/// Lets the final stage of an aggregate scan again, if one of its functions may need to.
pub(super) fn wrap(
    node: Arc<dyn ExecutionPlan>,
    aggregate: &AggregateExec,
    slot: &RunSlot,
) -> Arc<dyn ExecutionPlan> {
    let rescans = |call: &Arc<datafusion::physical_expr::aggregate::AggregateFunctionExpr>| {
        call.fun().inner().downcast_ref::<Estimator>().is_some_and(Estimator::rescans)
    };
    let calls = aggregate.aggr_expr().iter().positions(rescans).collect_vec();
    let keys = super::key_columns(aggregate);
    if calls.is_empty() {
        node
    } else {
        Wrapper::around(node, Rescan { slot: slot.clone(), keys, calls, outlets: Arc::default() })
    }
}

type Outlet = (UnboundedReceiver<Result<RecordBatch>>, Arc<SpawnedTask<()>>);

#[derive(Debug, Clone)]
struct Rescan {
    slot: RunSlot,
    /// How many columns are the group's key, and which of the calls after them may be unfinished.
    keys: usize,
    calls: Vec<usize>,
    /// The partitions of this execution that have not been taken yet.
    outlets: Arc<Mutex<HashMap<usize, Outlet>>>,
}

impl Behaviour for Rescan {
    const NAME: &str = "MultiScanExec";

    fn describe(&self) -> String {
        "repeats=partial_traces scans of the input, for groups whose samples do not fit in memory".into()
    }

    fn fresh(&self) -> Self {
        Self { outlets: Arc::default(), ..self.clone() }
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let mut outlets = self.outlets.lock().unwrap_or_else(PoisonError::into_inner);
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
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)))
    }
}

type Sender = UnboundedSender<Result<RecordBatch>>;

impl Rescan {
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

    /// Passes batches on until one has a ticket. That one and the rest of its partition wait for the scans.
    async fn forward(
        self,
        input: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
        senders: Vec<Sender>,
    ) -> Result<()> {
        let mut tasks = JoinSet::new();
        for (partition, sender) in senders.into_iter().enumerate() {
            let (mut batches, rescan, mut held) =
                (input.execute(partition, Arc::clone(&context))?, self.clone(), Vec::new());
            tasks.spawn(async move {
                while let Some(batch) = batches.try_next().await? {
                    if held.is_empty() && rescan.tickets(&batch).next().is_none() {
                        _ = sender.send(Ok(batch))
                    } else {
                        held.push(batch)
                    }
                }
                Ok::<_, DataFusionError>((sender, held))
            });
        }
        let mut waiting = Vec::new();
        while let Some(outcome) = tasks.join_next().await {
            waiting.push(outcome.map_err(|error| DataFusionError::ExecutionJoin(error.into()))??);
        }
        let batches = waiting.iter().flat_map(|(_, held)| held).collect_vec();
        if batches.is_empty() {
            return Ok(());
        }
        let run = self.slot.get().ok_or_else(|| internal_datafusion_err!("an aggregate has no run"))?;
        let (first_stage, pending) = (super::first_stage(&input)?, self.pending(&batches, &run)?);
        let mut fits = scans::finish(first_stage, pending, &context, &run).await?.into_iter();
        for (sender, held) in &waiting {
            held.iter().for_each(|batch| _ = sender.send(self.fill_in(batch, &mut fits)));
        }
        Ok(())
    }

    /// The call, row and ticket of each unfinished estimate.
    fn tickets<'a>(&'a self, batch: &'a RecordBatch) -> impl Iterator<Item = (usize, usize, usize)> + 'a {
        self.calls.iter().flat_map(move |&call| {
            let problems = batch.column(self.keys + call).as_struct()["problem"].as_string::<i32>();
            problems
                .iter()
                .enumerate()
                .filter_map(move |(row, problem)| Some((call, row, Estimator::ticket(problem?)?)))
        })
    }

    fn pending(&self, batches: &[&RecordBatch], run: &Run) -> Result<Vec<Pending>> {
        let tickets = batches.iter().flat_map(|batch| self.tickets(batch).map(move |ticket| (batch, ticket)));
        let redeem = |(batch, (call, row, ticket)): (&&RecordBatch, _)| {
            let key = batch.columns()[..self.keys].iter().map(|column| column.slice(row, 1)).collect();
            Ok(Pending {
                call,
                key,
                scans: run
                    .redeem(ticket)
                    .ok_or_else(|| internal_datafusion_err!("ticket {ticket} is unknown"))?,
            })
        };
        tickets.map(redeem).collect()
    }

    /// The batch with its tickets replaced by the next of the `fits`.
    fn fill_in(&self, batch: &RecordBatch, fits: &mut impl Iterator<Item = Fit>) -> Result<RecordBatch> {
        let mut columns: Vec<ArrayRef> = batch.columns().to_vec();
        for (call, tickets) in &self.tickets(batch).chunk_by(|&(call, ..)| call) {
            let (mut picks, mut finished) =
                ((0..batch.num_rows()).map(|row| (0, row)).collect_vec(), Vec::new());
            for (_, row, _) in tickets {
                picks[row] = (1, finished.len());
                finished.push(fits.next());
            }
            columns[self.keys + call] =
                interleave(&[batch.column(self.keys + call), &Fit::to_array(&finished)], &picks)?;
        }
        Ok(RecordBatch::try_new(batch.schema(), columns)?)
    }
}
