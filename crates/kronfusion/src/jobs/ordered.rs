//! Putting numbered rows back in order.
//!
//! Most batches are runs of consecutive rows, which only have to wait their turn. That takes half the time of a job that sorts
//! small results, and lets them be written while later ones are computed. What is not like that goes to a sort, which can spill.

use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{SchemaRef, UInt64Type};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use kronfusion_udfs::execution::pool_size;
use parking_lot::Mutex;

use crate::table::ROW_NUMBER;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Waiting batches take at most this part of the memory, which leaves the scan and a sort theirs.
const SHARE: usize = 16;

/// The rows in the order of their [`ROW_NUMBER`].
pub(super) fn in_row_order(
    rows: SendableRecordBatchStream,
    context: Arc<TaskContext>,
) -> SendableRecordBatchStream {
    let (schema, input) = (rows.schema(), rows.fuse().boxed());
    let turns = Turns { input, waiting: BTreeMap::new(), bytes: 0, next: Some(0), context };
    let batches = stream::try_unfold(turns, |mut turns| async move {
        Ok(turns.advance().await?.map(|batch| (batch, turns)))
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, batches))
}

struct Turns {
    input: Batches,
    /// By the number of their first row.
    waiting: BTreeMap<u64, RecordBatch>,
    bytes: usize,
    /// The row whose turn it is, or `None` once the input is sorted.
    next: Option<u64>,
    context: Arc<TaskContext>,
}

impl Turns {
    async fn advance(&mut self) -> Result<Option<RecordBatch>> {
        while let Some(next) = self.next {
            if let Some(batch) = self.waiting.remove(&next) {
                self.next = Some(next + batch.num_rows() as u64);
                self.bytes -= batch.get_array_memory_size();
                return Ok(Some(batch));
            }
            let Some(batch) = self.input.try_next().await? else {
                return Ok(self.waiting.pop_first().map(|(_, batch)| batch));
            };
            let numbers = batch[ROW_NUMBER].as_primitive::<UInt64Type>().values();
            let Some(&first) = numbers.first() else { continue };
            let (is_run, schema) = (numbers.iter().zip(first..).all(|(&a, b)| a == b), batch.schema());
            self.bytes += batch.get_array_memory_size();
            self.waiting.insert(first, batch);
            if !is_run || self.bytes > pool_size(&self.context.runtime_env()) / SHARE {
                self.sort_the_rest(schema)?;
            }
        }
        self.input.try_next().await
    }

    fn sort_the_rest(&mut self, schema: SchemaRef) -> Result<()> {
        let waiting = stream::iter(take(&mut self.waiting).into_values().map(Ok));
        let batches = Mutex::new(waiting.chain(replace(&mut self.input, stream::empty().boxed())).boxed());
        let order = PhysicalSortExpr::new_default(col(ROW_NUMBER, &schema)?);
        let rest = Arc::new(Rest { schema: Arc::clone(&schema), batches });
        let rest = StreamingTableExec::try_new(schema, vec![rest], None, [], false, None)?;
        self.input =
            SortExec::new([order].into(), Arc::new(rest)).execute(0, Arc::clone(&self.context))?.boxed();
        self.next = None;
        Ok(())
    }
}

/// A stream that has begun, as the input of a plan that runs once.
struct Rest {
    schema: SchemaRef,
    batches: Mutex<Batches>,
}

impl std::fmt::Debug for Rest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Rest")
    }
}

impl PartitionStream for Rest {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = replace(&mut *self.batches.lock(), stream::empty().boxed());
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{ArrayRef, UInt64Array};
    use itertools::Itertools;

    use super::*;

    #[tokio::test]
    async fn runs_gaps_and_scattered_rows_all_come_out_in_order() {
        let cases: [&[&[u64]]; 3] = [
            &[&[4, 5], &[], &[0, 1], &[6], &[2, 3]],
            &[&[7, 8], &[0, 1], &[4, 5]],
            &[&[0, 1], &[8, 9], &[2, 7, 3], &[5, 6]],
        ];
        for case in cases {
            let batch = |numbers: &&[u64]| {
                let numbers = Arc::new(UInt64Array::from(numbers.to_vec())) as ArrayRef;
                RecordBatch::try_from_iter([(ROW_NUMBER, numbers)]).unwrap()
            };
            let batches = stream::iter(case.iter().map(batch).map(Ok).collect_vec());
            let rows = Box::pin(RecordBatchStreamAdapter::new(batch(&case[0]).schema(), batches));
            let ordered: Vec<_> = in_row_order(rows, Arc::default()).try_collect().await.unwrap();
            let numbers =
                ordered.iter().flat_map(|batch| batch.column(0).as_primitive::<UInt64Type>().values());
            assert_eq!(numbers.collect_vec(), case.iter().copied().flatten().sorted().collect_vec());
        }
    }
}
