//! Vector kernels over blocks of samples, with the instruction set chosen at run time.
//!
//! Work on one mode goes through a [panel](panel::Panel): a few hundred fibres copied side by side, so that
//! each vector lane holds one fibre. Every mode then looks the same to the two arithmetic kernels,
//! whatever its size and stride, and no tensor is ever unfolded whole.

mod cells;
mod gram;
mod panel;
mod triangle;

use std::cell::RefCell;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

pub use cells::Real;
pub(crate) use cells::{Offset, add_squares, all_finite, axpy, centre, centre_and_sum, dot, vectorised};
pub(crate) use gram::FibreSums;
use panel::{Panel, Piece};
pub(crate) use triangle::Triangle;

use crate::Shape;

/// Multiply-adds from which it pays to wake other threads: about four milliseconds' worth.
const PARALLEL_WORK: usize = 80_000_000;

/// Whether a job of this many multiply-adds should use the thread pool.
pub(crate) fn worth_threads(multiply_adds: usize) -> bool {
    multiply_adds >= PARALLEL_WORK && rayon::current_num_threads() > 1
}

/// The cost of taking one value through a panel of `d` rows, in multiply-adds, copying included.
pub(crate) fn cost_per_value(d: usize) -> usize {
    d / 2 + 8
}

/// How many samples to convert at a time: enough to fill a panel of each mode, few enough to stay in cache.
pub(crate) fn block_samples(shape: &Shape) -> usize {
    let widest = shape.sizes().iter().map(|&d| d * panel::WIDTH).max().unwrap_or(0);
    widest.max(1 << 13).div_ceil(shape.cells())
}

/// Multiplies every fibre of a mode by `triangle`, in place, and then adds the fibres to `sums`.
pub(crate) fn visit_mode(
    block: &mut [f64],
    shape: &Shape,
    mode: usize,
    triangle: Option<&Triangle>,
    mut sums: Option<&mut FibreSums>,
) {
    let (d, stride) = (shape.sizes()[mode], shape.stride(mode));
    let threaded = worth_threads(block.len() * cost_per_value(d));
    let pieces = panel::pieces(block, d, stride);
    if !threaded {
        return pieces.for_each(|piece| visit(piece, d, triangle, sums.as_deref_mut()));
    }
    let pieces: Vec<_> = pieces.collect();
    let share = pieces.len().div_ceil(rayon::current_num_threads());
    let empty = || sums.as_deref().map(FibreSums::emptied);
    let parts: Vec<_> = (pieces.into_par_iter().with_min_len(share.div_ceil(2)))
        .fold(empty, |mut part, piece| {
            visit(piece, d, triangle, part.as_mut());
            part
        })
        .flatten_iter()
        .collect();
    if let Some(sums) = sums {
        parts.iter().for_each(|part| sums.add(part, 1.0));
    }
}

fn visit(piece: Piece<'_>, d: usize, triangle: Option<&Triangle>, sums: Option<&mut FibreSums>) {
    thread_local!(static PANEL: RefCell<Panel> = RefCell::default());
    PANEL.with_borrow_mut(|panel| Arch::new().dispatch(Visit { panel, piece, d, triangle, sums }));
}

struct Visit<'a, 'b> {
    panel: &'a mut Panel,
    piece: Piece<'b>,
    d: usize,
    triangle: Option<&'a Triangle>,
    sums: Option<&'a mut FibreSums>,
}

impl WithSimd for Visit<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (rows, fibres) = self.panel.gather(simd, &self.piece, self.d);
        if let Some(triangle) = self.triangle {
            triangle.multiply(simd, rows, fibres);
            panel::scatter(simd, rows, &mut self.piece);
        }
        if let Some(sums) = self.sums {
            sums.update(simd, rows, fibres);
        }
    }
}

#[cfg(test)]
mod tests {
    use faer::Mat;
    use itertools::iproduct;

    use super::*;

    /// Checks both kernels against plain loops, at one vector width.
    fn check<S: Simd>(simd: S) {
        for (d, stride) in
            iproduct!([1, 2, 3, 4, 5, 6, 7, 11, 13, 16, 29, 140, 330], [1, 2, 3, 4, 7, 32, 301])
        {
            let slabs = (700 / stride).max(1);
            let at = |slab: usize, i: usize, column: usize| (slab * d + i) * stride + column;
            let before: Vec<f64> = (0..slabs * d * stride).map(|i| (i as f64 * 0.7).sin()).collect();
            let lower = Mat::from_fn(d, d, |i, j| if j <= i { ((i * 3 + j) as f64).cos() } else { 0.0 });
            let (mut block, mut sums, triangle) =
                (before.clone(), FibreSums::new(d, true), Triangle::new(&lower));
            let panel = &mut Panel::default();
            for piece in panel::pieces(&mut block, d, stride) {
                simd.vectorize(Visit { panel, piece, d, triangle: Some(&triangle), sums: Some(&mut sums) });
            }
            let fibres = |x: &[f64]| Mat::from_fn(d, slabs * stride, |i, f| x[at(f / stride, i, f % stride)]);
            let expected = &lower * fibres(&before);
            assert!((fibres(&block) - &expected).norm_max() < 1e-11, "product at {d}, {stride}");
            let gram = &expected * expected.transpose();
            assert!((sums.gram(1.0) - &gram).norm_max() < 1e-12 * gram.norm_max(), "Gram at {d}, {stride}");
            assert!((0..d).all(|i| (sums.totals()[i] - expected.row(i).sum()).abs() < 1e-9));
        }
    }

    #[test]
    fn kernels_match_plain_loops_at_every_vector_width() {
        check(pulp::Scalar);
        check(pulp::Scalar128b);
        check(pulp::Scalar512b);
        #[cfg(target_arch = "x86_64")]
        pulp::x86::V3::try_new().into_iter().for_each(check);
        #[cfg(target_arch = "x86_64")]
        pulp::x86::V4::try_new().into_iter().for_each(check);
    }
}
