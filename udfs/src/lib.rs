//! The SQL functions of kronfusion, each a thin shell over `kronfusion-core`.
//!
//! Most programs want `kronfusion::register`, which adds these together with the planning rules that let
//! them use the memory pool, scan more than once and name the file of a bad sample.

mod aggregates;
mod arguments;
mod error;
mod estimator;
pub mod expr_fn;
mod models;
mod planning;
mod run;
mod scalar;
mod scalars;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

pub use error::{sample_error, to_datafusion};
pub use planning::{ShapeLiterals, TensorChecks};
pub use run::{Progress, machine_memory};

/// What the planning rules of the `kronfusion` crate need from the functions.
#[doc(hidden)]
pub mod execution {
    pub use crate::aggregates::tensor_agg::TensorAgg;
    pub use crate::estimator::{Estimator, SampleReader};
    pub use crate::run::{Run, RunSlot};

    /// Whether a scalar function is one of ours.
    pub fn is_tensor_function(function: &super::ScalarUDF) -> bool {
        function.inner().is::<crate::scalar::Scalar>()
    }
}

/// Every aggregate function.
pub fn aggregate_functions() -> Vec<AggregateUDF> {
    aggregates::all()
}

/// Every scalar function.
pub fn scalar_functions() -> Vec<ScalarUDF> {
    scalars::ALL.iter().map(|spec| spec.udf()).collect()
}
