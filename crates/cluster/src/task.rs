//! A stage on its way to a worker, and running there.
//!
//! It travels as bytes inside one leaf, as the engine's own encoding cannot be given our [`Converter`]. It stays bytes
//! until it runs, since a worker keeps the plan of a task for some time after the task has ended.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::exec_datafusion_err;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning, execute_stream};
use datafusion_distributed::{BroadcastExec, DistributedExt, DistributedTaskContext};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use futures::{FutureExt, TryStreamExt};
use kronfusion::execution::{Behaviour, Wrapper, bind_stage, has_estimator, is_binding, with_config};
use kronfusion::frontend::{Words, cause};
use kronfusion_udfs::execution::Subsampling;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Sender;

use crate::Plan;
use crate::codec::Codec;
use crate::driver::Peers;
use crate::expressions::Converter;
use crate::fault::Fault;
use crate::feed::Fed;
use crate::flight::{as_sent, cast_to, receiving};
use crate::links::{Authority, Links};
use crate::worker::Host;

/// The settings of a session that can change what a stage computes.
const SETTINGS: [&str; 2] = ["datafusion.execution.time_zone", "datafusion.execution.enable_ansi_mode"];
/// The most bytes of samples that all workers together send on for a solver to start from.
const KEPT_BYTES: usize = 32 << 20;

/// What a worker must know beside its stage.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    /// What the driver calls it.
    name: String,
    settings: Vec<(String, String)>,
    words: Words,
    /// Who has signed the certificates of the other workers.
    authority: Authority,
    /// Whether the stage gives the states of estimators, which must then be small.
    gives_states: bool,
    /// How many partitions the next stage expects. All rows are in the first, so a worker can have its own threads.
    partitions: usize,
}

#[derive(Debug, Clone)]
pub struct Task {
    pub order: Order,
    pub stage: Arc<Mutex<Vec<u8>>>,
}

/// One partition of a stage's rows, in their order if they have one.
pub fn merged(stage: Plan) -> Plan {
    match stage.output_ordering() {
        Some(order) => Arc::new(SortPreservingMergeExec::new(order.clone(), stage)),
        None => Arc::new(CoalescePartitionsExec::new(stage)),
    }
}

impl Task {
    pub fn node(order: Order, schema: SchemaRef, stage: Vec<u8>) -> Plan {
        let rows = Arc::new(EmptyExec::new(schema).with_partitions(order.partitions));
        Wrapper::around(rows, Self { order, stage: Arc::new(Mutex::new(stage)) })
    }

    /// The task that runs a stage on the worker of this name.
    pub fn of(mut stage: Plan, name: String, context: &TaskContext) -> Result<Plan> {
        // The engine puts the head of a shuffle or a broadcast back, above the task.
        let is_hashed = matches!(stage.output_partitioning(), Partitioning::Hash(..));
        if is_hashed && stage.is::<RepartitionExec>() || stage.is::<BroadcastExec>() {
            stage = Arc::clone(stage.children()[0]);
        }
        let (config, partitions) = (context.session_config(), stage.output_partitioning().partition_count());
        let top =
            std::iter::successors(Some(&stage), |node| is_binding(node).then(|| node.children()[0])).last();
        let partial = top.and_then(|node| node.downcast_ref::<AggregateExec>());
        let partial = partial.filter(|node| *node.mode() == AggregateMode::Partial && has_estimator(node));
        let mut rows = merged(Arc::clone(&stage));
        if let Some(partial) =
            partial.filter(|node| node.aggr_expr().iter().all(|call| call.order_bys().is_empty()))
            && stage.output_ordering().is_none()
        {
            // The statistics of all threads are merged, so that a worker sends each group's once.
            let (keys, calls) = (partial.group_expr().as_final(), partial.aggr_expr().to_vec());
            let (mode, filters) = (AggregateMode::PartialReduce, vec![None; calls.len()]);
            rows =
                Arc::new(AggregateExec::try_new(mode, keys, calls, filters, rows, partial.input_schema())?);
        }
        let settings = config.options().entries().into_iter().filter(|entry| SETTINGS.contains(&&*entry.key));
        let order = Order {
            name,
            settings: settings.filter_map(|entry| Some((entry.key, entry.value?))).collect(),
            words: config.get_extension().as_deref().copied().unwrap_or_default(),
            authority: config.get_extension::<Links>().and_then(|links| links.authority.clone()),
            gives_states: partial.is_some(),
            partitions,
        };
        let bytes = physical_plan_to_bytes_with_proto_converter(
            rows,
            &Codec::with_engine(config),
            &Converter::default(),
        )?;
        Ok(Self::node(order, as_sent(&stage.schema()), bytes.into()))
    }

