//! Copying fibres between a block and a panel.
//!
//! The loops here and in the arithmetic kernels use indices, not iterator adapters: a closure that is not
//! inlined would be compiled without the vector instructions of its caller.
#![allow(clippy::needless_range_loop)]

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use itertools::Either;
use pulp::Simd;

use super::Fibres;

/// The most fibres in a panel. Anything from 128 to 512 is as fast.
pub(super) const WIDTH: usize = 256;

/// One index of a mode, across the fibres of a panel. The extra cache line keeps rows in different cache sets.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Row([f64; WIDTH], [f64; 8]);

impl Row {
    #[inline(always)]
    pub fn lanes<T: Pod>(&self) -> &[T] {
        cast_slice(std::slice::from_ref(self))
    }

    #[inline(always)]
    pub fn lanes_mut<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(std::slice::from_mut(self))
    }
}

/// The first `count` fibres of these rows.
#[inline(always)]
pub(super) fn fibres<S: Simd>(rows: &mut [Row], count: usize) -> Fibres<'_, S, usize> {
    let (stride, starts) = (size_of::<Row>() / size_of::<S::f64s>(), count.div_ceil(S::F64_LANES));
    Fibres { d: rows.len(), vectors: cast_slice_mut(rows), stride, starts }
}

/// A panel's worth of a block.
pub(super) enum Piece<'a> {
    /// Whole slabs of `d` runs of `stride` values, for a mode whose stride is narrower than a panel.
    Slabs { values: &'a mut [f64], stride: usize },
    /// The same columns of each of the `d` runs of one slab.
    Strip(Vec<&'a mut [f64]>),
}

/// Cuts a block into disjoint pieces that cover the fibres of a mode.
pub(super) fn pieces(block: &mut [f64], d: usize, stride: usize) -> impl Iterator<Item = Piece<'_>> {
    if stride <= WIDTH {
        let slabs = block.chunks_mut(WIDTH / stride * d * stride);
        return Either::Left(slabs.map(move |values| Piece::Slabs { values, stride }));
    }
    let columns = stride.div_ceil(stride.div_ceil(WIDTH)).next_multiple_of(8);
    Either::Right(block.chunks_mut(d * stride).flat_map(move |slab| {
        let mut runs: Vec<_> = slab.chunks_mut(stride).map(|run| run.chunks_mut(columns)).collect();
        std::iter::from_fn(move || {
            let mut strip = Vec::with_capacity(d);
            strip.extend(runs.iter_mut().filter_map(Iterator::next));
            (!strip.is_empty()).then_some(Piece::Strip(strip))
        })
    }))
}

/// Scratch space for the fibres of one piece.
#[derive(Default)]
pub(super) struct Panel(Vec<Row>);

impl Panel {
    /// Copies a piece in. Returns the rows and the number of fibres, whose last vector is filled with zeros.
    #[inline(always)]
    pub fn gather<S: Simd>(&mut self, simd: S, piece: &Piece<'_>, d: usize) -> (&mut [Row], usize) {
        if self.0.len() < d {
            self.0.resize(d, Row::zeroed());
        }
        let rows = &mut self.0[..d];
        let fibres = match piece {
            Piece::Slabs { values, stride: 1 } => {
                transpose_in(simd, values, rows);
                values.len() / d
            }
            Piece::Slabs { values, stride } => {
                for (slab, values) in values.chunks_exact(d * stride).enumerate() {
                    let mut rest = values;
                    for row in rows.iter_mut() {
                        let run;
                        (run, rest) = rest.split_at(*stride);
                        copy(run, &mut row.lanes_mut()[slab * stride..][..*stride]);
                    }
                }
                values.len() / d
            }
            Piece::Strip(runs) => {
                for (run, row) in runs.iter().zip(rows.iter_mut()) {
                    copy(run, &mut row.lanes_mut()[..run.len()]);
                }
                runs[0].len()
            }
        };
        let padded = fibres.next_multiple_of(S::F64_LANES);
        if padded > fibres {
            for row in rows.iter_mut() {
                row.lanes_mut()[fibres..padded].fill(0.0);
            }
        }
        (rows, fibres)
    }
}

