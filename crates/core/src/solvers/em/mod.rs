//! Expectation-maximisation, for samples with gaps and for the t.
//!
//! Each iteration takes one pass, which completes and weighs the samples at the current model. A [`Maximiser`] then does
//! to those statistics what its estimator does to plain ones. [`tails`] settles ν and the overall scale, and
//! [`extrapolation`] makes up for the slow steps that many gaps cause.

mod expected;
mod extrapolation;
mod product;
mod sum;
mod sylvester;
mod tails;

use std::sync::Arc;

pub(crate) use expected::Expected;
use expected::Source;
use extrapolation::Extrapolation;
use itertools::Itertools;
pub(crate) use product::{Dense, Product, Rule};
pub(crate) use sum::Sum;
pub(crate) use sylvester::Sylvester;
pub(crate) use tails::Distances;

use super::flip_flop::{Subspace, diagonal_roots};
use crate::model::whitener;
use crate::options::Tuned;
use crate::passes::Scans;
use crate::{
    Axes, Centring, Error, Job, Kind, Matrix, Model, Options, Part, Result, Samples, bail, ensure, linalg,
};

/// The most iterations where the user sets no limit: in memory, and where each is a scan.
const MOST_ITERATIONS: usize = 1000;
const MOST_SCANS: usize = 100;
/// Below this residual the statistics move by less than their sampling error, and a graph or a weight can be chosen.
const SETTLED: f64 = 0.02;
/// The iterations after which one is chosen again, settled or not, and how often that is done.
const PATIENCE: usize = 8;
const CHOICES: usize = 4;
/// The ν that an estimate of it starts from, which is small enough to set outliers aside at once.
const FIRST_TAILS: f64 = 4.0;
/// An estimate of ν stays as it is below this residual, or after so many iterations, lest its last digit flicker.
const TAILS_SETTLED: (f64, usize) = (1e-4, 60);
/// The residual hardly sees the scale of a t, which must be within this multiple of the tolerance by itself.
const SCALE_SLACK: f64 = 100.0;
/// What a step is taken to leave of the residual, until two have been seen.
const FIRST_RATE: f64 = 0.05;
/// Later passes are always exact, in case their rounding has been underestimated.
const MOST_ROUGH: usize = 50;

/// Samples after a survey.
#[derive(Debug, Clone)]
pub(crate) struct Surveyed {
    pub axes: Axes,
    pub n: u64,
    pub centring: Centring,
    /// Of the observed values: the mean, and each cell's mean square about it.
    pub mean: Vec<f64>,
    pub variances: Vec<f64>,
    pub missing_cells: u64,
    pub rounding: f64,
    /// All the samples if `scans` holds them, and otherwise a random share.
    pub kept: Vec<Samples>,
    pub scans: Scans,
    /// Where the samples lie, if all of the above is of their coordinates there.
    pub subspace: Option<Subspace>,
}

/// The maximisation step of one estimator.
pub(crate) trait Maximiser: Clone + Send {
    const KIND: Kind;

    /// Whether it needs the variance of each cell.
    fn needs_variances(&self) -> bool {
        false
    }

    /// The entries that its next step may move, if the statistics depend on that.
    fn working_set(&self, _model: &Model) -> Vec<Vec<(usize, usize)>> {
        Vec::new()
    }

    /// `None` if it chooses its graph when it is told to. One that takes several passes for that says whether it is done.
    fn is_settled(&self) -> Option<bool> {
        None
    }

    /// How far a model is from the optimality conditions, given the statistics that it leads to.
    fn residual(&mut self, model: &Model, expected: &Expected) -> Result<f64>;

    /// The a and b for which its conditions ask that tr(s Ω C) / p = a − b s, of a multiple s of the precision.
    fn balance(&self, _model: &Model, _expected: &Expected) -> (f64, f64) {
        (1.0, 0.0)
    }

