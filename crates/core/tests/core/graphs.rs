//! The count, SCAD and MCP penalties: their optimality conditions by dense algebra, and the graphs that they find.

use faer::Mat;
use itertools::{Itertools, iproduct};
use kronfusion_core::*;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::dense::*;
use crate::flip_flop::fit_in_parts;
use crate::sparse::{f1, smooth_field};

const METHODS: [Method; 3] = [Method::Tlasso, Method::Gemini, Method::TeraLasso];

fn fit(method: Method, data: &Data, json: Value) -> Fit {
    method
        .with(&options(method, json), &Job::default())
        .of_samples(&data.samples())
        .unwrap()
        .into_fit()
        .unwrap()
}

fn graph(fit: &Fit) -> Vec<(usize, usize, usize)> {
    fit.model()
        .unwrap()
        .edges(None, usize::MAX)
        .iter()
        .map(|edge| (edge.mode, edge.i, edge.j))
        .sorted()
        .collect()
}

/// The largest entry of the least subgradient, with the penalty's slope at each entry.
fn residual(method: Method, data: &Data, fit: &Fit) -> f64 {
    let (model, centred) = (fit.model().unwrap(), data.centred(fit.centring.as_ref().unwrap()));
    let factors = model.dense_factors();
    let of_mode = |(mode, factor): (usize, &Matrix)| {
        let others =
            factors.iter().enumerate().filter(|&(other, _)| other != mode && method == Method::Tlasso);
        let white = others
            .fold(centred.map(|_, _, x| x), |data, (other, factor)| data.times(other, &power(factor, 0.5)));
        let (gram, d) = (partial_trace(&data.shape, &white.scatter(&Centring::Zero), mode), factor.nrows());
        let sum = model.kind() == Kind::Sum;
        let expected =
            if sum { partial_trace(&data.shape, &inverse(&precision(model)), mode) } else { inverse(factor) };
        let level =
            if sum { 1.0 } else { (0..d).map(|i| expected[(i, i)] / gram[(i, i)]).sum::<f64>() / d as f64 };
        let variance = (0..d).map(|i| gram[(i, i)]).sum::<f64>() / d as f64;
        let rho = fit.rho.as_ref().map_or(0.0, |rho| rho[mode]);
        let entry = |(i, j): (usize, usize)| {
            let (x, scale) = (factor[(i, j)], (gram[(i, i)] * gram[(j, j)]).sqrt());
            let (size, unit) =
                if sum { (x.abs() * variance * variance, 1.0) } else { (x.abs() * scale * level, scale) };
            let slope = match fit.penalty.unwrap() {
                _ if i == j => 0.0,
                Penalty::Count => {
                    if x == 0.0 {
                        f64::MAX / 1e100
                    } else {
                        0.0
                    }
                }
                Penalty::Lasso => rho,
                Penalty::Scad => ((3.7 * rho - size) / 2.7).clamp(0.0, rho),
                Penalty::Mcp => (rho - size / 3.0).max(0.0),
            };
            let gradient = gram[(i, j)] - expected[(i, j)] / level;
            let least = if x == 0.0 {
                (gradient.abs() - slope * unit).max(0.0)
            } else {
                gradient + slope * unit * x.signum()
            };
            least.abs() / scale
        };
        iproduct!(0..d, 0..d).map(entry).fold(0.0, worst)
    };
    factors.iter().enumerate().map(of_mode).fold(0.0, worst)
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn each_penalty_meets_its_optimality_conditions(
        sizes in prop::collection::vec(1..7usize, 1..4),
        n in prop::sample::select(vec![15, 200]),
        method in prop::sample::select(METHODS.to_vec()),
        json in prop::sample::select(vec![
            json!({}), json!({"edges": 2}), json!({"penalty": "scad"}), json!({"penalty": "scad", "rho": 0.15}),
            json!({"penalty": "mcp", "rho": 0.1}),
        ]),
        seed in 0..1000u64,
    ) {
        let data = Data::new(&sizes, n, 2, seed);
        let fit = fit(method, &data, json);
        prop_assert!(fit.converged && residual(method, &data, &fit) < 1.05e-6, "{:?}", fit.model.err());
        prop_assert_eq!(fit.rho.is_none(), fit.penalty == Some(Penalty::Count));
    }
}

/// A Laplacian of some edges, shifted until its condition is about 100. Every third edge is negative if `mixed`.
fn factor(d: usize, edges: impl Iterator<Item = (usize, usize)>, mixed: bool) -> Matrix {
    let mut factor = Mat::from_fn(d, d, |i, j| if i == j { 0.05 } else { 0.0 });
    for (at, (i, j)) in edges.enumerate() {
        let weight = if mixed && at % 3 == 0 { 1.0 } else { -1.0 };
        (factor[(i, j)], factor[(j, i)]) = (weight, weight);
        factor[(i, i)] += 1.0;
        factor[(j, j)] += 1.0;
    }
    factor
}

