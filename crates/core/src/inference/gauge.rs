//! What samples are worth: the design effect of each mode, which is the variance of its factor between units over that
//! of independent Gaussian samples. Heavy tails and repeated subjects both raise it.

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;

use crate::passes::{Influence, InfluencePass, InfluenceRequest, Pass, Scans, Sketch, Split, SplitRequest};
use crate::solvers::rounded;
use crate::units::{Census, Dealing, FEWEST_UNITS};
use crate::{Axes, Job, Lease, Matrix, Model, Result, Samples, linalg};

/// The samples of one group, as far as their errors need them.
#[derive(Debug, Clone)]
pub(crate) struct Gauge {
    pub axes: Axes,
    pub n: u64,
    /// The share of the cells that are not missing.
    pub observed: f64,
    pub census: Arc<Census>,
    pub scans: Scans,
    pub job: Job,
}

/// The share of each mode's fibres that count in the choice of a graph, unless all do.
pub(crate) fn worth_of(effects: &[f64]) -> Option<Vec<f64>> {
    /// Gaussian samples seldom measure more by chance, and less would change few edges.
    const NOTABLE: f64 = 1.15;
    let share = |&effect: &f64| if effect > NOTABLE { rounded(effect, 2).recip() } else { 1.0 };
    Some(effects.iter().map(share).collect_vec()).filter(|shares| shares.iter().any(|&share| share < 1.0))
}

/// The fibres of a mode in one sample, within the model's subspace.
pub(super) fn fibres(model: &Model, mode: usize) -> f64 {
    (model.dimension() / model.factors()[mode].rank()) as f64
}

/// The effect for N `fibres`, given the variance of a Gram T of trace 1 and its squared norm.
fn effect(variance: f64, squared_norm: f64, fibres: f64) -> f64 {
    // N times that variance for Gaussian fibres, which is (d + 2)(d − 1) / d² where T is I / d.
    let gaussian = 1.0 + squared_norm - 2.0 * squared_norm * squared_norm;
    if gaussian > 1e-9 { variance.max(0.0) * fibres / gaussian } else { 1.0 }
}

/// About ‖log(I + E)‖², as tr M + tr M⁻¹ − 2d for M = I + E. One unit can hold most of a direction's variance, and
/// ‖E‖² then falls far short.
fn squared_log(mut change: Matrix) -> f64 {
    let (linear, d) = (change.squared_norm_l2(), change.nrows() as f64);
    linalg::shift_diagonal(&mut change, 1.0);
    let sum = trace(&change);
    linalg::cholesky(change)
        .map_or(linear, |root| sum + linalg::invert_lower(&root).squared_norm_l2() - 2.0 * d)
}

pub(super) fn trace(gram: &Matrix) -> f64 {
    linalg::mean_diagonal(gram) * gram.nrows() as f64
}

impl Gauge {
    /// The number of units.
    pub fn units(&self) -> u64 {
        if self.census.has_units { self.census.count(None) } else { self.n }
    }

    /// A random share of the samples, in a random order, that is the same whatever the order of the rows.
    pub async fn sketch(&self) -> Result<Vec<Samples>> {
        if let Some(known) = self.scans.sketch.get() {
            return Ok(known.clone());
        }
        let made = self.scans.run::<Sketch>(&self.axes, (!self.scans.is_held(), self.n)).await?;
        Ok(self.scans.sketch.get_or_init(|| made.batches()).clone())
    }

    /// As many folds as are useful and cheap to hold.
    pub fn most_folds(&self) -> usize {
        /// More would hardly narrow Student's t, and the Grams of all are kept to about 32 MB.
        const MOST: usize = 64;
        const ENTRIES: usize = 1 << 22;
        /// Up to so many units, and so many multiply-adds for them, each has a fold, so that nothing depends on their hashes.
        const SINGLY: (usize, usize) = (512, 1 << 22);
        let (shape, units) = (self.axes.shape(), self.units() as usize);
        let is_cheap = units <= SINGLY.0
            && shape.sizes().iter().map(|&d| d.saturating_pow(3)).all(|work| work <= SINGLY.1 / units.max(1));
        (ENTRIES / self.census.side_hashes().len() / shape.factor_entries())
            .clamp(FEWEST_UNITS as usize, if is_cheap { MOST.max(units) } else { MOST })
    }

    /// The units in so many folds.
    pub async fn deal(&self, folds: usize) -> Result<Dealing> {
        let mut units = self.census.first_units();
        if units.is_empty() && self.n <= Sketch::size(self.axes.shape()).max(4 * folds) as u64 {
            units.extend(
                self.sketch()
                    .await?
                    .iter()
                    .flat_map(|batch| batch.origins().into_owned())
                    .map(|origin| origin.unit),
            );
        }
        Ok(Dealing::new(units, folds.min(self.units() as usize)))
    }

