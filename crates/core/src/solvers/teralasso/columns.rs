//! The graphical lasso by block coordinate descent (Friedman, Hastie and Tibshirani), which takes no
//! eigendecomposition. It regresses each index on the others in turn, and keeps the covariance W up to date.
//!
//! Each regression is solved exactly, by an active set, so that strong correlations do not slow it. A sweep is
//! costly only on dense graphs, and a budget then hands over to the other methods.

use faer::Mat;
use itertools::{Itertools, izip};

use super::{Point, Problem, Search, eigen_cost};
use crate::Result;
use crate::kernel::{axpy, vectorised};
use crate::linalg::{self, Matrix};

/// What a sweep may cost, and all sweeps, in eigendecompositions.
const BUDGETS: (f64, f64) = (8.0, 120.0);

/// Sweeps from the best point of a problem with one mode, until the search is done or the budget is spent.
pub(super) fn descend(search: &mut Search<'_>) -> Result<()> {
    let Some(mut descent) = (!search.done()).then(|| Descent::new(search.problem, &search.best)).flatten()
    else {
        return Ok(());
    };
    let unit = eigen_cost(&search.problem.sizes);
    // The next sweep's change of W at which the residual is expected to be within the tolerance.
    let (mut enough, mut last, mut left) = (search.tol, 0.1f64, BUDGETS.1 * unit);
    while let Some((change, cost)) = descent.sweep((0.003 * last.min(0.1)).max(1e-13), BUDGETS.0 * unit) {
        search.count_iteration()?;
        left -= cost;
        let next = change * (change / std::mem::replace(&mut last, change)).min(1.0);
        if next > enough && left > 0.0 && !search.done() {
            continue;
        }
        let Some(factor) = descent.precision() else { break };
        let point = search.problem.evaluate(vec![factor])?;
        enough = 0.3 * next * search.tol / point.residual;
        search.offer(point);
        if search.done() || left <= 0.0 || enough < 1e-15 {
            break;
        }
    }
    Ok(())
}

/// The furthest W from the Gram towards `covariance` that is within the penalty of the Gram and has its diagonal.
/// It lies between two positive matrices, and updates of such a W keep it positive definite.
fn feasible(gram: &Matrix, penalties: &Matrix, covariance: &Matrix) -> Matrix {
    let d = gram.nrows();
    let scales = (0..d).map(|i| (gram[(i, i)] / covariance[(i, i)]).sqrt()).collect_vec();
    let away = linalg::scaled(covariance, &scales) - gram;
    let shares = linalg::edges(&away).map(|(i, j)| penalties[(j, i)] / away[(j, i)].abs());
    gram + faer::Scale(shares.fold(1.0, f64::min)) * away
}

/// An index that predicts another.
#[derive(Debug, Clone, Copy)]
struct Term {
    index: usize,
    weight: f64,
    /// That of the weight, or of the one it is about to get.
    sign: f64,
}

struct Descent<'a> {
    gram: &'a Matrix,
    penalties: &'a Matrix,
    scales: &'a [f64],
    covariance: Matrix,
    regressions: Vec<Vec<Term>>,
    /// The multiply-adds that the sweep may still take.
    budget: f64,
}

impl<'a> Descent<'a> {
    /// `None` unless the problem has one mode.
    fn new(problem: &'a Problem, from: &Point) -> Option<Self> {
        let ([gram], [penalties], [scales]) =
            (&problem.grams[..], &problem.penalties[..], &problem.scales[..])
        else {
            return None;
        };
        let regression = |j: usize| {
            let column = from.factors[0].col_as_slice(j);
            let term = |index: usize| Term {
                index,
                weight: -column[index] / column[j],
                sign: -column[index].signum(),
            };
            (0..column.len()).filter(|&i| i != j && column[i] != 0.0).map(term).collect()
        };
        let covariance = feasible(gram, penalties, &(gram - &from.gradient[0]));
        let regressions = (0..gram.nrows()).map(regression).collect();
        Some(Self { gram, penalties, scales, covariance, regressions, budget: 0.0 })
    }

    /// Updates every column. Returns the largest change and the cost, unless that is set to exceed the `budget`.
    fn sweep(&mut self, accuracy: f64, budget: f64) -> Option<(f64, f64)> {
        // Each column brings its share, so a dense graph is given up early. Some start is needed for hubs.
        let (d, mut change) = (self.regressions.len(), 0.0);
        self.budget = 0.1 * budget;
        for j in 0..d {
            self.budget += 0.9 * budget / d as f64;
            let mut terms = std::mem::take(&mut self.regressions[j]);
            change = self.update(j, &mut terms, accuracy)?.max(change);
            self.regressions[j] = terms;
        }
        Some((change, budget - self.budget))
    }

