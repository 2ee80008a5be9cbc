//! One distributed query: planned by the engine, and run again for as long as workers fail and some are left.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlanProperties, collect, replace_children_if_necessary};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse as Tasks, DistributedConfig, DistributedExec,
    DistributedExt, DistributedGetterExt, NetworkBoundary, NetworkBoundaryExt, NetworkCoalesceExec,
    ScaleUpLeafNodeEvent, ScaleUpLeafNodeEventResponse, SessionStateBuilderExt, Stage, display_plan_ascii,
};
use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, TryStreamExt, stream};
use itertools::Itertools;
use kronfusion::execution::{Behaviour, Rows, TensorScanExec, Wrapper, holds_left, with_config};
use kronfusion_core::{Part, message};
use kronfusion_udfs::execution::{fail, to_datafusion};
use url::Url;
use uuid::Uuid;

use super::Fixed;
use super::attempt::Attempt;
use super::place::{OnWorkers, unmerged};
use super::roster::{Health, Roster};
use crate::fault::Fault;
use crate::feed::Fed;
use crate::flight::Batches;
use crate::task::merged;
use crate::{Plan, links, network};

/// How much may wait in each connection. The engine's 64 MB for every pair of workers would pass a small limit.
const BUFFER_BYTES: usize = 8 << 20;

/// Runs its input on the workers.
#[derive(Debug, Clone)]
pub struct Workers {
    rule: OnWorkers,
    plan: Plan,
    metrics: ExecutionPlanMetricsSet,
}

impl Behaviour for Workers {
    const NAME: &str = "WorkersExec";
    const LEAF: bool = true;

    fn describe(&self) -> String {
        let stages = futures::executor::block_on(async {
            let (plan, urls) = (self.portable(&self.plan, None).await?, urls(&self.rule.0)?);
            let (head, _) = distribute(plan, self.rule.0.clone(), urls).await?;
            Ok::<_, DataFusionError>(display_plan_ascii(&DistributedExec::new(head), false))
        });
        format!(
            "runs again if a worker fails\n{}",
            stages.unwrap_or_else(|error| error.to_string()).trim_end()
        )
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn output(&self, _: &Plan) -> Rows {
        Rows::Merged
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        input: &Plan,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let this = self.clone();
        let batches = stream::once(async move {
            let plan = this.portable(&reset_plan_states(Arc::clone(&this.plan))?, Some(&context)).await?;
            network::run(this.run(plan, context)).await
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches.try_flatten())))
    }
}

fn urls(config: &SessionConfig) -> Result<Vec<Url>> {
    Ok(config.get_distributed_worker_resolver()?.get_urls()?.into_iter().unique_by(links::name).collect())
}

impl Workers {
    pub fn new(rule: OnWorkers, plan: &Plan) -> Self {
        Self { rule, plan: Arc::clone(plan), metrics: ExecutionPlanMetricsSet::new() }
    }

    /// The plan with the rows of each held side that only the driver can compute. Without a context they are left out.
    fn portable<'a>(
        &'a self,
        node: &'a Plan,
        context: Option<&'a Arc<TaskContext>>,
    ) -> BoxFuture<'a, Result<Plan>> {
        let input = move |(at, input): (usize, &'a Plan)| async move {
            if at == 0 && holds_left(node) && !self.rule.can_move(unmerged(input)) {
                let rows = match context {
                    Some(context) => collect(self.rule.place(input)?, Arc::clone(context)).await?,
                    None => Vec::new(),
                };
                return Ok(MemorySourceConfig::try_new_exec(&[rows], input.schema(), None)? as Plan);
            }
            // The engine would gather all rows in one task here, where a worker merges only its own.
            self.portable(if node.is::<RepartitionExec>() { unmerged(input) } else { input }, context).await
        };
        let inputs = try_join_all(node.children().into_iter().enumerate().map(input));
        inputs.map(|inputs| replace_children_if_necessary(Arc::clone(node), inputs?)).boxed()
    }

    async fn run(self, plan: Plan, context: Arc<TaskContext>) -> Result<Batches> {
        let roster = context.session_config().get_extension::<Roster>().unwrap_or_default();
        let (all, health) = (urls(context.session_config())?, |url: &Url| roster.of(&links::name(url)).1);
        let (all_rest, mut lost) = (all.iter().all(|url| health(url).is_resting()), Vec::new());
        loop {
            let attempt = Arc::new(Attempt::new(&context, Arc::clone(&roster), self.metrics.clone()));
            // One that hangs would waste a whole scan, so after a fault none is used before it has answered.
            let doubtful = all.iter().filter(|url| match health(url) {
                down @ Health::Down(_) => lost.is_empty() && (all_rest || !down.is_resting()),
                Health::Up | Health::Unknown => !lost.is_empty(),
            });
            try_join_all(doubtful.map(|url| attempt.greet(url)).collect_vec()).await?;
            let usable =
                |url: &&Url| !matches!(health(url), Health::Down(_)) && !lost.contains(&links::name(url));
            let up = all.iter().filter(usable).cloned().collect_vec();
            if up.is_empty() {
                return none_left(&roster);
            }
            let (head, config) = distribute(Arc::clone(&plan), context.session_config().clone(), up).await?;
            let error = match attempt.run(head, with_config(&context, config)).await {
                Ok(batches) => return Ok(batches),
                Err(error) => error,
            };
            match Fault::decode(&error) {
                Some(Fault::Worker { name, cause }) if !lost.contains(&name) => {
                    roster.mark_down(&name, cause);
                    lost.push(name);
                }
                Some(Fault::Query(error)) => return Err(to_datafusion(error)),
                _ => return Err(error),
            }
        }
    }
}

