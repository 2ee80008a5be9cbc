//! Giving the order of the files to whatever depends on the order of its rows.
//!
//! A scan's partitions take batches as they come, so a row's place differs from one scan to the next. That is right
//! for an estimator, and wrong for `row_number`, `lag`, `LIMIT` or `array_agg`. Below those, the rows are one stream.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::common::tree_node::TreeNode;
use datafusion::config::ConfigOptions;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::StreamingTableExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, Partitioning, replace_children_if_necessary,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::calls::key_columns;
use super::wrapper::{Behaviour, Rows, Wrapper};
use crate::table::{ROW_NUMBER, TensorScanExec, numbered};

type Plan = Arc<dyn ExecutionPlan>;

/// The aggregates whose result is in the order of their rows.
const IN_ORDER: [&str; 5] = ["array_agg", "first_value", "last_value", "nth_value", "string_agg"];

/// The name of the column that settles the ties of a sort.
const TIES: &str = "kronfusion place";

/// The rule. It leaves alone what reads none of our tables.
#[derive(Debug)]
pub(crate) struct InFileOrder {
    /// Whether all tables are ours, as they are in a session of our own: arrays too, and those that SQL creates.
    pub streams: bool,
}

impl PhysicalOptimizerRule for InFileOrder {
    fn name(&self) -> &str {
        "kronfusion_in_file_order"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        self.rewrite(&plan)
    }
}

impl InFileOrder {
    /// A plan whose own rows may come in any order.
    fn rewrite(&self, node: &Plan) -> Result<Plan> {
        let is_ours = |node: &Plan| {
            Ok(node.is::<TensorScanExec>()
                || self.streams && (node.is::<StreamingTableExec>() || node.is::<DataSourceExec>()))
        };
        if !(depends_on_order(node) && node.exists(is_ours)?) {
            return self.with_inputs(node, Self::rewrite);
        }
        partitioned_as(node, self.with_ordered_inputs(node)?)
    }

    /// One partition with the rows of a plan, in an order that is the same every time.
    fn in_order(&self, node: &Plan) -> Result<Plan> {
        if let Some(scan) = node.downcast_ref::<TensorScanExec>() {
            return Ok(Arc::new(scan.in_order()));
        }
        if node.is::<RepartitionExec>() {
            return self.in_order(node.children()[0]);
        }
        if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
            // Groups have no order of their own, and go by their keys. Their rows need none.
            let keys = (0..key_columns(aggregate)).map(|at| PhysicalSortExpr::new_default(column(node, at)));
            let order = node.output_ordering().into_iter().flatten().cloned().chain(keys);
            let groups = self.rewrite(node)?;
            return Ok(LexOrdering::new(order)
                .into_iter()
                .fold(groups, |groups, order| sorted(groups, order, None)));
        }
        self.with_ordered_inputs(node)
    }

    fn with_ordered_inputs(&self, node: &Plan) -> Result<Plan> {
        if let Some(sort) = node.downcast_ref::<SortExec>() {
            // A sort is not stable, so the place of each row settles ties.
            let (input, width) = (self.with_places(sort.input())?, node.schema().fields().len());
            let mut order = sort.expr().clone();
            order.push(PhysicalSortExpr::new_default(column(&input, width)));
            let sorted = sorted(input, order, sort.fetch());
            return Ok(Arc::new(ProjectionExec::try_new(
                columns(&sorted).take(width).collect_vec(),
                sorted,
            )?));
        }
        let node = self.with_inputs(node, Self::in_order)?;
        let is_one = node.output_partitioning().partition_count() == 1;
        Ok(if is_one { node } else { Wrapper::around(node, OneStream { numbered: false }) })
    }

    /// A node with changed inputs, sorted again if that lost an order which it relies on.
    ///
    /// Each branch of a union is in the order of its constants, for one, but the branches in turn are not.
    fn with_inputs(&self, node: &Plan, change: fn(&Self, &Plan) -> Result<Plan>) -> Result<Plan> {
        let mut inputs = Vec::new();
        for (input, required) in node.children().into_iter().zip(node.required_input_ordering()) {
            let changed = change(self, input)?;
            inputs.push(
                match required.filter(|_| !Arc::ptr_eq(&changed, input)).map(|any| any.into_single()) {
                    Some(order)
                        if !changed
                            .equivalence_properties()
                            .ordering_satisfy_requirement(order.clone())? =>
                    {
                        let fetch = node.fetch().filter(|_| node.is::<SortPreservingMergeExec>());
                        let sort = SortExec::new(order.into(), Arc::clone(input)).with_fetch(fetch);
                        partitioned_as(&changed, self.with_ordered_inputs(&(Arc::new(sort) as Plan))?)?
                    }
                    _ => changed,
                },
            );
        }
        replace_children_if_necessary(Arc::clone(node), inputs)
    }

    /// The rows of a plan with their places as a last column. Only the scan need count them, if all else is a projection.
    fn with_places(&self, node: &Plan) -> Result<Plan> {
        let named = |plan: Plan, mut columns: Vec<(Arc<dyn PhysicalExpr>, String)>| {
            columns.push((column(&plan, plan.schema().fields().len() - 1), TIES.into()));
            Ok(Arc::new(ProjectionExec::try_new(columns, plan)?) as Plan)
        };
        if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
            let columns =
                projection.expr().iter().map(|column| (Arc::clone(&column.expr), column.alias.clone()));
            return named(self.with_places(projection.input())?, columns.collect());
        }
        let scan = node
            .downcast_ref::<TensorScanExec>()
            .filter(|_| node.schema().column_with_name(ROW_NUMBER).is_none());
        match scan.map(TensorScanExec::with_row_numbers).transpose()?.flatten() {
            Some(scan) => named(Arc::new(scan), columns(node).collect()),
            None => named(
                Wrapper::around(self.in_order(node)?, OneStream { numbered: true }),
                columns(node).collect(),
            ),
        }
    }
}

