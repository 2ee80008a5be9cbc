//! `tlasso`.

use super::{Estimator, Fitting, Method, ModelArgument, Reads, Steps};
use crate::options::table::{
    EDGES, LABELS, MAX_ITERATIONS, MEAN, MISSING, MISSING_VALUE, PENALTY, RHO, TAILS, TOL, TRANSFORM,
};
use crate::solvers::em::Product;
use crate::solvers::flip_flop::{Demand, FlipFlop};
use crate::solvers::tlasso::Expecting;
use crate::solvers::{self, sparse};
use crate::{Fit, Job, Kind, Model, Options, Result, Samples};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "tlasso",
    summary: "A sparse product model that whitens the other modes",
    description: "It estimates each mode's graph from its correlations with the other modes whitened, in turn, until \
                  nothing moves. `rho` is on the correlation scale.",
    example: "SELECT tlasso(x) AS model FROM trials",
    options: &[
        &PENALTY,
        &RHO,
        &EDGES,
        &TOL,
        &MAX_ITERATIONS,
        &MEAN,
        &MISSING,
        &MISSING_VALUE,
        &TAILS,
        &TRANSFORM,
        &LABELS,
    ],
    model: ModelArgument::None,
    reads: Reads::Samples,
    bytes: sparse::solver_bytes,
    steps: Steps::Model(Kind::Product, |fitting| Box::pin(fit(fitting))),
};

/// Fits Tlasso to samples that are in memory.
pub fn tlasso(samples: &Samples, options: &Options) -> Result<Fit> {
    Method::Tlasso.with(options, &Job::default()).of_samples(samples)?.into_fit()
}

async fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    fitting.fit.penalty = Some(fitting.options.penalty());
    if let Some(samples) = fitting.survey().await? {
        let mut rule = Product(Expecting::new(&fitting.options));
        if let Some(solution) = fitting.maximise(&mut rule, &samples, None).await? {
            fitting.record(rule.0.choice);
            return Ok(solution);
        }
    }
    let sampled = fitting.samples()?;
    let Fitting { options, job, scans, fit, .. } = fitting;
    let mut solver = FlipFlop::new(&sampled, options, scans, job, Demand::Sparse)?;
    let (mut iterate, choice) = solvers::tlasso::solve(&mut solver, &sampled, options, job).await?;
    fit.iterations = iterate.steps() as u64;
    let solution = solver.finish(&mut iterate).await?;
    fitting.record(choice);
    Ok(solution)
}
