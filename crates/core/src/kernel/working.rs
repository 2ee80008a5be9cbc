//! The type that the arithmetic kernels work in.
#![allow(clippy::needless_range_loop)]

use std::fmt::Debug;
use std::ops::{AddAssign, Mul};

use bytemuck::Pod;
use pulp::Simd;

use super::Real;

/// `f64`, or `f32` for a pass whose result only steers an iteration. That has twice the lanes.
pub(crate) trait Working: Real + Debug + Default + Mul<Output = Self> + AddAssign {
    type Vector<S: Simd>: Pod;

    fn narrow(value: f64) -> Self;

    #[inline(always)]
    fn lanes<S: Simd>() -> usize {
        size_of::<Self::Vector<S>>() / size_of::<Self>()
    }

    fn splat<S: Simd>(simd: S, value: Self) -> Self::Vector<S>;

    fn add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;

    fn times<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;

    fn min<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;

    fn max<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;

    /// a b + c.
    fn mul_add<S: Simd>(
        simd: S,
        a: Self::Vector<S>,
        b: Self::Vector<S>,
        c: Self::Vector<S>,
    ) -> Self::Vector<S>;

    fn sum<S: Simd>(simd: S, vector: Self::Vector<S>) -> f64;

    /// From groups of four values to a vector for each place in a group. The lanes may be in any order.
    fn deinterleave<S: Simd>(simd: S, groups: [Self::Vector<S>; 4]) -> [Self::Vector<S>; 4];

    /// The inverse of that.
    fn interleave<S: Simd>(simd: S, vectors: [Self::Vector<S>; 4]) -> [Self::Vector<S>; 4];

    /// The sum of each of four vectors, in about half the instructions of four [`sum`](Self::sum)s.
    #[inline(always)]
    fn sums<S: Simd>(simd: S, vectors: [Self::Vector<S>; 4]) -> [f64; 4] {
        let (mut sums, mut mixed) = ([0.0; 4], Self::interleave(simd, vectors));
        let mut used = 4;
        if Self::lanes::<S>() >= 4 {
            let halves = [Self::add(simd, mixed[0], mixed[1]), Self::add(simd, mixed[2], mixed[3])];
            (mixed[0], used) = (Self::add(simd, halves[0], halves[1]), 1);
        }
        for group in bytemuck::cast_slice::<_, [Self; 4]>(&mixed[..used]) {
            for k in 0..4 {
                sums[k] += group[k].widen();
            }
        }
        sums
    }
}

macro_rules! working {
    ($type:ty, $vector:ident, [$($ours:ident = $theirs:ident),*], $splat:ident, $mul_add:ident, $sum:ident, $deinterleave:ident, $interleave:ident) => {
        impl Working for $type {
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn narrow(value: f64) -> Self {
                value as $type
            }

            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: Self) -> S::$vector {
                simd.$splat(value)
            }

            $(#[inline(always)]
            fn $ours<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$theirs(a, b)
            })*

            #[inline(always)]
            fn mul_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector, c: S::$vector) -> S::$vector {
                simd.$mul_add(a, b, c)
            }

            #[inline(always)]
            fn sum<S: Simd>(simd: S, vector: S::$vector) -> f64 {
                simd.$sum(vector).into()
            }

            #[inline(always)]
            fn deinterleave<S: Simd>(simd: S, groups: [S::$vector; 4]) -> [S::$vector; 4] {
                simd.$deinterleave(groups)
            }

            #[inline(always)]
            fn interleave<S: Simd>(simd: S, vectors: [S::$vector; 4]) -> [S::$vector; 4] {
                simd.$interleave(vectors)
            }
        }
    };
}
working!(
    f32,
    f32s,
    [add = add_f32s, times = mul_f32s, min = min_f32s, max = max_f32s],
    splat_f32s,
    mul_add_e_f32s,
    reduce_sum_f32s,
    deinterleave_shfl_f32s,
    interleave_shfl_f32s
);
working!(
    f64,
    f64s,
    [add = add_f64s, times = mul_f64s, min = min_f64s, max = max_f64s],
    splat_f64s,
    mul_add_e_f64s,
    reduce_sum_f64s,
    deinterleave_shfl_f64s,
    interleave_shfl_f64s
);

/// Whether there are 32 vector registers, as with AVX-512, and not 16.
#[inline(always)]
pub(super) const fn has_many_registers<S: Simd>() -> bool {
    S::REGISTER_COUNT >= 32
}
