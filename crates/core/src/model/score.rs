//! A model applied to samples: distances, densities, whitening and drawing.

use std::borrow::Cow;
use std::f64::consts::TAU;

use itertools::{Itertools, izip};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{ChiSquared, StandardNormal};
use statrs::function::gamma::ln_gamma;

use super::gaps::{Completed, Spread};
use super::{Kind, Model};
use crate::kernel::Sums;
use crate::kernel::{self, Offset};
use crate::linalg::Eigen;
use crate::samples::with_values;
use crate::{Result, Samples, grid};

/// How well a model explains the observed cells of one sample.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Score {
    /// (x − μ)ᵀ Ω (x − μ), for the precision Ω of those cells.
    pub squared_distance: f64,
    /// Their log density.
    pub log_likelihood: f64,
}

/// The log density of `cells` cells by their squared distance, under the unit Gaussian or the t with these `tails`.
pub(crate) fn standard_log_density(tails: Option<f64>, cells: f64) -> impl Fn(f64) -> f64 {
    let of_tails =
        |nu: f64| ln_gamma((nu + cells) / 2.0) - ln_gamma(nu / 2.0) - cells / 2.0 * (nu / 2.0).ln();
    let peak = tails.map_or(0.0, of_tails) - cells / 2.0 * TAU.ln();
    move |squared| peak - tails.map_or(squared, |nu| (nu + cells) * (squared / nu).ln_1p()) / 2.0
}

