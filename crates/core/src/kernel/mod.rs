//! Vector kernels over blocks of samples, with the instruction set chosen at run time.
//!
//! The two arithmetic kernels take [`Fibres`], of which each vector lane holds one. Every mode then looks the
//! same to them, whatever its size and stride, and no tensor is ever unfolded whole. Small samples get there
//! by one copy for all modes, a sample to a [lane](lanes). Large ones go through a [panel] for each mode.

mod cells;
mod extremes;
mod fibres;
mod gram;
pub(crate) mod lanes;
mod panel;
mod traversal;
mod triangle;

use std::cell::RefCell;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

pub use cells::Real;
pub(crate) use cells::{
    Offset, add_moments, add_weighted, all_finite, axpy, centre, centre_and_sum, dot, vectorised,
};
pub(crate) use extremes::{Extremes, SIGNS};
use fibres::Fibres;
pub(crate) use gram::FibreSums;
use panel::{Panel, Piece};
pub(crate) use traversal::{Sums, Traversal, t_weight};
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
    widest.max(1 << 13).div_ceil(shape.cells()).next_multiple_of(lanes::count(shape).unwrap_or(1))
}

/// What to do to the fibres of one mode: multiply them in place, and then add them to its sums.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Step<'a> {
    pub mode: usize,
    pub triangle: Option<&'a Triangle>,
    pub summed: bool,
}

impl Step<'_> {
    /// The steps before the norms of the samples are taken, and those after. Only weights need any after.
    #[inline(always)]
    fn split<'s>(steps: &'s [Self], sums: &Sums) -> (&'s [Self], &'s [Self]) {
        steps.split_at(
            steps.iter().position(|step| step.summed && sums.tails.is_some()).unwrap_or(steps.len()),
        )
    }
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
        let (rows, count) = self.panel.gather(simd, &self.piece, self.d);
        if let Some(triangle) = self.triangle {
            triangle.multiply(simd, &mut panel::fibres(rows, count));
            panel::scatter(simd, rows, &mut self.piece);
        }
        if let Some(sums) = self.sums {
            sums.update(simd, &panel::fibres(rows, count));
        }
    }
}

#[cfg(test)]
mod tests {
    use faer::Mat;
    use itertools::{Itertools, iproduct};

    use super::*;

    /// Checks both kernels against plain loops, at one vector width.
    fn check_panels<S: Simd>(simd: S) {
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

    /// Checks samples in lanes against the same samples through panels.
    fn check_lanes<S: Simd>(simd: S) {
        for sizes in [&[5][..], &[4, 6], &[3, 8], &[1, 7, 1], &[2, 3, 16], &[13, 5, 3], &[9, 40], &[1, 128]] {
            let (shape, n) = (&Shape::new(sizes.iter().copied()).unwrap(), 24);
            let values: Vec<f32> = (0..n * shape.cells()).map(|i| (i as f32 * 0.7).sin()).collect();
            let origin: Vec<f64> = (0..shape.cells()).map(|i| i as f64 / 9.0).collect();
            let root = |&d: &usize| Triangle::new(&Mat::from_fn(d, d, |i, j| ((i * 3 + j) as f64).cos()));
            let triangles: Vec<_> = sizes.iter().map(root).collect();
            let step = |(mode, triangle)| Step { mode, triangle: Some(triangle), summed: true };
            let steps = &triangles.iter().enumerate().map(step).collect::<Vec<_>>();
            for offset in [Offset::Level(0.3), Offset::Cells(&origin)] {
                let mut sums = Sums::of_modes(shape, |_| true, true);
                (sums.cells, sums.norms) = (vec![0.0; shape.cells()], Some(Vec::new()));
                let (mut block, mut expected) = (vec![0.0; values.len()], sums.clone());
                simd.vectorize(lanes::Visit { values: &values, shape, offset, steps, sums: &mut sums });

                let close = |a: &[f64], b: &[f64]| {
                    a.iter().zip_eq(b).all(|(a, b)| (a - b).abs() < 1e-11 * (1.0 + b.abs()))
                };
                centre(&values, offset, &mut block);
                block.chunks(shape.cells()).for_each(|sample| axpy(1.0, sample, &mut expected.cells));
                assert!(close(&sums.cells, &expected.cells), "cells of {shape}");
                for (mode, (found, expected)) in
                    sums.modes.iter().flatten().zip(&mut expected.modes).enumerate()
                {
                    visit_mode(&mut block, shape, mode, Some(&triangles[mode]), expected.as_mut());
                    let gram = expected.as_ref().unwrap().gram(1.0);
                    assert!(
                        (found.gram(1.0) - &gram).norm_max() < 1e-12 * gram.norm_max(),
                        "Gram of {shape}"
                    );
                    assert!(close(found.totals(), expected.as_ref().unwrap().totals()), "totals of {shape}");
                }
                let norms: Vec<_> = block.chunks(shape.cells()).map(|x| dot(x, x)).collect();
                assert!(close(&sums.norms.unwrap(), &norms), "norms of {shape}");
            }
        }
    }

    fn check<S: Simd>(simd: S) {
        check_panels(simd);
        check_lanes(simd);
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
