//! `tensor_agg`.

mod cells;

use std::sync::{Arc, LazyLock};

use cells::Cells;
use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::functions::core::expr_fn::r#struct;
use datafusion::logical_expr::function::{AccumulatorArgs, AggregateFunctionSimplification, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Documentation, EmitTo, Expr, GroupsAccumulator, Signature,
    Volatility,
};
use kronfusion_arrow::{is_number, tensor};
use kronfusion_core::Width;

use crate::arguments::{self, Doc};
use crate::run::{Run, RunSlot};

const DOC: Doc = Doc {
    syntax: "tensor_agg(value, [i, j, …], shape)",
    description: "One tensor from rows of cells, whose indices count from 1. Each cell of the constant `shape` \
                  must appear exactly once. A NULL value gives a null cell.",
    example: "SELECT tensor_agg(v, [i, j], [2, 1]) FROM (VALUES (1, 1, 0.5), (2, 1, 1.5)) AS cells (i, j, v)",
};

/// The function that makes tensors from the rows of a long table.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TensorAgg {
    signature: Signature,
    slot: Option<RunSlot>,
}

impl TensorAgg {
    pub(crate) fn udaf() -> AggregateUDF {
        Self { signature: Signature::user_defined(Volatility::Immutable), slot: None }.into()
    }

    /// The same function, leaving the faults of groups for the plan to name with [`Self::first_fault`].
    pub fn bind(&self, slot: &RunSlot) -> AggregateUDF {
        Self { slot: Some(slot.clone()), ..self.clone() }.into()
    }

    /// The first row of a result that stands for a fault, and its message. Its shape is the ticket, negated.
    pub fn first_fault(result: &ArrayRef, run: &Run) -> Option<(usize, String)> {
        let shapes = result.as_struct_opt()?.column_by_name("shape")?.as_list_opt::<i32>()?;
        let sizes = shapes.values().as_primitive::<Int64Type>();
        let first_size = |row: usize| sizes.value(shapes.value_offsets()[row] as usize);
        let row = (0..shapes.len()).find(|&row| shapes.value_length(row) > 0 && first_size(row) <= 0)?;
        Some((row, run.fault(-first_size(row) as usize)?))
    }

    fn cells(&self, args: &AccumulatorArgs<'_>) -> Result<Cells> {
        let shape = arguments::shape(&arguments::constant(&args.exprs[2], "the shape of tensor_agg")?)?;
        Ok(Cells::new(
            shape,
            width(args.expr_fields[0].data_type()),
            self.slot.as_ref().and_then(RunSlot::get),
        ))
    }
}

fn width(value: &DataType) -> Width {
    if matches!(value, DataType::Float16 | DataType::Float32) { Width::F32 } else { Width::F64 }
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
        let whole = |field: &FieldRef| field.data_type().is_integer() || field.data_type().is_null();
        let are_indices = |indices: &DataType| match indices {
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                whole(item)
            }
            DataType::Struct(members) => members.iter().all(whole),
            _ => false,
        };
        match types {
            [value, indices, _] if (is_number(value) || value.is_null()) && are_indices(indices) => {
                Ok(tensor::field("", None, width(value)).data_type().clone())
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
            if let [_, indices, shape] = &mut call.params.args[..] {
                if let Expr::ScalarFunction(list) = indices
                    && list.name() == "make_array"
                {
                    *indices = r#struct(std::mem::take(&mut list.args));
                }
                if let Some(sizes) = shape.as_literal() {
                    *shape = arguments::as_text(arguments::shape(sizes)?.sizes());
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
        Ok([("cells", DataType::UInt32), ("values", DataType::Float64)].map(list).into())
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneTensor(self.cells(&args)?)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.cells(&args)?))
    }
}

#[derive(Debug)]
struct OneTensor(Cells);

impl Accumulator for OneTensor {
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
