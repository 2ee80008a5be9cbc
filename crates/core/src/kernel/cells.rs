//! Kernels that treat each cell on its own. They are plain loops, compiled once per instruction set.

use bytemuck::{Pod, cast_slice, pod_read_unaligned};
use pulp::{Arch, Simd, WithSimd};

use super::Working;
use crate::Width;

/// `f32` or `f64`.
pub trait Real: Pod + PartialOrd + Send + Sync {
    /// The tag of this type.
    const WIDTH: Width;

    /// The value as an `f64`, exactly.
    fn widen(self) -> f64;

    /// Whether the value is neither NaN nor infinite.
    fn finite(self) -> bool;
}

macro_rules! real {
    ($type:ty, $width:ident) => {
        impl Real for $type {
            const WIDTH: Width = Width::$width;

            #[inline(always)]
            fn widen(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn finite(self) -> bool {
                self.abs() < <$type>::INFINITY
            }
        }
    };
}
real!(f32, F32);
real!(f64, F64);

/// Evaluates an expression with the best vector instructions of this machine enabled.
macro_rules! vectorised {
    ($body:expr) => {
        $crate::kernel::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;

/// Its bound makes a closure `FnOnce` alone. Any other is called through a shim, which may be left out of line.
#[inline(always)]
pub(crate) fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    Arch::new().dispatch(body)
}

pub(crate) fn all_finite<T: Real>(values: &[T]) -> bool {
    vectorised!(values.iter().fold(true, |all, value| all & value.finite()))
}

/// Adds each sample less `mean`, times its weight, to `sums`. The mean has one value, or one for each cell.
pub(crate) fn add_weighted<T: Real>(values: &[T], mean: &[f64], weights: &[f64], sums: &mut [f64]) {
    vectorised!(for (sample, weight) in values.chunks_exact(sums.len()).zip(weights) {
        match *mean {
            [level] => sums.iter_mut().zip(sample).for_each(|(sum, x)| *sum += weight * (x.widen() - level)),
            _ => itertools::izip!(&mut *sums, sample, mean)
                .for_each(|(sum, x, mean)| *sum += weight * (x.widen() - mean)),
        }
    });
}

/// y += a x, over the shorter of the two.
pub(crate) fn axpy<W: Working>(a: W, x: &[W], y: &mut [W]) {
    vectorised!(y.iter_mut().zip(x).for_each(|(y, &x)| *y += a * x));
}

/// The dot product of two slices of one length.
pub(crate) fn dot<W: Working>(x: &[W], y: &[W]) -> f64 {
    struct Dot<'a, W>(&'a [W], &'a [W]);
    impl<W: Working> WithSimd for Dot<'_, W> {
        type Output = f64;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> f64 {
            let (lanes, mut sums) = (W::lanes::<S>(), [W::splat(simd, W::default()); 4]);
            let (x, y) = (self.0.chunks_exact(4 * lanes), self.1[..self.0.len()].chunks_exact(4 * lanes));
            let (x_rest, y_rest) = (x.remainder().chunks_exact(lanes), y.remainder().chunks_exact(lanes));
            let last: f64 =
                x_rest.remainder().iter().zip(y_rest.remainder()).map(|(&x, &y)| (x * y).widen()).sum();
            for (x, y) in x.zip(y) {
                let (x, y): ([W::Vector<S>; 4], [_; 4]) =
                    (pod_read_unaligned(cast_slice(x)), pod_read_unaligned(cast_slice(y)));
                for k in 0..4 {
                    sums[k] = W::mul_add(simd, x[k], y[k], sums[k]);
                }
            }
            for (x, y) in x_rest.zip(y_rest) {
                sums[0] = W::mul_add(
                    simd,
                    pod_read_unaligned(cast_slice(x)),
                    pod_read_unaligned(cast_slice(y)),
                    sums[0],
                );
            }
            W::sum(simd, W::add(simd, W::add(simd, sums[0], sums[1]), W::add(simd, sums[2], sums[3]))) + last
        }
    }
    Arch::new().dispatch(Dot(x, y))
}

/// What to subtract from each sample.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Offset<'a> {
    Level(f64),
    Cells(&'a [f64]),
}

impl<'a> Offset<'a> {
    /// Reads a mean as it is stored: one value, or one per cell.
    pub fn of(mean: &'a [f64]) -> Self {
        if let [level] = mean { Self::Level(*level) } else { Self::Cells(mean) }
    }
}

/// Copies whole samples into `out`, less the offset.
pub(crate) fn centre<T: Real, W: Working>(values: &[T], offset: Offset<'_>, out: &mut [W]) {
    use rayon::prelude::*;
    const CHUNK: usize = 1 << 16;

    let cells = match offset {
        Offset::Level(_) => values.len(),
        Offset::Cells(cells) => cells.len(),
    };
    // A value that comes from memory costs as much as some dozens of multiply-adds.
    if cells > CHUNK && super::worth_threads(32 * values.len()) {
        for (values, out) in values.chunks(cells).zip(out.chunks_mut(cells)) {
            values.par_chunks(CHUNK).zip(out.par_chunks_mut(CHUNK)).enumerate().for_each(
                |(i, (values, out))| {
                    let offset = match offset {
                        Offset::Cells(cells) => Offset::Cells(&cells[i * CHUNK..][..values.len()]),
                        level => level,
                    };
                    centre(values, offset, out);
                },
            );
        }
        return;
    }
    vectorised!(match offset {
        Offset::Level(level) =>
            out.iter_mut().zip(values).for_each(|(out, x)| *out = W::narrow(x.widen() - level)),
        Offset::Cells(offsets) => {
            for (values, out) in values.chunks_exact(cells).zip(out.chunks_exact_mut(cells)) {
                subtract(values, offsets, out);
            }
        }
    });
}

#[inline(always)]
fn subtract<T: Real, W: Working>(values: &[T], offsets: &[f64], out: &mut [W]) {
    out.iter_mut()
        .zip(values)
        .zip(offsets)
        .for_each(|((out, x), offset)| *out = W::narrow(x.widen() - offset));
}

/// Widens whole samples into `out`, less the origin, and adds each cell to its sum.
pub(crate) fn centre_and_sum<T: Real>(values: &[T], origin: &[f64], out: &mut [f64], sums: &mut [f64]) {
    /// Taking samples two at a time halves the traffic to the origin and the sums. As a function, it tells the
    /// compiler that the slices do not overlap.
    #[inline(always)]
    fn pair<T: Real>(x: &[T], y: &[T], origin: &[f64], a: &mut [f64], b: &mut [f64], sums: &mut [f64]) {
        let p = origin.len();
        let (x, y, a, b, sums) = (&x[..p], &y[..p], &mut a[..p], &mut b[..p], &mut sums[..p]);
        for i in 0..p {
            (a[i], b[i]) = (x[i].widen() - origin[i], y[i].widen() - origin[i]);
            sums[i] += a[i] + b[i];
        }
    }
    let (p, paired) = (origin.len(), values.len() / (2 * origin.len()) * 2 * origin.len());
    vectorised!(for (values, out) in values.chunks_exact(2 * p).zip(out.chunks_exact_mut(2 * p)) {
        let (a, b) = out.split_at_mut(p);
        pair(&values[..p], &values[p..], origin, a, b, sums);
    });
    centre(&values[paired..], Offset::Cells(origin), &mut out[paired..]);
    axpy(1.0, &out[paired..], sums);
}

/// Adds each cell of whole samples, less the origin, to its sum, and its square to the sum of those.
pub(crate) fn add_moments<T: Real>(values: &[T], origin: &[f64], sums: &mut [f64], squares: &mut [f64]) {
    /// Taking `N` samples at a time cuts the traffic to the origin and the sums.
    #[inline(always)]
    fn add<T: Real, const N: usize>(values: &[T], origin: &[f64], sums: &mut [f64], squares: &mut [f64]) {
        let p = origin.len();
        let (samples, sums, squares) =
            (std::array::from_fn::<_, N, _>(|at| &values[at * p..][..p]), &mut sums[..p], &mut squares[..p]);
        for i in 0..p {
            for sample in samples {
                let x = sample[i].widen() - origin[i];
                sums[i] += x;
                squares[i] += x * x;
            }
        }
    }
    let fours = values.chunks_exact(4 * origin.len());
    vectorised!({
        for sample in fours.remainder().chunks_exact(origin.len()) {
            add::<T, 1>(sample, origin, sums, squares);
        }
        for samples in fours {
            add::<T, 4>(samples, origin, sums, squares);
        }
    });
}
