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

pub(crate) fn all() -> Vec<AggregateUDF> {
    let estimators = [
        &tensor_grams::SPEC,
        &partial_traces::SPEC,
        &flip_flop::SPEC,
        &teralasso::SPEC,
        &teralasso_path::SPEC,
        &gemini::SPEC,
        &tlasso::SPEC,
    ];
    estimators.iter().map(|spec| spec.udaf()).chain([tensor_agg::TensorAgg::udaf()]).collect()
}
