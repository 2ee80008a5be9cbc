//! `flip_flop`.

use std::borrow::Cow;

use super::{Estimator, Fitting, Keys, Method, ModelArgument, Reads, Steps};
use crate::options::Tuned;
use crate::options::table::{
    LABELS, MAX_ITERATIONS, MEAN, MISSING, MISSING_VALUE, SHRINKAGE, TAILS, TOL, TRANSFORM, UPDATES,
};
use crate::reference::mode_without_sum;
use crate::solvers::em::{Dense, Product, Surveyed};
use crate::solvers::flip_flop::{Demand, FlipFlop, Sampled, choose_shrinkage, is_enough, solver_bytes};
use crate::{
    Centring, Error, Fit, Job, Kind, Matrix, Model, OptionSpec, Options, Part, Result, Samples, bail, message,
};

pub(super) const OPTIONS: &[&OptionSpec] = &[
    &SHRINKAGE,
    &UPDATES,
    &TOL,
    &MAX_ITERATIONS,
    &MEAN,
    &MISSING,
    &MISSING_VALUE,
    &TAILS,
    &TRANSFORM,
    &LABELS,
];

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "flip_flop",
    summary: "The maximum-likelihood product model",
    description: "This is the tensor normal model, for a table of any size. A mode of lower rank is fitted in its \
                  subspace. `start` is an earlier product model to \
                  iterate from.",
    example: "SELECT site, flip_flop(x, {shrinkage: 0.1}) AS model FROM trials GROUP BY site",
    options: OPTIONS,
    keys: Keys::Unit,
    model: ModelArgument::Start,
    reads: Reads::Samples,
    bytes: solver_bytes,
    steps: Steps::Model(Kind::Product, |fitting| Box::pin(fit_with_errors(fitting))),
};

/// Fits the maximum-likelihood product model to samples that are in memory.
pub fn flip_flop(samples: &Samples, options: &Options) -> Result<Fit> {
    Method::FlipFlop.with(options, &Job::default()).of_samples(samples)?.into_fit()
}

async fn fit_with_errors(fitting: &mut Fitting) -> Result<(Model, f64)> {
    let (model, residual) = fit(fitting).await?;
    fitting.measure_errors(&model, None).await?;
    note_few_samples(fitting, &model);
    Ok((model, residual))
}

pub(super) async fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    let asked = fitting.options.shrinkage;
    fitting.fit.shrinkage = if let Tuned::Given(weight) = asked { Some(weight) } else { None };
    let start = fitting
        .start
        .as_ref()
        .map(|start| start.aligned_to(fitting.axes()).map(Cow::into_owned))
        .transpose()?;
    let start = start.filter(Model::has_full_rank);
    let roots =
        start.as_ref().map(|start| start.whitener().map(|whitener| whitener.roots().to_vec())).transpose()?;
    let solution = match fitting.survey().await? {
        Some(samples) => by_expectations(fitting, samples, start).await?,
        None => None,
    };
    let (model, residual) = match solution {
        Some(solution) => solution,
        None => plainly(fitting, roots).await?,
    };
    fitting.check_variance(&model)?;
    Ok((model, residual))
}

async fn plainly(fitting: &mut Fitting, start: Option<Vec<Matrix>>) -> Result<(Model, f64)> {
    let sampled = fitting.samples()?;
    if fitting.options.shrinkage == Tuned::Auto {
        if let Some(within) = instead_of_shrinkage(fitting, &sampled).await? {
            match solve(fitting, &within, None).await {
                Err(Error::NoEstimate(_)) => {}
                solution => return solution,
            }
        }
        let Sampled { axes, centring, kept, n, .. } = &sampled;
        fitting.fit.shrinkage = Some(choose_shrinkage(axes, centring, &kept.batches, *n, &fitting.job)?);
    }
    match solve(fitting, &sampled, start).await {
        Err(fault @ Error::NoEstimate(_)) => {
            let within = solver(fitting, &sampled)?.in_subspace().await?;
            solve(fitting, &within.ok_or(fault)?, None).await
        }
        solution => solution,
    }
}

