//! The count penalty: a search for the graph with the least BIC, and the maximum-likelihood model on that graph.
//!
//! The lasso needs its false edges to be nearly independent of the true ones, which strong correlation rules out.
//! Stepwise selection has no such condition (Johnson, Jalali and Ravikumar, "High-dimensional sparse inverse
//! covariance estimation using greedy methods").
//!
//! - [`criterion`] prices edges, and [`neighbourhoods`] chooses them for one mode by regressions.
//! - [`newton`] maximises a likelihood on a graph: that of one mode in [`selection`], or a sum model's in [`barrier`].
//! - [`sum`] searches for a sum model's graph, and [`moves`] tells it which edges to add and to drop.

mod barrier;
mod criterion;
mod moves;
mod neighbourhoods;
mod newton;
mod selection;
mod sum;

pub(crate) use criterion::{Criterion, independence};
pub(crate) use moves::Moves;
pub(crate) use selection::{ModeGraph, separately};
pub(crate) use sum::{Outset, outset, refit as refit_sum, search as search_sum};

use crate::Matrix;

/// Whether choosing a graph again has changed so many of a factor's edges that it has not settled.
pub(crate) fn differs_much(before: &Matrix, after: &Matrix) -> bool {
    /// On real data about this share of the edges come and go for ever.
    const SETTLED: f64 = 0.02;
    let only_in = |a: &Matrix, b: &Matrix| crate::linalg::edges(a).filter(|&pair| b[pair] == 0.0).count();
    (only_in(before, after) + only_in(after, before)) as f64
        > SETTLED * crate::linalg::edge_count(before) as f64
}
