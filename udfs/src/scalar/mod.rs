//! What all scalar functions share. Each function only gives a [`Spec`].

mod call;

use std::sync::{Arc, LazyLock};

pub(crate) use call::{Call, column_of, like_samples, rows_of};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{ScalarValue, internal_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::Fit;

use crate::arguments;
use crate::models::{self, ModelCache, Pack};

/// What an argument must be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Takes {
    /// A model, of which each row mostly has its own.
    Model,
    /// A model that many rows share.
    SharedModel,
    Integer,
    /// Whatever the function checks for itself.
    Any,
}

/// One scalar function.
#[derive(Debug)]
pub(crate) struct Spec {
    pub name: &'static str,
    pub doc: LazyLock<Documentation>,
    /// The last one repeats, if `arity` allows more.
    pub takes: &'static [Takes],
    pub arity: std::ops::RangeInclusive<usize>,
    pub returns: fn(&ReturnFieldArgs<'_>) -> Result<Field>,
    pub invoke: fn(&Call<'_>) -> Result<ArrayRef>,
}

impl Spec {
    pub fn udf(&'static self) -> ScalarUDF {
        self.with_models(None)
    }

    pub fn for_one_call(&'static self) -> ScalarUDF {
        self.with_models(Some(ModelCache::default()))
    }

    fn with_models(&'static self, models: Option<ModelCache>) -> ScalarUDF {
        Scalar { spec: self, signature: Signature::user_defined(Volatility::Immutable), models }.into()
    }

    fn takes(&self) -> impl Iterator<Item = Takes> {
        self.takes.iter().chain(self.takes.last().into_iter().cycle()).copied()
    }
}

/// The field of a result whose type does not depend on the arguments.
pub(crate) fn result(data_type: DataType) -> Result<Field> {
    Ok(Field::new("result", data_type, true))
}

#[derive(Debug)]
pub(crate) struct Scalar {
    pub spec: &'static Spec,
    signature: Signature,
    /// Each call in a query gets its own, which ends with the query.
    models: Option<ModelCache>,
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.spec, other.spec) && self.models.is_some() == other.models.is_some()
    }
}

impl Eq for Scalar {}

impl std::hash::Hash for Scalar {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.spec.name.hash(state);
    }
}

impl ScalarUDFImpl for Scalar {
    fn name(&self) -> &str {
        self.spec.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn documentation(&self) -> Option<&Documentation> {
        Some(&self.spec.doc)
    }

    fn schema_name(&self, args: &[Expr]) -> Result<String> {
        Ok(format!("{}({})", self.name(), args.iter().map(arguments::displayed).join(",")))
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        Ok(types.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the result of {} is given by return_field_from_args", self.name())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        let syntax = &self.spec.doc.syntax_example;
        if !self.spec.arity.contains(&args.arg_fields.len()) {
            return plan_err!("the call is {syntax}");
        }
        for (position, (field, takes)) in (1..).zip(args.arg_fields.iter().zip(self.spec.takes())) {
            let expected = match takes {
                Takes::Model | Takes::SharedModel if !models::is_model(field.data_type()) => "a model",
                Takes::Integer if !(field.data_type().is_integer() || field.data_type().is_null()) => {
                    "a whole number"
                }
                _ => continue,
            };
            return plan_err!("the call is {syntax}, but argument {position} is not {expected}");
        }
        Ok(Arc::new((self.spec.returns)(&args)?))
    }

    fn simplify(&self, mut args: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        if self.models.is_some() || !self.spec.takes.iter().any(|takes| matches!(takes, Takes::SharedModel)) {
            return Ok(ExprSimplifyResult::Original(args));
        }
        for (arg, _) in
            args.iter_mut().zip(self.spec.takes()).filter(|(_, takes)| *takes == Takes::SharedModel)
        {
            if arg.any_column_refs() && Fit::is(&context.get_data_type(arg)?) {
                *arg = Pack::udf().call(vec![std::mem::take(arg)]);
            }
        }
        Ok(ExprSimplifyResult::Simplified(self.spec.for_one_call().call(args)))
    }

    fn invoke_with_args(&self, mut args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let constant = args.args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_)));
        if constant {
            args.number_rows = 1;
        }
        let result = (self.spec.invoke)(&Call {
            args: &args,
            models: self.models.as_ref().unwrap_or(&ModelCache::default()),
        })?;
        Ok(if constant {
            ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?)
        } else {
            ColumnarValue::Array(result)
        })
    }
}
