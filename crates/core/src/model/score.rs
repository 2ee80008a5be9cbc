//! A model applied to samples: distances, densities, whitening and drawing.

use std::f64::consts::TAU;

use itertools::Itertools;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::{Kind, Model};
use crate::kernel::Sums;
use crate::kernel::{self, Offset};
use crate::samples::with_values;
use crate::{Result, Samples, grid};

impl Model {
    /// (x − μ)ᵀ Ω (x − μ) for each sample.
    pub fn squared_distances(&self, samples: &Samples) -> Result<Vec<f64>> {
        samples.shape().expect_of_model(self.shape())?;
        let (traversal, order) = (self.roots()?.traversal(), self.shape().order());
        let norms = |modes| traversal.norms(samples, Offset::of(&self.mean), modes);
        Ok(match self.kind {
            Kind::Product => norms(0..order),
            // The quadratic form of a Kronecker sum is the sum of those of its factors.
            Kind::Sum => (1..order).fold(norms(0..1), |mut sums, mode| {
                sums.iter_mut().zip(norms(mode..mode + 1)).for_each(|(sum, norm)| *sum += norm);
                sums
            }),
        })
    }

    /// The log density at the mean. That of a sample is less by half its squared distance.
    pub fn peak_log_density(&self) -> Result<f64> {
        let peak = || {
            Ok(0.5 * self.ranks().iter().product::<usize>() as f64 * (self.mean_log_eigenvalue()? - TAU.ln()))
        };
        self.peak.get_or_init(peak).clone()
    }

    /// The log density of a sample at this squared distance.
    pub fn log_density(&self, squared_distance: f64) -> Result<f64> {
        Ok(self.peak_log_density()? - squared_distance / 2.0)
    }

    /// Ω^½ (x − μ) for each sample, with the symmetric root.
    pub fn whiten(&self, samples: &Samples) -> Result<Vec<f64>> {
        samples.shape().expect_of_model(self.shape())?;
        let shape = self.shape();
        let mut white = Vec::with_capacity(samples.len() * shape.cells());
        for samples in samples.chunks(kernel::block_samples(shape)) {
            let mut block = vec![0.0; samples.len() * shape.cells()];
            with_values!(samples, |values| kernel::centre(values, Offset::of(&self.mean), &mut block));
            white.extend(match self.kind {
                Kind::Product => grid::multiply_modes(shape, block, self.roots()?.symmetric_roots()?),
                Kind::Sum => self.sum_function(block, f64::sqrt)?,
            });
        }
        Ok(white)
    }

    /// One sample for each seed. A model and a seed always give the same sample, up to rounding.
    pub fn sample(&self, seeds: &[u64]) -> Result<Vec<f64>> {
        let shape = self.shape();
        let mut samples = Vec::with_capacity(seeds.len() * shape.cells());
        for seeds in seeds.chunks(kernel::block_samples(shape)) {
            let draw =
                |&seed: &u64| ChaCha8Rng::seed_from_u64(seed).sample_iter(StandardNormal).take(shape.cells());
            let mut block: Vec<f64> = seeds.iter().flat_map(draw).collect();
            match self.kind {
                Kind::Product if !self.has_full_rank() => {
                    block = grid::multiply_modes(shape, block, &self.covariance_roots()?)
                }
                Kind::Product => self.roots()?.inverse().run(&mut block, &mut Sums::default()),
                Kind::Sum => block = self.sum_function(block, |value| value.sqrt().recip())?,
            }
            samples.extend(block.iter().zip(self.mean.iter().cycle()).map(|(x, mean)| x + mean));
        }
        Ok(samples)
    }

    /// f(Ω) x for a sum model, in the eigenbases of its factors.
    fn sum_function(&self, values: Vec<f64>, f: impl Fn(f64) -> f64) -> Result<Vec<f64>> {
        let bases = self.eigen()?.iter().map(|eigen| eigen.vectors.as_ref()).collect_vec();
        let inverses = bases.iter().map(|basis| basis.transpose()).collect_vec();
        let mut values = grid::multiply_modes(self.shape(), values, &inverses);
        let mut weights = grid::outer(&self.eigenvalues()?, 0.0, |a, b| a + b);
        weights.iter_mut().for_each(|weight| *weight = f(*weight));
        for sample in values.chunks_mut(weights.len()) {
            sample.iter_mut().zip(&weights).for_each(|(x, weight)| *x *= weight);
        }
        Ok(grid::multiply_modes(self.shape(), values, &bases))
    }
}
