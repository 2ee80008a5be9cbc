use faer::{Mat, Scale};
use itertools::Itertools;
use kronfusion_core::*;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::dense::*;
use crate::flip_flop::fit_in_parts;

fn sum_fit(grams: &Grams, json: Value) -> Fit {
    teralasso(grams, &options(Method::TeraLasso, json), &Job::default()).unwrap()
}

/// The TeraLasso residual, from the dense inverse of the precision.
fn sum_residual(data: &Data, fit: &Fit) -> f64 {
    let (model, scatter) = (fit.model().unwrap(), data.scatter(fit.centring.as_ref().unwrap()));
    let covariance = inverse(&precision(model));
    let of_mode = |(k, factor)| {
        lasso_residual(
            factor,
            &partial_trace(&data.shape, &scatter, k),
            &partial_trace(&data.shape, &covariance, k),
            fit.rho.as_ref().unwrap()[k],
        )
    };
    model.dense_factors().iter().enumerate().map(of_mode).fold(0.0, worst)
}

/// The graphical lasso residual of a factor on the correlations of a Gram, whatever its overall scale.
fn correlation_residual(factor: &Matrix, gram: &Matrix, rho: f64) -> f64 {
    let covariance = inverse(factor);
    let level =
        (0..gram.nrows()).map(|i| covariance[(i, i)] / gram[(i, i)]).sum::<f64>() / gram.nrows() as f64;
    let standard = |matrix: &Matrix| {
        Mat::from_fn(gram.nrows(), gram.nrows(), |i, j| matrix[(i, j)] / (gram[(i, i)] * gram[(j, j)]).sqrt())
    };
    lasso_residual(factor, &standard(gram), &(Scale(level.recip()) * standard(&covariance)), rho)
}

/// Neighbours correlate at 0.999, as in a temperature grid.
pub fn smooth_field(sizes: &[usize], n: usize) -> Data {
    let white =
        Data { shape: Shape::new(sizes.to_vec()).unwrap(), rows: noise(n, sizes.iter().product(), 1) };
    let blur = |i: usize, j: usize| {
        (-((i as f64 - j as f64) / 12.0).powi(2)).exp() + if i == j { 0.01 } else { 0.0 }
    };
    sizes.iter().enumerate().fold(white, |field, (mode, &d)| field.times(mode, &Mat::from_fn(d, d, blur)))
}

pub fn f1(found: &Model, truth: &Model) -> f64 {
    let [found, truth] = [found, truth].map(|model| {
        model.edges(None, usize::MAX).iter().map(|edge| (edge.mode, edge.i, edge.j)).collect_vec()
    });
    2.0 * found.iter().filter(|edge| truth.contains(edge)).count() as f64 / (found.len() + truth.len()) as f64
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn teralasso_meets_the_dense_optimality_conditions(
        sizes in prop::collection::vec(1..8usize, 1..4),
        n in prop::sample::select(vec![1, 3, 40]),
        rho in prop::sample::select(vec![0.003, 0.05, 0.5, 100.0]),
        seed in 0..1000u64,
    ) {
        prop_assume!((2..=150).contains(&sizes.iter().product::<usize>()));
        let data = Data::new(&sizes, n, 2, seed);
        let fit = sum_fit(&data.grams(Some(Centring::Zero)), json!({"rho": rho}));
        prop_assert!(fit.converged && sum_residual(&data, &fit) < 1.01e-6, "{:?}", fit.model.err());
        let least = fit.model().unwrap().dense_factors().iter().map(|factor| eigenvalues(factor)[0]).collect_vec();
        prop_assert!(least.iter().all(|value| (value / least[0] - 1.0).abs() < 1e-6));
    }

    #[test]
    fn gemini_and_tlasso_meet_theirs(sizes in prop::collection::vec(2..6usize, 1..4), n in 3..30usize, seed in 0..1000u64) {
        let data = Data::new(&sizes, n, 2, seed);
        let (scatter, options) = (data.scatter(&Centring::Cell), options(Method::Gemini, json!({"rho": 0.1})));
        let mean_diagonal = |matrix: &Matrix| matrix.diagonal().column_vector().sum() / matrix.nrows() as f64;

        let model = gemini(&data.grams(None), &options, &Job::default()).unwrap().model.unwrap();
        for (mode, factor) in model.dense_factors().iter().enumerate() {
            prop_assert!(correlation_residual(factor, &partial_trace(&data.shape, &scatter, mode), 0.1) < 1.01e-6);
        }
        prop_assert!((mean_diagonal(&inverse(&precision(&model))) / mean_diagonal(&scatter) - 1.0).abs() < 1e-9);

        let model = tlasso(&data.samples(), &options).unwrap().model.unwrap();
        for (mode, factor) in model.dense_factors().iter().enumerate() {
            let others = power(&precision(&model), 0.5) * lifted(&data.shape, mode, &power(factor, -0.5));
            prop_assert!(correlation_residual(factor, &partial_trace(&data.shape, &(&others * &scatter * &others), mode), 0.1) < 1.01e-6);
        }
        prop_assert!((mean_diagonal(&(precision(&model) * &scatter)) - 1.0).abs() < 1e-6);
    }
}

