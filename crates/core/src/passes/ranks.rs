//! The two scans behind normal scores. One picks values from each set of cells, and the other counts their ranks.

use serde::{Deserialize, Serialize};

use super::Pass;
use crate::samples::with_values;
use crate::transform::search_cell;
use crate::units::hash;
use crate::wire::Floats;
use crate::{Axes, Centring, Job, Quantiles, Real, Result, Samples, Shape, ensure};

/// All sets together may keep this many values, so that small tables need no second scan.
const VALUES: usize = 1 << 21;

/// A random sample of the values of one set, which does not depend on the order of the rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Picked {
    /// Each with its priority. The least stay.
    values: Vec<(u64, f64)>,
    /// The priority from which values have been let go.
    bar: Option<u64>,
    /// The least and the greatest of all values.
    range: Option<(f64, f64)>,
}

impl Picked {
    fn offer(&mut self, priority: u64, value: f64, most: usize) {
        self.range = Some(self.range.map_or((value, value), |(low, high)| (low.min(value), high.max(value))));
        if self.bar.is_none_or(|bar| priority < bar) {
            self.values.push((priority, value));
            if self.values.len() > most + most / 2 {
                self.cut(most);
            }
        }
    }

    fn cut(&mut self, most: usize) {
        if self.values.len() > most {
            let bar = self.values.select_nth_unstable_by_key(most, |value| value.0).1.0;
            self.bar = Some(self.bar.map_or(bar, |old| old.min(bar)));
        }
        self.values.retain(|value| self.bar.is_none_or(|bar| value.0 < bar));
    }
}

/// Picks values from each set of cells that share a mean.
#[derive(Debug, Clone)]
pub(crate) struct ValueSample {
    sets: Vec<usize>,
    picked: Vec<Picked>,
    most: usize,
}

impl ValueSample {
    fn most(sets: usize) -> usize {
        Quantiles::EXACT.max(VALUES / sets)
    }

    /// The values of each set, ascending, and whether those are all that there were. If not, both ends are among them.
    pub fn finish(mut self) -> (Vec<Vec<f64>>, bool) {
        self.picked.iter_mut().for_each(|picked| picked.cut(self.most));
        let are_all = self.picked.iter().all(|picked| picked.bar.is_none());
        let sorted = |Picked { values, range, .. }| {
            let ends = range.filter(|_| !are_all).into_iter().flat_map(<[f64; 2]>::from);
            // Adding zero turns −0 into 0, which it equals.
            let mut values: Vec<_> =
                values.iter().map(|value: &(u64, f64)| value.1).chain(ends).map(|x| x + 0.0).collect();
            values.sort_unstable_by(f64::total_cmp);
            values
        };
        (self.picked.into_iter().map(sorted).collect(), are_all)
    }
}

impl Pass for ValueSample {
    const TAKES_GAPS: bool = true;
    type Request = (Centring, u64);
    type State = Vec<Picked>;

    fn open(axes: &Axes, (centring, _): &Self::Request, _: &Job) -> Result<Self> {
        let (sets, count) = centring.sets(axes.shape());
        Ok(Self { sets, picked: vec![Picked::default(); count], most: Self::most(count) })
    }

    fn state_bytes(shape: &Shape, (centring, n): &Self::Request) -> usize {
        let sets = centring.sets(shape).1;
        size_of::<(u64, f64)>()
            * (2 * sets * Self::most(sets)).min((*n as usize).saturating_mul(shape.cells()))
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        /// Odd numbers that spread a sample's hash over its cells: the golden ratio, and SplitMix64's multiplier.
        const MIX: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9];
        for sample in samples.chunks(1) {
            let seed = hash(sample.bytes());
            with_values!(sample, |values| for ((cell, x), &set) in (0u64..).zip(values).zip(&self.sets) {
                let mixed = seed.wrapping_add(cell.wrapping_mul(MIX[0]));
                if x.finite() {
                    self.picked[set].offer(
                        (mixed ^ (mixed >> 30)).wrapping_mul(MIX[1]),
                        x.widen(),
                        self.most,
                    );
                }
            });
        }
        Ok(())
    }

    fn state(mut self) -> Result<(Self::State, Vec<Samples>)> {
        self.picked.iter_mut().for_each(|picked| picked.cut(self.most));
        Ok((self.picked, Vec::new()))
    }

    fn merge(&mut self, part: Self::State, _: Vec<Samples>) -> Result<()> {
        for (ours, theirs) in self.picked.iter_mut().zip(part) {
            ours.values.extend(theirs.values);
            ours.bar = ours.bar.into_iter().chain(theirs.bar).min();
            ours.range =
                ours.range.into_iter().chain(theirs.range).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
            ours.cut(self.most);
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.picked.iter().map(|picked| size_of_val(&picked.values[..])).sum()
    }
}

/// Counts the values of each set that are equal to each of some, and that lie between them.
#[derive(Debug, Clone)]
pub(crate) struct RankCounts {
    sets: Vec<usize>,
    knots: Vec<Vec<f64>>,
    /// For each knot, the values between the one before and it, and those equal to it.
    counts: Vec<Vec<[u64; 2]>>,
}

impl RankCounts {
    pub fn finish(self) -> Vec<Quantiles> {
        let of_set = |(knots, counts): (Vec<f64>, Vec<[u64; 2]>)| {
            let ranked = knots.into_iter().zip(&counts).scan(0, |seen, (value, [between, equal])| {
                *seen += between + equal;
                Some((value, *seen - equal, *equal))
            });
            Quantiles::of(ranked, counts.iter().flatten().sum())
        };
        self.knots.into_iter().zip(self.counts).map(of_set).collect()
    }
}

impl Pass for RankCounts {
    const TAKES_GAPS: bool = true;
    /// With the distinct values of each set, which ascend to its greatest.
    type Request = (Centring, Vec<Floats>);
    type State = Vec<Vec<[u64; 2]>>;

    fn open(axes: &Axes, (centring, knots): &Self::Request, _: &Job) -> Result<Self> {
        let (sets, count) = centring.sets(axes.shape());
        ensure!(count == knots.len(), Input, "a request is of another shape");
        let counts = knots.iter().map(|knots| vec![[0; 2]; knots.0.len()]).collect();
        Ok(Self { sets, knots: knots.iter().map(|knots| knots.0.clone()).collect(), counts })
    }

    fn state_bytes(_: &Shape, (_, knots): &Self::Request) -> usize {
        knots.iter().map(|knots| 3 * size_of_val(&knots.0[..])).sum()
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        for (cell, &set) in self.sets.iter().enumerate() {
            let (knots, counts) = (&self.knots[set], &mut self.counts[set]);
            with_values!(samples, |values| search_cell(
                (values, self.sets.len()),
                cell,
                knots,
                |_, x, at| {
                    if x.is_finite() && at < knots.len() {
                        counts[at][usize::from(knots[at] == x)] += 1;
                    }
                }
            ));
        }
        Ok(())
    }

    fn state(self) -> Result<(Self::State, Vec<Samples>)> {
        Ok((self.counts, Vec::new()))
    }

    fn merge(&mut self, part: Self::State, _: Vec<Samples>) -> Result<()> {
        self.counts
            .iter_mut()
            .flatten()
            .flatten()
            .zip(part.iter().flatten().flatten())
            .for_each(|(ours, theirs)| *ours += theirs);
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.knots.iter().map(|knots| 3 * size_of_val(&knots[..])).sum()
    }
}
