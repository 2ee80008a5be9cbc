//! Accumulating mode Grams and partial traces, stably and in any order.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Pass;
use crate::grams::{check_overflow, move_level};
use crate::kernel::{self, Offset};
use crate::kernel::{Sums, Traversal};
use crate::linalg::{self, Matrix};
use crate::model::Whitener;
use crate::samples::with_values;
use crate::{Axes, Centring, Grams, Job, Result, Samples, Shape, ensure, grid, mean};

/// An origin that is the mean of n₀ of the n samples loses at most a factor n / n₀ to cancellation, whatever
/// outliers there are. It is moved before that factor passes this.
const MOST_CANCELLATION: u64 = 64;

/// Accumulates the mode Grams of samples, or their partial traces under a product model.
///
/// Sums are taken about an origin that lies among the samples, so a mean far from zero costs no accuracy and
/// a constant cell has a variance of exactly zero.
#[derive(Debug, Clone)]
pub struct GramAccumulator {
    axes: Axes,
    traversal: Arc<Traversal>,
    whitener: Option<Arc<Whitener>>,
    /// The mean that was asked for.
    centring: Option<Centring>,
    n: u64,
    dropped: u64,
    /// One value per cell, or one for all under the `grand` and `zero` means. Empty until there is a sample.
    origin: Vec<f64>,
    /// How many samples the origin is the mean of.
    origin_n: u64,
    sums: Sums,
}

impl GramAccumulator {
    /// An accumulator of mode Grams. Without `centring` the default for the final n applies.
    pub fn new(axes: Axes, centring: Option<Centring>) -> Result<Self> {
        let traversal = Arc::new(Traversal::plain(axes.shape()));
        Self::with_pass(axes, centring, traversal, None)
    }

    /// An accumulator of partial traces: the mode Grams of the centred samples after whitening.
    pub(crate) fn whitened(axes: Axes, centring: Option<Centring>, whitener: Arc<Whitener>) -> Result<Self> {
        axes.shape().expect_of_model(whitener.traversal().shape())?;
        Self::with_pass(axes, centring, Arc::clone(whitener.traversal()), Some(whitener))
    }

    fn with_pass(
        axes: Axes,
        centring: Option<Centring>,
        traversal: Arc<Traversal>,
        whitener: Option<Arc<Whitener>>,
    ) -> Result<Self> {
        centring.iter().try_for_each(|centring| centring.check(axes.shape()))?;
        let (origin, sums) = (Vec::new(), Sums::default());
        let mut new =
            Self { axes, traversal, whitener, centring, n: 0, dropped: 0, origin, origin_n: 0, sums };
        new.sums = Sums::of_modes(new.shape(), |_| true, new.level() == Some(Centring::Grand));
        Ok(new)
    }

    /// The bytes that an accumulator for `shape` holds, about.
    pub fn bytes_for(shape: &Shape) -> usize {
        shape.factor_entries().saturating_add(2 * shape.cells()).saturating_mul(size_of::<f64>())
    }