impl Model {
    /// The samples as the factors see them.
    fn transformed<'a>(&self, samples: &'a Samples) -> Result<Cow<'a, Samples>> {
        samples.shape().expect_of_model(self.shape())?;
        self.transform
            .as_ref()
            .map_or(Ok(Cow::Borrowed(samples)), |transform| transform.apply(samples).map(Cow::Owned))
    }

    /// (x − `offset`)ᵀ Ω (x − `offset`) for each sample.
    pub(crate) fn quadratic(&self, samples: &Samples, offset: Offset<'_>) -> Result<Vec<f64>> {
        if self.kind == Kind::Sylvester {
            let (factors, mut norms) =
                (self.factors.iter().map(|factor| factor.dense()).collect_vec(), Vec::new());
            for block in samples.chunks(kernel::block_samples(self.shape())) {
                let mut centred = vec![0.0; block.len() * self.shape().cells()];
                with_values!(block, |values| kernel::centre(values, offset, &mut centred));
                norms.extend(
                    grid::multiply_sum(self.shape(), &centred, &factors)
                        .chunks(self.shape().cells())
                        .map(|x| kernel::dot(x, x)),
                );
            }
            return Ok(norms);
        }
        let (traversal, order) = (self.roots()?.traversal(), self.shape().order());
        let norms = |modes| traversal.norms(samples, offset, modes);
        Ok(match self.kind {
            Kind::Product => norms(0..order),
            // The quadratic form of a Kronecker sum is the sum of those of its factors.
            _ => (1..order).fold(norms(0..1), |mut sums, mode| {
                sums.iter_mut().zip(norms(mode..mode + 1)).for_each(|(sum, norm)| *sum += norm);
                sums
            }),
        })
    }

    /// The score of each sample. A NaN is a missing cell.
    pub fn scores(&self, samples: &Samples) -> Result<Vec<Score>> {
        let (samples, p) = (&*self.transformed(samples)?, self.shape().cells());
        if samples.is_finite() {
            let density = self.log_density()?;
            let score =
                |squared_distance| Score { squared_distance, log_likelihood: density(squared_distance) };
            return Ok(self.quadratic(samples, Offset::of(&self.mean))?.into_iter().map(score).collect());
        }
        let (Completed { values, observed, log_dets }, volume) =
            (self.complete(samples, None)?, self.log_volume()?);
        let distances = self.quadratic(&Samples::new(self.shape().clone(), values)?, Offset::Level(0.0))?;
        let (slopes, values) = (
            self.transform.as_ref().map(|transform| transform.log_slopes()).unwrap_or_default(),
            samples.to_f64(),
        );
        let score = |(squared_distance, observed, log_det, sample): (f64, usize, f64, &[f64])| {
            let unseen: f64 =
                slopes.iter().zip(sample).filter(|(_, x)| x.is_nan()).map(|(slope, _)| slope).sum();
            let density = standard_log_density(self.tails, observed as f64)(squared_distance);
            Score { squared_distance, log_likelihood: volume - log_det / 2.0 - unseen + density }
        };
        Ok(izip!(distances, observed, log_dets, values.chunks(p)).map(score).collect())
    }

    /// (x − μ)ᵀ Ω (x − μ) for each sample.
    pub fn squared_distances(&self, samples: &Samples) -> Result<Vec<f64>> {
        Ok(self.scores(samples)?.iter().map(|score| score.squared_distance).collect())
    }

    /// ½ log det Ω, in the units of the samples.
    fn log_volume(&self) -> Result<f64> {
        let volume = || {
            let slopes = self.transform.iter().flat_map(|transform| transform.log_slopes());
            Ok(0.5 * self.dimension() as f64 * self.mean_log_eigenvalue()? + slopes.sum::<f64>())
        };
        self.volume.get_or_init(volume).clone()
    }

    /// The log density at the mean.
    pub fn peak_log_density(&self) -> Result<f64> {
        Ok(self.log_density()?(0.0))
    }

    /// The log density of a complete sample, by its squared distance.
    fn log_density(&self) -> Result<impl Fn(f64) -> f64> {
        let (volume, standard) =
            (self.log_volume()?, standard_log_density(self.tails, self.dimension() as f64));
        Ok(move |squared_distance| volume + standard(squared_distance))
    }

    /// The samples with each NaN replaced by its conditional mean. Under normal scores that is the conditional median.
    pub fn impute(&self, samples: &Samples) -> Result<Vec<f64>> {
        let mut filled = self.complete(&*self.transformed(samples)?, None)?.values;
        self.restore(&mut filled);
        filled
            .iter_mut()
            .zip(samples.to_f64())
            .filter(|(_, given)| !given.is_nan())
            .for_each(|(x, given)| *x = given);
        Ok(filled)
    }

    /// Adds the mean to whole samples, and undoes the transform.
    fn restore(&self, values: &mut [f64]) {
        values.iter_mut().zip(self.mean.iter().cycle()).for_each(|(x, mean)| *x += mean);
        self.transform.iter().for_each(|transform| transform.undo(values));
    }

    /// Ω^½ (x − μ) for each sample, with the symmetric root. Missing cells are imputed first.
    pub fn whiten(&self, samples: &Samples) -> Result<Vec<f64>> {
        samples.shape().expect_of_model(self.shape())?;
        let shape = self.shape();
        let mut white = Vec::with_capacity(samples.len() * shape.cells());
        for samples in samples.chunks(kernel::block_samples(shape)) {
            let block = self.complete(&*self.transformed(&samples)?, None)?.values;
            white.extend(match self.kind {
                Kind::Product => grid::multiply_modes(shape, block, self.roots()?.symmetric_roots()?),
                Kind::Sum | Kind::Sylvester => self.sum_function(block, f64::sqrt)?,
            });
        }
        Ok(white)
    }

    /// The samples that [`Self::whiten`] turns into these values.
    pub fn unwhiten(&self, white: Vec<f64>) -> Result<Vec<f64>> {
        let root = |eigen: &Eigen| {
            eigen.with_values(&eigen.values.iter().map(|value| value.sqrt().recip()).collect_vec())
        };
        let mut samples = match self.kind {
            Kind::Product => {
                grid::multiply_modes(self.shape(), white, &self.eigen()?.iter().map(root).collect_vec())
            }
            Kind::Sum | Kind::Sylvester => self.sum_function(white, |value| value.sqrt().recip())?,
        };
        self.restore(&mut samples);
        Ok(samples)
    }

    /// Samples in a product model's own units as its equations see them: completed, whitened by the triangular roots,
    /// and multiplied by the roots of their weights.
    pub(crate) fn weighed(&self, samples: &Samples, spread: Option<&mut Spread>) -> Result<Vec<f64>> {
        let Completed { mut values, observed, .. } = self.complete(samples, spread)?;
        self.roots()?.traversal().run(&mut values, &mut Sums::default());
        for (sample, observed) in values.chunks_mut(self.shape().cells()).zip(observed) {
            if let Some(root) =
                self.tails.map(|nu| kernel::t_weight(nu, observed, kernel::dot(sample, sample)).sqrt())
            {
                sample.iter_mut().for_each(|x| *x *= root);
            }
        }
        Ok(values)
    }

    /// One sample for each seed. A model and a seed always give the same sample, up to rounding.
    pub fn sample(&self, seeds: &[u64]) -> Result<Vec<f64>> {
        let shape = self.shape();
        let mut samples = Vec::with_capacity(seeds.len() * shape.cells());
        for seeds in seeds.chunks(kernel::block_samples(shape)) {
            let mut block = Vec::with_capacity(seeds.len() * shape.cells());
            for mut random in seeds.iter().map(|&seed| ChaCha8Rng::seed_from_u64(seed)) {
                // A t is a Gaussian over the root of a χ² that has been divided by its degrees of freedom.
                let chi = self.tails.and_then(|nu| Some(random.sample(ChiSquared::new(nu).ok()?) / nu));
                let scale = chi.map_or(1.0, |chi| chi.sqrt().recip());
                block.extend(random.sample_iter(StandardNormal).take(shape.cells()).map(|x: f64| scale * x));
            }
            match self.kind {
                Kind::Product if !self.has_full_rank() => {
                    block = grid::multiply_modes(shape, block, &self.covariance_roots()?)
                }
                Kind::Product => self.roots()?.inverse().run(&mut block, &mut Sums::default()),
                Kind::Sum | Kind::Sylvester => {
                    block = self.sum_function(block, |value| value.sqrt().recip())?
                }
            }
            self.restore(&mut block);
            samples.extend(block);
        }
        Ok(samples)
    }

    /// f(Ω) x for a sum or Sylvester model, in the eigenbases of its factors.
    pub(super) fn sum_function(&self, values: Vec<f64>, f: impl Fn(f64) -> f64) -> Result<Vec<f64>> {
        let bases = self.eigen()?.iter().map(|eigen| eigen.vectors.as_ref()).collect_vec();
        let inverses = bases.iter().map(|basis| basis.transpose()).collect_vec();
        let mut values = grid::multiply_modes(self.shape(), values, &inverses);
        let mut weights = grid::outer(&self.eigenvalues()?, 0.0, |a, b| a + b);
        weights.iter_mut().for_each(|weight| *weight = f(weight.powi(self.kind.power())));
        for sample in values.chunks_mut(weights.len()) {
            sample.iter_mut().zip(&weights).for_each(|(x, weight)| *x *= weight);
        }
        Ok(grid::multiply_modes(self.shape(), values, &bases))
    }
}
