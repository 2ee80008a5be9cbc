//! The flip-flop algorithm for product models, as analysed in "Near optimal sample complexity for matrix and tensor
//! normal models via geodesic convexity" by Franks, Oliveira, Ramachandran and Walter.
//!
//! [`sweeps`] has the iteration, and [`acceleration`] its extrapolation and safeguard. Where the samples are many,
//! [`correction`] lets a subsample do most of the work. An [`Update`] says what one step does, so that the sparse
//! product models share all of this. [`precision`] runs most passes in `f32`. This file picks among those ways, by what the first scan could keep.

mod acceleration;
mod correction;
mod existence;
mod held;
mod inverse;
mod iterate;
mod precision;
mod preparation;
mod rounding;
mod shrinkage;
mod subspace;
mod sweeps;
mod traces;

use std::sync::Arc;

use correction::correct_defects;
pub(crate) use existence::{diverged, is_enough};
use held::Corrected;
pub(crate) use held::Held;
pub(crate) use inverse::{Inverse, Shrinkage};
pub(crate) use iterate::{Iterate, Update};
use itertools::Itertools;
use preparation::Preparation;
pub(crate) use preparation::{Sampled, diagonal_roots};
pub(crate) use rounding::of_rough_pass;
pub(crate) use shrinkage::choose_shrinkage;
pub(crate) use subspace::Subspace;
use sweeps::{Limits, Order, sweep};
use traces::{Scanned, Traces};

use crate::linalg::Matrix;
use crate::model::{self, whitener};
use crate::options::Updates;
use crate::passes::Scans;
use crate::{Error, Job, Kind, Model, Options, Part, Result, Shape, bail};

/// The most steps in memory, and the most scans, where the user sets no limit.
const MOST_STEPS: usize = 5000;
const MOST_SCANS: usize = 100;

/// The memory that solving takes, apart from the samples: eight matrices a mode, and three values a cell.
pub(crate) fn solver_bytes(shape: &Shape) -> usize {
    shape
        .factor_entries()
        .saturating_mul(8)
        .saturating_add(3 * shape.cells())
        .saturating_mul(size_of::<f64>())
}

impl Order {
    /// The largest mode is the least well known, so the others gain most from its going first.
    fn of(roots: &[Matrix]) -> Self {
        Self::Accelerated { first: roots.iter().map(Matrix::nrows).position_max().unwrap_or(0) }
    }
}

/// How the samples are iterated on.
#[derive(Debug)]
enum Route {
    /// One mode at a time, on the samples.
    Sweeps,
    /// One mode at a time, on their scatter.
    Scatter,
    /// All modes at a time, with a subsample if there is one that helps.
    Correction(Option<Held>),
}

/// What kind of factors are wanted, which decides what the samples must be like.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Demand {
    Dense { shrinkage: f64 },
    Sparse,
}

/// One run of the solver.
pub(crate) struct FlipFlop<'a> {
    sampled: &'a Sampled,
    options: &'a Options,
    scans: &'a Scans,
    job: &'a Job,
    preparation: Preparation,
    samples: Traces,
    route: Route,
}

impl<'a> FlipFlop<'a> {
    /// Fails if the samples are too few for a dense model.
    pub fn new(
        sampled: &'a Sampled,
        options: &'a Options,
        scans: &'a Scans,
        job: &'a Job,
        demand: Demand,
    ) -> Result<Self> {
        let preparation = match demand {
            Demand::Dense { shrinkage } => sampled.prepare(shrinkage, true),
            Demand::Sparse => sampled.prepare(0.0, false),
        }?;
        let (samples, route) = (Traces::Held(sampled.kept.clone()), Route::Sweeps);
        Ok(Self { sampled, options, scans, job, preparation, samples, route })
    }

    /// The update of the maximum-likelihood estimate.
    pub fn inverse(&self) -> Inverse {
        Inverse { axes: self.sampled.axes.clone(), shrinkage: self.preparation.shrinkage.clone() }
    }

    /// Diagonal roots that even out the units.
    pub fn first_roots(&self) -> &[Matrix] {
        &self.preparation.roots
    }

    /// Picks the route, checks the samples, and returns the first model: the roots `start`, or else the best that is cheap.
    pub async fn begin<U: Update>(&mut self, update: U, start: Option<Vec<Matrix>>) -> Result<Iterate<U>> {
        let sampled = self.sampled;
        let identity = || sampled.axes.shape().sizes().iter().map(|&d| Matrix::identity(d, d)).collect();
        let start = start.or_else(|| self.options.updates.map(|_| identity()));
        let subsample = match (&sampled.scatter, sampled.digest) {
            (Some(scatter), _) => {
                (self.samples, self.route) = (scatter.quickest(self.job), Route::Scatter);
                None
            }
            (None, Some(_)) => self.scan(),
            (None, None) => {
                let subsample = sampled.kept.subsample().filter(|_| self.options.updates.is_none());
                if subsample.is_none() {
                    self.samples = sampled.kept.quickest(self.job);
                }
                subsample
            }
        };
        if let Some(subsample) = subsample
            && let Some(pilot) = self.pilot(&update, subsample, start.is_some()).await?
        {
            return Ok(start.map_or(pilot, |roots| Iterate::new(update, roots)));
        }
        let mut iterate = self
            .preparation
            .first_step(update, &mut self.samples, sampled, start.is_none(), self.job)
            .await?;
        iterate.roots = start.unwrap_or(iterate.roots);
        Ok(iterate)
    }

