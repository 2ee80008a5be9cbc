//! `teralasso`.

use super::{Estimator, Fitting, Method, ModelArgument, Reads, Steps};
use crate::options::table::{EDGES, LABELS, MAX_ITERATIONS, MEAN, MISSING, RHO, TOL};
use crate::solvers::sparse::{self, Family, Solved};
use crate::{Fit, Grams, Job, Kind, Model, Options, Result};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "teralasso",
    summary: "The sparse Kronecker-sum model",
    description: "Without `rho` or `edges` it chooses the penalty on a path. `rho` is in the units of the samples' \
                  variance.",
    example: "SELECT teralasso(x, {edges: [5, 7]}) AS model FROM trials",
    options: &[&RHO, &EDGES, &TOL, &MAX_ITERATIONS, &MEAN, &MISSING, &LABELS],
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
    let grams = fitting.grams_for_a_model()?;
    let (choice, solved) = Family::of_sum(&grams)?.choose(&fitting.options, &fitting.job)?;
    fitting.record(choice);
    sum_model(fitting, &grams, &solved)
}

/// The model of a solution, in the units of the samples, and its residual.
pub(super) fn sum_model(fitting: &mut Fitting, grams: &Grams, solved: &Solved) -> Result<(Model, f64)> {
    let factors = solved.factors().map(|factor| faer::Scale(grams.variance().recip()) * factor).collect();
    fitting.fit.iterations = solved.iterations as u64;
    Ok((Model::new(Kind::Sum, grams.axes.clone(), grams.fitted_mean(), factors)?, solved.residual()))
}
