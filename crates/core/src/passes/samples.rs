//! The first scan of an estimator that needs more than the mode Grams.

use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::moments::{MomentAccumulator, Moments};
use super::reservoir::{ALLOWANCE, Reservoir};
use super::{Pass, Sketch};
use crate::{Axes, Job, Lease, Result, Samples, Shape, ensure};

/// The most bytes of a subsample. A larger one would cost more to fit than it saves in scans.
pub(super) const SUBSAMPLE: usize = 96 << 20;
/// Up to this many cells, one scan for the scatter beats several for partial traces.
const SCATTER_CELLS: usize = 1024;

/// From so many bytes on, samples are summarised as they come and are still in cache, even though all are kept.
const EAGER: usize = 4 << 20;

/// Gathers what the flip-flop needs from one scan, in the cheapest form that memory allows.
///
/// It starts by keeping the samples. If their p × p scatter is cheaper, or the [`Job`] grants no more memory,
/// it goes on with their [`Moments`] and a random subsample.
#[derive(Debug, Clone)]
pub(crate) struct SampleAccumulator {
    shape: Shape,
    n: u64,
    rounding: f64,
    reservoir: Reservoir,
    /// The most bytes of samples to keep, unless they are on their way to a scatter.
    most_kept: usize,
    /// Whether the reservoir is to have every sample.
    is_whole: bool,
    /// `None` while that is so and they are few.
    moments: Option<MomentAccumulator>,
    /// Of the samples in `moments`.
    digest: Digest,
    /// Of the same, for as long as memory is granted and no further scan could collect it.
    sketch: Option<(Sketch, Lease)>,
}

/// What a [`SampleAccumulator`] knows beside the samples that it kept.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SampleState {
    pub n: u64,
    /// The relative rounding error of the input.
    pub rounding: f64,
    /// Each sample was kept with probability 2^−`halvings`.
    halvings: u32,
    pub is_whole: bool,
    /// The moments and the digest of all samples, unless those are few and were all kept.
    pub summary: Option<(Moments, Digest)>,
    /// How many of the last batches that go with it are a [`Sketch`] of all samples, unless that was given up.
    sketched: Option<usize>,
}

impl Pass for SampleAccumulator {
    type Request = ();
    type State = SampleState;

    fn open(axes: &Axes, (): &(), job: &Job) -> Result<Self> {
        let (shape, reservoir) = (axes.shape().clone(), Reservoir::new(job));
        let most_kept = most_kept(&shape, job);
        Ok(Self {
            shape,
            n: 0,
            rounding: 0.0,
            reservoir,
            most_kept,
            is_whole: true,
            moments: None,
            digest: Digest::default(),
            sketch: Some((Sketch::new(axes.shape(), (true, 1)), job.lease())),
        })
    }

    /// The state is the samples themselves until memory runs out, so nothing is gained by holding them back.
    fn state_bytes(_: &Shape, (): &()) -> usize {
        0
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        self.n += samples.len() as u64;
        self.rounding = self.rounding.max(samples.rounding());
        if let Some(moments) = &mut self.moments {
            moments.push(std::slice::from_ref(samples))?;
            self.note(samples);
        }
        self.reservoir.offer(samples, 0);
        self.make_room()
    }

    fn state(self) -> Result<(SampleState, Vec<Samples>)> {
        self.finish().map(|(state, reservoir, sketch)| (state, [reservoir.batches(), &sketch].concat()))
    }

    fn merge(&mut self, part: SampleState, mut kept: Vec<Samples>) -> Result<()> {
        self.rounding = self.rounding.max(part.rounding);
        let sketched = kept.split_off(kept.len().saturating_sub(part.sketched.unwrap_or(0)));
        let Some((moments, digest)) = part.summary.filter(|_| !(part.is_whole && self.has_scatter())) else {
            return kept.iter().try_for_each(|samples| self.push(samples));
        };
        let p = self.shape.cells();
        let fits = moments.mean.len() == p && [p, p * p].contains(&moments.spread.len());
        ensure!(fits, Input, "a partial result does not fit shape {}", self.shape);
        self.summarise(moments.spread.len() == p * p, part.is_whole)?.merge(part.n, moments)?;
        self.digest.add(digest);
        self.sketch.take_if(|_| part.sketched.is_none());
        self.sketch.iter_mut().try_for_each(|(sketch, _)| sketch.merge((), sketched.clone()))?;
        self.n += part.n;
        self.reservoir.thin_to(part.halvings);
        kept.iter().for_each(|samples| self.reservoir.offer(samples, part.halvings));
        self.make_room()
    }

    fn bytes(&self) -> usize {
        self.reservoir.uncounted_bytes() + self.moments.as_ref().map_or(0, MomentAccumulator::bytes)
    }