    /// Fails if the samples that were kept have a constant index, or dependent ones where that is a fault.
    pub async fn check(mut self) -> Result<()> {
        self.preparation
            .first_step(self.inverse(), &mut self.samples, self.sampled, false, self.job)
            .await
            .map(drop)
    }

    /// The samples in the coordinates of the subspace that they fill, if some mode has lower rank.
    pub async fn in_subspace(mut self) -> Result<Option<Sampled>> {
        let (sampled, shape) = (self.sampled, self.sampled.axes.shape());
        match (&sampled.scatter, sampled.digest) {
            (None, Some(_)) => _ = self.scan(),
            (scatter, _) => self.samples = Traces::Held(scatter.as_ref().unwrap_or(&sampled.kept).clone()),
        }
        let Preparation { roots, noise: Some(noise), .. } = &self.preparation else { return Ok(None) };
        let grams = self.samples.at(roots, &(0..shape.order()).collect_vec()).await?;
        let independent = sampled.n - u64::from(sampled.centring.is_per_cell(shape));
        let subspace = [true, false].into_iter().find_map(|needs_empty| {
            let basis = |&(mode, ref gram): &(usize, Matrix)| {
                let weights = crate::linalg::diagonal(&roots[mode]);
                subspace::basis(&noise.unrounded(mode, gram), &weights, &noise.of(mode, gram), needs_empty)
            };
            Subspace::new(
                &sampled.axes,
                &sampled.kept.centre,
                grams.iter().map(basis).collect::<Option<_>>()?,
                independent,
            )
        });
        subspace.map(|subspace| sampled.within(subspace, self.job)).transpose()
    }

    /// Turns to further scans. Returns the subsample that the first one kept.
    fn scan(&mut self) -> Option<Held> {
        let Sampled { axes, kept, n, digest, subspace, .. } = self.sampled;
        self.samples =
            Traces::Scanned(Scanned::new(self.scans, axes, kept, *n, (*digest)?, subspace.clone()));
        let subsample = Some(kept.clone()).filter(|kept| existence::is_enough(axes.shape(), kept.n as u64));
        self.route =
            if self.options.updates.is_some() { Route::Sweeps } else { Route::Correction(subsample.clone()) };
        subsample
    }

    /// Fits a subsample to within its own sampling error. What it passes of the checks, all samples pass.
    async fn pilot<U: Update>(
        &mut self,
        update: &U,
        subsample: Held,
        only_check: bool,
    ) -> Result<Option<Iterate<U>>> {
        /// The share of its sampling error to which a pilot is solved, and the sweeps that it may take for that.
        const ACCURACY: f64 = 0.1;
        const SWEEPS: usize = 30;
        let (shape, job) = (self.sampled.axes.shape(), self.job.quiet());
        let smallest = shape.sizes().iter().filter(|&&d| d > 1).min().map_or(1.0, |&d| d as f64);
        let tol = ACCURACY * smallest / (subsample.n * shape.cells() as f64).sqrt();
        let mut samples = subsample.quickest(&job);
        let fit = async {
            let mut pilot = self
                .preparation
                .first_step(update.clone(), &mut samples, self.sampled, !only_check, &job)
                .await?;
            if !only_check {
                let (order, limits) =
                    (Order::of(&pilot.roots), Limits::on_the_way(tol, SWEEPS * shape.order()));
                sweep(&mut pilot, &mut samples, order, limits, &job).await?;
            }
            Ok(pilot)
        };
        let pilot = match fit.await {
            Err(Error::NoEstimate(_)) => None,
            outcome => Some(outcome?),
        };
        let helps = |subsample: &Held| pilot.as_ref().is_some_and(|pilot| subsample.steers(pilot.rate()));
        match (&mut self.route, &self.samples) {
            (Route::Correction(kept), _) => _ = kept.take_if(|_| pilot.is_none()),
            (_, Traces::Scanned(_)) => {}
            _ if helps(&subsample) => self.route = Route::Correction(Some(subsample)),
            // With two modes, one mode's trace costs half of both and gains as much as an uncorrected pass.
            _ if shape.order() > 2 => self.route = Route::Correction(None),
            _ => {}
        }
        Ok(pilot.map(|pilot| Iterate::new(pilot.update, pilot.roots)))
    }

