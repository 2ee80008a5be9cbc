//! One task on one worker, as a plan of datafusion-distributed.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, DistributedExec, DistributedExt, ExecuteTaskRequest,
    GetWorkerInfoRequest, GetWorkerInfoResponse, NetworkBoundary, NetworkCoalesceExec, RouteTasksEvent,
    RouteTasksEventResponse, SetPlanRequest, Stage, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use prost::Message;
use tokio::sync::SetOnce;
use url::Url;
use uuid::Uuid;

use super::link::Link;
use super::spool::Spool;
use crate::task::{BATCHES_SENT, BYTES_READ, Order, Task, TaskCodec};

/// Puts the whole result of an order in the spool. Returns the stored bytes read, or `None` if the worker was lost.
pub async fn run(link: &Arc<Link>, order: Order, spool: &mut Spool) -> Result<Option<usize>> {
    let (line, sent) = (Line { link: Arc::clone(link), seen: Arc::default() }, order.encoded_len());
    let boundary = NetworkCoalesceExec::try_new(Task::node(order, None), 1, 1)?;
    let mut stage = boundary.input_stage().clone();
    if let Stage::Local(stage) = &mut stage {
        stage.query_id = Uuid::new_v4();
    }
    let url = link.url.clone();
    let config = SessionConfig::new()
        .with_distributed_user_codec(TaskCodec(None))
        .with_distributed_channel_resolver(line.clone())
        .with_distributed_route_tasks_handler(move |_: RouteTasksEvent<'_>| {
            Some(Ok(RouteTasksEventResponse::new(vec![url.clone()])))
        })
        // Floating-point statistics do not compress.
        .with_distributed_compression(None)?
        .with_distributed_metrics_collection(true)?;
    let context = Arc::new(TaskContext::default().with_session_config(config));
    let (mut batches, mut rows) =
        (DistributedExec::new(boundary.with_input_stage(stage)?).execute(0, context)?, 0);
    while let Some(batch) = batches.next().await {
        match batch {
            Ok(batch) => {
                rows += batch.num_rows();
                spool.push(batch)?;
            }
            Err(error) => return link.absorb(&error).map(|()| None),
        }
    }
    // A stream that a dying worker or a proxy ends early can look whole, so the worker's own count must agree.
    let reported = |name| metric(line.seen.report.get()?, name);
    let read = reported(BYTES_READ).filter(|_| reported(BATCHES_SENT) == Some(rows));
    let received =
        line.seen.transfer.get().and_then(|metrics| metric(&metrics.clone_inner(), "bytes_transferred"));
    match read {
        Some(read) => link.count_task(read, sent, received.unwrap_or(0)),
        None => link.mark_down("its reply was cut short".into()),
    }
    Ok(read)
}

fn metric(metrics: &MetricsSet, name: &str) -> Option<usize> {
    metrics.iter().find(|metric| metric.value().name() == name).map(|metric| metric.value().as_usize())
}

/// The channel of one attempt.
///
/// A worker that is asked for results gives its plan ten seconds to arrive, which a large model on a slow link
/// would miss. So this asks only once the plan is there.
#[derive(Clone)]
struct Line {
    link: Arc<Link>,
    seen: Arc<Seen>,
}

#[derive(Default)]
struct Seen {
    delivery: SetOnce<Result<(), Arc<DataFusionError>>>,
    transfer: OnceLock<ExecutionPlanMetricsSet>,
    /// The metrics of the task, which come after its last batch.
    report: OnceLock<MetricsSet>,
}

#[async_trait]
impl ChannelResolver for Line {
    async fn get_worker_client_for_url(&self, _: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait]
impl WorkerChannel for Line {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        plan: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let _turn = self.link.uploads.acquire().await;
        let replies = self.link.client().coordinator_channel(headers, plan, messages, metrics, context).await;
        let (replies, seen) = (replies.map_err(Arc::new), Arc::clone(&self.seen));
        _ = seen.delivery.set(replies.as_ref().map(drop).map_err(Arc::clone));
        let note = move |reply: &WorkerToCoordinatorMsg| {
            if let WorkerToCoordinatorMsg::TaskMetrics(report) = reply {
                _ = seen.report.set(report.pre_order_plan_metrics.first().cloned().unwrap_or_default());
            }
        };
        Ok(replies.map_err(DataFusionError::Shared)?.inspect_ok(note).boxed())
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        self.seen.delivery.wait().await.clone().map_err(DataFusionError::Shared)?;
        _ = self.seen.transfer.set(metrics.clone());
        self.link.client().execute_task(headers, request, metrics, context).await
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.link.client().get_worker_info(request).await
    }
}
