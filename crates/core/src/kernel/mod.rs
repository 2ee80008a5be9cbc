//! Vector kernels over blocks of samples, with the instruction set chosen at run time.
//!
//! The two arithmetic kernels take [`Fibres`], of which each vector lane holds one. Every mode then looks the
//! same to them, whatever its size and stride, and no tensor is ever unfolded whole. Small samples get there
//! by one copy for all modes, a sample to a [lane](lanes). Large ones go through a [panel] for each mode.

mod ahead;
mod cells;
mod extremes;
mod fibres;
mod gram;
pub(crate) mod lanes;
mod panel;
mod sandwich;
mod traversal;
mod triangle;
mod working;

use std::cell::RefCell;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use ahead::Ahead;
pub use cells::Real;
pub(crate) use cells::{
    Offset, add_moments, add_weighted, all_finite, axpy, centre, centre_and_sum, dispatch, dot, vectorised,
};
pub(crate) use extremes::{Extremes, SIGNS};
use fibres::Fibres;
pub(crate) use gram::FibreSums;
use panel::{Panel, Piece};
pub(crate) use sandwich::add_sandwich;
pub(crate) use traversal::{Sums, Traversal, t_weight};
use triangle::Triangle;
pub(crate) use working::Working;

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
    block_samples_in::<f64>(shape)
}

/// The same for work in any type.
pub(crate) fn block_samples_in<W: Working>(shape: &Shape) -> usize {
    let widest = shape.sizes().iter().fold(32, |widest, &d| d.max(widest)) * panel::width::<W>();
    widest.div_ceil(shape.cells()).next_multiple_of(lanes::count::<W>(shape).unwrap_or(1))
}

/// What to do to the fibres of one mode: multiply them in place, and then add them to its sums.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Step<'a, W> {
    pub mode: usize,
    pub triangle: Option<&'a Triangle<W>>,
    pub summed: bool,
}

impl<W> Step<'_, W> {
    /// The steps before the norms of the samples are taken, and those after. Only weights need any after.
    #[inline(always)]
    fn split<'s>(steps: &'s [Self], sums: &Sums) -> (&'s [Self], &'s [Self]) {
        steps.split_at(
            steps.iter().position(|step| step.summed && sums.tails.is_some()).unwrap_or(steps.len()),
        )
    }
}

/// Multiplies every fibre of a mode by `triangle`, in place, and then adds the fibres to `sums`.
fn visit_mode<W: Working>(
    block: &mut [W],
    shape: &Shape,
    mode: usize,
    triangle: Option<&Triangle<W>>,
    mut sums: Option<&mut FibreSums>,
    ahead: &Ahead,
) {
    let (d, stride) = (shape.sizes()[mode], shape.stride(mode));
    let threaded = worth_threads(block.len() * cost_per_value(d));
    let pieces = panel::pieces(block, d, stride);
    if !threaded {
        return pieces.for_each(|piece| visit(piece, d, triangle, sums.as_deref_mut(), ahead));
    }
    let pieces: Vec<_> = pieces.collect();
    let share = pieces.len().div_ceil(rayon::current_num_threads());
    let empty = || sums.as_deref().map(FibreSums::emptied);
    let parts: Vec<_> = (pieces.into_par_iter().with_min_len(share.div_ceil(2)))
        .fold(empty, |mut part, piece| {
            visit(piece, d, triangle, part.as_mut(), &Ahead::default());
            part
        })
        .flatten_iter()
        .collect();
    if let Some(sums) = sums {
        parts.iter().for_each(|part| sums.add(part, 1.0));
    }
}

fn visit<W: Working>(
    piece: Piece<'_, W>,
    d: usize,
    triangle: Option<&Triangle<W>>,
    sums: Option<&mut FibreSums>,
    ahead: &Ahead,
) {
    thread_local!(static PANEL: RefCell<Panel> = RefCell::default());
    PANEL.with_borrow_mut(|panel| Arch::new().dispatch(Visit { panel, piece, d, triangle, sums, ahead }));
}

struct Visit<'a, 'b, W> {
    panel: &'a mut Panel,
    piece: Piece<'b, W>,
    d: usize,
    triangle: Option<&'a Triangle<W>>,
    sums: Option<&'a mut FibreSums>,
    ahead: &'a Ahead,
}

impl<W: Working> WithSimd for Visit<'_, '_, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (rows, count) = self.panel.gather(simd, &self.piece, self.d);
        if let Some(triangle) = self.triangle {
            triangle.multiply(simd, &mut panel::fibres::<S, W>(rows, count, self.ahead));
            panel::scatter(simd, rows, &mut self.piece);
        }
        if let Some(sums) = self.sums {
            sums.update::<S, W>(simd, &panel::fibres::<S, W>(rows, count, self.ahead));
        }
    }
}

#[cfg(test)]
mod tests {
    use faer::Mat;
    use itertools::{Itertools, iproduct};

    use super::*;

