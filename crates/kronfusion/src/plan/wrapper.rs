//! A plan node with one input, of which only the execution is left to write.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
    StatisticsArgs,
};

/// The rows of a [`Wrapper`], beside those of its input.
#[derive(Debug)]
pub enum Rows {
    /// They have its schema, partitions and order.
    Same,
    /// They have its partitions and order, and this schema.
    Retyped(SchemaRef),
    /// They are one partition with this schema.
    Gathered(SchemaRef),
    /// They are one partition with its schema and order.
    Merged,
}

/// What a [`Wrapper`] does.
pub trait Behaviour: fmt::Debug + Send + Sync + 'static {
    /// The name of the node.
    const NAME: &str;

    /// Whether rules see the node as a leaf. They then leave its input alone.
    const LEAF: bool = false;

    /// What `EXPLAIN` says of it.
    fn describe(&self) -> String {
        String::new()
    }

    /// The same, for another execution.
    fn fresh(&self) -> Self;

    /// What its rows are like.
    fn output(&self, _input: &Arc<dyn ExecutionPlan>) -> Rows {
        Rows::Same
    }

    /// What `EXPLAIN ANALYZE` says of it.
    fn metrics(&self) -> Option<MetricsSet> {
        None
    }

    /// The batches of a partition.
    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        input.execute(partition, context)
    }
}

/// The node of a [`Behaviour`].
#[derive(Debug)]
pub struct Wrapper<B> {
    /// Its input.
    pub input: Arc<dyn ExecutionPlan>,
    /// What it does.
    pub behaviour: B,
    /// `None` if they are the input's.
    properties: Option<Arc<PlanProperties>>,
}

impl<B: Behaviour> Wrapper<B> {
    /// The node, above `input`.
    pub fn around(input: Arc<dyn ExecutionPlan>, behaviour: B) -> Arc<dyn ExecutionPlan> {
        let columns =
            |schema| EquivalenceProperties::new_with_orderings(schema, input.output_ordering().cloned());
        let one = |columns| {
            let one = Partitioning::UnknownPartitioning(1);
            PlanProperties::new(columns, one, EmissionType::Final, Boundedness::Bounded)
        };
        let properties = match behaviour.output(&input) {
            Rows::Same => None,
            Rows::Retyped(schema) => {
                Some(input.properties().as_ref().clone().with_eq_properties(columns(schema)))
            }
            Rows::Gathered(schema) => Some(one(EquivalenceProperties::new(schema))),
            Rows::Merged => Some(one(columns(input.schema()))),
        };
        let properties = properties.map(Arc::new);
        Arc::new(Self { input, behaviour, properties })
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
        self.properties.as_ref().unwrap_or(self.input.properties())
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        if B::LEAF { Vec::new() } else { vec![&self.input] }
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![self.properties.is_none(); self.children().len()]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children().len()]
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
        if B::LEAF {
            return Ok(self);
        }
        let Ok([input]) = <[_; 1]>::try_from(children) else {
            return internal_err!("{} has one input", B::NAME);
        };
        Ok(Self::around(input, self.behaviour.fresh()))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.children().iter().map(|_| ChildStats::At(partition)).collect()
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let same = inputs.first().filter(|_| self.properties.is_none()).cloned();
        Ok(same.unwrap_or_else(|| Arc::new(Statistics::new_unknown(&self.schema()))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.behaviour.metrics()
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.behaviour.execute(&self.input, partition, context)
    }
}
