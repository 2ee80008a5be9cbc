//! Where partial traces come from: samples in memory, or further scans.

use std::sync::Arc;

use super::held::{Corrected, Held, OUTLYING, Whitened};
use super::subspace::Subspace;
use crate::passes::{Digest, Pass, Scans, TraceAccumulator, TracesRequest};
use crate::{Axes, Matrix, Part, Result, Samples, ensure, linalg};

/// Samples in one of the forms that can give their partial traces.
#[derive(Debug)]
pub(crate) enum Traces {
    Held(Held),
    Whitened(Whitened),
    Corrected(Corrected),
    Scanned(Scanned),
    /// Completed samples, and what their conditional covariances add to each mode's Gram.
    Completed(Held, Vec<Matrix>),
}

impl Traces {
    /// The partial traces G_k at the model with these triangular roots: of the `modes`, or of all if that is free.
    pub async fn at(&mut self, roots: &[Matrix], modes: &[usize]) -> Result<Vec<(usize, Matrix)>> {
        let traces = match self {
            Self::Held(held) => held.traces(roots, modes),
            Self::Whitened(whitened) => whitened.traces::<f64>(roots, modes),
            Self::Corrected(corrected) => corrected.traces::<f64>(roots, modes),
            Self::Completed(held, spreads) => {
                let with_spread = |(trace, &k): (Matrix, &usize)| match spreads.get(k) {
                    Some(spread) => trace + linalg::congruence(roots[k].as_ref(), spread),
                    None => trace,
                };
                held.traces(roots, modes).into_iter().zip(modes).map(with_spread).collect()
            }
            Self::Scanned(scanned) => {
                return Ok(scanned.traces(roots).await?.into_iter().enumerate().collect());
            }
        };
        Ok(modes.iter().copied().zip(traces).collect())
    }

    /// The number of values, if a pass in `f32` would save more than it takes to decide on one.
    pub(super) fn values_for_f32(&self) -> Option<usize> {
        /// The multiply-adds of a pass: in all, and over those of one step on the factors.
        const LEAST: (usize, usize) = (1 << 20, 4);
        let (Self::Held(held)
        | Self::Whitened(Whitened { held, has_left_f32: false, .. })
        | Self::Corrected(Corrected { subsample: held, .. })) = self
        else {
            return None;
        };
        let sizes = held.shape.sizes();
        let (work, step) =
            (held.value_count() * sizes.iter().sum::<usize>(), sizes.iter().map(|d| d.pow(3)).sum::<usize>());
        (sizes.len() > 1 && work >= LEAST.0.max(LEAST.1 * step)).then(|| held.value_count())
    }

    /// The partial traces in `f32`. `None` unless they are well within its range and its accuracy.
    pub(super) fn roughly_at(&mut self, roots: &[Matrix], modes: &[usize]) -> Option<Vec<(usize, Matrix)>> {
        /// The least pivot of a trace, over its mean diagonal. Any less, and the roots are far from whitening the samples.
        const LEAST_PIVOT: f64 = 1e-4;
        let traces = match self {
            Self::Held(held) => held.traces_in::<f32>(roots, modes),
            Self::Whitened(whitened) => whitened.traces::<f32>(roots, modes),
            Self::Corrected(corrected) => corrected.traces::<f32>(roots, modes),
            Self::Scanned(_) | Self::Completed(..) => return None,
        };
        let is_sound = |trace: &Matrix| {
            let least = (LEAST_PIVOT * linalg::mean_diagonal(trace)).sqrt();
            linalg::cholesky(trace.clone())
                .is_some_and(|root| linalg::diagonal(&root).iter().all(|&pivot| pivot > least))
        };
        traces.iter().all(is_sound).then(|| modes.iter().copied().zip(traces).collect())
    }

    /// A subsample in which the samples that the last scan found furthest have their true weight.
    pub(super) fn stratify(&self, subsample: &Held, roots: &[Matrix]) -> Held {
        match self {
            Self::Scanned(Scanned { n, furthest, .. }) => subsample.stratified(*n as f64, furthest, roots),
            _ => subsample.clone(),
        }
    }
}

/// Samples that are read again for each model.
#[derive(Debug)]
pub(crate) struct Scanned {
    scans: Scans,
    axes: Axes,
    centre: Arc<Vec<f64>>,
    /// What the first scan saw.
    n: u64,
    digest: Digest,
    /// Where the samples lie, if the solver works in coordinates of its own.
    subspace: Option<Arc<Subspace>>,
    /// How many of the furthest samples a scan brings back, and those of the last with their squared distances.
    /// After a scan that finds no outlier, none are asked for.
    wanted: usize,
    furthest: Vec<(f64, Samples)>,
}

impl Scanned {
    pub(super) fn new(
        scans: &Scans,
        axes: &Axes,
        subsample: &Held,
        n: u64,
        digest: Digest,
        subspace: Option<Arc<Subspace>>,
    ) -> Self {
        /// A few outliers can outweigh all other samples, and a random subsample has either none or too many. More
        /// of them than this are fairly sampled. They never take over a quarter of the subsample's memory.
        const OUTLIERS: usize = 32;
        let (axes, centre) = match &subspace {
            Some(outer) => (outer.axes.clone(), Arc::new(outer.centre.clone())),
            None => (axes.clone(), Arc::clone(&subsample.centre)),
        };
        let scans = scans.clone();
        Self {
            scans,
            axes,
            centre,
            n,
            digest,
            subspace,
            wanted: OUTLIERS.min(subsample.n as usize / 4),
            furthest: Vec::new(),
        }
    }

    async fn traces(&mut self, roots: &[Matrix]) -> Result<Vec<Matrix>> {
        let Some(subspace) = self.subspace.clone() else { return self.scan(roots).await };
        let (lifted, rotations) = subspace.lift(roots);
        let traces = self.scan(&lifted).await?;
        for (_, sample) in &mut self.furthest {
            *sample = subspace.project(sample, &self.centre)?;
        }
        Ok(rotations
            .iter()
            .zip(&traces)
            .map(|(rotation, trace)| linalg::congruence(rotation.as_ref(), trace))
            .collect())
    }

    async fn scan(&mut self, roots: &[Matrix]) -> Result<Vec<Matrix>> {
        let sketch_of = self.scans.sketch.get().is_none().then_some(self.n);
        let request = TracesRequest {
            mean: self.centre.to_vec(),
            roots: roots.to_vec(),
            furthest: self.wanted,
            sketch_of,
        };
        let (scan, mut furthest) = self.scans.run::<TraceAccumulator>(&self.axes, request).await?.state()?;
        ensure!(
            (scan.n, scan.digest) == (self.n, self.digest),
            Input,
            [
                "the samples do not fit in memory, and a second scan of the input gave other rows than the first";
                "store the rows in a file first, or raise ", Part::setting("memory_limit")
            ]
        );
        self.scans.sketch.get_or_init(|| furthest.split_off(scan.distances.len()));
        let ordinary = linalg::mean_diagonal(&scan.traces[0]) * self.axes.shape().cells() as f64;
        if scan.distances.first().is_some_and(|&furthest| furthest < OUTLYING * ordinary) {
            self.wanted = 0;
        }
        self.furthest = scan.distances.into_iter().zip(furthest).collect();
        Ok(scan.traces)
    }
}
