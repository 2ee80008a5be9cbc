//! Modes of lower rank, against the plain fit of the same samples in coordinates of the subspace.

use faer::Mat;
use kronfusion_core::*;

use crate::dense::*;
use crate::flip_flop::fit_in_parts;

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
