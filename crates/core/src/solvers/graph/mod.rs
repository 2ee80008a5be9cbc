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
pub(crate) use selection::{ModeGraph, separately};
pub(crate) use sum::search as search_sum;
