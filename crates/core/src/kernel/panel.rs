//! Copying fibres between a block and a panel.
//!
//! The loops here and in the arithmetic kernels use indices, not iterator adapters: a closure that is not
//! inlined would be compiled without the vector instructions of its caller.
#![allow(clippy::needless_range_loop)]

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use itertools::Either;
use pulp::Simd;

use super::{Ahead, Fibres, Working};

/// The most fibres of `f64` in a panel. Anything from 128 to 512 is as fast.
const WIDTH: usize = 256;

/// The most fibres of any type.
pub(super) const fn width<W>() -> usize {
    WIDTH * size_of::<f64>() / size_of::<W>()
}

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
pub(super) fn fibres<'a, S: Simd, W: Working>(
    rows: &'a mut [Row],
    count: usize,
    ahead: &'a Ahead,
) -> Fibres<'a, W::Vector<S>, usize> {
    let (stride, starts) = (size_of::<Row>() / size_of::<W::Vector<S>>(), count.div_ceil(W::lanes::<S>()));
    Fibres { d: rows.len(), vectors: cast_slice_mut(rows), stride, starts, ahead }
}

/// A panel's worth of a block.
pub(super) enum Piece<'a, W> {
    /// Whole slabs of `d` runs of `stride` values, for a mode whose stride is narrower than a panel.
    Slabs { values: &'a mut [W], stride: usize },
    /// The same columns of each of the `d` runs of one slab.
    Strip(Vec<&'a mut [W]>),
}

/// Cuts a block into disjoint pieces that cover the fibres of a mode.
pub(super) fn pieces<W>(block: &mut [W], d: usize, stride: usize) -> impl Iterator<Item = Piece<'_, W>> {
    if stride <= width::<W>() {
        let slabs = block.chunks_mut(width::<W>() / stride * d * stride);
        return Either::Left(slabs.map(move |values| Piece::Slabs { values, stride }));
    }
    let columns = stride.div_ceil(stride.div_ceil(width::<W>())).next_multiple_of(64 / size_of::<W>());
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
    pub fn gather<S: Simd, W: Working>(
        &mut self,
        simd: S,
        piece: &Piece<'_, W>,
        d: usize,
    ) -> (&mut [Row], usize) {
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
        let padded = fibres.next_multiple_of(W::lanes::<S>());
        if padded > fibres {
            for row in rows.iter_mut() {
                row.lanes_mut()[fibres..padded].fill(W::default());
            }
        }
        (rows, fibres)
    }
}

/// Copies the rows back to where [`Panel::gather`] took them from.
#[inline(always)]
pub(super) fn scatter<S: Simd, W: Working>(simd: S, rows: &[Row], piece: &mut Piece<'_, W>) {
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
fn copy<W: Copy>(from: &[W], to: &mut [W]) {
    /// Copies the first and the last `N` values, which may overlap.
    #[inline(always)]
    fn ends<W: Copy, const N: usize>(from: &[W], to: &mut [W]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    match from.len() {
        2..4 => ends::<W, 2>(from, to),
        4..=8 => ends::<W, 4>(from, to),
        9..=16 => ends::<W, 8>(from, to),
        17..=32 => ends::<W, 16>(from, to),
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
fn transpose_in<S: Simd, W: Working>(simd: S, values: &[W], rows: &mut [Row]) {
    let (d, lanes) = (rows.len(), W::lanes::<S>());
    let vectors = if d < 4 { 0 } else { values.len() / d / lanes };
    for group in 0..if d < 4 { 0 } else { d.div_ceil(4) } {
        let i = quad(group, d);
        let rows = &mut rows[i..i + 4];
        for (v, fibres) in values.chunks_exact(lanes * d).take(vectors.min(width::<W>() / lanes)).enumerate()
        {
            let mut tile = [W::splat(simd, W::default()); 4];
            for lane in 0..lanes {
                cast_slice_mut::<_, [W; 4]>(&mut tile)[lane].copy_from_slice(&fibres[lane * d + i..][..4]);
            }
            let tile = W::deinterleave(simd, tile);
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
fn transpose_out<S: Simd, W: Working>(simd: S, rows: &[Row], values: &mut [W]) {
    let (d, lanes) = (rows.len(), W::lanes::<S>());
    let vectors = if d < 4 { 0 } else { values.len() / d / lanes };
    for group in 0..if d < 4 { 0 } else { d.div_ceil(4) } {
        let i = quad(group, d);
        let rows = &rows[i..i + 4];
        for (v, fibres) in
            values.chunks_exact_mut(lanes * d).take(vectors.min(width::<W>() / lanes)).enumerate()
        {
            let tile = W::interleave(
                simd,
                [rows[0].lanes()[v], rows[1].lanes()[v], rows[2].lanes()[v], rows[3].lanes()[v]],
            );
            for lane in 0..lanes {
                fibres[lane * d + i..][..4].copy_from_slice(&cast_slice::<_, [W; 4]>(&tile)[lane]);
            }
        }
    }
    for (f, fibre) in values.chunks_exact_mut(d).enumerate().skip(vectors * lanes) {
        for (row, value) in rows.iter().zip(fibre) {
            *value = row.lanes()[f];
        }
    }
}
