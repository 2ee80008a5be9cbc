//! The scans themselves: the partial traces of each unfinished group, from the input of its aggregate.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{exec_err, internal_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::{AggregateExec, PhysicalGroupBy, evaluate_group_by};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::TryStreamExt;
use itertools::Itertools;
use kronfusion_core::{Fit, GramAccumulator, Job, Scans, Stage};
use kronfusion_udfs::execution::{Estimator, SampleReader};
use kronfusion_udfs::to_datafusion;

/// An estimate that needs more scans.
pub(super) struct Pending {
    /// Which of the aggregate's calls it is of, and the key of its group as one row.
    pub call: usize,
    pub key: Vec<ArrayRef>,
    pub scans: Box<Scans>,
}

/// Scans until every estimate is done. The fits are in the order of `pending`.
pub(super) async fn finish(
    aggregate: &AggregateExec,
    pending: Vec<Pending>,
    context: &Arc<TaskContext>,
    job: &Job,
) -> Result<Vec<Fit>> {
    refuse_volatile(aggregate)?;
    let (mut pending, mut done) = (pending.into_iter().enumerate().collect_vec(), Vec::new());
    while !pending.is_empty() {
        let input = reset_plan_states(Arc::clone(aggregate.input()))?;
        let (partitions, shapes) =
            (input.output_partitioning().partition_count(), pending.iter().map(|(_, one)| one.scans.shape()));
        let bytes = shapes.map(GramAccumulator::bytes_for).sum::<usize>() * partitions;
        let purpose = || format!("scanning again for {} groups whose samples do not fit", pending.len());
        let _lease = job.require(bytes, purpose).map_err(to_datafusion)?;

        let (places, waiting): (Vec<_>, Vec<_>) = pending.into_iter().unzip();
        let router = Arc::new(Router::new(aggregate, waiting)?);
        let mut tasks = JoinSet::new();
        for partition in 0..partitions {
            let (mut batches, router) = (input.execute(partition, Arc::clone(context))?, Arc::clone(&router));
            tasks.spawn(async move {
                let mut traces = router.accumulators()?;
                while let Some(batch) = batches.try_next().await? {
                    router.route(&batch, &mut traces)?;
                }
                Ok::<_, DataFusionError>(traces)
            });
        }
        let mut totals = router.accumulators()?;
        while let Some(traces) = tasks.join_next().await {
            for (total, part) in totals.iter_mut().zip(traces.map_err(failed_task)??) {
                part.state()
                    .and_then(|state| state.map_or(Ok(()), |state| total.merge(state)))
                    .map_err(to_datafusion)?;
            }
        }

        let waiting = Arc::into_inner(router)
            .ok_or_else(|| internal_datafusion_err!("a scan is still running"))?
            .pending;
        let job = job.clone();
        let advance = move |(Pending { call, key, scans }, total): (Pending, _)| {
            Ok((call, key, scans.advance(total, &job)?))
        };
        let stages = SpawnedTask::spawn_blocking(move || {
            waiting.into_iter().zip(totals).map(advance).collect::<kronfusion_core::Result<Vec<_>>>()
        });
        pending = Vec::new();
        for (place, (call, key, stage)) in
            places.into_iter().zip(stages.await.map_err(failed_task)?.map_err(to_datafusion)?)
        {
            match stage {
                Stage::Done(fit) => done.push((place, *fit)),
                Stage::Scan(scans) => pending.push((place, Pending { call, key, scans })),
            }
        }
    }
    Ok(done.into_iter().sorted_by_key(|(place, _)| *place).map(|(_, fit)| fit).collect())
}

fn failed_task(error: tokio::task::JoinError) -> DataFusionError {
    DataFusionError::ExecutionJoin(error.into())
}

fn refuse_volatile(aggregate: &AggregateExec) -> Result<()> {
    let volatile = |node: &dyn ExecutionPlan| {
        let found = node.apply_expressions(&mut |expr| {
            Ok(if is_volatile(expr) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })?;
        Ok::<_, DataFusionError>(found == TreeNodeRecursion::Stop)
    };
    if volatile(aggregate)? || aggregate.input().exists(|node| volatile(node.as_ref()))? {
        return exec_err!(
            "the samples do not fit in memory and must be scanned again, but a volatile function such as random() \
             would give other rows each time; COPY the rows to a file first, or raise the memory limit"
        );
    }
    Ok(())
}

/// Sends each row to the estimate of its group.
struct Router {
    pending: Vec<Pending>,
    group_by: PhysicalGroupBy,
    converter: RowConverter,
    calls: Vec<Call>,
}

struct Call {
    samples: Arc<dyn PhysicalExpr>,
    filter: Option<Arc<dyn PhysicalExpr>>,
    reader: SampleReader,
    /// The place in `pending` of each key, in Arrow's row format.
    groups: HashMap<Vec<u8>, usize>,
}

impl Router {
    fn new(aggregate: &AggregateExec, pending: Vec<Pending>) -> Result<Self> {
        let converter = RowConverter::new(
            pending[0].key.iter().map(|key| SortField::new(key.data_type().clone())).collect(),
        )?;
        let call = |(at, places): (usize, Vec<usize>)| {
            let (call, schema) = (&aggregate.aggr_expr()[at], aggregate.input().schema());
            let (exprs, estimator) = (call.expressions(), call.fun().inner().downcast_ref::<Estimator>());
            let fields: Vec<_> = exprs.iter().map(|expr| expr.return_field(&schema)).try_collect()?;
            let reader = estimator
                .ok_or_else(|| internal_datafusion_err!("the stages of an aggregate differ"))?
                .reader(&exprs, &fields)?;
            let key = |place: usize| {
                Ok((
                    converter
                        .convert_columns(&pending[place].key)?
                        .iter()
                        .flat_map(|row| row.data())
                        .copied()
                        .collect(),
                    place,
                ))
            };
            let groups = places.into_iter().map(key).collect::<Result<_>>()?;
            Ok(Call {
                samples: Arc::clone(&exprs[0]),
                filter: aggregate.filter_expr()[at].clone(),
                reader,
                groups,
            })
        };
        let calls = (0..pending.len())
            .into_group_map_by(|&place| pending[place].call)
            .into_iter()
            .map(call)
            .collect::<Result<_>>()?;
        Ok(Self { pending, group_by: aggregate.group_expr().clone(), converter, calls })
    }

    fn accumulators(&self) -> Result<Vec<GramAccumulator>> {
        self.pending.iter().map(|pending| pending.scans.accumulator().map_err(to_datafusion)).collect()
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
