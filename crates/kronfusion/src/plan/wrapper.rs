//! A plan node that has the schema, partitions and order of its one input.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
};

/// What a [`Wrapper`] does.
pub(super) trait Behaviour: fmt::Debug + Send + Sync + 'static {
    const NAME: &str;

    /// What `EXPLAIN` says of it.
    fn describe(&self) -> String;

    /// The same, for another execution.
    fn fresh(&self) -> Self;

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;
}

#[derive(Debug)]
pub(super) struct Wrapper<B> {
    input: Arc<dyn ExecutionPlan>,
    behaviour: B,
}

impl<B: Behaviour> Wrapper<B> {
    pub fn around(input: Arc<dyn ExecutionPlan>, behaviour: B) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { input, behaviour })
    }
}

impl<B: Behaviour> DisplayAs for Wrapper<B> {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", B::NAME)?;
        }
        f.write_str(&self.behaviour.describe())
    }
}

impl<B: Behaviour> ExecutionPlan for Wrapper<B> {
    fn name(&self) -> &str {
        B::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Ok([input]) = <[_; 1]>::try_from(children) else {
            return internal_err!("{} has one input", B::NAME);
        };
        Ok(Self::around(input, self.behaviour.fresh()))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::clone(&inputs[0]))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.behaviour.execute(&self.input, partition, context)
    }
}
