//! Saying where a malformed sample is: in which file and row, or under which group key.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use kronfusion_udfs::execution::{RunSlot, TensorAgg, sample_error};

use super::wrapper::{Behaviour, Wrapper};
use crate::table::TensorScanExec;

/// The scan whose batches reach a node one by one and row for row, so that its last is the one at fault.
fn feeding_scan(node: &Arc<dyn ExecutionPlan>) -> Option<&TensorScanExec> {
    let [input] = node.children()[..] else { return None };
    let passes_on = input.is::<ProjectionExec>()
        || input.is::<Wrapper<Rows>>() && input.children()[0].is::<ProjectionExec>();
    input.downcast_ref().or_else(|| feeding_scan(input).filter(|_| passes_on))
}

/// Makes a node name the file and row of a malformed sample, if a scan feeds it.
pub(super) fn wrap(node: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    let streams = node.is::<ProjectionExec>()
        || node.is::<AggregateExec>()
        || node.is::<datafusion::physical_plan::filter::FilterExec>();
    if streams && feeding_scan(&node).is_some() { Wrapper::around(node, Rows) } else { node }
}

/// Names the file and row of a malformed sample that the node below meets.
#[derive(Debug)]
pub struct Rows;

impl Behaviour for Rows {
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
            match sample_error(&error).zip(place) {
                Some(((_, message), place)) if sees_some_rows(&node) => place.blame(message),
                Some(((row, message), place)) => place.row(row).blame(message),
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
    let conditional = super::has_expression(node, |expr| {
        expr.is::<CaseExpr>()
            || expr.downcast_ref::<BinaryExpr>().is_some_and(|binary| binary.op().is_logic_operator())
    });
    filtered || conditional.unwrap_or(true)
}

/// Makes the final stage of an aggregate name the group whose cells make no tensor.
pub(super) fn name_groups(
    node: Arc<dyn ExecutionPlan>,
    aggregate: &AggregateExec,
    slot: &RunSlot,
) -> Arc<dyn ExecutionPlan> {
    let keys = super::key_columns(aggregate);
    let columns = aggregate
        .aggr_expr()
        .iter()
        .positions(|call| call.fun().inner().is::<TensorAgg>())
        .map(|at| keys + at)
        .collect_vec();
    if columns.is_empty() { node } else { Wrapper::around(node, Keys { slot: slot.clone(), keys, columns }) }
}

#[derive(Debug, Clone)]
struct Keys {
    slot: RunSlot,
    keys: usize,
    columns: Vec<usize>,
}

impl Keys {
    fn check(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let run = self.slot.get();
        let Some((row, fault)) =
            self.columns.iter().find_map(|&at| TensorAgg::first_fault(batch.column(at), run.as_ref()?))
        else {
            return Ok(batch);
        };
        let key = crate::frontend::describe_key(&batch.project(&(0..self.keys).collect_vec())?, row);
        exec_err!("{} {fault}", format!("the sample {key}").trim_end())
    }
}

impl Behaviour for Keys {
    const NAME: &str = "LocateExec";

    fn describe(&self) -> String {
        "names=group".into()
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let keys = self.clone();
        let batches = input.execute(partition, context)?.map(move |batch| keys.check(batch?));
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)))
    }
}
