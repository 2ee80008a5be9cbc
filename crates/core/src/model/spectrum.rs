//! Means over the p eigenvalues of a Kronecker sum, in time linear in Σ d_k.
//!
//! The eigenvalues are x = λ_1\[i_1\] + … + λ_L\[i_L\]. The trapezoid rule in log t turns 1/x = ∫ exp(−t x) dt
//! into a sum Σ_r w_r exp(−t_r x) that is exact to rounding, and each exponential factorises over the modes.

use std::f64::consts::LN_2;

use faer::Mat;
use itertools::Itertools;

use crate::kernel::{axpy, dot};
use crate::linalg::{self, Matrix};

/// Nodes per doubling of t. The rule's relative error is about exp(−3 π² / ln 2), or 3e-19.
const PER_OCTAVE: usize = 3;

/// The eigenvalues of a positive definite Kronecker sum.
#[derive(Debug, Clone)]
pub(crate) struct Spectrum {
    /// The least eigenvalue.
    least: f64,
    /// Each mode's eigenvalues less its own least.
    excess: Vec<Vec<f64>>,
    nodes: Vec<f64>,
    /// w_r exp(−t_r least).
    weights: Vec<f64>,
    /// For each mode, exp(−t_r excess\[i\]) with a column per node.
    decay: Vec<Matrix>,
    /// The mean of each of those columns.
    mean_decay: Vec<Vec<f64>>,
}

impl Spectrum {
    /// The spectrum of factors with these eigenvalues, whose least ones have a positive sum.
    pub fn new(values: &[Vec<f64>]) -> Self {
        let least = values.iter().map(|values| linalg::least(values)).sum();
        Self::covering(values, least, least)
    }

    /// The spectrum after adding the multiple of the identity that makes the mean of 1/x equal to 1.
    pub fn of_unit_variance(values: &[Vec<f64>]) -> Self {
        let cells: f64 = values.iter().map(|values| values.len() as f64).product();
        let mut spectrum = Self::covering(values, cells.recip(), 1.0);
        // The harmonic mean is concave in the shift, so Newton's method climbs to it from below.
        for _ in 0..100 {
            let weights = spectrum.weights_without(&[]);
            let variance: f64 = weights.iter().sum();
            let step = variance * (variance - 1.0) / dot(&weights, &spectrum.nodes);
            if step.is_nan() || step <= 1e-15 * spectrum.least {
                break;
            }
            spectrum.raise(step);
        }
        spectrum
    }

    /// The same where the mean of 1/x is to be `level` plus the least eigenvalue.
    pub fn balanced(values: &[Vec<f64>], level: f64) -> Self {
        let cells: f64 = values.iter().map(|values| values.len() as f64).product();
        // The mean is between 1 / (p least) and 1 / least.
        let root = |share: f64| {
            let wide = (level * level + 4.0 * share).sqrt() + level.abs();
            if level > 0.0 { 2.0 * share / wide } else { wide / 2.0 }
        };
        let mut spectrum = Self::covering(values, root(cells.recip()), root(1.0));
        // The mean is convex in the shift, so Newton's method climbs to it from below.
        for _ in 0..200 {
            let weights = spectrum.weights_without(&[]);
            let step = (weights.iter().sum::<f64>() - level - spectrum.least)
                / (dot(&weights, &spectrum.nodes) + 1.0);
            if step.is_nan() || step <= 1e-14 * spectrum.least {
                break;
            }
            spectrum.raise(step);
        }
        spectrum
    }

    fn raise(&mut self, step: f64) {
        self.least += step;
        self.weights.iter_mut().zip(&self.nodes).for_each(|(weight, t)| *weight *= (-t * step).exp());
    }

    /// Builds a rule that holds while the least eigenvalue rises from `least` to `most`.
    fn covering(values: &[Vec<f64>], least: f64, most: f64) -> Self {
        let excess_of = |values: &Vec<f64>| {
            let least = linalg::least(values);
            values.iter().map(|value| value - least).collect_vec()
        };
        let excess = values.iter().map(excess_of).collect_vec();
        let top = most + excess.iter().map(|excess| linalg::greatest(excess.iter().copied())).sum::<f64>();
        let (first, h) = (1e-5 / top, LN_2 / PER_OCTAVE as f64);
        let count = ((40.0 / least / first).ln() / h).clamp(1.0, 3000.0) as usize + 1;
        let mut nodes = (0..count).map(|r| first * (r as f64 * h).exp()).collect_vec();
        let mut weights = nodes.iter().map(|t| h * t).collect_vec();
        // One more node stands for all below the first, with their total weight and their mean.
        let ratio = (-h).exp();
        nodes.push(first * ratio / (1.0 + ratio));
        weights.push(h * first * ratio / (1.0 - ratio));
        weights.iter_mut().zip(&nodes).for_each(|(weight, t)| *weight *= (-t * least).exp());

        let decay = excess.iter().map(|excess| decay(excess, &nodes)).collect_vec();
        let means = |decay: &Matrix| {
            let shares = vec![1.0 / decay.nrows() as f64; decay.nrows()];
            (0..nodes.len()).map(|r| dot(decay.col_as_slice(r), &shares)).collect()
        };
        let mean_decay = decay.iter().map(means).collect();
        Self { least, excess, nodes, weights, decay, mean_decay }
    }

    pub fn least(&self) -> f64 {
        self.least
    }

    /// The weights, averaged over every mode but these.
    fn weights_without(&self, modes: &[usize]) -> Vec<f64> {
        let mut weights = self.weights.clone();
        for (_, means) in self.mean_decay.iter().enumerate().filter(|(mode, _)| !modes.contains(mode)) {
            weights.iter_mut().zip(means).for_each(|(weight, mean)| *weight *= mean);
        }
        weights
    }

