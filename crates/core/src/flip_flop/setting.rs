//! What stays fixed while one estimate is iterated: the mean, the starting point and the tests.

use std::sync::Arc;

use faer::Mat;
use itertools::Itertools;

use super::existence::{self, Noise};
use super::iteration::{Iteration, Limits, Schedule};
use super::moments::MomentAccumulator;
use super::rule::{Lasso, Rule, Shrinkage};
use super::source::Held;
use super::{SampleState, Stage};
use crate::linalg::{self, Matrix};
use crate::{
    Centring, Error, Fit, Grams, Kind, Method, Model, Options, Result, Updates, ensure, grid, model, whitener,
};

/// The most updates of one mode in memory, and the most scans, where the user sets no limit.
const MOST_STEPS: usize = 5000;
const MOST_SCANS: usize = 100;

#[derive(Debug)]
pub(super) struct Setting {
    pub fit: Fit,
    pub options: Options,
    /// Whether some samples were let go.
    pub summarised: bool,
    /// The sum of the cell means, and how far rounding could move it.
    checksum: (f64, f64),
    method: Method,
    rounding: f64,
    centre: Arc<Vec<f64>>,
    /// The mean square of each centred cell, until [`Setting::prepare`] has used it.
    variances: Vec<f64>,
    start: Option<Vec<Matrix>>,
    /// Diagonal roots that even out the units.
    equilibrated: Vec<Matrix>,
    noise: Option<Noise>,
    shrinkage: Option<Arc<Shrinkage>>,
}

impl Setting {
    /// Also returns the samples that were kept, and stand-ins for all of them if there is a scatter.
    pub fn new(
        method: Method,
        options: &Options,
        start: Option<&Model>,
        state: SampleState,
    ) -> Result<(Self, Held, Option<Held>)> {
        let shape = state.axes.shape().clone();
        options.check(&shape)?;
        let start = match start {
            Some(start) => {
                let theirs = start.shape();
                ensure!(
                    *theirs == shape,
                    Input,
                    "the samples have shape {shape}, but the start has shape {theirs}"
                );
                Some(start.whitener()?.roots().to_vec())
            }
            None => options.updates.map(|_| shape.sizes().iter().map(|&d| Mat::identity(d, d)).collect()),
        };
        let summarised = state.moments.is_some();
        let moments = match state.moments {
            Some(moments) => moments,
            None => {
                let mut moments = MomentAccumulator::new(&shape, false)?;
                moments.push(&state.kept)?;
                moments
                    .finish()?
                    .ok_or_else(|| Error::Input("a partial result has lost its samples".into()))?
                    .1
            }
        };
        let centring = options.mean.clone().unwrap_or(Centring::default_for(state.n));
        let centre = Arc::new(centring.fit(&shape, &moments.mean));
        let (scatter, total) = (moments.scatter(), moments.mean.iter().sum());
        let super::Moments { mean: mut misfit, spread: mut variances } = moments.into_variances();
        let size = |(mean, variance): (&f64, &f64)| mean.abs() + variance.sqrt();
        let checksum = (
            total,
            if summarised { 1e-10 * misfit.iter().zip(&variances).map(size).sum::<f64>() } else { 0.0 },
        );
        for ((misfit, variance), centre) in misfit.iter_mut().zip(&mut variances).zip(centre.iter().cycle()) {
            *misfit -= centre;
            *variance += *misfit * *misfit;
        }
        ensure!(crate::kernel::all_finite(&variances), Input, "{}", crate::grams::OVERFLOW);
        let stand_ins = scatter.map(|scatter| {
            Held::from_scatter(
                &shape,
                &Mat::from_fn(misfit.len(), misfit.len(), |i, j| scatter[(i, j)] + misfit[i] * misfit[j]),
            )
        });

        let axes = state.axes.with_labels(options.labels.clone())?;
        let mut fit = Fit::begin(method, axes, state.n, state.dropped, centring.clone());
        fit.shrinkage = (method == Method::FlipFlop).then_some(options.shrinkage);
        if centring != Centring::Cell {
            let offsets =
                (0..shape.order()).map(|mode| grid::index_means(&shape, &misfit, mode)).collect_vec();
            fit.note_index_means(&offsets, linalg::mean(&variances));
        }
        let kept = Held::new(&shape, state.kept, Arc::clone(&centre));
        let (options, rounding, equilibrated) = (options.clone(), state.rounding, Vec::new());
        let setting = Self {
            fit,
            options,
            summarised,
            checksum,
            method,
            rounding,
            centre,
            variances,
            start,
            equilibrated,
            noise: None,
            shrinkage: None,
        };
        Ok((setting, kept, stand_ins.transpose()?))
    }

