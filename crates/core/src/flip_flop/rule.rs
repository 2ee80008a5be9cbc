//! How one mode's factor follows from its partial trace.

use std::sync::Arc;

use itertools::Itertools;

use super::existence::CURES;
use crate::linalg::{self, Matrix};
use crate::sparse::{self, Choice, Family};
use crate::teralasso::Problem;
use crate::{Axes, Error, Job, Options, Penalty, Result, Shape, grid, whitener};

/// What the iteration is a fixed point of.
#[derive(Debug, Clone)]
pub(super) enum Rule {
    /// Θ_k becomes the inverse of its mode Gram: the maximum-likelihood estimate.
    Inverse(Option<Arc<Shrinkage>>),
    /// Θ_k becomes the graphical lasso of its mode's correlations: Tlasso.
    Lasso(Box<Lasso>),
}

impl Rule {
    /// The same rule with no penalty left to choose.
    pub fn fixed(&self) -> Self {
        let mut rule = self.clone();
        if let Self::Lasso(lasso) = &mut rule {
            lasso.choices_left = 0;
        }
        rule
    }

    /// The residual at which to choose the penalty. A count of edges is checked again on the finished model.
    pub fn choose_below(&self, tol: f64) -> f64 {
        if matches!(self, Self::Lasso(lasso) if lasso.chosen) { tol } else { tol.max(1e-2) }
    }

    /// Goes on from where another iteration left the factors.
    pub fn take_factors(&mut self, other: Self) {
        if let (Self::Lasso(ours), Self::Lasso(theirs)) = (self, other) {
            ours.factors = theirs.factors;
        }
    }

    /// The partial trace that the rule works on, given that of the samples.
    pub fn prepare(&self, mode: usize, trace: &Matrix, roots: &[Matrix]) -> Matrix {
        match self {
            Self::Inverse(Some(shrinkage)) => shrinkage.apply(mode, trace, roots),
            _ => trace.clone(),
        }
    }

    /// The residual of one mode, from its partial trace scaled to a mean diagonal of 1.
    pub fn residual(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<f64> {
        match self {
            Self::Inverse(_) => {
                let entries = |j: usize| {
                    trace.col_as_slice(j).iter().enumerate().map(move |(i, g)| g - f64::from(i == j))
                };
                let squares: f64 = (0..trace.ncols()).flat_map(entries).map(|error| error * error).sum();
                Ok(linalg::greatest([(squares / trace.nrows() as f64).sqrt()]))
            }
            Self::Lasso(lasso) => lasso.residual(mode, trace, root),
        }
    }

    /// Updates one mode's root, given its partial trace and the largest residual known. Returns its residual after.
    pub fn update(
        &mut self,
        axes: &Axes,
        mode: usize,
        (trace, residual): (&Matrix, f64),
        root: &mut Matrix,
        job: &Job,
    ) -> Result<f64> {
        let diverged = || {
            Error::NoEstimate(format!(
                "no maximum-likelihood estimate exists: the factor of {} grows without bound, as some of its \
                 indices depend on each other within part of the other modes; {CURES}",
                axes.describe_mode(mode)
            ))
        };
        match self {
            Self::Inverse(_) => {
                let step = linalg::invert_lower(&linalg::cholesky(trace.clone()).ok_or_else(diverged)?);
                *root = linalg::product(step.as_ref(), root.as_ref());
                Ok(0.0)
            }
            Self::Lasso(lasso) => {
                let residual = lasso.update(mode, trace, residual, root, job)?;
                *root = whitener::root(&lasso.factors[mode]).ok_or_else(diverged)?;
                Ok(residual)
            }
        }
    }
}

/// Replaces the scatter C by (1 − α) C + α diag(C).
#[derive(Debug)]
pub(super) struct Shrinkage {
    shape: Shape,
    weight: f64,
    variances: Vec<f64>,
}

impl Shrinkage {
    /// A cell of variance zero takes the smallest positive variance.
    pub fn new(shape: &Shape, weight: f64, mut variances: Vec<f64>) -> Result<Self> {
        let least = variances.iter().copied().filter(|&variance| variance > 0.0).reduce(f64::min);
        let least =
            least.ok_or_else(|| Error::NoEstimate("no estimate exists: every cell is constant".into()))?;
        variances.iter_mut().for_each(|variance| *variance = variance.max(least));
        Ok(Self { shape: shape.clone(), weight, variances })
    }

    pub fn variances(&self) -> &[f64] {
        &self.variances
    }