    fn needs_more_passes(&self) -> bool {
        !self.is_whole && !self.has_scatter()
    }
}

impl SampleAccumulator {
    fn note(&mut self, samples: &Samples) {
        let origins = samples.origins();
        self.digest.add(Digest::of_origins(&origins));
        self.sketch.iter_mut().for_each(|(sketch, _)| sketch.offer(samples, &origins));
    }

    fn has_scatter(&self) -> bool {
        matches!(self.moments, Some(MomentAccumulator::Scatter(_)))
    }

    /// Starts on the moments, if it has not already. A `scatter` can be begun for as long as all samples are there.
    fn summarise(&mut self, scatter: bool, stays_whole: bool) -> Result<&mut MomentAccumulator> {
        let moments = match self.moments.take() {
            Some(moments) if !(scatter && self.is_whole) => moments,
            earlier => {
                let mut moments = MomentAccumulator::new(&self.shape, scatter)?;
                moments.push(self.reservoir.batches())?;
                if earlier.is_none() {
                    Vec::from(self.reservoir.batches()).iter().for_each(|samples| self.note(samples));
                }
                moments
            }
        };
        self.is_whole &= stays_whole;
        self.sketch.take_if(|_| !self.is_whole && matches!(moments, MomentAccumulator::Variances(_)));
        Ok(self.moments.insert(moments))
    }

    fn make_room(&mut self) -> Result<()> {
        let shape = &self.shape;
        if self.is_whole {
            let scatter_bytes = shape.cells().pow(2).saturating_mul(size_of::<f64>());
            let cheaper = scatter_is_cheaper(shape);
            if self.reservoir.fits(if cheaper { scatter_bytes.max(ALLOWANCE) } else { self.most_kept }) {
                if self.reservoir.bytes() >= EAGER && self.reservoir.batches().len() > 1 {
                    self.summarise(false, true)?;
                    self.sketch.take_if(|(sketch, lease)| !lease.resize(sketch.bytes(), true));
                }
                return Ok(());
            }
            let small = cheaper || shape.cells() <= SCATTER_CELLS;
            self.summarise(small && scatter_bytes <= self.reservoir.bytes().max(4 * ALLOWANCE), false)?;
        }
        // Beside a scatter, the subsample only serves data that is too ill-conditioned for it.
        let cap = if self.has_scatter() { 2 * ALLOWANCE } else { SUBSAMPLE.min(self.most_kept) };
        self.reservoir.shrink_to(cap);
        self.sketch.take_if(|(sketch, lease)| !lease.resize(sketch.bytes(), true));
        Ok(())
    }

    /// The state, the reservoir with its samples and the memory for them, and any sketch.
    pub fn finish(self) -> Result<(SampleState, Reservoir, Vec<Samples>)> {
        let Self { n, rounding, mut reservoir, moments, digest, sketch, is_whole, .. } = self;
        let sketch = sketch.map(|(sketch, _)| sketch.batches());
        reservoir.join_loose();
        let moments = moments.map(MomentAccumulator::finish).transpose()?.flatten();
        let summary = moments.map(|(_, moments)| (moments, digest));
        Ok((
            SampleState {
                n,
                rounding,
                halvings: reservoir.halvings(),
                is_whole,
                summary,
                sketched: sketch.as_ref().map(Vec::len),
            },
            reservoir,
            sketch.unwrap_or_default(),
        ))
    }
}

/// The most bytes of samples that a first pass should keep.
pub(super) fn most_kept(shape: &Shape, job: &Job) -> usize {
    job.most_kept(steering_bytes(shape)).max(4 * size_of::<f32>() * shape.cells()).max(ALLOWANCE)
}

/// The bytes, as `f32`, of a subsample that is large enough to steer further scans.
fn steering_bytes(shape: &Shape) -> usize {
    /// With so many fibres for each index, a scan cuts the residual by a factor of ten or more.
    const FIBRES_PER_INDEX: usize = 60;
    /// Fewer samples tell too little of how the modes move each other.
    const FEWEST_SAMPLES: usize = 128;
    let largest = shape.sizes().iter().max().map_or(1, |&d| d);
    let values = FIBRES_PER_INDEX.saturating_mul(largest * largest).max(FEWEST_SAMPLES * shape.cells());
    values.saturating_mul(size_of::<f32>())
}

/// The scatter takes p / 2 multiply-adds a value. Samples take some six passes of Σ d_k / 2, and their copying.
fn scatter_is_cheaper(shape: &Shape) -> bool {
    shape.cells() <= 6 * shape.sizes().iter().sum::<usize>() + 100 * shape.order()
}
