//! Gaps, tails and transforms, against an expectation step in dense algebra.

use std::f64::consts::TAU;

use faer::{Mat, Scale};
use itertools::{Itertools, iproduct};
use kronfusion_core::*;
use serde_json::{Value, json};

use crate::dense::*;
use crate::flip_flop::fit_in_parts;

pub fn fit(method: Method, data: &Data, given: Value) -> Fit {
    method
        .with(&options(method, given), &Job::default())
        .of_samples(&data.samples())
        .unwrap()
        .into_fit()
        .unwrap()
}

/// About a sixth of the cells go, and the whole first slice of every fifth sample.
pub fn with_gaps(data: &Data) -> Data {
    let draws = noise(data.rows.nrows(), data.rows.ncols(), 99);
    let is_gone = |row: usize, cell: usize| {
        draws[(row, cell)] > 1.0 || row.is_multiple_of(5) && cell < data.shape.stride(0)
    };
    data.map(|row, cell, value| if is_gone(row, cell) { f64::NAN } else { value })
}

fn part(matrix: &Matrix, rows: &[usize], columns: &[usize]) -> Matrix {
    Mat::from_fn(rows.len(), columns.len(), |i, j| matrix[(rows[i], columns[j])])
}

/// One sample by way of the covariance: completed and centred, its conditional covariance, and its observed cells' score.
fn conditioned(model: &Model, data: &Data, row: usize) -> (Matrix, Matrix, usize, Score) {
    let (covariance, all) = (inverse(&precision(model)), (0..data.shape.cells()).collect_vec());
    let seen = all.iter().copied().filter(|&cell| !data.rows[(row, cell)].is_nan()).collect_vec();
    let x = Mat::from_fn(seen.len(), 1, |i, _| data.rows[(row, seen[i])] - model.mean()[seen[i]]);
    let (own, cross) = (part(&covariance, &seen, &seen), part(&covariance, &all, &seen));
    let squared_distance = (x.transpose() * inverse(&own) * &x)[(0, 0)];
    let log_det: f64 = eigenvalues(&own).iter().map(|value| (TAU * value).ln()).sum();
    let score = Score { squared_distance, log_likelihood: -(log_det + squared_distance) / 2.0 };
    (&cross * inverse(&own) * x, &covariance - &cross * inverse(&own) * cross.transpose(), seen.len(), score)
}

/// The expected, weighted scatter. The weighted mean must be the model's.
pub fn expected_scatter(model: &Model, data: &Data) -> Matrix {
    let (n, p) = data.rows.shape();
    let (mut scatter, mut sum) = (Mat::zeros(p, p), Mat::zeros(p, 1));
    for (x, spread, seen, score) in (0..n).map(|row| conditioned(model, data, row)) {
        let weight = model.tails().map_or(1.0, |nu| (nu + seen as f64) / (nu + score.squared_distance));
        scatter += Scale(weight) * &x * x.transpose() + spread;
        sum += Scale(weight) * x;
    }
    assert!(sum.norm_max() / (n as f64) < 1e-4);
    Scale((n as f64).recip()) * scatter
}

#[test]
fn each_estimators_equations_hold_for_the_expected_scatter() {
    let whole = Data::new(&[4, 5], 60, 2, 3);
    for (data, tails) in [(with_gaps(&whole), None), (with_gaps(&whole), Some(5)), (whole.clone(), Some(3))] {
        let given = json!({"missing": "em", "tails": tails});
        let model = fit(Method::FlipFlop, &data, given.clone()).model.unwrap();
        let root = power(&precision(&model), 0.5);
        assert!(worst_trace(&data.shape, &(&root * expected_scatter(&model, &data) * &root)) < 2e-6);

        let model = fit(Method::TeraLasso, &data, json!({"missing": "em", "tails": tails, "rho": 0.05}))
            .model
            .unwrap();
        let (scatter, covariance) = (expected_scatter(&model, &data), inverse(&precision(&model)));
        for (mode, factor) in model.dense_factors().iter().enumerate() {
            let [gram, expected] =
                [&scatter, &covariance].map(|whole| partial_trace(&data.shape, whole, mode));
            assert!(lasso_residual(factor, &gram, &expected, 0.05) < 2e-6);
        }

        let model = fit(Method::Tlasso, &data, given).model.unwrap();
        let (scatter, factors) = (expected_scatter(&model, &data), model.dense_factors());
        for mode in 0..2 {
            let other = lifted(&data.shape, 1 - mode, &power(&factors[1 - mode], 0.5));
            let (gram, expected) =
                (partial_trace(&data.shape, &(&other * &scatter * &other), mode), inverse(&factors[mode]));
            let gaps = iproduct!(0..gram.nrows(), 0..gram.nrows()).filter(|&at| factors[mode][at] != 0.0);
            assert!(gaps.map(|at| (gram[at] - expected[at]).abs()).fold(0.0, worst) < 1e-4 * gram.norm_max());
        }
    }
}

