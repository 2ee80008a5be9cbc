//! What all aggregates over samples share. Each function only gives a [`Spec`].

mod accumulator;
mod group;
mod reader;

use std::sync::{Arc, LazyLock, OnceLock};

use accumulator::{Groups, Whole};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{AggregateFunction, AggregateFunctionParams};
use datafusion::logical_expr::function::{AccumulatorArgs, AggregateFunctionSimplification, StateFieldsArgs};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Documentation, Expr, GroupsAccumulator, Signature,
    Volatility, udaf_default_schema_name,
};
use datafusion::physical_expr::PhysicalExpr;
pub(crate) use group::{Call, Finished};
use kronfusion_arrow::stored::Stored;
use kronfusion_core::{Grams, Method, Options, SampleState};
pub use reader::SampleReader;

use crate::arguments;
use crate::error::OrFail;
use crate::models::{self, Pack};
use crate::run::RunSlot;

/// What a function takes after its samples.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ModelArgument {
    None,
    /// A product model to whiten by.
    Whitening,
    /// A product model to start from, or none.
    Start,
}

/// One aggregate function.
#[derive(Debug)]
pub(crate) struct Spec {
    pub method: Method,
    pub model: ModelArgument,
    pub doc: LazyLock<Documentation>,
    pub returns: fn() -> DataType,
    /// The result of each group.
    pub evaluate: fn(Finished<'_>) -> Result<ArrayRef>,
}

impl Spec {
    pub fn udaf(&'static self) -> AggregateUDF {
        Estimator {
            spec: self,
            signature: Signature::user_defined(Volatility::Immutable),
            slot: None,
            stored: None,
        }
        .into()
    }

    /// Whether the mode Grams are not enough.
    fn needs_samples(&self) -> bool {
        matches!(self.method, Method::FlipFlop | Method::Tlasso)
    }

    /// Where the model and the options are among arguments of these types.
    fn roles<'a>(&self, types: impl Iterator<Item = &'a DataType>) -> Result<(Option<usize>, Option<usize>)> {
        let mut rest = types.enumerate().peekable();
        let samples = rest.next();
        let model =
            rest.next_if(|(_, data_type)| self.model != ModelArgument::None && models::is_model(data_type));
        let options = rest.next_if(|(_, data_type)| {
            matches!(data_type, DataType::Struct(_) | DataType::Utf8View | DataType::Utf8)
        });
        if samples.is_none()
            || rest.next().is_some()
            || self.model == ModelArgument::Whitening && model.is_none()
        {
            let (syntax, valid) = (&self.doc.syntax_example, self.method.options().join(", "));
            return plan_err!("the call is {syntax}, where the options are one struct with any of {valid}");
        }
        Ok((model.map(|(at, _)| at), options.map(|(at, _)| at)))
    }

    fn options(&self, given: &ScalarValue) -> Result<Options> {
        Options::parse(self.method, &arguments::options(given)?).or_fail()
    }

    /// Checks the options, and puts them and the model in the forms that are not copied for each row.
    fn simplify(&self, mut call: AggregateFunction, context: &SimplifyContext) -> Result<Expr> {
        let args = &mut call.params.args;
        let types = args.iter().map(|arg| context.get_data_type(arg)).collect::<Result<Vec<_>>>()?;
        let (model, options) = self.roles(types.iter())?;
        if let Some(at) = model.filter(|&at| matches!(types[at], DataType::Struct(_))) {
            args[at] = Pack::udf().call(vec![args[at].clone()]);
        }
        if let Some((at, Some(given))) = options.map(|at| (at, args[at].as_literal())) {
            self.options(given)?;
            args[at] = arguments::as_text(arguments::options(given)?);
        }
        Ok(Expr::AggregateFunction(call))
    }
}

/// An aggregate over samples or over stored statistics.
#[derive(Debug, Clone)]
pub struct Estimator {
    spec: &'static Spec,
    signature: Signature,
    /// Set by the physical planning rule, and so never in a window function.
    slot: Option<RunSlot>,
    stored: Option<Arc<OnceLock<FieldRef>>>,
}

