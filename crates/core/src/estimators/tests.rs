//! `edge_tests`, `edge_differences` and `separability`, which all start from the model of `flip_flop`.

use super::{Estimator, Fitting, Keys, ModelArgument, Outcome, Reads, Returns, Steps, Tested, flip_flop};
use crate::inference::{test_pairs, test_separability};
use crate::solvers::flip_flop::solver_bytes;
use crate::{Centring, Error, Kind, Pairs, Part, Result, Shape, Tests, bail, ensure};

pub(super) static EDGES: Estimator = Estimator {
    name: "edge_tests",
    summary: "A test of every edge",
    description: "It gives a list of `{mode, i, j, source, target, partial_correlation, standard_error, p_value, q_value, \
                  errors_from}`, with an item for each pair of indices in each mode. `q_value` is the false discovery rate \
                  within the mode. `errors_from` is 'units', or 'model' if there are fewer than 8.",
    example: "SELECT e['source'], e['target'] FROM (SELECT unnest(edge_tests(x)) AS e FROM trials) WHERE e['q_value'] <= 0.05",
    options: flip_flop::OPTIONS,
    keys: Keys::Unit,
    model: ModelArgument::None,
    reads: Reads::Samples,
    bytes,
    steps: Steps::Other(Returns::Tests(Tested::Edges), |fitting| Box::pin(test(fitting))),
};

pub(super) static DIFFERENCES: Estimator = Estimator {
    name: "edge_differences",
    summary: "A test of every edge's difference between two groups",
    description: "It gives the list of `edge_tests` with `difference` in place of `partial_correlation`: that of the group \
                  with the greater key, less the other's. A unit may be in both groups.",
    example: "SELECT min(e['q_value']) FROM (SELECT unnest(edge_differences(x, site)) AS e FROM trials)",
    keys: Keys::GroupAndUnit,
    steps: Steps::Other(Returns::Tests(Tested::Differences), |fitting| Box::pin(test(fitting))),
    ..EDGES
};

pub(super) static SEPARABILITY: Estimator = Estimator {
    name: "separability",
    summary: "A test of whether the covariance is a Kronecker product",
    description: "It gives `{p_value, misfit, samples, errors_from}`. `misfit` is the relative size of what no product \
                  explains, and does not grow with the number of samples.",
    example: "SELECT site, separability(x)['p_value'] FROM trials GROUP BY site",
    bytes: solver_bytes,
    steps: Steps::Other(Returns::Tests(Tested::Separability), |fitting| Box::pin(test(fitting))),
    ..EDGES
};

pub(super) static ALL: Estimator = Estimator {
    name: "all_tests",
    summary: "The model, the tests of its edges and the test of separability, from one fit",
    description: "It gives `{model, groups, pairs, separability}`, whose members are those of `flip_flop`, `edge_tests` and \
                  `separability`. That last one has a `problem` where it cannot be had.",
    example: "SELECT all_tests(x)['separability']['misfit'] FROM trials",
    steps: Steps::Other(Returns::Tests(Tested::All), |fitting| Box::pin(test(fitting))),
    ..EDGES
};

pub(super) static ALL_DIFFERENCES: Estimator = Estimator {
    name: "all_differences",
    summary: "The same for two groups",
    description: "Its `pairs` are those of `edge_differences`, and `groups` has the two keys as text, the greater one last.",
    example: "SELECT all_differences(x, site)['groups'] FROM trials",
    keys: Keys::GroupAndUnit,
    steps: Steps::Other(Returns::Tests(Tested::AllDifferences), |fitting| Box::pin(test(fitting))),
    ..EDGES
};

/// The solver's, and a row of the result for each pair.
fn bytes(shape: &Shape) -> usize {
    const ROW: usize = 200;
    solver_bytes(shape).saturating_add((shape.factor_entries() / 2).saturating_mul(ROW))
}

async fn test(fitting: &mut Fitting) -> Result<Outcome> {
    let (estimator, census) = (fitting.estimate.method.estimator(), fitting.census.clone());
    let wants = |part: Tested| {
        [part, Tested::All, Tested::AllDifferences].map(Returns::Tests).contains(&estimator.returns())
    };
    let groups: Vec<_> = census.sides.iter().map(|side| side.label.clone()).collect();
    if let [only] = &groups[..] {
        bail!(NoEstimate, [format!("all samples are in the group {only}"); "a comparison needs two groups"]);
    }
    for (at, side) in
        census.side_hashes().into_iter().enumerate().filter(|_| census.has_units || !groups.is_empty())
    {
        let whose = groups.get(at).map_or("the samples are".into(), |group| format!("the group {group} is"));
        ensure!(census.count(Some(side)) > 1, NoEstimate, [
            format!("{whose} of one unit, which cannot show how units differ");
            "add units, or give a finer ", Part::setting("unit"), " for an answer about this one alone"
        ]);
    }
    let (model, residual) = flip_flop::fit(fitting).await?;
    let (gauge, centring) = (fitting.gauge(), fitting.fit.centring.clone().unwrap_or(Centring::Cell));
    let shrinkage = fitting.fit.shrinkage.unwrap_or(0.0);
    let pairs = match wants(Tested::Edges) || wants(Tested::Differences) {
        true => test_pairs(&gauge, &model, &centring, shrinkage).await?,
        false => {
            Pairs { axes: gauge.axes.clone(), tests: Vec::new(), are_differences: false, are_measured: false }
        }
    };
    let separability = match wants(Tested::Separability) {
        true if shrinkage > 0.0 => Some(Err(Error::NoEstimate(crate::message![
            "a shrunk model misfits by design, so separability is not tested"; "leave out ", Part::setting("shrinkage")
        ]))),
        true => Some(test_separability(&gauge, &model, &centring).await),
        false => None,
    };
    let separability = match separability {
        Some(Err(Error::NoEstimate(problem))) if wants(Tested::All) => Some(Err(fitting.job.say(&problem))),
        other => other.transpose()?.map(Ok),
    };
    fitting.fit.method = flip_flop::ESTIMATOR.name.into();
    let fit = fitting.conclude(Kind::Product, Ok((model, residual)))?;
    Ok(Outcome::Tests(Tests { fit, groups, pairs, separability }.into()))
}
