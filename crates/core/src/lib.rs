//! The mathematics of kronfusion: covariance and dependence graphs of tensor-valued samples.
//!
//! [`Samples`] stream into a mergeable accumulator, and a solver runs on what that holds.
//!
//! | accumulator | holds | solvers |
//! | --- | --- | --- |
//! | [`GramAccumulator`] | mode [`Grams`] | [`teralasso()`], [`teralasso_path`], [`gemini`] |
//! | [`SampleAccumulator`] | the samples, their scatter or a subsample | [`flip_flop()`], [`tlasso`] |
//!
//! Each returns a [`Fit`] with a [`Model`]. Modes and indices count from 0 here, and from 1 in messages.
//!
//! ```
//! use kronfusion_core::{Graph, Kind, Options, Samples, Shape, flip_flop};
//!
//! let shape = Shape::new([4, 6])?;
//! let truth = Graph::Chain.model(Kind::Product, shape.clone().into(), 0)?;
//! let seeds: Vec<u64> = (0..5000).collect();
//! let fit = flip_flop(&Samples::new(shape, truth.sample(&seeds)?)?, &Options::default())?;
//! assert!(fit.converged && fit.model()?.thompson(&truth)? < 0.2);
//! # Ok::<(), kronfusion_core::Error>(())
//! ```

mod anderson;
mod error;
mod fit;
mod flip_flop;
mod grams;
mod grid;
mod job;
mod kernel;
mod linalg;
mod mean;
mod model;
mod options;
mod pass;
mod samples;
mod shape;
mod simulate;
mod sparse;
mod spectrum;
mod teralasso;
mod whitener;

pub use error::{Error, Result};
pub use fit::{Fit, PathPoint};
pub use flip_flop::{Moments, SampleAccumulator, SampleState, Scans, Stage, Tracer, flip_flop, tlasso};
pub use grams::{GramAccumulator, Grams};
pub use job::{Job, Lease, Monitor};
pub use kernel::Real;
pub use linalg::{Matrix, flatten, square_matrix};
pub use mean::Centring;
pub use model::{Edge, Kind, Model, Norm};
pub use options::{Method, Missing, Options, Penalty, PerMode, Updates, parse_labels};
pub use samples::{Samples, Width};
pub use shape::{Axes, Labels, MAX_CELLS, MAX_ORDER, SHAPES_DIFFER, Shape};
pub use simulate::Graph;
pub use sparse::{gemini, sparse_solver_bytes, teralasso, teralasso_path};
pub use whitener::Whitener;
