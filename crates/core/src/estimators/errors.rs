//! What a fit says of its own errors.

use std::sync::Arc;

use itertools::Itertools;

use super::Fitting;
use crate::inference::{Gauge, worth_of};
use crate::model::whitener;
use crate::solvers::graph;
use crate::units::FEWEST_UNITS;
use crate::{Error, Grams, Kind, Model, Options, Part, Result, linalg, message};

impl Fitting {
    pub fn gauge(&self) -> Gauge {
        let cells = self.fit.n as f64 * self.axes().shape().cells() as f64;
        Gauge {
            axes: self.axes().clone(),
            n: self.fit.n,
            observed: 1.0 - self.fit.missing_cells.unwrap_or(0) as f64 / cells,
            census: Arc::clone(&self.census),
            scans: self.scans.clone(),
            job: self.job.clone(),
        }
    }

    /// Records the error of each factor of a product model, from design `effects` that are known or are measured now.
    pub async fn measure_errors(&mut self, model: &Model, effects: Option<Vec<f64>>) -> Result<()> {
        let gauge = self.gauge();
        if !self.wants_errors || gauge.units() < FEWEST_UNITS {
            return Ok(());
        }
        let effects = match effects {
            None => match gauge.effects(model, 0).await {
                Err(Error::Memory(cause) | Error::NoEstimate(cause)) => {
                    self.note(&cause.after("the errors were not measured, as "));
                    None
                }
                effects => effects?,
            },
            known => known,
        };
        let spent = self.fit.centring.as_ref().is_some_and(|centring| centring.is_per_cell(model.shape()));
        let kind = (self.fit.penalty.is_some(), self.fit.shrinkage.unwrap_or(0.0), spent);
        self.fit.errors = effects.map(|effects| gauge.errors(model, &effects, kind));
        Ok(())
    }

    /// Notes a Gaussian product model whose cells vary far more or less than the samples' do.
    pub fn check_variance(&mut self, model: &Model) -> Result<()> {
        /// The ratio of the standard deviations. Sampling error alone stays well below it.
        const FAR: f64 = 1.5;
        let (ours, theirs) = (model.variance()?.sqrt(), self.variance.sqrt());
        if model.tails().is_none() && (ours / theirs).ln().abs() > FAR.ln() {
            let [ours, theirs] = [ours, theirs].map(|deviation| crate::solvers::rounded(deviation, 3));
            self.note(&message![
                format!("a cell's standard deviation is {ours} under this model and {theirs} in the samples, so the model misses \
                         much of how they vary together");
                "do not rely on its covariance, and see which model predicts best with ", Part::Estimator("compare_models".into())
            ]);
        }
        Ok(())
    }

    /// Lets a graph that is chosen from mode Grams count the samples at their worth, if they have units.
    pub async fn weigh_units(&mut self, grams: &Grams) -> Result<()> {
        /// Keeps the inverse of a singular Gram in bounds.
        const RIDGE: f64 = 0.05;
        if !self.census.has_units || !self.options.chooses_by_count() {
            return Ok(());
        }
        let (gauge, mut effects) = (self.gauge(), Vec::new());
        // Only the mode itself is whitened, as the estimator does not whiten the others.
        for (mode, independence) in graph::independence(grams).into_iter().enumerate() {
            let factor = |(k, gram): (usize, &crate::Matrix)| {
                let mut padded = gram.clone();
                (0..gram.nrows()).for_each(|i| padded[(i, i)] += RIDGE * gram[(i, i)]);
                let root = linalg::cholesky(padded).filter(|_| k == mode);
                root.map_or_else(
                    || crate::Matrix::identity(gram.nrows(), gram.nrows()),
                    |root| whitener::square(&linalg::invert_lower(&root)),
                )
            };
            let factors = grams.grams.iter().enumerate().map(factor).collect_vec();
            let model = Model::new(Kind::Product, grams.axes.clone(), grams.fitted_mean(), factors)?;
            effects.push(gauge.effects(&model, 0).await?.map_or(1.0, |effects| effects[mode] * independence));
        }
        self.count_at(&effects);
        Ok(())
    }

    /// Lets later choices of a graph count the samples at these design effects. Returns whether that changes anything.
    pub fn count_at(&mut self, effects: &[f64]) -> bool {
        let worth = worth_of(effects).filter(|_| self.options.chooses_by_count());
        self.options = Arc::new(Options { worth, ..Options::clone(&self.options) });
        self.options.worth.is_some()
    }
}
