//! `teralasso_path`.

use super::{Estimator, Fitting, Keys, Method, ModelArgument, Reads, Steps};
use crate::options::table::{LABELS, MEAN, MISSING, MISSING_VALUE, TOL};
use crate::solvers::sparse::{self, Choice, Family, Solved};
use crate::{Fit, Grams, Job, Kind, Options, PathPoint, Penalty, Result};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "teralasso_path",
    summary: "The sparse Kronecker-sum model at each penalty on the lasso's path",
    description: "It gives a list of `{rho, edges, score, model}`, from the empty graph on. The score is a BIC, so \
                  lower is better.",
    example: "SELECT p['edges'], p['score'] FROM (SELECT unnest(teralasso_path(x)) AS p FROM trials)",
    options: &[&TOL, &MEAN, &MISSING, &MISSING_VALUE, &LABELS],
    keys: Keys::None,
    model: ModelArgument::None,
    reads: Reads::Grams,
    bytes: sparse::solver_bytes,
    steps: Steps::Path(Kind::Sum, fits),
};

/// Fits the sparse Kronecker-sum model at each penalty of the path, from the empty graph on.
///
/// Each fit has its own point as its `path`. If there is no estimate, the one fit has the problem.
pub fn teralasso_path(grams: &Grams, options: &Options, job: &Job) -> Result<Vec<Fit>> {
    Ok(Method::TeraLassoPath.with(options, job).of_grams(grams)?.into_fits())
}

fn fits(fitting: &mut Fitting) -> Result<Vec<Fit>> {
    (fitting.fit.method, fitting.fit.penalty) = (Method::TeraLasso.name().into(), Some(Penalty::Lasso));
    let (grams, tol, job) = (fitting.grams_for_a_model()?, fitting.options.tol, fitting.job.clone());
    let mut fits = Vec::new();
    let mut keep = |point: &PathPoint, solved: &Solved| {
        fitting.record(Choice {
            effects: None,
            rho: point.rho.clone(),
            path: vec![point.clone()],
            note: None,
        });
        let solution = super::teralasso::sum_model(fitting, &grams, &solved.estimate());
        fitting.conclude(Kind::Sum, solution).map(|fit| fits.push(fit))
    };
    Family::of_sum(&grams, Penalty::Lasso)?.walk(tol, Some(&mut keep), &job)?;
    Ok(fits)
}