pub fn chain(d: usize) -> Matrix {
    factor(d, (0..d).tuple_windows(), false)
}

pub fn grid(side: usize) -> Matrix {
    let across = (0..side * side).filter(|i| (i + 1) % side != 0).map(|i| (i, i + 1));
    factor(side * side, across.chain((side..side * side).map(|i| (i - side, i))), true)
}

pub fn hubs(d: usize) -> Matrix {
    factor(d, (0..d).filter(|i| i % 10 != 0).map(|i| (i, i / 10 * 10)), true)
}

#[test]
fn the_default_graph_is_the_true_one_on_chains_grids_and_hubs() {
    let cases = [
        (vec![chain(30), chain(50)], 20),
        (vec![grid(6), hubs(40)], 30),
        (vec![grid(5), hubs(30), chain(24)], 1),
    ];
    for ((factors, n), method) in cases.iter().cartesian_product([Method::Tlasso, Method::TeraLasso]) {
        let kind = if method == Method::Tlasso { Kind::Product } else { Kind::Sum };
        let truth = Model::from_factors(kind, factors.clone()).unwrap();
        let fit = fit(method, &Data::drawn(&truth, *n, 3), json!({"mean": "zero"}));
        let score = f1(fit.model().unwrap(), &truth);
        assert!(
            fit.converged && score > if *n == 1 { 0.9 } else { 0.95 },
            "{method} on {}: F1 {score}",
            truth.shape()
        );
        assert!(
            fit.path[0].score == 0.0 && fit.path.last().unwrap().edges == fit.model().unwrap().edge_counts()
        );
    }
}

#[test]
fn noise_has_next_to_no_edges() {
    for (method, n) in METHODS.into_iter().cartesian_product([1, 4, 50]) {
        let data = |seed| Data { shape: Shape::new([40, 50]).unwrap(), rows: noise(n, 2000, seed) };
        let edges: usize = (0..4).map(|seed| graph(&fit(method, &data(seed), json!({}))).len()).sum();
        assert!(edges <= 8, "{method} with n = {n}: {edges} edges in four draws");
    }
}

#[test]
fn a_count_of_edges_is_exact() {
    let data = Data::drawn(&Model::from_factors(Kind::Product, vec![grid(4), chain(20)]).unwrap(), 30, 1);
    for (method, wanted) in METHODS.into_iter().cartesian_product([[0, 7], [24, 19], [120, 60]]) {
        let fit = fit(method, &data, json!({"edges": wanted}));
        assert!(fit.converged && fit.model().unwrap().edge_counts() == wanted, "{method} for {wanted:?}");
    }
    let both = json!({"penalty": "count", "rho": 0.1});
    assert!(Options::parse(Method::Tlasso, both.as_object().unwrap()).is_err());
}

#[test]
fn the_graph_depends_on_neither_units_nor_the_order_of_rows_nor_memory() {
    let data = Data::drawn(&Model::from_factors(Kind::Product, vec![hubs(30), chain(40)]).unwrap(), 300, 2);
    let data = data.map(|row, _, value| value * (1.0 + (row % 5) as f64));
    let (whole, samples) = (fit(Method::Tlasso, &data, json!({})), data.samples());
    let rescaled =
        data.map(|_, cell, value| value * 10f64.powi((cell / 40 % 7) as i32 - (cell % 40 % 5) as i32));
    assert_eq!(graph(&fit(Method::Tlasso, &rescaled, json!({}))), graph(&whole));
    let reversed = samples.take(&(0..300).rev().collect_vec());
    let scanned = fit_in_parts(Method::Tlasso, &reversed, &Options::default(), 3, 50, 1 << 20);
    assert!(scanned.converged && (2..=16).contains(&scanned.passes), "{} scans", scanned.passes);
    assert_eq!(graph(&scanned), graph(&whole));
}

#[test]
fn smooth_fields_few_samples_and_copied_indices_still_get_a_model() {
    let copy = Mat::from_fn(8, 8, |i, j| f64::from(j == if i == 3 { 2 } else { i }));
    let copied = Data::new(&[8, 6], 40, 1, 1).times(0, &copy);
    for method in METHODS {
        for data in
            [&smooth_field(&[12, 20], 5), &smooth_field(&[20], 8), &Data::new(&[3, 4], 2, 1, 5), &copied]
        {
            let fit = fit(method, data, json!({}));
            assert!(
                fit.converged && residual(method, data, &fit) < 1.05e-6,
                "{method} on {}: {:?} against {:e}",
                data.shape,
                fit.residual,
                residual(method, data, &fit)
            );
        }
        assert!(
            fit(method, &copied, json!({})).notes.concat().contains("mode 1, index 3, index 4 are linear")
        );
    }
}
