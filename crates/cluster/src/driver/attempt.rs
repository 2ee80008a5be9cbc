//! One run of a distributed query, and the channels that say which worker is to blame if it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet as Metrics, MetricBuilder};
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, DistributedExec, DistributedExt, ExecuteTaskRequest,
    GetWorkerInfoRequest, GetWorkerInfoResponse, MaybeEncoded, NetworkBoundaryExt, ProducerHead,
    SetPlanRequest, TaskKey, WorkerChannel, WorkerToCoordinatorMsg, get_distributed_channel_resolver,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt, future};
use http::HeaderMap;
use kronfusion::Progress;
use kronfusion::execution::{Wrapper, with_config};
use kronfusion_udfs::execution::to_datafusion;
use tokio::sync::{Semaphore, SetOnce, watch};
use url::Url;
use uuid::Uuid;

use super::roster::{Health, Roster};
use super::spool;
use crate::Plan;
use crate::fault::Fault;
use crate::feed::{Asks, Fed};
use crate::flight::{Adapted, Batches, receiving};
use crate::links::{self, Links};
use crate::network::PATIENCE;
use crate::task::Task;

/// How many workers are sent their task at once. Each upload holds copies of the stage, with its models.
const UPLOADS: usize = 8;

type Resolver = Arc<dyn ChannelResolver + Send + Sync>;

/// A task that has arrived: its key, its worker and its feeds.
type Delivered = (TaskKey, Url, Vec<Uuid>);

pub struct Attempt {
    channels: Resolver,
    /// Whether the workers are our own, whose version must be the driver's.
    ours: bool,
    roster: Arc<Roster>,
    metrics: Metrics,
    progress: Option<Arc<Progress>>,
    uploads: Semaphore,
    tasks: SetOnce<usize>,
    /// What the engine sends with a task, which may have an embedder's credentials.
    headers: SetOnce<HeaderMap>,
    delivered: watch::Sender<Vec<Delivered>>,
    /// The engine reports a task that could not be sent only once the rows have ended.
    failure: SetOnce<Arc<DataFusionError>>,
}

impl Attempt {
    pub fn new(context: &TaskContext, roster: Arc<Roster>, metrics: Metrics) -> Self {
        let (config, channels) = (context.session_config(), get_distributed_channel_resolver(context));
        let (ours, progress) = (config.get_extension::<Links>().is_some(), config.get_extension());
        let (uploads, (tasks, headers, delivered, failure)) = (Semaphore::new(UPLOADS), Default::default());
        Self { channels, ours, roster, metrics, progress, uploads, tasks, headers, delivered, failure }
    }

    /// All rows of the stages below this head.
    pub async fn run(self: &Arc<Self>, head: Plan, context: Arc<TaskContext>) -> Result<Batches> {
        let (mut tasks, mut bytes, schema) = (0, 0, head.schema());
        head.apply(|node| {
            tasks += node.as_network_boundary().map_or(0, |boundary| boundary.input_stage().task_count());
            bytes += node
                .downcast_ref()
                .map(Fed::scan)
                .transpose()?
                .map_or(0, |scan| scan.row_group_bytes().sum());
            Ok(TreeNodeRecursion::Continue)
        })?;
        _ = self.tasks.set(tasks);
        self.progress.iter().for_each(|progress| progress.begin_scan(bytes));
        // After its last row the engine waits for every feed, and a scan below a limit never takes all of its own.
        let marked = Adapted(|batches, schema| {
            let rows = batches.try_filter(|batch| future::ready(batch.num_rows() > 0));
            rows.chain(stream::iter([Ok(RecordBatch::new_empty(schema))])).boxed()
        });
        let config = context.session_config().clone().with_extension(Arc::clone(self));
        let context =
            with_config(&context, config.with_distributed_channel_resolver(Lines(Arc::clone(self))));
        let batches = DistributedExec::new(Wrapper::around(receiving(head)?, marked))
            .execute(0, Arc::clone(&context))?;
        let batches = batches.try_take_while(|batch| future::ok(batch.num_rows() > 0)).boxed();
        tokio::select! {
            biased;
            failure = self.failure.wait() => Err(DataFusionError::Shared(Arc::clone(failure))),
            rows = spool::whole(batches, schema, &context) => rows,
        }
    }

