//! `flip_flop`.

use super::{Estimator, Fitting, Method, ModelArgument, Reads, Steps};
use crate::options::table::{LABELS, MAX_ITERATIONS, MEAN, MISSING, SHRINKAGE, TOL, UPDATES};
use crate::solvers::flip_flop::{FlipFlop, Sampled, solver_bytes};
use crate::{Error, Fit, Job, Kind, Matrix, Model, Options, Part, Result, Samples, message};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "flip_flop",
    summary: "The maximum-likelihood product model",
    description: "This is the tensor normal model, for a table of any size. A mode of lower rank is fitted in its \
                  subspace. `start` is an earlier product model to \
                  iterate from.",
    example: "SELECT site, flip_flop(x, {shrinkage: 0.1}) AS model FROM trials GROUP BY site",
    options: &[&SHRINKAGE, &UPDATES, &TOL, &MAX_ITERATIONS, &MEAN, &MISSING, &LABELS],
    model: ModelArgument::Start,
    reads: Reads::Samples,
    bytes: solver_bytes,
    steps: Steps::Model(Kind::Product, |fitting| Box::pin(fit(fitting))),
};

/// Fits the maximum-likelihood product model to samples that are in memory.
pub fn flip_flop(samples: &Samples, options: &Options) -> Result<Fit> {
    Method::FlipFlop.with(options, &Job::default()).of_samples(samples)?.into_fit()
}

async fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    fitting.fit.shrinkage = Some(fitting.options.shrinkage);
    let sampled = fitting.samples()?;
    let start = fitting.start.as_ref().map(|start| start.aligned_to(&sampled.axes)).transpose()?;
    let start = start.filter(|start| start.has_full_rank()).map(|start| start.whitener()).transpose()?;
    let mut solution = solve(fitting, &sampled, start.map(|whitener| whitener.roots().to_vec())).await;
    if let Err(Error::NoEstimate(_)) = solution {
        let solver = FlipFlop::new(&sampled, &fitting.options, &fitting.scans, &fitting.job, true)?;
        if let Some(within) = solver.in_subspace().await? {
            solution = solve(fitting, &within, None).await;
        }
    }
    let (model, residual) = solution?;
    note_few_samples(fitting, &model);
    Ok((model, residual))
}

async fn solve(fitting: &mut Fitting, sampled: &Sampled, start: Option<Vec<Matrix>>) -> Result<(Model, f64)> {
    let Fitting { options, job, scans, fit, .. } = fitting;
    let mut solver = FlipFlop::new(sampled, options, scans, job, true)?;
    let mut iterate = solver.begin(solver.inverse(), start).await?;
    solver.converge(&mut iterate, options.tol).await?;
    fit.iterations = iterate.steps() as u64;
    solver.finish(&mut iterate).await
}

/// Notes the factors whose eigenvalues are expected to be off by a factor of two or more.
fn note_few_samples(fitting: &mut Fitting, model: &Model) {
    let ranks = model.ranks();
    for (mode, error) in fitting.fit.expected_errors_at(&ranks).into_iter().flatten().enumerate() {
        // The logarithms of the errors fill a semicircle, whose edge is twice their root mean square.
        let thompson = 2.0 * error * (2.0 / ranks[mode] as f64).sqrt();
        if thompson >= std::f64::consts::LN_2 {
            fitting.note(&message![
                "the samples are too few for the factor of ", fitting.axes().mode(mode),
                ": expect it to be off by a factor of two or more in some directions";
                "add samples, set ", Part::setting("shrinkage"), ", or use a sparse method"
            ]);
        }
    }
}
