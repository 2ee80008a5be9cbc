//! The mathematics of kronfusion: covariance and dependence graphs of tensor-valued samples.
//!
//! Each [`Method`] is an entry in one table of estimators. [`Samples`] stream into the mergeable [`Accumulator`] of a
//! pass, and the estimator then asks for another pass or gives its result: see [`Estimate`]. For samples or [`Grams`]
//! in memory, [`flip_flop()`], [`tlasso()`], [`teralasso()`] and [`gemini()`] do all that in one call.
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

mod axes;
mod error;
mod estimators;
mod fit;
mod grams;
mod grid;
mod inference;
mod job;
mod kernel;
mod linalg;
mod mean;
mod message;
mod model;
mod options;
mod passes;
mod reference;
mod samples;
mod selection;
mod shape;
mod simulate;
mod solvers;
mod transform;
mod units;
mod wire;

pub use axes::{Alignment, Axes, Labels};
pub use error::{Error, Result};
pub use estimators::flip_flop::flip_flop;
pub use estimators::gemini::gemini;
pub use estimators::teralasso::teralasso;
pub use estimators::teralasso_path::teralasso_path;
pub use estimators::tlasso::tlasso;
pub use estimators::{
    Estimate, Estimation, Estimator, Keys, Method, ModelArgument, Outcome, Reads, Returns, Step, Tested,
};
pub use fit::{Fit, PathPoint};
pub use grams::Grams;
pub use inference::{HeldOut, PairTest, Pairs, Prediction, Separability, Tests};
pub use job::{Job, Lease, Monitor};
pub use kernel::Real;
pub use linalg::{Matrix, flatten, square_matrix};
pub use mean::Centring;
pub use message::{Message, Part, Place, Plain, Wording};
pub use model::{Edge, Factor, Kind, Model, Norm, Score};
pub use options::{Missing, OptionSpec, Options, Penalty, parse_labels};
pub use passes::{Accumulator, Gaps, GramAccumulator, Request, State};
pub use samples::{Samples, Width};
pub use selection::Selection;
pub use shape::{MAX_CELLS, MAX_ORDER, Shape};
pub use simulate::Graph;
pub use transform::{Quantiles, Transform};
pub use units::{MOST_COUNTED_UNITS, Side};
