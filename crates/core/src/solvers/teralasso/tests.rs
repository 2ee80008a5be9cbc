//! Each stage by itself, as the whole solver would hide one that has stopped working.

use faer::{Mat, Scale};

use super::hessian::{Hessian, Support};
use super::*;
use crate::{GramAccumulator, Graph, Kind, Samples};

fn problem(sizes: &[usize]) -> Problem {
    let shape = Shape::new(sizes.iter().copied()).unwrap();
    let truth = Graph::Chain.model(Kind::Sum, shape.clone().into(), 0).unwrap();
    let mut pass = GramAccumulator::new(shape.clone().into(), None).unwrap();
    pass.push(&Samples::new(shape, truth.sample(&(0..60).collect_vec()).unwrap()).unwrap()).unwrap();
    let grams = pass.finish().unwrap().unwrap();
    Problem::new(&grams.axes, 0, &grams.grams, grams.variance()).unwrap().with_rho(&[0.05; 3])
}

/// Asserts that a stage reaches a residual of 1e-8 from the diagonal start, in at most so many iterations.
fn converges(sizes: &[usize], most: usize, stage: impl Fn(&mut Search<'_>) -> Result<()>) {
    let (problem, job) = (&problem(sizes), &Job::default());
    let best = problem.evaluate(problem.start().unwrap()).unwrap();
    assert!(best.residual > 0.1);
    let mut search = Search { problem, job, tol: 1e-8, limit: most, iterations: 0, best };
    stage(&mut search).unwrap();
    assert!(search.best.residual <= 1e-8, "{:e} after {}", search.best.residual, search.iterations);
}

#[test]
fn newton_converges_in_a_few_steps() {
    converges(&[9, 12], 12, |search| {
        (0..2).try_for_each(|_| newton::descend(search, Solver::Iterative(1e3)).map(drop))
    });
}

#[test]
fn admm_converges_by_itself() {
    converges(&[9, 12], 150, |search| {
        let mut admm = Admm::new(search.problem, &search.best, search.job);
        while !search.done() {
            admm.step()?;
            search.count_iteration()?;
            search.offer(search.problem.evaluate(admm.sparse())?);
        }
        Ok(())
    });
}

#[test]
fn the_proximal_method_finishes_from_a_few_steps_of_admm() {
    converges(&[6, 7, 8], 25, |search| {
        let mut admm = Admm::new(search.problem, &search.best, search.job);
        (0..5).try_for_each(|_| admm.step())?;
        proximal::finish(search, &admm)
    });
}

#[test]
fn descent_by_columns_solves_one_mode() {
    converges(&[30], 40, columns::descend);
}

#[test]
fn every_form_of_the_hessian_is_the_derivative_of_the_gradient() {
    let problem = problem(&[4, 5, 3]);
    let point = problem.solve(None, 1e-8, None, &Job::default()).unwrap().point;
    let support = Support::new(&problem.sizes, |_, i, j| (i + j) % 3 != 0);
    let step = (0..support.iter().count()).map(|at| (at as f64).sin()).collect_vec();
    // `evaluate` shifts the factors as it sees fit, so this takes the gradient from the spectra.
    let gradient = |length: f64| {
        let moved = point
            .factors
            .iter()
            .zip(support.scatter(&step))
            .map(|(factor, step)| factor + Scale(length) * step);
        let eigen = moved.map(|factor| Eigen::of(&factor).unwrap()).collect_vec();
        let values = eigen.iter().map(|eigen| eigen.values.clone()).collect_vec();
        let spectrum = crate::model::spectrum::Spectrum::new(&values);
        support
            .gather(&(0..3).map(|k| -eigen[k].with_values(&spectrum.marginal(k))).collect::<Vec<Mat<f64>>>())
    };
    let expected =
        gradient(1e-5).iter().zip(gradient(-1e-5)).map(|(up, down)| (up - down) / 2e-5).collect_vec();
    let hessian = Hessian::new(&point.eigen, &point.spectrum);
    let exact = |step: &[f64]| support.gather(&hessian.apply(&support.scatter(step), &[0.0; 3]));
    let solved = hessian.solve(&support, &[1e-12; 3], expected.clone(), |_| false).unwrap();
    for found in
        [exact(&step), hessian.restrict::<f64>(&support, &hessian.terms(1e-12)).apply(&step), exact(&solved)]
    {
        assert!(
            found.iter().zip_eq(&expected).all(|(a, b)| (a - b).abs() < 1e-7),
            "{found:?} against {expected:?}"
        );
    }
}
