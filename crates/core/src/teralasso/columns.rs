//! The graphical lasso by block coordinate descent (Friedman, Hastie and Tibshirani), which takes no
//! eigendecomposition. It regresses each index on the others in turn, and keeps the covariance W up to date.
//!
//! It crawls on ill-conditioned problems, so it only proposes a start, within a budget.

use faer::Mat;
use itertools::{Itertools, izip};

use super::problem::soft_threshold;
use super::{Problem, eigen_cost};
use crate::kernel::{axpy, dot};
use crate::linalg::Matrix;
use crate::{Job, Result};

/// The solution to about `tol`, if the problem has one mode and that takes only a few eigendecompositions' time.
pub(super) fn solve(problem: &Problem, tol: f64, job: &Job) -> Result<Option<Matrix>> {
    let ([gram], [penalties], [scales]) = (&problem.grams[..], &problem.penalties[..], &problem.scales[..])
    else {
        return Ok(None);
    };
    let d = gram.nrows();
    // Moving every entry by the same share keeps W positive definite, and within the penalty of the Gram.
    let shares = (0..d).flat_map(|j| (j + 1..d).map(move |i| penalties[(i, j)] / gram[(i, j)].abs()));
    let kept = 1.0 - shares.fold(1.0, f64::min);
    let covariance = Mat::from_fn(d, d, |i, j| if i == j { gram[(i, j)] } else { kept * gram[(i, j)] });
    let mut descent = Descent { gram, penalties, scales, covariance, budget: eigen_cost(&[d]) / 2.0 };
    let (mut regressions, mut change) = (vec![Regression::default(); d], 1.0);
    while change > 0.2 * tol {
        let accuracy = 1e-3 * change;
        change = 0.0;
        for (j, regression) in regressions.iter_mut().enumerate() {
            let Some(moved) = descent.update(j, regression, accuracy) else { return Ok(None) };
            change = moved.max(change);
        }
        job.report(change)?;
    }

    let mut columns = Mat::zeros(d, d);
    for (j, Regression { indices, weights }) in regressions.iter().enumerate() {
        let covariances = indices.iter().map(|&i| descent.covariance[(i, j)]).collect_vec();
        let precision = (gram[(j, j)] - dot(&covariances, weights)).recip();
        columns[(j, j)] = precision;
        izip!(indices, weights).for_each(|(&i, weight)| columns[(i, j)] = -weight * precision);
    }
    let agreed = |a: f64, b: f64| if a == 0.0 || b == 0.0 { 0.0 } else { (a + b) / 2.0 };
    let sound = columns.is_all_finite() && (0..d).all(|j| columns[(j, j)] > 0.0);
    Ok(sound.then(|| Mat::from_fn(d, d, |i, j| agreed(columns[(i, j)], columns[(j, i)]))))
}

/// The indices that predict one index, and their weights.
#[derive(Debug, Clone, Default)]
struct Regression {
    indices: Vec<usize>,
    weights: Vec<f64>,
}

struct Descent<'a> {
    gram: &'a Matrix,
    penalties: &'a Matrix,
    scales: &'a [f64],
    covariance: Matrix,
    /// The multiply-adds that are left.
    budget: f64,
}

impl Descent<'_> {
    fn spend(&mut self, work: usize) -> Option<()> {
        self.budget -= work as f64;
        (self.budget > 0.0).then_some(())
    }

    /// Solves the lasso of column `j`. Returns how far that moved W, on the correlation scale.
    fn update(&mut self, j: usize, regression: &mut Regression, accuracy: f64) -> Option<f64> {
        let (gram, penalties, scales) =
            (self.gram.col_as_slice(j), self.penalties.col_as_slice(j), self.scales);
        let (d, accuracy) = (gram.len(), accuracy / scales[j]);
        let mut fitted = vec![0.0; d];
        loop {
            self.settle(j, regression, accuracy)?;
            self.spend(d * (8 + regression.indices.len()))?;
            fitted.fill(0.0);
            for (&i, &weight) in izip!(&regression.indices, &regression.weights) {
                axpy(weight, self.covariance.col_as_slice(i), &mut fitted);
            }
            fitted[j] = gram[j];
            let excess = izip!(gram, &fitted, penalties, scales)
                .map(|(s, w, rho, scale)| ((s - w).abs() - rho) * scale);
            let entering = excess.positions(|excess| excess > accuracy);
            let entering = entering.filter(|i| !regression.indices.contains(i)).collect_vec();
            if entering.is_empty() {
                break;
            }
            regression.indices.extend(entering);
            regression.weights.resize(regression.indices.len(), 0.0);
        }
        let moves = izip!(&fitted, self.covariance.col_as_slice(j), scales);
        let moved = moves.map(|(new, old, scale)| (new - old).abs() * scale).fold(0.0, f64::max);
        self.covariance.col_as_slice_mut(j).copy_from_slice(&fitted);
        self.covariance.row_mut(j).copy_from(faer::RowRef::from_slice(&fitted));
        Some(moved * scales[j])
    }

    /// Coordinate descent among the indices that a regression has. Drops those that end at zero.
    fn settle(&mut self, j: usize, regression: &mut Regression, accuracy: f64) -> Option<()> {
        let Regression { indices, weights } = regression;
        let size = indices.len();
        self.spend(4 * size * size)?;
        let mut block = Vec::with_capacity(size * size);
        for column in indices.iter().map(|&i| self.covariance.col_as_slice(i)) {
            block.extend(indices.iter().map(|&i| column[i]));
        }
        let columns = || block.chunks(size.max(1));
        let mut left =
            izip!(&*indices, columns()).map(|(&i, w)| self.gram[(i, j)] - dot(w, weights)).collect_vec();
        let mut moved = f64::INFINITY;
        while moved > accuracy {
            self.spend(size * (size + 32))?;
            moved = 0.0;
            for (at, &i, weight, column) in izip!(0.., &*indices, &mut *weights, columns()) {
                let best =
                    soft_threshold(left[at] + *weight * column[at], self.penalties[(i, j)]) / column[at];
                let step = best - std::mem::replace(weight, best);
                axpy(-step, column, &mut left);
                moved = moved.max(step.abs() / self.scales[i]);
            }
        }
        (*indices, *weights) = izip!(&*indices, &*weights).filter(|(_, weight)| **weight != 0.0).unzip();
        Some(())
    }
}
