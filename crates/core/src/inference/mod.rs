//! How sure an estimate is, from the differences between the units that were sampled.
//!
//! [`gauge`] measures what the samples are worth, [`pairs`] tests edges and their differences, and [`separability`]
//! tests the product model itself.

mod gauge;
mod pairs;
mod separability;

pub(crate) use gauge::{Gauge, worth_of};
pub(crate) use pairs::test_pairs;
pub use pairs::{PairTest, Pairs};
pub use separability::Separability;
pub(crate) use separability::test_separability;

use crate::Fit;

/// What the tests of one group of samples found.
#[derive(Debug, Clone)]
pub struct Tests {
    /// The product model of all the samples.
    pub fit: Fit,
    /// The two groups that were compared, the greater key last; or none.
    pub groups: Vec<String>,
    /// Every pair of indices in every mode, or none if they were not asked for.
    pub pairs: Pairs,
    /// The test of the model, or why there is none; `None` if it was not asked for.
    pub separability: Option<Result<Separability, String>>,
}

/// How well one estimator predicts the units that it has not seen.
#[derive(Debug, Clone)]
pub struct Prediction {
    /// The estimator or the baseline.
    pub method: String,
    /// The figures, or why it has none.
    pub held_out: Result<HeldOut, String>,
}

/// A log-likelihood per cell.
#[derive(Debug, Clone, Copy)]
pub struct HeldOut {
    /// Its mean over the held-out cells.
    pub log_likelihood: f64,
    /// The standard error of that.
    pub standard_error: f64,
    /// How far it is below the best estimator's.
    pub loss: f64,
    /// The standard error of that difference, which is far smaller as both saw the same units.
    pub loss_error: f64,
}
