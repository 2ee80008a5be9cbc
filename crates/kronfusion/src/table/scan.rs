//! The plan node that reads a [`ParquetTable`](super::ParquetTable).

use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs,
};
use datafusion::prelude::SessionConfig;
use futures::stream::{self, BoxStream};
use itertools::Itertools;
use kronfusion_arrow::pages::Selection;
use serde::{Deserialize, Serialize};

use super::cursor::{Cursor, Place, Reading, Work};
use super::part::Part;
use super::prune::prune;
use super::queue::Queue;
use super::schema::numbered;
use super::share::{Share, Supply};
use crate::store::Admit;

/// The bytes of a batch, unless one row is larger. It should still be in cache when it is accumulated.
const BATCH_BYTES: usize = 1 << 20;
/// A batch of many columns may be this large, so that each column has enough rows to pay for its array.
const WIDE_BATCH_BYTES: usize = 16 << 20;

/// How many rows make a batch. The kernels take up to sixteen samples together.
pub fn batch_rows(columns: usize, row_bytes: usize) -> usize {
    match (columns << 14).clamp(BATCH_BYTES, WIDE_BATCH_BYTES) / row_bytes.max(1) {
        rows @ 8.. => (rows + 8) / 16 * 16,
        rows => rows.max(1),
    }
}

/// Some row groups of a file, ascending.
#[derive(Debug)]
pub(super) struct FileScan {
    pub part: Part,
    pub row_groups: Vec<usize>,
    /// The rows of the table before the file.
    pub rows_before: usize,
}

/// The row groups to read of some files.
pub(super) fn works(files: &[FileScan], reading: &Reading, batch_size: usize) -> Result<Vec<Arc<Work>>> {
    let mut works = Vec::new();
    for FileScan { part, row_groups: kept, rows_before } in files {
        let (columns, origins) = reading.origins(part)?;
        let (mut file_rows, mut table_rows) = (0, *rows_before);
        for row_group in 0..part.metadata.metadata().num_row_groups() {
            let selection =
                Selection { metadata: part.metadata.clone(), row_group, columns: Arc::clone(&columns) };
            let (rows, rows_before) = (selection.rows(), (file_rows, table_rows));
            (file_rows, table_rows) = (file_rows + rows, table_rows + rows);
            if rows == 0 || kept.binary_search(&row_group).is_err() {
                continue;
            }
            works.push(Arc::new(Work {
                object: part.object.clone(),
                partitions: Arc::clone(&part.partitions),
                stored_bytes: selection.chunks().map(|(_, chunk)| chunk.compressed_size() as u64).sum(),
                batch_rows: batch_rows(columns.len(), selection.row_bytes()).min(batch_size),
                selection,
                origins: Arc::clone(&origins),
                rows_before,
            }));
        }
    }
    Ok(works)
}

/// What a scan must know of its row groups before it has any of them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Sizes {
    /// The fewest rows that fill a batch.
    batch_rows: Option<usize>,
    /// The most bytes that a partition holds while it decodes.
    pub(super) decoding: usize,
    /// The stored bytes that are not on a local disk.
    pub(super) remote: u64,
}

impl Sizes {
    fn of(works: &[Arc<Work>]) -> Self {
        /// A stored page, a decoded one and a dictionary, at the megabyte that writers give each.
        const PAGES: usize = 3 << 20;
        let decoding = |work: &Arc<Work>| {
            let pages =
                work.selection.chunks().map(|(_, chunk)| (chunk.uncompressed_size() as usize).min(PAGES));
            work.batch_rows.saturating_mul(work.selection.row_bytes()).saturating_add(pages.sum())
        };
        Self {
            batch_rows: works.iter().map(|work| work.batch_rows).min(),
            decoding: works.iter().map(decoding).max().unwrap_or(0),
            remote: works.iter().filter(|work| !work.object.is_local()).map(|work| work.stored_bytes).sum(),
        }
    }
}

