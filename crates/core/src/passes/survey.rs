//! The first scan of samples that may have gaps, need a transform or have heavy tails.

use itertools::izip;
use serde::{Deserialize, Serialize};

use super::Pass;
use super::reservoir::Reservoir;
use super::samples::{SUBSAMPLE, most_kept};
use crate::kernel::{Real, vectorised};
use crate::samples::with_values;
use crate::{Axes, Centring, Job, Result, Samples, Shape, ensure, wire};

/// What is known of the observed values of each cell.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Cells {
    #[serde(with = "wire::floats")]
    pub counts: Vec<f64>,
    /// The first value, which the sums are taken about so that a large mean costs no accuracy.
    #[serde(with = "wire::floats")]
    origins: Vec<f64>,
    #[serde(with = "wire::floats")]
    sums: Vec<f64>,
    #[serde(with = "wire::floats")]
    squares: Vec<f64>,
}

impl Cells {
    fn new(p: usize) -> Self {
        Self { counts: vec![0.0; p], origins: vec![0.0; p], sums: vec![0.0; p], squares: vec![0.0; p] }
    }

    fn push<T: Real>(&mut self, values: &[T]) {
        let Self { counts, origins, sums, squares } = self;
        vectorised!(for sample in values.chunks_exact(counts.len()) {
            for (x, count, origin, sum, square) in
                izip!(sample, &mut *counts, &mut *origins, &mut *sums, &mut *squares)
            {
                let (x, seen) = (x.widen(), x.finite());
                *origin = if *count == 0.0 && seen { x } else { *origin };
                let offset = if seen { x - *origin } else { 0.0 };
                (*count, *sum, *square) =
                    (*count + f64::from(seen), *sum + offset, *square + offset * offset);
            }
        });
    }

    /// Adds the values of a cell of `other` to one of these.
    fn add(&mut self, to: usize, other: &Self, from: usize) {
        if self.counts[to] == 0.0 {
            self.origins[to] = other.origins[from];
        }
        let (count, sum, step) =
            (other.counts[from], other.sums[from], other.origins[from] - self.origins[to]);
        self.counts[to] += count;
        self.sums[to] += sum + count * step;
        self.squares[to] += other.squares[from] + step * (2.0 * sum + count * step);
    }

    /// The same for each set of cells that share a mean, and the set of each cell.
    pub fn pooled(&self, shape: &Shape, centring: &Centring) -> (Self, Vec<usize>) {
        let (sets, count) = centring.sets(shape);
        let mut pooled = Self::new(count);
        sets.iter().enumerate().for_each(|(cell, &set)| pooled.add(set, self, cell));
        (pooled, sets)
    }

    pub fn mean(&self, cell: usize) -> f64 {
        self.origins[cell] + self.sums[cell] / self.counts[cell].max(1.0)
    }

    /// The mean square of a cell's values less `centre`.
    pub fn spread_about(&self, cell: usize, centre: f64) -> f64 {
        let count = self.counts[cell].max(1.0);
        let variance = self.squares[cell] / count - (self.sums[cell] / count).powi(2);
        variance.clamp(0.0, f64::INFINITY) + (self.mean(cell) - centre).powi(2)
    }
}

/// Sums up each cell, and keeps the samples or a random share of them.
#[derive(Debug, Clone)]
pub(crate) struct Survey {
    pub n: u64,
    pub rounding: f64,
    pub cells: Cells,
    pub reservoir: Reservoir,
    most_kept: usize,
}

impl Survey {
    /// Whether the reservoir has every sample.
    pub fn is_whole(&self) -> bool {
        self.reservoir.halvings() == 0
    }

    fn make_room(&mut self) {
        if !(self.is_whole() && self.reservoir.fits(self.most_kept)) {
            self.reservoir.shrink_to(SUBSAMPLE.min(self.most_kept));
        }
    }
}

impl Pass for Survey {
    const TAKES_GAPS: bool = true;
    type Request = ();
    /// With the rounding, and the halvings of the reservoir.
    type State = (u64, Cells, f64, u32);

    fn open(axes: &Axes, (): &(), job: &Job) -> Result<Self> {
        let (cells, most_kept) = (Cells::new(axes.shape().cells()), most_kept(axes.shape(), job));
        Ok(Self { n: 0, rounding: 0.0, cells, reservoir: Reservoir::new(job), most_kept })
    }

    fn state_bytes(shape: &Shape, (): &()) -> usize {
        4 * size_of::<f64>() * shape.cells()
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        (self.n, self.rounding) = (self.n + samples.len() as u64, self.rounding.max(samples.rounding()));
        with_values!(samples, |values| self.cells.push(values));
        self.reservoir.offer(samples, 0);
        self.make_room();
        Ok(())
    }

    fn state(mut self) -> Result<(Self::State, Vec<Samples>)> {
        self.reservoir.join_loose();
        Ok((
            (self.n, self.cells, self.rounding, self.reservoir.halvings()),
            self.reservoir.batches().to_vec(),
        ))
    }

    fn merge(&mut self, (n, cells, rounding, halvings): Self::State, kept: Vec<Samples>) -> Result<()> {
        ensure!(cells.counts.len() == self.cells.counts.len(), Input, "a partial result is of another shape");
        (self.n, self.rounding) = (self.n + n, self.rounding.max(rounding));
        (0..cells.counts.len()).for_each(|cell| self.cells.add(cell, &cells, cell));
        self.reservoir.thin_to(halvings);
        kept.iter().for_each(|samples| self.reservoir.offer(samples, halvings));
        self.make_room();
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.reservoir.uncounted_bytes() + 4 * size_of_val(&self.cells.counts[..])
    }

    fn needs_more_passes(&self) -> bool {
        !self.is_whole()
    }
}