    /// Checks both kernels against plain loops, at one vector width.
    fn check_panels<S: Simd, W: Working>(simd: S, slack: f64) {
        for (d, stride) in
            iproduct!([1, 2, 3, 4, 5, 6, 7, 11, 13, 16, 29, 140, 330], [1, 2, 3, 4, 7, 32, 301])
        {
            let slabs = (700 / stride).max(1);
            let at = |slab: usize, i: usize, column: usize| (slab * d + i) * stride + column;
            let before: Vec<f64> = (0..slabs * d * stride).map(|i| (i as f64 * 0.7).sin()).collect();
            let lower = Mat::from_fn(d, d, |i, j| if j <= i { ((i * 3 + j) as f64).cos() } else { 0.0 });
            let (mut block, mut sums, triangle) = (
                before.iter().map(|&x| W::narrow(x)).collect_vec(),
                FibreSums::new(d, true),
                Triangle::new(&lower),
            );
            let panel = &mut Panel::default();
            for piece in panel::pieces(&mut block, d, stride) {
                simd.vectorize(Visit {
                    panel,
                    piece,
                    d,
                    triangle: Some(&triangle),
                    sums: Some(&mut sums),
                    ahead: &Ahead::default(),
                });
            }
            let fibres = |x: &[f64]| Mat::from_fn(d, slabs * stride, |i, f| x[at(f / stride, i, f % stride)]);
            let (expected, block) = (&lower * fibres(&before), block.iter().map(|x| x.widen()).collect_vec());
            assert!((fibres(&block) - &expected).norm_max() < slack * 1e-11, "product at {d}, {stride}");
            let gram = &expected * expected.transpose();
            assert!(
                (sums.gram(1.0) - &gram).norm_max() < slack * 1e-12 * gram.norm_max(),
                "Gram at {d}, {stride}"
            );
            assert!((0..d).all(|i| (sums.totals()[i] - expected.row(i).sum()).abs() < slack * 1e-9));
        }
    }

    /// Checks samples in lanes against the same samples through panels.
    fn check_lanes<S: Simd, W: Working>(simd: S, slack: f64) {
        for sizes in [&[5][..], &[4, 6], &[3, 8], &[1, 7, 1], &[2, 3, 16], &[13, 5, 3], &[9, 40], &[1, 128]] {
            let (shape, n) = (&Shape::new(sizes.iter().copied()).unwrap(), 48);
            let values: Vec<f32> = (0..n * shape.cells()).map(|i| (i as f32 * 0.7).sin()).collect();
            let origin: Vec<f64> = (0..shape.cells()).map(|i| i as f64 / 9.0).collect();
            let root =
                |&d: &usize| Triangle::<W>::new(&Mat::from_fn(d, d, |i, j| ((i * 3 + j) as f64).cos()));
            let triangles: Vec<_> = sizes.iter().map(root).collect();
            let step = |(mode, triangle)| Step { mode, triangle: Some(triangle), summed: true };
            let steps = &triangles.iter().enumerate().map(step).collect::<Vec<_>>();
            for offset in [Offset::Level(0.3), Offset::Cells(&origin)] {
                let mut sums = Sums::of_modes(shape, |_| true, true);
                (sums.cells, sums.norms) = (vec![0.0; shape.cells()], Some(Vec::new()));
                let (mut block, mut expected) = (vec![W::default(); values.len()], sums.clone());
                simd.vectorize(lanes::Visit {
                    values: &values,
                    shape,
                    offset,
                    steps,
                    sums: &mut sums,
                    ahead: &Ahead::of(&[0; 999]),
                });

                let close = |a: &[f64], b: &[f64]| {
                    a.iter().zip_eq(b).all(|(a, b)| (a - b).abs() < slack * 1e-11 * (1.0 + b.abs()))
                };
                centre(&values, offset, &mut block);
                (0..shape.cells())
                    .cycle()
                    .zip(&block)
                    .for_each(|(cell, x)| expected.cells[cell] += x.widen());
                assert!(
                    W::WIDTH == crate::Width::F32 || close(&sums.cells, &expected.cells),
                    "cells of {shape}"
                );
                for (mode, (found, expected)) in
                    sums.modes.iter().flatten().zip(&mut expected.modes).enumerate()
                {
                    visit_mode(
                        &mut block,
                        shape,
                        mode,
                        Some(&triangles[mode]),
                        expected.as_mut(),
                        &Ahead::default(),
                    );
                    let gram = expected.as_ref().unwrap().gram(1.0);
                    assert!(
                        (found.gram(1.0) - &gram).norm_max() < slack * 1e-12 * gram.norm_max(),
                        "Gram of {shape}"
                    );
                    assert!(close(found.totals(), expected.as_ref().unwrap().totals()), "totals of {shape}");
                }
                let norms: Vec<_> =
                    block.chunks(shape.cells()).map(|x| x.iter().map(|x| x.widen().powi(2)).sum()).collect();
                assert!(close(&sums.norms.unwrap(), &norms), "norms of {shape}");
            }
        }
    }

    fn check_sandwich<S: Simd, W: Working>(simd: S, slack: f64) {
        for d in [1, 3, 17, 70] {
            let v = Mat::from_fn(d, d, |i, j| ((i * j + i + j) as f64).cos());
            let delta =
                Mat::from_fn(
                    d,
                    d,
                    |i, j| if i == j || (i + j) % 5 == 1 { ((i + j) as f64).cos() } else { 0.0 },
                );
            let entries =
                iproduct!(0..d, 0..d).map(|(j, i)| (i, j)).filter(|&(i, j)| i >= j && delta[(i, j)] != 0.0);
            let (entries, expected) = (&entries.collect_vec(), &v * &delta * &v);
            let (step, image) =
                (&entries.iter().map(|&at| delta[at]).collect_vec(), &mut vec![0.0; entries.len()]);
            let v = &Mat::from_fn(d, d, |i, j| W::narrow(v[(i, j)]));
            simd.vectorize(sandwich::Sandwich { v, entries, step, image });
            assert!(
                entries.iter().zip(image).all(|(&at, found)| (*found - expected[at]).abs() < slack * 1e-11)
            );
        }
    }

    fn check<S: Simd>(simd: S) {
        check_sandwich::<S, f64>(simd, 1.0);
        check_sandwich::<S, f32>(simd, 3e7);
        check_panels::<S, f64>(simd, 1.0);
        check_lanes::<S, f64>(simd, 1.0);
        check_panels::<S, f32>(simd, 3e7);
        check_lanes::<S, f32>(simd, 3e8);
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
