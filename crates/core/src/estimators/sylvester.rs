//! `sylvester`.

use itertools::Itertools;

use super::{Estimator, Fitting, Keys, ModelArgument, Reads, Steps, teralasso};
use crate::solvers::em::Sylvester;
use crate::solvers::sparse;
use crate::{Kind, Model, Result, bail, grid};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "sylvester",
    summary: "The sparse model whose precision is a squared Kronecker sum",
    description: "This is the model of fields that obey a linear differential equation driven by noise. `rho` is in the \
                  units of the samples' standard deviation.",
    example: "SELECT sylvester(x) AS model FROM trials",
    options: teralasso::ESTIMATOR.options,
    keys: Keys::Unit,
    model: ModelArgument::None,
    reads: Reads::Survey,
    bytes: sparse::solver_bytes,
    steps: Steps::Model(Kind::Sylvester, |fitting| Box::pin(fit(fitting))),
};

async fn fit(fitting: &mut Fitting) -> Result<(Model, f64)> {
    fitting.fit.penalty = Some(fitting.options.penalty());
    let mut samples = fitting.survey().await?;
    let variances = samples.iter().flat_map(|samples| {
        (0..samples.axes.shape().order())
            .map(|mode| grid::index_means(samples.axes.shape(), &samples.variances, mode))
    });
    if teralasso::has_mixed_units(fitting, variances.collect_vec()) {
        samples = fitting.standardize().await?;
    }
    let Some(samples) = samples else { bail!(Input, "sylvester needs the samples") };
    if fitting.census.has_units && samples.missing_cells == 0 {
        fitting.take_plain_pass().await?;
        let grams = fitting.grams()?;
        fitting.weigh_units(&grams).await?;
    }
    let mut maximiser = Sylvester::new(&fitting.options);
    let Some(solution) = fitting.maximise(&mut maximiser, &samples, None).await? else {
        bail!(Input, "sylvester has no other solver")
    };
    fitting.record(maximiser.choice);
    Ok(solution)
}
