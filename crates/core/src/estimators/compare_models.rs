//! `compare_models`: cross-validation of every estimator, with whole units held out.

use std::sync::Arc;

use itertools::Itertools;

use super::{Estimator, Fitting, Keys, Method, ModelArgument, Outcome, Reads, Returns, Steps};
use crate::options::table::{LABELS, MEAN, MISSING, MISSING_VALUE, TAILS, TRANSFORM};
use crate::options::{Transforming, Tuned};
use crate::passes::{Likelihood, LikelihoodPass, LikelihoodRequest, Split, SplitRequest, View};
use crate::solvers::sparse;
use crate::units::Dealing;
use crate::{Centring, Error, Gaps, HeldOut, Model, Options, Prediction, Result, bail, ensure};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "compare_models",
    summary: "How well each estimator predicts units that it has not seen",
    description: "It gives a list of `{method, log_likelihood, standard_error, loss, loss_error, problem}`, best first. \
                  The likelihood is per cell, from five folds, and `loss` is how far it is below the best. Two plain \
                  baselines take part: independent cells, and for up to 1,000 cells a shrunk full covariance.",
    example: "SELECT compare_models(x)[1]['method'] AS best FROM trials",
    options: &[&MEAN, &MISSING, &MISSING_VALUE, &TAILS, &TRANSFORM, &LABELS],
    keys: Keys::Unit,
    model: ModelArgument::None,
    reads: Reads::Survey,
    bytes: sparse::solver_bytes,
    steps: Steps::Other(Returns::Predictions, |fitting| Box::pin(compare(fitting))),
};

const FOLDS: usize = 5;
/// The units are scored in so many sets, whose differences give the errors.
const SETS: usize = 12 * FOLDS;
/// Choosing the shrinkage of a full covariance takes some seconds at this many cells, and grows with their cube.
const MOST_FULL_CELLS: usize = 1000;
/// A fit to this residual predicts as the optimum does, to more digits than are printed.
const TOL: f64 = 1e-4;

/// One row of the comparison.
struct Candidate {
    name: &'static str,
    method: Method,
    options: Options,
    is_flat: bool,
}

fn candidates(given: &Options, cells: usize) -> Vec<Candidate> {
    let options = Options { labels: None, tol: TOL, ..given.clone() };
    let plain =
        |method: Method| Candidate { name: method.name(), method, options: options.clone(), is_flat: false };
    let baseline = |name, is_flat, options| Candidate { name, method: Method::FlipFlop, options, is_flat };
    let suits = |method: &Method| !given.needs_expectations() || method.options().contains(&TAILS.name);
    // Standardised cells under a diagonal model each have a variance of their own.
    let transform =
        given.transform.filter(|&own| own == Transforming::NormalScores).or(Some(Transforming::Standardize));
    let diagonal =
        Options { mean: Some(Centring::Cell), transform, shrinkage: Tuned::Given(1.0), ..options.clone() };
    let mean = given.mean.clone().filter(|mean| !matches!(mean, Centring::Modes(_)));
    let baselines = [
        baseline("flip_flop, shrunk", false, Options { shrinkage: Tuned::Auto, ..options.clone() }),
        baseline("independent cells", false, diagonal),
        baseline("full covariance", true, Options { mean, shrinkage: Tuned::Auto, ..options.clone() }),
    ];
    let baselines = baselines.into_iter().filter(|baseline| !baseline.is_flat || cells <= MOST_FULL_CELLS);
    Method::fitting().filter(suits).map(plain).chain(baselines).collect()
}

