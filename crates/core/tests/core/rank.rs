//! Modes of lower rank, against the plain fit of the same samples in coordinates of the subspace.

use faer::Mat;
use kronfusion_core::*;
use serde_json::json;

use crate::dense::*;
use crate::flip_flop::fit_in_parts;
use crate::graphs::chain;
use crate::messy::fit;

/// Samples of full rank, and the same embedded by orthonormal columns in modes of these sizes.
fn embedded(ranks: &[usize], sizes: &[usize], n: usize) -> (Data, Data, Vec<Matrix>) {
    let inner = Data::new(ranks, n, 2, 4);
    let basis = |(&r, &d): (&usize, &usize)| {
        if r == d { Mat::identity(d, d) } else { noise(d, r, 9).qr().compute_thin_Q() }
    };
    let bases: Vec<Matrix> = ranks.iter().zip(sizes).map(basis).collect();
    let whole = bases.iter().fold(Mat::identity(1, 1), |whole: Matrix, basis| whole.kron(basis));
    let outer = Data { shape: Shape::new(sizes.to_vec()).unwrap(), rows: &inner.rows * whole.transpose() };
    (inner, outer, bases)
}

#[test]
fn a_mode_of_lower_rank_is_fitted_in_its_subspace_on_every_route() {
    for (ranks, sizes, n, budget) in [
        (vec![8, 4], vec![16, 4], 3000, usize::MAX / 2),
        (vec![6, 3, 7], vec![12, 3, 14], 20, usize::MAX / 2),
        (vec![23, 30], vec![24, 50], 600, 1 << 20),
    ] {
        let (inner, outer, bases) = embedded(&ranks, &sizes, n);
        let expected = flip_flop(&inner.samples(), &Options::default()).unwrap().model.unwrap();
        let fit = fit_in_parts(Method::FlipFlop, &outer.samples(), &Options::default(), 2, 50, budget);
        let model = Model::decode(&fit.model().unwrap().encode().unwrap()).unwrap();
        assert!(fit.converged && model.ranks() == ranks && (fit.passes > 1) == (n == 600) && fit.passes < 14);
        for ((found, expected), basis) in
            model.dense_factors().iter().zip(expected.dense_factors()).zip(&bases)
        {
            assert!(distance(found, &(basis * expected * basis.transpose())) < 1e-4, "{sizes:?}");
        }
        let density = |model: &Model, data: &Data| model.scores(&data.samples()).unwrap()[0].log_likelihood;
        assert!((density(&model, &outer) - density(&expected, &inner)).abs() < 1e-2);
    }
}

#[test]
fn such_a_model_whitens_draws_and_compares_within_its_subspace() {
    let (_, outer, _) = embedded(&[7, 4], &[14, 4], 200);
    let model = flip_flop(&outer.samples(), &Options::default()).unwrap().model.unwrap();
    let white = model.whiten(&outer.samples()).unwrap();
    assert!((white.iter().map(|x| x * x).sum::<f64>() / (200.0 * 28.0) - 1.0).abs() < 1e-6);
    let drawn = Data::drawn(&model, 20_000, 1);
    let again = flip_flop(&drawn.samples(), &Options::default()).unwrap().model.unwrap();
    assert!(
        again.ranks() == [7, 4]
            && again.thompson(&model).unwrap() < 0.1
            && again.kl_divergence(&model).unwrap() < 0.01
    );
    assert!(distance(&drawn.grams(None).grams[0], &model.mode_covariance(0).unwrap()) < 0.03);
    let full =
        flip_flop(&Data::new(&[14, 4], 50, 1, 1).samples(), &Options::default()).unwrap().model.unwrap();
    assert!(full.fisher_rao(&model).unwrap_err().to_string().contains("different subspaces"));
}

