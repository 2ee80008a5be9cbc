//! What an expectation step tells a maximiser, and where its samples come from.

use std::ops::RangeInclusive;
use std::sync::Arc;

use itertools::Itertools;

use super::Surveyed;
use super::tails::{Distances, Profile, root};
use crate::grams::check_overflow;
use crate::kernel::{Offset, Sums, Traversal, lanes};
use crate::passes::{ExpectationPass, ExpectationRequest, ExpectationState, Pass, Scans};
use crate::solvers::flip_flop::{Guide, Held, is_enough, of_rough_pass};
use crate::{
    Centring, Factor, Grams, Job, Kind, Lease, Matrix, Model, Part, Result, Samples, ensure, linalg,
};

/// The expected, weighted scatter of the samples about a model's mean.
#[derive(Debug)]
pub(crate) struct Expected {
    pub n: u64,
    pub centring: Centring,
    /// The mode Grams of the completed, weighted samples, and those of the conditional covariances. A product model's
    /// are whitened.
    weighted: Vec<Matrix>,
    spreads: Vec<Matrix>,
    /// The same two parts of each cell's variance, one after the other, if they were asked for.
    squares: Vec<f64>,
    /// What the mean must move by.
    pub(super) shift: Vec<f64>,
    pub(super) distances: Distances,
    /// The share of the cells that are missing, and the share of all weight that the heaviest sample has.
    missing: f64,
    heaviest: f64,
    /// The mean weight.
    weight: f64,
    /// Some completed samples, and whether they are all.
    completed: Option<(Held, bool)>,
}

/// tr(Ω C) / p, for the scatter C with these Grams.
fn mean_square(model: &Model, grams: &[Matrix]) -> f64 {
    let of_mode =
        |(factor, gram): (&Factor, &Matrix)| linalg::inner(&factor.dense(), gram) / gram.nrows() as f64;
    match model.kind() {
        _ if grams.is_empty() => 0.0,
        Kind::Product => linalg::mean_diagonal(&grams[0]),
        Kind::Sum => model.factors().iter().zip(grams).map(of_mode).sum(),
        Kind::Sylvester => model.factors().iter().zip(&grams[model.factors().len()..]).map(of_mode).sum(),
    }
}

impl Expected {
    pub fn gram(&self, mode: usize) -> Matrix {
        self.spreads
            .get(mode)
            .map_or_else(|| self.weighted[mode].clone(), |spread| &self.weighted[mode] + spread)
    }

    /// What follows a Sylvester model's Grams: the products of each mode, and then the blocks of each two.
    pub fn crossed(&self, model: &Model) -> impl Iterator<Item = Matrix> {
        (model.shape().order()..self.weighted.len()).map(|at| self.gram(at))
    }

    /// The Grams as a sum model takes them.
    pub fn grams(&self, model: &Model) -> Grams {
        let (axes, centring, mean) = (model.axes().clone(), self.centring.clone(), model.mean().to_vec());
        let grams = (0..axes.shape().order()).map(|mode| self.gram(mode)).collect();
        Grams { axes, n: self.n, dropped: 0, centring, mean, grams, index_offsets: Vec::new() }
    }

    pub fn variances(&self) -> Vec<f64> {
        let (weighted, spread) = self.squares.split_at(self.squares.len() / 2);
        weighted.iter().zip(spread).map(|(weighted, spread)| weighted + spread).collect()
    }

    /// Completed and weighted samples: all of them, or a random share.
    pub fn samples(&self) -> &[Samples] {
        self.completed.as_ref().map_or(&[], |(held, _)| &held.batches)
    }

    pub fn into_guide(self) -> Guide {
        match self.completed {
            Some((held, true)) => Guide::Whole(held, self.spreads),
            Some((held, false))
                if is_enough(&held.shape, held.batches.iter().map(Samples::len).sum::<usize>() as u64) =>
            {
                Guide::Subsample(held)
            }
            _ => Guide::None,
        }
    }

