//! A proximal point method whose subproblems are solved by semismooth Newton steps on their duals.
//!
//! A subproblem minimises f(X) + g(Z) + σ ‖X − C‖² / 2 + τ ‖Z − C‖² / 2 subject to X = Z, for the smooth part
//! f, the penalty g and a centre C. Its dual is concave and differentiable in the multiplier Y, with gradient
//! X(Y) − Z(Y), so a line search makes Newton's method converge from anywhere. Each step solves
//! (H + σ + τ) u = (H + σ)(X − Z) on the support of Z, by Cholesky: on real data that system is too
//! ill-conditioned for conjugate gradients alone.

use itertools::{Itertools, izip};

use super::admm::Admm;
use super::hessian::{Hessian, MOST_DENSE, Support};
use super::newton::{self, Solver};
use super::problem::soft_threshold;
use super::smooth::Prox;
use super::{Problem, Search, eigen_cost};
use crate::kernel::dot;
use crate::linalg::{self, Matrix};
use crate::{Result, Width};

const MOST_STEPS: usize = 80;

/// About what finishing from these factors takes, in ADMM steps.
pub(super) fn cost(factors: &[Matrix]) -> f64 {
    let entries: usize = factors.iter().map(|factor| factor.nrows() + linalg::edge_count(factor)).sum();
    let (n, sizes) = (entries as f64, factors.iter().map(Matrix::nrows).collect_vec());
    if entries > MOST_DENSE {
        f64::INFINITY
    } else {
        3.0 * (8.0 + n * n * (n / 6.0 + 200.0) / eigen_cost(&sizes))
    }
}

/// Goes on from where ADMM is, until the search is done or this has had its share of steps.
pub(super) fn finish(search: &mut Search<'_>, admm: &Admm<'_>) -> Result<()> {
    let sigma = admm.sigma.iter().map(|sigma| 0.02 * sigma).collect_vec();
    let mut subproblem = Subproblem { problem: search.problem, centre: admm.sparse(), sigma };
    let mut dual = subproblem.at(admm.multipliers(), admm.eigenvalues.clone())?;
    let mut polished = false;
    for _ in 0..MOST_STEPS {
        let support = Support::new(&search.problem.sizes, |k, i, j| dual.sparse[k][(i, j)] != 0.0);
        let Some((step, length)) =
            support.lease(search.job).and_then(|_lease| subproblem.newton_step(&dual, &support))
        else {
            break;
        };
        let taken;
        (dual, taken) = subproblem.search_line(&dual, &step, length)?;
        search.count_iteration()?;
        let point = search.problem.evaluate(dual.sparse.clone())?;
        let moved = combine(&dual.sparse, &subproblem.centre, |_| -1.0);
        let stalled = point.residual > 0.1 * search.best.residual
            && (point.objective - search.best.objective).abs() < 1e-7;
        search.offer(point);
        // X is only known to rounding over σ, which an ill-conditioned Hessian magnifies. Primal steps do better.
        if stalled && !std::mem::replace(&mut polished, true) {
            newton::descend(search, Solver::Cholesky)?;
        } else if !stalled {
            polished = false;
        }
        if search.done() {
            break;
        }
        // The subproblem counts as solved once its error is a fifth of how far it has moved.
        if inner(&dual.gap, &dual.gap) < 0.04 * inner(&moved, &moved) {
            // Keeping only the subgradient of the penalty in Y leaves Z where it is.
            let multipliers = combine(&dual.multipliers, &moved, |k| -subproblem.tau(k));
            subproblem.centre = dual.sparse;
            subproblem.sigma.iter_mut().for_each(|sigma| *sigma *= if taken > 0.5 { 0.2 } else { 0.5 });
            dual = subproblem.at(multipliers, dual.smooth.eigenvalues())?;
        }
    }
    Ok(())
}

struct Subproblem<'a> {
    problem: &'a Problem,
    centre: Vec<Matrix>,
    sigma: Vec<f64>,
}

/// A multiplier Y with its X, its Z and X − Z.
struct Dual {
    multipliers: Vec<Matrix>,
    smooth: Prox,
    sparse: Vec<Matrix>,
    gap: Vec<Matrix>,
}

