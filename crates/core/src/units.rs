//! Where samples come from: the unit that was sampled independently, and the group that is being compared.
//!
//! Units are known by a hash of their key, and samples by one of their values. So whatever depends on them is the same
//! in any order of the rows.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use foldhash::quality::FixedState;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Part, Result, ensure};

/// With fewer units, their differences say too little of an error.
pub(crate) const FEWEST_UNITS: u64 = 8;
/// Units are counted up to this many.
pub const MOST_COUNTED_UNITS: u64 = 100_000;

/// The same in every process of one build.
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = FixedState::default().build_hasher();
    hasher.write(bytes);
    hasher.finish()
}

/// The hashes of one sample, of its unit and of its group. A sample without a unit is its own, and no group is 0.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub sample: u64,
    pub unit: u64,
    pub side: u64,
}

/// One of the groups that are compared.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Side {
    /// Bytes that sort as its key does.
    pub key: Vec<u8>,
    /// The key as text.
    pub label: String,
}

/// The origin of each sample of a batch.
#[derive(Debug, Clone)]
pub(crate) struct Origins {
    pub each: Vec<Origin>,
    /// The groups that they may be of, until a [`Census`] has noted those.
    pub sides: Arc<[Side]>,
}

/// The units and the groups of some samples.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Census {
    /// Whether the samples came with units.
    pub has_units: bool,
    /// The lowest hashes of each side's units.
    units: BTreeMap<u64, BTreeSet<u64>>,
    pub sides: BTreeSet<Side>,
}

impl Census {
    pub fn note(&mut self, Origins { each, sides }: &Origins) -> Result<()> {
        let given = each.iter().filter(|origin| origin.unit != origin.sample || origin.side != 0);
        for origin in given.dedup_by(|a, b| (a.unit, a.side) == (b.unit, b.side)) {
            self.has_units |= origin.unit != origin.sample;
            if !self.units.contains_key(&origin.side) {
                self.sides.extend(sides.iter().find(|side| hash(&side.key) == origin.side).cloned());
                self.check()?;
            }
            self.insert(origin.side, origin.unit);
        }
        Ok(())
    }

    fn insert(&mut self, side: u64, unit: u64) {
        let units = self.units.entry(side).or_default();
        let is_late = units.len() as u64 == MOST_COUNTED_UNITS && Some(&unit) > units.last();
        if !is_late && units.insert(unit) && units.len() as u64 > MOST_COUNTED_UNITS {
            units.pop_last();
        }
    }

    fn check(&self) -> Result<()> {
        let labels = self.sides.iter().map(|side| &side.label).join(", ");
        ensure!(self.sides.len() <= 2, Input, [
            format!("only two groups can be compared, and there are at least three: {labels}");
            "choose two with ", Part::setting("where")
        ]);
        Ok(())
    }

    pub fn merge(&mut self, other: Self) -> Result<()> {
        self.has_units |= other.has_units;
        self.sides.extend(other.sides);
        for (side, units) in other.units {
            units.into_iter().for_each(|unit| self.insert(side, unit));
        }
        self.check()
    }

    pub fn bytes(&self) -> usize {
        2 * size_of::<u64>() * self.units.values().map(BTreeSet::len).sum::<usize>()
    }

    /// The hash of each group in the order of their keys, or a lone 0.
    pub fn side_hashes(&self) -> Vec<u64> {
        self.sides.iter().map(|side| hash(&side.key)).pad_using(1, |_| 0).collect()
    }

    /// The number of units in one group, or in all.
    pub fn count(&self, side: Option<u64>) -> u64 {
        let sets = self.units.iter().filter(|(own, _)| side.is_none_or(|side| side == **own));
        (sets.map(|(_, units)| units).kmerge().dedup().count() as u64).min(MOST_COUNTED_UNITS)
    }

    /// The first units of each group, with those that are in the same groups together.
    pub fn first_units(&self) -> Vec<u64> {
        /// Any more fill the folds evenly enough by chance.
        const DEALT: usize = 1024;
        let sides_of = |unit: &u64| self.units.values().map(|units| units.contains(unit)).collect_vec();
        let first = self.units.values().flat_map(|units| units.iter().copied().take(DEALT)).unique();
        first.sorted_by_cached_key(|unit| (sides_of(unit), *unit)).collect()
    }
}

/// Which fold each unit is in. Some are dealt out in turn, so that few units have a fold each, and the rest go by hash.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Dealing {
    dealt: BTreeMap<u64, usize>,
    pub folds: usize,
}

impl Dealing {
    pub fn new(units: Vec<u64>, folds: usize) -> Self {
        Self { dealt: units.into_iter().zip((0..folds).cycle()).collect(), folds }
    }

    pub fn fold(&self, unit: u64) -> usize {
        self.dealt.get(&unit).copied().unwrap_or((unit % self.folds as u64) as usize)
    }
}