#[test]
fn an_average_reference_is_fitted_but_a_copy_or_a_total_is_named() {
    let data = Data::new(&[12, 5], 60, 1, 2);
    let fit = |entry: &dyn Fn(usize, usize) -> f64| {
        flip_flop(&data.times(0, &Mat::from_fn(12, 12, entry)).samples_f32(), &Options::default())
            .unwrap()
            .model
    };
    let is = |holds: bool| f64::from(holds);
    assert_eq!(fit(&|i, j| is(i == j) - 1.0 / 12.0).unwrap().ranks(), [11, 5]);
    assert!(
        fit(&|i, j| is(j == if i == 3 { 2 } else { i }))
            .unwrap_err()
            .contains("index 3, index 4 are linearly dependent")
    );
    assert!(
        fit(&|i, j| is(if i == 0 { (1..4).contains(&j) } else { i == j }))
            .unwrap_err()
            .contains("linearly dependent")
    );
    assert!(fit(&|i, j| is(j == if i == 3 { 2 } else { i }) - (is(j != 3) + is(j == 2)) / 12.0).is_err());
}

/// Chains of 24 channels and 10 times, less the mean of the channels.
fn referenced_chains() -> Data {
    let axes = Shape::new([24, 10]).unwrap().into();
    let truth = Model::new(Kind::Product, axes, vec![0.0], vec![chain(24), chain(10)]).unwrap();
    Data::drawn(&truth, 200, 3).times(0, &Mat::from_fn(24, 24, |i, j| f64::from(i == j) - 1.0 / 24.0))
}

#[test]
fn neither_rounding_nor_auto_shrinkage_turns_a_reference_into_edges() {
    let data = referenced_chains();
    let rounded = data.map(|_, _, x| (100.0 * x).round() / 100.0);
    let channels =
        |data: &Data, given| fit(Method::FlipFlop, data, given).model.unwrap().dense_factors().remove(0);
    let expected = channels(&data, json!({}));
    for (data, given) in [
        (&rounded, json!({})),
        (&data, json!({"shrinkage": "auto"})),
        (&rounded, json!({"shrinkage": "auto", "tails": 1000})),
    ] {
        assert!(distance(&channels(data, given.clone()), &expected) < 0.02, "{given}");
    }
    let lacking = data.map(|row, cell, x| if row % 3 == 0 && cell < 10 { f64::NAN } else { x });
    let problem =
        fit(Method::FlipFlop, &lacking, json!({"missing": "em", "shrinkage": "auto"})).model.unwrap_err();
    assert!(problem.contains("add up to zero"), "{problem}");
}

#[test]
fn a_sparse_graph_is_that_of_the_signal_before_its_reference() {
    for method in [Method::Tlasso, Method::Gemini] {
        let model = fit(method, &referenced_chains(), json!({})).model.unwrap();
        assert!((1..24).all(|i| model.dense_factors()[0][(i, i - 1)] != 0.0), "{method}");
        assert!(model.edge_counts()[0] <= 25, "{method}: {:?}", model.edge_counts());
    }
}

#[test]
fn a_filtered_spectrum_that_falls_too_low_for_the_tolerance_is_cut() {
    let wave = |time: usize, at: usize| (std::f64::consts::PI * (time as f64 + 0.5) * at as f64 / 30.0).cos();
    let gain = |at: usize| 10f64.powf(-5.4 * (at as f64 / 10.0 - 1.0).clamp(0.0, 1.0));
    let filter = Mat::from_fn(30, 30, |i, j| wave(i, j) * gain(j));
    let noise = Data { shape: Shape::new([4, 30]).unwrap(), rows: noise(100, 120, 2) };
    let fit = fit(Method::FlipFlop, &noise.times(1, &filter), json!({}));
    assert!(fit.converged && (15..20).contains(&fit.model.unwrap().ranks()[1]));
}

#[test]
fn a_sum_model_that_would_only_draw_the_reference_is_refused() {
    let white = Data { shape: Shape::new([12, 20]).unwrap(), rows: noise(500, 240, 1) };
    let data = white.times(0, &Mat::from_fn(12, 12, |i, j| f64::from(i == j) - 1.0 / 12.0));
    for method in [Method::TeraLasso, Method::Sylvester] {
        let edges = fit(method, &data, json!({})).model.map(|model| model.edge_counts());
        assert!(
            edges.as_ref().is_err_and(|problem| problem.contains("common reference")),
            "{method}: {edges:?}"
        );
    }
}