    /// Evens out the units, and fails if the samples are too few.
    pub fn prepare(&mut self, kept: &Held) -> Result<()> {
        let (axes, variances) = (&self.fit.axes, std::mem::take(&mut self.variances));
        let shape = axes.shape();
        let weights = if self.options.shrinkage > 0.0 {
            let shrinkage =
                self.shrinkage.insert(Shrinkage::new(shape, self.options.shrinkage, variances)?.into());
            existence::equilibrate(shape, shrinkage.variances())
        } else {
            let (weights, exact) =
                (existence::equilibrate(shape, &variances), self.method == Method::FlipFlop);
            let noise = self.noise.insert(Noise::new(shape, self.rounding, &self.centre, &weights, exact));
            if exact {
                let own_mean = self.fit.centring.as_ref().is_some_and(|centring| centring.is_per_cell(shape));
                existence::check_count(axes, self.fit.n, self.fit.n - u64::from(own_mean))?;
                let independent =
                    (!self.summarised).then(|| existence::independent_samples(kept, &variances, noise));
                // With no variance at all, the test of constant indices has the better message.
                independent
                    .flatten()
                    .filter(|&n| n > 0)
                    .map_or(Ok(()), |n| existence::check_count(axes, self.fit.n, n))?;
            }
            weights
        };
        let root = |weights: &Vec<f64>| {
            linalg::from_diagonal(&weights.iter().map(|weight| weight.sqrt()).collect_vec())
        };
        self.equilibrated = weights.iter().map(root).collect();
        Ok(())
    }

    /// Whether a later scan saw what the first did, as far as their counts and means tell.
    pub fn has_same_samples(&self, scan: &Grams) -> bool {
        scan.n == self.fit.n && (scan.mean.iter().sum::<f64>() - self.checksum.0).abs() <= self.checksum.1
    }

    /// The schedule for one mode at a time.
    pub fn in_turn(&self) -> Schedule {
        match self.options.updates {
            Some(Updates::Cyclic) => Schedule::Cyclic,
            Some(Updates::Greedy) => Schedule::Greedy,
            None => Schedule::Sweeps,
        }
    }

    fn rule(&self) -> Result<Rule> {
        Ok(match self.method {
            Method::Tlasso => {
                Rule::Lasso(Lasso::new(&self.fit.axes, self.fit.n, &self.options, &self.equilibrated)?.into())
            }
            _ => Rule::Inverse(self.shrinkage.clone()),
        })
    }

    fn limits(&self, scanning: bool) -> Limits {
        let most = if scanning && self.options.updates.is_none() { MOST_SCANS } else { MOST_STEPS };
        Limits { tol: self.options.tol, iterations: self.options.max_iterations.unwrap_or(most) }
    }

    /// An iteration from the very beginning.
    pub fn opened(&self, schedule: Schedule, scanning: bool) -> Result<Iteration> {
        let iteration = Iteration::new(
            &self.fit.axes,
            self.rule()?,
            schedule,
            self.limits(scanning),
            self.equilibrated.clone(),
        );
        Ok(iteration.opening(self.noise.clone(), self.start.clone()))
    }

    /// An iteration for a subsample of `n`: to within its own sampling error, or only the test if a start is given.
    pub fn pilot(&self, n: f64) -> Result<Iteration> {
        let shape = self.fit.axes.shape();
        let smallest = shape.sizes().iter().filter(|&&d| d > 1).min().map_or(1.0, |&d| d as f64);
        let tol = 0.1 * smallest / (n * shape.cells() as f64).sqrt();
        let limits = Limits { tol, iterations: if self.start.is_some() { 0 } else { 30 * shape.order() } };
        let iteration = Iteration::new(
            &self.fit.axes,
            self.rule()?.fixed(),
            Schedule::Sweeps,
            limits,
            self.equilibrated.clone(),
        );
        Ok(iteration.opening(self.noise.clone(), None))
    }

    /// An iteration that goes on from a pilot. What a subsample passes of the tests, all samples pass.
    pub fn following(&self, pilot: Iteration, schedule: Schedule, scanning: bool) -> Result<Iteration> {
        let mut rule = self.rule()?;
        rule.take_factors(pilot.rule);
        Ok(Iteration::new(
            &self.fit.axes,
            rule,
            schedule,
            self.limits(scanning),
            self.start.clone().unwrap_or(pilot.roots),
        ))
    }

    /// The fit of an iteration that has ended.
    pub fn conclude(self, iteration: Result<Iteration>) -> Result<Stage> {
        let Self { mut fit, options, centre, .. } = self;
        let outcome = iteration.and_then(|iteration| {
            fit.iterations = iteration.iterations as u64;
            let residual = iteration.verdict(options.max_iterations.is_some())?;
            let mut factors = match iteration.rule {
                Rule::Inverse(_) => iteration.roots.iter().map(whitener::square).collect(),
                Rule::Lasso(lasso) => {
                    lasso.choice.record(&mut fit);
                    lasso.factors
                }
            };
            fit.note_few_samples();
            model::balance(&mut factors, &iteration.roots, iteration.scale.recip());
            let model = Model::new(Kind::Product, fit.axes.clone(), Arc::unwrap_or_clone(centre), factors);
            let out_of_range =
                |_| Error::NoEstimate("the factors overflow 64-bit floats; rescale the samples".into());
            Ok((model.map_err(out_of_range)?, residual))
        });
        Ok(Stage::Done(Box::new(fit.end(outcome, options.tol)?)))
    }
}
