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

pub use run::Progress;

/// What the planning rules of the `kronfusion` crate and its workers need from the functions.
#[doc(hidden)]
pub mod execution {
    use super::{ScalarUDF, scalars};
    pub use crate::aggregates::tensor_agg::TensorAgg;
    pub use crate::error::{sample_error, to_datafusion};
    pub use crate::estimator::{Estimator, SampleReader};
    use crate::models::Pack;
    pub use crate::planning::{ShapeLiterals, TensorChecks};
    pub use crate::run::{Run, RunSlot, WorkerShare, machine_memory, memory_limit};
    pub use crate::scalars::cells::{finite, index_of};

    /// Whether a scalar function is one of ours.
    pub fn is_tensor_function(function: &ScalarUDF) -> bool {
        function.inner().is::<crate::scalar::Scalar>() || function.inner().is::<Pack>()
    }

    /// One of our scalar functions as planning leaves it: for one call, whose models it remembers.
    pub fn planned_function(name: &str) -> Option<ScalarUDF> {
        let specs = scalars::ALL.iter().chain(&scalars::cells::ALL);
        specs.map(|spec| spec.for_one_call()).chain([Pack::udf()]).find(|function| function.name() == name)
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
