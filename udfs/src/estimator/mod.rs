//! The aggregate function of each entry in core's table of estimators.

mod accumulator;
mod aggregation;
mod group;
mod reader;
mod roles;

use std::sync::{Arc, LazyLock, OnceLock};

use accumulator::{Groups, Whole};
pub use aggregation::Aggregation;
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
use group::Group;
use itertools::Itertools;
use kronfusion_arrow::stored::{self, Stored};
use kronfusion_core::{Grams, Method, Options, Part, message};
pub use reader::{Found, SampleReader};
use roles::Roles;

use crate::error::{OrFail, fail};
use crate::models::Pack;
use crate::run::{Run, RunSlot};
use crate::{arguments, finished};

/// An aggregate over samples or over stored statistics.
#[derive(Debug, Clone)]
pub struct Estimator {
    method: Method,
    signature: Signature,
    /// Set by the physical planning rule, and so never in a window function.
    slot: Option<RunSlot>,
    stored: Option<Arc<OnceLock<FieldRef>>>,
    /// Whether its result is a [`finished`] column, for a plan node that runs further passes.
    rescans: bool,
}

impl Estimator {
    /// The function of an estimator.
    pub fn new(method: Method) -> Self {
        let signature = Signature::user_defined(Volatility::Immutable);
        Self { method, signature, slot: None, stored: None, rescans: false }
    }

    fn parse(&self, given: &ScalarValue) -> Result<Options> {
        Options::parse(self.method, &arguments::options(given)?).or_fail()
    }

    /// Checks the options, and puts them and the model in the forms that are not copied for each row.
    fn prepare(&self, mut call: AggregateFunction, context: &SimplifyContext) -> Result<Expr> {
        let args = &mut call.params.args;
        let types = args.iter().map(|arg| context.get_data_type(arg)).collect::<Result<Vec<_>>>()?;
        let constants = args.iter().map(|arg| Some(!arg.any_column_refs() && !arg.is_volatile()));
        let Roles { model, options, .. } = Roles::of(self.method, types.iter().zip(constants))?;
        if let Some(at) = model.filter(|&at| matches!(types[at], DataType::Struct(_))) {
            args[at] = Pack::udf().call(vec![args[at].clone()]);
        }
        if let Some((at, Some(given))) = options.map(|at| (at, args[at].as_literal())) {
            self.parse(given)?;
            args[at] = arguments::as_text(arguments::options(given)?);
        }
        Ok(Expr::AggregateFunction(call))
    }

    /// The same function, using the run of a plan, and the `stored` field of samples that a scan left untagged.
    pub fn bind(&self, slot: &RunSlot, stored: Option<Arc<OnceLock<FieldRef>>>) -> AggregateUDF {
        Self { slot: Some(slot.clone()), stored, ..self.clone() }.into()
    }

    /// Whether it may ask for more passes than one.
    pub fn may_rescan(&self) -> bool {
        self.method.estimator().may_rescan()
    }

    /// The same function, leaving the groups that need more passes to the plan, or not.
    pub fn with_rescans(self, rescans: bool) -> Self {
        Self { rescans, ..self }
    }

    /// Whether it leaves them to the plan.
    pub fn rescans(&self) -> bool {
        self.rescans
    }

    /// The call with these arguments.
    pub fn aggregation(
        &self,
        exprs: &[Arc<dyn PhysicalExpr>],
        fields: &[FieldRef],
        run: Option<Arc<Run>>,
    ) -> Result<Aggregation> {
        let constants = exprs.iter().map(|expr| Some(arguments::constant(expr, "").is_ok()));
        let roles = Roles::of(self.method, fields.iter().map(|field| field.data_type()).zip(constants))?;
        let options =
            roles.options.map(|at| self.parse(&arguments::constant(&exprs[at], "options")?)).transpose()?;
        let estimate =
            self.method.with(&options.unwrap_or_default(), &run.as_ref().map(Run::job).unwrap_or_default());
        let samples = self.stored.as_ref().and_then(|stored| stored.get()).unwrap_or(&fields[0]);
        Aggregation::new(estimate, samples, (roles, fields), run)
    }

    fn groups(&self, args: &AccumulatorArgs<'_>, grouped: bool) -> Result<Groups> {
        if args.is_distinct {
            return plan_err!("{} does not take DISTINCT; use SELECT DISTINCT in a subquery", self.name());
        }
        let call =
            self.aggregation(args.exprs, args.expr_fields, self.slot.as_ref().and_then(RunSlot::get))?;
        Ok(Groups::new(call, self.rescans, grouped))
    }
}

fn state_type() -> Result<DataType> {
    Ok(Group::states(Vec::new())?.data_type().clone())
}

impl PartialEq for Estimator {
    fn eq(&self, other: &Self) -> bool {
        (self.method, self.rescans) == (other.method, other.rescans)
    }
}

impl Eq for Estimator {}

impl std::hash::Hash for Estimator {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.method.hash(state);
    }
}

impl AggregateUDFImpl for Estimator {
    fn name(&self) -> &str {
        self.method.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn documentation(&self) -> Option<&Documentation> {
        static DOCS: LazyLock<Vec<Documentation>> = LazyLock::new(|| {
            let document = |method: &Method| {
                let (estimator, options) =
                    (method.estimator(), method.options().iter().map(|name| format!("`{name}`")).join(", "));
                let description =
                    format!("{}. {} Options: {options}.", estimator.summary, estimator.description);
                arguments::documentation(&estimator.syntax(), &description, estimator.example)
            };
            Method::ALL.iter().map(document).collect()
        });
        DOCS.get(Method::ALL.iter().position(|&method| method == self.method)?)
    }

    fn schema_name(&self, params: &AggregateFunctionParams) -> Result<String> {
        let args = params.args.iter().map(arguments::displayed).collect();
        udaf_default_schema_name(self, &AggregateFunctionParams { args, ..params.clone() })
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        Ok(types.to_vec())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let Roles { options, .. } = Roles::of(self.method, types.iter().map(|data_type| (data_type, None)))?;
        if let Some(DataType::Struct(fields)) = options.map(|at| &types[at]) {
            let names = fields.iter().map(|field| (field.name().clone(), serde_json::Value::Null)).collect();
            Options::parse(self.method, &names).or_fail()?;
        }
        let estimator = self.method.estimator();
        if Grams::is(&types[0]) && !estimator.takes_statistics() {
            let mut message = message![
                Part::Estimator(self.name().into()), " needs the samples, as mode Grams do not determine its result";
                "give it the tensor column, or fit stored statistics with "
            ];
            let others = Method::fitting().filter(|other| other.estimator().takes_statistics());
            message.cure.extend(Itertools::intersperse(
                others.map(|other| Part::Estimator(other.name().into())),
                " or ".into(),
            ));
            return fail(datafusion::error::DataFusionError::Plan, message);
        }
        let result = stored::outcomes(estimator.returns(), Vec::new()).data_type().clone();
        Ok(if self.rescans { finished::data_type(&result, &state_type()?) } else { result })
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        let function = self.clone();
        Some(Box::new(move |call, context| function.prepare(call, context)))
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format_state_name(args.name, "state"), state_type()?, true))])
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Whole::new(self.groups(&args, false)?, self.slot.is_some())))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.groups(&args, true)?))
    }
}