    /// The root mean square of the whitened shift.
    pub(super) fn mean_residual(&self, model: &Model) -> Result<f64> {
        let p = model.shape().cells();
        let shift =
            Samples::new(model.shape().clone(), self.shift.iter().copied().cycle().take(p).collect())?;
        Ok(linalg::greatest([(model.quadratic(&shift, Offset::Level(0.0))?[0] / p as f64).sqrt()]))
    }

    /// Brings the statistics to what they would about be at other `tails`, and at the multiple s of the precision that
    /// meets a maximiser's `balance` there. Returns that s.
    pub(super) fn reweigh(
        &mut self,
        model: &Model,
        profile: &Profile,
        tails: Option<f64>,
        (a, b): (f64, f64),
    ) -> f64 {
        if tails.or(model.tails()).is_none() {
            return 1.0;
        }
        let explained = mean_square(model, &self.weighted);
        // The bins only tell how the exact sum changes.
        let binned = profile.weighted(model.tails(), 1.0).0;
        let scale = root(|scale| {
            let (sum, slope) = profile.weighted(tails, scale);
            (explained * sum / binned + self.missing - a + b * scale, explained * slope / binned + b * scale)
        });
        let gain = profile.weighted(tails, scale).0 / scale / binned;
        let cells = self.squares.len() / 2;
        self.weight *= gain;
        self.weighted.iter_mut().for_each(|gram| *gram *= faer::Scale(gain));
        self.spreads.iter_mut().for_each(|gram| *gram *= faer::Scale(scale.recip()));
        self.squares
            .iter_mut()
            .enumerate()
            .for_each(|(at, square)| *square *= if at < cells { gain } else { scale.recip() });
        self.completed.iter_mut().for_each(|(held, _)| held.n /= gain);
        scale
    }

    /// Takes the Grams about the new mean, which saves an iteration where the old one was far off.
    pub(super) fn recentre(&mut self, model: &Model) -> Result<()> {
        if self.centring == Centring::Cell
            && model.kind() != Kind::Sylvester
            && !self.completed.as_ref().is_some_and(|(_, whole)| *whole)
        {
            let shape = model.shape();
            let traversal = if model.kind() == Kind::Product {
                Arc::clone(model.roots()?.traversal())
            } else {
                Traversal::plain(shape).into()
            };
            let mut sums = Sums::of_modes(shape, |_| true, false);
            traversal.run(&mut self.shift.clone(), &mut sums);
            self.weighted
                .iter_mut()
                .zip(sums.grams(shape, 1.0))
                .for_each(|(gram, own)| linalg::add_scaled(-self.weight, &own, gram));
        }
        Ok(())
    }

    /// Fails if the t has shrunk onto one sample, where its likelihood has no bound.
    pub(super) fn check_collapse(&self, tails: Option<f64>) -> Result<()> {
        /// With this share of the weight, a sample is so near the mean that it gains the rest.
        const COLLAPSED: f64 = 0.999;
        ensure!(
            tails.is_none() || self.n == 1 || self.heaviest < COLLAPSED,
            NoEstimate,
            [
                "no estimate exists: the t shrinks onto one of the samples, as they are too few for their cells";
                "raise ", Part::setting("tails"), " or leave it out, or use ", Part::set("mean", "grand")
            ]
        );
        Ok(())
    }
}

/// The samples of an iteration.
pub(super) struct Source<'a> {
    pub samples: &'a Surveyed,
    scans: Scans,
    n: u64,
    /// A share of the samples that stands for all of them in a maximisation step. `None` if all are kept for that.
    guide: Option<Vec<Samples>>,
    job: &'a Job,
    _lease: Option<Lease>,
}

impl<'a> Source<'a> {
    pub fn new(samples: &'a Surveyed, job: &'a Job) -> Self {
        /// The share of the samples that guides where there is no room for a copy of all.
        const SPARE: usize = 8;
        let all = Held::new(samples.axes.shape(), samples.kept.clone(), Arc::default());
        let mut guide = all
            .subsample()
            .map(|held| held.batches)
            .or_else(|| (!samples.scans.is_held()).then(|| all.batches.clone()));
        let bytes = all.n as usize * samples.axes.shape().cells() * size_of::<f64>();
        let lease = guide.is_none().then(|| job.try_lease(bytes)).flatten();
        if guide.is_none() && lease.is_none() && all.n as usize >= 4 * SPARE {
            guide = Some(all.batches.iter().flat_map(|batch| batch.chunks(1)).step_by(SPARE).collect());
        }
        Self { samples, scans: samples.scans.clone(), n: samples.n, guide, job, _lease: lease }
    }