    /// Finds out whether a worker is up. One that must not be used at all is an error.
    pub async fn greet(&self, url: &Url) -> Result<()> {
        let (name, mut client) = (links::name(url), self.channels.get_worker_client_for_url(url).await?);
        match tokio::time::timeout(PATIENCE, client.get_worker_info(GetWorkerInfoRequest {})).await {
            Err(_) => self.roster.mark_down(&name, format!("it did not answer in {} s", PATIENCE.as_secs())),
            Ok(Err(error)) => match Fault::of(&error, &name) {
                Fault::Worker { cause, .. } => self.roster.mark_down(&name, cause),
                Fault::Query(error) => return Err(to_datafusion(error)),
            },
            Ok(Ok(info)) if self.ours && info.version != crate::version() => {
                let (theirs, ours) = (info.version, crate::version());
                return exec_err!(
                    "worker {name} has version '{theirs}', and the driver '{ours}'; install the same on both"
                );
            }
            Ok(Ok(_)) => self.roster.of(&name).1 = Health::Up,
        }
        Ok(())
    }

    fn fail(&self, error: DataFusionError) -> DataFusionError {
        let error = Arc::new(error);
        _ = self.failure.set(Arc::clone(&error));
        DataFusionError::Shared(error)
    }

    async fn line(self: &Arc<Self>, url: &Url) -> Result<Line> {
        let client = self.channels.get_worker_client_for_url(url).await.map_err(|error| self.fail(error))?;
        Ok(Line { client, url: url.clone(), attempt: Some(Arc::clone(self)) })
    }

    /// The worker of one task of a feed, once it has that task.
    pub async fn seat(self: Arc<Self>, feed: &[u8], task: usize) -> Seat {
        let is_it = |(key, _, feeds): &&Delivered| {
            key.task_number == task && feeds.iter().any(|id| id.as_bytes() == feed)
        };
        let mut delivered = self.delivered.subscribe();
        loop {
            if let Some((_, url, _)) = delivered.borrow_and_update().iter().find(is_it) {
                return Seat { url: url.clone(), attempt: self };
            }
            _ = delivered.changed().await;
        }
    }
}

/// A worker that is being fed.
pub struct Seat {
    attempt: Arc<Attempt>,
    url: Url,
}

impl Seat {
    pub fn count_read(&self, bytes: u64) {
        let (name, Attempt { roster, metrics, progress, .. }) = (links::name(&self.url), &*self.attempt);
        roster.of(&name).0.bytes_read += bytes as usize;
        MetricBuilder::new(metrics).global_counter(format!("bytes_read@{name}")).add(bytes as usize);
        progress.iter().for_each(|progress| progress.advance(bytes));
    }

    /// An item for each ring of this bell there.
    pub fn asks(&self, bell: Uuid, context: Arc<TaskContext>) -> Batches {
        let (attempt, url, task_key) = (
            Arc::clone(&self.attempt),
            self.url.clone(),
            TaskKey { query_id: bell, stage_id: 0, task_number: 0 },
        );
        let plan = SetPlanRequest {
            task_key,
            task_count: 1,
            plan: MaybeEncoded::Decoded(Asks::node(bell)),
            work_unit_feed_declarations: Vec::new(),
            target_worker_url: url.clone(),
            query_start_time_ns: 0,
        };
        let run = ExecuteTaskRequest {
            task_key,
            target_partition_start: 0,
            target_partition_end: 1,
            producer_head: ProducerHead::None,
        };
        let rings = async move {
            let headers = attempt.headers.get().cloned().unwrap_or_default();
            // The task lasts for as long as this channel to it is open.
            let ((open, closed), mut client) =
                (tokio::sync::oneshot::channel::<()>(), attempt.line(&url).await?.client);
            let silence = stream::once(closed).filter_map(|_| future::ready(None)).boxed();
            let replies =
                client.coordinator_channel(headers.clone(), plan, silence, Metrics::new(), &context).await?;
            let rings = client.execute_task(headers, run, Metrics::new(), &context).await?;
            let kept = parking_lot::Mutex::new((open, replies));
            Ok(stream::select_all(rings).inspect(move |_| _ = &kept))
        };
        let (attempt, name) = (Arc::clone(&self.attempt), links::name(&self.url));
        rings
            .try_flatten_stream()
            .map_err(move |error| attempt.fail(Fault::of(&error, &name).encode()))
            .boxed()
    }
}

