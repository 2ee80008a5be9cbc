use faer::{Mat, Scale};
use itertools::Itertools;
use kronfusion_core::*;
use proptest::prelude::*;

use crate::dense::*;

fn model(kind: Kind, sizes: &[usize], seed: u64) -> Model {
    let factors = sizes
        .iter()
        .zip(seed..)
        .map(|(&d, seed)| noise(d, 2 * d + 2, seed))
        .map(|root| &root * root.transpose())
        .collect();
    let normalised = Model::from_factors(kind, factors).unwrap();
    let mean = noise(normalised.shape().cells(), 1, seed + 50).col_as_slice(0).to_vec();
    Model::new(kind, normalised.axes().clone(), mean, normalised.dense_factors()).unwrap()
}

fn close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-8 * b.abs().max(1e-3)
}

fn log_det(matrix: &Matrix) -> f64 {
    eigenvalues(matrix).iter().map(|value| value.ln()).sum()
}

fn kinds() -> impl Strategy<Value = Kind> {
    prop::sample::select(vec![Kind::Product, Kind::Sum, Kind::Sylvester])
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn scores_match_the_dense_gaussian(kind in kinds(), sizes in prop::collection::vec(1..5usize, 1..4), seed in 0..1000u64) {
        let (model, data) = (model(kind, &sizes, seed), Data::new(&sizes, 5, 1, seed));
        let (omega, p) = (precision(&model), data.shape.cells());
        let white = data.map(|_, cell, value| value - model.mean()[cell]).rows * power(&omega, 0.5);
        let found = model.whiten(&data.samples()).unwrap();
        prop_assert!(distance(&Mat::from_fn(5, p, |row, cell| found[row * p + cell]), &white) < 1e-9);
        for (row, squared) in model.squared_distances(&data.samples()).unwrap().into_iter().enumerate() {
            prop_assert!(close(squared, white.row(row).squared_norm_l2()));
            prop_assert_eq!(model.squared_distances(&data.samples().slice(row..row + 1)).unwrap(), [squared]);
        }
        prop_assert!(close(model.peak_log_density().unwrap(), 0.5 * (log_det(&omega) - p as f64 * std::f64::consts::TAU.ln())));
        for mode in 0..sizes.len() {
            prop_assert!(distance(&model.mode_covariance(mode).unwrap(), &partial_trace(&data.shape, &inverse(&omega), mode)) < 1e-9);
        }
    }

    #[test]
    fn distances_match_dense_algebra(kinds in (kinds(), kinds()), sizes in prop::collection::vec(1..5usize, 1..4), seed in 0..1000u64) {
        let (a, b) = (model(kinds.0, &sizes, seed), model(kinds.1, &sizes, seed + 10));
        let (dense_a, dense_b) = (precision(&a), precision(&b));
        let ratios = eigenvalues(&(power(&dense_b, -0.5) * &dense_a * power(&dense_b, -0.5)));
        let apart = Mat::from_fn(ratios.len(), 1, |cell, _| a.mean()[cell] - b.mean()[cell]);
        let divergence = ratios.iter().map(|ratio| 1.0 / ratio - 1.0 + ratio.ln()).sum::<f64>() + (apart.transpose() * &dense_b * &apart)[(0, 0)];
        prop_assert!(close(a.kl_divergence(&b).unwrap(), divergence / 2.0));

        let norms = |values: Vec<f64>| [values.iter().map(|x| x * x).sum::<f64>().sqrt(), values.iter().fold(0.0, |most, x| x.abs().max(most))];
        let errors = [Norm::Frobenius, Norm::Operator].map(|norm| a.relative_error(&b, norm));
        if kinds == (Kind::Product, Kind::Product) {
            let [frobenius, operator] = norms(ratios.iter().map(|ratio| ratio.ln()).collect());
            prop_assert!(close(a.fisher_rao(&b).unwrap(), frobenius / 2f64.sqrt()) && close(a.thompson(&b).unwrap(), operator));
            prop_assert!(errors.into_iter().zip(norms(ratios.iter().map(|ratio| ratio - 1.0).collect())).all(|(a, b)| close(a.unwrap(), b)));
        } else if kinds.0 == kinds.1 {
            let [dense_a, dense_b] = [dense_a, dense_b].map(|dense| power(&dense, if kinds.0 == Kind::Sum { 1.0 } else { 0.5 }));
            let expected = norms(eigenvalues(&(&dense_a - &dense_b))).into_iter().zip(norms(eigenvalues(&dense_b)));
            prop_assert!(errors.into_iter().zip(expected).all(|(found, (error, size))| close(found.unwrap(), error / size)));
        } else {
            prop_assert!(errors.iter().all(Result::is_err) && a.fisher_rao(&b).is_err());
        }
    }
}

#[test]
fn samples_have_the_mean_and_covariance_of_their_model() {
    for kind in [Kind::Product, Kind::Sum, Kind::Sylvester] {
        let model = model(kind, &[3, 4], 1);
        let data = Data::drawn(&model, 50_000, 0);
        let scatter = data.map(|_, cell, value| value - model.mean()[cell]).scatter(&Centring::Zero);
        assert!(distance(&scatter, &inverse(&precision(&model))) < 0.03);
        assert!(data.rows.row(77).iter().zip(model.sample(&[77]).unwrap()).all(|(&a, b)| close(a, b)));
    }
}

#[test]
fn edges_are_the_partial_correlations_strongest_first() {
    let model = model(Kind::Product, &[3, 4], 2);
    let (edges, omega) = (model.edges(None, usize::MAX), precision(&model));
    assert_eq!(edges.len(), 3 + 6);
    for edge in &edges {
        let (a, b) = (edge.i * model.shape().stride(edge.mode), edge.j * model.shape().stride(edge.mode));
        assert!(
            edge.i < edge.j
                && close(edge.partial_correlation, -omega[(a, b)] / (omega[(a, a)] * omega[(b, b)]).sqrt())
        );
    }
    assert!(
        edges.iter().tuple_windows().all(|(a, b)| a.partial_correlation.abs() >= b.partial_correlation.abs())
    );
    assert_eq!(model.edges(None, 2), edges[..2]);

    let sum = Model::from_factors(
        Kind::Sum,
        vec![faer::mat![[2.0, -1.0], [-1.0, 2.0]], Scale(3.0) * Mat::<f64>::identity(3, 3)],
    )
    .unwrap();
    assert!(matches!(sum.edges(None, 9)[..], [edge] if close(edge.partial_correlation, 1.0 / 5.0)));
}

#[test]
fn factors_must_be_symmetric_positive_definite() {
    for (factor, kind) in [faer::mat![[1.0, 2.0], [2.0, 1.0]], faer::mat![[1.0, 0.5], [0.0, 1.0]]]
        .into_iter()
        .cartesian_product([Kind::Product, Kind::Sum])
    {
        let error = Model::from_factors(kind, vec![Mat::identity(2, 2), factor]).unwrap_err();
        assert_eq!(error.to_string(), "the factor of mode 2 is not symmetric positive definite");
    }
}
