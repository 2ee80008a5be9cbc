//! What is done to each value before a model sees it. A model keeps its transform, and applies it to new samples.

use std::hint::select_unpredictable;

use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};
use statrs::function::erf::erfc_inv;

use crate::samples::with_values;
use crate::{Alignment, Real, Result, Samples, Shape, ensure, kernel, wire};

/// An increasing function for each cell. Cells that share a mean share it too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Transform {
    /// Divides each cell by a standard deviation.
    Standardize {
        /// One for each cell.
        #[serde(with = "wire::floats")]
        scales: Vec<f64>,
    },
    /// Replaces each value by the normal quantile of its rank. This is the Gaussian copula of scBiGLasso.
    NormalScores {
        /// For each cell, which of the `quantiles` it goes by, counted from 0.
        sets: Vec<usize>,
        /// Those of each set of cells.
        quantiles: Vec<Quantiles>,
    },
}

/// Some values of a set of cells and their normal scores, both strictly ascending.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Quantiles {
    /// The values.
    #[serde(with = "wire::floats")]
    pub values: Vec<f64>,
    /// Φ⁻¹(midrank / (N + 1)) for each.
    #[serde(with = "wire::floats")]
    pub scores: Vec<f64>,
}

impl Quantiles {
    /// A set of up to so many values keeps them all.
    pub(crate) const EXACT: usize = 1000;

    /// From distinct values that ascend, each with the number of the set's `count` values below it and equal to it.
    ///
    /// Of a larger set it keeps values at even steps of their scores, so the tails stay exact.
    pub(crate) fn of(ranked: impl Iterator<Item = (f64, u64, u64)>, count: u64) -> Self {
        let score = |rank: f64| -std::f64::consts::SQRT_2 * erfc_inv(2.0 * rank / (count + 1) as f64);
        let all = ranked
            .map(|(value, below, equal)| (value, score(below as f64 + (equal + 1) as f64 / 2.0)))
            .collect_vec();
        let step = if all.len() > Self::EXACT { -2.0 * score(1.0) / Self::EXACT as f64 } else { 0.0 };
        // A value that many share has a wide gap on each side, so it and its neighbours all stay.
        let is_kept = |at: &usize| {
            let cell = |at: usize| (all[at].1 / step).floor();
            step == 0.0
                || *at == 0
                || at + 1 == all.len()
                || cell(*at) > cell(at - 1)
                || cell(at + 1) > cell(*at) + 1.0
        };
        let (values, scores) = (0..all.len()).filter(is_kept).map(|at| all[at]).unzip();
        Self { values, scores }
    }

    fn is_sound(&self) -> bool {
        let ascends = |values: &[f64]| kernel::all_finite(values) && values.is_sorted_by(|a, b| a < b);
        !self.values.is_empty()
            && self.values.len() == self.scores.len()
            && ascends(&self.values)
            && ascends(&self.scores)
    }
}

/// Calls `each(row, value, place)` for one `cell` of whole samples, with how many ascending `knots` are below that value.
///
/// Several binary searches go in step, so that each waits for memory while the others work.
pub(crate) fn search_cell<T: Real>(
    (values, p): (&[T], usize),
    cell: usize,
    knots: &[f64],
    mut each: impl FnMut(usize, f64, usize),
) {
    const AT_ONCE: usize = 16;
    let n = if knots.is_empty() { 0 } else { values.len() / p };
    for first in (0..n).step_by(AT_ONCE) {
        let wanted: [f64; AT_ONCE] =
            std::array::from_fn(|at| values[(first + at).min(n - 1) * p + cell].widen());
        let (mut places, mut left) = ([0; AT_ONCE], knots.len());
        while left > 1 {
            let half = left / 2;
            for (place, &x) in izip!(&mut places, &wanted) {
                *place = select_unpredictable(knots[*place + half] < x, *place + half, *place);
            }
            left -= half;
        }
        izip!(first..n, wanted, places)
            .for_each(|(row, x, at)| each(row, x, at + usize::from(knots[at] < x)));
    }
}