    /// Better factors. If `choosing`, it first chooses its graph or its weight again, and says whether that changed.
    fn maximise(
        &mut self,
        model: &Model,
        expected: Expected,
        choosing: bool,
        job: &Job,
    ) -> Result<(Vec<Matrix>, bool)>;
}

/// The last model of an iteration.
pub(crate) struct Solution {
    pub model: Model,
    pub residual: f64,
    pub iterations: usize,
}

/// When an iteration ends.
#[derive(Clone, Copy)]
struct Goal {
    tol: f64,
    iterations: usize,
    choices: usize,
    /// Whether it may end as soon as complete samples turn out to be Gaussian.
    hands_over: bool,
}

/// Fits a model, from `start` if there is one. `None` if the samples are complete and turn out to be Gaussian, for an
/// estimator that `hands_over` those to its plain solver.
pub(crate) async fn solve<M: Maximiser>(
    maximiser: &mut M,
    samples: &Surveyed,
    (start, hands_over): (Option<Model>, bool),
    options: &Options,
    job: &Job,
) -> Result<Option<Solution>> {
    /// A pilot is solved to about its own sampling error, in few steps.
    const PILOT: Goal = Goal { tol: 0.003, iterations: 30, choices: 2, hands_over: false };
    let source = Source::new(samples, job);
    let tails = options.tails.map(|tails| if let Tuned::Given(nu) = tails { nu } else { FIRST_TAILS });
    let mut model = match start {
        Some(start) => Model::new(M::KIND, samples.axes.clone(), samples.mean.clone(), start.dense_factors()),
        None => first_model(M::KIND, samples),
    }?
    .with_tails(tails)?;
    if let Some(subsample) = source.pilot().filter(|_| maximiser.is_settled().is_none()) {
        let mut pilot = maximiser.clone();
        match iterate(&mut pilot, &subsample, model.clone(), PILOT, options, &job.quiet()).await {
            Ok(Some(found)) => (model, *maximiser) = (found.model, pilot),
            Ok(None) | Err(Error::NoEstimate(_)) => {}
            Err(error) => return Err(error),
        }
    }
    let most =
        options.max_iterations.unwrap_or(if samples.scans.is_held() { MOST_ITERATIONS } else { MOST_SCANS });
    let goal = Goal {
        tol: options.tol,
        iterations: most,
        choices: CHOICES,
        hands_over: hands_over && samples.missing_cells == 0 && M::KIND != Kind::Sylvester,
    };
    let Some(mut solution) = iterate(maximiser, &source, model, goal, options, job).await? else {
        return Ok(None);
    };
    ensure!(
        solution.residual <= options.tol || options.max_iterations.is_some() && solution.residual.is_finite(),
        NoEstimate,
        [
            format!("the residual is still {:.1e} after {most} iterations, so the estimate may not exist", solution.residual);
            "raise ", Part::setting("tol"), " or ", Part::setting("max_iterations"), ", or use ",
            Part::set("shrinkage", "auto"), " or a sparse estimator with few edges"
        ]
    );
    if let Some(subspace) = &samples.subspace {
        solution.model = subspace.embed(&solution.model)?;
    }
    Ok(Some(solution))
}

/// A model without edges.
fn first_model(kind: Kind, Surveyed { axes, mean, variances, .. }: &Surveyed) -> Result<Model> {
    let (sizes, variance) = (axes.shape().sizes(), linalg::mean(variances));
    ensure!(variance > 0.0, NoEstimate, "no estimate exists: every cell is constant");
    let model = |factors| Model::new(kind, axes.clone(), mean.clone(), factors);
    match kind {
        Kind::Product => {
            model(diagonal_roots(axes.shape(), variances).iter().map(whitener::square).collect())?
                .with_variance(variance)
        }
        Kind::Sum | Kind::Sylvester => {
            let level = variance.powf(-f64::from(kind.power()).recip()) / sizes.len() as f64;
            model(sizes.iter().map(|&d| linalg::from_diagonal(&vec![level; d])).collect())
        }
    }
}

