//! The flip-flop: the maximum-likelihood tensor normal model, and its sparse relative Tlasso.
//!
//! Mode Grams do not determine these estimates, as each step needs the samples whitened by the last. A
//! [`SampleAccumulator`] therefore keeps the samples or their scatter, and if neither fits,
//! [`SampleAccumulator::solve`] asks for more [`Scans`].

mod accumulator;
mod existence;
mod extrapolation;
mod iteration;
mod moments;
mod reservoir;
mod rule;
mod setting;
mod source;

use std::sync::Arc;

pub use accumulator::{SampleAccumulator, SampleState};
use iteration::{Iteration, Schedule};
use itertools::Itertools;
pub use moments::Moments;
use rayon::prelude::*;
use reservoir::Reservoir;
use setting::Setting;
use source::Held;

use crate::{
    Centring, Error, Fit, GramAccumulator, Job, Matrix, Method, Model, Options, Result, Samples, Shape,
    Whitener, ensure, kernel,
};

const CHANGED: &str = "the samples do not fit in memory, and a second scan of the input gave other rows than the first; \
                       store the rows in a file first, or raise the memory limit";

/// Where an estimate stands after a scan.
#[derive(Debug)]
pub enum Stage {
    /// It is done.
    Done(Box<Fit>),
    /// The samples must be scanned again.
    Scan(Box<Scans>),
}

/// Fits the maximum-likelihood product model to samples that are in memory.
pub fn flip_flop(samples: &Samples, options: &Options) -> Result<Fit> {
    fit_in_memory(Method::FlipFlop, samples, options)
}

/// Fits Tlasso to samples that are in memory.
pub fn tlasso(samples: &Samples, options: &Options) -> Result<Fit> {
    fit_in_memory(Method::Tlasso, samples, options)
}

fn fit_in_memory(method: Method, samples: &Samples, options: &Options) -> Result<Fit> {
    let blocks = samples.chunks(kernel::block_samples(samples.shape()) * 16).collect_vec();
    ensure!(
        blocks.par_iter().all(|block| block.first_non_finite().is_none()),
        Input,
        "the samples have a NaN or an infinity"
    );
    let job = Job::default();
    let mut accumulator = SampleAccumulator::new(samples.shape().clone().into(), &job);
    accumulator.push(samples)?;
    let mut stage =
        accumulator.solve(method, options, None, &job)?.ok_or(Error::Input("there are no samples".into()))?;
    loop {
        match stage {
            Stage::Done(fit) => return Ok(*fit),
            Stage::Scan(scans) => {
                let mut traces = scans.tracer().accumulator()?;
                traces.push(samples)?;
                stage = scans.advance(traces, &job)?;
            }
        }
    }
}

impl SampleAccumulator {
    /// The memory that solving takes, apart from the samples.
    pub fn solver_bytes(shape: &Shape) -> usize {
        shape
            .factor_entries()
            .saturating_mul(8)
            .saturating_add(3 * shape.cells())
            .saturating_mul(size_of::<f64>())
    }

    /// Fits [`Method::FlipFlop`] or [`Method::Tlasso`], from an earlier model if given. `None` without samples.
    pub fn solve(
        self,
        method: Method,
        options: &Options,
        start: Option<&Model>,
        job: &Job,
    ) -> Result<Option<Stage>> {
        let (state, reservoir) = self.dismantle()?;
        if state.n == 0 {
            return Ok(None);
        }
        let shape = state.axes.shape().clone();
        let _lease = job.require(Self::solver_bytes(&shape), || format!("{method} on shape {shape}"))?;
        let (mut setting, kept, scatter) = Setting::new(method, options, start, state)?;
        let iteration = setting.prepare(&kept).and_then(|()| match scatter {
            _ if !setting.summarised => solve_whole(&setting, kept.clone(), job).map(Some),
            Some(scatter) => solve_scatter(&setting, scatter, job),
            None => Ok(None),
        });
        let scans = match iteration {
            Ok(None) => setting.after_subsample(kept, true, job),
            Ok(Some(iteration)) => return setting.conclude(Ok(iteration)).map(Some),
            Err(error) => Err(error),
        };
        match scans {
            Ok(iteration) => Ok(Some(Scans::stage(setting, iteration, reservoir))),
            Err(error) => setting.conclude(Err(error)).map(Some),
        }
    }
}

/// Solves on all the samples.
fn solve_whole(setting: &Setting, mut whole: Held, job: &Job) -> Result<Iteration> {
    let Some(subsample) = whole.subsample().filter(|_| setting.options.updates.is_none()) else {
        return setting.sweep(setting.opened(setting.in_turn(), false)?, whole, job);
    };
    let mut iteration = setting.after_subsample(subsample, false, job)?;
    iteration.run(&mut whole, job)?;
    Ok(iteration)
}

