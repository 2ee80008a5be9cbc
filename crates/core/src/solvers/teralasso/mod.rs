//! The TeraLasso estimator of Greenewald, Zhou and Hero ("Tensor graphical lasso"): the sparse Kronecker-sum precision that minimises
//!
//! −log det Ω + Σ_k m_k (⟨S_k, Ψ_k⟩ + ρ_k Σ_{i≠j} |Ψ_k\[i,j\]|).
//!
//! Time goes to eigendecompositions, and no one method takes few of them on every problem:
//!
//! - [`newton`] needs about five, but only works on a well-conditioned problem or near the solution.
//! - [`admm`] always converges, in tens of iterations on simulated data and thousands on some real data.
//! - [`proximal`] finishes those in tens of steps, each of which factorises the Hessian on the support.
//!
//! So Newton's method runs for as long as it makes good progress, ADMM takes over when it does not, and the
//! proximal method starts once ADMM has spent as much as it is likely to cost. With one mode, [`columns`]
//! finds any solution but a dense one before them.

mod admm;
mod columns;
pub(crate) mod concave;
pub(crate) mod hessian;
mod newton;
mod problem;
mod proximal;
pub(crate) mod restricted;
mod smooth;
#[cfg(test)]
mod tests;

use admm::Admm;
use itertools::Itertools;
use newton::Solver;
pub(crate) use problem::{FORBIDDEN, Point, Problem, least_subgradient};
pub(crate) use smooth::split;

use crate::linalg::{self, Eigen, Matrix};
use crate::{Error, Job, Message, Part, Result, Shape, message};

/// The most iterations where the user sets no limit.
const MOST_ITERATIONS: usize = 10_000;

/// If Newton's method has spent so many eigendecompositions for nothing, ADMM gets so many times as long.
const BACKOFF: (f64, f64) = (15.0, 3.0);

/// The memory that the solver cannot do without.
pub(crate) fn solver_bytes(shape: &Shape) -> usize {
    shape.factor_entries().saturating_mul(20 * size_of::<f64>())
}

/// The best point found, and the iterations it took.
#[derive(Debug, Clone)]
pub(crate) struct Solution {
    pub point: Point,
    pub iterations: usize,
}

/// One run of the solver.
struct Search<'a> {
    problem: &'a Problem,
    job: &'a Job,
    tol: f64,
    limit: usize,
    iterations: usize,
    /// A point within the tolerance, or else the one with the least objective.
    best: Point,
}

impl Search<'_> {
    fn done(&self) -> bool {
        self.best.residual <= self.tol || self.iterations >= self.limit
    }

    fn count_iteration(&mut self) -> Result<()> {
        self.iterations += 1;
        self.job.report(self.best.residual)
    }

    /// Keeps `point` if it is the best so far, and returns whether it was.
    fn offer(&mut self, point: Point) -> bool {
        // Near the solution the objective moves by less than its rounding, and the residual decides.
        let gain = self.best.objective - point.objective;
        let level = gain.abs() < 1e-11 * (1.0 + point.objective.abs());
        let better = point.residual <= self.tol
            || if level { point.residual < self.best.residual } else { gain > 0.0 };
        if better {
            self.best = point;
        }
        better
    }

    fn run(&mut self) -> Result<()> {
        columns::descend(self)?;
        let start = self.best.factors.clone();
        let mut newton_cost = newton::descend(self, Solver::Iterative(5.0))?;
        if self.done() {
            return Ok(());
        }
        if self.best.residual > 1.0 {
            // Newton's method has only made the factors dense.
            self.best = self.problem.evaluate(start)?;
        }
        let mut admm = Admm::new(self.problem, &self.best, self.job);
        let (mut since_newton, mut since_proximal, mut patience) = (0.0, 0.0, 1.0);
        while !self.done() {
            let steps = (self.iterations / 8).clamp(8, 50).min(self.limit - self.iterations);
            for _ in 0..steps {
                admm.step()?;
                self.count_iteration()?;
            }
            self.offer(self.problem.evaluate(admm.sparse())?);
            since_newton += steps as f64;
            since_proximal += steps as f64;
            if !self.done() && self.best.residual < 0.3 && since_newton >= newton_cost {
                let budget = Solver::Iterative(6.0 + self.iterations as f64 / 4.0);
                let (before, cost) = (self.best.residual, newton::descend(self, budget)?);
                (newton_cost, since_newton) = (
                    cost * if self.best.residual < before || cost < BACKOFF.0 { 1.0 } else { BACKOFF.1 },
                    0.0,
                );
            }
            if !self.done() && since_proximal >= patience * proximal::cost(&admm.sparse()) {
                proximal::finish(self, &admm)?;
                (since_proximal, patience) = (0.0, 3.0 * patience);
            }
        }
        Ok(())
    }
}

