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

/// Correlations with a strong common signal put back, if subtracting one is what made them singular.
///
/// Their inverse is the precision of what the reference leaves, whose graph is that of the signal but for weak edges. The
/// indices were divided by `deviations`.
pub(crate) fn with_common_signal(correlations: &Matrix, deviations: &[f64]) -> Option<Matrix> {
    /// The variance below which a combination of indices is empty, and the share of its largest weight that involves an index.
    const EMPTY: f64 = 1e-7;
    const INVOLVED: f64 = 0.05;
    let (d, strength) = (deviations.len(), correlations.norm_l2());
    let length = deviations.iter().map(|deviation| deviation.powi(-2)).sum::<f64>().sqrt();
    let common = deviations.iter().map(|deviation| (deviation * length).recip()).collect_vec();
    let filled = Matrix::from_fn(d, d, |i, j| correlations[(i, j)] + strength * common[i] * common[j]);
    // This is the combination that estimates the common signal best. Without error, if it was empty before.
    let (root, mut weights) = (linalg::cholesky(filled.clone())?, common.clone());
    linalg::solve_cholesky(&root, &mut weights);
    let error = kernel::dot(&common, &weights).recip() - strength;
    let largest = linalg::greatest(weights.iter().map(|weight| weight.abs()));
    let involved = weights.iter().filter(|weight| weight.abs() > INVOLVED * largest).count();
    let is_only_lack = linalg::least(&linalg::diagonal(&root)).powi(2) > EMPTY;
    (error < EMPTY && is_only_lack && involved > FEW).then(|| {
        linalg::scaled(&filled, &linalg::diagonal(&filled).iter().map(|x| x.sqrt().recip()).collect_vec())
    })
}