/// Reads row groups in batches that are capped in bytes. Its partitions take their work from one queue.
#[derive(Clone)]
pub struct TensorScanExec {
    name: String,
    pub(super) works: Arc<[Arc<Work>]>,
    /// Where further row groups come from, on a worker.
    supply: Option<Arc<Supply>>,
    sizes: Sizes,
    pruned: usize,
    reading: Arc<Reading>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    queue: Arc<Mutex<Option<Arc<Queue>>>>,
}

impl TensorScanExec {
    /// A scan of the row groups that the filter does not rule out.
    pub(super) fn new(name: &str, parts: &[Part], reading: Reading, config: &SessionConfig) -> Result<Self> {
        let (mut files, mut rows_before) = (Vec::new(), 0);
        for part in parts {
            let row_groups = prune(part, &reading)?;
            files.push(FileScan { part: part.clone(), row_groups, rows_before });
            rows_before += part.rows();
        }
        let works = works(&files, &reading, config.batch_size())?;
        let stored = parts.iter().flat_map(|part| part.metadata.metadata().row_groups());
        let pruned = stored.filter(|row_group| row_group.num_rows() > 0).count() - works.len();
        // A small table is one partition, unless the session asks for every file to be split.
        let rows: usize = works.iter().map(|work| work.selection.rows()).sum();
        let small = works.iter().all(|work| rows <= work.batch_rows);
        let whole = small && config.options().optimizer.repartition_file_min_size > 0;
        let scan =
            Self::empty(reading, Sizes::of(&works), if whole { 1 } else { config.target_partitions() })?;
        Ok(Self { name: name.into(), works: works.into(), pruned, ..scan })
    }

    /// A scan that has no row groups yet.
    pub fn empty(reading: Reading, sizes: Sizes, partitions: usize) -> Result<Self> {
        let (properties, reading) = (properties(&reading, partitions)?, Arc::new(reading));
        let (name, works, supply, pruned, metrics, queue) = Default::default();
        Ok(Self { name, works, supply, sizes, pruned, reading, properties, metrics, queue })
    }

    /// The same scan of the shares that it takes from a stream as it needs them. It can run once.
    pub fn supplied(
        &self,
        shares: BoxStream<'static, Result<Share>>,
        stores: (Arc<RuntimeEnv>, Admit),
        config: &SessionConfig,
    ) -> Self {
        let supply =
            Some(Arc::new(Supply::start(shares, stores, Arc::clone(&self.reading), config.batch_size())));
        // One partition is in the order of the files. Any other number is that of the driver's threads.
        let threads =
            if self.properties.partitioning.partition_count() == 1 { 1 } else { config.target_partitions() };
        let properties =
            self.properties.as_ref().clone().with_partitioning(Partitioning::UnknownPartitioning(threads));
        Self { supply, properties: Arc::new(properties), ..self.clone() }
    }

    /// What it knows of its row groups as a whole.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// The same scan as one partition, in the order of the files.
    pub(crate) fn in_order(&self) -> Self {
        let properties =
            self.properties.as_ref().clone().with_partitioning(Partitioning::UnknownPartitioning(1));
        Self { properties: Arc::new(properties), queue: Arc::default(), ..self.clone() }
    }

    /// The same scan with the number of each row as one more column, unless it reads that already.
    pub(crate) fn with_row_numbers(&self) -> Result<Option<Self>> {
        let Reading { schema, filter, output, row_numbers: None } = &*self.reading else { return Ok(None) };
        let (last, filter) = (schema.fields().len(), filter.clone());
        let reading = Reading {
            schema: numbered(schema),
            filter,
            output: [output, &[last][..]].concat(),
            row_numbers: Some(last),
        };
        let properties = properties(&reading, self.properties.partitioning.partition_count())?;
        Ok(Some(Self { reading: Arc::new(reading), properties, queue: Arc::default(), ..self.clone() }))
    }

    /// The columns of its files, whether or not it reads them.
    pub fn stored_schemas(&self) -> impl Iterator<Item = &SchemaRef> {
        self.works.iter().map(|work| work.selection.metadata.schema()).dedup_by(|a, b| Arc::ptr_eq(a, b))
    }

    /// What it does with each batch.
    pub fn reading(&self) -> &Reading {
        &self.reading
    }