impl Problem {
    /// Minimises from `start`, or else from the best diagonal factors, with the penalties as they stand.
    ///
    /// It fails if the residual stays above `tol`, unless the caller sets a `limit` on the iterations.
    pub fn solve(
        &self,
        start: Option<Vec<Matrix>>,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Solution> {
        self.check_bounded()?;
        let problem = &self.screened();
        let best = problem.evaluate(start.map_or_else(|| problem.start(), Ok)?)?;
        let mut search =
            Search { problem, job, tol, limit: limit.unwrap_or(MOST_ITERATIONS), iterations: 0, best };
        // Entering the pool once saves waking it for every matrix product.
        if self.sizes.iter().any(|&d| d >= 32) { rayon::scope(|_| search.run()) } else { search.run() }?;
        let Search { best: point, iterations, .. } = search;
        if limit.is_none() {
            self.check_resolved(&point.factors, &point.eigen)?;
        }
        if point.residual <= tol || limit.is_some() && point.residual.is_finite() {
            return Ok(Solution { point, iterations });
        }
        let cause = format!("the residual is still {:.1e} after {iterations} iterations", point.residual);
        Err(Error::NoEstimate(self.obstacle(&cause)))
    }

    /// Fails if a factor with edges has eigenvalues so far apart that an eigensolver finds the least only as rounding.
    pub fn check_resolved(&self, factors: &[Matrix], eigen: &[Eigen]) -> Result<()> {
        let least: f64 = eigen.iter().map(Eigen::least).sum();
        let is_unresolved = |(factor, eigen): (&Matrix, &Eigen)| {
            f64::EPSILON * linalg::greatest(eigen.values.iter().copied()) > least
                && linalg::edge_count(factor) > 0
        };
        if factors.iter().zip(eigen).any(is_unresolved) {
            return Err(Error::NoEstimate(self.obstacle("the precision is singular to rounding")));
        }
        Ok(())
    }

    /// A failure, with what is likely to have kept the solver from converging.
    pub fn obstacle(&self, cause: &str) -> Message {
        /// Scales this far apart leave the factors few digits to share.
        const FAR_APART: f64 = 1e3;
        let range = |mode: usize| {
            let variances = linalg::diagonal(&self.grams[mode]);
            let (low, high) = variances.iter().position_minmax_by(|a, b| a.total_cmp(b)).into_option()?;
            Some(((variances[high] / variances[low]).sqrt(), mode, low, high))
        };
        match (0..self.sizes.len()).filter_map(range).max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((ratio, mode, low, high)) if ratio > FAR_APART => message![
                format!("{cause}; the scale of "), self.describe(mode, &[high]), format!(" is {ratio:.0e} times that of "),
                self.describe(mode, &[low]), ", and a sum model cannot absorb that";
                "standardise the indices, or use ", Part::Estimator("gemini".into()), " or ", Part::Estimator("tlasso".into())
            ],
            _ => message![
                cause; "raise ", Part::setting("rho"), ", ", Part::setting("tol"), " or ", Part::setting("max_iterations")
            ],
        }
    }
}

/// The time of one eigendecomposition of each factor, as the number of multiply-adds of a matrix product.
fn eigen_cost(sizes: &[usize]) -> f64 {
    sizes.iter().map(|&d| d as f64).map(|d| d * d * (4.0 * d + 1200.0)).sum()
}
