//! The first scan of an estimator that needs more than the mode Grams.

use super::moments::{MomentAccumulator, Moments};
use super::reservoir::{ALLOWANCE, Reservoir};
use crate::{Axes, Job, Result, Samples, Shape, ensure};

/// The most bytes of a subsample. A larger one would cost more to fit than it saves in scans.
const SUBSAMPLE: usize = 96 << 20;
/// Up to this many cells, one scan for the scatter beats several for partial traces.
const SCATTER_CELLS: usize = 1024;

/// Gathers what the flip-flop needs from one scan, in the cheapest form that memory allows.
///
/// It starts by keeping the samples. If their p × p scatter is cheaper, or the [`Job`] grants no more memory,
/// it goes on with their [`Moments`] and a random subsample.
#[derive(Debug, Clone)]
pub struct SampleAccumulator {
    axes: Axes,
    n: u64,
    dropped: u64,
    rounding: f64,
    pub(super) reservoir: Reservoir,
    /// The most bytes of samples to keep, unless they are on their way to a scatter.
    most_kept: usize,
    /// `None` while the reservoir has every sample.
    moments: Option<MomentAccumulator>,
}

/// The contents of a [`SampleAccumulator`], on their way to another.
#[derive(Debug, Clone)]
pub struct SampleState {
    /// The shape of the samples, with any names and labels.
    pub axes: Axes,
    /// The number of samples.
    pub n: u64,
    /// The number of incomplete samples that were skipped.
    pub dropped: u64,
    /// The relative rounding error of the input.
    pub rounding: f64,
    /// Each sample is among `kept` with probability 2^−`halvings`.
    pub halvings: u32,
    /// The samples that were kept.
    pub kept: Vec<Samples>,
    /// The moments of all samples, unless all were kept.
    pub moments: Option<Moments>,
}

impl SampleAccumulator {
    /// An empty accumulator, which asks `job` for the memory to keep samples.
    pub fn new(axes: Axes, job: &Job) -> Self {
        let most_kept = job.share().map_or(usize::MAX, |share| bytes_to_send(axes.shape(), share));
        Self {
            axes,
            n: 0,
            dropped: 0,
            rounding: 0.0,
            reservoir: Reservoir::new(job),
            most_kept,
            moments: None,
        }
    }

    /// The bytes that this accumulator holds and that its job does not know of.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.reservoir.uncounted_bytes()
            + self.moments.as_ref().map_or(0, MomentAccumulator::bytes)
    }

    /// Counts samples that were skipped.
    pub fn count_dropped(&mut self, samples: u64) {
        self.dropped += samples;
    }

    /// Adds finite samples.
    pub fn push(&mut self, samples: &Samples) -> Result<()> {
        self.axes.shape().expect(samples.shape())?;
        self.n += samples.len() as u64;
        self.rounding = self.rounding.max(samples.rounding());
        self.moments.iter_mut().try_for_each(|moments| moments.push(std::slice::from_ref(samples)))?;
        self.reservoir.offer(samples, 0);
        self.make_room()
    }

    /// Adds the [`state`](Self::state) of another accumulator.
    pub fn merge(&mut self, part: SampleState) -> Result<()> {
        self.axes.unite(&part.axes)?;
        self.count_dropped(part.dropped);
        self.rounding = self.rounding.max(part.rounding);
        let Some(moments) = part.moments else {
            return part.kept.iter().try_for_each(|samples| self.push(samples));
        };
        let p = self.axes.shape().cells();
        let fits = moments.mean.len() == p && [p, p * p].contains(&moments.spread.len());
        ensure!(fits, Input, "a partial result does not fit shape {}", self.axes.shape());
        self.summarise(moments.spread.len() == p * p)?.merge(part.n, moments)?;
        self.n += part.n;
        self.reservoir.thin_to(part.halvings);
        part.kept.iter().for_each(|samples| self.reservoir.offer(samples, part.halvings));
        self.make_room()
    }

    /// Starts on the moments, if it has not already.
    fn summarise(&mut self, scatter: bool) -> Result<&mut MomentAccumulator> {
        let moments = match self.moments.take() {
            Some(moments) => moments,
            None => {
                let mut moments = MomentAccumulator::new(self.axes.shape(), scatter)?;
                moments.push(self.reservoir.batches())?;
                moments
            }
        };
        Ok(self.moments.insert(moments))
    }

    fn make_room(&mut self) -> Result<()> {
        let shape = self.axes.shape();
        if self.moments.is_none() {
            let scatter_bytes = shape.cells().pow(2).saturating_mul(size_of::<f64>());
            let cheaper = scatter_is_cheaper(shape);
            if self.reservoir.fits(if cheaper { scatter_bytes.max(ALLOWANCE) } else { self.most_kept }) {
                return Ok(());
            }
            let small = cheaper || shape.cells() <= SCATTER_CELLS;
            self.summarise(small && scatter_bytes <= self.reservoir.bytes().max(4 * ALLOWANCE))?;
        }
        // Beside a scatter, the subsample only serves data that is too ill-conditioned for it.
        let cap = if matches!(self.moments, Some(MomentAccumulator::Scatter(_))) {
            2 * ALLOWANCE
        } else {
            SUBSAMPLE.min(self.most_kept)
        };
        while !self.reservoir.fits(cap) {
            let halvings = (self.reservoir.bytes() / cap).max(2).ilog2();
            self.reservoir.thin_to(self.reservoir.halvings() + halvings);
        }
        Ok(())
    }

    /// What another accumulator needs to [`merge`](Self::merge) this one.
    pub fn state(self) -> Result<SampleState> {
        Ok(self.dismantle()?.0)
    }

    /// The state, and the reservoir that holds the memory for its samples.
    pub(super) fn dismantle(self) -> Result<(SampleState, Reservoir)> {
        let Self { axes, n, dropped, rounding, mut reservoir, moments, .. } = self;
        reservoir.join_loose();
        let moments =
            moments.map(MomentAccumulator::finish).transpose()?.flatten().map(|(_, moments)| moments);
        let (halvings, kept) = (reservoir.halvings(), reservoir.batches().to_vec());
        Ok((SampleState { axes, n, dropped, rounding, halvings, kept, moments }, reservoir))
    }
}

/// A worker's part of a subsample that is large enough to steer the scans: some 60 fibres for each index.
fn bytes_to_send(shape: &Shape, share: f64) -> usize {
    let (p, d) = (shape.cells() as f64, shape.sizes().iter().max().map_or(1.0, |&d| d as f64));
    let samples = ((60.0 * d * d / p).max(128.0) * share).max(4.0);
    ((samples * p * 4.0) as usize).max(ALLOWANCE)
}

/// The scatter takes p / 2 multiply-adds a value. Samples take some six passes of Σ d_k / 2, and their copying.
fn scatter_is_cheaper(shape: &Shape) -> bool {
    shape.cells() <= 6 * shape.sizes().iter().sum::<usize>() + 100 * shape.order()
}
