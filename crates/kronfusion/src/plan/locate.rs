//! Saying where a malformed sample is: in which file and row, or under which group key.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use kronfusion_core::Message;
use kronfusion_udfs::Failure;
use kronfusion_udfs::execution::{TensorAgg, fail, split};

use super::calls::{has_expression, with_results};
use super::wrapper::{Behaviour, Rows, Wrapper};
use crate::keys::describe_key;
use crate::table::TensorScanExec;

/// The scan whose batches reach a node one by one and row for row, so that its last is the one at fault.
fn feeding_scan(node: &Arc<dyn ExecutionPlan>) -> Option<&TensorScanExec> {
    let [input] = node.children()[..] else { return None };
    let passes_on = input.is::<ProjectionExec>()
        || input.is::<Wrapper<NameRows>>() && input.children()[0].is::<ProjectionExec>();
    input.downcast_ref().or_else(|| feeding_scan(input).filter(|_| passes_on))
}

/// Makes a node name the file and row of a malformed sample, if a scan feeds it.
pub(super) fn wrap(node: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    let streams = node.is::<ProjectionExec>()
        || node.is::<AggregateExec>()
        || node.is::<datafusion::physical_plan::filter::FilterExec>();
    if streams && feeding_scan(&node).is_some() { Wrapper::around(node, NameRows) } else { node }
}

/// Names the file and row of a malformed sample that the node below meets.
#[derive(Debug)]
pub(super) struct NameRows;

impl Behaviour for NameRows {
    const NAME: &str = "LocateExec";

    fn describe(&self) -> String {
        "names=file and row".into()
    }

    fn fresh(&self) -> Self {
        Self
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let node = Arc::clone(input);
        let batches = input.execute(partition, context)?.map_err(move |error| {
            let place = feeding_scan(&node).and_then(|scan| scan.place(partition));
            match Failure::of(&error).and_then(|failure| Some((failure.row?, &failure.error))).zip(place) {
                Some(((_, cause), place)) if sees_some_rows(&node) => place.blame(cause),
                Some(((row, cause), place)) => place.row(row).blame(cause),
                None => error,
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)))
    }
}

/// Whether a function in the node may be given only a selection of a batch's rows, and so count them differently.
fn sees_some_rows(node: &Arc<dyn ExecutionPlan>) -> bool {
    let filtered = node
        .downcast_ref::<AggregateExec>()
        .is_some_and(|aggregate| aggregate.filter_expr().iter().any(Option::is_some));
    let conditional = has_expression(node, |expr| {
        expr.is::<CaseExpr>()
            || expr.downcast_ref::<BinaryExpr>().is_some_and(|binary| binary.op().is_logic_operator())
    });
    filtered || conditional.unwrap_or(true)
}

/// Whether the last stage of a call of `tensor_agg` leaves its faults to a [`NameGroups`].
pub(super) fn leaves_faults(call: &AggregateFunctionExpr) -> bool {
    call.fun().inner().downcast_ref::<TensorAgg>().is_some_and(TensorAgg::leaves_faults)
}

/// Names the group whose cells make no tensor, and gives the tensors of all others.
#[derive(Debug, Clone)]
pub(super) struct NameGroups {
    /// How many columns are the group's key.
    pub keys: usize,
    /// The columns of `tensor_agg`.
    pub columns: Vec<usize>,
}

impl NameGroups {
    fn check(&self, batch: &RecordBatch, schema: SchemaRef) -> Result<RecordBatch> {
        let mut columns = batch.columns().to_vec();
        for &at in &self.columns {
            let (tensors, faults) = split(batch.column(at));
            if let Some((row, Some(fault))) = faults.as_string::<i32>().iter().find_position(Option::is_some)
            {
                let key = describe_key(&batch.project(&(0..self.keys).collect_vec())?, row);
                let fault: Message = serde_json::from_str(fault).unwrap_or_default();
                return fail(
                    DataFusionError::Execution,
                    fault.after(format!("{} ", format!("the sample {key}").trim_end())),
                );
            }
            columns[at] = Arc::clone(tensors);
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

impl Behaviour for NameGroups {
    const NAME: &str = "LocateExec";

    fn describe(&self) -> String {
        "names=group".into()
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn output(&self, input: &Arc<dyn ExecutionPlan>) -> Rows {
        Rows::Retyped(with_results(&input.schema(), &self.columns))
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (names, schema) = (self.clone(), with_results(&input.schema(), &self.columns));
        let own = Arc::clone(&schema);
        let batches =
            input.execute(partition, context)?.map(move |batch| names.check(&batch?, Arc::clone(&own)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }
}
