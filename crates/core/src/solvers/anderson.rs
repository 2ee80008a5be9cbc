//! Anderson acceleration of a fixed-point iteration x ← g(x).

use std::collections::VecDeque;

use faer::Mat;
use itertools::izip;
use rayon::prelude::*;

use crate::kernel::{axpy, dot, worth_threads};
use crate::linalg::{cholesky, solve_cholesky};

/// So many values stay in the first cache.
const PIECE: usize = 1024;
/// The multiply-adds that the three values of an entry in the history take to come from memory.
const FROM_MEMORY: usize = 64;

/// Mixes the last few images g(x) with the weights that minimise the same mix of residuals g(x) − x.
#[derive(Debug, Clone)]
pub(crate) struct Anderson {
    memory: usize,
    last: Option<Step>,
    /// Differences of consecutive steps, oldest first.
    history: VecDeque<Step>,
    /// Inner products of the residual differences; row i ends at the diagonal.
    products: VecDeque<VecDeque<f64>>,
}

#[derive(Debug, Clone)]
struct Step {
    image: Vec<f64>,
    residual: Vec<f64>,
}

impl Anderson {
    pub fn new(memory: usize) -> Self {
        Self { memory, last: None, history: VecDeque::new(), products: VecDeque::new() }
    }

    /// Whether the last point returned was more than the plain image.
    pub fn extrapolated(&self) -> bool {
        !self.history.is_empty()
    }

    /// Forgets the history. Returns the last plain image, which is the safe point to go on from.
    pub fn restart(&mut self) -> Option<Vec<f64>> {
        std::mem::replace(self, Self::new(self.memory)).last.map(|step| step.image)
    }

    /// The next point, given g(x) and g(x) − x at the current one.
    pub fn next(&mut self, image: Vec<f64>, residual: Vec<f64>) -> Vec<f64> {
        if let Some(mut difference) = self.last.take() {
            if self.history.len() == self.memory {
                self.history.pop_front();
                self.products.pop_front();
                self.products.iter_mut().for_each(|row| _ = row.pop_front());
            }
            axpy(-1.0, &image, &mut difference.image);
            axpy(-1.0, &residual, &mut difference.residual);
            self.history.push_back(difference);
        }
        // A long history is far larger than the caches, so it is read as seldom as can be, and by all threads.
        let (mut point, size) = (image.clone(), self.history.len());
        let least = if worth_threads(FROM_MEMORY * size * point.len()) { 1 } else { usize::MAX };
        let of_step = |step: &Step| {
            let pieces = izip!(
                step.residual.chunks(PIECE),
                self.history[size - 1].residual.chunks(PIECE),
                residual.chunks(PIECE)
            );
            pieces.fold((0.0, 0.0), |sums, (own, newest, residual)| {
                (sums.0 + dot(own, newest), sums.1 + dot(own, residual))
            })
        };
        let (products, mut weights): (Vec<f64>, Vec<f64>) =
            self.history.par_iter().with_min_len(least).map(of_step).unzip();
        self.products.extend((size > 0).then(|| products.into()));
        let ridge = |i: usize, j: usize| if i == j { 1.0 + 1e-8 } else { 1.0 };
        let normal = Mat::from_fn(size, size, |i, j| self.products[i.max(j)][i.min(j)] * ridge(i, j));
        if let Some(root) = cholesky(normal) {
            solve_cholesky(&root, &mut weights);
            point.par_chunks_mut(PIECE).enumerate().with_min_len(least).for_each(|(at, piece)| {
                izip!(&self.history, &weights)
                    .for_each(|(step, weight)| axpy(-weight, &step.image[at * PIECE..], piece));
            });
        }
        self.last = Some(Step { image, residual });
        point
    }
}