/// Solves on the scatter, unless that is too ill-conditioned to give the residual of the samples.
fn solve_scatter(setting: &Setting, stand_ins: Held, job: &Job) -> Result<Option<Iteration>> {
    let iteration = match setting.sweep(setting.opened(setting.in_turn(), false)?, stand_ins, job) {
        Err(Error::NoEstimate(problem)) if !problem.contains(existence::TO_PRECISION) => return Ok(None),
        outcome => outcome?,
    };
    // Forming the scatter rounds it on the scale of all modes' conditions together.
    let blur = f64::EPSILON * iteration.conditions().iter().product::<f64>();
    Ok((blur <= 0.04 * setting.options.tol).then_some(iteration))
}

/// An estimate that needs more scans of the same samples.
#[derive(Debug)]
pub struct Scans {
    setting: Setting,
    iteration: Iteration,
    /// Holds the memory for the subsample.
    reservoir: Reservoir,
}

/// What a scan for the partial traces at one model has to know, wherever it runs.
#[derive(Debug, Clone)]
pub struct Tracer {
    /// The shape of the samples.
    pub shape: Shape,
    /// Their mean.
    pub centring: Option<Centring>,
    /// The lower-triangular root of each factor.
    pub roots: Vec<Matrix>,
}

impl Tracer {
    /// An accumulator for the scan, or for a part of it.
    pub fn accumulator(self) -> Result<GramAccumulator> {
        let fits = self.roots.iter().map(Matrix::nrows).eq(self.shape.sizes().iter().copied());
        ensure!(fits, Input, "the roots of a model do not fit shape {}", self.shape);
        let whitener = Arc::new(Whitener::new(&self.shape, self.roots));
        GramAccumulator::whitened(self.shape.into(), self.centring, whitener)
    }
}

impl Scans {
    fn stage(setting: Setting, iteration: Iteration, reservoir: Reservoir) -> Stage {
        Stage::Scan(Box::new(Self { setting, iteration, reservoir }))
    }

    /// The shape of the samples.
    pub fn shape(&self) -> &Shape {
        self.setting.fit.axes.shape()
    }

    /// What the next scan must compute.
    pub fn tracer(&self) -> Tracer {
        let centring = self.setting.fit.centring.clone();
        Tracer { shape: self.shape().clone(), centring, roots: self.iteration.roots.clone() }
    }

    /// Takes the partial traces of a whole scan.
    pub fn advance(self, scan: GramAccumulator, job: &Job) -> Result<Stage> {
        let Self { mut setting, mut iteration, reservoir } = self;
        let traces =
            scan.triangular_traces()?.filter(|scan| setting.has_same_samples(scan)).map(|scan| scan.grams);
        let traces = traces.ok_or_else(|| Error::Input(CHANGED.into()))?;
        setting.fit.passes += 1;
        match iteration.absorb(&(0..traces.len()).collect_vec(), traces, job) {
            Ok(false) => Ok(Self::stage(setting, iteration, reservoir)),
            outcome => setting.conclude(outcome.map(|_| iteration)),
        }
    }

    /// The account of the estimate, which has no model yet.
    pub fn so_far(&self) -> &Fit {
        &self.setting.fit
    }
}

impl Setting {
    /// Takes one mode at a time on samples in memory.
    fn sweep(&self, mut iteration: Iteration, mut held: Held, job: &Job) -> Result<Iteration> {
        match held.working_copy(job) {
            Some(mut copy) => iteration.run(&mut copy, job)?,
            None => iteration.run(&mut held, job)?,
        }
        Ok(iteration)
    }

    /// An iteration for all samples that starts from the fit of a subsample, if that has one.
    fn after_subsample(&self, subsample: Held, scanning: bool, job: &Job) -> Result<Iteration> {
        let order = self.fit.axes.shape().order();
        let schedule = |subsample: Option<Held>| match self.options.updates {
            // With two modes, one mode's trace costs half of both and gains as much as a leap without a correction.
            None if scanning || order > 2 || subsample.is_some() => Schedule::Leaps(subsample),
            _ => self.in_turn(),
        };
        if subsample.n < 2.0 || existence::check_count(&self.fit.axes, 0, subsample.n as u64 - 1).is_err() {
            return self.opened(schedule(None), scanning);
        }
        match self.sweep(self.pilot(subsample.n)?, subsample.clone(), &job.quiet()) {
            Ok(pilot) => {
                // In memory, the correction pays only where the modes move each other: on non-separable data.
                let subsample = Some(subsample)
                    .filter(|held| scanning || pilot.rate() > (5.0 * held.chance_rate()).max(0.03));
                self.following(pilot, schedule(subsample), scanning)
            }
            Err(Error::NoEstimate(_)) => self.opened(schedule(None), scanning),
            Err(error) => Err(error),
        }
    }
}
