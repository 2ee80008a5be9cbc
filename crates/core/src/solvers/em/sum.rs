//! The maximisation step of a sum model: its own solvers, on the expected Grams.

use std::sync::Arc;

use itertools::{Itertools, izip};

use super::{Expected, Maximiser};
use crate::linalg::{self, Matrix};
use crate::options::Sparsity;
use crate::solvers::graph;
use crate::solvers::sparse::{self, Choice};
use crate::solvers::teralasso::{Problem, least_subgradient};
use crate::{Factor, Job, Kind, Model, Options, Penalty, Result};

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

    fn charges(&self, variance: f64) -> Charges<'_> {
        Charges {
            penalty: self.options.penalty(),
            rho: self.choice.as_ref().map_or(&[], |choice| &choice.rho),
            unit: variance,
        }
    }
}

/// A penalty on the entries of a Kronecker sum, whose `rho` is in this unit and whose entries are in its inverse.
pub(super) struct Charges<'a> {
    pub penalty: Penalty,
    pub rho: &'a [f64],
    pub unit: f64,
}

impl Charges<'_> {
    fn slope(&self, mode: usize, entry: f64) -> f64 {
        self.unit
            * self
                .penalty
                .slope(self.rho.get(mode).map_or(0.0, |rho| rho / self.unit), entry.abs() * self.unit)
    }

    /// The largest entry of the least subgradient, each over the geometric mean of its indices' `scales`.
    pub fn residual(&self, model: &Model, gradients: &[Matrix], scales: &[Vec<f64>]) -> f64 {
        let of_mode = |(mode, (factor, gradient, scales)): (usize, (&Factor, &Matrix, &Vec<f64>))| {
            let least = |(j, i): (usize, usize)| {
                let slope = if i == j { 0.0 } else { self.slope(mode, factor[(i, j)]) };
                least_subgradient(factor[(i, j)], gradient[(i, j)], slope).abs()
                    / (scales[i] * scales[j]).sqrt()
            };
            linalg::greatest(
                (0..scales.len()).flat_map(|j| (j..scales.len()).map(move |i| (j, i))).map(least),
            )
        };
        linalg::greatest(izip!(model.factors(), gradients, scales).enumerate().map(of_mode))
    }

    /// The derivative of the penalty along the factors themselves.
    pub fn total(&self, model: &Model) -> f64 {
        let of_mode = |(mode, factor): (usize, &Factor)| {
            2.0 * factor.edges().map(|(_, _, entry)| self.slope(mode, entry) * entry.abs()).sum::<f64>()
                / factor.size() as f64
        };
        model.factors().iter().enumerate().map(of_mode).sum()
    }
}

impl Maximiser for Sum {
    const KIND: Kind = Kind::Sum;

    /// The largest entry of the least subgradient, on the scale of correlations.
    fn residual(&mut self, model: &Model, expected: &Expected) -> Result<f64> {
        let grams = expected.grams(model);
        let gradients =
            izip!(&grams.grams, model.inverse_traces()?).map(|(gram, fitted)| gram - fitted).collect_vec();
        self.residual = self.charges(grams.variance()).residual(
            model,
            &gradients,
            &grams.grams.iter().map(linalg::diagonal).collect_vec(),
        );
        Ok(self.residual)
    }

    fn balance(&self, model: &Model, expected: &Expected) -> (f64, f64) {
        (1.0, self.charges(linalg::mean_diagonal(&expected.gram(0))).total(model))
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
