//! The test of "the covariance is a Kronecker product".
//!
//! After whitening by the fitted product, the covariance C of the samples is the identity if the model holds. For
//! independent samples E (z_i · z_j)² = tr C², so the pairs of different units estimate ‖C − I‖² however large p is.
//! What a small change of the factors could explain is projected out, which makes up for their being fitted. The sum
//! over pairs of folds is then a degenerate U-statistic, whose variance and skewness the same pairs give.

use faer::MatRef;
use itertools::{Itertools, iproduct, izip};
use statrs::distribution::{ChiSquared, ContinuousCDF};

use super::Gauge;
use super::gauge::{fibres, trace};
use crate::kernel::{Sums, Traversal};
use crate::units::{Dealing, FEWEST_UNITS};
use crate::{Centring, Matrix, Model, Result, Samples, bail, ensure, linalg};

/// How far the samples are from any product model.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Separability {
    /// The chance of so large a misfit, if their covariance is a Kronecker product.
    pub p_value: f64,
    /// ‖C − I‖ / ‖I‖ in the Frobenius norm, for their covariance C after whitening. It is 0 for a product.
    pub misfit: f64,
    /// How many samples the test used.
    pub samples: u64,
    /// Whether it kept their units together. With too few of those it takes each sample for one.
    pub is_by_unit: bool,
}

/// The pairs of so many samples make a misfit of 0.1 plain.
const MOST_SAMPLES: usize = 1024;

pub(crate) async fn test_separability(
    gauge: &Gauge,
    model: &Model,
    centring: &Centring,
) -> Result<Separability> {
    ensure!(
        model.ranks().iter().filter(|&&rank| rank > 1).count() > 1,
        NoEstimate,
        "every covariance of samples with one mode is separable, so there is nothing to test"
    );
    let sketch = gauge.sketch().await?;
    let samples = sketch.iter().flat_map(|batch| batch.chunks(1)).take(MOST_SAMPLES).collect_vec();
    let origins = samples.iter().map(|sample| sample.origins()[0]).collect_vec();
    let is_by_unit = origins.iter().map(|origin| origin.unit).unique().count() as u64 >= FEWEST_UNITS;
    let keys =
        origins.iter().map(|origin| if is_by_unit { origin.unit } else { origin.sample }).collect_vec();
    let dealing = Dealing::new(keys.iter().copied().unique().collect(), gauge.most_folds());
    let (mut misfits, mut size, mut used) = (Matrix::zeros(dealing.folds, dealing.folds), 0.0, 0);
    // Each group has a mean of its own, so only the pairs within a group count.
    for side in gauge.census.side_hashes() {
        let own = izip!(&samples, &origins, &keys).filter(|(_, origin, _)| origin.side == side);
        let own = own.map(|(sample, _, &key)| (dealing.fold(key), sample)).sorted_by_key(|(fold, _)| *fold);
        let (folds, own): (Vec<_>, Vec<_>) = own.unzip();
        if folds.iter().dedup().count() as u64 >= FEWEST_UNITS {
            let white =
                own.iter().map(|sample| whitened(model, sample)).collect::<Result<Vec<_>>>()?.concat();
            size += add_pairs(model, (white, &folds), centring.is_per_cell(model.shape()), &mut misfits);
            used += folds.len() as u64;
        }
    }
    if used == 0 {
        bail!(NoEstimate, "the test of separability needs at least {FEWEST_UNITS} samples");
    }
    let (sum, variance) = (misfits.sum(), 2.0 * misfits.squared_norm_l2());
    let skewness = 8.0 * linalg::inner(&(&misfits * &misfits), &misfits) / variance.powf(1.5);
    // The χ² of that skewness, which with a million degrees of freedom is the normal.
    let freedom = (8.0 / skewness.max(0.0).powi(2)).min(1e6);
    let at = freedom + sum / variance.sqrt() * (2.0 * freedom).sqrt();
    let p_value = ChiSquared::new(freedom).ok().filter(|_| at > 0.0).map_or(1.0, |chi| chi.sf(at));
    Ok(Separability { p_value, misfit: (sum / size).max(0.0).sqrt(), samples: used, is_by_unit })
}

