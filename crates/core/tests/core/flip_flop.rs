use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use faer::{Mat, Scale};
use itertools::Itertools;
use kronfusion_core::*;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::dense::*;

fn fit(samples: &Samples, json: Value) -> Fit {
    flip_flop(samples, &options(Method::FlipFlop, json)).unwrap()
}

/// Grants a fixed amount of optional memory.
#[derive(Debug)]
pub struct Budget(pub AtomicUsize);

impl Monitor for Budget {
    fn cancelled(&self) -> bool {
        false
    }

    fn residual(&self, _: f64) {}

    fn reserve(&self, bytes: usize, optional: bool) -> bool {
        !optional || self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    fn release(&self, bytes: usize) {
        self.0.fetch_add(bytes, Relaxed);
    }
}

/// Fits as a query would: in partitions, in batches, within a budget, and scanning again if asked to.
pub fn fit_in_parts(
    method: Method,
    samples: &Samples,
    options: &Options,
    parts: usize,
    batch: usize,
    budget: usize,
) -> Fit {
    let job = Job::new(Arc::new(Budget(budget.into())));
    let batches = (0..samples.len())
        .step_by(batch)
        .map(|start| samples.slice(start..samples.len().min(start + batch)))
        .collect_vec();
    // Requests and states travel as bytes, as they do to and from workers.
    let pass = |request: Request| {
        let request = Request::decode(&request.encode().unwrap()).unwrap();
        let mut whole = request.accumulator(&job);
        for part in (0..parts).rev() {
            let mut accumulator = request.accumulator(&job);
            batches.iter().skip(part).step_by(parts).for_each(|batch| accumulator.push(batch).unwrap());
            whole.merge(accumulator.state().unwrap()).unwrap();
        }
        whole
    };
    let estimate = method.with(options, &job);
    let first = pass(estimate.first_pass(&samples.shape().clone().into(), None, None).unwrap());
    let (mut estimation, mut last) = (estimate.start(Some(first), &Gaps::default(), None).unwrap(), None);
    loop {
        match estimation.advance(last).unwrap() {
            Step::Done(outcome) => return outcome.into_fit().unwrap(),
            Step::Pass(request) => last = Some(Ok(pass(request))),
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn the_estimate_whitens_the_dense_shrunk_scatter(
        sizes in prop::collection::vec(1..6usize, 1..5),
        n in prop::sample::select(vec![12, 40, 3000]),
        shrinkage in prop::sample::select(vec![0.0, 0.0, 0.3, 1.0]),
        mean in prop::sample::select(vec!["cell", "grand", "zero", "1"]),
        seed in 0..1000u64,
    ) {
        prop_assume!(sizes.iter().product::<usize>() <= 100);
        let data = Data::new(&sizes, n, 2, seed);
        let fit = fit(&data.samples(), json!({"shrinkage": shrinkage, "mean": mean, "tol": 1e-9}));
        let scatter = data.scatter(&mean.parse().unwrap());
        let shrunk = Mat::from_fn(scatter.nrows(), scatter.nrows(), |i, j| scatter[(i, j)] * if i == j { 1.0 } else { 1.0 - shrinkage });
        let model = fit.model().unwrap();
        let root = power(&precision(model), 0.5);
        prop_assert!(fit.converged && worst_trace(&data.shape, &(&root * shrunk * &root)) < 1.05e-9);
        let scales = model.dense_factors().iter().map(|factor| factor.determinant().powf(1.0 / factor.nrows() as f64)).collect_vec();
        prop_assert!(scales.iter().all(|scale| (scale / scales[0] - 1.0).abs() < 1e-9));
    }
}

#[test]
fn the_route_to_the_estimate_does_not_change_it() {
    // These take the scatter, a subsample and then passes in memory, and more scans.
    for (sizes, n, terms) in
        [(vec![4, 6], 9000, 2), (vec![24, 50], 1000, 1), (vec![24, 50], 1000, 2), (vec![9, 10, 12], 1100, 2)]
    {
        let data = Data::new(&sizes, n, terms, 5);
        let (samples, whole) = (data.samples(), fit(&data.samples(), json!({})));
        assert!(data.product_residual(&whole) < 1.01e-6);
        for (parts, batch, budget) in [(3, 7, usize::MAX / 2), (2, 100, 2 << 20), (4, 33, 0)] {
            let fit = fit_in_parts(Method::FlipFlop, &samples, &Options::default(), parts, batch, budget);
            assert!(
                fit.converged && fit.model().unwrap().thompson(whole.model().unwrap()).unwrap() < 1e-4,
                "{sizes:?} in {budget}"
            );
            // With no memory at all, the errors take a scan of their own.
            assert_eq!(
                fit.passes > 1 + u64::from(budget == 0),
                data.shape.cells() > 1024 && budget < 1 << 30,
                "{sizes:?} in {budget}"
            );
            assert!(budget == 0 || fit.passes <= 8, "{} scans for {sizes:?}", fit.passes);
        }
    }
}

#[test]
fn units_and_offsets_do_not_matter() {
    let data = Data::new(&[7, 5], 4, 1, 6);
    let units = Mat::from_fn(5, 5, |i, j| if i == j { 1e3f64.powi(i as i32 - 2) } else { 0.0 });
    let (plain, scaled) = (
        fit(&data.samples(), json!({"tol": 1e-9})),
        fit(&data.times(1, &units).samples(), json!({"tol": 1e-9})),
    );
    let edges = |fit: &Fit| fit.model().unwrap().edges(None, usize::MAX);
    assert!(
        edges(&plain)
            .iter()
            .zip(edges(&scaled))
            .all(|(a, b)| (a.partial_correlation - b.partial_correlation).abs() < 1e-6)
    );

    for n in [30, 3000] {
        let far = Data::new(&[3, 4], n, 1, 7).map(|_, _, value| 1e5 + 1e-5 * value);
        assert!(
            far.product_residual(&fit_in_parts(
                Method::FlipFlop,
                &far.samples(),
                &Options::default(),
                2,
                1000,
                0
            )) < 1.05e-6
        );
    }
}

#[test]
fn factors_too_ill_conditioned_for_the_scatter_still_get_an_honest_residual() {
    let mut converged = Vec::new();
    for condition in [1e4f64, 1e8, 1e9, 1e10, 1e11] {
        let mut data = Data { shape: Shape::new([4, 5]).unwrap(), rows: noise(20_000, 20, 8) };
        for (mode, d) in [(0, 4), (1, 5)] {
            let rotation = noise(d, d, 9).qr().compute_Q();
            data = data.times(
                mode,
                &Mat::from_fn(d, d, |i, j| {
                    rotation[(i, j)] * condition.powf(-0.5 * j as f64 / (d - 1) as f64)
                }),
            );
        }
        let fit = fit(&data.samples(), json!({}));
        match &fit.model {
            Ok(_) => assert!(data.product_residual(&fit) < 1.05e-6, "{condition}"),
            Err(problem) => assert!(problem.contains("too ill-conditioned"), "{problem}"),
        }
        converged.push(fit.converged);
    }
    assert!(converged[1] && !converged[4]);
}

#[test]
fn input_without_a_unique_estimate_is_refused_until_it_is_shrunk() {
    let base = Data::new(&[6, 5], 400, 1, 10);
    let channel = |cell: usize| cell / 5;
    let referenced = {
        let offset = base.map(|_, _, value| f64::from(value as f32 + 40.0));
        offset.map(|row, cell, value| {
            f64::from(
                value as f32 - (0..6).map(|i| offset.rows[(row, 5 * i + cell % 5)] as f32).sum::<f32>() / 6.0,
            )
        })
    };
    assert_eq!(fit(&referenced.samples_f32(), json!({})).model.unwrap().ranks(), [5, 5]);
    let repeated = Data::new(&[8, 8], 5, 1, 13);
    let cases = [
        (
            base.map(|_, cell, value| if cell % 5 == 3 { 100.1 } else { value }).samples(),
            "mode 2, index 4 is constant",
        ),
        (
            base.map(|row, cell, value| if channel(cell) == 4 { base.rows[(row, cell - 15)] } else { value })
                .samples(),
            "mode 1, index 2, index 5 are",
        ),
        (
            Data::new(&[3, 40], 4, 1, 11).samples(),
            "exists: n = 4 (3 independent, once centred) is too few samples for mode 2",
        ),
        (Data::new(&[8, 8], 3, 1, 12).samples(), "not unique"),
        (repeated.map(|row, cell, _| repeated.rows[(row % 3, cell)]).samples(), "not unique"),
        (
            Data::new(&[20, 20], 1, 1, 14).samples(),
            "not unique: n = 1 is too few samples for mode 1 and mode 2",
        ),
    ];
    for (samples, cause) in cases {
        let problem =
            fit_in_parts(Method::FlipFlop, &samples, &Options::default(), 3, 7, 1 << 30).model.unwrap_err();
        assert!(
            problem.contains(cause)
                && problem.contains("shrinkage")
                && problem.contains(if cause.contains("index") { "omit" } else { "tlasso" }),
            "{problem}"
        );
        assert!(fit(&samples, json!({"shrinkage": 0.1})).converged, "{cause}");
    }
}

/// The dense flip-flop from some factors, taking the mode that `pick` chooses from the step and the residuals.
fn dense_steps(
    data: &Data,
    centring: &Centring,
    mut factors: Vec<Matrix>,
    steps: usize,
    pick: fn(usize, &[f64]) -> usize,
) -> Option<Matrix> {
    let scatter = data.scatter(centring);
    for step in 0..steps {
        let roots = factors.iter().map(|factor| power(factor, 0.5)).collect_vec();
        let white = kronecker(&roots) * &scatter * kronecker(&roots);
        let traces = (0..roots.len()).map(|mode| partial_trace(&data.shape, &white, mode)).collect_vec();
        let level = white.diagonal().column_vector().sum() / white.nrows() as f64;
        let residuals = traces
            .iter()
            .map(|trace| {
                distance(trace, &(Scale(level) * Mat::<f64>::identity(trace.nrows(), trace.nrows())))
            })
            .collect_vec();
        let mode = pick(step, &residuals);
        let values = traces[mode].is_all_finite().then(|| eigenvalues(&traces[mode]))?;
        let updated = &roots[mode] * inverse(&traces[mode]) * &roots[mode];
        let spectrum = (values[0] > 1e-9 * values[values.len() - 1]).then(|| eigenvalues(&updated))?;
        factors[mode] = (spectrum[0] > 1e-11 * spectrum[spectrum.len() - 1]).then_some(updated)?;
    }
    Some(kronecker(&factors))
}

#[test]
fn the_published_variants_match_dense_steps() {
    let data = Data::new(&[3, 4, 2], 10, 2, 15);
    let identities = || data.shape.sizes().iter().map(|&d| Mat::identity(d, d)).collect();
    type NextMode = fn(usize, &[f64]) -> usize;
    let variants: [(&str, NextMode); 2] = [
        ("cyclic", |step, residuals| step % residuals.len()),
        ("greedy", |_, residuals| residuals.iter().position_max_by(|a, b| a.total_cmp(b)).unwrap()),
    ];
    for ((updates, pick), steps) in variants.into_iter().cartesian_product([1, 2, 3, 7]) {
        let fit = fit(&data.samples(), json!({"updates": updates, "max_iterations": steps}));
        assert!(!fit.converged && fit.iterations == steps as u64);
        let expected = dense_steps(&data, &Centring::Cell, identities(), steps, pick).unwrap();
        assert!(distance(&precision(fit.model().unwrap()), &expected) < 1e-10, "{updates}, {steps}");
        assert!((fit.residual.unwrap() / data.product_residual(&fit) - 1.0).abs() < 1e-8);
    }
}

#[test]
fn the_count_of_samples_tells_when_two_starts_reach_one_estimate() {
    let shapes: [&[usize]; 9] =
        [&[2, 2], &[3, 3], &[2, 3], &[2, 4], &[2, 5], &[4, 6], &[3, 5], &[2, 2, 2], &[2, 3, 4]];
    // Two real 2x2 samples, or one 2x2x2, have a unique estimate on some draws only, and are always refused.
    for (sizes, n) in shapes
        .into_iter()
        .cartesian_product(1..=3)
        .filter(|&case| case != (&[2, 2], 2) && case != (&[2, 2, 2], 1))
    {
        let data = Data::new(sizes, n, 1, 16);
        let from = |seed: u64| {
            let start =
                sizes.iter().map(|&d| noise(d, 3 * d, seed)).map(|root| &root * root.transpose()).collect();
            dense_steps(&data, &Centring::Zero, start, 1500, |step, residuals| step % residuals.len())
        };
        let unique = from(1).zip(from(2)).is_some_and(|(a, b)| distance(&a, &b) < 1e-5);
        assert_eq!(fit(&data.samples(), json!({"mean": "zero"})).converged, unique, "{sizes:?} with n = {n}");
    }
}

#[test]
fn a_start_at_the_estimate_takes_no_step() {
    let samples = Data::new(&[5, 6, 3], 50, 2, 17).samples();
    let first = fit(&samples, json!({"tol": 1e-8}));
    let estimate = Method::FlipFlop.with(&Options::default(), &Job::default());
    let mut accumulator = estimate.first_pass(&first.axes, None, None).unwrap().accumulator(&estimate.job);
    accumulator.push(&samples).unwrap();
    let mut estimation =
        estimate.start(Some(accumulator), &Gaps::default(), first.model.clone().ok().map(Arc::new)).unwrap();
    let Ok(Step::Done(Outcome::Model(again))) = estimation.advance(None) else {
        panic!("the samples are in memory")
    };
    assert!(first.iterations > 3 && again.converged && again.iterations == 0);
}

#[test]
fn the_expected_errors_are_those_of_simulation() {
    for (sizes, n) in [(vec![6, 10], 30), (vec![4, 5, 8], 5), (vec![12], 100)] {
        let truth = Graph::Chain.model(Kind::Product, Shape::new(sizes).unwrap().into(), 0).unwrap();
        let fits = (0..150).map(|seed| fit(&Data::drawn(&truth, n, seed).samples(), json!({}))).collect_vec();
        for (mode, expected) in fits[0].expected_errors().unwrap().into_iter().enumerate() {
            let alone = |model: &Model| {
                let factor = &model.dense_factors()[mode];
                Model::from_factors(
                    Kind::Product,
                    vec![Scale(factor.determinant().powf(-1.0 / factor.nrows() as f64)) * factor],
                )
                .unwrap()
            };
            let squares: f64 = fits
                .iter()
                .map(|fit| alone(fit.model().unwrap()).fisher_rao(&alone(&truth)).unwrap().powi(2))
                .sum();
            let simulated = (squares / fits.len() as f64).sqrt();
            assert!((simulated / expected - 1.0).abs() < 0.1, "{simulated} against {expected}");
        }
    }
}

#[test]
fn notes_say_when_samples_are_few_and_when_index_means_dominate() {
    assert!(
        fit(&Data::new(&[20, 30], 4, 1, 18).samples(), json!({}))
            .notes
            .iter()
            .any(|note| note.contains("too few for the factor of mode 2"))
    );
    assert!(fit(&Data::new(&[5, 6], 500, 1, 18).samples(), json!({})).notes.is_empty());
    let banded =
        Data::new(&[20, 21, 4], 1, 1, 19).map(|_, cell, value| value + 30.0 * (cell % 4) as f64).samples();
    assert!(fit(&banded, json!({})).notes.iter().any(|note| note.contains("mean: [3]")));
    assert!(!fit(&banded, json!({"mean": [3]})).notes.iter().any(|note| note.contains("--mean")));
}