/// The samples in their subspace, if they have one and are enough for it. The least shrinkage would predict them best, and
/// would turn each empty direction into edges of −1.
async fn instead_of_shrinkage(fitting: &mut Fitting, sampled: &Sampled) -> Result<Option<Sampled>> {
    fitting.fit.shrinkage = Some(0.0);
    let within = async {
        match solver(fitting, sampled)?.check().await {
            Err(Error::NoEstimate(_)) => solver(fitting, sampled)?.in_subspace().await,
            checked => checked.map(|()| None),
        }
    };
    let within = match within.await {
        Err(Error::NoEstimate(_)) => None,
        within => within?,
    };
    fitting.fit.shrinkage = within.as_ref().map(|_| 0.0);
    Ok(within)
}

fn solver<'a>(fitting: &'a Fitting, sampled: &'a Sampled) -> Result<FlipFlop<'a>> {
    let demand = Demand::Dense { shrinkage: fitting.fit.shrinkage.unwrap_or(1.0) };
    FlipFlop::new(sampled, &fitting.options, &fitting.scans, &fitting.job, demand)
}

async fn by_expectations(
    fitting: &mut Fitting,
    mut samples: Surveyed,
    mut start: Option<Model>,
) -> Result<Option<(Model, f64)>> {
    let (filled, mut asked) = (Sampled::of_survey(&samples)?, fitting.options.shrinkage);
    if samples.missing_cells == 0 {
        if asked == Tuned::Auto && instead_of_shrinkage(fitting, &filled).await?.is_some() {
            asked = Tuned::Given(0.0);
        }
    } else if let (Tuned::Auto | Tuned::Given(0.0), Some(mode)) = (asked, mode_without_sum(&samples.kept)) {
        bail!(NoEstimate, [
            "the indices of ", samples.axes.mode(mode), " add up to zero, as after an average reference, and such samples cannot have gaps";
            "fit the samples as they were before the reference, or use ", Part::set("missing", "drop")
        ]);
    }
    let checked = solver(fitting, &filled)?.check().await;
    // A share of the samples that is too small says nothing of their rank.
    let is_telling = samples.scans.is_held() || is_enough(samples.axes.shape(), filled.kept.n as u64);
    if let Some(fault) = checked.err().filter(|_| is_telling) {
        let within = solver(fitting, &filled)?.in_subspace().await?.filter(|_| samples.missing_cells == 0);
        let Sampled { axes, centring, variances, kept, subspace, .. } = within.ok_or(fault)?;
        let mean = vec![0.0; if centring == Centring::Cell { axes.shape().cells() } else { 1 }];
        let scans = if samples.scans.is_held() {
            samples.scans.holding(&kept.batches, &fitting.job)
        } else {
            samples.scans
        };
        let (kept, subspace) = (kept.batches, subspace.as_deref().cloned());
        (samples, start) =
            (Surveyed { axes, centring, mean, variances, kept, scans, subspace, ..samples }, None);
    }
    drop(filled);
    let mut rule = Product(Dense::new(asked));
    let solution = fitting.maximise(&mut rule, &samples, start).await?;
    fitting.fit.shrinkage = Some(rule.0.shrinkage);
    Ok(solution)
}

async fn solve(fitting: &mut Fitting, sampled: &Sampled, start: Option<Vec<Matrix>>) -> Result<(Model, f64)> {
    let mut solver = solver(fitting, sampled)?;
    let mut iterate = solver.begin(solver.inverse(), start).await?;
    solver.converge(&mut iterate, fitting.options.tol).await?;
    let steps = iterate.steps() as u64;
    let solution = solver.finish(&mut iterate).await;
    fitting.fit.iterations = steps;
    solution
}

/// Notes the factors whose eigenvalues are expected to be off by a factor of two or more.
fn note_few_samples(fitting: &mut Fitting, model: &Model) {
    let ranks = model.ranks();
    for (mode, error) in fitting.fit.expected_errors_at(&ranks).into_iter().flatten().enumerate() {
        // The logarithms of the errors fill a semicircle, whose edge is twice their root mean square.
        let thompson = 2.0 * error * (2.0 / ranks[mode] as f64).sqrt();
        if thompson >= std::f64::consts::LN_2 {
            let shrink = message![Part::set("shrinkage", "auto"), " or "];
            let note = message![
                "the samples are too few for the factor of ", fitting.axes().mode(mode),
                ": expect it to be off by a factor of two or more in some directions";
                "add samples, or use "
            ];
            let note = if model.has_full_rank() { note.or(shrink) } else { note };
            fitting.note(&note.or(message![Part::Estimator("tlasso".into())]));
        }
    }
}
