//! What is remembered of all samples once they cannot all be kept.

use serde::{Deserialize, Serialize};

use crate::grams::check_overflow;
use crate::kernel;
use crate::kernel::{Sums, Traversal};
use crate::linalg::{self, Matrix};
use crate::{Centring, GramAccumulator, Grams, Result, Samples, Shape, wire};

/// The mean and the spread of the cells.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Moments {
    /// The mean of each cell.
    #[serde(with = "wire::floats")]
    pub mean: Vec<f64>,
    /// About those means, the variance of each cell, or the whole p × p scatter, row-major.
    #[serde(with = "wire::floats")]
    pub spread: Vec<f64>,
}

impl Moments {
    /// The moments of some samples, of which there is at least one.
    pub fn of(shape: &Shape, batches: &[Samples]) -> Result<Self> {
        let mut moments = MomentAccumulator::new(shape, false)?;
        moments.push(batches)?;
        let lost = || crate::Error::Input("a partial result has lost its samples".into());
        Ok(moments.finish()?.ok_or_else(lost)?.1)
    }

    /// Fails if a sum has overflowed.
    pub fn check(&self) -> Result<()> {
        check_overflow(kernel::all_finite(&self.spread))
    }

    pub fn scatter(&self) -> Option<Matrix> {
        let p = self.mean.len();
        (self.spread.len() == p * p)
            .then(|| faer::MatRef::from_column_major_slice(&self.spread, p, p).to_owned())
    }

    pub fn into_variances(self) -> Self {
        let p = self.mean.len();
        if self.spread.len() == p {
            return self;
        }
        Self { spread: self.spread.into_iter().step_by(p + 1).collect(), ..self }
    }
}

/// Accumulates [`Moments`].
#[derive(Debug, Clone)]
pub(super) enum MomentAccumulator {
    Variances(Variances),
    /// The scatter is the one Gram of the flattened samples.
    Scatter(Box<GramAccumulator>),
}

/// Sums of cells and of their squares, about an origin among the samples.
#[derive(Debug, Clone, Default)]
pub(super) struct Variances {
    n: u64,
    origin: Vec<f64>,
    sums: Sums,
}

impl MomentAccumulator {
    pub fn new(shape: &Shape, scatter: bool) -> Result<Self> {
        if !scatter {
            return Ok(Self::Variances(Variances::default()));
        }
        Ok(Self::Scatter(GramAccumulator::new(shape.flattened().into(), Some(Centring::Cell))?.into()))
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Variances(variances) => 3 * size_of_val(&variances.origin[..]),
            Self::Scatter(scatter) => scatter.bytes(),
        }
    }

    pub fn push(&mut self, batches: &[Samples]) -> Result<()> {
        match self {
            Self::Variances(variances) => variances.push(batches),
            Self::Scatter(scatter) => {
                batches.iter().try_for_each(|samples| scatter.push(&samples.flattened()))?
            }
        }
        Ok(())
    }

    /// Adds the moments of `n` more samples. If either side lacks the scatter, only variances are left.
    pub fn merge(&mut self, n: u64, part: Moments) -> Result<()> {
        match (&mut *self, part.scatter()) {
            (Self::Variances(variances), _) => variances.merge(n, part.into_variances()),
            (Self::Scatter(scatter), Some(gram)) => {
                let axes = Shape::new([gram.nrows()])?.into();
                let (centring, grams, index_offsets) = (Centring::Cell, vec![gram], Vec::new());
                scatter.merge(Grams {
                    axes,
                    n,
                    dropped: 0,
                    centring,
                    mean: part.mean,
                    grams,
                    index_offsets,
                })?;
            }
            (Self::Scatter(_), None) => {
                let ours = std::mem::replace(self, Self::Variances(Variances::default())).finish()?;
                ours.into_iter().chain([(n, part)]).try_for_each(|(n, moments)| self.merge(n, moments))?;
            }
        }
        Ok(())
    }

    /// The number of samples and their moments, unless there were none.
    pub fn finish(self) -> Result<Option<(u64, Moments)>> {
        match self {
            Self::Variances(variances) => variances.finish(),
            Self::Scatter(scatter) => Ok(scatter.state()?.map(|state| {
                (state.n, Moments { spread: linalg::flatten(&state.grams[0]), mean: state.mean })
            })),
        }
    }
}

impl Variances {
    fn begin(&mut self, origin: Vec<f64>) {
        (self.sums, self.origin) = (Sums::of_cells(origin.len()), origin);
    }

    fn push(&mut self, batches: &[Samples]) {
        let Some(first) = batches.iter().find(|samples| !samples.is_empty()) else { return };
        if self.n == 0 {
            self.begin(first.slice(0..1).to_f64());
        }
        self.n += batches.iter().map(|samples| samples.len() as u64).sum::<u64>();
        if self.n > 1 {
            Traversal::add_moments(batches, &self.origin, &mut self.sums);
        }
    }

    fn merge(&mut self, n: u64, part: Moments) {
        if self.n == 0 {
            self.begin(part.mean.clone());
        }
        self.n += n;
        for (i, origin) in self.origin.iter().enumerate() {
            let offset = part.mean[i] - origin;
            self.sums.cells[i] += n as f64 * offset;
            self.sums.squares[i] += n as f64 * (part.spread[i] + offset * offset);
        }
    }

    fn finish(self) -> Result<Option<(u64, Moments)>> {
        let Self { n, origin: mut mean, sums: Sums { cells, squares: mut spread, .. } } = self;
        if n > 1 {
            for ((mean, spread), sum) in mean.iter_mut().zip(&mut spread).zip(cells) {
                let offset = sum / n as f64;
                *mean += offset;
                *spread = (*spread / n as f64 - offset * offset).clamp(0.0, f64::INFINITY);
            }
        }
        Ok((n > 0).then_some((n, Moments { mean, spread })))
    }
}
