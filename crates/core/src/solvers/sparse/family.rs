//! The penalised problems behind one sparse model, for any penalty.

use std::sync::Arc;

use itertools::Itertools;

use super::Factors;
use crate::linalg::{self, Matrix};
use crate::solvers::teralasso::{Point, Problem, Solution};
use crate::{Axes, Grams, Job, Penalty, Result, Shape};

/// √(log p / (n m_k)) for each mode: the size of the largest sampling errors in its correlations.
pub(crate) fn unit_penalties(shape: &Shape, n: u64) -> Vec<f64> {
    let log_cells = (shape.cells().max(2) as f64).ln();
    (0..shape.order()).map(|mode| (log_cells / (n as f64 * shape.fibres(mode) as f64)).sqrt()).collect()
}

/// A convex likelihood of some factors, to which any penalty can be added.
pub(crate) trait Penalised: Send + Sync {
    /// For each mode, about the lasso penalties at which its pairs become edges.
    fn strengths(&self) -> Vec<Vec<f64>>;

    /// A stationary point under a penalty, from `start` or else from the lasso's solution.
    fn minimise(
        &self,
        penalty: (Penalty, &[f64]),
        start: Option<Vec<Matrix>>,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Solution>;

    /// Whether a refit of the edges of `point` is better begun from an `earlier` refit.
    fn prefers(&self, earlier: &Point, point: &Point) -> bool;

    /// The unpenalised fit on the edges of `start`.
    fn refit(&self, start: Vec<Matrix>, edges: &[Matrix], tol: f64, limit: usize, job: &Job)
    -> Result<Point>;
}

impl Penalised for Problem {
    fn strengths(&self) -> Vec<Vec<f64>> {
        self.grams().iter().map(|gram| linalg::edges(gram).map(|at| gram[at].abs()).collect()).collect()
    }

    fn minimise(
        &self,
        penalty: (Penalty, &[f64]),
        start: Option<Vec<Matrix>>,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Solution> {
        self.solve_penalised(penalty, start, tol, limit, job)
    }

    fn prefers(&self, earlier: &Point, point: &Point) -> bool {
        earlier.objective
            < self.tangent(Penalty::Count, &vec![0.0; self.sizes.len()], &point.factors).reassess(point).0
    }

    fn refit(
        &self,
        start: Vec<Matrix>,
        edges: &[Matrix],
        tol: f64,
        limit: usize,
        job: &Job,
    ) -> Result<Point> {
        Ok(self
            .tangent(Penalty::Count, &vec![0.0; self.sizes.len()], edges)
            .solve(Some(start), tol, Some(limit), job)?
            .point)
    }
}

/// One problem over all modes, or one graphical lasso for each.
pub(crate) struct Family {
    pub(super) shape: Shape,
    pub(super) n: u64,
    pub(super) penalty: Penalty,
    /// Each with the number of independent values behind it.
    parts: Vec<(Arc<dyn Penalised>, f64)>,
    /// What users' penalties are divided by.
    pub(super) variance: f64,
    /// The penalties that a path takes multiples of.
    pub(super) units: Vec<f64>,
}

/// A solution of each part.
#[derive(Debug, Clone)]
pub(crate) struct Solved {
    points: Vec<Point>,
    pub iterations: usize,
}

impl Solved {
    /// The factor of each mode.
    pub fn factors(&self) -> impl Iterator<Item = &Matrix> {
        self.points.iter().flat_map(|point| &point.factors)
    }

    pub fn edges(&self) -> Vec<usize> {
        self.factors().map(linalg::edge_count).collect()
    }

    pub fn estimate(&self) -> Factors {
        let residual = linalg::greatest(self.points.iter().map(|point| point.residual));
        Factors { factors: self.factors().cloned().collect(), residual, iterations: self.iterations }
    }
}

impl Family {
    pub fn of_sum(grams: &Grams, penalty: Penalty) -> Result<Self> {
        let problem = Problem::new(&grams.axes, 0, &grams.grams, grams.variance())?;
        Ok(Self::of_one(Arc::new(problem), (grams, 1), penalty))
    }