    fn spend(&mut self, work: usize) -> Option<()> {
        self.budget -= work as f64;
        (self.budget > 0.0).then_some(())
    }

    /// Solves the lasso of column `j`. Returns how far that moved W, on the correlation scale.
    fn update(&mut self, j: usize, terms: &mut Vec<Term>, accuracy: f64) -> Option<f64> {
        let (gram, penalties, scales) =
            (self.gram.col_as_slice(j), self.penalties.col_as_slice(j), self.scales);
        let (d, accuracy) = (gram.len(), accuracy / scales[j]);
        let mut fitted = vec![0.0; d];
        loop {
            self.settle(j, terms)?;
            self.spend(4 * d * (16 + terms.len()))?;
            fitted.fill(0.0);
            terms
                .iter()
                .for_each(|term| axpy(term.weight, self.covariance.col_as_slice(term.index), &mut fitted));
            fitted[j] = gram[j];
            let excesses = izip!(gram, &fitted, penalties, scales)
                .map(|(s, w, rho, scale)| ((s - w).abs() - rho) * scale);
            // Of many alike indices that want to enter, few will stay.
            let entering = (excesses.enumerate())
                .filter(|&(i, excess)| excess > accuracy && terms.iter().all(|term| term.index != i))
                .k_largest_by(2 * terms.len().max(8), |a, b| a.1.total_cmp(&b.1));
            if entering.len() == 0 {
                break;
            }
            let term =
                |index: usize| Term { index, weight: 0.0, sign: (gram[index] - fitted[index]).signum() };
            terms.extend(entering.map(|(index, _)| term(index)));
        }
        let moves = izip!(&fitted, self.covariance.col_as_slice(j), scales);
        // The bits of positive numbers are in their order, and the maximum of integers vectorises.
        let moves = moves.map(|(new, old, scale)| ((new - old).abs() * scale).to_bits());
        let moved = f64::from_bits(vectorised!(moves.fold(0, u64::max)));
        self.covariance.col_as_slice_mut(j).copy_from_slice(&fitted);
        self.covariance.row_mut(j).copy_from(faer::RowRef::from_slice(&fitted));
        Some(moved * scales[j])
    }

    /// Moves to the best weights with these signs. A term that reaches zero on the way is dropped.
    fn settle(&mut self, j: usize, terms: &mut Vec<Term>) -> Option<()> {
        let (gram, penalties) = (self.gram.col_as_slice(j), self.penalties.col_as_slice(j));
        let size = terms.len();
        self.spend(size * size * (size / 4 + 20) + 4000)?;
        let mut block = Mat::zeros(size, size);
        for (at, term) in terms.iter().enumerate() {
            let column = self.covariance.col_as_slice(term.index);
            izip!(&mut block.col_as_slice_mut(at)[at..], &terms[at..])
                .for_each(|(w, t)| *w = column[t.index]);
        }
        let mut root = linalg::cholesky(block)?;
        loop {
            self.spend(10 * terms.len().pow(2))?;
            let mut best = terms.iter().map(|t| gram[t.index] - t.sign * penalties[t.index]).collect_vec();
            linalg::solve_cholesky(&root, &mut best);
            let reach =
                |(term, best): (&Term, &f64)| match best * term.sign < 0.0 && penalties[term.index] > 0.0 {
                    true => term.weight / (term.weight - best),
                    false => f64::INFINITY,
                };
            let reaches = izip!(&*terms, &best).map(reach).collect_vec();
            let length = linalg::least(&reaches).min(1.0);
            izip!(&mut *terms, best).for_each(|(term, best)| term.weight += length * (best - term.weight));
            if reaches.iter().all(|&reach| reach > length) {
                return Some(());
            }
            for at in reaches.iter().positions(|&reach| reach <= length).rev() {
                terms.remove(at);
                linalg::remove_from_cholesky(&mut root, at);
            }
        }
    }

    /// The precision that the regressions imply, with the edges that both of their ends have.
    fn precision(&self) -> Option<Matrix> {
        let d = self.regressions.len();
        let mut columns = Mat::zeros(d, d);
        for (j, terms) in self.regressions.iter().enumerate() {
            let explained: f64 =
                terms.iter().map(|term| term.weight * self.covariance[(term.index, j)]).sum();
            let precision = (self.gram[(j, j)] - explained).recip();
            columns[(j, j)] = precision;
            terms.iter().for_each(|term| columns[(term.index, j)] = -term.weight * precision);
        }
        let agreed = |a: f64, b: f64| if a == 0.0 || b == 0.0 { 0.0 } else { (a + b) / 2.0 };
        let sound = columns.is_all_finite() && (0..d).all(|j| columns[(j, j)] > 0.0);
        sound.then(|| Mat::from_fn(d, d, |i, j| agreed(columns[(i, j)], columns[(j, i)])))
    }
}
