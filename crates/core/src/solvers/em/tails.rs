//! The degrees of freedom and the overall scale of a t, from the distances of the samples.
//!
//! Plain EM moves the scale by a share ν / (ν + p) of its error in a step, which for a tensor is next to nothing. Both
//! numbers follow from the distances alone, so they are solved for at once, as in the ECME of Liu and Rubin.

use foldhash::fast::FixedState;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::model::standard_log_density;
use crate::solvers::{golden_section, rounded};

/// The range of an estimated ν. Below it the mean has no meaning, and above it the weights hardly differ.
const FEWEST: f64 = 1.0;
const MOST: f64 = 1000.0;
/// The logarithm of the furthest that the scale is moved in a step.
const FURTHEST: f64 = 40.0;

/// Samples with nearly the same squared distance a cell, and nearly as many observed cells.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Bin {
    samples: f64,
    cells: f64,
    squared: f64,
}

/// The squared distances of any number of samples, in little room.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Distances(std::collections::HashMap<u64, Bin, FixedState>);

impl Distances {
    pub fn add(&mut self, cells: usize, squared: f64) {
        /// The leading bits of a float give bins of 0.4% for the distance, and of 6% for the cells.
        const DROPPED: (u32, u32) = (44, 48);
        let cells = cells as f64;
        let key =
            ((squared / cells.max(1.0)).to_bits() >> DROPPED.0) | (cells.to_bits() >> DROPPED.1 << u32::BITS);
        self.add_bin(key, Bin { samples: 1.0, cells, squared });
    }

    fn add_bin(&mut self, key: u64, more: Bin) {
        let bin = self.0.entry(key).or_default();
        (bin.samples, bin.cells, bin.squared) =
            (bin.samples + more.samples, bin.cells + more.cells, bin.squared + more.squared);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(key, bin)| self.add_bin(key, bin));
    }

    /// The bins, each with the means of its samples.
    pub(super) fn profile(&self) -> Profile {
        let mean = |(_, bin): (_, &Bin)| Bin {
            cells: bin.cells / bin.samples,
            squared: bin.squared / bin.samples,
            ..*bin
        };
        Profile(self.0.iter().sorted_by_key(|(key, _)| **key).map(mean).collect())
    }
}

/// The distances as a function of ν and of a multiple s of the precision.
pub(super) struct Profile(Vec<Bin>);

/// The s at which an increasing function of it, given with its slope in log s, is zero. It is 1 if there is none.
pub(super) fn root(function: impl Fn(f64) -> (f64, f64)) -> f64 {
    /// Newton's method takes about five, and bisection fifty.
    const STEPS: usize = 60;
    let (mut low, mut high, mut log) = (-FURTHEST, FURTHEST, 0f64);
    for _ in 0..STEPS {
        let (value, slope) = function(log.exp());
        *(if value > 0.0 { &mut high } else { &mut low }) = log;
        let next = log - (value / slope).clamp(-2.0, 2.0);
        if (next - log).abs() < 1e-10 {
            return next.exp();
        }
        log = if low < next && next < high { next } else { low.midpoint(high) };
    }
    if log.abs() < FURTHEST - 1.0 { log.exp() } else { 1.0 }
}

impl Profile {
    /// Σ w δ at the precision s Ω, and its slope in log s.
    pub fn weighted(&self, tails: Option<f64>, scale: f64) -> (f64, f64) {
        self.0.iter().fold((0.0, 0.0), |(sum, slope), bin| {
            let squared = scale * bin.squared;
            let (weight, share) =
                tails.map_or((1.0, 1.0), |nu| ((nu + bin.cells) / (nu + squared), nu / (nu + squared)));
            (sum + bin.samples * weight * squared, slope + bin.samples * weight * squared * share)
        })
    }

    /// The log-likelihood at the best scale, up to a constant.
    fn likelihood(&self, tails: Option<f64>) -> f64 {
        let cells: f64 = self.0.iter().map(|bin| bin.samples * bin.cells).sum();
        let scale = root(|scale| {
            let (sum, slope) = self.weighted(tails, scale);
            (sum - cells, slope)
        });
        let densities = self
            .0
            .iter()
            .map(|bin| bin.samples * standard_log_density(tails, bin.cells)(scale * bin.squared));
        densities.sum::<f64>() + cells / 2.0 * scale.ln()
    }

    /// The likeliest ν, or `None` unless BIC prefers it to the Gaussian.
    pub fn best_tails(&self) -> Result<Option<f64>> {
        /// The deviance that Gaussian samples pass once in a hundred times, for when BIC asks for less.
        const LEAST_PRICE: f64 = 5.4;
        /// Two digits of ν change the weights by far less than its own error does.
        const WIDTH: f64 = 2e-3;
        let log = golden_section(FEWEST.ln()..MOST.ln(), WIDTH, |log| Ok(-self.likelihood(Some(log.exp()))))?;
        let (tails, n) = (Some(rounded(log.exp(), 2)), self.0.iter().map(|bin| bin.samples).sum::<f64>());
        Ok(tails.filter(|_| 2.0 * (self.likelihood(tails) - self.likelihood(None)) > n.ln().max(LEAST_PRICE)))
    }
}
