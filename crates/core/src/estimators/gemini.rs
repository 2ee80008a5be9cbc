//! `gemini`, after Zhou's "Gemini: graph estimation with matrix variate normal instances".

use super::{Estimator, Fitting, Method, ModelArgument, Reads, Steps};
use crate::linalg::{self, Matrix};
use crate::options::table::{EDGES, LABELS, MAX_ITERATIONS, MEAN, MISSING, RHO, TOL};
use crate::solvers::sparse::{self, Family};
use crate::{Fit, Grams, Job, Kind, Model, Options, Part, Result, message};
use itertools::Itertools;

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "gemini",
    summary: "A sparse product model from one scan",
    description: "It runs the graphical lasso on the correlations of each mode Gram. `rho` is on the correlation scale.",
    example: "SELECT gemini(x) AS model FROM trials",
    options: &[&RHO, &EDGES, &TOL, &MAX_ITERATIONS, &MEAN, &MISSING, &LABELS],
    model: ModelArgument::None,
    reads: Reads::Grams,
    bytes: sparse::solver_bytes,
    steps: Steps::Model(Kind::Product, |fitting| Box::pin(async { fit(fitting) })),
};

/// Fits a sparse product model to the correlations of each mode Gram.
pub fn gemini(grams: &Grams, options: &Options, job: &Job) -> Result<Fit> {
    Method::Gemini.with(options, job).of_grams(grams)?.into_fit()
}

fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    let grams = fitting.grams_for_a_model()?;
    let independence = independence(&grams);
    let family = Family::of_correlations(&grams.axes, grams.n, &grams.grams, &independence)?;
    let (mut choice, solved) = family.choose(&fitting.options, &fitting.job)?;
    let swamped = |(&rho, &share): (&f64, &f64)| rho >= 1.0 && share < 0.5;
    if !choice.path.is_empty() && choice.rho.iter().zip(&independence).any(swamped) {
        choice.note = Some(message![
            "the modes are so correlated that the lasso cannot tell the edges of one from the effect of the others";
            "use ", Part::Estimator("tlasso".into()), ", which whitens them"
        ]);
    }
    fitting.record(choice);
    fitting.fit.iterations = solved.iterations as u64;
    let restore = |(factor, gram): (&Matrix, &Matrix)| {
        let scales = linalg::diagonal(gram).iter().map(|v| (grams.variance() / v).sqrt()).collect_vec();
        linalg::scaled(factor, &scales)
    };
    let factors = solved.factors().zip(&grams.grams).map(restore).collect();
    let model = Model::new(Kind::Product, grams.axes.clone(), grams.fitted_mean(), factors)?;
    Ok((model.with_variance(grams.variance())?, solved.residual()))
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