impl Subproblem<'_> {
    /// Holding Z more firmly than X keeps steps from crossing many kinks at once.
    fn tau(&self, mode: usize) -> f64 {
        10.0 * self.sigma[mode]
    }

    fn sparse(&self, multipliers: &[Matrix]) -> Vec<Matrix> {
        let of_mode = |k: usize| {
            let softness = self.tau(k).recip();
            faer::zip!(&self.centre[k], &multipliers[k], &self.problem.penalties[k])
                .map(|faer::unzip!(c, y, rho)| soft_threshold(c + y * softness, rho * softness))
        };
        (0..self.sigma.len()).map(of_mode).collect()
    }

    fn at(&self, multipliers: Vec<Matrix>, eigenvalues: Vec<Vec<f64>>) -> Result<Dual> {
        let pull = |k: usize| faer::Scale(self.sigma[k]) * &self.centre[k] - &multipliers[k];
        let (smooth, sparse) =
            (Prox::new(self.problem, &self.sigma, pull, eigenvalues, Width::F64)?, self.sparse(&multipliers));
        let gap = combine(&smooth.factors, &sparse, |_| -1.0);
        Ok(Dual { multipliers, smooth, sparse, gap })
    }

    /// The Newton step in Y, and how far along it the dual would rise if X were linear in Y.
    fn newton_step(&self, dual: &Dual, support: &Support) -> Option<(Vec<Matrix>, f64)> {
        let hessian = Hessian::new(&dual.smooth.eigen, &dual.smooth.spectrum);
        let both = (0..self.sigma.len()).map(|k| self.sigma[k] + self.tau(k)).collect_vec();
        let taus = support.iter().map(|(k, i, j)| self.tau(k) * support.weight(k, i, j).sqrt()).collect_vec();
        let enough = 1e-6 * inner(&dual.gap, &dual.gap);
        let small = |r: &[f64]| {
            let errors = r.iter().zip(&taus).map(|(r, tau)| r / tau).collect_vec();
            dot(&errors, &errors) <= enough
        };
        let side = support.gather(&hessian.apply(&dual.gap, &self.sigma));
        let u = hessian.solve(support, &both, side, small)?;
        let retreat = combine(&dual.gap, &support.scatter(&u), |_| -1.0);
        let step = hessian.apply(&retreat, &self.sigma);

        let rising = |length: f64| {
            let smooth = combine(&dual.smooth.factors, &retreat, |_| -length);
            let sparse = self.sparse(&combine(&dual.multipliers, &step, |_| length));
            inner(&step, &combine(&smooth, &sparse, |_| -1.0)) >= 0.0
        };
        // Bisecting in the logarithm ends just past the top, so the next support has the entries that made it.
        let (mut short, mut long) = (1e-6f64, 1.0f64);
        for _ in 0..if rising(0.95) { 0 } else { 9 } {
            let middle = (short * long).sqrt();
            *(if rising(middle) { &mut short } else { &mut long }) = middle;
        }
        Some((step, long))
    }

    /// Shortens a step until it does not overshoot the top of the dual by much.
    fn search_line(&self, from: &Dual, step: &[Matrix], mut length: f64) -> Result<(Dual, f64)> {
        let slope = inner(step, &from.gap);
        loop {
            let dual = self.at(combine(&from.multipliers, step, |_| length), from.smooth.eigenvalues())?;
            if inner(step, &dual.gap) > -0.5 * slope || length < 1e-4 {
                return Ok((dual, length));
            }
            length /= 2.0;
        }
    }
}

/// A_k + weight(k) B_k.
fn combine(a: &[Matrix], b: &[Matrix], weight: impl Fn(usize) -> f64) -> Vec<Matrix> {
    let mut sums = a.to_vec();
    izip!(0.., &mut sums, b).for_each(|(k, sum, b)| linalg::add_scaled(weight(k), b, sum));
    sums
}

fn inner(a: &[Matrix], b: &[Matrix]) -> f64 {
    a.iter().zip(b).map(|(a, b)| linalg::inner(a, b) / a.nrows() as f64).sum()
}
