//! One further pass over the input of an aggregate, for its unfinished groups.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, LargeBinaryArray, RecordBatch, UInt64Array,
};
use datafusion::arrow::compute::{concat, filter_record_batch};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef, UInt64Type};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::internal_datafusion_err;
use datafusion::common::runtime::JoinSet;
use datafusion::common::utils::normalize_float_zero;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, PhysicalGroupBy, evaluate_group_by};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{TryStreamExt, stream};
use itertools::Itertools;
use kronfusion_arrow::stored::{read_state, states};
use kronfusion_core::{Accumulator, Request};
use kronfusion_udfs::execution::{Found, OrFail, Run, SampleReader};

use crate::plan::calls::{aggregation, first_stage};
use crate::plan::wrapper::{Behaviour, Rows};

/// Whose samples a request is for.
pub(super) struct Wanted {
    /// Which of the aggregate's calls.
    pub call: usize,
    /// The key of the group, as one row.
    pub key: Vec<ArrayRef>,
}

/// Reads the input of the aggregate below it, in place of that aggregate, and gives the state of each request.
#[derive(Debug, Clone)]
pub struct Pass {
    /// Each request, which of the aggregate's calls it is of, and the key of its group.
    pub wanted: RecordBatch,
}

impl Pass {
    pub(super) fn of(requests: &[(Wanted, Request)]) -> Result<Self> {
        let encoded: Vec<_> = requests.iter().map(|(_, request)| request.encode()).try_collect().or_fail()?;
        let mut columns: Vec<ArrayRef> = vec![
            Arc::new(LargeBinaryArray::from_iter_values(encoded)),
            Arc::new(UInt64Array::from_iter_values(requests.iter().map(|(wanted, _)| wanted.call as u64))),
        ];
        for at in 0..requests[0].0.key.len() {
            columns.push(concat(&requests.iter().map(|(wanted, _)| wanted.key[at].as_ref()).collect_vec())?);
        }
        let named = columns.into_iter().enumerate().map(|(at, column)| (at.to_string(), column));
        Ok(Self { wanted: RecordBatch::try_from_iter(named)? })
    }

    /// Adds a batch that this node gave, anywhere and for any of the rows, to the accumulator of each request.
    pub(super) fn merge(batch: &RecordBatch, totals: &mut [Accumulator]) -> Result<()> {
        for (row, total) in totals.iter_mut().enumerate() {
            read_state(batch.column(0), row)
                .or_fail()?
                .map_or(Ok(()), |state| total.merge(state))
                .or_fail()?;
        }
        Ok(())
    }

    fn schema() -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("state", states(&[]).data_type().clone(), true)]))
    }

    async fn scan(self, input: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<RecordBatch> {
        let (aggregate, requests) = (first_stage(&input)?, self.wanted.column(0).as_binary::<i64>());
        let requests: Vec<_> = requests.iter().flatten().map(Request::decode).try_collect().or_fail()?;
        let partitions = aggregate.input().output_partitioning().partition_count();
        let bytes: usize = requests.iter().map(Request::state_bytes).sum();
        let purpose = || format!("scanning again for {} groups whose samples do not fit", requests.len());
        let job = Arc::new(Run::new(&context)).job();
        let _lease = job.require(bytes * partitions, purpose).or_fail()?;

        let mut totals = requests.iter().map(|request| request.accumulator(&job)).collect_vec();
        let (router, mut tasks) = (Arc::new(Router::new(aggregate, &self.wanted)?), JoinSet::new());
        for partition in 0..partitions {
            let mut batches = aggregate.input().execute(partition, Arc::clone(&context))?;
            let (router, mut parts) = (Arc::clone(&router), totals.clone());
            tasks.spawn(async move {
                while let Some(batch) = batches.try_next().await? {
                    router.route(&batch, &mut parts)?;
                }
                Ok::<_, DataFusionError>(parts)
            });
        }
        while let Some(parts) = tasks.join_next().await {
            let parts = parts.map_err(|error| DataFusionError::ExecutionJoin(error.into()))??;
            totals
                .iter_mut()
                .zip(parts)
                .try_for_each(|(total, part)| total.merge(part.state()?))
                .or_fail()?;
        }
        let totals: Vec<_> =
            totals.into_iter().map(|total| total.state().map(Some)).try_collect().or_fail()?;
        Ok(RecordBatch::try_new(Self::schema(), vec![states(&totals)])?)
    }
}

