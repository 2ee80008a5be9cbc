//! `tlasso`.

use super::{Estimator, Fitting, Keys, Method, ModelArgument, Reads, Steps};
use crate::solvers::em::{Product, Surveyed};
use crate::solvers::flip_flop::{Demand, FlipFlop};
use crate::solvers::sparse::Choice;
use crate::solvers::tlasso::{Expecting, MEASURED_WHOLE};
use crate::solvers::{self, sparse};
use crate::{Fit, Job, Kind, Model, Options, Result, Samples};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "tlasso",
    summary: "A sparse product model that whitens the other modes",
    description: "It estimates each mode's graph from its correlations with the other modes whitened, in turn, until \
                  nothing moves. `rho` is on the correlation scale.",
    example: "SELECT tlasso(x) AS model FROM trials",
    options: super::teralasso::OPTIONS,
    keys: Keys::Unit,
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
    let found = match fitting.survey().await? {
        Some(samples) => by_expectations(fitting, &samples).await?,
        None => None,
    };
    let ((model, residual), mut choice) = match found {
        Some(found) => found,
        None => plainly(fitting).await?,
    };
    fitting.measure_errors(&model, choice.effects.take()).await?;
    fitting.record(choice);
    fitting.check_variance(&model)?;
    Ok((model, residual))
}

async fn plainly(fitting: &mut Fitting) -> Result<((Model, f64), Choice)> {
    let (sampled, gauge) = (fitting.samples()?, fitting.gauge());
    let Fitting { options, job, scans, fit, .. } = fitting;
    let mut solver = FlipFlop::new(&sampled, options, scans, job, Demand::Sparse)?;
    let (mut iterate, choice) = solvers::tlasso::solve(&mut solver, &sampled, options, &gauge).await?;
    fit.iterations = iterate.steps() as u64;
    Ok((solver.finish(&mut iterate).await?, choice))
}

/// The worth of the samples depends on their weights, so the graph is chosen again once it is known.
async fn by_expectations(
    fitting: &mut Fitting,
    samples: &Surveyed,
) -> Result<Option<((Model, f64), Choice)>> {
    let mut known = None;
    loop {
        let mut rule = Product(Expecting::new(&fitting.options));
        let Some(solution) = fitting.maximise(&mut rule, samples, None).await? else { return Ok(None) };
        if known.is_none() && fitting.options.chooses_by_count() {
            known = fitting.gauge().effects(&solution.0, MEASURED_WHOLE).await?;
            if known.as_ref().is_some_and(|effects| fitting.count_at(effects)) {
                continue;
            }
        }
        return Ok(Some((solution, Choice { effects: known, ..rule.0.choice })));
    }
}