    /// The guide by itself, unless it is too small to fit.
    pub fn pilot(&self) -> Option<Self> {
        /// Fewer samples say too little of the mean and of the tails.
        const FEWEST: u64 = 16;
        let guide = self.guide.as_ref()?;
        let n = guide.iter().map(Samples::len).sum::<usize>() as u64;
        (n >= FEWEST).then(|| Self {
            scans: self.scans.holding(guide, self.job),
            n,
            guide: None,
            _lease: None,
            ..*self
        })
    }

    /// The error that a pass in `f32` would leave in the residual, if such a pass is possible and worth while.
    pub fn rough_error(&self, model: &Model) -> Option<f64> {
        /// Products of such cells stay far inside the range of `f32`.
        const VARIANCES: RangeInclusive<f64> = 1e-12..=1e12;
        /// Fewer values take a millisecond a pass.
        const FEWEST_VALUES: usize = 1 << 20;
        let values = self.n as usize * model.shape().cells();
        let suits = model.kind() == Kind::Product
            && values >= FEWEST_VALUES
            && lanes::count::<f32>(model.shape()).is_some()
            && self.samples.variances.iter().all(|variance| VARIANCES.contains(variance));
        Some(of_rough_pass(suits.then(|| model.roots())?.ok()?.roots(), values))
    }

    /// One expectation step.
    pub async fn expect(
        &self,
        model: &Arc<Model>,
        (variances, working): (bool, Vec<Vec<(usize, usize)>>),
        (estimating, is_rough): (bool, bool),
    ) -> Result<Expected> {
        let Surveyed { axes, centring, subspace, missing_cells, .. } = self.samples;
        let (shape, is_product) = (axes.shape(), model.kind() == Kind::Product);
        let (distances, keep) = (estimating || model.tails().is_some(), is_product && self.guide.is_none());
        let request = ExpectationRequest {
            model: Arc::clone(model),
            subspace: None,
            gaps: *missing_cells > 0,
            distances,
            variances,
            keep,
            is_rough,
            working,
        };
        // Samples that are held are in the subspace already.
        let outer = subspace.clone().filter(|_| !self.scans.is_held());
        let outer_axes = outer.as_ref().map_or(axes, |outer| &outer.axes).clone();
        let pass = self
            .scans
            .run::<ExpectationPass>(&outer_axes, ExpectationRequest { subspace: outer, ..request.clone() });
        let (
            ExpectationState { n, weight, heaviest, cells, mut grams, mut spreads, mut squares, distances },
            mut kept,
        ) = pass.await?.state()?;
        ensure!(n == self.n, Input, [
            "the samples do not fit in memory, and a second scan of the input gave other rows than the first";
            "store the rows in a file first, or raise ", Part::setting("memory_limit")
        ]);
        check_overflow(grams.iter().all(Matrix::is_all_finite))?;
        if let Some(guide) = self.guide.as_ref().filter(|_| is_product) {
            let request = ExpectationRequest { variances: false, keep: true, ..request };
            kept =
                self.scans.holding(guide, self.job).run::<ExpectationPass>(axes, request).await?.state()?.1;
        }
        grams.iter_mut().chain(&mut spreads).for_each(|gram| *gram *= faer::Scale((n as f64).recip()));
        squares.iter_mut().for_each(|square| *square /= n as f64);
        let missing = mean_square(model, &spreads);
        let shift = centring.fit(shape, &cells.iter().map(|sum| sum / weight).collect_vec());
        let completed = is_product.then(|| (Held::new(shape, kept, Arc::new(vec![0.0])), keep));
        let (centring, heaviest, weight) = (centring.clone(), heaviest / weight, weight / n as f64);
        Ok(Expected {
            n,
            centring,
            weighted: grams,
            spreads,
            squares,
            shift,
            distances,
            missing,
            heaviest,
            weight,
            completed,
        })
    }
}
