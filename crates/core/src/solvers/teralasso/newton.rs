//! Newton's method within an orthant, with conjugate gradients on the entries that may move.

use itertools::{Itertools, izip};

use super::hessian::{Hessian, Support};
use super::problem::least_subgradient;
use super::{Search, eigen_cost};
use crate::Result;
use crate::linalg::{self, Matrix};

/// How the Newton equations are solved.
#[derive(Debug, Clone, Copy)]
pub(super) enum Solver {
    /// By conjugate gradients, at the cost of at most this many eigendecompositions.
    Iterative(f64),
    Cholesky,
}

/// Takes Newton steps from the best point while they work. Returns their cost, in eigendecompositions.
pub(super) fn descend(search: &mut Search<'_>, solver: Solver) -> Result<f64> {
    let (mut cost, mut setbacks) = (0.0, 0);
    while !search.done() && setbacks < 3 {
        let before = search.best.residual;
        let (direction, spent) = Direction::new(search, solver);
        cost += spent;
        let Some(direction) = direction else { break };
        search.count_iteration()?;
        let from = search.best.factors.clone();
        let mut length = 1.0;
        while !search.offer(search.problem.evaluate(direction.follow(&from, length))?) {
            (cost, length, setbacks) = (cost + 1.0, length / 2.0, setbacks + 1);
            if setbacks == 3 {
                return Ok(cost);
            }
        }
        cost += 1.0;
        setbacks += usize::from(search.best.residual > 0.6 * before);
        if search.best.residual > before.max(1.0) {
            break;
        }
    }
    Ok(cost)
}

struct Direction {
    support: Support,
    step: Vec<f64>,
    /// The sign that each coordinate keeps, or 0 if it has no penalty and so no kink at zero.
    signs: Vec<f64>,
}

impl Direction {
    /// Also returns the cost. There is no direction if finding one would exceed the budget.
    fn new(search: &Search<'_>, solver: Solver) -> (Option<Self>, f64) {
        let Search { problem, best: point, tol, .. } = search;
        let at = |k: usize, i: usize, j: usize| {
            (point.factors[k][(i, j)], point.gradient[k][(i, j)], problem.penalties[k][(i, j)])
        };
        let violation = |(k, i, j): (usize, usize, usize)| {
            let (x, g, rho) = at(k, i, j);
            least_subgradient(x, g, rho).abs() * problem.scales[k][i] * problem.scales[k][j]
        };
        // Where the Hessian is ill-conditioned, an error on the edges shows as false violations off them, and
        // one such entry that is put back on zero spoils the whole step. So the edges are settled first.
        let noise = match solver {
            Solver::Iterative(_) => 0.0,
            Solver::Cholesky => {
                let edges = Support::new(&problem.sizes, |k, i, j| at(k, i, j).0 != 0.0);
                10.0 * linalg::greatest(edges.iter().map(violation))
            }
        };
        let support =
            Support::new(&problem.sizes, |k, i, j| at(k, i, j).0 != 0.0 || violation((k, i, j)) > noise);
        let (mut side, mut signs, mut scales) = (Vec::new(), Vec::new(), Vec::new());
        for (k, i, j) in support.iter() {
            let ((x, g, rho), weight) = (at(k, i, j), support.weight(k, i, j));
            side.push(-weight * least_subgradient(x, g, rho));
            signs.push(if rho == 0.0 {
                0.0
            } else if x == 0.0 {
                -g.signum()
            } else {
                x.signum()
            });
            scales.push(problem.scales[k][i] * problem.scales[k][j] / weight);
        }

        // A step gains what its Hessian and its solve are good for, and there is no use in overshooting `tol`.
        let gain = (0.3 * point.residual).max(0.3 * tol / point.residual).clamp(1e-4, 0.05);
        let hessian = Hessian::new(&point.eigen, &point.spectrum);
        let error = |r: &[f64]| {
            linalg::greatest(r.iter().zip(&scales).map(|(r, scale)| r.abs() * scale)) / point.residual
        };
        let (step, cost) = match solver {
            Solver::Iterative(budget) => iterate(&hessian, &support, side, error, gain, budget),
            Solver::Cholesky => {
                // Shifts between the modes have no curvature.
                let ridge = vec![1e-12; problem.sizes.len()];
                (
                    support
                        .lease(search.job)
                        .and_then(|_lease| hessian.solve(&support, &ridge, side, |r| error(r) <= 1e-4)),
                    0.0,
                )
            }
        };
        (step.map(|step| Self { support, step, signs }), cost)
    }

    /// The factors after a step, with any entry that crossed zero put on it.
    fn follow(&self, from: &[Matrix], length: f64) -> Vec<Matrix> {
        let moved = izip!(self.support.iter(), &self.step, &self.signs).map(|((k, i, j), step, sign)| {
            let x = from[k][(i, j)] + length * step;
            if x * sign < 0.0 { 0.0 } else { x }
        });
        self.support.scatter(&moved.collect_vec())
    }
}

/// Runs conjugate gradients until the `error` is down to `gain`. Also returns the cost.
fn iterate(
    hessian: &Hessian<'_>,
    support: &Support,
    side: Vec<f64>,
    error: impl Fn(&[f64]) -> f64,
    gain: f64,
    budget: f64,
) -> (Option<Vec<f64>>, f64) {
    let terms = hessian.terms((3.0 * gain).min(0.03));
    let (mut setup, mut product) = (0.0, 0.0);
    for (&d, count, terms) in izip!(&support.sizes, support.counts(), &terms) {
        let (d, rank) = (d as f64, terms.len() as f64);
        setup += rank * d.powi(3) / 2.0 / eigen_cost(&support.sizes);
        product += (5.0 * rank + 5.0) * (count as f64 + d) * d / eigen_cost(&support.sizes);
    }
    let limit = ((budget - setup) / product) as usize;
    if limit < 6 {
        return (None, 0.0);
    }
    let hessian = hessian.restrict::<f32>(support, &terms);
    let diagonal = hessian.diagonal();
    let precondition = |r: &[f64]| r.iter().zip(&diagonal).map(|(r, h)| r / h).collect_vec();
    let left = std::cell::Cell::new(1.0);
    let small = |r: &[f64], _| {
        left.set(error(r));
        left.get() <= gain
    };
    let (step, products) =
        linalg::conjugate_gradients(side, |x| hessian.apply(x), precondition, small, limit);
    // A step that falls short of the gain is still worth more than the eigendecomposition that tries it.
    ((left.get() <= 0.3).then_some(step), setup + product * products.unwrap_or(limit) as f64)
}
