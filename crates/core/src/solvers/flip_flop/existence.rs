//! Telling when there is no maximum-likelihood estimate, or more than one.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::held::Held;
use super::iterate::Update;
use crate::kernel::{Sums, Traversal};
use crate::linalg::{self, Eigen, Matrix};
use crate::reference::without_rounded_sum;
use crate::{Axes, Error, Message, Part, Result, Shape, grid, message};

/// What gives an estimate where the likelihood has no maximum.
pub(super) fn cures() -> Message {
    message!["use ", Part::set("shrinkage", "auto"), " or ", Part::Estimator("tlasso".into())]
}

/// The same where an iteration of this kind has failed.
pub(super) fn cures_of<U: Update>() -> Message {
    let [gemini, teralasso] = ["gemini", "teralasso"].map(|name| Part::Estimator(name.into()));
    if U::IS_EXACT {
        cures()
    } else {
        message!["use ", teralasso, " or ", gemini, ", which do not whiten one mode by the others"]
    }
}

/// The error of a step whose partial trace is singular, although the first ones were not.
pub(crate) fn diverged<U: Update>(axes: &Axes, mode: usize) -> Error {
    let cause = message![
        "no maximum-likelihood estimate exists: the factor of ",
        axes.mode(mode),
        " grows without bound, as some of its indices depend on each other within part of the other modes"
    ];
    Error::NoEstimate(cause.or(cures_of::<U>()))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// How generic data of a shape behaves, by Theorem 1.1 of Derksen, Makam and Walter.
#[derive(Debug, PartialEq, Eq)]
enum Generic {
    Unique,
    Many,
    Unbounded,
}

/// The case of `n` linearly independent samples.
fn generic(shape: &Shape, n: u64) -> Generic {
    // Σ (−1)^|I| over the non-empty sets I of modes, by the gcd of their sizes.
    let mut signs = BTreeMap::<usize, i128>::new();
    for &d in shape.sizes() {
        for (common, sign) in signs.clone() {
            *signs.entry(gcd(common, d)).or_default() -= sign;
        }
        *signs.entry(d).or_default() -= 1;
    }
    let square = |d: usize| (d as i128).pow(2);
    let p = shape.cells() as i128;
    let r = i128::from(n) * p + signs.iter().map(|(&common, sign)| sign * square(common)).sum::<i128>();
    let g = closest_pair(shape).map_or(1, |(_, _, common)| common);
    let unique = match n {
        1 => p >= shape.sizes().iter().map(|&d| square(d) - 1).sum(),
        _ => r > square(g) || g == 1,
    };
    if r < 0 {
        Generic::Unbounded
    } else if unique {
        Generic::Unique
    } else {
        Generic::Many
    }
}

/// The two modes whose sizes have the largest common divisor, and that divisor.
fn closest_pair(shape: &Shape) -> Option<(usize, usize, usize)> {
    let pairs = shape.sizes().iter().enumerate().tuple_combinations();
    pairs.map(|((k, &a), (l, &b))| (k, l, gcd(a, b))).max_by_key(|&(_, _, common)| common)
}

/// Whether `n` samples have one estimate, once they are centred.
pub(crate) fn is_enough(shape: &Shape, n: u64) -> bool {
    n >= 2 && generic(shape, n - 1) == Generic::Unique
}

/// Fails if `independent` samples, out of `n`, are too few for the shape. A cell mean uses up one.
pub(super) fn check_count(axes: &Axes, n: u64, independent: u64) -> Result<()> {
    let shape = axes.shape();
    let largest = shape.sizes().iter().position_max().unwrap_or(0);
    let (cause, modes) = match (generic(shape, independent), closest_pair(shape)) {
        (Generic::Unique, _) => return Ok(()),
        (Generic::Many, Some((k, l, _))) => (
            "the maximum-likelihood estimate is not unique",
            vec![axes.mode(k), " and ".into(), axes.mode(l)],
        ),
        _ => ("no maximum-likelihood estimate exists", vec![axes.mode(largest)]),
    };
    let floor = (shape.sizes()[largest] / shape.fibres(largest)) as u64;
    let enough = (floor.max(independent + 1)..).find(|&n| generic(shape, n) == Generic::Unique).unwrap_or(0);
    let counted =
        if independent == n { String::new() } else { format!(" ({independent} independent, once centred)") };
    let mut message = message![
        format!("{cause}: n = {n}{counted} is too few samples for "); format!("add at least {} more, or ", enough - independent)
    ];
    message.cause.extend(modes.into_iter().chain([format!(" of shape {shape}").into()]));
    Err(Error::NoEstimate(message.or(cures())))
}

/// How many of a few samples are linearly independent; `None` where repeats could not matter or are too many to try.
pub(super) fn independent_samples(held: &Held, variances: &[f64], noise: &Noise) -> Option<u64> {
    let (shape, n) = (&held.shape, held.batches.iter().map(|samples| samples.len()).sum::<usize>());
    if n > 32 || generic(shape, 1) == Generic::Unique {
        return None;
    }
    let mut values = held.centred();
    for (value, variance) in
        values.iter_mut().zip(variances.iter().cycle()).filter(|(_, variance)| **variance > 0.0)
    {
        *value /= variance.sqrt();
    }
    let rank = |values: &mut [f64]| {
        let stacked = Shape::new([values.len() / shape.cells(), shape.cells()]).ok()?;
        let mut sums = Sums::of_modes(&stacked, |mode| mode == 0, false);
        Traversal::plain(&stacked).run(values, &mut sums);
        Some(linalg::low_rank_root(&sums.grams(&stacked, 1.0)[0], noise.share).len() as u64)
    };
    // The first few are usually enough, which matters where there are thousands of small groups.
    let few = rank(&mut values[..n.min(8) * shape.cells()]);
    few.filter(|&few| few > 0 && generic(shape, few) == Generic::Unique).or_else(|| rank(&mut values))
}

/// Scales for the indices that bring the cell variances near each other, whatever units they came in.
///
/// A mode whose variances are within a factor of `spread` is left alone.
pub(super) fn equilibrate(shape: &Shape, variances: &[f64], spread: f64) -> Vec<Vec<f64>> {
    /// Sinkhorn's scaling settles in two or three rounds where there is a solution, and never where there is none.
    const ROUNDS: usize = 30;
    let mut weights = shape.sizes().iter().map(|&d| vec![1.0; d]).collect_vec();
    for _ in 0..ROUNDS {
        let mut settled = true;
        for mode in 0..shape.order() {
            let sums = grid::contract(shape, variances, &weights, mode);
            let weighted = sums.iter().zip(&weights[mode]).map(|(sum, weight)| sum * weight);
            if weighted
                .filter(|sum| sum.is_normal())
                .minmax()
                .into_option()
                .is_some_and(|(low, high)| high > spread * low)
            {
                settled = false;
                weights[mode] =
                    sums.iter().map(|sum| if sum.is_normal() { sum.recip() } else { 1.0 }).collect();
            }
        }
        if settled {
            break;
        }
    }
    weights
}

/// The variance that rounding alone would give each index of the equilibrated samples.
#[derive(Debug, Clone)]
pub(super) struct Noise {
    /// From storing values that are far from zero.
    of_mean: Vec<Vec<f64>>,
    /// The share of an index's own variance: from storing it, and from whatever arithmetic made the data.
    share: f64,
    /// What each index was multiplied by.
    scales: Vec<Vec<f64>>,
    /// Whether linear dependence is a fault, and not only a constant index.
    pub needs_full_rank: bool,
}

impl Noise {
    pub fn new(
        shape: &Shape,
        rounding: f64,
        centre: &[f64],
        weights: &[Vec<f64>],
        needs_full_rank: bool,
    ) -> Self {
        // Rounding has a variance near 0.2 rounding² x², so this leaves a margin of twenty.
        let unit = 4.0 * rounding * rounding;
        let squares = centre.iter().map(|mean| unit * mean * mean).collect_vec();
        let of_mode = |mode: usize| {
            let others = || weights.iter().enumerate().filter(|&(k, _)| k != mode);
            let sums = match squares[..] {
                [level] => vec![
                    level * others().map(|(_, w)| w.iter().sum::<f64>()).product::<f64>();
                    weights[mode].len()
                ],
                _ => grid::contract(shape, &squares, weights, mode),
            };
            sums.iter()
                .zip(&weights[mode])
                .map(|(sum, weight)| sum * weight / shape.fibres(mode) as f64)
                .collect()
        };
        // A mean over channels, taken in f32, is off by some hundreds of roundings of what is left of them.
        let share = (512.0 * rounding).powi(2).clamp(1e-12, 1e-9) + unit;
        let scales =
            weights.iter().map(|weights| weights.iter().map(|weight| weight.sqrt()).collect()).collect();
        Self { of_mean: (0..shape.order()).map(of_mode).collect(), share, scales, needs_full_rank }
    }

    /// The Gram of a mode as it was before the samples were rounded, where that can be told.
    pub fn unrounded(&self, mode: usize, gram: &Matrix) -> Matrix {
        without_rounded_sum(gram, &self.scales[mode]).unwrap_or_else(|| gram.clone())
    }

    /// The noise of each index of a mode with this Gram.
    pub fn of(&self, mode: usize, gram: &Matrix) -> Vec<f64> {
        linalg::diagonal(gram)
            .iter()
            .zip(&self.of_mean[mode])
            .map(|(v, of_mean)| self.share * v + of_mean)
            .collect()
    }

    /// Fails if an index, or a combination of indices, varies by no more than the noise.
    pub fn check(&self, axes: &Axes, grams: &[(usize, Matrix)]) -> Result<()> {
        for &(mode, ref gram) in grams {
            let variances = linalg::diagonal(gram);
            let noise = self.of(mode, gram);
            let constant = (0..noise.len()).filter(|&i| variances[i] <= noise[i]).collect_vec();
            if !constant.is_empty() {
                let cause = message![
                    "no estimate exists: ", axes.indices(mode, &constant), " is constant, to the precision of the input";
                    "leave it out with ", Part::setting("omit")
                ];
                let shrink = message![
                    ", or use ",
                    Part::set("shrinkage", "auto"),
                    " (",
                    Part::Estimator("teralasso".into()),
                    " cannot fit it either)"
                ];
                return Err(Error::NoEstimate(if self.needs_full_rank { cause.or(shrink) } else { cause }));
            }
            let mut signal = self.unrounded(mode, gram);
            noise.iter().enumerate().for_each(|(i, noise)| signal[(i, i)] -= noise);
            if self.needs_full_rank && linalg::cholesky(signal).is_none() {
                let cause = message![
                    "no maximum-likelihood estimate exists: ", axes.indices(mode, &dependent_indices(&self.unrounded(mode, gram), &noise)?),
                    " are linearly dependent, to the precision of the input";
                    "leave out what is redundant with ", Part::setting("omit"), ", or "
                ];
                return Err(Error::NoEstimate(cause.or(cures())));
            }
        }
        Ok(())
    }
}

/// The indices that take part in the combinations whose variance is below the noise.
fn dependent_indices(gram: &Matrix, noise: &[f64]) -> Result<Vec<usize>> {
    let eigen =
        Eigen::of(&linalg::scaled(gram, &noise.iter().map(|noise| noise.sqrt().recip()).collect_vec()))?;
    let null = eigen.values.iter().positions(|&value| value <= eigen.least().max(1.0)).collect_vec();
    let weight =
        |i: usize| null.iter().map(|&j| eigen.vectors[(i, j)].powi(2)).sum::<f64>() * gram[(i, i)] / noise[i];
    let largest = linalg::greatest((0..noise.len()).map(weight));
    Ok((0..noise.len()).filter(|&i| weight(i) > 1e-5 * largest).collect())
}