    /// For a precision that is some power of a Kronecker sum. The likelihood has that factor, and `rho` that root.
    pub fn of_one(problem: Arc<dyn Penalised>, (grams, power): (&Grams, i32), penalty: Penalty) -> Self {
        let (shape, n, power) = (grams.shape().clone(), grams.n, f64::from(power));
        let (parts, variance) =
            (vec![(problem, power * n as f64 * shape.cells() as f64)], grams.variance().powf(power.recip()));
        Self { units: unit_penalties(&shape, n), shape, n, penalty, parts, variance }
    }

    /// `independence` is the share of each mode's fibres that count as independent.
    pub fn of_correlations(
        axes: &Axes,
        n: u64,
        grams: &[Matrix],
        independence: &[f64],
        penalty: Penalty,
    ) -> Result<Self> {
        let shape = axes.shape().clone();
        let values = n as f64 * shape.cells() as f64;
        let part = |mode: usize| {
            Ok((
                Arc::new(Problem::of_correlations(axes, mode, &grams[mode])?.0) as _,
                values * independence[mode],
            ))
        };
        let parts = (0..grams.len()).map(part).collect::<Result<_>>()?;
        let units = unit_penalties(&shape, n)
            .iter()
            .zip(independence)
            .map(|(unit, share)| unit / share.sqrt())
            .collect();
        Ok(Self { shape, n, penalty, parts, variance: 1.0, units })
    }

    /// The size of each entry off the diagonal of each mode's Gram.
    pub(super) fn strengths(&self) -> impl Iterator<Item = Vec<f64>> {
        self.parts.iter().flat_map(|(problem, _)| problem.strengths())
    }

    /// Solves for these penalties, from an earlier solution if there is one.
    pub(super) fn solve(
        &self,
        rho: &[f64],
        from: Option<&Solved>,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Solved> {
        let mut solved = Solved { points: Vec::new(), iterations: 0 };
        for (part, (problem, _)) in self.parts.iter().enumerate() {
            let start = from.map(|from| from.points[part].factors.clone());
            let solution = problem.minimise((self.penalty, &rho[part..]), start, tol, limit, job)?;
            solved.iterations = solved.iterations.max(solution.iterations);
            solved.points.push(solution.point);
        }
        Ok(solved)
    }

    /// The unpenalised fit on the edges of `solved`, and its −2 log-likelihood up to a constant.
    pub(super) fn refit(
        &self,
        solved: &Solved,
        earlier: Option<&Solved>,
        tol: f64,
        job: &Job,
    ) -> Result<(Solved, f64)> {
        /// On real data a refit may have no minimum. Stopping early only understates the likelihood.
        const ITERATIONS: usize = 40;
        let (mut refitted, mut deviance) = (Solved { points: Vec::new(), iterations: 0 }, 0.0);
        for (part, ((problem, values), point)) in self.parts.iter().zip(&solved.points).enumerate() {
            // The last refit is the nearer start once few edges are new, as it has no shrinkage to undo.
            let on_support = |(earlier, factor): (&Matrix, &Matrix)| {
                faer::zip!(earlier, factor)
                    .map(|faer::unzip!(&earlier, &x)| if x == 0.0 { 0.0 } else { earlier })
            };
            let start = match earlier.map(|earlier| &earlier.points[part]) {
                Some(earlier) if problem.prefers(earlier, point) => {
                    earlier.factors.iter().zip(&point.factors).map(on_support).collect_vec()
                }
                _ => point.factors.clone(),
            };
            let point = problem.refit(start, &point.factors, tol, ITERATIONS, job)?;
            deviance += values * point.objective;
            refitted.points.push(point);
        }
        Ok((refitted, deviance))
    }
}
