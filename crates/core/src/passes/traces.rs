//! A further scan of the flip-flop: the partial traces of all samples at one model.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::{Pass, Sketch};
use crate::kernel::{Offset, Sums, Traversal};
use crate::{Axes, Job, Matrix, Result, Samples, Shape, ensure, wire};

/// The model at which the partial traces are wanted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TracesRequest {
    /// One value, or one per cell.
    #[serde(with = "wire::floats")]
    pub mean: Vec<f64>,
    /// The lower-triangular root of each factor.
    #[serde(with = "wire::matrices")]
    pub roots: Vec<Matrix>,
    /// How many of the samples that are furthest from the model to return.
    pub furthest: usize,
    /// The number of all samples, if a [`Sketch`] of them is wanted too.
    pub sketch_of: Option<u64>,
}

/// Whitens each sample, and adds up its fibres.
#[derive(Debug, Clone)]
pub(crate) struct TraceAccumulator {
    traversal: Arc<Traversal>,
    mean: Arc<Vec<f64>>,
    sums: Sums,
    n: u64,
    digest: Digest,
    wanted: usize,
    /// With their squared distances, furthest first.
    furthest: Vec<(f64, Samples)>,
    sketch: Option<Sketch>,
}

/// The partial traces of some samples.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TraceState {
    pub n: u64,
    pub digest: Digest,
    #[serde(with = "wire::matrices")]
    pub traces: Vec<Matrix>,
    /// The squared distance of each sample that comes with them, furthest first. Any further batches are a sketch.
    pub distances: Vec<f64>,
}

impl TraceAccumulator {
    /// Keeps a sample if it is among the furthest so far.
    fn offer(&mut self, distance: f64, sample: impl FnOnce() -> Samples) {
        let place = self.furthest.partition_point(|(other, _)| *other >= distance);
        if place < self.wanted {
            self.furthest.insert(place, (distance, sample()));
            self.furthest.truncate(self.wanted);
        }
    }
}

impl Pass for TraceAccumulator {
    type Request = TracesRequest;
    type State = TraceState;

    fn open(axes: &Axes, request: &TracesRequest, _: &Job) -> Result<Self> {
        let (shape, TracesRequest { mean, roots, furthest, sketch_of }) = (axes.shape(), request);
        let fits = roots.iter().map(Matrix::shape).eq(shape.sizes().iter().map(|&d| (d, d)));
        ensure!(
            fits && [1, shape.cells()].contains(&mean.len()),
            Input,
            "a model does not fit shape {shape}"
        );
        Ok(Self {
            traversal: Arc::new(Traversal::new(shape, roots.iter().map(Some))),
            mean: Arc::new(mean.clone()),
            sums: Sums::of_modes(shape, |_| true, false),
            n: 0,
            digest: Digest::default(),
            wanted: *furthest,
            furthest: Vec::new(),
            sketch: sketch_of.map(|n| Sketch::new(shape, (true, n))),
        })
    }

    fn state_bytes(shape: &Shape, request: &TracesRequest) -> usize {
        shape
            .factor_entries()
            .saturating_add(request.furthest * shape.cells())
            .saturating_mul(size_of::<f64>())
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        self.n += samples.len() as u64;
        let origins = samples.origins();
        self.digest.add(Digest::of_origins(&origins));
        self.sketch.iter_mut().for_each(|sketch| sketch.offer(samples, &origins));
        self.sums.norms = (self.wanted > 0).then(Vec::new);
        self.traversal.stream(std::slice::from_ref(samples), Offset::of(&self.mean), &mut self.sums);
        for (row, distance) in self.sums.norms.take().into_iter().flatten().enumerate() {
            self.offer(distance, || samples.take(&[row]));
        }
        Ok(())
    }

    fn state(self) -> Result<(TraceState, Vec<Samples>)> {
        let traces = self.sums.grams(self.traversal.shape(), self.n.max(1) as f64);
        let (distances, mut samples): (_, Vec<_>) = self.furthest.into_iter().unzip();
        samples.extend(self.sketch.iter().flat_map(Sketch::batches));
        Ok((TraceState { n: self.n, digest: self.digest, traces, distances }, samples))
    }

    fn merge(&mut self, part: TraceState, mut samples: Vec<Samples>) -> Result<()> {
        let sketched = samples.split_off(part.distances.len().min(samples.len()));
        self.sketch.iter_mut().try_for_each(|sketch| sketch.merge((), sketched.clone()))?;
        let shape = self.traversal.shape();
        for (mode, (sums, trace)) in self.sums.modes.iter_mut().flatten().zip(&part.traces).enumerate() {
            sums.add_moments(trace, &[], part.n as f64 * shape.fibres(mode) as f64);
        }
        self.n += part.n;
        self.digest.add(part.digest);
        part.distances
            .into_iter()
            .zip(samples)
            .for_each(|(distance, sample)| self.offer(distance, || sample));
        Ok(())
    }

    fn bytes(&self) -> usize {
        let samples: usize = self.furthest.iter().map(|(_, sample)| sample.bytes().len()).sum();
        2 * size_of::<f64>() * self.traversal.shape().factor_entries()
            + samples
            + self.sketch.as_ref().map_or(0, Sketch::bytes)
    }
}