#[test]
fn teralasso_converges_on_smooth_fields_and_without_a_penalty() {
    let field = smooth_field(&[14, 25], 6);
    let grams = field.grams(None);
    let fit = sum_fit(&grams, json!({"rho": 0.005 * grams.variance()}));
    assert!(fit.converged && sum_residual(&field, &fit) < 1.05e-6);

    let data = Data::new(&[5, 6], 20, 2, 2);
    for rho in [json!(0), json!([0, 0.1])] {
        assert!(sum_residual(&data, &sum_fit(&data.grams(None), json!({"rho": rho}))) < 1.01e-6);
    }
    assert!(
        sum_fit(&Data::new(&[2, 9], 2, 1, 3).grams(None), json!({"rho": 0}))
            .model
            .unwrap_err()
            .contains("mode 2 are linearly dependent")
    );
}

#[test]
fn the_graphical_lasso_converges_from_sparse_to_dense_and_on_singular_grams() {
    for (n, rho) in [5, 40, 400].into_iter().cartesian_product([0.5, 0.05, 0.002]) {
        for data in [smooth_field(&[90], n), Data::new(&[90], n, 2, 9)] {
            let grams = data.grams(None);
            let fit = sum_fit(&grams, json!({"rho": rho * grams.variance()}));
            assert!(fit.converged && sum_residual(&data, &fit) < 1.05e-6, "n = {n}, rho = {rho}");
        }
    }
}

#[test]
fn a_path_that_reaches_the_complete_graph_of_a_singular_gram_still_gives_a_model() {
    for (d, n) in [(5, 4), (6, 4), (8, 6)] {
        let (data, lasso) = (smooth_field(&[d], n), json!({"penalty": "lasso"}));
        let (fit, product) = (
            sum_fit(&data.grams(None), lasso.clone()),
            tlasso(&data.samples(), &options(Method::Tlasso, lasso)).unwrap(),
        );
        assert!(fit.converged && sum_residual(&data, &fit) < 1.05e-6, "{:?}", fit.model.err());
        assert!(product.converged, "{:?}", product.model.err());
    }
}

#[test]
fn teralasso_gives_one_graph_in_any_units() {
    let data = Data::new(&[6, 7], 10, 1, 4);
    let graph = |fit: Fit| {
        fit.model
            .unwrap()
            .edges(None, usize::MAX)
            .iter()
            .map(|edge| (edge.mode, edge.i, edge.j))
            .sorted()
            .collect_vec()
    };
    for c in [1e-13, 1e13] {
        let scaled = data.map(|_, _, value| c * value).grams(None);
        assert_eq!(
            graph(sum_fit(&scaled, json!({"rho": 0.2 * c * c}))),
            graph(sum_fit(&data.grams(None), json!({"rho": 0.2})))
        );
        assert_eq!(graph(sum_fit(&scaled, json!({}))), graph(sum_fit(&data.grams(None), json!({}))));
    }
    let far = data.map(|_, _, value| 1e5 + 1e-5 * value);
    assert!(sum_residual(&far, &sum_fit(&far.grams(None), json!({"rho": 2e-11}))) < 1.05e-6);
}

