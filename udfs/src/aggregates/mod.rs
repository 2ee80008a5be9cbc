//! The aggregate functions, one a file.

pub(crate) mod flip_flop;
pub(crate) mod gemini;
pub(crate) mod partial_traces;
pub(crate) mod tensor_agg;
pub(crate) mod tensor_grams;
pub(crate) mod teralasso;
pub(crate) mod teralasso_path;
pub(crate) mod tlasso;

use datafusion::logical_expr::AggregateUDF;
use kronfusion_core::Method::{
    self, FlipFlop, Gemini, Grams, PartialTraces, TeraLasso, TeraLassoPath, Tlasso,
};

use crate::estimator::Spec;

pub(crate) fn spec(method: Method) -> &'static Spec {
    match method {
        Grams => &tensor_grams::SPEC,
        PartialTraces => &partial_traces::SPEC,
        FlipFlop => &flip_flop::SPEC,
        TeraLasso => &teralasso::SPEC,
        TeraLassoPath => &teralasso_path::SPEC,
        Gemini => &gemini::SPEC,
        Tlasso => &tlasso::SPEC,
    }
}

pub(crate) fn all() -> Vec<AggregateUDF> {
    let methods = [Grams, PartialTraces, FlipFlop, TeraLasso, TeraLassoPath, Gemini, Tlasso];
    methods.into_iter().map(|method| spec(method).udaf()).chain([tensor_agg::TensorAgg::udaf()]).collect()
}
