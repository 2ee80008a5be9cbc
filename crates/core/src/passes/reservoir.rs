//! Keeping all samples while memory allows, and a uniform random share of them after that.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::job::Lease;
use crate::{Job, Samples};

/// Bytes that a reservoir may hold without asking. Its owner accounts for them.
pub(super) const ALLOWANCE: usize = 64 << 10;
/// Batches up to this size are joined, so that the kernels get blocks worth their while.
const SMALL: usize = 256 << 10;

/// Holds each sample that it is offered with probability 2^−`halvings`.
#[derive(Debug, Clone)]
pub(crate) struct Reservoir {
    batches: Vec<Samples>,
    /// How many of the last batches have not been joined yet, and their bytes.
    loose: (usize, usize),
    bytes: usize,
    halvings: u32,
    lease: Lease,
    random: SmallRng,
}

impl Reservoir {
    pub fn new(job: &Job) -> Self {
        let random = SmallRng::seed_from_u64(0);
        Self { batches: Vec::new(), loose: (0, 0), bytes: 0, halvings: 0, lease: job.lease(), random }
    }

    pub fn batches(&self) -> &[Samples] {
        &self.batches
    }

    pub fn halvings(&self) -> u32 {
        self.halvings
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The bytes that no monitor knows of.
    pub fn uncounted_bytes(&self) -> usize {
        self.bytes.saturating_sub(self.lease.counted()) + self.batches.capacity() * size_of::<Samples>()
    }

    /// Offers samples that have been through `halvings` halvings already, no more than the reservoir's own.
    pub fn offer(&mut self, samples: &Samples, halvings: u32) {
        let kept = match self.halvings - halvings {
            // A small slice would keep its whole batch alive.
            0 if samples.bytes().len() < SMALL / 4 => Samples::join(std::slice::from_ref(samples)),
            0 => samples.clone(),
            more => samples.take(&self.draw(samples.len(), more)),
        };
        let size = kept.bytes().len();
        if size == 0 {
            return;
        }
        if size >= SMALL
            || self.loose.1 >= SMALL
            || self.batches.last().is_some_and(|last| last.width() != kept.width())
        {
            self.join_loose();
        }
        self.bytes += size;
        self.loose = (self.loose.0 + 1, self.loose.1 + size);
        self.batches.push(kept);
    }

    pub fn join_loose(&mut self) {
        if let (count @ 2.., _) = std::mem::take(&mut self.loose) {
            let loose = self.batches.split_off(self.batches.len() - count);
            self.batches.push(Samples::join(&loose));
        }
    }

    /// Whether the samples held are within `cap` bytes and the job has granted them.
    pub fn fits(&mut self, cap: usize) -> bool {
        self.bytes <= cap && self.lease.resize(if self.bytes > ALLOWANCE { self.bytes } else { 0 }, true)
    }

    /// Thins the samples until they fit.
    pub fn shrink_to(&mut self, cap: usize) {
        while !self.fits(cap) {
            self.thin_to(self.halvings + (self.bytes / cap).max(2).ilog2());
        }
    }

    /// Lets go of each sample with the probability that makes `halvings` in all.
    pub fn thin_to(&mut self, halvings: u32) {
        if halvings > self.halvings {
            let before = std::mem::replace(&mut self.halvings, halvings);
            (self.bytes, self.loose) = (0, (0, 0));
            std::mem::take(&mut self.batches).into_iter().for_each(|samples| self.offer(&samples, before));
        }
    }

    /// The rows that survive some halvings, found by geometric gaps.
    fn draw(&mut self, rows: usize, halvings: u32) -> Vec<usize> {
        let log_miss = (-0.5f64.powi(halvings as i32)).ln_1p();
        let mut gap = || ((1.0 - self.random.random::<f64>()).ln() / log_miss) as usize;
        let first = gap();
        std::iter::successors(Some(first), |row| row.checked_add(gap())?.checked_add(1))
            .take_while(|&row| row < rows)
            .collect()
    }
}