#[test]
fn a_constant_index_is_named_and_a_limit_gives_an_iterate() {
    let data = Data::new(&[4, 5], 30, 1, 5);
    let constant = data.map(|_, cell, value| if cell / 5 == 2 { 100.1 } else { value });
    assert!(
        sum_fit(&constant.grams(None), json!({"rho": 0.1}))
            .model
            .unwrap_err()
            .contains("mode 1, index 3 is constant")
    );
    let fit = sum_fit(&data.grams(None), json!({"rho": 0.01, "max_iterations": 1}));
    assert!(!fit.converged && (fit.residual.unwrap() / sum_residual(&data, &fit) - 1.0).abs() < 1e-6);
}

#[test]
fn the_chosen_graph_is_near_the_best_on_the_path() {
    let cases = [
        (vec![40, 50], 1),
        (vec![30, 30], 10),
        (vec![15, 20], 300),
        (vec![14, 16, 18], 1),
        (vec![10, 12, 14], 5),
    ];
    for ((sizes, n), graph) in cases.into_iter().cartesian_product([Graph::Chain, Graph::Random]) {
        let truth = graph.model(Kind::Sum, Shape::new(sizes.clone()).unwrap().into(), 6).unwrap();
        let grams = Data::drawn(&truth, n, 1).grams(Some(Centring::Zero));
        let path = teralasso_path(&grams, &Options::default(), &Job::default()).unwrap();
        assert!(
            path.iter().all(|fit| fit.converged) && path[0].path[0].edges.iter().all(|&edges| edges == 0)
        );
        let best = path.iter().map(|fit| f1(fit.model().unwrap(), &truth)).fold(0.0, worst);
        let chosen = sum_fit(&grams, json!({"penalty": "lasso"}));
        let found = f1(chosen.model().unwrap(), &truth);
        assert!(
            chosen.converged && chosen.path.len() > 2 && found >= best - 0.1,
            "{graph:?} {sizes:?}, n = {n}: {found} against {best}"
        );
    }
}

#[test]
fn sparse_product_models_find_the_graph_and_meet_a_count_of_edges() {
    let truth = Graph::Random.model(Kind::Product, Shape::new([20, 25]).unwrap().into(), 7).unwrap();
    let data = Data::drawn(&truth, 40, 2);
    let fits = |json: Value| {
        let options = options(Method::Gemini, json);
        [
            gemini(&data.grams(None), &options, &Job::default()),
            tlasso(&data.samples(), &options),
            teralasso(&data.grams(None), &options, &Job::default()),
        ]
    };
    for fit in fits(json!({"penalty": "lasso"})).into_iter().take(2).map(Result::unwrap) {
        assert!(
            fit.converged && f1(fit.model().unwrap(), &truth) > 0.8,
            "{}: {}",
            fit.method,
            f1(fit.model().unwrap(), &truth)
        );
    }
    for wanted in [[0, 7], [20, 60], [150, 3]] {
        for fit in fits(json!({"edges": wanted, "penalty": "lasso"})).map(Result::unwrap) {
            let counts = fit.model().unwrap().edge_counts();
            assert!(
                fit.converged
                    && counts
                        .iter()
                        .zip(wanted)
                        .all(|(&count, wanted)| 100 * count.abs_diff(wanted) <= 15 * wanted),
                "{}: {counts:?}",
                fit.method
            );
        }
    }
}

#[test]
fn tlasso_is_the_same_beyond_memory() {
    let samples = Data::new(&[24, 50], 600, 2, 8).samples();
    for json in [json!({"rho": 0.05}), json!({"penalty": "lasso"})] {
        let options = options(Method::Tlasso, json);
        let scanned = fit_in_parts(Method::Tlasso, &samples, &options, 2, 50, 1 << 20);
        assert!(scanned.converged && (2..=12).contains(&scanned.passes), "{} scans", scanned.passes);
        let whole = tlasso(&samples, &self::options(Method::Tlasso, json!({"rho": scanned.rho}))).unwrap();
        assert!(scanned.model().unwrap().thompson(whole.model().unwrap()).unwrap() < 1e-3);
    }
}

#[test]
fn scales_that_leave_a_sum_singular_to_rounding_are_named() {
    let data =
        Data::new(&[4, 5], 30, 1, 5).map(|_, cell, value| value * [1.0, 1.0, 1.0, 1e-5, 1e-10][cell % 5]);
    let problem = sum_fit(&data.grams(None), json!({"rho": 0.01})).model.unwrap_err();
    assert!(problem.contains("times that of mode 2, index 5") && problem.contains("gemini"), "{problem}");
}
