//! The protocol between an estimator and whoever drives its passes.
//!
//! A driver runs the [first pass](Estimate::first_pass) and [starts](Estimate::start) the estimator on it. Each
//! [`Step`] then asks for another pass or gives the result. The driver knows nothing of any estimator.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::{Fitting, Method, ModelArgument, Pending, Reads, Steps};
use crate::passes::{GramAccumulator, GramsRequest, SampleAccumulator, Scans, Survey};
use crate::{
    Accumulator, Axes, Centring, Error, Fit, Gaps, Grams, Job, Model, Options, Part, Prediction, Request,
    Result, Samples, Shape, Tests, bail, ensure,
};

/// An estimator with its options, for any number of groups of samples.
#[derive(Debug, Clone)]
pub struct Estimate {
    /// The estimator.
    pub method: Method,
    /// Its options.
    pub options: Arc<Options>,
    /// What it runs under.
    pub job: Job,
    /// What the units of its samples are called, if they have any.
    pub unit: Option<String>,
    /// Whether its input is stored statistics, which cannot be scanned again.
    pub(super) of_statistics: bool,
}

/// The result of an estimator.
#[derive(Debug, Clone)]
pub enum Outcome {
    /// Mode Grams.
    Statistics(Box<Grams>),
    /// A model, or the reason why there is none.
    Model(Box<Fit>),
    /// A model for each of a series of penalties.
    Path(Vec<Fit>),
    /// Tests of a model.
    Tests(Box<Tests>),
    /// The estimators by how well they predict, best first.
    Predictions(Vec<Prediction>),
}

/// What an estimator does next.
#[derive(Debug)]
pub enum Step {
    /// It needs this pass over the same samples.
    Pass(Request),
    /// It is done.
    Done(Outcome),
}

/// An estimator at work on one group of samples.
pub struct Estimation {
    steps: Pending<'static, Outcome>,
    scans: Scans,
}

impl fmt::Debug for Estimation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Estimation").finish_non_exhaustive()
    }
}

impl Estimate {
    /// The same for stored statistics. Fails if an option needs the samples.
    pub fn for_statistics(self) -> Result<Self> {
        let Options { missing, tails, .. } = &*self.options;
        let option = match (missing, tails) {
            _ if self.unit.is_some() => Part::setting("unit"),
            (Some(crate::Missing::Em), _) => Part::set("missing", "em"),
            (_, Some(_)) => Part::setting("tails"),
            _ if self.options.missing_value().is_some() => Part::setting("missing_value"),
            _ if self.options.needs_survey() => Part::setting("transform"),
            _ => return Ok(Self { of_statistics: true, ..self }),
        };
        bail!(Option, [option, " needs the samples, and this input is stored statistics"; "fit the samples themselves"])
    }

    /// The memory that the estimator cannot do without. Fails if the options do not suit the shape.
    pub fn bytes(&self, shape: &Shape) -> Result<usize> {
        self.options.check(shape).map_err(|error| Error::Option(error.message()))?;
        Ok((self.method.estimator().bytes)(shape))
    }

    /// The first pass over samples with these axes.
    ///
    /// `model` is the estimator's argument, and `stored_mean` the mean that any stored statistics were made with.
    pub fn first_pass(
        &self,
        axes: &Axes,
        model: Option<&Model>,
        stored_mean: Option<Centring>,
    ) -> Result<Request> {
        let axes = &self.options.label(axes)?;
        if self.options.needs_survey() || self.method.estimator().reads == Reads::Survey {
            Ok(Request::new::<Survey>(axes, ()))
        } else {
            self.plain_pass(axes, model, stored_mean)
        }
    }

    /// The first pass over samples that are complete and need no transform.
    pub(super) fn plain_pass(
        &self,
        axes: &Axes,
        model: Option<&Model>,
        stored_mean: Option<Centring>,
    ) -> Result<Request> {
        let estimator = self.method.estimator();
        let model = model.map(|model| model.aligned_to(axes)).transpose()?;
        if estimator.reads == Reads::Samples {
            return Ok(Request::new::<SampleAccumulator>(axes, ()));
        }
        let model = model.filter(|_| estimator.model == ModelArgument::Whitening);
        ensure!(
            model.as_ref().is_none_or(|model| model.transform().is_none()),
            Input,
            ["partial traces need a model without a transform"; "use tensor_grams(whiten(x, model))"]
        );
        let centring =
            self.options.mean.clone().or(stored_mean).or_else(|| model.as_ref()?.centring().cloned());
        let whitener = model.map(|model| model.whitener()).transpose()?;
        Ok(Request::new::<GramAccumulator>(axes, GramsRequest { centring, whitener }))
    }

