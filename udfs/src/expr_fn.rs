//! The SQL functions as DataFrame expressions. Modes count from 0 here, as everywhere in Rust.
//!
//! Options are JSON objects with the names that SQL uses, such as `json!({"rho": 0.05})`; give `json!({})`
//! for the defaults. Inside them, the modes of `mean` count from 1 as in SQL.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{AggregateUDF, Expr, lit};
use kronfusion_core::Method;
use serde_json::Value;

use crate::arguments::as_text;
use crate::estimator::Estimator;
use crate::scalars;
use crate::tensor_agg::labelled_tensor_agg;

macro_rules! aggregates {
    ($($name:ident($($argument:ident),+): $method:ident;)+) => {$(
        #[doc = concat!("The aggregate `", stringify!($name), "`.")]
        pub fn $name($($argument: Expr,)+ options: Value) -> Expr {
            estimate_with(Method::$method, vec![$($argument),+], options)
        }
    )+};
}

aggregates! {
    tensor_grams(samples): Grams;
    partial_traces(samples, model): PartialTraces;
    flip_flop(samples): FlipFlop;
    teralasso(samples): TeraLasso;
    teralasso_path(samples): TeraLassoPath;
    gemini(samples): Gemini;
    tlasso(samples): Tlasso;
    sylvester(samples): Sylvester;
    edge_tests(samples): EdgeTests;
    edge_differences(samples, group): EdgeDifferences;
    separability(samples): Separability;
    compare_models(samples): CompareModels;
}

/// The aggregate of a method, for a program that chooses one as it runs.
pub fn estimate(method: Method, samples: Expr, options: Value) -> Expr {
    estimate_with(method, vec![samples], options)
}

/// The same with all the arguments that come before its options, such as the samples and their unit.
pub fn estimate_with(method: Method, mut arguments: Vec<Expr>, options: Value) -> Expr {
    arguments.push(as_text(options));
    AggregateUDF::from(Estimator::new(method)).call(arguments)
}

/// The aggregate `flip_flop`, from an earlier model.
pub fn flip_flop_from(samples: Expr, start: Expr, options: Value) -> Expr {
    estimate_with(Method::FlipFlop, vec![samples, start], options)
}

/// The aggregate `tensor_agg`. The values of the `indices` count from 1, as in SQL.
pub fn tensor_agg(value: Expr, indices: Vec<Expr>, shape: &[usize]) -> Expr {
    labelled_tensor_agg(value, indices, shape, None, None)
}

macro_rules! scalars {
    ($($name:ident($($argument:ident),+);)+) => {$(
        #[doc = concat!("The function `", stringify!($name), "`.")]
        pub fn $name($($argument: Expr),+) -> Expr {
            scalars::$name::SPEC.udf().call(vec![$($argument),+])
        }
    )+};
}

scalars! {
    sample_tensor(model, seed);
    fisher_rao(a, b);
    thompson(a, b);
    kl_divergence(a, b);
    relative_error(estimate, truth, norm);
}

macro_rules! scores {
    ($($name:ident),+) => {$(
        #[doc = concat!("The function `", stringify!($name), "`.")]
        pub fn $name(sample: Expr, model: Expr, options: Value) -> Expr {
            scalars::$name::SPEC.udf().call(vec![sample, model, as_text(options)])
        }
    )+};
}

scores!(log_likelihood, mahalanobis, whiten, impute);

/// The function `tensor`. Its options may also have `names` for the modes and `labels` for the indices.
pub fn tensor(values: Expr, shape: &[usize], options: Value) -> Expr {
    let sizes: Vec<_> = shape.iter().map(|&d| ScalarValue::from(d as i64)).collect();
    let shape = lit(ScalarValue::List(ScalarValue::new_list_nullable(&sizes, &DataType::Int64)));
    scalars::tensor::SPEC.udf().call(vec![values, shape, as_text(options)])
}

/// The function `tensor_stack`.
pub fn tensor_stack(columns: Vec<Expr>) -> Expr {
    scalars::tensor_stack::SPEC.udf().call(columns)
}

/// The function `product_model`.
pub fn product_model(factors: Vec<Expr>) -> Expr {
    scalars::product_model::SPEC.udf().call(factors)
}

/// The function `sum_model`.
pub fn sum_model(factors: Vec<Expr>) -> Expr {
    scalars::sum_model::SPEC.udf().call(factors)
}

/// The function `sylvester_model`.
pub fn sylvester_model(factors: Vec<Expr>) -> Expr {
    scalars::sylvester_model::SPEC.udf().call(factors)
}

fn in_sql(mode: usize) -> Expr {
    lit(mode as i64 + 1)
}

/// The function `precision_factor`.
pub fn precision_factor(model: Expr, mode: usize) -> Expr {
    scalars::precision_factor::SPEC.udf().call(vec![model, in_sql(mode)])
}

/// The function `mode_covariance`.
pub fn mode_covariance(model: Expr, mode: usize) -> Expr {
    scalars::mode_covariance::SPEC.udf().call(vec![model, in_sql(mode)])
}

/// The function `edges`, for one mode or for all. Its result counts from 1, as in SQL.
pub fn edges(model: Expr, mode: Option<usize>) -> Expr {
    scalars::edges::SPEC.udf().call([model].into_iter().chain(mode.map(in_sql)).collect())
}
