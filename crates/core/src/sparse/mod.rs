//! The sparse estimators that need only mode Grams: TeraLasso and Gemini.

mod family;
mod penalty;

use itertools::Itertools;

use self::family::Solved;
pub(crate) use self::family::{Family, unit_penalties};
pub(crate) use self::penalty::{Choice, near, reachable};
use crate::linalg::{self, Matrix};
use crate::{Fit, Grams, Job, Kind, Method, Model, Options, Result, Shape};

const SWAMPED: &str = "the modes are so correlated that gemini cannot tell the edges of one from the effect of the \
                       others; use tlasso, which whitens them";

/// The memory that the sparse estimators need for a shape.
pub fn sparse_solver_bytes(shape: &Shape) -> usize {
    crate::teralasso::solver_bytes(shape)
}

/// Fits the sparse Kronecker-sum model to mode Grams.
pub fn teralasso(grams: &Grams, options: &Options, job: &Job) -> Result<Fit> {
    estimate(Method::TeraLasso, grams, options, job, || {
        let (choice, solved) = Family::of_sum(grams)?.choose(options, job)?;
        Ok((choice, sum_model(grams, &solved)?, solved))
    })
}

/// Fits the sparse Kronecker-sum model at each penalty of the path, from the empty graph on.
///
/// Each fit has its own point as its `path`. If there is no estimate, the one fit has the problem.
pub fn teralasso_path(grams: &Grams, options: &Options, job: &Job) -> Result<Vec<Fit>> {
    let mut fits = Vec::new();
    let chosen = estimate(Method::TeraLasso, grams, options, job, || {
        let mut keep = |point: &crate::PathPoint, solved: &Solved| {
            let choice = Choice { rho: point.rho.clone(), path: vec![point.clone()], note: None };
            let outcome = Ok((choice, sum_model(grams, solved)?, solved.summary()));
            conclude(begin(Method::TeraLasso, grams, options)?, outcome, options).map(|fit| fits.push(fit))
        };
        let (choice, solved) = Family::of_sum(grams)?.walk(options.tol, Some(&mut keep), job)?;
        Ok((choice, sum_model(grams, &solved)?, solved))
    })?;
    Ok(if chosen.model.is_ok() { fits } else { vec![chosen] })
}

/// Fits a sparse product model by the graphical lasso on the correlations of each mode Gram.
pub fn gemini(grams: &Grams, options: &Options, job: &Job) -> Result<Fit> {
    estimate(Method::Gemini, grams, options, job, || {
        let independence = independence(grams);
        let family = Family::of_correlations(&grams.axes, grams.n, &grams.grams, &independence)?;
        let (mut choice, solved) = family.choose(options, job)?;
        let swamped = |(&rho, &share): (&f64, &f64)| rho >= 1.0 && share < 0.5;
        if !choice.path.is_empty() && choice.rho.iter().zip(&independence).any(swamped) {
            choice.note = Some(SWAMPED.into());
        }
        let restore = |(factor, gram): (&Matrix, &Matrix)| {
            let scales = linalg::diagonal(gram).iter().map(|v| (grams.variance() / v).sqrt()).collect_vec();
            linalg::scaled(factor, &scales)
        };
        let factors = solved.factors().zip(&grams.grams).map(restore).collect();
        let model = Model::new(Kind::Product, grams.axes.clone(), grams.fitted_mean(), factors)?;
        Ok((choice, model.with_variance(grams.variance())?, solved))
    })
}

/// For each mode, what share of its fibres are worth an independent one, given the correlations of the others.
fn independence(grams: &Grams) -> Vec<f64> {
    let shape = grams.shape();
    let inflation = |(mode, gram): (usize, &Matrix)| {
        let (d, fibres) = (gram.nrows() as f64, grams.n as f64 * shape.fibres(mode) as f64);
        // Sampling alone adds about d / fibres to this ratio.
        ((gram.norm_l2() / grams.variance()).powi(2) / d - d / fibres).max(1.0)
    };
    let inflations = grams.grams.iter().enumerate().map(inflation).collect_vec();
    inflations.iter().map(|own| own / inflations.iter().product::<f64>()).collect()
}

fn sum_model(grams: &Grams, solved: &Solved) -> Result<Model> {
    let factors = solved.factors().map(|factor| faer::Scale(grams.variance().recip()) * factor).collect();
    Model::new(Kind::Sum, grams.axes.clone(), grams.fitted_mean(), factors)
}

fn estimate(
    method: Method,
    grams: &Grams,
    options: &Options,
    job: &Job,
    solve: impl FnOnce() -> Result<(Choice, Model, Solved)>,
) -> Result<Fit> {
    let fit = begin(method, grams, options)?;
    let _lease =
        job.require(sparse_solver_bytes(grams.shape()), || format!("{method} on shape {}", grams.shape()))?;
    conclude(fit, solve().map(|(choice, model, solved)| (choice, model, solved.summary())), options)
}

fn begin(method: Method, grams: &Grams, options: &Options) -> Result<Fit> {
    options.check(grams.shape())?;
    let mut fit = Fit::begin(method, grams.axes.clone(), grams.n, grams.dropped, grams.centring.clone());
    fit.note_index_means(&grams.centred_index_means(), grams.variance());
    Ok(fit)
}

fn conclude(mut fit: Fit, outcome: Result<(Choice, Model, (f64, usize))>, options: &Options) -> Result<Fit> {
    let outcome = outcome.map(|(choice, model, (residual, iterations))| {
        choice.record(&mut fit);
        fit.iterations = iterations as u64;
        (model, residual)
    });
    fit.end(outcome, options.tol)
}
