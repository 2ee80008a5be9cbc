//! Telling whether two scans saw the same samples, in whatever order.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use crate::Samples;

/// The sum of a 64-bit hash of each sample. Unlike a sum of values, it cannot cancel but by chance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Digest(u64);

impl Digest {
    pub fn of(samples: &Samples) -> Self {
        let each = samples.bytes().chunks(samples.shape().cells() * samples.width().bytes());
        Self(each.map(hash).fold(0, u64::wrapping_add))
    }

    pub fn add(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }
}

/// The same in every process of one build.
pub(super) fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = FixedState::default().build_hasher();
    hasher.write(bytes);
    hasher.finish()
}