impl Estimator {
    /// The same function, using the run of a plan, and the `stored` field of samples that a scan left untagged.
    pub fn bind(&self, slot: &RunSlot, stored: Option<Arc<OnceLock<FieldRef>>>) -> AggregateUDF {
        Self { slot: Some(slot.clone()), stored, ..self.clone() }.into()
    }

    fn samples<'a>(&'a self, fields: &'a [FieldRef]) -> &'a FieldRef {
        self.stored.as_ref().and_then(|stored| stored.get()).unwrap_or(&fields[0])
    }

    /// Whether this function may need further scans.
    pub fn rescans(&self) -> bool {
        self.spec.needs_samples()
    }

    /// The ticket of an estimate that [`Run::redeem`](crate::execution::Run::redeem) has, given its row's `problem`.
    pub fn ticket(problem: &str) -> Option<usize> {
        problem.strip_prefix(group::UNFINISHED)?.parse().ok()
    }

    /// What reads the first of these arguments.
    pub fn reader(&self, exprs: &[Arc<dyn PhysicalExpr>], fields: &[FieldRef]) -> Result<SampleReader> {
        SampleReader::new(self.samples(fields), self.options(exprs, fields)?.missing)
    }

    fn options(&self, exprs: &[Arc<dyn PhysicalExpr>], fields: &[FieldRef]) -> Result<Options> {
        match self.spec.roles(fields.iter().map(|field| field.data_type()))?.1 {
            Some(at) => self.spec.options(&arguments::constant(&exprs[at], "options")?),
            None => Ok(Options::default()),
        }
    }

    fn groups(&self, args: &AccumulatorArgs<'_>) -> Result<Groups> {
        if args.is_distinct {
            return plan_err!("{} does not take DISTINCT; use SELECT DISTINCT in a subquery", self.name());
        }
        let (model_at, _) = self.spec.roles(args.expr_fields.iter().map(|field| field.data_type()))?;
        let (options, run) =
            (self.options(args.exprs, args.expr_fields)?, self.slot.as_ref().and_then(RunSlot::get));
        Ok(Groups::new(Call::new(self.spec, self.samples(args.expr_fields), model_at, options, run)?))
    }
}

impl PartialEq for Estimator {
    fn eq(&self, other: &Self) -> bool {
        self.spec.method == other.spec.method
    }
}

impl Eq for Estimator {}

impl std::hash::Hash for Estimator {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.spec.method.hash(state);
    }
}

impl AggregateUDFImpl for Estimator {
    fn name(&self) -> &str {
        self.spec.method.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn documentation(&self) -> Option<&Documentation> {
        Some(&self.spec.doc)
    }

    fn schema_name(&self, params: &AggregateFunctionParams) -> Result<String> {
        let args = params.args.iter().map(arguments::displayed).collect();
        udaf_default_schema_name(self, &AggregateFunctionParams { args, ..params.clone() })
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        Ok(types.to_vec())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let (_, options) = self.spec.roles(types.iter())?;
        if let Some(DataType::Struct(fields)) = options.map(|at| &types[at]) {
            let names = fields.iter().map(|field| (field.name().clone(), serde_json::Value::Null)).collect();
            Options::parse(self.spec.method, &names).or_fail()?;
        }
        if Grams::is(&types[0]) && (self.spec.needs_samples() || self.spec.model == ModelArgument::Whitening)
        {
            return plan_err!(
                "{} needs the samples, as mode Grams do not determine its result; \
                 give it the tensor column, or fit stored statistics with teralasso or gemini",
                self.name()
            );
        }
        Ok((self.spec.returns)())
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        let spec = self.spec;
        Some(Box::new(move |call, context| spec.simplify(call, context)))
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let summary = if self.spec.needs_samples() { SampleState::data_type() } else { Grams::data_type() };
        let parts = [
            ("summary", summary),
            ("dropped", DataType::Int64),
            ("model", DataType::BinaryView),
            ("mean", DataType::Utf8),
        ];
        Ok(parts
            .map(|(name, data_type)| {
                Arc::new(Field::new(format_state_name(args.name, name), data_type, true))
            })
            .into())
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Whole { groups: self.groups(&args)?, evaluated_once: self.slot.is_some() }))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.groups(&args)?))
    }
}
