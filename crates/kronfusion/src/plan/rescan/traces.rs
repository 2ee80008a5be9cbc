//! One scan for the partial traces of the unfinished groups of an aggregate.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt64Array};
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
use kronfusion_arrow::stored::Stored;
use kronfusion_core::{GramAccumulator, Grams, Tracer};
use kronfusion_udfs::execution::{Estimator, Run, SampleReader, to_datafusion};

use super::scans::Pending;
use crate::plan::{Behaviour, first_stage};

/// Reads the input of the aggregate below it, in place of that aggregate, and gives a row for each that is wanted.
#[derive(Debug, Clone)]
pub struct Traces {
    /// The [`Tracer`] of an estimate, which of the aggregate's calls it is of, and the key of its group.
    pub wanted: RecordBatch,
}

impl Traces {
    pub(super) fn of(pending: &[Pending]) -> Result<Self> {
        let mut columns = vec![
            Tracer::to_array(&pending.iter().map(|one| Some(one.scans.tracer())).collect_vec()),
            Arc::new(UInt64Array::from_iter_values(pending.iter().map(|one| one.call as u64))),
        ];
        for at in 0..pending[0].key.len() {
            columns.push(concat(&pending.iter().map(|one| one.key[at].as_ref()).collect_vec())?);
        }
        let named = columns.into_iter().enumerate().map(|(at, column)| (at.to_string(), column));
        Ok(Self { wanted: RecordBatch::try_from_iter(named)? })
    }

    fn schema() -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("traces", Grams::data_type(), true)]))
    }

    async fn scan(self, input: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<RecordBatch> {
        let (aggregate, tracers) = (first_stage(&input)?, self.wanted.column(0));
        let tracers = (0..tracers.len()).map(|row| Tracer::from_row(tracers, row)).flatten_ok();
        let tracers: Vec<Tracer> = tracers.try_collect().map_err(to_datafusion)?;
        let partitions = aggregate.input().output_partitioning().partition_count();
        let bytes: usize = tracers.iter().map(|tracer| GramAccumulator::bytes_for(&tracer.shape)).sum();
        let purpose = || format!("scanning again for {} groups whose samples do not fit", tracers.len());
        let job = Arc::new(Run::new(&context)).job();
        let _lease = job.require(bytes * partitions, purpose).map_err(to_datafusion)?;

        let mut totals: Vec<_> =
            tracers.into_iter().map(Tracer::accumulator).try_collect().map_err(to_datafusion)?;
        let (router, mut tasks) = (Arc::new(Router::new(aggregate, &self.wanted)?), JoinSet::new());
        for partition in 0..partitions {
            let mut batches = aggregate.input().execute(partition, Arc::clone(&context))?;
            let (router, mut traces) = (Arc::clone(&router), totals.clone());
            tasks.spawn(async move {
                while let Some(batch) = batches.try_next().await? {
                    router.route(&batch, &mut traces)?;
                }
                Ok::<_, DataFusionError>(traces)
            });
        }
        while let Some(traces) = tasks.join_next().await {
            let traces = traces.map_err(|error| DataFusionError::ExecutionJoin(error.into()))??;
            for (total, part) in totals.iter_mut().zip(traces) {
                part.state()
                    .and_then(|state| state.map_or(Ok(()), |state| total.merge(state)))
                    .map_err(to_datafusion)?;
            }
        }
        let states: Vec<_> =
            totals.into_iter().map(GramAccumulator::state).try_collect().map_err(to_datafusion)?;
        Ok(RecordBatch::try_new(Self::schema(), vec![Grams::to_array(&states)])?)
    }
}

impl Behaviour for Traces {
    const NAME: &str = "PartialTracesExec";

    fn describe(&self) -> String {
        format!("groups={}", self.wanted.num_rows())
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn output(&self, _: &Arc<dyn ExecutionPlan>) -> Option<SchemaRef> {
        Some(Self::schema())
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
    calls: Vec<Call>,
}

struct Call {
    samples: Arc<dyn PhysicalExpr>,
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
            let (call, schema) = (&aggregate.aggr_expr()[at], aggregate.input().schema());
            let (exprs, estimator) = (call.expressions(), call.fun().inner().downcast_ref::<Estimator>());
            let fields: Vec<_> = exprs.iter().map(|expr| expr.return_field(&schema)).try_collect()?;
            let reader = estimator
                .ok_or_else(|| internal_datafusion_err!("the stages of an aggregate differ"))?
                .reader(&exprs, &fields)?;
            let key = |place: usize| (keys.get(place).cloned().unwrap_or_default(), place);
            Ok(Call {
                samples: Arc::clone(&exprs[0]),
                filter: aggregate.filter_expr()[at].clone(),
                reader,
                groups: places.into_iter().map(key).collect(),
            })
        };
        let places = (0..calls.len()).into_group_map_by(|&place| calls.value(place) as usize);
        let calls = places.into_iter().map(call).collect::<Result<_>>()?;
        Ok(Self { group_by: aggregate.group_expr().clone(), converter, calls })
    }

    fn route(&self, batch: &RecordBatch, traces: &mut [GramAccumulator]) -> Result<()> {
        for call in &self.calls {
            let batch = match &call.filter {
                Some(filter) => filter_record_batch(
                    batch,
                    filter.evaluate(batch)?.into_array(batch.num_rows())?.as_boolean(),
                )?,
                None => batch.clone(),
            };
            let samples = call.samples.evaluate(&batch)?.into_array(batch.num_rows())?;
            let mut read = |places: &[usize], wanted: Option<&BooleanArray>, only: usize| {
                call.reader.read(&samples, places, wanted, |place, _, samples| {
                    Ok(traces[place + only].push(samples)?)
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
