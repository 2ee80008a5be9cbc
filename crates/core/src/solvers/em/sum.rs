//! The maximisation step of a sum model: its own solvers, on the expected Grams.

use std::sync::Arc;

use itertools::{Itertools, izip};

use super::{Expected, Maximiser};
use crate::linalg::{self, Matrix};
use crate::options::Sparsity;
use crate::solvers::graph;
use crate::solvers::sparse::{self, Choice};
use crate::solvers::teralasso::Problem;
use crate::{Job, Kind, Model, Options, Penalty, Result};

/// The next expectation will move the solution again, so it is found only to this share of the residual.
const STEP_ACCURACY: f64 = 0.01;
/// A graph is chosen from a solution of this accuracy.
const CHOICE_ACCURACY: f64 = 1e-4;

#[derive(Debug, Clone)]
pub(crate) struct Sum {
    options: Arc<Options>,
    /// `None` until a graph or a penalty has been chosen.
    pub choice: Option<Choice>,
    residual: f64,
}

impl Sum {
    pub fn new(options: &Arc<Options>) -> Self {
        Self { options: Arc::clone(options), choice: None, residual: f64::INFINITY }
    }

    /// The penalty's derivative at an entry of a mode, in the units of samples with this variance.
    fn slope(&self, mode: usize, entry: f64, variance: f64) -> f64 {
        let rho = self.choice.as_ref().and_then(|choice| choice.rho.get(mode)).copied().unwrap_or(0.0);
        variance * self.options.penalty().slope(rho / variance, entry.abs() * variance)
    }
}

impl Maximiser for Sum {
    const KIND: Kind = Kind::Sum;

    /// The largest entry of the least subgradient, on the scale of correlations.
    fn residual(&mut self, model: &Model, expected: &Expected) -> Result<f64> {
        let (grams, mut worst) = (expected.grams(model), Vec::new());
        for (mode, (gram, factor)) in grams.grams.iter().zip(model.factors()).enumerate() {
            let (gradient, variance, d) =
                (gram - model.mode_covariance(mode)?, grams.variance(), gram.nrows());
            let least = |(j, i): (usize, usize)| {
                let (entry, gradient) = (factor[(i, j)], gradient[(i, j)]);
                let slope = if i == j { 0.0 } else { self.slope(mode, entry, variance) };
                let least = if entry == 0.0 {
                    (gradient.abs() - slope).max(0.0)
                } else {
                    (gradient + slope.copysign(entry)).abs()
                };
                least / (gram[(i, i)] * gram[(j, j)]).sqrt()
            };
            worst.push(linalg::greatest((0..d).flat_map(|j| (j..d).map(move |i| (j, i))).map(least)));
        }
        self.residual = linalg::greatest(worst);
        Ok(self.residual)
    }

    fn balance(&self, model: &Model, expected: &Expected) -> (f64, f64) {
        let variance = linalg::mean_diagonal(&expected.gram(0));
        let of_mode = |(mode, factor): (usize, &crate::Factor)| {
            let charges = factor.edges().map(|(_, _, entry)| self.slope(mode, entry, variance) * entry.abs());
            2.0 * charges.sum::<f64>() / factor.size() as f64
        };
        (1.0, model.factors().iter().enumerate().map(of_mode).sum())
    }

    fn maximise(
        &mut self,
        model: &Model,
        expected: Expected,
        choosing: bool,
        job: &Job,
    ) -> Result<(Vec<Matrix>, bool)> {
        let (grams, penalty) = (expected.grams(model), self.options.penalty());
        let (variance, is_given) = (grams.variance(), matches!(self.options.sparsity, Sparsity::Rho(_)));
        let scaled =
            |factors: &[Matrix], by: f64| factors.iter().map(|factor| faer::Scale(by) * factor).collect_vec();
        let start = scaled(&model.dense_factors(), variance);
        if choosing && !(is_given && self.choice.is_some()) {
            let (choice, solved) = sparse::solve_sum(&grams, &self.options.roughly(CHOICE_ACCURACY), job)?;
            let changed =
                izip!(&start, &solved.factors).any(|(before, after)| graph::differs_much(before, after));
            let is_first = self.choice.replace(choice).is_none();
            return Ok((scaled(&solved.factors, variance.recip()), !is_given && (changed || is_first)));
        }
        let tol = (STEP_ACCURACY * self.residual.min(1.0)).max(self.options.tol / 100.0);
        let factors = if penalty == Penalty::Count {
            graph::refit_sum(&grams, start, tol, job)?
        } else {
            let rho =
                self.choice.iter().flat_map(|choice| &choice.rho).map(|rho| rho / variance).collect_vec();
            let problem = Problem::new(&grams.axes, 0, &grams.grams, variance)?;
            problem
                .solve_penalised(
                    (penalty, &rho),
                    Some(start),
                    tol.max(self.options.tol / 10.0),
                    None,
                    &job.quiet(),
                )?
                .point
                .factors
        };
        Ok((scaled(&factors, variance.recip()), false))
    }
}
