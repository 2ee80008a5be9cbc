//! A random share of the samples that does not depend on their order: those with the lowest hashes.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Pass;
use crate::units::Origin;
use crate::{Axes, Job, Result, Samples, Shape};

#[derive(Debug, Clone)]
pub(crate) struct Sketch {
    most: usize,
    /// Whether it copies its samples, so as not to keep their batches alive.
    copies: bool,
    /// No sample with a higher hash is kept.
    bar: u64,
    samples: BTreeMap<u64, Samples>,
}

impl Sketch {
    /// How many samples it keeps: enough to meet one in a hundred that is an outlier, unless they are very large.
    pub fn size(shape: &Shape) -> usize {
        const VALUES: (usize, usize) = (1 << 19, 1 << 21);
        const SAMPLES: (usize, usize, usize) = (8, 128, 2048);
        let ample = (VALUES.0 / shape.cells()).clamp(SAMPLES.1, SAMPLES.2);
        ample.min(VALUES.1 / shape.cells()).max(SAMPLES.0)
    }

    /// For some of `n` samples. Knowing their number lets each worker send little more than its share of the sketch.
    pub fn new(shape: &Shape, (copies, n): (bool, u64)) -> Self {
        /// Too few hashes lie below the bar only at this many standard deviations.
        const MARGIN: f64 = 6.0;
        let most = Self::size(shape);
        let share = ((most as f64).sqrt() + MARGIN / 2.0).powi(2) / n as f64;
        Self { most, copies, bar: (share * u64::MAX as f64) as u64, samples: BTreeMap::new() }
    }

    pub fn offer(&mut self, samples: &Samples, origins: &[Origin]) {
        let last = self.samples.last_key_value().filter(|_| self.samples.len() == self.most);
        let bar = last.map_or(self.bar, |(&hash, _)| hash);
        let rows = origins.iter().positions(|origin| origin.sample <= bar);
        for row in rows.k_smallest_relaxed_by_key(self.most, |&row| origins[row].sample) {
            let sample = || if self.copies { samples.take(&[row]) } else { samples.slice(row..row + 1) };
            self.samples.entry(origins[row].sample).or_insert_with(sample);
            if self.samples.len() > self.most {
                self.samples.pop_last();
            }
        }
    }

    /// The samples in the order of their hashes.
    pub fn batches(&self) -> Vec<Samples> {
        let samples = self.samples.values().cloned().collect_vec();
        samples.chunk_by(|a, b| a.width() == b.width()).map(Samples::join).collect()
    }
}

impl Pass for Sketch {
    const TAKES_GAPS: bool = true;
    /// Whether to copy, and how many samples there are at least.
    type Request = (bool, u64);
    type State = ();

    fn open(axes: &Axes, request: &(bool, u64), _: &Job) -> Result<Self> {
        Ok(Self::new(axes.shape(), *request))
    }

    fn state_bytes(shape: &Shape, _: &(bool, u64)) -> usize {
        Self::size(shape) * shape.cells() * size_of::<f32>()
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        self.offer(samples, &samples.origins());
        Ok(())
    }

    fn state(self) -> Result<((), Vec<Samples>)> {
        Ok(((), if self.copies { self.batches() } else { self.samples.into_values().collect() }))
    }

    fn merge(&mut self, (): (), samples: Vec<Samples>) -> Result<()> {
        samples.iter().try_for_each(|samples| self.push(samples))
    }

    fn bytes(&self) -> usize {
        self.samples
            .values()
            .next()
            .map_or(0, |sample| self.samples.len() * (sample.bytes().len() + size_of::<Samples>()))
    }
}
