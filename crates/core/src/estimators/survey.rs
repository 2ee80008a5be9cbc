//! What comes before an estimator where samples have gaps, heavy tails or a transform.
//!
//! A transform is fitted from a survey, and every later pass then applies it. So no estimator knows of it.

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;

use super::Fitting;
use crate::grams::check_overflow;
use crate::options::Transforming;
use crate::passes::{Cells, RankCounts, Request, Survey, ValueSample, leave_out, name_cells};
use crate::solvers::em::{self, Maximiser, Surveyed};
use crate::wire::Floats;
use crate::{
    Centring, Error, Missing, Model, Quantiles, Result, Samples, Shape, Transform, grid, kernel, linalg,
    message,
};

impl Fitting {
    /// The samples, if their statistics depend on the model. Otherwise the estimator's plain first pass is left ready.
    pub async fn survey(&mut self) -> Result<Option<Surveyed>> {
        if !self.options.needs_survey() && !self.always_surveys() {
            return Ok(None);
        }
        self.survey_with(self.options.transform.unwrap_or(Transforming::None)).await
    }

    fn always_surveys(&self) -> bool {
        self.estimate.method.estimator().reads == super::Reads::Survey
    }

    /// The same once more, for standardised samples.
    pub async fn standardize(&mut self) -> Result<Option<Surveyed>> {
        self.take_survey_again().await?;
        self.survey_with(Transforming::Standardize).await
    }

    /// Takes a first pass that is a survey, only to keep its samples for later passes.
    pub fn hold(&mut self) -> Result<()> {
        self.surveyed(false).map(drop)
    }

    async fn take_survey_again(&mut self) -> Result<()> {
        self.first = Ok(Some(self.scans.accumulate(Request::new::<Survey>(self.axes(), ())).await?));
        Ok(())
    }

    /// Leaves the estimator's plain first pass ready.
    pub async fn take_plain_pass(&mut self) -> Result<()> {
        self.first =
            Ok(Some(self.scans.accumulate(self.estimate.plain_pass(self.axes(), None, None)?).await?));
        Ok(())
    }

    async fn survey_with(&mut self, transforming: Transforming) -> Result<Option<Surveyed>> {
        // A t sets outliers aside by itself, and ranks have none.
        let (mut samples, cells) =
            self.surveyed(self.options.tails.is_none() && transforming != Transforming::NormalScores)?;
        let needs_expectations =
            samples.missing_cells > 0 || self.options.tails.is_some() || self.always_surveys();
        let transform = match transforming {
            Transforming::None => None,
            Transforming::Standardize => Some(standardizing(&samples, &cells)),
            Transforming::NormalScores => Some(self.normal_scores(&samples).await?),
        };
        if let Some(transform) = transform {
            self.apply(transform, samples.kept.clone())?;
            if needs_expectations {
                self.take_survey_again().await?;
                samples = self.surveyed(false)?.0;
            }
        }
        if needs_expectations { Ok(Some(samples)) } else { self.take_plain_pass().await.map(|()| None) }
    }

    /// Makes every later pass see transformed samples. Those in memory are transformed once, if there is room.
    fn apply(&mut self, transform: Transform, kept: Vec<Samples>) -> Result<()> {
        let bytes = kept.iter().map(|batch| batch.len() * batch.shape().cells() * size_of::<f64>()).sum();
        // The pass that follows accounts for them.
        self.scans = if self.scans.is_held() && (bytes <= SMALL || self.job.try_lease(bytes).is_some()) {
            let rows = self.fit.n.div_ceil(rayon::current_num_threads() as u64) as usize;
            let pieces = kept.iter().flat_map(|batch| batch.chunks(rows)).collect_vec();
            let transformed =
                pieces.par_iter().map(|piece| piece.transformed(&transform)).collect::<Result<Vec<_>>>()?;
            self.scans.holding(&transformed, &self.job)
        } else {
            self.scans.scanning()
        };
        (self.scans.transform, self.held) = (Some(Arc::new(transform)), None);
        Ok(())
    }