    fn apply(&self, mode: usize, trace: &Matrix, roots: &[Matrix]) -> Matrix {
        let diagonals =
            roots.iter().map(|root| root.col_iter().map(|column| column.squared_norm_l2()).collect());
        let target = grid::contract(&self.shape, &self.variances, &diagonals.collect_vec(), mode);
        let mut shrunk = linalg::congruence(roots[mode].as_ref(), &linalg::from_diagonal(&target));
        shrunk *= faer::Scale(self.weight / self.shape.fibres(mode) as f64);
        linalg::add_scaled(1.0 - self.weight, trace, &mut shrunk);
        shrunk
    }
}

/// The state of Tlasso.
#[derive(Debug, Clone)]
pub(super) struct Lasso {
    /// The factors, with their exact zeros.
    pub factors: Vec<Matrix>,
    pub choice: Choice,
    /// How many more times the penalty may be chosen, each once the modes have settled under the last.
    pub choices_left: usize,
    chosen: bool,
    axes: Axes,
    n: u64,
    options: Options,
}

impl Lasso {
    pub fn new(axes: &Axes, n: u64, options: &Options, roots: &[Matrix]) -> Result<Self> {
        let shape = axes.shape();
        let (rho, choices_left) = match &options.penalty {
            Penalty::Rho(rho) => (rho.expand("rho", shape)?, 0),
            Penalty::Chosen => (sparse::unit_penalties(shape, n), 1),
            Penalty::Edges(_) => (sparse::unit_penalties(shape, n), 6),
        };
        let (factors, choice) =
            (roots.iter().map(whitener::square).collect(), Choice { rho, ..Choice::default() });
        let options = Options { max_iterations: None, ..options.clone() };
        Ok(Self { factors, choice, choices_left, chosen: false, axes: axes.clone(), n, options })
    }

    /// The graphical lasso of one mode, the current factor on its scale, and the standard deviations.
    fn problem(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<(Problem, Matrix, Vec<f64>)> {
        let (problem, deviations) = Problem::of_correlations(&self.axes, mode, &unwhitened(trace, root))?;
        let mut factor = linalg::scaled(&self.factors[mode], &deviations);
        // Its overall scale belongs to no mode. The inverse of the right one has a unit diagonal.
        let inverse = linalg::invert_lower(root);
        let variances = inverse
            .row_iter()
            .zip(&deviations)
            .map(|(row, deviation)| row.squared_norm_l2() / deviation.powi(2));
        factor *= faer::Scale(linalg::mean(&variances.collect_vec()));
        Ok((problem.with_rho(&self.choice.rho[mode..=mode]), factor, deviations))
    }

    fn residual(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<f64> {
        let (problem, factor, _) = self.problem(mode, trace, root)?;
        Ok(problem.evaluate(vec![factor])?.residual)
    }

    fn update(
        &mut self,
        mode: usize,
        trace: &Matrix,
        residual: f64,
        root: &Matrix,
        job: &Job,
    ) -> Result<f64> {
        let (problem, factor, deviations) = self.problem(mode, trace, root)?;
        // The other modes will move this one again, by a share of how far it moves now.
        let tol = (0.02 * residual.min(1.0)).max(self.options.tol / 4.0);
        let solution = problem.solve(Some(vec![factor]), tol, None, job)?;
        let scales = deviations.iter().map(|deviation| deviation.recip()).collect_vec();
        self.factors[mode] = linalg::scaled(&solution.point.factors[0], &scales);
        Ok(solution.point.residual)
    }

    /// Chooses the penalty from every mode's partial trace. Returns whether that changed it.
    pub fn choose(&mut self, traces: &[Matrix], roots: &[Matrix], job: &Job) -> Result<bool> {
        self.choices_left -= 1;
        if let (Penalty::Edges(edges), true) =
            (&self.options.penalty, std::mem::replace(&mut self.chosen, true))
        {
            let wanted = sparse::reachable(&edges.expand("edges", self.axes.shape())?, self.axes.shape());
            if self
                .factors
                .iter()
                .zip(wanted)
                .all(|(factor, wanted)| sparse::near(linalg::edge_count(factor), wanted))
            {
                self.choices_left = 0;
                return Ok(false);
            }
        }
        let grams = traces.iter().zip(roots).map(|(trace, root)| unwhitened(trace, root)).collect_vec();
        let independence = vec![1.0; grams.len()];
        self.choice =
            Family::of_correlations(&self.axes, self.n, &grams, &independence)?.choose(&self.options, job)?.0;
        Ok(true)
    }
}

/// A mode's Gram with only the other modes whitened.
fn unwhitened(trace: &Matrix, root: &Matrix) -> Matrix {
    linalg::congruence(linalg::invert_lower(root).as_ref(), trace)
}