    /// Iterates until the residual is within `tol`, or the steps run out.
    pub async fn converge<U: Update>(&mut self, iterate: &mut Iterate<U>, tol: f64) -> Result<()> {
        /// The scatter serves while its rounding is at most this share of the tolerance.
        const SCATTER_ROUNDING: f64 = 0.04;
        /// In memory, corrected passes give way to sweeps after so many. They need about five unless outliers rule.
        const PATIENCE: usize = 12;
        let order = match self.options.updates {
            Some(Updates::Cyclic) => Order::Cyclic,
            Some(Updates::Greedy) => Order::Greedy,
            None => Order::of(&iterate.roots),
        };
        let allows_rough = self.options.updates.is_none();
        let steps = |most: usize| Limits {
            tol,
            steps: self.options.max_iterations.unwrap_or(most),
            allows_rough,
            is_final: true,
        };
        let (limits, scan_limits) = (steps(MOST_STEPS), steps(iterate.steps() + MOST_SCANS));
        if let Route::Scatter = self.route {
            let (before, Sampled { axes, variances, .. }) = (iterate.clone(), self.sampled);
            match sweep(iterate, &mut self.samples, order, limits, self.job).await {
                Err(Error::NoEstimate(_)) => *iterate = before,
                outcome => {
                    let rounding =
                        rounding::of_scatter(axes.shape(), variances, &iterate.roots, iterate.scale);
                    if outcome.is_err() || rounding <= SCATTER_ROUNDING * self.options.tol {
                        return outcome;
                    }
                }
            }
            iterate.forget();
            self.scan();
        }
        if let Route::Correction(subsample) = &mut self.route {
            if let Traces::Scanned(_) = self.samples {
                return correct_defects(iterate, &mut self.samples, subsample, scan_limits, self.job).await;
            }
            let steps = limits.steps.min(iterate.steps() + PATIENCE);
            correct_defects(iterate, &mut self.samples, subsample, Limits { steps, ..limits }, self.job)
                .await?;
        }
        sweep(iterate, &mut self.samples, order, limits, self.job).await
    }

    /// Gets the partial trace of one mode over all samples.
    pub async fn measure<U: Update>(&mut self, iterate: &mut Iterate<U>, mode: usize) -> Result<()> {
        iterate.measure(&mut self.samples, &[mode]).await
    }

    /// Each mode's Gram with the other modes whitened, on the scale of the model.
    pub async fn mode_grams<U: Update>(&mut self, iterate: &mut Iterate<U>) -> Result<Vec<Matrix>> {
        iterate.measure_all(&mut self.samples).await?;
        let traces = iterate.traces.iter().flatten();
        Ok(traces.zip(&iterate.roots).map(|(trace, root)| whitener::unwhitened(trace, root)).collect())
    }

    /// The model and its residual. It fails if that is above the tolerance, unless the user has limited the steps.
    pub async fn finish<U: Update>(mut self, iterate: &mut Iterate<U>) -> Result<(Model, f64)> {
        /// Past this share of the tolerance, rounding may have crept into the residual of the iteration.
        const SUSPECT: f64 = 0.01;
        let (axes, tol) = (&self.sampled.axes, self.options.tol);
        let conditions = rounding::conditions(&iterate.roots);
        let rounding = rounding::of_factors(axes.shape(), &conditions);
        if (SUSPECT * tol..=tol).contains(&rounding) && iterate.residual() <= tol {
            self.confirm(iterate, rounding).await?;
        }
        let residual = iterate.residual().max(rounding);
        if residual > tol && !(self.options.max_iterations.is_some() && residual.is_finite()) {
            let worst = axes.mode(conditions.iter().position_max_by(|a, b| a.total_cmp(b)).unwrap_or(0));
            let cause = if rounding > SUSPECT * tol {
                let least = residual.min(rounding / SUSPECT);
                crate::message![
                    "the factor of ", worst, format!(" is too ill-conditioned for a residual below {least:.0e}");
                    "raise ", Part::setting("tol"), ", or "
                ]
            } else {
                crate::message![
                    format!("the residual is still {residual:.1e} after {} iterations, so ", iterate.steps()),
                    "the estimate may not exist; ", worst, " is the worst conditioned";
                    "raise ", Part::setting("tol"), " or ", Part::setting("max_iterations"), ", or "
                ]
            };
            return Err(Error::NoEstimate(cause.or(existence::cures_of::<U>())));
        }
        let mut factors = iterate.update.factors(&iterate.roots);
        model::balance(&mut factors, &iterate.roots, iterate.scale.recip());
        match Model::new(
            Kind::Product,
            axes.clone(),
            Arc::unwrap_or_clone(Arc::clone(&self.sampled.kept.centre)),
            factors,
        ) {
            Ok(model) => match &self.sampled.subspace {
                Some(subspace) => Ok((subspace.embed(&model)?, residual)),
                None => Ok((model, residual)),
            },
            Err(_) => bail!(NoEstimate, ["the factors overflow 64-bit floats"; "rescale the samples"]),
        }
    }