fn none_left<T>(roster: &Roster) -> Result<T> {
    let faults =
        roster.usage().into_iter().filter_map(|usage| Some(format!("\n  {}: {}", usage.url, usage.fault?)));
    let cure = "check that they run, that their URLs have https:// where they have TLS, and that ";
    let authority = format!(" has the authority of their certificates{}", faults.format(""));
    fail(DataFusionError::Execution, message!["no worker is left"; cure, Part::setting("tls_ca"), authority])
}

/// Gives the engine's planner a plan that is finished already.
#[derive(Debug)]
struct Planned(Plan);

#[async_trait]
impl QueryPlanner for Planned {
    async fn create_physical_plan(&self, _: &LogicalPlan, _: &dyn Session) -> Result<Plan> {
        Ok(Arc::clone(&self.0))
    }
}

/// The engine's stages for a plan on these workers, and the configuration to run them with.
async fn distribute(
    plan: Plan,
    mut config: SessionConfig,
    workers: Vec<Url>,
) -> Result<(Plan, SessionConfig)> {
    let (count, rows) = (workers.len(), config.batch_size());
    config.set_distributed_worker_resolver(Fixed(workers));
    config.set_distributed_desired_task_count_handler(move |event: DesiredTaskCountEvent<'_>| {
        let is_spread = event.plan.output_partitioning().partition_count() > 1;
        event
            .plan
            .is::<TensorScanExec>()
            .then(|| Ok(if is_spread { Tasks::desired(count) } else { Tasks::maximum(1) }))
    });
    config.set_distributed_scale_up_leaf_node_handler(|event: ScaleUpLeafNodeEvent<'_>| {
        Fed::node(event.plan, event.task_count).map(|leaf| Ok(ScaleUpLeafNodeEventResponse::new(leaf)))
    });
    config.set_distributed_work_unit_feed(|leaf: &Wrapper<Fed>| Some(&leaf.behaviour.0));
    let engine = DistributedConfig::from_config_options_mut(config.options_mut())?;
    (engine.shuffle_batch_size, engine.worker_connection_buffer_budget_bytes) = (rows, BUFFER_BYTES);
    // Every worker takes from every branch of a union, and the tasks of a stage are known before it starts.
    (engine.children_isolator_unions, engine.dynamic_task_count, engine.collect_metrics) =
        (false, false, false);
    let builder =
        SessionStateBuilder::new().with_config(config).with_query_planner(Arc::new(Planned(merged(plan))));
    let state = builder.with_distributed_planner().build();
    let planned = state.query_planner().create_physical_plan(&LogicalPlan::default(), &state).await?;
    let head = Arc::clone(if planned.is::<DistributedExec>() { planned.children()[0] } else { &planned });
    Ok((on_a_worker(head)?, state.config().clone()))
}

/// The engine leaves a stage of one task to the driver, which may have neither the data nor the right to read it.
fn on_a_worker(head: Plan) -> Result<Plan> {
    let rows = Arc::clone(head.children()[0]);
    if rows.is_network_boundary() {
        return Ok(head);
    }
    let feed = |node: Plan| match node.is_network_boundary() {
        true => Ok(Transformed::new(node, false, TreeNodeRecursion::Jump)),
        false => Ok(Fed::node(&node, 1).map_or(Transformed::no(node), Transformed::yes)),
    };
    let boundary = NetworkCoalesceExec::try_new(rows.transform_down(feed).data()?, 1, 1)?;
    let mut stage = boundary.input_stage().clone();
    if let Stage::Local(stage) = &mut stage {
        stage.query_id = Uuid::new_v4();
    }
    replace_children_if_necessary(head, vec![boundary.with_input_stage(stage)?])
}