    /// The bytes that this accumulator holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + size_of::<f64>() * (self.shape().factor_entries() + self.origin.len() + self.sums.cells.len())
    }

    fn shape(&self) -> &Shape {
        self.axes.shape()
    }

    /// The mean, if it is one for which cell means need not be kept. Whitening mixes cells, so it needs them.
    fn level(&self) -> Option<Centring> {
        let level = |centring: &Centring| matches!(centring, Centring::Grand | Centring::Zero);
        self.centring
            .clone()
            .filter(|centring| level(centring) && self.whitener.is_none() && self.shape().cells() > 1)
    }

    /// Adds finite samples.
    pub fn push(&mut self, samples: &Samples) -> Result<()> {
        self.shape().expect(samples.shape())?;
        let mut samples = samples.clone();
        if self.origin.is_empty() && !samples.is_empty() {
            self.origin = match self.level() {
                Some(Centring::Zero) => vec![0.0],
                Some(_) => vec![with_values!(samples, |values| mean::level(values))],
                None => {
                    // About itself, the first sample adds nothing.
                    let first = samples.slice(0..1).to_f64();
                    (samples, self.n, self.origin_n) = (samples.slice(1..samples.len()), 1, 1);
                    first
                }
            };
        }
        if self.origin_is_stale(samples.len() as u64) {
            let mut sums = Sums::of_cells(self.origin.len());
            Traversal::add_moments(std::slice::from_ref(&samples), &self.origin, &mut sums);
            self.move_origin(&sums.cells, samples.len() as u64);
        }
        if !samples.is_empty() {
            self.prepare_cell_sums();
            self.n += samples.len() as u64;
            let origin = if self.sums.cells.is_empty() {
                Offset::Level(self.origin[0])
            } else {
                Offset::Cells(&self.origin)
            };
            self.traversal.stream(&[samples], origin, &mut self.sums);
        }
        Ok(())
    }

    /// Adds stored statistics, or the [`state`](Self::state) of an accumulator like this one.
    pub fn merge(&mut self, part: Grams) -> Result<()> {
        let part = part.aligned_to(&self.axes)?;
        self.axes = self.axes.clone().completed_by(&part.axes);
        ensure!(self.n.checked_add(part.n).is_some_and(|n| n <= i64::MAX as u64), Input, "n is too large");
        let level = self.level();
        let mut part = match &level {
            Some(level) => part.about_level(level)?,
            None => part.about(&Centring::Cell)?,
        };
        if self.origin.is_empty() {
            (self.origin, self.origin_n) = (std::mem::take(&mut part.mean), part.n);
        } else if level.is_none() {
            if self.origin_is_stale(part.n) {
                let sums =
                    part.mean.iter().zip(&self.origin).map(|(mean, origin)| part.n as f64 * (mean - origin));
                self.move_origin(&sums.collect::<Vec<_>>(), part.n);
            }
            self.prepare_cell_sums();
            kernel::axpy(-1.0, &self.origin, &mut part.mean);
            self.add_sample(part.mean, part.n as f64);
        } else {
            for (gram, offsets) in part.grams.iter_mut().zip(&mut part.index_offsets) {
                move_level(gram, offsets, part.mean[0] - self.origin[0]);
            }
        }
        let shape = self.axes.shape();
        for (mode, sums) in self.sums.modes.iter_mut().flatten().enumerate() {
            let offsets = part.index_offsets.get(mode).map_or(&[][..], Vec::as_slice);
            sums.add_moments(&part.grams[mode], offsets, part.n as f64 * shape.fibres(mode) as f64);
        }
        self.n += part.n;
        self.dropped = self.dropped.saturating_add(part.dropped);
        Ok(())
    }

    fn prepare_cell_sums(&mut self) {
        if self.level().is_none() && self.sums.cells.is_empty() {
            self.sums.cells = vec![0.0; self.shape().cells()];
        }
    }

    /// Adds one sample, given relative to the origin, `weight` times.
    fn add_sample(&mut self, mut sample: Vec<f64>, weight: f64) {
        kernel::axpy(weight, &sample, &mut self.sums.cells);
        let mut sums = Sums::of_modes(self.shape(), |_| true, false);
        self.traversal.run(&mut sample, &mut sums);
        self.sums.add(&sums, weight);
    }

    fn origin_is_stale(&self, coming: u64) -> bool {
        self.level().is_none() && (self.n + coming) / MOST_CANCELLATION > self.origin_n
    }

    /// Moves the origin to the mean that there will be with `coming` more samples, whose cells have these `sums`.
    fn move_origin(&mut self, sums: &[f64], coming: u64) {
        self.prepare_cell_sums();
        let (n, total) = (self.n as f64, (self.n + coming) as f64);
        let mut mean: Vec<f64> = self.sums.cells.iter().map(|sum| sum / n).collect();
        if self.n > 1 {
            self.add_sample(mean.clone(), -n);
        }
        for (origin, mean, sum) in itertools::izip!(&mut self.origin, &mut mean, sums) {
            let moved = *origin + (n * *mean + sum) / total;
            *mean -= moved - std::mem::replace(origin, moved);
        }
        self.sums.cells.fill(0.0);
        self.add_sample(mean, n);
        self.origin_n = self.n + coming;
    }

    fn move_origin_to_mean(&mut self) {
        if self.sums.cells.is_empty() {
            return;
        }
        let n = self.n as f64;
        let step: Vec<f64> = self.sums.cells.iter().map(|sum| sum / n).collect();
        kernel::axpy(1.0, &step, &mut self.origin);
        self.add_sample(step, -n);
    }

    /// What another accumulator needs to [`merge`](Self::merge) this one; `None` without samples.
    pub fn state(mut self) -> Result<Option<Grams>> {
        if self.n == 0 {
            return Ok(None);
        }
        self.move_origin_to_mean();
        let (shape, centring) = (self.shape().clone(), self.level().unwrap_or(Centring::Cell));
        let mut grams = self.sums.grams(&shape, self.n as f64);
        let mut index_offsets = Vec::new();
        if centring == Centring::Grand {
            for (mode, sums) in self.sums.modes.iter().flatten().enumerate() {
                let count = self.n as f64 * shape.fibres(mode) as f64;
                index_offsets.push(sums.totals().iter().map(|total| total / count).collect::<Vec<_>>());
            }
            let offset = linalg::mean(&index_offsets[0]);
            grams
                .iter_mut()
                .zip(&mut index_offsets)
                .for_each(|(gram, offsets)| move_level(gram, offsets, -offset));
            self.origin[0] += offset;
        }
        let Self { axes, n, dropped, origin: mean, .. } = self;
        Ok(Some(Grams { axes, n, dropped, centring, mean, grams, index_offsets }))
    }

    /// The statistics of all samples so far; `None` without samples.
    pub fn finish(self) -> Result<Option<Grams>> {
        let centring = self.centring.clone().unwrap_or(Centring::default_for(self.n));
        let whitener = self.whitener.clone();
        let Some(state) = self.state()? else { return Ok(None) };
        let grams = match whitener {
            None => state.about(&centring)?,
            Some(whitener) => whitened(state, &centring, &whitener)?,
        };
        in_range(grams).map(Some)
    }
}

