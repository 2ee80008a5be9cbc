//! What an estimator returns.

use crate::{Axes, Centring, Error, Kind, Model, Penalty, Result, Shape};

/// A model with the account of how it was fitted, or the reason why there is none.
#[derive(Debug, Clone)]
pub struct Fit {
    /// The name of the function that made it.
    pub method: String,
    /// Product or sum.
    pub kind: Kind,
    /// The shape of the samples, with any names and labels.
    pub axes: Axes,
    /// The number of samples.
    pub n: u64,
    /// The number of incomplete samples that were skipped.
    pub dropped: u64,
    /// How many cells the samples lacked, if they were fitted with `missing: 'em'`.
    pub missing_cells: Option<u64>,
    /// What the units of the samples are called, and how many there are; `None` if each sample is one.
    pub unit: Option<String>,
    /// See `unit`. They are counted up to [`MOST_COUNTED_UNITS`](crate::MOST_COUNTED_UNITS).
    pub units: Option<u64>,
    /// The Fisher–Rao error of each factor, measured by leaving units out.
    pub errors: Option<Vec<f64>>,
    /// The structure of the mean; `None` for a model that was given, not fitted.
    pub centring: Option<Centring>,
    /// What the edges of a sparse model were charged for.
    pub penalty: Option<Penalty>,
    /// The size of that penalty in each mode, unless it is the count.
    pub rho: Option<Vec<f64>>,
    /// The shrinkage, for the flip-flop.
    pub shrinkage: Option<f64>,
    /// Whether the residual of this very model is within the tolerance.
    pub converged: bool,
    /// How far the model is from its optimality conditions.
    pub residual: Option<f64>,
    /// Iterations of the solver.
    pub iterations: u64,
    /// Scans of the table.
    pub passes: u64,
    /// The graphs that were tried, where one was chosen.
    pub path: Vec<PathPoint>,
    /// What a reader of the result should know.
    pub notes: Vec<String>,
    /// The model, or the problem.
    pub model: Result<Model, String>,
}

/// One graph of a search, or of a path of penalties.
#[derive(Debug, Clone, PartialEq)]
pub struct PathPoint {
    /// The penalty of each mode; empty where edges are counted.
    pub rho: Vec<f64>,
    /// The edges in each mode.
    pub edges: Vec<usize>,
    /// The BIC of the model refitted on those edges, less that of the empty graph. Lower is better.
    pub score: f64,
}

impl Fit {
    /// The account of a model that was given.
    pub fn given(model: Model) -> Self {
        let mut fit = Self::blank(format!("{}_model", model.kind()), model.kind(), model.axes().clone());
        (fit.converged, fit.model) = (true, Ok(model));
        fit
    }

    /// An account that waits for its outcome.
    pub(crate) fn blank(method: String, kind: Kind, axes: Axes) -> Self {
        Self {
            method,
            kind,
            axes,
            n: 0,
            dropped: 0,
            missing_cells: None,
            unit: None,
            units: None,
            errors: None,
            centring: None,
            penalty: None,
            rho: None,
            shrinkage: None,
            converged: false,
            residual: None,
            iterations: 0,
            passes: 0,
            path: Vec::new(),
            notes: Vec::new(),
            model: Err(String::new()),
        }
    }

    /// The model, or its problem as an error.
    pub fn model(&self) -> Result<&Model> {
        self.model.as_ref().map_err(|problem| Error::NoEstimate(problem.as_str().into()))
    }

    /// The root-mean-square Fisher–Rao error to expect of each factor of a maximum-likelihood product model.
    ///
    /// A factor of fixed determinant has (d + 2)(d − 1) / 2 parameters, and N = n m_k fibres inform each with
    /// variance 1 / N in this metric. The term d / 2 is the next order of the Wishart distribution.
    pub fn expected_errors(&self) -> Option<Vec<f64>> {
        self.expected_errors_at(
            &self.model.as_ref().map_or_else(|_| self.axes.shape().sizes().to_vec(), Model::ranks),
        )
    }

    /// The same for modes of these ranks.
    pub(crate) fn expected_errors_at(&self, ranks: &[usize]) -> Option<Vec<f64>> {
        let shape = Shape::new(ranks.iter().copied()).ok()?;
        let n = self.n.checked_sub(u64::from(self.centring == Some(Centring::Cell)))? as f64;
        let error = |(mode, &d): (usize, &usize)| {
            let (d, fibres) = (d as f64, n * shape.fibres(mode) as f64);
            ((d + 2.0) * (d - 1.0) / 2.0 / (fibres - d / 2.0).max(0.0)).sqrt()
        };
        // Shrinkage trades this error for a bias that n and the shape do not tell.
        (self.shrinkage == Some(0.0)).then(|| shape.sizes().iter().enumerate().map(error).collect())
    }
}
