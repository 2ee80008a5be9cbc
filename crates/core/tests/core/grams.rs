use itertools::Itertools;
use kronfusion_core::*;
use proptest::prelude::*;

use crate::dense::*;

fn centrings() -> impl Strategy<Value = Option<Centring>> {
    prop::sample::select(vec![
        None,
        Some(Centring::Cell),
        Some(Centring::Grand),
        Some(Centring::Zero),
        Some(Centring::Modes(vec![0])),
    ])
}

fn assert_grams(found: &Grams, shape: &Shape, scatter: &Matrix, tolerance: f64) {
    for (mode, gram) in found.grams.iter().enumerate() {
        let expected = partial_trace(shape, scatter, mode);
        assert!(
            (gram - &expected).norm_max() <= tolerance * expected.norm_max().max(1e-300),
            "mode {mode}: {gram:?} {expected:?}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn stored_parts_merge_to_the_dense_grams(
        sizes in prop::collection::vec(1..6usize, 1..5),
        parts in prop::collection::vec(0..5usize, 1..6),
        centring in centrings(),
        seed in 0..1000u64,
    ) {
        let n: usize = parts.iter().sum();
        prop_assume!(n > 0);
        let data = Data::new(&sizes, n, 1, seed);
        let accumulator = || GramAccumulator::new(data.shape.clone().into(), centring.clone()).unwrap();
        let (mut stored, mut partial, mut start) = (accumulator(), accumulator(), 0);
        for rows in parts {
            let mut part = accumulator();
            (start..start + rows).for_each(|row| part.push(&data.samples().slice(row..row + 1)).unwrap());
            part.clone().state().unwrap().into_iter().for_each(|state| partial.merge(state).unwrap());
            for grams in part.finish().unwrap().into_iter() {
                grams.validate().unwrap();
                stored.merge(grams).unwrap();
            }
            start += rows;
        }
        let used = centring.clone().unwrap_or(Centring::default_for(n as u64));
        for found in [stored.finish().unwrap().unwrap(), partial.finish().unwrap().unwrap(), data.grams(centring.clone())] {
            prop_assert_eq!((found.n, &found.centring), (n as u64, &used));
            assert_grams(&found, &data.shape, &data.scatter(&used), 1e-11);
        }
    }

    #[test]
    fn partial_traces_are_the_grams_of_the_whitened_scatter(
        sizes in prop::collection::vec(1..6usize, 1..4),
        n in 2..9usize,
        centring in centrings(),
        seed in 0..1000u64,
    ) {
        let data = Data::new(&sizes, n, 2, seed);
        let model = Graph::Random.model(Kind::Product, data.shape.clone().into(), seed).unwrap();
        let mean = centring.as_ref().map(ToString::to_string);
        let estimate = Method::PartialTraces.with(&options(Method::PartialTraces, serde_json::json!({"mean": mean})), &Job::default());
        let accumulator = || estimate.first_pass(model.axes(), Some(&model), None).unwrap().accumulator(&estimate.job);
        let (mut whole, mut part) = (accumulator(), accumulator());
        whole.push(&data.samples().slice(0..n / 2)).unwrap();
        part.push(&data.samples().slice(n / 2..n)).unwrap();
        whole.merge(part.state().unwrap()).unwrap();
        let step = estimate.start(Some(whole), &Gaps::default(), None).unwrap().advance(None);
        let Ok(Step::Done(Outcome::Statistics(traces))) = step else { panic!("{step:?}") };
        let root = power(&precision(&model), 0.5);
        let white = &root * data.scatter(&centring.unwrap_or(Centring::Cell)) * &root;
        assert_grams(&traces, &data.shape, &white, 1e-10);
    }
}

#[test]
fn a_mean_a_billion_times_the_spread_costs_nothing() {
    let data = Data::new(&[3, 4], 5000, 1, 1).map(|_, _, value| value + 1e9);
    for centring in [Centring::Cell, Centring::Grand] {
        let mut accumulator =
            GramAccumulator::new(data.shape.clone().into(), Some(centring.clone())).unwrap();
        let samples = data.samples();
        [0, 1, 8, 3000, 5000]
            .iter()
            .tuple_windows()
            .for_each(|(&a, &b)| accumulator.push(&samples.slice(a..b)).unwrap());
        assert_grams(&accumulator.finish().unwrap().unwrap(), &data.shape, &data.scatter(&centring), 1e-10);
    }
}

#[test]
fn threads_do_not_change_the_grams_of_many_small_samples_or_of_one_large() {
    for (sizes, n) in [(vec![4, 6], 200_000), (vec![150, 7, 340], 2), (vec![500, 700], 1)] {
        let shape = Shape::new(sizes).unwrap();
        let data = Data { rows: noise(n, shape.cells(), 2), shape };
        let with = |threads| {
            rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .unwrap()
                .install(|| data.grams(Some(Centring::Zero)))
        };
        let (one, four) = (with(1), with(4));
        assert!(one.grams.iter().zip(&four.grams).all(|(a, b)| distance(a, b) < 1e-12));
        assert!(
            (four.variance() / (data.rows.squared_norm_l2() / (n * data.shape.cells()) as f64) - 1.0).abs()
                < 1e-12
        );
    }
}

#[test]
fn statistics_without_cell_means_cannot_be_given_them() {
    let data = Data::new(&[2, 3], 4, 1, 3);
    let mut accumulator = GramAccumulator::new(data.shape.clone().into(), Some(Centring::Cell)).unwrap();
    let error = accumulator.merge(data.grams(Some(Centring::Grand))).unwrap_err();
    assert!(error.to_string().contains("stored with mean 'grand'"), "{error}");
}

#[test]
fn squares_that_overflow_are_refused() {
    let data = Data::new(&[2, 3], 4, 1, 3).map(|_, _, value| value * 1e200);
    let mut accumulator = GramAccumulator::new(data.shape.clone().into(), None).unwrap();
    accumulator.push(&data.samples()).unwrap();
    assert!(accumulator.finish().unwrap_err().to_string().contains("overflow"));
    assert!(flip_flop(&data.samples(), &Options::default()).unwrap().model.unwrap_err().contains("overflow"));
}

#[test]
fn a_gram_that_no_samples_have_is_refused() {
    let mut grams = Data::new(&[2, 3], 20, 1, 0).grams(None);
    grams.check_semidefinite().unwrap();
    let too_large = 2.0 * (grams.grams[0][(0, 0)] * grams.grams[0][(1, 1)]).sqrt();
    (grams.grams[0][(0, 1)], grams.grams[0][(1, 0)]) = (too_large, too_large);
    assert!(
        grams.check_semidefinite().unwrap_err().to_string().contains("mode 1 is not positive semidefinite")
    );
}
