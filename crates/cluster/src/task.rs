//! The one plan node that datafusion-distributed carries to a worker.
//!
//! The stage inside it stays bytes until it runs. Decoding it needs the footers of its files, and a worker
//! keeps the plan of a task for some time after the task has ended.

use parking_lot::Mutex;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use datafusion::arrow::buffer::{Buffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{exec_datafusion_err, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use kronfusion::execution::{Behaviour, Wrapper};
use prost::Message;

use crate::codec;

/// The metrics that a task has once it has given its last batch: the batches, and the stored bytes behind them.
pub const BATCHES_SENT: &str = "batches_sent";
pub const BYTES_READ: &str = "bytes_read";

/// What a worker is asked to do.
#[derive(Clone, Message)]
pub struct Order {
    /// The stage, which is the same for all workers.
    #[prost(bytes = "bytes", tag = 1)]
    pub stage: Bytes,
    /// This worker's share of each of its scans, as JSON.
    #[prost(string, tag = 2)]
    pub shares: String,
    /// Their part of all the stored bytes.
    #[prost(double, tag = 3)]
    pub fraction: f64,
    /// The driver's settings that can change a result.
    #[prost(map = "string, string", tag = 4)]
    pub settings: HashMap<String, String>,
}

/// The settings of a session that can change what a stage computes.
pub const SETTINGS: [&str; 2] = ["datafusion.execution.time_zone", "datafusion.execution.enable_ansi_mode"];

/// Gives the result of an order, and adds to the metrics.
pub type Runner = Arc<dyn Fn(Order, ExecutionPlanMetricsSet) -> SendableRecordBatchStream + Send + Sync>;

/// The schema of what a task gives: a row for each batch of its stage, as an Arrow stream.
///
/// arrow-flight 59 would announce a `LargeList` as a `List`, and so garble the statistics.
pub fn sealed_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("batch", DataType::LargeBinary, false)]))
}

pub fn seal(batch: &RecordBatch) -> Result<RecordBatch> {
    let bytes = codec::encode_batch(batch)?;
    let sealed =
        LargeBinaryArray::try_new(OffsetBuffer::from_lengths([bytes.len()]), Buffer::from_vec(bytes), None)?;
    Ok(RecordBatch::try_new(sealed_schema(), vec![Arc::new(sealed)])?)
}

pub fn unseal(sealed: &RecordBatch) -> Vec<Result<RecordBatch>> {
    sealed.column(0).as_binary::<i64>().iter().flatten().map(codec::decode_batch).collect()
}

/// Carries out an [`Order`].
#[derive(Clone)]
pub struct Task {
    order: Arc<Mutex<Option<Order>>>,
    /// `None` on the driver.
    runner: Option<Runner>,
    metrics: ExecutionPlanMetricsSet,
}

impl Task {
    pub fn node(order: Order, runner: Option<Runner>) -> Arc<dyn ExecutionPlan> {
        let task = Self { order: Arc::new(Mutex::new(Some(order))), runner, metrics: Default::default() };
        Wrapper::around(Arc::new(EmptyExec::new(sealed_schema())), task)
    }

    fn take_order(&self) -> Result<Order> {
        let order = self.order.lock().take();
        order.ok_or_else(|| exec_datafusion_err!("a task runs only once"))
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAME)
    }
}

impl Behaviour for Task {
    const NAME: &str = "WorkerTaskExec";

    fn describe(&self) -> String {
        String::new()
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        _: &Arc<dyn ExecutionPlan>,
        _: usize,
        _: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(runner) = &self.runner else { return internal_err!("a task runs only on a worker") };
        Ok(runner(self.take_order()?, self.metrics.clone()))
    }
}

/// Encodes a [`Task`], and on a worker decodes it.
pub struct TaskCodec(pub Option<Runner>);

impl fmt::Debug for TaskCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TaskCodec")
    }
}

impl PhysicalExtensionCodec for TaskCodec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(task) = node.downcast_ref::<Wrapper<Task>>() else {
            return internal_err!("{} is no task", node.name());
        };
        *bytes = task.behaviour.take_order()?.encode_to_vec();
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let order = Order::decode(bytes).map_err(|_| exec_datafusion_err!("a task is malformed"))?;
        Ok(Task::node(order, self.0.clone()))
    }
}
