//! What datafusion-proto leaves out: the values of subqueries, the metadata of results, which for a tensor is its
//! shape, the type of a Float16 literal, and any depth beyond prost's 100 messages.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::metadata::FieldMetadata;
use datafusion::error::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::{CastExpr, Literal, lit};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr_with_converter;
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalPlanNodeExt, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_expr_node::ExprType;
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{self, PhysicalExprNode, PhysicalExtensionExprNode, PhysicalPlanNode};
use kronfusion::execution::{Unprinted, is_binding, our_aggregate};
use prost::Message;

use crate::Plan;
use crate::codec::malformed;

type Expr = Arc<dyn PhysicalExpr>;

/// Every so many levels an expression becomes a message of its own. A level takes up to four of prost's.
const LEVELS: usize = 8;

/// An expression as bytes inside another, perhaps with the field of its result.
#[derive(Message)]
struct Packed {
    #[prost(message, required, tag = 1)]
    node: PhysicalExprNode,
    #[prost(message, tag = 2)]
    field: Option<protobuf::Field>,
}

#[derive(Default)]
pub struct Converter {
    depth: Cell<usize>,
}

impl Converter {
    /// Goes down a level. A frame of datafusion-proto can take a good part of a thread's stack.
    fn below<T>(&self, convert: impl FnOnce() -> T) -> T {
        let depth = self.depth.replace(self.depth.get() + 1);
        let converted = stacker::maybe_grow(1 << 20, 8 << 20, convert);
        self.depth.set(depth);
        converted
    }
}

impl PhysicalProtoConverterExtension for Converter {
    fn execution_plan_to_proto(
        &self,
        plan: &Plan,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalPlanNode> {
        if is_binding(plan) {
            return self.execution_plan_to_proto(plan.children()[0], codec);
        }
        let mut node = self.below(|| {
            PhysicalPlanNode::try_from_physical_plan_with_converter(Arc::clone(plan), codec, self)
        })?;
        if let (Some(PhysicalPlanType::Aggregate(unbound)), Some(_)) =
            (&mut node.physical_plan_type, our_aggregate(plan))
        {
            // Binding changes the types of its results.
            unbound.schema = None;
        }
        Ok(node)
    }

    fn proto_to_execution_plan(
        &self,
        node: &PhysicalPlanNode,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Plan> {
        self.below(|| self.default_proto_to_execution_plan(node, context))
    }

    fn physical_expr_to_proto(
        &self,
        expr: &Expr,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        let (expr, nothing) =
            (expr.downcast_ref().map_or(expr, |Unprinted([model])| model), Arc::new(Schema::empty()));
        if expr.is::<ScalarSubqueryExpr>()
            && let ColumnarValue::Scalar(value) =
                expr.evaluate(&RecordBatch::new_empty(Arc::clone(&nothing)))?
        {
            return self.physical_expr_to_proto(&lit(value), codec);
        }
        let node = self.below(|| serialize_physical_expr_with_converter(expr, codec, self))?;
        let field = match expr.downcast_ref::<CastExpr>() {
            Some(cast) => Some(Arc::clone(cast.target_field())),
            None if expr.is::<Literal>() || expr.is::<ScalarFunctionExpr>() => {
                Some(expr.return_field(&nothing)?)
            }
            None => None,
        };
        let field =
            field.filter(|field| !field.metadata().is_empty() || *field.data_type() == DataType::Float16);
        if field.is_none() && !self.depth.get().is_multiple_of(LEVELS) {
            return Ok(node);
        }
        let packed = Packed { node, field: field.as_deref().map(TryFrom::try_from).transpose()? };
        let packed = PhysicalExtensionExprNode { expr: packed.encode_to_vec(), inputs: Vec::new() };
        Ok(PhysicalExprNode { expr_id: None, expr_type: Some(ExprType::Extension(packed)) })
    }

    fn proto_to_physical_expr(
        &self,
        node: &PhysicalExprNode,
        schema: &Schema,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Expr> {
        let plain = |node: &PhysicalExprNode| {
            self.below(|| self.default_proto_to_physical_expr(node, schema, context))
        };
        let Some(ExprType::Extension(packed)) = &node.expr_type else { return plain(node) };
        let Packed { node, field } = Packed::decode(&packed.expr[..]).map_err(malformed)?;
        let expr = plain(&node)?;
        let Some(field) = field.as_ref().map(Field::try_from).transpose()? else { return Ok(expr) };
        if let Some(literal) = expr.downcast_ref::<Literal>() {
            let (value, metadata) =
                (literal.value().cast_to(field.data_type())?, FieldMetadata::new_from_field(&field));
            return Ok(Arc::new(Literal::new_with_metadata(value, Some(metadata))));
        }
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            return Ok(Arc::new(CastExpr::new_with_target_field(
                Arc::clone(cast.expr()),
                field.into(),
                None,
            )));
        }
        let call = expr.downcast_ref::<ScalarFunctionExpr>().ok_or(()).map_err(malformed)?;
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
