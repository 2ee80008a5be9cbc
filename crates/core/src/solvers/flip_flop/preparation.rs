//! What the first scan settles: the mean, the units of the indices, and whether there can be an estimate.

use std::sync::Arc;

use faer::Mat;
use itertools::Itertools;

use super::existence::{self, Noise};
use super::held::Held;
use super::inverse::Shrinkage;
use super::subspace::Subspace;
use crate::grams::check_overflow;
use crate::linalg::{self, Matrix};
use crate::passes::{Digest, Moments, Reservoir, SampleAccumulator};
use crate::solvers::em::Surveyed;
use crate::{Axes, Centring, Job, Lease, Result, Samples, Shape, grid, kernel};

/// The samples after their first scan.
#[derive(Debug)]
pub(crate) struct Sampled {
    pub axes: Axes,
    pub n: u64,
    pub centring: Centring,
    /// The mean square of each centred cell.
    pub variances: Vec<f64>,
    /// The mean of each index, mode by mode, that is left after centring. Empty under the cell mean.
    pub index_means: Vec<Vec<f64>>,
    /// The samples that were kept, with the mean of all.
    pub kept: Held,
    /// A [`Sketch`](crate::passes::Sketch) of all samples. Empty if all were kept, or if there was no room.
    pub sketch: Vec<Samples>,
    /// Of all samples, unless all were kept.
    pub digest: Option<Digest>,
    /// Tensors whose outer products add up to the scatter, if that was accumulated.
    pub(super) scatter: Option<Held>,
    rounding: f64,
    /// Where the samples lie, if these are their coordinates there.
    pub subspace: Option<Arc<Subspace>>,
    /// The memory of the samples.
    _held: (Option<Reservoir>, Option<Lease>),
}

/// Where an iteration begins.
#[derive(Debug)]
pub(super) struct Preparation {
    /// Diagonal roots that even out the units.
    pub roots: Vec<Matrix>,
    /// What the partial traces at those roots are tested against, unless shrinkage makes any of them sound.
    pub noise: Option<Noise>,
    pub shrinkage: Option<Arc<Shrinkage>>,
}

/// Variances this far apart cost two digits, of the ten that there are to spare. Unit weights cost nothing to apply.
const HARMLESS: f64 = 100.0;

fn roots(weights: &[Vec<f64>]) -> Vec<Matrix> {
    let root = |weights: &Vec<f64>| weights.iter().map(|weight| weight.sqrt()).collect_vec();
    weights.iter().map(|weights| linalg::from_diagonal(&root(weights))).collect()
}

/// The roots of the best model without edges for cells of these variances, which is the same model in any units.
pub(crate) fn diagonal_roots(shape: &Shape, variances: &[f64]) -> Vec<Matrix> {
    roots(&existence::equilibrate(shape, variances, 1.0 + 1e-9))
}

impl Sampled {
    pub fn new(axes: &Axes, pass: SampleAccumulator, mean: Option<&Centring>) -> Result<Self> {
        let (shape, (state, reservoir, sketch)) = (axes.shape(), pass.finish()?);
        let (moments, digest) = state.summary.unzip();
        let digest = digest.filter(|_| !state.is_whole);
        let moments = moments.map_or_else(|| Moments::of(shape, reservoir.batches()), Ok)?;
        moments.check()?;
        let centring = mean.cloned().unwrap_or(Centring::default_for(state.n));
        let (centre, scatter) = (Arc::new(centring.fit(shape, &moments.mean)), moments.scatter());
        let Moments { mean: mut misfit, spread: mut variances } = moments.into_variances();
        let recentre = |(misfit, variance): (&mut f64, &mut f64), centre: f64| {
            *misfit -= centre;
            *variance += *misfit * *misfit;
        };
        let cells = misfit.iter_mut().zip(&mut variances);
        match centre[..] {
            [level] => cells.for_each(|cell| recentre(cell, level)),
            _ => cells.zip(centre.iter()).for_each(|(cell, &centre)| recentre(cell, centre)),
        }
        check_overflow(kernel::all_finite(&variances))?;
        let about_centre = |scatter: Matrix| {
            let p = misfit.len();
            Held::from_scatter(shape, &Mat::from_fn(p, p, |i, j| scatter[(i, j)] + misfit[i] * misfit[j]))
        };
        let modes = (0..shape.order()).filter(|_| centring != Centring::Cell);
        Ok(Self {
            axes: axes.clone(),
            n: state.n,
            index_means: modes.map(|mode| grid::index_means(shape, &misfit, mode)).collect(),
            kept: Held::new(shape, reservoir.batches().to_vec(), centre),
            scatter: scatter.map(about_centre).transpose()?,
            rounding: state.rounding,
            subspace: None,
            _held: (Some(reservoir), None),
            centring,
            variances,
            sketch,
            digest,
        })
    }

