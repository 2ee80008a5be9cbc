//! A stage as bytes: datafusion-proto, with our nodes and what it leaves out of expressions.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::metadata::FieldMetadata;
use datafusion::common::{exec_datafusion_err, not_impl_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ColumnarValue, ScalarUDF};
use datafusion::physical_expr::expressions::{CastExpr, Literal, lit};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::bytes::physical_plan_to_bytes_with_proto_converter;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr_with_converter;
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalPlanNodeExt, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_expr_node::ExprType;
use datafusion_proto::protobuf::{self, PhysicalExprNode, PhysicalExtensionExprNode, PhysicalPlanNode};
use kronfusion::execution::{NameRows, OpenShare, Pass, Reading, TensorScanExec, Unprinted, Wrapper, scans};
use kronfusion_udfs::execution::{is_tensor_function, planned_function};
use prost::Message;

/// Encodes a stage without the row groups of its scans, which go by their place in it.
pub fn encode(stage: &Arc<dyn ExecutionPlan>) -> Result<Bytes> {
    let nodes = Nodes { stage: Some(Arc::clone(stage)), shares: Vec::new() };
    physical_plan_to_bytes_with_proto_converter(Arc::clone(stage), &nodes, &Expressions)
}

/// The stage that reads one share for each of its scans.
pub fn decode(stage: &[u8], shares: Vec<OpenShare>, context: &TaskContext) -> Result<Arc<dyn ExecutionPlan>> {
    // The decoder limits its recursion, and nothing else can be wrong with a stage from the same version.
    let node = PhysicalPlanNode::decode(stage).map_err(|_| {
        exec_datafusion_err!(
            "the query is nested too deeply for workers; keep expressions under some 25 levels"
        )
    })?;
    let nodes = Nodes { stage: None, shares };
    Expressions.proto_to_execution_plan(&node, &PhysicalPlanDecodeContext::new(context, &nodes))
}

pub fn encode_batch(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(batch)?;
    Ok(writer.into_inner()?)
}

pub fn decode_batch(bytes: &[u8]) -> Result<RecordBatch> {
    Ok(StreamReader::try_new(bytes, None)?.next().ok_or_else(malformed)??)
}

fn malformed() -> DataFusionError {
    exec_datafusion_err!("a stage is malformed")
}

#[derive(Message)]
struct Scan {
    #[prost(uint64, tag = 1)]
    place: u64,
    #[prost(message, required, tag = 2)]
    schema: protobuf::Schema,
    #[prost(message, tag = 3)]
    filter: Option<PhysicalExprNode>,
    #[prost(uint64, repeated, tag = 4)]
    output: Vec<u64>,
    #[prost(uint64, optional, tag = 5)]
    row_numbers: Option<u64>,
    #[prost(bool, tag = 6)]
    in_order: bool,
}

#[derive(Debug)]
struct Nodes {
    stage: Option<Arc<dyn ExecutionPlan>>,
    shares: Vec<OpenShare>,
}

