//! Running one task on a worker.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry, ObjectStoreUrl};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder};
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, execute_stream};
use datafusion::prelude::SessionContext;
use futures::future::try_join_all;
use futures::{FutureExt, TryStreamExt};
use kronfusion::execution::{Share, TensorPlans, has_estimator, scans};
use kronfusion_udfs::execution::Subsampling;
use tokio::runtime::Handle;
use tokio::sync::mpsc::Sender;

use super::Allowed;
use crate::codec;
use crate::fault::Fault;
use crate::task::{BATCHES_SENT, BYTES_READ, Order, Runner, SETTINGS, seal, sealed_schema};

/// The most bytes of samples that all workers together send to the driver.
const KEPT_BYTES: usize = 32 << 20;

/// What all tasks of a worker share.
pub struct Host {
    /// Its runtime has no object stores, so that a stage can read nothing but the shares that were admitted.
    state: SessionState,
    stores: Arc<RuntimeEnv>,
    allowed: Allowed,
    compute: Handle,
    stopping: AtomicBool,
    pub(super) log: Box<dyn Fn(&str) + Send + Sync>,
}

/// Marks a host as stopping when it is dropped.
pub(super) struct Serving(pub Arc<Host>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.stopping.store(true, Relaxed);
    }
}

impl Host {
    pub(super) fn new(ctx: &SessionContext, allowed: Allowed) -> Result<Self> {
        let (stores, none) = (ctx.runtime_env(), DefaultObjectStoreRegistry::new());
        none.deregister_store(ObjectStoreUrl::local_filesystem().as_ref())?;
        let runtime = Arc::new(RuntimeEnv { object_store_registry: Arc::new(none), ..(*stores).clone() });
        let state = SessionStateBuilder::new_from_existing(ctx.state()).with_runtime_env(runtime).build();
        let compute = Handle::try_current().map_err(|error| DataFusionError::External(error.into()))?;
        Ok(Self { state, stores, allowed, compute, stopping: AtomicBool::new(false), log: Box::new(|_| {}) })
    }

    pub(super) fn runtime_without_stores(&self) -> Arc<RuntimeEnv> {
        Arc::clone(self.state.runtime_env())
    }

    pub(super) fn runner(self: Arc<Self>) -> Runner {
        Arc::new(move |order, metrics| Arc::clone(&self).start(order, metrics))
    }

    /// The result of an order. Dropping it stops the work and frees all that it holds.
    fn start(self: Arc<Self>, order: Order, metrics: ExecutionPlanMetricsSet) -> SendableRecordBatchStream {
        let mut builder = RecordBatchReceiverStream::builder(sealed_schema(), 1);
        let (sender, compute, began) = (builder.tx(), self.compute.clone(), Instant::now());
        let host = Arc::clone(&self);
        let task = async move {
            let outcome = AssertUnwindSafe(self.run(order, sender)).catch_unwind().await;
            match outcome.unwrap_or_else(|_| Err(exec_datafusion_err!("a task panicked; please report this")))
            {
                Ok((sent, bytes)) => {
                    MetricBuilder::new(&metrics).global_counter(BATCHES_SENT).add(sent);
                    MetricBuilder::new(&metrics).global_counter(BYTES_READ).add(bytes);
                    (self.log)(&format!("read {bytes} bytes in {:.2} s", began.elapsed().as_secs_f64()));
                    Ok(())
                }
                Err(error) => {
                    (self.log)(&format!(
                        "failed: {}",
                        kronfusion::frontend::cause(&error, &kronfusion_core::Plain)
                    ));
                    Err(Fault::of(&error).encode())
                }
            }
        };
        builder.spawn_on(task, &compute);
        // A runtime that shuts down fails its tasks in many ways, none of which is the query's fault.
        let excuse = move |error| {
            if host.stopping.load(Relaxed) {
                Fault::Worker("it is shutting down".into()).encode()
            } else {
                error
            }
        };
        Box::pin(RecordBatchStreamAdapter::new(sealed_schema(), builder.build().map_err(excuse)))
    }

    /// Returns the batches that were sent, and the stored bytes that were read.
    async fn run(&self, order: Order, sender: Sender<Result<RecordBatch>>) -> Result<(usize, usize)> {
        let shares: Vec<Share> =
            serde_json::from_str(&order.shares).map_err(|error| DataFusionError::External(error.into()))?;
        let admit = |name: &str, address| self.allowed.admit(name, address);
        let shares = try_join_all(shares.into_iter().map(|share| share.open(&self.stores, &admit))).await?;
        let context = self.context(&order)?;
        let stage = with_one_state(codec::decode(&order.stage, shares, &context)?)?;
        drop(order);
        let plan = TensorPlans.optimize(stage, context.session_config().options())?;
        let (mut batches, mut sent) = (execute_stream(Arc::clone(&plan), context)?, 0);
        while let Some(batch) = batches.try_next().await? {
            sent += 1;
            sender.send(seal(&batch)).await.map_err(|_| exec_datafusion_err!("cancelled"))?;
        }
        let read = scans(&plan).into_iter().filter_map(|scan| scan.metrics()?.sum_by_name("bytes_scanned"));
        Ok((sent, read.map(|bytes| bytes.as_usize()).sum()))
    }

    fn context(&self, order: &Order) -> Result<Arc<TaskContext>> {
        let few =
            Subsampling { share: order.fraction, most_bytes: (KEPT_BYTES as f64 * order.fraction) as usize };
        let mut config = self.state.config().clone().with_extension(Arc::new(few));
        for name in SETTINGS {
            order.settings.get(name).iter().try_for_each(|value| config.options_mut().set(name, value))?;
        }
        Ok(SessionStateBuilder::new_from_existing(self.state.clone()).with_config(config).build().task_ctx())
    }
}

/// Merges the statistics of all threads, so that a worker sends each group's once.
fn with_one_state(stage: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let large = |partial: &&AggregateExec| {
        has_estimator(partial)
            && partial.aggr_expr().iter().all(|call| call.order_bys().is_empty())
            && stage.output_partitioning().partition_count() > 1
    };
    let Some(partial) = stage.downcast_ref().filter(large) else { return Ok(stage) };
    Ok(Arc::new(AggregateExec::try_new(
        AggregateMode::PartialReduce,
        partial.group_expr().as_final(),
        partial.aggr_expr().to_vec(),
        vec![None; partial.aggr_expr().len()],
        Arc::new(CoalescePartitionsExec::new(Arc::clone(&stage))),
        partial.input_schema(),
    )?))
}