async fn iterate<M: Maximiser>(
    maximiser: &mut M,
    source: &Source<'_>,
    model: Model,
    goal: Goal,
    options: &Options,
    job: &Job,
) -> Result<Option<Solution>> {
    let (mut model, mut extrapolation) =
        (Arc::new(model), Extrapolation::new(source.samples.axes.shape(), job));
    let (mut choices, mut chosen_at, mut estimating) = (
        if maximiser.is_settled().is_some() { 0 } else { goal.choices },
        None,
        options.tails == Some(Tuned::Auto),
    );
    let (mut count, mut last, mut rate) = (0.., f64::INFINITY, FIRST_RATE);
    loop {
        let iterations = count.next().unwrap_or(usize::MAX);
        // A pass may be rough unless it could be the last, or its rounding would hold the next one back.
        let is_early = last * rate > goal.tol && iterations < goal.iterations.min(MOST_ROUGH);
        let is_rough = is_early
            && source
                .rough_error(&model)
                .is_some_and(|error| error <= goal.tol.max(last.min(1.0) * rate * rate));
        let mut expected = source
            .expect(
                &model,
                (maximiser.needs_variances(), maximiser.working_set(&model)),
                (estimating, is_rough),
            )
            .await?;
        let residual = maximiser.residual(&model, &expected)?.max(expected.mean_residual(&model)?);
        job.report(residual)?;
        (last, rate) = (residual, if last.is_finite() { (residual / last).min(1.0) } else { rate });
        if let Some(plain) = extrapolation.retreat(residual) {
            model = Arc::new(plain);
            continue;
        }
        let profile = expected.distances.profile();
        let tails = if estimating { profile.best_tails()? } else { model.tails() };
        if iterations == 0 && model.tails().is_none() && tails.is_some() {
            // The pilot met no outlier, so these statistics give them their full weight, and a step would be led astray.
            (model, last) = (Arc::new(Arc::unwrap_or_clone(model).with_tails(tails)?), f64::INFINITY);
            continue;
        }
        let scale = expected.reweigh(&model, &profile, tails, maximiser.balance(&model, &expected));
        let is_steady = tails == model.tails() && scale.ln().abs() <= SCALE_SLACK * goal.tol;
        let is_chosen = maximiser.is_settled().unwrap_or(choices == 0);
        if is_chosen && residual <= goal.tol && is_steady && !is_rough || iterations >= goal.iterations {
            return Ok(Some(Solution { model: Arc::unwrap_or_clone(model), residual, iterations }));
        }
        if goal.hands_over && tails.is_none() && model.tails().is_none() {
            return Ok(None);
        }
        expected.check_collapse(tails)?;
        estimating &= !is_chosen || residual > TAILS_SETTLED.0 && iterations < TAILS_SETTLED.1;
        let choosing =
            choices > 0 && chosen_at.is_none_or(|at| residual < SETTLED || iterations >= at + PATIENCE);
        let mean = model.mean().iter().zip(&expected.shift).map(|(mean, shift)| mean + shift).collect_vec();
        expected.recentre(&model)?;
        let (factors, changed) = maximiser.maximise(&model, expected, choosing, job)?;
        if choosing {
            (choices, chosen_at) = (if changed { choices - 1 } else { 0 }, Some(iterations));
        }
        let Ok(next) = Model::new(M::KIND, model.axes().clone(), mean, factors).and_then(Model::normalised)
        else {
            bail!(NoEstimate, ["no estimate exists: the factors grow without bound, as when the observed cells are too few or depend on each other exactly"; "use ", Part::set("shrinkage", "auto"), " or a sparse estimator with few edges"]);
        };
        let is_same_map = !changed && tails == model.tails();
        model =
            Arc::new(extrapolation.next(&model, next.with_tails(tails)?, is_same_map.then_some(residual))?);
    }
}