impl Behaviour for Pass {
    const NAME: &str = "PassExec";

    fn describe(&self) -> String {
        format!("groups={}", self.wanted.num_rows())
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn output(&self, _: &Arc<dyn ExecutionPlan>) -> Rows {
        Rows::Gathered(Self::schema())
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batch = stream::once(self.clone().scan(Arc::clone(input), context));
        Ok(Box::pin(RecordBatchStreamAdapter::new(Self::schema(), batch)))
    }
}

/// Sends each row to the estimate of its group.
struct Router {
    group_by: PhysicalGroupBy,
    converter: RowConverter,
    calls: Vec<Route>,
}

/// The rows of one call of the aggregate.
struct Route {
    arguments: Vec<Arc<dyn PhysicalExpr>>,
    filter: Option<Arc<dyn PhysicalExpr>>,
    reader: SampleReader,
    /// The row among those wanted of each key, in Arrow's row format.
    groups: HashMap<Vec<u8>, usize>,
}

impl Router {
    fn new(aggregate: &AggregateExec, wanted: &RecordBatch) -> Result<Self> {
        let (calls, keys): (_, &[ArrayRef]) =
            (wanted.column(1).as_primitive::<UInt64Type>(), &wanted.columns()[2..]);
        let converter =
            RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type().clone())).collect())?;
        let keys = converter.convert_columns(keys)?.iter().map(|key| key.data().to_vec()).collect_vec();
        let call = |(at, places): (usize, Vec<usize>)| {
            let call = &aggregate.aggr_expr()[at];
            let reader = aggregation(aggregate, call, None)?.reader;
            let reader =
                reader.ok_or_else(|| internal_datafusion_err!("statistics cannot be scanned again"))?;
            let key = |place: usize| (keys.get(place).cloned().unwrap_or_default(), place);
            Ok(Route {
                arguments: call.expressions(),
                filter: aggregate.filter_expr()[at].clone(),
                reader,
                groups: places.into_iter().map(key).collect(),
            })
        };
        let places = (0..calls.len()).into_group_map_by(|&place| calls.value(place) as usize);
        let calls = places.into_iter().map(call).collect::<Result<_>>()?;
        Ok(Self { group_by: aggregate.group_expr().clone(), converter, calls })
    }

    fn route(&self, batch: &RecordBatch, passes: &mut [Accumulator]) -> Result<()> {
        for call in &self.calls {
            let batch = match &call.filter {
                Some(filter) => filter_record_batch(
                    batch,
                    filter.evaluate(batch)?.into_array(batch.num_rows())?.as_boolean(),
                )?,
                None => batch.clone(),
            };
            let argument = |at: usize| call.arguments[at].evaluate(&batch)?.into_array(batch.num_rows());
            let mut read = |places: &[usize], wanted: Option<&BooleanArray>, only: usize| {
                call.reader.read(&argument, places, wanted, |place, found| match found {
                    Found::Complete(run) => passes[place + only].push(&run.samples),
                    Found::Incomplete(_) | Found::Shapeless => Ok(()),
                })
            };
            if let Some(&only) = call.groups.get(&[][..]) {
                read(&[], None, only)?;
                continue;
            }
            // There is one set of keys for each grouping set.
            for keys in evaluate_group_by(&self.group_by, &batch)? {
                // GROUP BY takes −0.0 for 0.0.
                let keys = keys.iter().map(normalize_float_zero).collect_vec();
                let places = self
                    .converter
                    .convert_columns(&keys)?
                    .iter()
                    .map(|key| call.groups.get(key.data()).copied())
                    .collect_vec();
                let wanted: BooleanArray = places.iter().map(|place| Some(place.is_some())).collect();
                read(&places.iter().map(|place| place.unwrap_or(0)).collect_vec(), Some(&wanted), 0)?;
            }
        }
        Ok(())
    }
}