    /// Measures the factors as they will be stored, on the samples as they came.
    ///
    /// Samples that are whitened in place, and traces that are whitened after they are summed, gather errors of
    /// their own when the factors are ill-conditioned.
    async fn confirm<U: Update>(&mut self, iterate: &mut Iterate<U>, rounding: f64) -> Result<()> {
        /// A few passes remove those errors, if anything does.
        const PASSES: usize = 8;
        if let (Traces::Whitened(_), Route::Sweeps) = (&self.samples, &self.route) {
            self.samples = Traces::Held(self.sampled.kept.clone());
        }
        // Whoever checks the model rounds once more.
        let goal = (self.options.tol - rounding / 2.0).max(self.options.tol / 2.0);
        for passes_left in (0..PASSES).rev() {
            let stored =
                iterate.update.factors(&iterate.roots).iter().map(whitener::root).collect::<Option<_>>();
            iterate.roots = stored.unwrap_or(std::mem::take(&mut iterate.roots));
            iterate.forget();
            iterate.measure_all(&mut self.samples).await?;
            if iterate.residual() <= goal || passes_left == 0 {
                break;
            }
            iterate.step(&[iterate.worst_mode()], self.job)?;
        }
        Ok(())
    }
}

/// Completed samples that tell how the modes move each other.
#[derive(Debug)]
pub(crate) enum Guide {
    /// All of them, and what their conditional covariances add to each partial trace.
    Whole(Held, Vec<Matrix>),
    Subsample(Held),
    None,
}

/// Moves every mode of an iterate that has just recorded these partial `traces`. `once` allows only one sweep.
pub(crate) async fn improve<U: Update>(
    iterate: &mut Iterate<U>,
    traces: &[(usize, Matrix)],
    (guide, once): (Guide, bool),
    job: &Job,
) -> Result<()> {
    // The first mode's trace is known, and the smallest costs least to whiten by.
    let modes = (0..iterate.order()).sorted_by_key(|&mode| iterate.roots[mode].nrows()).collect_vec();
    let mut samples = match guide {
        Guide::Whole(held, spreads) => {
            let spreads =
                spreads.iter().zip(&iterate.roots).map(|(spread, root)| whitener::unwhitened(spread, root));
            Traces::Completed(held, spreads.collect())
        }
        Guide::Subsample(held) => match Corrected::new(held, &iterate.roots, traces) {
            Some(corrected) if once => Traces::Corrected(corrected),
            corrected => match correction::solve_corrected(iterate, corrected, 0.0, job).await {
                Err(Error::NoEstimate(_)) => return iterate.step(&modes, job),
                outcome => return outcome,
            },
        },
        Guide::None => return iterate.step(&modes, job),
    };
    for mode in modes {
        iterate.measure(&mut samples, &[mode]).await?;
        let gram =
            iterate.traces[mode].as_ref().map(|trace| whitener::unwhitened(trace, &iterate.roots[mode]));
        iterate.step(&[mode], job)?;
        // A penalised step changes the scale of the whitened samples, and that of their conditional covariances too.
        if let (Traces::Completed(_, spreads), Some(gram), false) = (&mut samples, gram, U::IS_EXACT) {
            let ratio =
                crate::linalg::mean_diagonal(&crate::linalg::congruence(iterate.roots[mode].as_ref(), &gram));
            spreads.iter_mut().for_each(|spread| *spread *= faer::Scale(ratio));
        }
    }
    Ok(())
}

impl Preparation {
    /// Checks the partial traces at the first roots. If `stepping`, all modes then take a step from them at once.
    async fn first_step<U: Update>(
        &self,
        update: U,
        samples: &mut Traces,
        sampled: &Sampled,
        stepping: bool,
        job: &Job,
    ) -> Result<Iterate<U>> {
        let (mut iterate, modes) =
            (Iterate::new(update, self.roots.clone()), (0..self.roots.len()).collect_vec());
        let check =
            |traces: &Vec<_>| self.noise.iter().try_for_each(|noise| noise.check(&sampled.axes, traces));
        let rough = samples.values_for_f32().and_then(|_| samples.roughly_at(&self.roots, &modes));
        let traces = match rough.filter(|traces| check(traces).is_ok()) {
            Some(traces) => traces,
            None => {
                samples.at(&self.roots, &modes).await.and_then(|traces| check(&traces).map(|()| traces))?
            }
        };
        if stepping {
            iterate.record(&traces)?;
            iterate.step(&modes, job)?;
        }
        Ok(iterate)
    }
}
