//! `teralasso`.

use itertools::Itertools;

use super::{Estimator, Fitting, Keys, Method, ModelArgument, Reads, Steps};
use crate::options::Sparsity;
use crate::options::table::{
    EDGES, LABELS, MAX_ITERATIONS, MEAN, MISSING, MISSING_VALUE, PENALTY, RHO, TAILS, TOL, TRANSFORM,
};
use crate::solvers::em::Sum;
use crate::solvers::sparse::{self, Factors};
use crate::{Centring, Fit, Grams, Job, Kind, Model, Options, Part, Result, grid, linalg, message};

/// Those of every sparse estimator that takes `tails`.
pub(super) const OPTIONS: &[&crate::OptionSpec] = &[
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
];

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "teralasso",
    summary: "The sparse Kronecker-sum model",
    description: "It needs only the mode Grams, unless it has to standardise indices in mixed units. `rho` is in the units of \
                  the samples' variance.",
    example: "SELECT teralasso(x, {edges: [5, 7]}) AS model FROM trials",
    options: OPTIONS,
    keys: Keys::Unit,
    model: ModelArgument::None,
    reads: Reads::Grams,
    bytes: sparse::solver_bytes,
    steps: Steps::Model(Kind::Sum, |fitting| Box::pin(fit(fitting))),
};

/// Fits the sparse Kronecker-sum model to mode Grams.
pub fn teralasso(grams: &Grams, options: &Options, job: &Job) -> Result<Fit> {
    Method::TeraLasso.with(options, job).of_grams(grams)?.into_fit()
}

async fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    fitting.fit.penalty = Some(fitting.options.penalty());
    let mut samples = fitting.survey().await?;
    let mut grams = samples.is_none().then(|| fitting.grams_for_a_model()).transpose()?;
    let variances = |mode: usize| match (&samples, &grams) {
        (Some(samples), _) => grid::index_means(samples.axes.shape(), &samples.variances, mode),
        (_, grams) => grams.iter().flat_map(|grams| linalg::diagonal(&grams.grams[mode])).collect(),
    };
    if has_mixed_units(fitting, (0..fitting.axes().shape().order()).map(variances).collect()) {
        (samples, grams) = (fitting.standardize().await?, None);
    }
    if let Some(samples) = samples {
        let mut sum = Sum::new(&fitting.options);
        if let Some(solution) = fitting.maximise(&mut sum, &samples, None).await? {
            fitting.record(sum.choice.unwrap_or_default());
            return Ok(solution);
        }
    }
    let grams = grams.map_or_else(|| fitting.grams_for_a_model(), Ok)?;
    fitting.weigh_units(&grams).await?;
    let (choice, solved) = sparse::solve_sum(&grams, &fitting.options, &fitting.job)?;
    fitting.record(choice);
    sum_model(fitting, &grams, &solved)
}

/// Whether the samples are to be standardised, given the variances of each mode's indices. A note says what was found.
pub(super) fn has_mixed_units(fitting: &mut Fitting, variances: Vec<Vec<f64>>) -> bool {
    /// The ratio of two indices' standard deviations from which standardising finds more of the true edges.
    const MIXED: f64 = 8.0;
    /// With fewer samples the deviation of a cell is mostly noise.
    const FEWEST: u64 = 5;
    let spread = |(mode, variances): (usize, &Vec<f64>)| {
        let (low, high) = variances.iter().position_minmax_by(|a, b| a.total_cmp(b)).into_option()?;
        (variances[low] > 0.0).then(|| ((variances[high] / variances[low]).sqrt(), mode, low, high))
    };
    let widest = variances.iter().enumerate().filter_map(spread).max_by(|a, b| a.0.total_cmp(&b.0));
    let is_free =
        fitting.options.transform.is_none() && !matches!(fitting.options.sparsity, Sparsity::Rho(_));
    let Some((ratio, mode, low, high)) = widest.filter(|widest| is_free && widest.0 > MIXED) else {
        return false;
    };
    let has_own_sets = match &fitting.fit.centring {
        Some(Centring::Cell) => fitting.fit.n >= FEWEST,
        Some(Centring::Modes(modes)) => modes.contains(&mode),
        _ => false,
    };
    let (axes, can_standardize) = (fitting.axes(), has_own_sets && !fitting.estimate.of_statistics);
    let found = message![
        "the scale of ",
        axes.indices(mode, &[high]),
        format!(" is {ratio:.0} times that of "),
        axes.indices(mode, &[low])
    ];
    fitting.note(&found.and(match (can_standardize, has_own_sets) {
        (true, _) => message![", which a sum model cannot absorb, so the samples were standardised"; "to keep their units, use ", Part::set("transform", "none")],
        (_, true) => message![", so this graph may be wrong"; "fit the samples themselves, which can be standardised"],
        _ => message![", so this graph may be wrong"; "have those indices standardised with ", Part::set("mean", vec![mode + 1])],
    }));
    can_standardize
}

/// The model of a solution, in the units of the samples, and its residual.
pub(super) fn sum_model(fitting: &mut Fitting, grams: &Grams, solved: &Factors) -> Result<(Model, f64)> {
    let factors =
        solved.factors.iter().map(|factor| faer::Scale(grams.variance().recip()) * factor).collect();
    fitting.fit.iterations = solved.iterations as u64;
    Ok((Model::new(Kind::Sum, grams.axes.clone(), grams.fitted_mean(), factors)?, solved.residual))
}