    /// Starts on a first pass over all samples but the `gaps`. `None` if there were no samples at all.
    pub fn start(
        &self,
        first: Option<Accumulator>,
        gaps: &Gaps,
        model: Option<Arc<Model>>,
    ) -> Option<Estimation> {
        let (mut fitting, steps) = (Fitting::new(self, first, gaps, model)?, self.method.estimator().steps);
        let scans = fitting.scans.clone();
        let steps = async move {
            Ok(match steps {
                Steps::Statistics => Outcome::Statistics(fitting.statistics()?.into()),
                Steps::Model(kind, fit) => {
                    let outcome = fit(&mut fitting).await;
                    Outcome::Model(fitting.conclude(kind, outcome)?.into())
                }
                Steps::Other(_, steps) => steps(&mut fitting).await?,
                Steps::Path(kind, fits) => Outcome::Path(match fits(&mut fitting) {
                    Ok(fits) => fits,
                    Err(error) => vec![fitting.conclude(kind, Err(error))?],
                }),
            })
        };
        Some(Estimation { steps: Box::pin(steps), scans })
    }

    /// Runs the estimator on samples that are in memory.
    pub fn of_samples(&self, samples: &Samples) -> Result<Outcome> {
        self.bytes(samples.shape())?;
        let pass = |request: Request| {
            let mut accumulator = request.accumulator(&self.job);
            accumulator.push(samples).map(|()| accumulator)
        };
        ensure!(
            self.options.missing() == crate::Missing::Em || samples.is_finite(),
            Input,
            ["the samples have a NaN or an infinity"; "fit incomplete samples with ", Part::set("missing", "em")]
        );
        let first = pass(self.first_pass(&samples.shape().clone().into(), None, None)?)?;
        self.drive(Some(first).filter(|_| !samples.is_empty()), 0, pass)
    }

    /// Runs the estimator on mode Grams.
    pub fn of_grams(&self, grams: &Grams) -> Result<Outcome> {
        self.bytes(grams.shape())?;
        let this = self.clone().for_statistics()?;
        let mut first =
            this.first_pass(&grams.axes, None, Some(grams.centring.clone()))?.accumulator(&self.job);
        first.push_statistics(Grams { axes: first.axes().clone(), ..grams.clone() })?;
        this.drive(Some(first), grams.dropped, |_| bail!(Input, "{} needs the samples", self.method))
    }

    fn drive(
        &self,
        first: Option<Accumulator>,
        dropped: u64,
        pass: impl Fn(Request) -> Result<Accumulator>,
    ) -> Result<Outcome> {
        let (mut gaps, mut last) = (Gaps::default(), None);
        gaps.count(dropped);
        let Some(mut estimation) = self.start(first, &gaps, None) else {
            bail!(Input, "there are no samples")
        };
        loop {
            match estimation.advance(last)? {
                Step::Pass(request) => last = Some(pass(request)),
                Step::Done(outcome) => return Ok(outcome),
            }
        }
    }
}

impl Estimation {
    /// Computes up to the next step, given the pass that the last one asked for or the reason why it cannot be run.
    pub fn advance(&mut self, pass: Option<Result<Accumulator>>) -> Result<Step> {
        pass.into_iter().for_each(|pass| self.scans.reply(pass));
        match (self.steps.as_mut().poll(&mut Context::from_waker(Waker::noop())), self.scans.take_request()) {
            (Poll::Ready(outcome), _) => outcome.map(Step::Done),
            (Poll::Pending, Some(request)) => Ok(Step::Pass(request)),
            (Poll::Pending, None) => bail!(Input, "an estimator was not given the pass that it asked for"),
        }
    }
}

impl Outcome {
    /// The fits in it.
    pub fn into_fits(self) -> Vec<Fit> {
        match self {
            Self::Statistics(_) | Self::Predictions(_) => Vec::new(),
            Self::Tests(tests) => vec![tests.fit],
            Self::Model(fit) => vec![*fit],
            Self::Path(fits) => fits,
        }
    }

    /// The fit, if it is one.
    pub fn into_fit(self) -> Result<Fit> {
        let Self::Model(fit) = self else { bail!(Input, "this estimator does not give one model") };
        Ok(*fit)
    }
}

impl Method {
    /// This estimator with these options.
    pub fn with(self, options: &Options, job: &Job) -> Estimate {
        Estimate {
            method: self,
            options: Arc::new(options.clone()),
            job: job.clone(),
            unit: None,
            of_statistics: false,
        }
    }
}