/// The channels of a driver.
struct Lines(Arc<Attempt>);

#[async_trait]
impl ChannelResolver for Lines {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(Box::new(self.0.line(url).await?))
    }
}

/// The channels from one worker to the others.
pub struct Peers(pub Resolver);

#[async_trait]
impl ChannelResolver for Peers {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(Box::new(Line {
            client: self.0.get_worker_client_for_url(url).await?,
            url: url.clone(),
            attempt: None,
        }))
    }
}

struct Line {
    client: Box<dyn WorkerChannel>,
    url: Url,
    /// `None` on a worker.
    attempt: Option<Arc<Attempt>>,
}

impl Line {
    fn blame(&self) -> impl Fn(DataFusionError) -> DataFusionError + Clone + use<> {
        let name = links::name(&self.url);
        move |error| Fault::of(&error, &name).encode()
    }
}

#[async_trait]
impl WorkerChannel for Line {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        mut request: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: Metrics,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let (Some(attempt), MaybeEncoded::Decoded(stage)) = (self.attempt.clone(), request.plan.clone())
        else {
            return exec_err!("only a driver sends stages");
        };
        let (name, blame) = (links::name(&self.url), self.blame());
        let feeds = request.work_unit_feed_declarations.iter().map(|feed| feed.id).collect();
        let delivered = (request.task_key, self.url.clone(), feeds);
        _ = attempt.headers.set(headers.clone());
        let send = async {
            if attempt.roster.of(&name).1 == Health::Unknown {
                attempt.greet(&self.url).await?;
            }
            if let (usage, Health::Down(_)) = attempt.roster.of(&name).clone() {
                return Err(
                    Fault::Worker { name: usage.url, cause: usage.fault.unwrap_or_default() }.encode()
                );
            }
            let _turn = attempt.uploads.acquire().await;
            let task = MaybeEncoded::Decoded(Task::of(stage, name.clone(), context)?).encode(context)?;
            {
                let usage = &mut attempt.roster.of(&name).0;
                (usage.tasks, usage.bytes_sent) = (usage.tasks + 1, usage.bytes_sent + task.len());
            }
            request.plan = MaybeEncoded::Encoded(task);
            self.client
                .coordinator_channel(headers, request, messages, metrics, context)
                .await
                .map_err(&blame)
        };
        let replies = send.await.map_err(|error| attempt.fail(error))?;
        attempt.delivered.send_modify(|all| all.push(delivered));
        Ok(replies.map_err(move |error| attempt.fail(blame(error))).boxed())
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: Metrics,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<Batches>> {
        // A worker gives a task ten seconds to arrive, which a large model on a slow link would miss. The tasks of
        // the first stage read from no others, so they need not wait for a slow worker to have its own.
        if let (Some(attempt), key) = (&self.attempt, request.task_key) {
            let is_ready = |all: &Vec<Delivered>| {
                Some(&all.len()) == attempt.tasks.get()
                    || key.stage_id == 1 && all.iter().any(|task| task.0 == key)
            };
            _ = attempt.delivered.subscribe().wait_for(is_ready).await;
        }
        let (name, roster) =
            (links::name(&self.url), self.attempt.as_ref().map(|attempt| Arc::clone(&attempt.roster)));
        // The engine counts the bytes of all a stage's connections together, so the driver gives each its own metrics.
        let (metrics, counted) =
            (if roster.is_some() { Metrics::new() } else { metrics }, Arc::<AtomicUsize>::default());
        let partitions = self.client.execute_task(headers, request, metrics.clone(), context).await;
        let count = move |_: &RecordBatch| {
            let Some(roster) = &roster else { return };
            let bytes = metrics
                .clone_inner()
                .iter()
                .find(|metric| metric.value().name() == "bytes_transferred")
                .cloned();
            let bytes = bytes.map_or(0, |bytes| bytes.value().as_usize());
            roster.of(&name).0.bytes_received += bytes.saturating_sub(counted.fetch_max(bytes, Relaxed));
        };
        let blame = self.blame();
        let watch = |batches: Batches| batches.inspect_ok(count.clone()).map_err(blame.clone()).boxed();
        Ok(partitions.map_err(&blame)?.into_iter().map(watch).collect())
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.client.get_worker_info(request).await
    }
}