    fn context(&self, host: &Host, context: &TaskContext) -> Result<Arc<TaskContext>> {
        let (Order { settings, words, authority, gives_states, .. }, mut config) =
            (&self.order, context.session_config().clone());
        settings.iter().try_for_each(|(name, value)| config.options_mut().set(name, value))?;
        words.add_to(&mut config);
        if let Some(DistributedTaskContext { task_count, .. }) = config.get_extension().as_deref().copied()
            && *gives_states
        {
            let (share, most_bytes) = (1.0 / task_count as f64, KEPT_BYTES / task_count);
            config.set_extension(Arc::new(Subsampling { share, most_bytes }));
        }
        config.set_distributed_channel_resolver(Peers(match &host.links {
            Some(links) => Arc::new(links.trusting(authority.clone())),
            None => datafusion_distributed::get_distributed_channel_resolver(context),
        }));
        Ok(with_config(context, config))
    }

    async fn run(
        &self,
        host: &Host,
        context: &TaskContext,
        schema: SchemaRef,
        rows: Sender<Result<RecordBatch>>,
    ) -> Result<()> {
        let context = self.context(host, context)?;
        let (bytes, config) = (std::mem::take(&mut *self.stage.lock()), context.session_config());
        let stage = physical_plan_from_bytes_with_proto_converter(
            &bytes,
            &context,
            &Codec::with_engine(config),
            &Converter::default(),
        )?;
        drop(bytes);
        let supply = |node: Plan| {
            let Some(fed) = node.downcast_ref::<Wrapper<Fed>>() else { return Ok(Transformed::no(node)) };
            let (shares, stores) =
                (fed.behaviour.shares(&context)?, (Arc::clone(&host.stores), Arc::clone(&host.admit)));
            Ok(Transformed::yes(Arc::new(Fed::scan(fed)?.supplied(shares, stores, config)) as Plan))
        };
        let stage = bind_stage(receiving(stage.transform_up(supply).data()?)?, config.options())?;
        let mut batches = execute_stream(stage, Arc::clone(&context))?;
        while let Some(batch) = batches.try_next().await?
            && rows.send(cast_to(&batch, &schema)).await.is_ok()
        {}
        Ok(())
    }
}

impl Behaviour for Task {
    const NAME: &str = "WorkerTaskExec";
    const LEAF: bool = true;

    fn fresh(&self) -> Self {
        self.clone()
    }

    /// Dropping the stream stops the work and frees all that it holds.
    fn execute(
        &self,
        rows: &Plan,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if partition > 0 {
            return rows.execute(partition, context);
        }
        let (task, schema, name) = (self.clone(), rows.schema(), self.order.name.clone());
        let (host, mut builder) = (Host::of(&context)?, RecordBatchReceiverStream::builder(rows.schema(), 1));
        let (own, sender, began) = (Arc::clone(&host), builder.tx(), Instant::now());
        let run = async move {
            // The engine would take a panic for the end of the rows.
            let outcome = AssertUnwindSafe(task.run(&own, &context, schema, sender)).catch_unwind().await;
            let outcome =
                outcome.unwrap_or_else(|_| Err(exec_datafusion_err!("a task panicked; please report this")));
            (own.log)(&match &outcome {
                Ok(()) => format!("finished a task in {:.2} s", began.elapsed().as_secs_f64()),
                Err(error) => format!("failed: {}", cause(error, &Words::FLAGS)),
            });
            outcome
        };
        builder.spawn_on(run, &host.compute);
        let blame = move |error| match host.is_stopping() {
            // A runtime that shuts down fails its tasks in many ways, none of which is the query's fault.
            true => Fault::Worker { name: name.clone(), cause: "it is shutting down".into() }.encode(),
            false => Fault::of(&error, &name).encode(),
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(rows.schema(), builder.build().map_err(blame))))
    }
}
