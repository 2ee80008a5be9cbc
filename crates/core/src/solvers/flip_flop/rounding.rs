//! How far rounding can move the residual of a model.

use itertools::Itertools;

use crate::linalg::{self, Matrix};
use crate::{Shape, grid};

/// For each mode, the mean of Θ\[i,i\] Θ⁻¹\[i,i\]: how much the factor magnifies rounding, whatever its units.
pub(super) fn conditions(roots: &[Matrix]) -> Vec<f64> {
    let condition = |root: &Matrix| {
        let inverse = linalg::invert_lower(root);
        let products =
            root.col_iter().zip(inverse.row_iter()).map(|(a, b)| a.squared_norm_l2() * b.squared_norm_l2());
        products.sum::<f64>() / root.nrows() as f64
    };
    roots.iter().map(condition).collect()
}

/// The error from rounding the factors to `f64`, and from whitening the samples by them.
pub(super) fn of_factors(shape: &Shape, conditions: &[f64]) -> f64 {
    /// Storing a factor and factorising it again each round twice.
    const ROUNDINGS: f64 = 4.0;
    let stored = conditions.iter().zip(shape.sizes()).map(|(condition, &d)| condition * (d as f64).sqrt());
    ROUNDINGS * f64::EPSILON * linalg::greatest(stored).max(conditions.iter().product::<f64>().sqrt())
}

/// The error of a pass in `f32` over so many `values`.
pub(crate) fn of_rough_pass(roots: &[Matrix], values: usize) -> f64 {
    /// The errors of the many short sums mostly cancel, to well below this share.
    const UNCANCELLED: f64 = 0.1;
    let (unit, conditions) = (f64::from(f32::EPSILON) / 2.0, conditions(roots));
    let (worst, largest) =
        (linalg::greatest(conditions.iter().copied()), roots.iter().map(Matrix::nrows).max());
    let (of_roots, of_sums) = (unit * worst.sqrt(), unit * UNCANCELLED * worst);
    // Each whitened value is off by this much. That adds to its variance, and by chance to its covariances.
    let noise = unit * (roots.len() as f64 * conditions.iter().product::<f64>()).sqrt();
    let of_values = noise * (noise + largest.unwrap_or(1) as f64 / (values as f64).sqrt());
    of_roots.max(of_sums).hypot(of_values)
}

/// The error from forming the p × p scatter C, which rounds on the scale of the mean of C\[i,i\] Ω\[i,i\].
pub(super) fn of_scatter(shape: &Shape, variances: &[f64], roots: &[Matrix], scale: f64) -> f64 {
    let diagonals = roots.iter().map(linalg::squared_column_norms).collect_vec();
    let weighted = crate::kernel::dot(&grid::contract(shape, variances, &diagonals, 0), &diagonals[0]);
    f64::EPSILON * (weighted / shape.cells() as f64 / scale).max(conditions(roots).iter().product())
}