    /// Some of `n` samples with their gaps at the mean, for the checks that do not depend on what is in the gaps.
    pub fn of_survey(survey: &Surveyed) -> Result<Self> {
        let Surveyed { axes, n, centring, mean, variances, rounding, kept, .. } = survey;
        let batches = kept.iter().map(|samples| samples.filled(mean)).try_collect()?;
        Ok(Self {
            axes: axes.clone(),
            n: *n,
            centring: centring.clone(),
            variances: variances.clone(),
            index_means: Vec::new(),
            kept: Held::new(axes.shape(), batches, Arc::new(mean.clone())),
            sketch: Vec::new(),
            digest: None,
            scatter: None,
            rounding: *rounding,
            subspace: None,
            _held: (None, None),
        })
    }

    /// The coordinates of the samples in a subspace.
    pub(super) fn within(&self, subspace: Subspace, job: &Job) -> Result<Self> {
        let (held, cells) = (self.scatter.iter().chain([&self.kept]), subspace.shape().cells());
        let rows: usize = held.flat_map(|held| &held.batches).map(Samples::len).sum();
        let lease =
            job.require(rows * cells * size_of::<f64>(), || "the samples in their subspace".into())?;
        let (kept, scatter) = (
            subspace.project_held(&self.kept)?,
            self.scatter.as_ref().map(|scatter| subspace.project_held(scatter)).transpose()?,
        );
        // These only even out the units, for which a subsample will do.
        let (known, mut variances) = (scatter.as_ref().unwrap_or(&kept), vec![f64::MIN_POSITIVE; cells]);
        for batch in &known.batches {
            (0..cells)
                .cycle()
                .zip(batch.to_f64())
                .for_each(|(cell, value)| variances[cell] += value * value / known.n);
        }
        Ok(Self {
            axes: subspace.own.clone(),
            n: self.n,
            index_means: Vec::new(),
            // The cut has left out what rounding could explain.
            rounding: 0.0,
            subspace: Some(subspace.into()),
            _held: (None, Some(lease)),
            centring: if self.centring.is_per_cell(self.axes.shape()) {
                Centring::Cell
            } else {
                Centring::Zero
            },
            sketch: Vec::new(),
            digest: self.digest,
            kept,
            scatter,
            variances,
        })
    }

    /// Evens out the units. An estimator that `needs_full_rank` fails here if the samples are too few.
    pub(super) fn prepare(&self, shrinkage: f64, needs_full_rank: bool) -> Result<Preparation> {
        let shape = self.axes.shape();
        if shrinkage > 0.0 {
            let shrinkage = Shrinkage::new(shape, shrinkage, self.variances.clone())?;
            let roots = roots(&existence::equilibrate(shape, shrinkage.variances(), HARMLESS));
            return Ok(Preparation { roots, noise: None, shrinkage: Some(shrinkage.into()) });
        }
        let weights = existence::equilibrate(shape, &self.variances, HARMLESS);
        let noise = Noise::new(shape, self.rounding, &self.kept.centre, &weights, needs_full_rank);
        if needs_full_rank {
            existence::check_count(&self.axes, self.n, self.n - u64::from(self.centring.is_per_cell(shape)))?;
            let whole = self.digest.is_none().then_some(&self.kept);
            let independent =
                whole.and_then(|kept| existence::independent_samples(kept, &self.variances, &noise));
            // With no variance at all, the test of constant indices has the better message.
            independent
                .filter(|&n| n > 0)
                .map_or(Ok(()), |n| existence::check_count(&self.axes, self.n, n))?;
        }
        Ok(Preparation { roots: roots(&weights), noise: Some(noise), shrinkage: None })
    }
}
