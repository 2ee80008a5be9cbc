//! Joins of samples to the models that the same query fits.

use std::sync::{Arc, Weak};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::work_table::WorkTableExec;
use datafusion::physical_plan::{ExecutionPlan, collect};
use futures::{StreamExt, TryStreamExt, stream};
use kronfusion_udfs::execution::{Run, RunSlot};
use tokio::sync::Mutex;

use super::calls::has_estimator;
use super::wrapper::{Behaviour, Rows, Wrapper};

type Plan = Arc<dyn ExecutionPlan>;

/// Whether the rows of a plan are the groups of an estimator.
fn gives_models(plan: &Plan) -> bool {
    plan.downcast_ref().is_some_and(has_estimator)
        || matches!(plan.children()[..], [input] if gives_models(input))
}

/// Makes the models the side of a join that is held, and the samples the side that streams.
///
/// DataFusion expects as many groups as there are rows, and so would hold the samples. This follows its choice.
#[derive(Debug)]
pub(crate) struct HoldModels;

impl PhysicalOptimizerRule for HoldModels {
    fn name(&self) -> &str {
        "kronfusion_hold_models"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(|node| Ok(with_models_left(&node)?.map_or(Transformed::no(node), Transformed::yes)))
            .data()
    }
}

fn with_models_left(node: &Plan) -> Result<Option<Plan>> {
    let [left, right] = node.children()[..] else { return Ok(None) };
    let sides = (gives_models(left), gives_models(right));
    match (node.downcast_ref::<HashJoinExec>(), node.downcast_ref::<NestedLoopJoinExec>(), sides) {
        (Some(join), _, (true, false)) => {
            Some(join.builder().with_partition_mode(PartitionMode::CollectLeft).build_exec())
        }
        (Some(join), _, (false, true)) if join.join_type().supports_swap() && !join.null_aware => {
            Some(join.swap_inputs(PartitionMode::CollectLeft))
        }
        (_, Some(join), (false, true)) if join.join_type().supports_swap() => Some(join.swap_inputs()),
        (.., (false, true)) => node.downcast_ref().map(CrossJoinExec::swap_inputs),
        _ => None,
    }
    .transpose()
}

/// Whether a node is a join that holds its whole left side.
pub fn holds_left(node: &Plan) -> bool {
    node.is::<CrossJoinExec>()
        || node.is::<NestedLoopJoinExec>()
        || node
            .downcast_ref::<HashJoinExec>()
            .is_some_and(|join| *join.partition_mode() == PartitionMode::CollectLeft)
}

/// The join with its models fitted only once, however often the samples are scanned. `None` for any other node.
pub(super) fn fitting_once(node: &Plan, slot: &RunSlot) -> Result<Option<Plan>> {
    match node.children()[..] {
        // A recursive query changes its work table within one run.
        [left, right]
            if holds_left(node)
                && gives_models(left)
                && !left.exists(|node| Ok(node.is::<WorkTableExec>()))? =>
        {
            let once = Wrapper::around(Arc::clone(left), Once { slot: slot.clone(), rows: Arc::default() });
            datafusion::physical_plan::replace_children_if_necessary(
                Arc::clone(node),
                vec![once, Arc::clone(right)],
            )
            .map(Some)
        }
        _ => Ok(None),
    }
}

/// Gives every scan of a run the same rows. Models that were fitted again would differ within their tolerance.
#[derive(Debug, Clone)]
struct Once {
    slot: RunSlot,
    rows: Arc<Mutex<(Weak<Run>, Vec<RecordBatch>)>>,
}

impl Behaviour for Once {
    const NAME: &str = "FitOnceExec";

    fn describe(&self) -> String {
        "keeps=its rows, for further scans".into()
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn output(&self, input: &Plan) -> Rows {
        Rows::Gathered(input.schema())
    }

    fn execute(
        &self,
        input: &Plan,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (Self { slot, rows }, models) = (self.clone(), Arc::clone(input));
        let batches = stream::once(async move {
            let (mut kept, run) = (rows.lock().await, slot.get().as_ref().map(Arc::downgrade));
            if !run.as_ref().is_some_and(|run| run.ptr_eq(&kept.0)) {
                *kept = (run.unwrap_or_default(), collect(models, context).await?);
            }
            Ok::<_, DataFusionError>(stream::iter(kept.1.clone()).map(Ok))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches.try_flatten())))
    }
}
