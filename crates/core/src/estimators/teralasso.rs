//! `teralasso`.

use super::{Estimator, Fitting, Method, ModelArgument, Reads, Steps};
use crate::options::table::{EDGES, LABELS, MAX_ITERATIONS, MEAN, MISSING, PENALTY, RHO, TOL};
use crate::solvers::graph;
use crate::solvers::sparse::{self, Factors, Family};
use crate::{Fit, Grams, Job, Kind, Model, Options, Penalty, Result};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "teralasso",
    summary: "The sparse Kronecker-sum model",
    description: "It needs only the mode Grams. `rho` is in the units of the samples' variance.",
    example: "SELECT teralasso(x, {edges: [5, 7]}) AS model FROM trials",
    options: &[&PENALTY, &RHO, &EDGES, &TOL, &MAX_ITERATIONS, &MEAN, &MISSING, &LABELS],
    model: ModelArgument::None,
    reads: Reads::Grams,
    bytes: sparse::solver_bytes,
    steps: Steps::Model(Kind::Sum, |fitting| Box::pin(async { fit(fitting) })),
};

/// Fits the sparse Kronecker-sum model to mode Grams.
pub fn teralasso(grams: &Grams, options: &Options, job: &Job) -> Result<Fit> {
    Method::TeraLasso.with(options, job).of_grams(grams)?.into_fit()
}

fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    fitting.fit.penalty = Some(fitting.options.penalty());
    let (grams, options, job) = (fitting.grams_for_a_model()?, &fitting.options, &fitting.job);
    let (choice, solved) = match options.penalty() {
        Penalty::Count => graph::search_sum(&grams, options, job)?,
        penalty => Family::of_sum(&grams, penalty)?.choose(options, job)?,
    };
    fitting.record(choice);
    sum_model(fitting, &grams, &solved)
}

/// The model of a solution, in the units of the samples, and its residual.
pub(super) fn sum_model(fitting: &mut Fitting, grams: &Grams, solved: &Factors) -> Result<(Model, f64)> {
    let factors =
        solved.factors.iter().map(|factor| faer::Scale(grams.variance().recip()) * factor).collect();
    fitting.fit.iterations = solved.iterations as u64;
    Ok((Model::new(Kind::Sum, grams.axes.clone(), grams.fitted_mean(), factors)?, solved.residual))
}