#[test]
fn an_incomplete_sample_is_scored_and_filled_by_its_observed_cells() {
    let whole = Data::new(&[3, 4, 2], 40, 2, 5);
    let data = with_gaps(&whole);
    for method in Method::fitting() {
        let model = fit(method, &whole, json!({})).model.unwrap();
        let (scores, filled) =
            (model.scores(&data.samples()).unwrap(), model.impute(&data.samples()).unwrap());
        for (row, (score, filled)) in scores.iter().zip(filled.chunks(24)).enumerate() {
            let (x, _, _, expected) = conditioned(&model, &data, row);
            assert!((score.log_likelihood - expected.log_likelihood).abs() < 1e-8, "{method}");
            assert!((0..24).all(|cell| (filled[cell] - model.mean()[cell] - x[(cell, 0)]).abs() < 1e-9));
        }
    }
}

#[test]
fn a_t_sets_swamped_samples_aside_and_gaussian_samples_stay_gaussian() {
    let (clean, loud) = (Data::new(&[8, 10], 500, 1, 1), noise(500, 80, 2));
    let plain = fit(Method::FlipFlop, &clean, json!({})).model.unwrap();
    let auto = fit(Method::FlipFlop, &clean, json!({"tails": "auto"})).model.unwrap();
    assert!(auto.tails().is_none() && auto.fisher_rao(&plain).unwrap() < 1e-3);
    let swamped =
        clean.map(|row, cell, value| value + if row % 50 == 0 { 30.0 * loud[(row, cell)] } else { 0.0 });
    let moved = |given: Value| {
        let factors = fit(Method::FlipFlop, &swamped, given).model.unwrap().dense_factors();
        let shape_of = |factor: &Matrix| Scale(factor.norm_l2().recip()) * factor;
        factors
            .iter()
            .zip(plain.dense_factors())
            .map(|(a, b)| distance(&shape_of(a), &shape_of(&b)))
            .fold(0.0, worst)
    };
    assert!(moved(json!({"tails": "auto"})) < 0.03 && moved(json!({})) > 0.3);
}

#[test]
fn transforms_undo_units_and_monotone_maps() {
    let data = with_gaps(&Data::new(&[4, 6], 80, 1, 7));
    for method in [Method::FlipFlop, Method::Tlasso, Method::TeraLasso] {
        let rescaled = data.map(|_, cell, value| value * (1 + cell * cell) as f64);
        for (transform, other) in
            [("standardize", rescaled), ("normal_scores", data.map(|_, _, value| value.exp()))]
        {
            let [ours, theirs] = [&data, &other].map(|data| {
                fit(method, data, json!({"missing": "em", "transform": transform})).model.unwrap()
            });
            assert!(distance(&precision(&ours), &precision(&theirs)) < 1e-5, "{method} {transform}");
            let (filled, given) = (theirs.impute(&other.samples()).unwrap(), other.samples().to_f64());
            assert!(
                filled
                    .iter()
                    .zip(given)
                    .all(|(filled, given)| filled.is_finite() && (given.is_nan() || given == *filled))
            );
        }
    }
}

#[test]
fn a_sum_model_standardises_mixed_units_and_says_so() {
    let truth = Graph::Chain.model(Kind::Sum, Shape::new([8, 12]).unwrap().into(), 0).unwrap();
    let data = Data::drawn(&truth, 200, 1).map(|_, cell, value| value * 4f64.powi(cell as i32 / 12));
    let found = fit(Method::TeraLasso, &data, json!({}));
    let pairs = |model: &Model| {
        model.edges(None, usize::MAX).iter().map(|edge| (edge.mode, edge.i, edge.j)).sorted().collect_vec()
    };
    assert!(
        found.notes[0].contains("were standardised")
            && pairs(&truth).iter().all(|pair| pairs(found.model().unwrap()).contains(pair))
    );
    assert!(fit(Method::TeraLasso, &data, json!({"rho": 1.0})).model.unwrap().transform().is_none());
}

