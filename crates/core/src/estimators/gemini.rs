//! `gemini`, after Zhou's "Gemini: graph estimation with matrix variate normal instances".

use super::{Estimator, Fitting, Keys, Method, ModelArgument, Reads, Steps};
use crate::linalg::{self, Matrix};
use crate::options::table::{
    EDGES, LABELS, MAX_ITERATIONS, MEAN, MISSING, MISSING_VALUE, PENALTY, RHO, TOL, TRANSFORM,
};
use crate::solvers::graph;
use crate::solvers::sparse::{self, Family};
use crate::{Fit, Grams, Job, Kind, Model, Options, Penalty, Result};
use itertools::Itertools;

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "gemini",
    summary: "A sparse product model from one scan",
    description: "It estimates each mode's graph from the correlations of its Gram. `rho` is on the correlation scale.",
    example: "SELECT gemini(x) AS model FROM trials",
    options: &[
        &PENALTY,
        &RHO,
        &EDGES,
        &TOL,
        &MAX_ITERATIONS,
        &MEAN,
        &MISSING,
        &MISSING_VALUE,
        &TRANSFORM,
        &LABELS,
    ],
    keys: Keys::Unit,
    model: ModelArgument::None,
    reads: Reads::Grams,
    bytes: sparse::solver_bytes,
    steps: Steps::Model(Kind::Product, |fitting| Box::pin(fit(fitting))),
};

/// Fits a sparse product model to the correlations of each mode Gram.
pub fn gemini(grams: &Grams, options: &Options, job: &Job) -> Result<Fit> {
    Method::Gemini.with(options, job).of_grams(grams)?.into_fit()
}

async fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    fitting.fit.penalty = Some(fitting.options.penalty());
    fitting.survey().await?;
    let grams = fitting.grams_for_a_model()?;
    fitting.weigh_units(&grams).await?;
    let (options, job) = (&fitting.options, &fitting.job);
    let (choice, solved) = match options.penalty() {
        Penalty::Count => graph::separately(&grams, options, job)?,
        penalty => Family::of_correlations(
            &grams.axes,
            grams.n,
            &grams.grams,
            &graph::independence(&grams),
            penalty,
        )?
        .choose(options, job)?,
    };
    fitting.record(choice);
    fitting.fit.iterations = solved.iterations as u64;
    let restore = |(factor, gram): (&Matrix, &Matrix)| {
        let scales = linalg::diagonal(gram).iter().map(|v| (grams.variance() / v).sqrt()).collect_vec();
        linalg::scaled(factor, &scales)
    };
    let factors = solved.factors.iter().zip(&grams.grams).map(restore).collect();
    let model = Model::new(Kind::Product, grams.axes.clone(), grams.fitted_mean(), factors)?;
    Ok((model.with_variance(grams.variance())?, solved.residual))
}
