//! Telling whether two scans saw the same samples, in whatever order.

use serde::{Deserialize, Serialize};

use crate::Samples;
use crate::units::Origin;

/// The sum of a 64-bit hash of each sample. Unlike a sum of values, it cannot cancel but by chance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Digest(u64);

impl Digest {
    pub fn of(samples: &Samples) -> Self {
        Self::of_origins(&samples.origins())
    }

    pub fn of_origins(origins: &[Origin]) -> Self {
        Self(origins.iter().map(|origin| origin.sample).fold(0, u64::wrapping_add))
    }

    pub fn add(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }
}
