//! The maximisation step of a product model: a sweep of the flip-flop on the expected statistics.

use itertools::Itertools;

use super::{Expected, Maximiser};
use crate::linalg::{self, Matrix};
use crate::model::whitener;
use crate::options::Tuned;
use crate::passes::at_once;
use crate::solvers::flip_flop::{Inverse, Iterate, Shrinkage, Update, choose_shrinkage, improve};
use crate::{Centring, Job, Kind, Model, Result};

/// How the factors of one product estimator follow from expected statistics.
pub(crate) trait Rule: Clone + Send {
    type Update: Update;

    fn needs_variances(&self) -> bool {
        false
    }

    /// Chooses a graph or a weight again, or has the next update do so.
    fn reconsider(&mut self, model: &Model, expected: &Expected, job: &Job) -> Result<()>;

    /// The update that starts from a model.
    fn update(&self, model: &Model, expected: &Expected) -> Result<Self::Update>;

    /// Takes that update back after its sweep. Returns whether what was chosen is much changed.
    fn conclude(&mut self, update: Self::Update) -> bool;
}

#[derive(Debug, Clone)]
pub(crate) struct Product<R>(pub R);

impl<R: Rule> Product<R> {
    /// An iterate at the model, which has recorded the expected traces.
    fn measured(&self, model: &Model, expected: &Expected) -> Result<Iterate<R::Update>> {
        let mut iterate = Iterate::new(self.0.update(model, expected)?, model.roots()?.roots().to_vec());
        iterate.record(&traces(model, expected))?;
        Ok(iterate)
    }
}

fn traces(model: &Model, expected: &Expected) -> Vec<(usize, Matrix)> {
    (0..model.shape().order()).map(|mode| (mode, expected.gram(mode))).collect()
}

impl<R: Rule> Maximiser for Product<R> {
    const KIND: Kind = Kind::Product;

    fn needs_variances(&self) -> bool {
        self.0.needs_variances()
    }

    fn residual(&mut self, model: &Model, expected: &Expected) -> Result<f64> {
        let iterate = self.measured(model, expected)?;
        Ok(linalg::greatest([(iterate.scale.max(1.0) * iterate.residual()).hypot(iterate.scale - 1.0)]))
    }

    /// Shrinkage adds to the trace, so the samples' own part of it must be less.
    fn balance(&self, model: &Model, expected: &Expected) -> (f64, f64) {
        let (trace, roots) = (expected.gram(0), model.roots().map(|whitener| whitener.roots()));
        let update = self.needs_variances().then(|| self.0.update(model, expected).ok()).flatten();
        let adjusted = update
            .zip(roots.ok())
            .map(|(update, roots)| linalg::mean_diagonal(&update.adjust(0, &trace, roots)));
        (adjusted.map_or(1.0, |adjusted| linalg::mean_diagonal(&trace) / adjusted), 0.0)
    }

    fn maximise(
        &mut self,
        model: &Model,
        expected: Expected,
        choosing: bool,
        job: &Job,
    ) -> Result<(Vec<Matrix>, bool)> {
        if choosing {
            self.0.reconsider(model, &expected, job)?;
        }
        let (mut iterate, traces) = (self.measured(model, &expected)?, traces(model, &expected));
        let grams = iterate
            .traces
            .iter()
            .flatten()
            .zip(&iterate.roots)
            .map(|(trace, root)| whitener::unwhitened(trace, root));
        let (grams, scale) = (grams.collect_vec(), iterate.scale);
        at_once(improve(&mut iterate, &traces, (expected.into_guide(), choosing), job))?;
        // To first order, each new factor multiplies the mean square of the whitened samples by its own ratio.
        let mut factors = iterate.update.factors(&iterate.roots);
        let ratios = factors
            .iter()
            .zip(&grams)
            .map(|(factor, gram)| linalg::inner(factor, gram) / gram.nrows() as f64);
        let mean_square = scale * ratios.product::<f64>();
        factors[0] *= faer::Scale(mean_square.recip());
        Ok((factors, self.0.conclude(iterate.update) && choosing))
    }
}

/// The rule of the maximum-likelihood estimate.
#[derive(Debug, Clone)]
pub(crate) struct Dense {
    asked: Tuned,
    pub shrinkage: f64,
    changed: bool,
}

impl Dense {
    pub fn new(asked: Tuned) -> Self {
        Self { asked, shrinkage: if let Tuned::Given(weight) = asked { weight } else { 1.0 }, changed: false }
    }
}

impl Rule for Dense {
    type Update = Inverse;

    fn needs_variances(&self) -> bool {
        self.asked != Tuned::Given(0.0)
    }

    fn reconsider(&mut self, model: &Model, expected: &Expected, job: &Job) -> Result<()> {
        /// A weight within this factor of the best predicts as well.
        const NEAR: f64 = 1.5;
        if self.asked == Tuned::Auto {
            // The completed samples are centred, but a mean of each cell has still used one of them up.
            let centring =
                if expected.centring.is_per_cell(model.shape()) { Centring::Cell } else { Centring::Zero };
            let weight = choose_shrinkage(model.axes(), &centring, expected.samples(), expected.n, job)?;
            self.changed = (weight / self.shrinkage).ln().abs() > NEAR.ln() || self.shrinkage == 1.0;
            self.shrinkage = if self.changed { weight } else { self.shrinkage };
        }
        Ok(())
    }

    fn update(&self, model: &Model, expected: &Expected) -> Result<Inverse> {
        let shrinkage = self
            .needs_variances()
            .then(|| Shrinkage::new(model.shape(), self.shrinkage, expected.variances()));
        Ok(Inverse { axes: model.axes().clone(), shrinkage: shrinkage.transpose()?.map(Into::into) })
    }

    fn conclude(&mut self, _: Inverse) -> bool {
        self.changed
    }
}