/// One sample, whitened and weighted. Its gaps are drawn from the model, as their means alone would lack variance.
fn whitened(model: &Model, sample: &Samples) -> Result<Vec<f64>> {
    let mut white = model.weighed(sample, None)?;
    if !sample.is_finite() {
        let gaussian = model.clone().with_tails(None)?;
        let drawn = gaussian.sample(&[sample.origins()[0].sample])?;
        let masked =
            izip!(&drawn, sample.to_f64()).map(|(&drawn, x)| if x.is_nan() { x } else { drawn }).collect();
        let [whole, part] = [drawn, masked]
            .map(|values| gaussian.weighed(&Samples::new(model.shape().clone(), values)?, None));
        izip!(&mut white, whole?, part?).for_each(|(x, whole, part)| *x += whole - part);
    }
    Ok(white)
}

/// Adds to each pair of `folds` the inner product of their scatters, less its part along the factors. Returns what
/// those pairs would sum to for the identity.
fn add_pairs(
    model: &Model,
    (mut white, folds): (Vec<f64>, &[usize]),
    centres: bool,
    misfits: &mut Matrix,
) -> f64 {
    let (shape, n, p) = (model.shape(), folds.len(), model.shape().cells());
    if centres {
        let mut mean = vec![0.0; p];
        white.chunks(p).for_each(|sample| crate::kernel::axpy((n as f64).recip(), sample, &mut mean));
        white.iter_mut().zip(mean.iter().cycle()).for_each(|(x, mean)| *x -= mean);
    }
    let rows = MatRef::from_row_major_slice(&white, n, p);
    let products = linalg::symmetric_product(rows, rows.transpose());
    let shifts = if centres { shifts(&products, folds) } else { vec![0.0; n] };
    for (i, j) in iproduct!(0..n, 0..n).filter(|&(i, j)| folds[i] != folds[j]) {
        misfits[(folds[j], folds[i])] += (products[(j, i)] - shifts[i] - shifts[j]).powi(2);
    }
    let (mut rest, mut grams) = (&mut white[..], Vec::new());
    for (count, &fold) in folds.iter().dedup_with_count() {
        let (own, mut sums);
        ((own, rest), sums) = (rest.split_at_mut(count * p), Sums::of_modes(shape, |_| true, false));
        Traversal::plain(shape).run(own, &mut sums);
        grams.push((fold, sums.grams(shape, 1.0)));
    }
    let mut size = 0.0;
    for ((u, ours), (v, theirs)) in grams.iter().tuple_combinations() {
        let squared = |mode: usize| (shape.fibres(mode) as f64).powi(2);
        let level = trace(&ours[0]) * trace(&theirs[0]) * squared(0) / model.dimension() as f64;
        let along = |mode: usize| {
            linalg::inner(&ours[mode], &theirs[mode]) * squared(mode) / fibres(model, mode) - level
        };
        let explained = level + (0..shape.order()).map(along).sum::<f64>();
        misfits[(*u, *v)] -= explained;
        misfits[(*v, *u)] -= explained;
        size += 2.0 * level;
    }
    size
}

/// The a_i whose sums a_i + a_j best fit the products of samples in different folds. An error of the mean adds just such
/// sums, which would swamp the test where p exceeds n.
fn shifts(products: &Matrix, folds: &[usize]) -> Vec<f64> {
    /// Each sweep of Gauss and Seidel gains about a digit.
    const SWEEPS: usize = 20;
    let others = |i: usize| (0..folds.len()).filter(move |&j| folds[j] != folds[i]);
    let sums = (0..folds.len()).map(|i| others(i).map(|j| products[(j, i)]).sum::<f64>()).collect_vec();
    let mut shifts = vec![0.0; folds.len()];
    for _ in 0..SWEEPS {
        let mut start = 0;
        for (count, _) in folds.iter().dedup_with_count() {
            let rest: f64 = others(start).map(|j| shifts[j]).sum();
            (start..start + count).for_each(|i| shifts[i] = (sums[i] - rest) / (folds.len() - count) as f64);
            start += count;
        }
    }
    shifts
}
