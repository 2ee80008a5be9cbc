//! Modes from whose indices a common reference has been subtracted, as from EEG channels their average.
//!
//! One combination of the indices is then zero. A model that may use that fact explains each index by all the others, and its
//! graph says nothing of the signal.

use itertools::Itertools;

use crate::linalg::{self, Matrix};
use crate::{Samples, kernel};

/// A dependence among no more indices than this is a copy or a total, which a user should leave out.
pub(crate) const FEW: usize = 4;
/// Indices add up to zero if their sum has less than this share of their squares. Rounding to three digits leaves
/// about 1e-5, and a chain with correlations of −0.98 has 0.01.
const NO_SUM: f64 = 1e-4;

/// The Gram without what rounding has left of the sum of its indices, if they add up to zero. They were multiplied by `scales`.
pub(crate) fn without_rounded_sum(gram: &Matrix, scales: &[f64]) -> Option<Matrix> {
    let (d, own) = (scales.len(), linalg::scaled(gram, &scales.iter().map(|x| x.recip()).collect_vec()));
    let (sum, variances) = (own.sum(), linalg::diagonal(&own));
    let total = variances.iter().sum::<f64>();
    // Two large indices that cancel are a copy.
    let is_spread = d > FEW && linalg::greatest(variances) < 0.4 * total;
    (is_spread && sum < NO_SUM * total).then(|| {
        let centring = Matrix::from_fn(d, d, |i, j| f64::from(i == j) - scales[i] / scales[j] / d as f64);
        linalg::congruence(centring.as_ref(), gram)
    })
}

/// A mode whose complete fibres add up to zero, in samples that have gaps.
pub(crate) fn mode_without_sum(batches: &[Samples]) -> Option<usize> {
    /// So many values are looked at, and must hold so many complete fibres.
    const VALUES: usize = 1 << 20;
    const FIBRES: usize = 8;
    let shape = batches.first()?.shape();
    let samples = batches.iter().flat_map(|batch| batch.chunks(1)).take(VALUES.div_ceil(shape.cells()));
    let values = samples.flat_map(|sample| sample.to_f64()).collect_vec();
    (0..shape.order()).filter(|&mode| shape.sizes()[mode] > FEW).find(|&mode| {
        let (stride, size) = (shape.stride(mode), shape.sizes()[mode]);
        let fibres = values.chunks(size * stride).flat_map(|slab| (0..stride).map(move |at| &slab[at..]));
        let moments =
            fibres.map(|rest| rest.iter().step_by(stride).fold((0.0, 0.0), |(a, b), x| (a + x, b + x * x)));
        let complete = moments.filter(|(sum, _)| !f64::is_nan(*sum));
        let (count, sums, total) =
            complete.fold((0, 0.0, 0.0), |(count, sums, total), (a, b)| (count + 1, sums + a * a, total + b));
        count >= FIBRES && sums < NO_SUM * total
    })
}

/// Correlations with a common signal put back, if subtracting one is what made them singular. The indices were divided by
/// `deviations`.
pub(crate) fn with_common_signal(correlations: &Matrix, deviations: &[f64]) -> Option<Matrix> {
    /// The variance below which a combination of indices is empty, and the share of its largest weight that involves an index.
    const EMPTY: f64 = 1e-7;
    const INVOLVED: f64 = 0.05;
    /// The first signal is so many times as strong as any in the samples, which makes it as good as unknown.
    const STRONG: f64 = 30.0;
    let (d, strength) = (deviations.len(), STRONG * correlations.norm_l2());
    let length = deviations.iter().map(|deviation| deviation.powi(-2)).sum::<f64>().sqrt();
    let common = deviations.iter().map(|deviation| (deviation * length).recip()).collect_vec();
    let filled = Matrix::from_fn(d, d, |i, j| correlations[(i, j)] + strength * common[i] * common[j]);
    // This is the combination that estimates the common signal best. Without error, if it was empty before.
    let (root, mut weights) = (linalg::cholesky(filled)?, common.clone());
    linalg::solve_cholesky(&root, &mut weights);
    let error = kernel::dot(&common, &weights).recip() - strength;
    let largest = linalg::greatest(weights.iter().map(|weight| weight.abs()));
    let involved = weights.iter().filter(|weight| weight.abs() > INVOLVED * largest).count();
    let is_only_lack = linalg::least(&linalg::diagonal(&root)).powi(2) > EMPTY;
    if !(error < EMPTY && is_only_lack && involved > FEW) {
        return None;
    }
    let even = deviations.iter().map(|deviation| deviation * length / d as f64).collect_vec();
    let covariance = linalg::invert_cholesky(&linalg::cholesky(sparsest(
        linalg::invert_cholesky(&root),
        &even,
        STRONG / strength,
    ))?);
    Some(linalg::scaled(
        &covariance,
        &linalg::diagonal(&covariance).iter().map(|x| x.sqrt().recip()).collect_vec(),
    ))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = values.collect_vec();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// The precision before the common signal became unknown, which took some u uᵀ from it. Most pairs have no edge, so
/// their entries tell how u differs from the `even` weights of a plain mean.
/// Where they tell little, the signal is taken to have the `least` precision.
fn sparsest(precision: Matrix, even: &[f64], least: f64) -> Matrix {
    /// An index whose share of u seems to be more than this many times the usual one is mostly noise.
    const MOST: f64 = 5.0;
    let d = even.len();
    let of_row =
        |i: usize| median((0..d).filter(|&j| j != i).map(|j| -precision[(j, i)] / (even[i] * even[j])));
    let rows = (0..d).map(of_row).collect_vec();
    let usual = median(rows.iter().copied());
    // Under strong correlation u is small, and the rows are noise of either sign.
    let is_telling = 5 * rows.iter().filter(|&&row| row > least).count() >= 4 * d;
    let share = |i: usize| rows[i].clamp(0.0, MOST * usual) / usual.sqrt();
    let u = |i: usize| even[i] * if is_telling { share(i) } else { least.sqrt() };
    Matrix::from_fn(d, d, |i, j| precision[(i, j)] + u(i) * u(j))
}
