//! Known models to draw samples from.

use std::str::FromStr;

use faer::Mat;
use rand::seq::index;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::linalg::{self, Matrix};
use crate::{Axes, Error, Kind, Model, Result, bail};

/// The pattern of edges in each factor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Graph {
    /// Each index depends on the next, as in a first-order autoregression with coefficient 0.6.
    Chain,
    /// As many random edges as indices.
    Random,
}

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "chain" => Ok(Self::Chain),
            "random" => Ok(Self::Random),
            _ => bail!(Option, "the graph is 'chain' or 'random', not '{text}'"),
        }
    }
}

impl Graph {
    /// A zero-mean model whose factors have this pattern.
    pub fn model(self, kind: Kind, axes: Axes, seed: u64) -> Result<Model> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        // Samples are drawn from the first stream of their seeds.
        random.set_stream(1);
        let factors = axes.shape().sizes().iter().map(|&d| self.factor(d, &mut random)).collect();
        Model::new(kind, axes, vec![0.0], Model::from_factors(kind, factors)?.dense_factors())
    }

    fn factor(self, d: usize, random: &mut impl Rng) -> Matrix {
        const COEFFICIENT: f64 = 0.6;
        let mut factor = Mat::zeros(d, d);
        // Each edge adds weight (x_i − slope x_j)² to the quadratic form.
        let mut link = |i: usize, j: usize, weight: f64, slope: f64| {
            factor[(i, i)] += weight;
            factor[(j, j)] += weight * slope * slope;
            factor[(i, j)] -= weight * slope;
            factor[(j, i)] -= weight * slope;
        };
        if self == Self::Chain {
            (1..d).for_each(|i| link(i, i - 1, 1.0, COEFFICIENT));
            factor[(0, 0)] += 1.0 - COEFFICIENT * COEFFICIENT;
        } else {
            let pairs = d * (d - 1) / 2;
            for pair in index::sample(random, pairs, d.min(pairs.div_ceil(2))) {
                let i = (8 * pair + 1).isqrt().div_ceil(2);
                let sign = if random.random() { 1.0 } else { -1.0 };
                link(i, pair - i * (i - 1) / 2, random.random_range(0.3..0.6), sign);
            }
            linalg::shift_diagonal(&mut factor, 0.4);
        }
        factor
    }
}
