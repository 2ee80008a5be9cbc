//! What every estimator has at hand, and the account that it keeps.

use std::sync::Arc;

use super::Estimate;
use crate::passes::{GramAccumulator, Reservoir, SampleAccumulator, Scans};
use crate::solvers::flip_flop::Sampled;
use crate::units::Census;
use crate::{
    Accumulator, Axes, Centring, Error, Fit, Gaps, Grams, Job, Kind, Lease, Message, Model, Options, Part,
    Result, bail, kernel, linalg, message,
};

/// One group of samples on its way to a result.
#[derive(Debug)]
pub(crate) struct Fitting {
    pub options: Arc<Options>,
    pub job: Job,
    pub scans: Scans,
    /// The model argument.
    pub start: Option<Arc<Model>>,
    /// The account so far, which has no model yet.
    pub fit: Fit,
    pub(super) census: Arc<Census>,
    pub(super) wants_errors: bool,
    /// The mean variance of the cells.
    pub(super) variance: f64,
    pub(super) estimate: Estimate,
    /// The first pass until it is taken, or why there is none.
    pub(super) first: Result<Option<Accumulator>>,
    _lease: Option<Lease>,
    /// The memory of the samples that `scans` holds.
    pub(super) held: Option<Reservoir>,
}

impl Fitting {
    /// `None` if there were no samples, not even incomplete ones.
    pub fn new(
        estimate: &Estimate,
        first: Option<Accumulator>,
        gaps: &Gaps,
        start: Option<Arc<Model>>,
    ) -> Option<Self> {
        let census = Arc::new(first.as_ref().map(|first| first.census.clone()).unwrap_or_default());
        let (axes, first) = match first {
            Some(first) => (first.axes().clone(), Ok(Some(first))),
            None => gaps.explain().map(|(axes, error)| (axes, Err(error)))?,
        };
        let Estimate { method, options, job, unit, .. } = estimate.clone();
        let units = census.has_units.then(|| census.count(None));
        let fit = Fit {
            dropped: gaps.dropped,
            unit,
            units,
            ..Fit::blank(method.name().into(), Kind::Product, axes)
        };
        Some(Self {
            options,
            job,
            scans: Scans::default(),
            start,
            fit,
            census,
            wants_errors: true,
            variance: 0.0,
            estimate: estimate.clone(),
            first,
            _lease: None,
            held: None,
        })
    }

    pub fn axes(&self) -> &Axes {
        &self.fit.axes
    }

    pub(super) fn take_first(&mut self) -> Result<Accumulator> {
        let (method, shape) = (self.estimate.method, self.fit.axes.shape());
        let Some(first) = std::mem::replace(&mut self.first, Ok(None))? else {
            bail!(Input, "{method} has used up its first pass");
        };
        let bytes = (method.estimator().bytes)(shape);
        self._lease = None;
        self._lease = Some(self.job.require(bytes, || format!("{method} on shape {shape}"))?);
        Ok(first)
    }

    /// The mode Grams as a result. Having no `problem` to record one in, they fail on what a model would.
    pub fn statistics(&mut self) -> Result<Grams> {
        let all_dropped = self.first.is_err();
        self.grams().map_err(|error| match error {
            Error::NoEstimate(message) if !all_dropped => Error::Input(message),
            other => other,
        })
    }

    /// The first pass of an estimator that reads Grams.
    pub fn grams(&mut self) -> Result<Grams> {
        let (pass, extremes) = self.take_first()?.finish::<GramAccumulator>()?;
        let Some(grams) = pass.finish()? else { bail!(Input, "a partial result has lost its samples") };
        self.fit.axes = grams.axes.clone();
        self.describe(grams.n, &grams.centring);
        if self.start.is_none() {
            extremes.check(&grams.axes, grams.n, &grams.fitted_mean(), grams.variance())?;
        }
        Ok(Grams { dropped: self.fit.dropped, ..grams })
    }

