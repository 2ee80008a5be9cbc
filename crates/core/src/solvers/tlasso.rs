//! Tlasso (Sun, Wang, Liu and Cheng): the flip-flop with a graphical lasso in place of each inverse.

use itertools::Itertools;

use super::flip_flop::{FlipFlop, Iterate, Update, diverged};
use super::sparse::{self, Choice, Family};
use super::teralasso::Problem;
use crate::linalg::{self, Matrix};
use crate::model::whitener;
use crate::options::Sparsity;
use crate::{Axes, Job, Options, Result};

/// The other modes will move a factor again, so it is solved only to this share of the largest residual.
const STEP_ACCURACY: f64 = 0.02;
/// Below this residual the mode Grams move by less than their sampling error, and a penalty can be chosen.
const SETTLED: f64 = 1e-2;
/// How often the penalties for a number of edges are sought again, as those of the other modes change them.
const SEARCHES: usize = 6;

/// Makes each factor the graphical lasso of its mode's correlations.
#[derive(Debug, Clone)]
pub(crate) struct Lasso {
    axes: Axes,
    /// With their exact zeros.
    factors: Vec<Matrix>,
    rho: Vec<f64>,
    tol: f64,
}

/// Iterates to the tolerance, at the penalty that the options ask for.
pub(crate) async fn solve(
    solver: &mut FlipFlop<'_>,
    axes: &Axes,
    n: u64,
    options: &Options,
    job: &Job,
) -> Result<(Iterate<Lasso>, Choice)> {
    let shape = axes.shape();
    let (rho, searches, wanted) = match &options.sparsity {
        Sparsity::Rho(rho) => (rho.expand("rho", shape)?, 0, Vec::new()),
        Sparsity::Chosen => (sparse::unit_penalties(shape, n), 1, Vec::new()),
        Sparsity::Edges(edges) => (
            sparse::unit_penalties(shape, n),
            SEARCHES,
            sparse::reachable(&edges.expand("edges", shape)?, shape),
        ),
    };
    let factors = solver.first_roots().iter().map(whitener::square).collect();
    let mut choice = Choice { rho: rho.clone(), ..Choice::default() };
    let mut iterate =
        solver.begin(Lasso { axes: axes.clone(), factors, rho, tol: options.tol }, None).await?;
    solver.converge(&mut iterate, if searches > 0 { options.tol.max(SETTLED) } else { options.tol }).await?;
    for _ in 0..searches {
        let (grams, independence) = (solver.mode_grams(&mut iterate).await?, vec![1.0; shape.order()]);
        let unlimited = Options { max_iterations: None, ..options.clone() };
        choice = Family::of_correlations(axes, n, &grams, &independence)?.choose(&unlimited, job)?.0;
        iterate.update.rho.clone_from(&choice.rho);
        iterate.forget();
        solver.converge(&mut iterate, options.tol).await?;
        let mut counts = iterate.update.factors.iter().map(linalg::edge_count).zip(&wanted);
        if counts.all(|(edges, &wanted)| sparse::near(edges, wanted)) {
            break;
        }
    }
    Ok((iterate, choice))
}

impl Lasso {
    /// The graphical lasso of one mode, the current factor on its scale, and the standard deviations.
    fn problem(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<(Problem, Matrix, Vec<f64>)> {
        let (problem, deviations) =
            Problem::of_correlations(&self.axes, mode, &whitener::unwhitened(trace, root))?;
        let mut factor = linalg::scaled(&self.factors[mode], &deviations);
        // Its overall scale belongs to no mode. The inverse of the right one has a unit diagonal.
        let inverse = linalg::invert_lower(root);
        let variances = inverse
            .row_iter()
            .zip(&deviations)
            .map(|(row, deviation)| row.squared_norm_l2() / deviation.powi(2));
        factor *= faer::Scale(linalg::mean(&variances.collect_vec()));
        Ok((problem.with_rho(&self.rho[mode..=mode]), factor, deviations))
    }
}

impl Update for Lasso {
    const IS_EXACT: bool = false;

    fn residual(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<f64> {
        let (problem, factor, _) = self.problem(mode, trace, root)?;
        Ok(problem.evaluate(vec![factor])?.residual)
    }

    fn apply(
        &mut self,
        mode: usize,
        trace: &Matrix,
        root: &mut Matrix,
        largest: f64,
        job: &Job,
    ) -> Result<f64> {
        let (problem, factor, deviations) = self.problem(mode, trace, root)?;
        let tol = (STEP_ACCURACY * largest.min(1.0)).max(self.tol / 4.0);
        let solution = problem.solve(Some(vec![factor]), tol, None, job)?;
        let scales = deviations.iter().map(|deviation| deviation.recip()).collect_vec();
        self.factors[mode] = linalg::scaled(&solution.point.factors[0], &scales);
        *root = whitener::root(&self.factors[mode]).ok_or_else(|| diverged(&self.axes, mode))?;
        Ok(solution.point.residual)
    }

    fn factors(&self, _: &[Matrix]) -> Vec<Matrix> {
        self.factors.clone()
    }
}