/// The line through the points (`from`, `to`) at x, which has so many of them `below` it. It is level beyond them, and keeps a NaN.
fn interpolate(x: f64, below: usize, from: &[f64], to: &[f64]) -> f64 {
    match below {
        _ if x.is_nan() => x,
        0 => to[0],
        _ if below == from.len() => to[below - 1],
        _ => to[below] - (from[below] - x) / (from[below] - from[below - 1]) * (to[below] - to[below - 1]),
    }
}

impl Transform {
    /// Its name as an option and in a stored model.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Standardize { .. } => "standardize",
            Self::NormalScores { .. } => "normal_scores",
        }
    }

    /// Fails if it cannot be that of samples of this shape, as may be so in a stored file.
    pub(crate) fn check(&self, shape: &Shape) -> Result<()> {
        let is_sound = match self {
            Self::Standardize { scales } => {
                scales.len() == shape.cells() && scales.iter().all(|&scale| scale.is_finite() && scale > 0.0)
            }
            Self::NormalScores { sets, quantiles } => {
                sets.len() == shape.cells()
                    && sets.iter().all(|&set| set < quantiles.len())
                    && quantiles.iter().all(Quantiles::is_sound)
            }
        };
        ensure!(is_sound, Input, "the parameters of transform '{}' do not fit shape {shape}", self.name());
        Ok(())
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Standardize { scales } => size_of_val(&scales[..]),
            Self::NormalScores { sets, quantiles } => {
                size_of_val(&sets[..])
                    + quantiles.iter().map(|set| 2 * size_of_val(&set.values[..])).sum::<usize>()
            }
        }
    }

    /// The transformed samples. A NaN stays one.
    pub fn apply(&self, samples: &Samples) -> Result<Samples> {
        let (mut values, p) = (samples.to_f64(), samples.shape().cells());
        match self {
            Self::Standardize { scales } => {
                for sample in values.chunks_mut(p) {
                    kernel::vectorised!(sample.iter_mut().zip(scales).for_each(|(x, scale)| *x /= scale));
                }
                Ok(Samples::new(samples.shape().clone(), values)?.with_rounding(samples.rounding()))
            }
            Self::NormalScores { sets, quantiles } => {
                // A cell at a time keeps its quantiles in cache.
                for (cell, Quantiles { values: from, scores }) in
                    sets.iter().map(|&set| &quantiles[set]).enumerate()
                {
                    with_values!(samples, |given| search_cell((given, p), cell, from, |row, x, below| {
                        values[row * p + cell] = interpolate(x, below, from, scores)
                    }));
                }
                Samples::new(samples.shape().clone(), values)
            }
        }
    }

    /// Puts the cells of whole samples back in their own units.
    pub(crate) fn undo(&self, values: &mut [f64]) {
        match self {
            Self::Standardize { scales } => {
                izip!(values, scales.iter().cycle()).for_each(|(x, scale)| *x *= scale)
            }
            Self::NormalScores { sets, quantiles } => {
                for (x, &set) in izip!(values, sets.iter().cycle()) {
                    let Quantiles { values, scores } = &quantiles[set];
                    *x = interpolate(*x, scores.partition_point(|score| score < x), scores, values);
                }
            }
        }
    }

    /// For each cell, what observing it adds to a log density. Normal scores have no density in their own units.
    pub(crate) fn log_slopes(&self) -> Vec<f64> {
        match self {
            Self::Standardize { scales } => scales.iter().map(|scale| -scale.ln()).collect(),
            Self::NormalScores { .. } => Vec::new(),
        }
    }

    pub(crate) fn aligned(&self, alignment: &Alignment) -> Self {
        match self {
            Self::Standardize { scales } => Self::Standardize { scales: alignment.cells(scales) },
            Self::NormalScores { sets, quantiles } => {
                Self::NormalScores { sets: alignment.cells(sets), quantiles: quantiles.clone() }
            }
        }
    }
}

impl Samples {
    /// These samples after a transform, with their origins.
    ///
    /// Normal scores are exact, and the same after any monotone map. Standardised values have the rounding of their
    /// scales, which depends on the order of the rows, so those samples go by the values that they had.
    pub(crate) fn transformed(&self, transform: &Transform) -> Result<Self> {
        let keeps_origins =
            self.stated_origins().is_some() || matches!(transform, Transform::Standardize { .. });
        Ok(transform.apply(self)?.with_origins(keeps_origins.then(|| self.origins().into_owned())))
    }
}