/// Copies the rows back to where [`Panel::gather`] took them from.
#[inline(always)]
pub(super) fn scatter<S: Simd>(simd: S, rows: &[Row], piece: &mut Piece<'_>) {
    match piece {
        Piece::Slabs { values, stride: 1 } => transpose_out(simd, rows, values),
        Piece::Slabs { values, stride } => {
            let stride = *stride;
            for (slab, mut rest) in values.chunks_exact_mut(rows.len() * stride).enumerate() {
                for row in rows {
                    let run;
                    (run, rest) = rest.split_at_mut(stride);
                    copy(&row.lanes()[slab * stride..][..stride], run);
                }
            }
        }
        Piece::Strip(runs) => {
            for (run, row) in runs.iter_mut().zip(rows) {
                copy(&row.lanes()[..run.len()], run);
            }
        }
    }
}

/// Copies a run of at least two values. Most runs are too short to pay for a call to `memcpy`.
#[inline(always)]
fn copy(from: &[f64], to: &mut [f64]) {
    /// Copies the first and the last `N` values, which may overlap.
    #[inline(always)]
    fn ends<const N: usize>(from: &[f64], to: &mut [f64]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    match from.len() {
        2..4 => ends::<2>(from, to),
        4..=8 => ends::<4>(from, to),
        9..=16 => ends::<8>(from, to),
        17..=32 => ends::<16>(from, to),
        _ => to.copy_from_slice(from),
    }
}

/// The first index of each group of four that covers `0..d`. The last group may overlap the one before.
#[inline(always)]
pub(super) fn quad(group: usize, d: usize) -> usize {
    (4 * group).min(d - 4)
}

/// Gathers contiguous fibres. The shuffle may permute fibres within a vector, which `transpose_out` undoes.
#[inline(always)]
fn transpose_in<S: Simd>(simd: S, values: &[f64], rows: &mut [Row]) {
    let (d, lanes) = (rows.len(), S::F64_LANES);
    let vectors = if d < 4 { 0 } else { values.len() / d / lanes };
    for group in 0..if d < 4 { 0 } else { d.div_ceil(4) } {
        let i = quad(group, d);
        let rows = &mut rows[i..i + 4];
        for (v, fibres) in values.chunks_exact(lanes * d).take(vectors.min(WIDTH / lanes)).enumerate() {
            let mut tile = [simd.splat_f64s(0.0); 4];
            for lane in 0..lanes {
                cast_slice_mut::<_, [f64; 4]>(&mut tile)[lane].copy_from_slice(&fibres[lane * d + i..][..4]);
            }
            let tile = simd.deinterleave_shfl_f64s(tile);
            for k in 0..4 {
                rows[k].lanes_mut()[v] = tile[k];
            }
        }
    }
    for (f, fibre) in values.chunks_exact(d).enumerate().skip(vectors * lanes) {
        for (row, &value) in rows.iter_mut().zip(fibre) {
            row.lanes_mut()[f] = value;
        }
    }
}

#[inline(always)]
fn transpose_out<S: Simd>(simd: S, rows: &[Row], values: &mut [f64]) {
    let (d, lanes) = (rows.len(), S::F64_LANES);
    let vectors = if d < 4 { 0 } else { values.len() / d / lanes };
    for group in 0..if d < 4 { 0 } else { d.div_ceil(4) } {
        let i = quad(group, d);
        let rows = &rows[i..i + 4];
        for (v, fibres) in values.chunks_exact_mut(lanes * d).take(vectors.min(WIDTH / lanes)).enumerate() {
            let tile: [S::f64s; 4] = simd.interleave_shfl_f64s([
                rows[0].lanes()[v],
                rows[1].lanes()[v],
                rows[2].lanes()[v],
                rows[3].lanes()[v],
            ]);
            for lane in 0..lanes {
                fibres[lane * d + i..][..4].copy_from_slice(&cast_slice::<_, [f64; 4]>(&tile)[lane]);
            }
        }
    }
    for (f, fibre) in values.chunks_exact_mut(d).enumerate().skip(vectors * lanes) {
        for (row, value) in rows.iter().zip(fibre) {
            *value = row.lanes()[f];
        }
    }
}