    /// Takes a first pass that is a survey. If `suspicious`, a value that looks like a code for missing data is a fault.
    fn surveyed(&mut self, suspicious: bool) -> Result<(Surveyed, Cells)> {
        let (mut survey, extremes) = self.take_first()?.finish::<Survey>()?;
        let (axes, n) = (self.axes().clone(), survey.n);
        let (shape, centring) = (axes.shape(), self.options.mean.clone().unwrap_or(Centring::default_for(n)));
        let missing_cells = survey.cells.counts.iter().map(|&count| n - count as u64).sum();
        self.describe(n, &centring);
        self.fit.missing_cells = Some(missing_cells).filter(|_| self.options.missing() == Missing::Em);
        let (pooled, sets) = survey.cells.pooled(shape, &centring);
        // One sample may lack any cell. It is only a set without values, or a whole slice, that leaves a parameter free.
        let unseen = unseen(&survey.cells, shape, |cell| pooled.counts[sets[cell]] == 0.0);
        if !unseen.is_empty() {
            return Err(Error::NoEstimate(
                message!["no sample has "].and(name_cells(&axes, &unseen)).or(leave_out()),
            ));
        }
        let mean = match centring {
            Centring::Zero => vec![0.0],
            Centring::Grand => vec![pooled.mean(0)],
            Centring::Cell | Centring::Modes(_) => sets.iter().map(|&set| pooled.mean(set)).collect(),
        };
        let spread = |(cell, &mean): (usize, &f64)| match survey.cells.counts[cell] {
            0.0 => pooled.spread_about(sets[cell], mean),
            _ => survey.cells.spread_about(cell, mean),
        };
        let variances = (0..shape.cells()).zip(mean.iter().cycle()).map(spread).collect_vec();
        check_overflow(kernel::all_finite(&variances))?;
        self.variance = linalg::mean(&variances);
        if suspicious {
            extremes.check(&axes, n, &mean, self.variance)?;
        }
        survey.reservoir.join_loose();
        let kept = survey.reservoir.batches().to_vec();
        if survey.is_whole() {
            self.scans = self.scans.holding(&kept, &self.job);
        }
        let (scans, Survey { rounding, cells, reservoir, .. }) = (self.scans.clone(), survey);
        self.held = Some(reservoir);
        Ok((
            Surveyed {
                axes,
                n,
                centring,
                mean,
                variances,
                missing_cells,
                rounding,
                kept,
                scans,
                subspace: None,
            },
            cells,
        ))
    }

    async fn normal_scores(&self, Surveyed { axes, n, centring, .. }: &Surveyed) -> Result<Transform> {
        let request = (centring.clone(), *n);
        let bytes = Request::new::<ValueSample>(axes, request.clone()).state_bytes();
        let _lease = self.job.require(bytes, || "the quantiles of each cell".into())?;
        let (values, are_all) = self.scans.run::<ValueSample>(axes, request).await?.finish();
        let quantiles = if are_all {
            let of_set = |values: &Vec<f64>| {
                let ranked = values.chunk_by(|a, b| a == b).scan(0, |seen, ties| {
                    *seen += ties.len() as u64;
                    Some((ties[0], *seen - ties.len() as u64, ties.len() as u64))
                });
                Quantiles::of(ranked, values.len() as u64)
            };
            values.iter().map(of_set).collect()
        } else {
            let knots =
                values.into_iter().map(|values| Floats(values.into_iter().dedup().collect())).collect();
            self.scans.run::<RankCounts>(axes, (centring.clone(), knots)).await?.finish()
        };
        Ok(Transform::NormalScores { sets: centring.sets(axes.shape()).0, quantiles })
    }

    /// Fits by expectation-maximisation. `None` if a sparse estimator is to fit the samples as plain ones after all.
    pub async fn maximise<M: Maximiser>(
        &mut self,
        maximiser: &mut M,
        samples: &Surveyed,
        start: Option<Model>,
    ) -> Result<Option<(Model, f64)>> {
        let found =
            em::solve(maximiser, samples, (start, self.fit.penalty.is_some()), &self.options, &self.job)
                .await?;
        let Some(em::Solution { model, residual, iterations }) = found else {
            return self.take_plain_pass().await.map(|()| None);
        };
        self.fit.iterations = iterations as u64;
        Ok(Some((model, residual)))
    }
}

/// Samples of so few bytes are held without asking, as in a reservoir.
const SMALL: usize = 256 << 10;

/// The cells that no sample has, of those that are `alone` in that or lie in a slice that no sample has.
fn unseen(cells: &Cells, shape: &Shape, alone: impl Fn(usize) -> bool) -> Vec<usize> {
    let empty = (0..shape.cells()).filter(|&cell| cells.counts[cell] == 0.0).collect_vec();
    let modes = (0..shape.order()).filter(|_| !empty.is_empty());
    let counts = modes.map(|mode| grid::index_means(shape, &cells.counts, mode)).collect_vec();
    let in_empty_slice = |cell: usize| shape.indices(cell).zip(&counts).any(|(i, counts)| counts[i] == 0.0);
    empty.into_iter().filter(|&cell| alone(cell) || in_empty_slice(cell)).collect()
}

/// A set that is constant is left as it is.
fn standardizing(Surveyed { axes, centring, .. }: &Surveyed, cells: &Cells) -> Transform {
    let (pooled, sets) = cells.pooled(axes.shape(), centring);
    let scale = |&set: &usize| {
        Some(pooled.spread_about(set, pooled.mean(set)).sqrt())
            .filter(|scale| scale.is_normal())
            .unwrap_or(1.0)
    };
    Transform::Standardize { scales: sets.iter().map(scale).collect() }
}
