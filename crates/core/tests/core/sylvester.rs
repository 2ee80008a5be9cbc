//! The Sylvester model: its optimality conditions by dense algebra, its graphs, and its scans.

use faer::Scale;
use itertools::iproduct;
use kronfusion_core::*;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::dense::*;
use crate::flip_flop::fit_in_parts;
use crate::graphs::{chain, grid, hubs};
use crate::messy::{expected_scatter, fit, with_gaps};
use crate::sparse::{f1, smooth_field};

/// The largest entry of the least subgradient of −log det A + ½ tr(A S A), in units of the samples' deviation.
fn residual(fit: &Fit, scatter: &Matrix) -> f64 {
    let model = fit.model().unwrap();
    let (shape, root) = (model.shape(), power(&precision(model), 0.5));
    let slope = Scale(0.5) * (&root * scatter + scatter * &root) - inverse(&root);
    let of_mode = |(mode, factor): (usize, &Matrix)| {
        let [gradient, gram] = [&slope, scatter].map(|whole| partial_trace(shape, whole, mode));
        let rho = fit.rho.as_ref().map_or(0.0, |rho| rho[mode]);
        let entry = |(i, j): (usize, usize)| {
            let least = match (factor[(i, j)], gradient[(i, j)]) {
                (0.0, _) if fit.penalty == Some(Penalty::Count) => 0.0,
                (0.0, gradient) => (gradient.abs() - rho).max(0.0),
                (x, gradient) => gradient + if i == j { 0.0 } else { rho * x.signum() },
            };
            least.abs() / (gram[(i, i)] * gram[(j, j)]).powf(0.25)
        };
        iproduct!(0..gram.nrows(), 0..gram.nrows()).map(entry).fold(0.0, worst)
    };
    model.dense_factors().iter().enumerate().map(of_mode).fold(0.0, worst)
}

fn is_optimal(data: &Data, given: Value) -> bool {
    let fit = fit(Method::Sylvester, data, given);
    fit.converged && residual(&fit, &data.scatter(fit.centring.as_ref().unwrap())) < 1.05e-6
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn the_model_meets_its_optimality_conditions(
        sizes in prop::collection::vec(1..6usize, 1..5),
        n in prop::sample::select(vec![15, 100]),
        mut given in prop::sample::select(vec![json!({}), json!({"edges": 2}), json!({"penalty": "lasso"}), json!({"rho": 0.1}), json!({"rho": 0})]),
        seed in 0..1000u64,
    ) {
        given["transform"] = json!("none");
        prop_assert!(is_optimal(&Data::new(&sizes, n, 2, seed), given));
    }
}

#[test]
fn a_small_penalty_on_a_smooth_field_is_solved() {
    assert!(is_optimal(&smooth_field(&[12, 20], 30), json!({"rho": 0.003})));
}

#[test]
fn the_equations_hold_for_the_expected_scatter() {
    let data = with_gaps(&Data::new(&[4, 5], 60, 2, 3));
    for tails in [None, Some(5)] {
        let fit = fit(Method::Sylvester, &data, json!({"missing": "em", "tails": tails, "rho": 0.05}));
        assert!(residual(&fit, &expected_scatter(fit.model().unwrap(), &data)) < 2e-6);
    }
}

#[test]
fn the_default_graph_is_the_true_one_in_memory_and_beyond() {
    for factors in [vec![chain(30), chain(50)], vec![grid(6), hubs(40)], vec![grid(3), hubs(20), chain(12)]] {
        let truth = Model::from_factors(Kind::Sylvester, factors).unwrap();
        let data = Data::drawn(&truth, 60, 3);
        let held = fit(Method::Sylvester, &data, json!({})).model.unwrap();
        assert!(f1(&held, &truth) > 0.95, "F1 {} on {}", f1(&held, &truth), truth.shape());
        let scanned = fit_in_parts(Method::Sylvester, &data.samples(), &Options::default(), 3, 7, 1 << 23);
        assert!(scanned.converged && scanned.passes <= 16, "{} scans", scanned.passes);
        assert_eq!(scanned.model().unwrap().edge_counts(), held.edge_counts());
    }
}

#[test]
fn concave_penalties_leave_strong_edges_unshrunk() {
    let truth = Model::from_factors(Kind::Sylvester, vec![chain(10), chain(12)]).unwrap();
    let data = Data::drawn(&truth, 400, 1);
    let error = |penalty: &str| {
        let model = fit(Method::Sylvester, &data, json!({"penalty": penalty, "rho": 0.03})).model.unwrap();
        distance(&precision(&model), &precision(&truth))
    };
    assert!(["scad", "mcp"].into_iter().all(|penalty| error(penalty) < 0.7 * error("lasso")));
}

#[test]
fn noise_has_next_to_no_edges() {
    let data = Data { shape: Shape::new([30, 40]).unwrap(), rows: noise(20, 1200, 2) };
    assert!(fit(Method::Sylvester, &data, json!({})).model.unwrap().edge_counts().iter().sum::<usize>() <= 2);
}