async fn compare(fitting: &mut Fitting) -> Result<Outcome> {
    fitting.hold()?;
    let gauge = fitting.gauge();
    ensure!(gauge.units() > 2, NoEstimate, [
        format!("holding units out needs at least three, and there {}", if gauge.units() == 1 { "is one" } else { "are two" });
        "add units, or cut a long recording into samples with ", crate::Part::setting("window")
    ]);
    let (dealing, mut rows) = (gauge.deal(SETS).await?, Vec::new());
    for candidate in candidates(&fitting.options, fitting.axes().shape().cells()) {
        rows.push(match held_out(fitting, &candidate, &dealing).await {
            Err(Error::NoEstimate(problem) | Error::Memory(problem)) => {
                (candidate.name, Err(fitting.job.say(&problem)))
            }
            sets => (candidate.name, Ok(sets?)),
        });
    }
    let level =
        |sets: &Result<Vec<Likelihood>, _>| sets.as_ref().map_or(f64::NEG_INFINITY, |sets| ratio(sets).0);
    rows.sort_by(|a, b| level(&b.1).total_cmp(&level(&a.1)));
    let best = rows[0].1.clone().map_err(|problem| Error::NoEstimate(problem.into()))?;
    let figures = |sets: Vec<Likelihood>| {
        let losses = best.iter().zip(&sets).map(|(best, own)| Likelihood { log: best.log - own.log, ..*own });
        let ((log_likelihood, standard_error), (loss, loss_error)) =
            (ratio(&sets), ratio(&losses.collect_vec()));
        HeldOut { log_likelihood, standard_error, loss, loss_error }
    };
    let predictions =
        rows.into_iter().map(|(name, sets)| Prediction { method: name.into(), held_out: sets.map(figures) });
    Ok(Outcome::Predictions(predictions.collect()))
}

/// The log-likelihood per cell of independent sets, and its standard error.
fn ratio(sets: &[Likelihood]) -> (f64, f64) {
    let (cells, count) = (sets.iter().map(|set| set.cells).sum::<f64>(), sets.len() as f64);
    let mean = sets.iter().map(|set| set.log).sum::<f64>() / cells;
    let squares: f64 = sets.iter().map(|set| (set.log - mean * set.cells).powi(2)).sum();
    (mean, (squares * count / (count - 1.0)).sqrt() / cells)
}

/// The likelihood of each set of units under the model of the other folds.
async fn held_out(fitting: &Fitting, candidate: &Candidate, dealing: &Dealing) -> Result<Vec<Likelihood>> {
    let mut sets = Vec::new();
    for fold in 0..FOLDS.min(dealing.folds) {
        let without = (fold..dealing.folds).step_by(FOLDS).collect_vec();
        let view = View { dealing: dealing.clone(), without: without.clone(), is_flat: candidate.is_flat };
        let model = Arc::new(fit(fitting, candidate, view).await?);
        ensure!(
            model.has_full_rank(),
            NoEstimate,
            "its model lies in a subspace, so its likelihood compares with no other"
        );
        let others = (0..dealing.folds).filter(|set| !without.contains(set)).collect();
        let scans = fitting.scans.viewing(View { dealing: dealing.clone(), without: others, is_flat: false });
        let request = SplitRequest::new::<LikelihoodPass>(dealing.clone(), [(0, LikelihoodRequest(model))]);
        sets.extend(
            scans
                .run::<Split>(fitting.axes(), request)
                .await?
                .states::<LikelihoodPass>()?
                .into_iter()
                .flatten()
                .flatten(),
        );
    }
    Ok(sets)
}

async fn fit(
    fitting: &Fitting,
    Candidate { method, options, is_flat, .. }: &Candidate,
    view: View,
) -> Result<Model> {
    let (estimate, scans) = (method.with(options, &fitting.job), fitting.scans.viewing(view));
    let axes = if *is_flat { fitting.axes().shape().flattened().into() } else { fitting.axes().clone() };
    let first = scans.accumulate(estimate.first_pass(&axes, None, None)?).await?;
    let Some((mut inner, Steps::Model(kind, steps))) =
        Fitting::new(&estimate, Some(first), &Gaps::default(), None).zip(Some(method.estimator().steps))
    else {
        bail!(Input, "{method} gives no model");
    };
    (inner.scans, inner.wants_errors) = (scans, false);
    let solution = steps(&mut inner).await?;
    inner.conclude(kind, Ok(solution))?.model.map_err(|problem| Error::NoEstimate(problem.into()))
}
