//! `tensor_agg`.

mod cells;

use std::sync::{Arc, LazyLock};

use cells::{Cells, Float};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::functions::core::expr_fn::r#struct;
use datafusion::logical_expr::function::{AccumulatorArgs, AggregateFunctionSimplification, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Documentation, EmitTo, Expr, GroupsAccumulator, Signature,
    Volatility, lit,
};
use datafusion::physical_expr::PhysicalExpr;
use kronfusion_arrow::{is_number, tensor};
use kronfusion_core::{Axes, Width};
use serde_json::json;

use crate::arguments::{self, Doc};
use crate::finished;

const DOC: Doc = Doc {
    syntax: "tensor_agg(value, [i, j, …], shape [, fill])",
    description: "One tensor from rows of cells, whose indices count from 1. Each cell of the constant `shape` \
                  must appear exactly once, unless there is a `fill` for those that do not, such as 0, or NULL for a missing \
                  cell. A NULL value gives a NaN. A value may also be a tensor, such as `tensor_stack` makes of a column for \
                  each channel. Its modes are then the last of `shape`, and have no index.",
    example: "SELECT tensor_agg(v, [i, j], [2, 1]) FROM (VALUES (1, 1, 0.5), (2, 1, 1.5)) AS cells (i, j, v)",
};

/// The function that makes tensors from the rows of a long table.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TensorAgg {
    signature: Signature,
    /// Whether its result is a [`finished`] column, for a plan node that names the group of a fault.
    leaves_faults: bool,
}

/// The aggregate `tensor_agg`. Its faults name cells by the labels of `axes`, if there are any.
pub fn labelled_tensor_agg(
    value: Expr,
    indices: Vec<Expr>,
    shape: &[usize],
    axes: Option<&Axes>,
    fill: Option<f64>,
) -> Expr {
    let shape = axes.map_or_else(|| json!(shape), |axes| json!(axes));
    let arguments = [value, r#struct(indices), arguments::as_text(shape)].into_iter().chain(fill.map(lit));
    AggregateUDF::from(TensorAgg::new()).call(arguments.collect())
}

/// The axes in the last argument, which has a shape or else whole axes as JSON text.
fn axes(argument: &ScalarValue) -> Result<Axes> {
    let whole = argument.try_as_str().flatten().and_then(|text| serde_json::from_str(text).ok());
    whole.map_or_else(|| arguments::shape(argument).map(Axes::from), Ok)
}

impl TensorAgg {
    pub(crate) fn new() -> Self {
        Self::leaving_faults(false)
    }

    /// The function that leaves the faults of groups for the plan to name, or that fails on them itself.
    pub fn leaving_faults(leaves_faults: bool) -> Self {
        Self { signature: Signature::user_defined(Volatility::Immutable), leaves_faults }
    }

    /// Whether it leaves them to the plan.
    pub fn leaves_faults(&self) -> bool {
        self.leaves_faults
    }

    /// The bytes of one group's state, given the arguments.
    pub fn state_bytes(arguments: &[Arc<dyn PhysicalExpr>]) -> Result<usize> {
        Ok(Self::axes(arguments)?.shape().cells().saturating_mul(cells::CELL_BYTES))
    }

    fn axes(arguments: &[Arc<dyn PhysicalExpr>]) -> Result<Axes> {
        axes(&arguments::constant(&arguments[2], "the shape of tensor_agg")?)
    }

    fn cells<T: Float>(&self, args: &AccumulatorArgs<'_>) -> Result<Cells<T>> {
        let fill =
            |fill| match arguments::constant(fill, "the fill of tensor_agg")?.cast_to(&DataType::Float64)? {
                ScalarValue::Float64(Some(fill)) => Result::<_>::Ok(fill),
                _ => Ok(f64::NAN),
            };
        let (fill, value) = (args.exprs.get(3).map(fill).transpose()?, args.expr_fields[0].data_type());
        Cells::new(Self::axes(args.exprs)?, item(value).1, fill, self.leaves_faults)
    }
}

/// The type of the cells in a value, and how many it has.
fn item(value: &DataType) -> (&DataType, usize) {
    if let DataType::FixedSizeList(item, run) = value {
        (item.data_type(), *run as usize)
    } else {
        (value, 1)
    }
}

fn width(value: &DataType) -> Width {
    if matches!(item(value).0, DataType::Float16 | DataType::Float32) { Width::F32 } else { Width::F64 }
}

impl AggregateUDFImpl for TensorAgg {
    fn name(&self) -> &str {
        "tensor_agg"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn documentation(&self) -> Option<&Documentation> {
        static BUILT: LazyLock<Documentation> = LazyLock::new(|| DOC.build());
        Some(&BUILT)
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        Ok(types.to_vec())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        // The common type of signed and unsigned 64-bit integers is a decimal.
        let whole = |field: &FieldRef| {
            field.data_type().is_integer()
                || matches!(field.data_type(), DataType::Null | DataType::Decimal128(_, 0))
        };
        let are_indices = |indices: &DataType| match indices {
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                whole(item)
            }
            DataType::Struct(members) => members.iter().all(whole),
            _ => false,
        };
        match types {
            [value, indices, _, fill @ ..]
                if fill.len() <= 1
                    && fill
                        .iter()
                        .chain([item(value).0])
                        .all(|value| is_number(value) || value.is_null())
                    && are_indices(indices) =>
            {
                let result = tensor::field("", None, width(value)).data_type().clone();
                Ok(if self.leaves_faults { finished::data_type(&result, &DataType::Utf8) } else { result })
            }
            _ => plan_err!("the call is {}, with a number, a list of whole numbers and a shape", DOC.syntax),
        }
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    /// A struct of the index columns costs nothing, where a list of them is built value by value.
    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        Some(Box::new(|mut call, _| {
            if let [_, indices, shape, ..] = &mut call.params.args[..] {
                if let Expr::ScalarFunction(list) = indices
                    && list.name() == "make_array"
                {
                    *indices = r#struct(std::mem::take(&mut list.args));
                }
                if let Some(sizes) = shape.as_literal() {
                    *shape = arguments::as_text(json!(axes(sizes)?));
                }
            }
            Ok(Expr::AggregateFunction(call))
        }))
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let list = |(name, item)| {
            Arc::new(Field::new(
                format_state_name(args.name, name),
                DataType::new_large_list(item, true),
                true,
            ))
        };
        let is_narrow = width(args.input_fields[0].data_type()) == Width::F32;
        Ok([
            ("cells", DataType::UInt32),
            ("values", if is_narrow { DataType::Float32 } else { DataType::Float64 }),
        ]
        .map(list)
        .into())
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(match width(args.expr_fields[0].data_type()) {
            Width::F32 => Box::new(OneTensor::<f32>(self.cells(&args)?)),
            Width::F64 => Box::new(OneTensor::<f64>(self.cells(&args)?)),
        })
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(match width(args.expr_fields[0].data_type()) {
            Width::F32 => Box::new(self.cells::<f32>(&args)?),
            Width::F64 => Box::new(self.cells::<f64>(&args)?),
        })
    }
}

#[derive(Debug)]
struct OneTensor<T: Float>(Cells<T>);

impl<T: Float> Accumulator for OneTensor<T> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(values, &vec![0; values[0].len()], None, 1)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0
            .at_least(1)
            .state(EmitTo::All)?
            .iter()
            .map(|state| ScalarValue::try_from_array(state, 0))
            .collect()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge_batch(states, &vec![0; states[0].len()], 1)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.0.at_least(1).clone().evaluate(EmitTo::All)?, 0)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
