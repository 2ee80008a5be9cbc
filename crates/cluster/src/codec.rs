//! Our plan nodes as bytes.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::{exec_datafusion_err, not_impl_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{DistributedCodec, WorkUnitFeed, WorkUnitFeedProto};
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalPlanDecodeContext,
    PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf;
use kronfusion::execution::{Pass, Reading, Sizes, TensorScanExec, Wrapper};
use kronfusion_udfs::execution::{is_tensor_function, planned_function};
use prost::Message;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Plan;
use crate::expressions::Converter;
use crate::feed::{Asks, Fed};
use crate::task::{Order, Task};

/// The head of a node. Its bulk follows it.
#[derive(Serialize, Deserialize)]
enum Node {
    /// A stage follows.
    Task {
        order: Order,
        schema: Vec<u8>,
    },
    /// A condition follows, if there is one.
    Scan {
        feed: Vec<u8>,
        schema: Vec<u8>,
        output: Vec<usize>,
        row_numbers: Option<usize>,
        sizes: Sizes,
        partitions: usize,
    },
    /// The requests follow, as an Arrow stream.
    Pass,
    Asks(u128),
}

pub fn malformed(_: impl Sized) -> DataFusionError {
    exec_datafusion_err!("a stage is malformed")
}

/// The codec of our nodes and functions.
#[derive(Debug)]
pub struct Codec;

impl Codec {
    /// For a whole stage. Ours comes first, as only the first codec of a list is asked about functions.
    pub fn with_engine(config: &SessionConfig) -> impl PhysicalExtensionCodec {
        let engine = DistributedCodec::new_combined_with_user(config);
        ComposedPhysicalExtensionCodec::new(vec![Arc::new(Self), Arc::new(engine)])
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        node: Plan,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let encode =
            |schema: &Schema| protobuf::Schema::try_from(schema).map(|schema| schema.encode_to_vec());
        let mut head = |node: Node| postcard::to_allocvec(&node).map(|head| *bytes = head).map_err(malformed);
        if let Some(Task { order, stage, .. }) =
            node.downcast_ref().map(|node: &Wrapper<Task>| &node.behaviour)
        {
            head(Node::Task { order: order.clone(), schema: encode(&node.schema())? })?;
            bytes.append(&mut stage.lock());
        } else if let Some(fed) = node.downcast_ref::<Wrapper<Fed>>() {
            let (scan, feed) = (Fed::scan(fed)?, fed.behaviour.0.to_proto().id);
            let Reading { schema, filter, output, row_numbers } = scan.reading();
            let (sizes, partitions) = (scan.sizes(), node.properties().partitioning.partition_count());
            let (schema, output, row_numbers) = (encode(schema)?, output.clone(), *row_numbers);
            head(Node::Scan { feed, schema, output, row_numbers, sizes, partitions })?;
            if let Some(filter) = filter {
                bytes.extend(Converter::default().physical_expr_to_proto(filter, self)?.encode_to_vec());
            }
        } else if let Some(Pass { wanted }) = node.downcast_ref().map(|node: &Wrapper<Pass>| &node.behaviour)
        {
            head(Node::Pass)?;
            StreamWriter::try_new(bytes, wanted.schema_ref())?.write(wanted)?;
        } else if let Some(asks) = node.downcast_ref::<Wrapper<Asks>>() {
            head(Node::Asks(asks.behaviour.0.as_u128()))?;
        } else {
            return not_impl_err!("{} cannot run on a worker", node.name());
        }
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let decode = |schema: Vec<u8>| -> Result<Schema> {
            Ok(Schema::try_from(&protobuf::Schema::decode(&schema[..]).map_err(malformed)?)?)
        };
        match postcard::take_from_bytes(bytes).map_err(malformed)? {
            (Node::Task { order, schema }, stage) => {
                Ok(Task::node(order, decode(schema)?.into(), stage.into()))
            }
            (Node::Scan { feed, schema, output, row_numbers, sizes, partitions }, filter) => {
                let (schema, decoding) =
                    (Arc::new(decode(schema)?), PhysicalPlanDecodeContext::new(context, self));
                let filter = (!filter.is_empty()).then(|| {
                    let filter = Message::decode(filter).map_err(malformed)?;
                    Converter::default().proto_to_physical_expr(&filter, &schema, &decoding)
                });
                let reading = Reading { filter: filter.transpose()?, schema, output, row_numbers };
                let scan = TensorScanExec::empty(reading, sizes, partitions)?;
                Ok(Wrapper::around(
                    Arc::new(scan),
                    Fed(WorkUnitFeed::from_proto(WorkUnitFeedProto { id: feed })?),
                ))
            }
            (Node::Pass, wanted) => {
                let wanted = StreamReader::try_new(wanted, None)?.next().ok_or(()).map_err(malformed)??;
                Ok(Wrapper::around(inputs.first().cloned().ok_or(()).map_err(malformed)?, Pass { wanted }))
            }
            (Node::Asks(bell), _) => Ok(Asks::node(Uuid::from_u128(bell))),
        }
    }

    /// Any bytes at all keep a function from being looked up by name, and so shared between calls.
    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.extend(is_tensor_function(function).then_some(1));
        Ok(())
    }

    fn try_decode_udf(&self, name: &str, _: &[u8]) -> Result<Arc<ScalarUDF>> {
        planned_function(name).map(Arc::new).ok_or_else(|| unknown_function(name))
    }

    fn try_decode_udaf(&self, name: &str, _: &[u8]) -> Result<Arc<AggregateUDF>> {
        Err(unknown_function(name))
    }
}

fn unknown_function(name: &str) -> DataFusionError {
    exec_datafusion_err!("there is no function {name}; register it in the context of each worker too")
}
