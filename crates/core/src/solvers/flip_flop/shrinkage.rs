//! Choosing the shrinkage that predicts new samples best.
//!
//! A formula gives the held-out likelihood of Gaussian samples from the fit alone, as generalised cross-validation does
//! for a regression. It needs no second sample, but real samples are less alike than it expects. Folds measure by how
//! much. By themselves they would choose too much shrinkage where samples are few, as each is fitted to fewer.

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;

use super::held::Held;
use super::inverse::{Inverse, Shrinkage};
use super::iterate::Iterate;
use super::preparation::diagonal_roots;
use super::sweeps::{Limits, Order, sweep};
use super::traces::Traces;
use crate::linalg::{self, Matrix};
use crate::passes::{Digest, Moments, at_once};
use crate::solvers::golden_section;
use crate::{Axes, Centring, Job, Result, Samples, model};

const FOLDS: usize = 5;
/// The least weight that is tried. It keeps a factor of lower rank within what `f64` can hold to the default `tol`.
const LEAST: f64 = 1e-6;
/// The search ends at this width in log(α / (1 − α)), across which the likelihood changes by less than 0.002 a cell.
const WIDTH: f64 = 0.3;
/// A fit is scored to first order in its residual, and is never far from the one before.
const ACCURACY: f64 = 2e-3;
const SWEEPS: usize = 12;
/// More values than this are not needed to find the weight, which then falls in proportion to them.
const ENOUGH_VALUES: usize = 1 << 22;

/// Some samples to fit, and perhaps others to score.
struct Fold {
    fitted: Held,
    held_out: Option<Held>,
    variances: Vec<f64>,
    /// Whether the mean has used up a sample.
    spent: f64,
    roots: Vec<Matrix>,
}

/// A fold's fit: log det Ω / p, and the mean square of whitened new samples, as predicted and as measured.
struct Tried {
    log_det: f64,
    predicted: f64,
    measured: Option<f64>,
}

fn mean_square(samples: &Held, roots: &[Matrix]) -> f64 {
    let smallest = roots.iter().map(Matrix::nrows).position_min().unwrap_or(0);
    linalg::mean_diagonal(&samples.traces(roots, &[smallest])[0])
}

impl Fold {
    fn new(axes: &Axes, centring: &Centring, fitted: Vec<Samples>, held_out: Vec<Samples>) -> Result<Self> {
        let (shape, Moments { mean, spread }) = (axes.shape(), Moments::of(axes.shape(), &fitted)?);
        let centre = Arc::new(centring.fit(shape, &mean));
        let variances = itertools::izip!(&mean, centre.iter().cycle(), spread)
            .map(|(mean, centre, spread)| spread + (mean - centre).powi(2));
        let variances = Shrinkage::new(shape, 1.0, variances.collect())?.variances().to_vec();
        let held_out = Some(Held::new(shape, held_out, Arc::clone(&centre))).filter(|held| held.n > 0.0);
        let (roots, spent) = (diagonal_roots(shape, &variances), f64::from(centring.is_per_cell(shape)));
        Ok(Self { fitted: Held::new(shape, fitted, centre), held_out, variances, spent, roots })
    }

    fn independent(&self) -> f64 {
        (self.fitted.n - self.spent).max(1.0)
    }

    fn fit(&mut self, axes: &Axes, weight: f64, job: &Job) -> Result<Tried> {
        let shape = axes.shape();
        let shrinkage = Some(Shrinkage::new(shape, weight, self.variances.clone())?.into());
        let mut iterate = Iterate::new(Inverse { axes: axes.clone(), shrinkage }, self.roots.clone());
        let (order, limits) = (Order::of(&self.roots), Limits::on_the_way(ACCURACY, SWEEPS * shape.order()));
        at_once(sweep(&mut iterate, &mut Traces::Held(self.fitted.clone()), order, limits, job))?;
        self.roots = iterate.roots;
        let own = mean_square(&self.fitted, &self.roots) / iterate.scale;
        // Each fibre has pulled its mode's factor towards itself, by about its share of that mode's samples.
        let leverage = |k: usize| {
            (1.0 - weight) * own * shape.sizes()[k] as f64 / (self.independent() * shape.fibres(k) as f64)
        };
        let unseen: f64 = (0..shape.order()).map(|k| (1.0 - leverage(k)).max(f64::EPSILON).recip()).product();
        Ok(Tried {
            log_det: self.roots.iter().map(model::log_scale).sum::<f64>() - iterate.scale.ln(),
            predicted: own * unseen * (self.fitted.n + self.spent) / self.independent(),
            measured: self.held_out.as_ref().map(|held| mean_square(held, &self.roots) / iterate.scale),
        })
    }
}

/// The weight for `n` samples, given all or a random share of them. It does not depend on their order.
pub(crate) fn choose_shrinkage(
    axes: &Axes,
    centring: &Centring,
    kept: &[Samples],
    n: u64,
    job: &Job,
) -> Result<f64> {
    let (shape, job) = (axes.shape(), &job.quiet());
    let most = (ENOUGH_VALUES / shape.cells()).max(4 * FOLDS);
    let samples = kept.iter().flat_map(|batch| batch.chunks(1)).map(|sample| (Digest::of(&sample), sample));
    let samples = samples.k_smallest_by_key(most, |(digest, _)| *digest).collect_vec();
    let _lease = job.require((FOLDS + 1) * super::solver_bytes(shape), || "choosing the shrinkage".into())?;
    // Copies of one sample stay together, as neither would tell anything new about the other.
    let distinct = samples.chunk_by(|a, b| a.0 == b.0).collect_vec();
    let count = distinct.len().min(FOLDS);
    let parts = (0..count).map(|part| {
        distinct
            .iter()
            .skip(part)
            .step_by(count)
            .flat_map(|copies| copies.iter().map(|(_, sample)| sample.clone()))
    });
    let parts = parts
        .map(|part| {
            part.collect_vec().chunk_by(|a, b| a.width() == b.width()).map(Samples::join).collect_vec()
        })
        .collect_vec();
    let without = |left: usize| {
        parts
            .iter()
            .enumerate()
            .filter(|(part, _)| *part != left)
            .flat_map(|(_, part)| part.clone())
            .collect()
    };
    let mut folds = vec![Fold::new(axes, centring, parts.concat(), Vec::new())?];
    if count > 1 + folds[0].spent as usize {
        folds.extend(
            (0..count).filter_map(|left| Fold::new(axes, centring, without(left), parts[left].clone()).ok()),
        );
    }
    let fewer = folds.last().map_or(1.0, Fold::independent) / folds[0].independent();
    let weight = |odds: f64| (1.0 + (-odds).exp()).recip();
    let mut loss = |odds: f64| {
        let tried =
            folds.par_iter_mut().map(|fold| fold.fit(axes, weight(odds), job)).collect::<Result<Vec<_>>>();
        let tried = match tried {
            Err(crate::Error::NoEstimate(_)) => return Ok(f64::INFINITY),
            tried => tried?,
        };
        let ratios = tried.iter().filter_map(|fold| Some(fold.measured? / fold.predicted)).collect_vec();
        // The formula errs less with more samples.
        let correction = if ratios.is_empty() { 1.0 } else { linalg::mean(&ratios).powf(fewer) };
        Ok(correction * tried[0].predicted - tried[0].log_det)
    };
    let best = weight(golden_section(LEAST.ln()..-LEAST.ln() / 3.0, WIDTH, &mut loss)?)
        * samples.len() as f64
        / n as f64;
    Ok(crate::solvers::rounded(best.max(LEAST), 2))
}