#[test]
fn auto_shrinkage_predicts_about_as_well_as_the_best() {
    let all = Data::new(&[12, 20], 700, 1, 11);
    let rows = |start: usize, n: usize| Data {
        rows: all.rows.subrows(start, n).to_owned(),
        shape: all.shape.clone(),
    };
    for n in [3, 10, 100] {
        let held_out = |shrinkage: Value| {
            let scores = fit(Method::FlipFlop, &rows(0, n), json!({"shrinkage": shrinkage}))
                .model
                .unwrap()
                .scores(&rows(200, 500).samples());
            scores.unwrap().iter().map(|score| score.log_likelihood).sum::<f64>() / (500.0 * 240.0)
        };
        let best = [1e-4, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0]
            .map(|weight| held_out(weight.into()))
            .into_iter()
            .fold(f64::MIN, f64::max);
        assert!(held_out("auto".into()) > best - 0.02, "{n}");
    }
}

#[test]
fn beyond_memory_the_options_give_the_same_models_in_few_scans() {
    let (whole, sizes) = (Data::new(&[24, 50], 500, 2, 2), noise(500, 1, 3));
    let heavy = whole.map(|row, _, value| value * (0.5 * sizes[(row, 0)]).exp());
    let lacking = heavy.map(|row, cell, value| if (row * 7 + cell) % 97 == 0 { f64::NAN } else { value });
    for (method, data, given, most) in [
        (Method::FlipFlop, &heavy, json!({"tails": "auto"}), 12),
        (Method::FlipFlop, &lacking, json!({"missing": "em", "tails": 6, "transform": "standardize"}), 20),
        (
            Method::TeraLasso,
            &lacking,
            json!({"missing": "em", "transform": "normal_scores", "rho": 0.05}),
            20,
        ),
    ] {
        let expected = fit(method, data, given.clone()).model.unwrap();
        let found = fit_in_parts(method, &data.samples(), &options(method, given.clone()), 2, 50, 3 << 20);
        assert!(found.converged && (2..=most).contains(&found.passes), "{given}: {}", found.passes);
        for (found, expected) in found.model.unwrap().dense_factors().iter().zip(expected.dense_factors()) {
            assert!(distance(found, &expected) < 1e-4, "{given}");
        }
    }
}

#[test]
fn the_chosen_shrinkage_of_weighted_samples_does_not_depend_on_their_order() {
    let data = with_gaps(&Data::new(&[4, 5], 24, 2, 3));
    let reversed = data.map(|row, cell, _| data.rows[(23 - row, cell)]);
    let given = json!({"missing": "em", "tails": 5, "shrinkage": "auto"});
    let [a, b] = [data, reversed].map(|data| fit(Method::FlipFlop, &data, given.clone()).shrinkage.unwrap());
    assert_eq!(a, b);
}

#[test]
fn a_t_is_the_same_in_units_that_leave_no_pass_to_f32() {
    let data = Data::new(&[10, 12], 9003, 2, 5).map(|row, _, x| if row % 50 == 0 { 20.0 * x } else { x });
    let [small, large] = [1.0, 1e9].map(|unit| {
        fit(Method::FlipFlop, &data.map(|_, _, x| unit * x), json!({"tails": 4, "tol": 1e-9})).model.unwrap()
    });
    assert!(distance(&precision(&small), &(Scale(1e18) * precision(&large))) < 1e-7);
}

#[test]
fn outliers_that_the_pilot_misses_do_not_lead_a_t_astray() {
    let data = Data::new(&[10, 12], 9000, 1, 5).map(|row, _, x| if row % 2000 == 77 { 1e4 + x } else { x });
    let fit = fit(Method::FlipFlop, &data, json!({"tails": "auto"}));
    assert!(fit.converged && fit.iterations <= 8, "{}", fit.iterations);
}