    /// The influence of each fold of each group, under that group's model; and the memory for them.
    pub(super) async fn by_fold(
        &self,
        models: Vec<Arc<Model>>,
        dealing: Dealing,
    ) -> Result<(Vec<Vec<Option<Influence>>>, Lease)> {
        let requests = models.into_iter().map(|model| InfluenceRequest { model, of_each: false });
        let request =
            SplitRequest::new::<InfluencePass>(dealing, self.census.side_hashes().into_iter().zip(requests));
        let lease = self
            .job
            .require(Split::state_bytes(self.axes.shape(), &request), || "leaving out each unit".into())?;
        Ok((self.scans.run::<Split>(&self.axes, request).await?.states::<InfluencePass>()?, lease))
    }

    /// The design effect of each mode under a product model; `None` for too few samples.
    ///
    /// With too few units, each sample is taken for one. Many samples are judged by a sketch, unless there are at most `all`.
    pub async fn effects(&self, model: &Model, all: u64) -> Result<Option<Vec<f64>>> {
        let model = Arc::new(model.clone());
        let effects = match self.n {
            ..FEWEST_UNITS => return Ok(None),
            _ if self.census.has_units && self.units() >= FEWEST_UNITS => self.between_units(model).await?,
            _ => self.between_samples(model, all).await?,
        };
        // A pair of cells adds to the variance only where both were observed.
        Ok(Some(effects.iter().map(|effect| effect / self.observed.powi(2)).collect()))
    }

    async fn between_units(&self, model: Arc<Model>) -> Result<Vec<f64>> {
        let models = vec![Arc::clone(&model); self.census.side_hashes().len()];
        let (sides, _lease) = self.by_fold(models, self.deal(self.most_folds()).await?).await?;
        let folds = sides.into_iter().flatten().flatten().collect_vec();
        let of_mode = |mode: usize| {
            let grams = folds.iter().map(|fold| fold.gram(mode)).collect_vec();
            let total = grams.iter().skip(1).fold(grams[0].clone(), |sum, gram| sum + gram);
            let (whole, count) = (trace(&total), grams.len() as f64);
            let rank = model.factors()[mode].rank() as f64;
            let moves = grams.par_iter().map(|gram| {
                let change = faer::Scale(rank / (whole - trace(gram)))
                    * (faer::Scale(trace(gram) / whole) * &total - gram);
                squared_log(change) / (rank * rank)
            });
            let variance = (count - 1.0) / count * moves.sum::<f64>();
            effect(variance, total.squared_norm_l2() / (whole * whole), self.n as f64 * fibres(&model, mode))
        };
        Ok((0..model.shape().order()).map(of_mode).collect())
    }

    async fn between_samples(&self, model: Arc<Model>, all: u64) -> Result<Vec<f64>> {
        let is_small = self.n <= Sketch::size(model.shape()) as u64;
        let scans = match is_small && self.scans.sketch.get().is_none() || !is_small && self.n <= all {
            true => self.scans.clone(),
            false => self.scans.holding(&self.sketch().await?, &self.job),
        };
        let request = InfluenceRequest { model: Arc::clone(&model), of_each: true };
        let Influence { n, grams, squares, .. } =
            scans.run::<InfluencePass>(&self.axes, request).await?.state()?.0;
        let of_mode = |(mode, gram): (usize, &Matrix)| {
            let (n, whole) = (n as f64, trace(gram) * model.shape().fibres(mode) as f64);
            let squared_norm = gram.squared_norm_l2() / trace(gram).powi(2);
            let variance = (squares[mode] - squares[grams.len()] * squared_norm) / (whole * whole) * n
                / (n - 1.0).max(1.0);
            effect(variance, squared_norm, n * fibres(&model, mode))
        };
        Ok(grams.iter().enumerate().map(of_mode).collect())
    }

    /// The Fisher–Rao error of each factor, given the design effects, and whether the mean has used up a sample.
    ///
    /// A factor of fixed determinant has a parameter for each edge and all but one index. Each of N independent fibres
    /// informs each with variance 1 / N in this metric, and the term d / 2 is the next order of the Wishart distribution.
    pub fn errors(
        &self,
        model: &Model,
        effects: &[f64],
        (is_sparse, shrinkage, spent): (bool, f64, bool),
    ) -> Vec<f64> {
        let of_mode = |(mode, factor): (usize, &crate::Factor)| {
            let (d, fibres) =
                (factor.rank() as f64, (self.n - u64::from(spent)) as f64 * fibres(model, mode));
            let edges = if is_sparse { factor.edges().count() as f64 } else { d * (d - 1.0) / 2.0 };
            let fibres = if is_sparse || shrinkage > 0.0 { fibres } else { fibres - d / 2.0 };
            rounded(
                (1.0 - shrinkage) * (effects[mode] * (d - 1.0 + edges) / fibres).sqrt() / self.observed,
                3,
            )
        };
        model.factors().iter().enumerate().map(of_mode).collect()
    }
}