/// One partition of rows in the partitions of the `planned` node, which what stands above it expects.
pub fn partitioned_as(planned: &Plan, rows: Plan) -> Result<Plan> {
    let partitioning = match planned.output_partitioning().clone() {
        one if one.partition_count() == 1 => return Ok(rows),
        hash @ Partitioning::Hash(..) => hash,
        other => Partitioning::RoundRobinBatch(other.partition_count()),
    };
    Ok(Arc::new(RepartitionExec::try_new(rows, partitioning)?))
}

fn depends_on_order(node: &Plan) -> bool {
    let keeps_order = |aggregate: &AggregateExec| {
        let in_order = aggregate.aggr_expr().iter().any(|call| IN_ORDER.contains(&call.fun().name()));
        in_order && aggregate.mode().input_mode() == AggregateInputMode::Raw
    };
    node.fetch().is_some()
        || node.is::<GlobalLimitExec>()
        || node.is::<WindowAggExec>()
        || node.is::<BoundedWindowAggExec>()
        || node.downcast_ref().is_some_and(keeps_order)
}

fn column(plan: &Plan, at: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(plan.schema().field(at).name(), at))
}

fn columns(plan: &Plan) -> impl Iterator<Item = (Arc<dyn PhysicalExpr>, String)> {
    (0..plan.schema().fields().len()).map(|at| (column(plan, at), plan.schema().field(at).name().clone()))
}

/// One partition in this order.
fn sorted(input: Plan, order: LexOrdering, fetch: Option<usize>) -> Plan {
    if fetch.is_none() && input.output_partitioning().partition_count() > 1 {
        return Arc::new(SortExec::new(order, Arc::new(CoalescePartitionsExec::new(input))));
    }
    let each = SortExec::new(order.clone(), input).with_preserve_partitioning(true).with_fetch(fetch);
    Arc::new(SortPreservingMergeExec::new(order, Arc::new(each)).with_fetch(fetch))
}

/// Gives the partitions of its input one after another.
#[derive(Debug, Clone, Copy)]
struct OneStream {
    /// Whether it adds a column that counts the rows.
    numbered: bool,
}

impl Behaviour for OneStream {
    const NAME: &str = "InOrderExec";

    fn describe(&self) -> String {
        format!("numbered={}", self.numbered)
    }

    fn fresh(&self) -> Self {
        *self
    }

    fn output(&self, input: &Plan) -> Rows {
        Rows::Gathered(if self.numbered { numbered(&input.schema()) } else { input.schema() })
    }

    fn execute(
        &self,
        input: &Plan,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (partitions, node) = (0..input.output_partitioning().partition_count(), Arc::clone(input));
        let batches = stream::iter(partitions)
            .map(move |partition| node.execute(partition, Arc::clone(&context)))
            .try_flatten();
        if !self.numbered {
            return Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)));
        }
        let (schema, mut counter) = (numbered(&input.schema()), 0..);
        let own = Arc::clone(&schema);
        let number = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            let places = Arc::new(UInt64Array::from_iter_values(counter.by_ref().take(batch.num_rows())));
            Ok(RecordBatch::try_new(Arc::clone(&own), [batch.columns(), &[places]].concat())?)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches.map(number))))
    }
}