    /// The fewest rows that fill a batch, which operators above should not exceed by much.
    pub(crate) fn batch_rows(&self) -> Option<usize> {
        self.sizes.batch_rows
    }

    fn queue(&self) -> Option<Arc<Queue>> {
        self.queue.lock().clone()
    }

    /// Where the last batch of a partition came from.
    pub(crate) fn place(&self, partition: usize) -> Option<Place> {
        self.queue()?.place(partition)
    }

    /// Which file has which shape, where they were seen to differ.
    pub(crate) fn differing_shapes(&self) -> Vec<String> {
        self.queue().map(|queue| queue.differing_shapes()).unwrap_or_default()
    }

    /// The queue of this execution. A partition that is executed again begins the next.
    fn join(&self, partition: usize, context: &TaskContext) -> Arc<Queue> {
        let mut current = self.queue.lock();
        let queue = current.take().filter(|queue| queue.join(partition)).unwrap_or_else(|| {
            let partitions = self.properties.partitioning.partition_count();
            let queue = Queue::new(&self.works, self.supply.clone(), self.sizes, partitions, context);
            queue.join(partition);
            Arc::new(queue)
        });
        Arc::clone(current.insert(queue))
    }
}

fn properties(reading: &Reading, partitions: usize) -> Result<Arc<PlanProperties>> {
    let columns = EquivalenceProperties::new(Arc::new(reading.schema.project(&reading.output)?));
    let partitions = Partitioning::UnknownPartitioning(partitions);
    let properties =
        PlanProperties::new(columns, partitions, EmissionType::Incremental, Boundedness::Bounded);
    Ok(Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)))
}

impl fmt::Debug for TensorScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for TensorScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, separator) =
            if format == DisplayFormatType::TreeRender { ("", "\n") } else { ("TensorScanExec: ", ", ") };
        let columns =
            self.properties.eq_properties.schema().fields().iter().map(|field| field.name()).join(", ");
        let facts = [
            format!("input={}", self.name),
            format!("columns=[{columns}]"),
            format!("row_groups={}", self.works.len()),
        ];
        let filter = self
            .reading
            .filter
            .iter()
            .flat_map(|filter| [format!("pruned={}", self.pruned), format!("filter={filter}")]);
        write!(f, "{prefix}{}", facts.into_iter().chain(filter).format(separator))
    }
}

impl ExecutionPlan for TensorScanExec {
    fn name(&self) -> &str {
        "TensorScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.reading.filter.as_ref().map_or(Ok(TreeNodeRecursion::Continue), f)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { queue: Arc::default(), ..Arc::unwrap_or_clone(self) }))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let (rows, bytes) = self
            .works
            .iter()
            .map(|work| (work.selection.rows(), work.stored_bytes as usize))
            .fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        let exact = self.reading.filter.is_none() && args.partition().is_none();
        let num_rows = if exact { Precision::Exact(rows) } else { Precision::Inexact(rows) };
        Ok(Arc::new(Statistics {
            num_rows,
            total_byte_size: Precision::Inexact(bytes),
            ..Statistics::new_unknown(&self.schema())
        }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (queue, reading) = (self.join(partition, &context), Arc::clone(&self.reading));
        let metrics = (
            BaselineMetrics::new(&self.metrics, partition),
            MetricBuilder::new(&self.metrics).counter("bytes_scanned", partition),
        );
        let next = move |mut own: Option<Arc<Cursor>>| {
            let (queue, reading, (baseline, scanned)) =
                (Arc::clone(&queue), Arc::clone(&reading), metrics.clone());
            async move {
                while let Some(cursor) = queue.claim(own.take()).await? {
                    let Some((batch, place)) = cursor.read(&reading).await? else { break };
                    baseline.record_output(batch.num_rows());
                    scanned.add(place.stored_bytes() as usize);
                    queue.record(partition, &batch, place);
                    own = Some(cursor);
                    if batch.num_rows() > 0 {
                        return Ok(Some((batch, own)));
                    }
                    tokio::task::coop::consume_budget().await;
                }
                Ok(None)
            }
        };
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            stream::try_unfold(None, next),
        ))))
    }
}
