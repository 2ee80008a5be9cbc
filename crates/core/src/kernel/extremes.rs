//! The least and the greatest value, among which a code for "no data" such as −9999 shows.

use bytemuck::{cast_slice, pod_read_unaligned};
use pulp::{Arch, Simd, WithSimd};
use serde::{Deserialize, Serialize};

use super::{Working, vectorised};

/// The two ends of the range of some values. The low end is kept negated, so that both are maxima.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extremes(pub [End; 2]);

pub(crate) const SIGNS: [f64; 2] = [-1.0, 1.0];

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct End {
    pub value: f64,
    pub count: u64,
    /// The first cell that has the value.
    pub cell: usize,
    /// The nearest other value.
    pub next: f64,
}

impl Default for End {
    fn default() -> Self {
        Self { value: f64::NEG_INFINITY, count: 0, cell: 0, next: f64::NEG_INFINITY }
    }
}

impl End {
    fn merge(&mut self, other: Self) {
        if other.value > self.value {
            *self = Self { next: other.next.max(self.value), ..other };
        } else if other.value == self.value {
            self.count += other.count;
            (self.cell, self.next) = (self.cell.min(other.cell), self.next.max(other.next));
        } else {
            self.next = self.next.max(other.value);
        }
    }
}

/// The least and the greatest of some values, unless there are none or one is not finite.
fn range_of<T: Working>(values: &[T]) -> Option<[T; 2]> {
    struct Range<'a, T>(&'a [T]);
    impl<T: Working> WithSimd for Range<'_, T> {
        type Output = Option<[T; 2]>;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
            let (first, zero) = (*self.0.first()?, T::splat(simd, T::default()));
            let (mut low, mut high, mut zeros) =
                ([T::splat(simd, first); 2], [T::splat(simd, first); 2], [zero; 2]);
            let pairs = self.0.chunks_exact(2 * T::lanes::<S>());
            let (mut range, mut rest) = ([first; 2], pairs.remainder().iter());
            for pair in pairs {
                let pair: [T::Vector<S>; 2] = pod_read_unaligned(cast_slice(pair));
                for k in 0..2 {
                    (low[k], high[k]) = (T::min(simd, low[k], pair[k]), T::max(simd, high[k], pair[k]));
                    // Zero times an infinity is a NaN.
                    zeros[k] = T::mul_add(simd, zero, pair[k], zeros[k]);
                }
            }
            let ends = [T::min(simd, low[0], low[1]), T::max(simd, high[0], high[1])];
            for &x in cast_slice::<_, T>(&ends).iter().chain(rest.clone()) {
                range = [if x < range[0] { x } else { range[0] }, if x > range[1] { x } else { range[1] }];
            }
            (T::sum(simd, T::add(simd, zeros[0], zeros[1])) == 0.0 && rest.all(|x| x.finite()))
                .then_some(range)
        }
    }
    Arch::new().dispatch(Range(values))
}

impl Extremes {
    /// Those of whole samples of `p` cells, or `None` if a value is not finite.
    pub fn of<T: Working>(values: &[T], p: usize) -> Option<Self> {
        /// Few runs of this length reach an end, and only those are looked at again, from the first-level cache.
        const RUN: usize = 4096;
        let mut extremes = Self::default();
        for (number, run) in values.chunks(RUN).enumerate() {
            let range = range_of(run)?;
            for (side, end) in extremes.0.iter_mut().enumerate() {
                let (value, sign) = (range[side], SIGNS[side]);
                let mut found = End { value: sign * value.widen(), ..End::default() };
                if found.value >= end.value {
                    let mut others = [range[1 - side]; RUN];
                    found.count = vectorised!(others.iter_mut().zip(run).fold(0u32, |count, (other, &x)| {
                        *other = if x == value { *other } else { x };
                        count + u32::from(x == value)
                    }))
                    .into();
                    let next = range_of(&others[..run.len()])?[side];
                    found.next = if next == value { found.next } else { sign * next.widen() };
                    found.cell = (number * RUN + run.iter().position(|&x| x == value)?) % p;
                }
                end.merge(found);
            }
        }
        Some(extremes)
    }

    pub fn merge(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(end, other)| end.merge(other));
    }
}
