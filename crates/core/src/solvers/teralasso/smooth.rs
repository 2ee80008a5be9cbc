//! The proximal map of the smooth part of the objective, which is exact given one eigendecomposition a mode.

use itertools::{Itertools, izip};

use super::Problem;
use crate::kernel::dot;
use crate::linalg::{self, Eigen, Matrix, per_mode};
use crate::model::spectrum::Spectrum;
use crate::{Result, Width};

/// The minimiser X of f(X) + Σ_k (σ_k ‖X_k‖² / 2 − ⟨B_k, X_k⟩) / d_k, for the smooth part f.
///
/// It satisfies σ_k X_k − W_k = B_k − S_k, and W_k has the eigenvectors of X_k, so these are those of the right side.
pub(super) struct Prox {
    pub factors: Vec<Matrix>,
    pub eigen: Vec<Eigen>,
    pub spectrum: Spectrum,
}

impl Prox {
    /// `pull` gives B_k, and `guess` has eigenvalues to start from.
    pub fn new(
        problem: &Problem,
        sigma: &[f64],
        pull: impl Fn(usize) -> Matrix + Sync,
        guess: Vec<Vec<f64>>,
        width: Width,
    ) -> Result<Self> {
        let decompose = |mode: usize| {
            let mut side = pull(mode);
            linalg::add_scaled(-1.0, &problem.grams[mode], &mut side);
            if width == Width::F32 { Eigen::of_in::<f32>(&side) } else { Eigen::of(&side) }
        };
        let mut eigen: Vec<_> = per_mode(&problem.sizes, decompose).into_iter().try_collect()?;
        let targets = eigen.iter().map(|eigen| eigen.values.clone()).collect_vec();
        let guess = targets.iter().zip(guess).map(|(targets, guess)| in_order_of(targets, guess)).collect();
        let (values, spectrum) = eigenvalues(&targets, sigma, guess);
        eigen.iter_mut().zip(values).for_each(|(eigen, values)| eigen.values = values);
        let factors = per_mode(&problem.sizes, |mode| eigen[mode].with_values(&eigen[mode].values));
        Ok(Self { factors, eigen, spectrum })
    }

    pub fn eigenvalues(&self) -> Vec<Vec<f64>> {
        self.eigen.iter().map(|eigen| eigen.values.clone()).collect()
    }
}

/// The values rearranged to rise where `pattern` rises.
fn in_order_of(pattern: &[f64], mut values: Vec<f64>) -> Vec<f64> {
    let ascending = values.iter().copied().sorted_by(f64::total_cmp);
    (0..pattern.len())
        .sorted_by(|&a, &b| pattern[a].total_cmp(&pattern[b]))
        .zip(ascending)
        .for_each(|(i, value)| values[i] = value);
    values
}

/// Solves σ_k λ_k\[i\] − w_k\[i\] = `targets[k][i]` by Newton's method, where w_k is the marginal of 1/x.
pub(super) fn eigenvalues(
    targets: &[Vec<f64>],
    sigma: &[f64],
    mut values: Vec<Vec<f64>>,
) -> (Vec<Vec<f64>>, Spectrum) {
    let sizes = targets.iter().map(Vec::len).collect_vec();
    // Dividing each mode's equations by its size makes their Jacobian symmetric.
    let shares = sizes.iter().flat_map(|&d| vec![1.0 / d as f64; d]).collect_vec();
    let sigmas = sizes.iter().zip(sigma).flat_map(|(&d, &sigma)| vec![sigma; d]).collect_vec();
    let (targets, mut last_error) = (targets.concat(), f64::INFINITY);
    let mut spectrum = Spectrum::new(&values);
    for _ in 0..200 {
        let (flat, marginals) =
            (values.concat(), (0..sizes.len()).flat_map(|k| spectrum.marginal(k)).collect_vec());
        let errors = izip!(&targets, &marginals, &flat, &sigmas)
            .map(|(a, w, x, sigma)| a + w - sigma * x)
            .collect_vec();
        let error =
            linalg::greatest(izip!(&errors, &marginals, &targets).map(|(e, w, a)| e.abs() / (w + a.abs())));
        if error < 1e-13 || error < 1e-8 && error > 0.25 * last_error {
            break;
        }
        last_error = error;

        let own = (0..sizes.len())
            .flat_map(|k| spectrum.square_marginal(k))
            .zip(&sigmas)
            .map(|(a, b)| a + b)
            .collect_vec();
        let apply = |step: &[f64]| {
            let others = spectrum.coupling(&split(step, &sizes)).concat();
            izip!(step, &own, others, &shares)
                .map(|(step, own, others, share)| (own * step + others) * share)
                .collect()
        };
        let precondition =
            |r: &[f64]| izip!(r, &own, &shares).map(|(r, own, share)| r / (own * share)).collect_vec();
        let side = errors.iter().zip(&shares).map(|(error, share)| error * share).collect_vec();
        let enough = dot(&side, &precondition(&side)) * error.clamp(1e-6, 1e-3).powi(2);
        let small = |r: &[f64], _| dot(r, &precondition(r)) <= enough.max(1e-31);
        let (step, _) = linalg::conjugate_gradients(side, apply, precondition, small, 60);

        let moved = |length: f64| {
            let flat = flat.iter().zip(&step).map(|(x, step)| x + length * step).collect_vec();
            split(&flat, &sizes).into_iter().map(<[f64]>::to_vec).collect_vec()
        };
        let inside = |values: &Vec<Vec<f64>>| {
            values.iter().map(|v| linalg::least(v)).sum::<f64>() >= 0.2 * spectrum.least()
        };
        let Some(next) = (0..200).map(|tries| moved(0.7f64.powi(tries))).find(inside) else { break };
        (spectrum, values) = (Spectrum::new(&next), next);
    }
    (values, spectrum)
}

/// Consecutive slices of these lengths.
pub(crate) fn split<'a>(mut values: &'a [f64], lengths: &[usize]) -> Vec<&'a [f64]> {
    lengths.iter().filter_map(|&length| values.split_off(..length)).collect()
}