    /// The same for an estimator of a model, whose account notes what the mean has left.
    pub fn grams_for_a_model(&mut self) -> Result<Grams> {
        let grams = self.grams()?;
        self.note_index_means(&grams.centred_index_means(), grams.variance());
        Ok(grams)
    }

    /// The first pass of an estimator that reads samples.
    pub fn samples(&mut self) -> Result<Sampled> {
        let (pass, extremes) = self.take_first()?.finish::<SampleAccumulator>()?;
        let mut sampled = Sampled::new(self.axes(), pass, self.options.mean.as_ref())?;
        let variance = linalg::mean(&sampled.variances);
        self.describe(sampled.n, &sampled.centring);
        extremes.check(self.axes(), sampled.n, &sampled.kept.centre, variance)?;
        self.note_index_means(&sampled.index_means, variance);
        self.variance = variance;
        if !sampled.sketch.is_empty() {
            self.scans.sketch.get_or_init(|| std::mem::take(&mut sampled.sketch));
        }
        if sampled.digest.is_none() {
            self.scans = self.scans.holding(&sampled.kept.batches, &self.job);
        }
        Ok(sampled)
    }

    pub(super) fn describe(&mut self, n: u64, centring: &Centring) {
        (self.fit.n, self.fit.centring) = (n, Some(centring.clone()));
    }

    /// Adds what a reader of the result should know.
    pub fn note(&mut self, note: &Message) {
        let note = self.job.say(note);
        if !self.fit.notes.contains(&note) {
            self.fit.notes.push(note);
        }
    }

    /// Notes the modes whose index means make up most of what was taken for variance.
    fn note_index_means(&mut self, means: &[Vec<f64>], variance: f64) {
        /// The mean of fewer values is mostly their own variance.
        const FEWEST_VALUES: u64 = 10;
        for (mode, means) in means.iter().enumerate() {
            let share = kernel::dot(means, means) / means.len() as f64 / variance;
            let values = self.axes().shape().fibres(mode) as u64 * self.fit.n;
            let mut modes = match &self.fit.centring {
                Some(Centring::Modes(removed)) => removed.iter().map(|mode| mode + 1).collect(),
                Some(Centring::Zero) => continue,
                _ => Vec::new(),
            };
            if share > 0.5 && values >= FEWEST_VALUES {
                modes.push(mode + 1);
                modes.sort_unstable();
                self.note(&message![
                    "the index means of ", self.axes().mode(mode),
                    format!(" are {:.0}% of the variance and can pass for dependence", 100.0 * share);
                    "remove them with ", Part::set("mean", modes)
                ]);
            }
        }
    }

    /// The account with a model and its residual, or with the reason why there is none. Any other error is passed on.
    pub fn conclude(&self, kind: Kind, outcome: Result<(Model, f64)>) -> Result<Fit> {
        let mut fit = Fit { kind, passes: 1 + self.scans.count(), ..self.fit.clone() };
        match outcome {
            Ok((model, residual)) => {
                // A path is solved just enough to score it, so the finished model may differ by a few edges.
                let chosen = fit.path.iter_mut().filter(|point| Some(&point.rho) == fit.rho.as_ref());
                chosen.for_each(|point| point.edges = model.edge_counts());
                let model =
                    model.with_centring(fit.centring.clone()).taking_gaps(fit.missing_cells.is_some());
                fit.model = Ok(model.with_transform(self.scans.transform.clone())?);
                (fit.residual, fit.converged) = (Some(residual), residual <= self.options.tol);
            }
            Err(Error::NoEstimate(problem)) => fit.model = Err(self.job.say(&problem)),
            Err(error) => return Err(error),
        }
        Ok(fit)
    }

    /// Records how the graph of a sparse model was chosen.
    pub fn record(&mut self, choice: crate::solvers::sparse::Choice) {
        (self.fit.rho, self.fit.path) = (Some(choice.rho).filter(|rho| !rho.is_empty()), choice.path);
        if matches!(self.options.sparsity, crate::options::Sparsity::Edges(_)) {
            // No score chose among the graphs that were tried.
            self.fit.path.clear();
        }
        choice.note.iter().for_each(|note| self.note(note));
    }
}