    /// The same for 1/x² in place of 1/x.
    pub fn square_weights_without(&self, modes: &[usize]) -> Vec<f64> {
        self.weights_without(modes).iter().zip(&self.nodes).map(|(weight, t)| weight * t).collect()
    }

    pub fn decay(&self, mode: usize) -> &Matrix {
        &self.decay[mode]
    }

    fn combine(&self, mode: usize, weights: &[f64]) -> Vec<f64> {
        let mut sums = vec![0.0; self.excess[mode].len()];
        weights
            .iter()
            .enumerate()
            .for_each(|(r, &weight)| axpy(weight, self.decay[mode].col_as_slice(r), &mut sums));
        sums
    }

    /// The mean of 1/x for each index of a mode: the eigenvalues of the expected mode Gram.
    pub fn marginal(&self, mode: usize) -> Vec<f64> {
        self.combine(mode, &self.weights_without(&[mode]))
    }

    /// The mean of 1/x² for each index of a mode.
    pub fn square_marginal(&self, mode: usize) -> Vec<f64> {
        self.combine(mode, &self.square_weights_without(&[mode]))
    }

    /// The mean of 1/(x_i x_j) for each pair of indices of a mode, which is a divided difference of the marginal.
    pub fn pair_marginal(&self, mode: usize) -> Matrix {
        let (excess, first) = (&self.excess[mode], self.marginal(mode));
        let roots = self.square_marginal(mode).iter().map(|value| value.sqrt()).collect_vec();
        Mat::from_fn(excess.len(), excess.len(), |i, j| {
            let gap = excess[j] - excess[i];
            let close = gap.abs() <= 1e-5 * (excess[i].min(excess[j]) + self.least);
            if close { roots[i] * roots[j] } else { (first[i] - first[j]) / gap }
        })
    }

    /// For each mode, how much its marginal falls when the eigenvalues of the other modes rise by `rises`.
    pub fn coupling(&self, rises: &[impl AsRef<[f64]>]) -> Vec<Vec<f64>> {
        let mut total = vec![vec![0.0; self.nodes.len()]; rises.len()];
        for (l, rise) in rises.iter().map(AsRef::as_ref).enumerate().filter(|_| rises.len() > 1) {
            let column_mean = |r| dot(self.decay[l].col_as_slice(r), rise) / rise.len() as f64;
            let means = (0..self.nodes.len()).map(column_mean).collect_vec();
            for (k, total) in total.iter_mut().enumerate().filter(|&(k, _)| k != l) {
                let terms = self.square_weights_without(&[k, l]).into_iter().zip(&means);
                total.iter_mut().zip(terms).for_each(|(total, (weight, mean))| *total += weight * mean);
            }
        }
        total.iter().enumerate().map(|(mode, weights)| self.combine(mode, weights)).collect()
    }

    /// The mean of log x, from log(x / least) = ∫ (exp(−t least) − exp(−t x)) / t dt.
    pub fn mean_log(&self) -> f64 {
        let terms = itertools::izip!(&self.weights, self.weights_without(&[]), &self.nodes);
        self.least.ln() + terms.map(|(at_least, mean, t)| (at_least - mean) / t).sum::<f64>()
    }
}

/// exp(−t_r x_i). Doubling t squares it, so most columns come from earlier ones, losing at most three bits.
fn decay(excess: &[f64], nodes: &[f64]) -> Matrix {
    /// Below this a term is nothing beside the least eigenvalue's, and its products would be slow subnormals.
    const NEGLIGIBLE: f64 = 1e-40;
    let flush = |value: f64| if value < NEGLIGIBLE { 0.0 } else { value };
    let mut decay = Mat::zeros(excess.len(), nodes.len());
    for (r, t) in nodes.iter().enumerate() {
        if (r / PER_OCTAVE).is_multiple_of(4) || r + 1 == nodes.len() {
            let exponential = |x: f64| if t * x < 100.0 { flush((-t * x).exp()) } else { 0.0 };
            decay.col_as_slice_mut(r).iter_mut().zip(excess).for_each(|(out, &x)| *out = exponential(x));
        } else {
            let (half, out) = decay.as_mut().two_cols_mut(r - PER_OCTAVE, r);
            faer::zip!(out, half.as_ref()).for_each(|faer::unzip!(out, half)| *out = flush(half * half));
        }
    }
    decay
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Shape, grid};

    #[test]
    fn sums_match_the_full_grid_over_twelve_decades() {
        let values = [vec![1e-7, 0.3, 2.0, 1e5], vec![-0.5, -0.5 + 1e-6, 7.0], vec![0.5, 0.6]];
        let (spectrum, cells) = (Spectrum::new(&values), grid::outer(&values, 0.0, |a, b| a + b));
        let over_grid = |f: fn(f64) -> f64| cells.iter().map(|&x| f(x)).collect_vec();
        let shape = Shape::new([4, 3, 2]).unwrap();
        // The grid itself loses nine digits in 1e-7 − 0.5 + 0.5.
        let close = |a: &[f64], b: &[f64]| a.iter().zip(b).all(|(a, b)| (a / b - 1.0).abs() < 1e-8);
        for mode in 0..3 {
            assert!(close(
                &spectrum.marginal(mode),
                &grid::index_means(&shape, &over_grid(f64::recip), mode)
            ));
            let squares = grid::index_means(&shape, &over_grid(|x| x.powi(-2)), mode);
            assert!(close(&spectrum.square_marginal(mode), &squares));
        }
        assert!((spectrum.mean_log() - linalg::mean(&over_grid(f64::ln))).abs() < 1e-9);
        assert!((linalg::mean(&Spectrum::of_unit_variance(&values).marginal(1)) - 1.0).abs() < 1e-13);
    }
}
