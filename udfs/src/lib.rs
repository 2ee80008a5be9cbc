//! The SQL functions of kronfusion, each a thin shell over `kronfusion-core`.
//!
//! Most programs want `kronfusion::register`, which adds these together with the planning rules that let
//! them use the memory pool, scan more than once and name the file of a bad sample.

mod arguments;
mod error;
mod estimator;
pub mod expr_fn;
mod finished;
mod memory;
mod models;
mod planning;
mod progress;
mod run;
mod scalar;
mod scalars;
mod tensor_agg;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

pub use error::Failure;
use kronfusion_core::Method;
pub use progress::Progress;

/// What the planning rules of the `kronfusion` crate and its workers need from the functions.
#[doc(hidden)]
pub mod execution {
    use super::{ScalarUDF, scalars};
    pub use crate::arguments::to_json;
    pub use crate::error::{OrFail, fail, to_datafusion};
    pub use crate::estimator::{Aggregation, Estimator, Found, SampleReader};
    pub use crate::finished::split;
    pub use crate::memory::{machine_memory, pool_size};
    use crate::models::Pack;
    pub use crate::models::{is_model, pack_model, shared_model};
    pub use crate::planning::{ShapeLiterals, TensorChecks};
    pub use crate::run::{FrontEnd, Run, RunSlot, Subsampling};
    pub use crate::scalars::cells::{finite, index_of};
    pub use crate::scalars::scores::scores;
    pub use crate::scalars::select::select_cells;
    pub use crate::tensor_agg::{TensorAgg, labelled_tensor_agg};

    /// Whether a scalar function is one of ours.
    pub fn is_tensor_function(function: &ScalarUDF) -> bool {
        function.inner().is::<crate::scalar::Scalar>() || function.inner().is::<Pack>()
    }

    /// One of our scalar functions as planning leaves it: for one call, whose models it remembers.
    pub fn planned_function(name: &str) -> Option<ScalarUDF> {
        let specs = scalars::ALL
            .iter()
            .chain(&scalars::cells::ALL)
            .copied()
            .chain([&scalars::scores::SPEC, &scalars::select::SPEC]);
        specs.map(|spec| spec.for_one_call()).chain([Pack::udf()]).find(|function| function.name() == name)
    }
}

/// Every aggregate function.
pub fn aggregate_functions() -> Vec<AggregateUDF> {
    let estimators = Method::ALL.iter().map(|&method| estimator::Estimator::new(method).into());
    estimators.chain([tensor_agg::TensorAgg::new().into()]).collect()
}

/// Every scalar function.
pub fn scalar_functions() -> Vec<ScalarUDF> {
    scalars::ALL.iter().map(|spec| spec.udf()).collect()
}