impl PhysicalExtensionCodec for Nodes {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        if let Some(pass) = node.downcast_ref::<Wrapper<Pass>>() {
            *bytes = encode_batch(&pass.behaviour.wanted)?;
            return Ok(());
        }
        let Some(scan) = node.downcast_ref::<TensorScanExec>() else {
            return not_impl_err!("{} cannot run on a worker", node.name());
        };
        let place = self.stage.iter().flat_map(scans).position(|other| std::ptr::eq(scan, other));
        let Reading { schema, filter, output, row_numbers } = scan.reading();
        let scan = Scan {
            place: place.ok_or_else(malformed)? as u64,
            schema: schema.as_ref().try_into()?,
            filter: filter
                .as_ref()
                .map(|filter| converter.physical_expr_to_proto(filter, self))
                .transpose()?,
            output: output.iter().map(|&column| column as u64).collect(),
            row_numbers: row_numbers.map(|column| column as u64),
            in_order: scan.is_in_order(),
        };
        *bytes = scan.encode_to_vec();
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if let [aggregate] = inputs {
            return Ok(Wrapper::around(Arc::clone(aggregate), Pass { wanted: decode_batch(bytes)? }));
        }
        let Scan { place, schema, filter, output, row_numbers, in_order } =
            Scan::decode(bytes).map_err(|_| malformed())?;
        let (schema, decoding) = (Schema::try_from(&schema)?, PhysicalPlanDecodeContext::new(context, self));
        let reading = Reading {
            filter: filter
                .map(|filter| converter.proto_to_physical_expr(&filter, &schema, &decoding))
                .transpose()?,
            schema: schema.into(),
            output: output.into_iter().map(|column| column as usize).collect(),
            row_numbers: row_numbers.map(|column| column as usize),
        };
        let share = self.shares.get(place as usize).ok_or_else(malformed)?;
        let scan = share.scan(reading, context.session_config())?;
        Ok(Arc::new(if in_order { scan.in_order() } else { scan }))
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

/// Sends the values of subqueries, and the metadata of results, which for a tensor is its shape.
struct Expressions;

impl PhysicalProtoConverterExtension for Expressions {
    fn execution_plan_to_proto(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalPlanNode> {
        // The worker puts these back, above its own scans.
        let plan = plan.downcast_ref::<Wrapper<NameRows>>().map_or(plan, |locator| &locator.input);
        PhysicalPlanNode::try_from_physical_plan_with_converter(Arc::clone(plan), codec, self)
    }

    fn proto_to_execution_plan(
        &self,
        node: &PhysicalPlanNode,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.default_proto_to_execution_plan(node, context)
    }

    fn physical_expr_to_proto(
        &self,
        expr: &Arc<dyn PhysicalExpr>,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        let expr = expr.downcast_ref().map_or(expr, |Unprinted([model])| model);
        let nothing = Arc::new(Schema::empty());
        if expr.is::<ScalarSubqueryExpr>()
            && let ColumnarValue::Scalar(value) =
                expr.evaluate(&RecordBatch::new_empty(Arc::clone(&nothing)))?
        {
            return self.physical_expr_to_proto(&lit(value), codec);
        }
        let node = serialize_physical_expr_with_converter(expr, codec, self)?;
        let field = match expr.downcast_ref::<CastExpr>() {
            Some(cast) => Arc::clone(cast.target_field()),
            None if expr.is::<Literal>() || expr.is::<ScalarFunctionExpr>() => expr.return_field(&nothing)?,
            None => return Ok(node),
        };
        if field.metadata().is_empty() {
            return Ok(node);
        }
        let field = protobuf::Field::try_from(field.as_ref())?.encode_to_vec();
        let tagged = PhysicalExtensionExprNode { expr: field, inputs: vec![node] };
        Ok(PhysicalExprNode { expr_id: None, expr_type: Some(ExprType::Extension(tagged)) })
    }

    fn proto_to_physical_expr(
        &self,
        node: &PhysicalExprNode,
        schema: &Schema,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        let Some(ExprType::Extension(tagged)) = &node.expr_type else {
            return self.default_proto_to_physical_expr(node, schema, context);
        };
        let field = Field::try_from(&protobuf::Field::decode(&tagged.expr[..]).map_err(|_| malformed())?)?;
        let expr =
            self.proto_to_physical_expr(tagged.inputs.first().ok_or_else(malformed)?, schema, context)?;
        if let Some(literal) = expr.downcast_ref::<Literal>() {
            let metadata = Some(FieldMetadata::new_from_field(&field));
            return Ok(Arc::new(Literal::new_with_metadata(literal.value().clone(), metadata)));
        }
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            return Ok(Arc::new(CastExpr::new_with_target_field(
                Arc::clone(cast.expr()),
                field.into(),
                None,
            )));
        }
        let call = expr.downcast_ref::<ScalarFunctionExpr>().ok_or_else(malformed)?;
        let (function, options) = (Arc::new(call.fun().clone()), Arc::new(call.config_options().clone()));
        Ok(Arc::new(ScalarFunctionExpr::new(
            call.name(),
            function,
            call.args().to_vec(),
            field.into(),
            options,
        )))
    }
}