/// A pass for the mode Grams.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GramsRequest {
    pub centring: Option<Centring>,
    /// A product model to whiten by. Only a first pass has one, and its request is made wherever it runs.
    #[serde(skip)]
    pub whitener: Option<Arc<Whitener>>,
}

impl Pass for GramAccumulator {
    type Request = GramsRequest;
    type State = Option<Grams>;

    fn open(axes: &Axes, request: &GramsRequest, _: &Job) -> Result<Self> {
        let (axes, centring) = (axes.clone(), request.centring.clone());
        match &request.whitener {
            Some(whitener) => Self::whitened(axes, centring, Arc::clone(whitener)),
            None => Self::new(axes, centring),
        }
    }

    fn state_bytes(shape: &Shape, _: &GramsRequest) -> usize {
        Self::bytes_for(shape)
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        self.push(samples)
    }

    fn state(self) -> Result<(Self::State, Vec<Samples>)> {
        Ok((self.state()?, Vec::new()))
    }

    fn merge(&mut self, state: Self::State, _: Vec<Samples>) -> Result<()> {
        state.map_or(Ok(()), |part| self.merge(part))
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }
}

/// Statistics in the basis of the symmetric roots Θ_k^½, in which each index keeps its meaning.
fn whitened(mut state: Grams, centring: &Centring, whitener: &Whitener) -> Result<Grams> {
    if *centring == Centring::Cell {
        state.mean = grid::multiply_modes(state.axes.shape(), state.mean, whitener.symmetric_roots()?);
    } else {
        // Whitening does not keep the structure of such a mean, so it is removed first and recorded as zero.
        state.add_misfit(whitener.traversal(), centring, 1.0);
        (state.centring, state.mean) = (Centring::Zero, vec![0.0]);
    }
    let rotations = whitener.rotations()?;
    state.grams =
        state.grams.iter().zip(rotations).map(|(gram, q)| linalg::congruence(q.as_ref(), gram)).collect();
    Ok(state)
}

fn in_range(grams: Grams) -> Result<Grams> {
    check_overflow(grams.grams.iter().all(Matrix::is_all_finite)).map(|()| grams)
}
