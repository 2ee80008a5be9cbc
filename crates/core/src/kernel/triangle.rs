//! Multiplying fibres by a lower-triangular matrix, in place.
#![allow(clippy::needless_range_loop)]

use std::cell::Cell;

use faer::Mat;
use pulp::Simd;

use super::fibres::{Fibres, Starts};
use super::working::{Working, has_many_registers};

/// Rows of a tile. With two vectors of fibres that makes twelve sums, and with four it makes twenty-four.
const TILE: usize = 6;

/// A lower-triangular matrix, packed in the order in which [`Triangle::multiply`] reads it.
#[derive(Debug, Clone)]
pub(crate) struct Triangle<W>(Vec<[W; TILE]>);

impl<W: Working> Triangle<W> {
    /// Packs the lower triangle of `matrix`: tiles from the bottom up, each column by column.
    pub fn new(matrix: &Mat<f64>) -> Self {
        let mut packed = Vec::new();
        for end in (1..=matrix.nrows()).rev().step_by(TILE) {
            let start = end.saturating_sub(TILE);
            let entry = |i: usize, j: usize| W::narrow(if j <= i && i < end { matrix[(i, j)] } else { 0.0 });
            packed.extend((0..end).map(|j| std::array::from_fn(|a| entry(start + a, j))));
        }
        Self(packed)
    }

    #[inline(always)]
    pub(super) fn multiply<S: Simd>(&self, simd: S, fibres: &mut Fibres<'_, W::Vector<S>, impl Starts>) {
        if has_many_registers::<S>() {
            self.multiply_by::<S, 4>(simd, fibres)
        } else {
            self.multiply_by::<S, 2>(simd, fibres)
        }
    }

    /// Row i of the product needs rows 0 to i, so going from the bottom up overwrites nothing too early.
    #[inline(always)]
    fn multiply_by<S: Simd, const N: usize>(
        &self,
        simd: S,
        fibres: &mut Fibres<'_, W::Vector<S>, impl Starts>,
    ) {
        let (stride, length) = (fibres.stride, (fibres.d - 1) * fibres.stride + 1);
        let vectors = Cell::from_mut(fibres.vectors).as_slice_of_cells();
        let count = fibres.starts.count();
        for first in (0..count).step_by(N) {
            // A vector without partners is computed several times.
            let mut group = [&vectors[..length]; N];
            for v in 0..N {
                group[v] = &vectors[fibres.starts.at((first + v).min(count - 1))..][..length];
            }
            let (mut end, mut packed) = (fibres.d, &self.0[..]);
            while end > 0 {
                let columns;
                (columns, packed) = packed.split_at(end);
                fibres.ahead.fetch(end * TILE * N);
                match end {
                    1 => tile::<S, W, 1, N>(simd, columns, group, stride),
                    2 => tile::<S, W, 2, N>(simd, columns, group, stride),
                    3 => tile::<S, W, 3, N>(simd, columns, group, stride),
                    4 => tile::<S, W, 4, N>(simd, columns, group, stride),
                    5 => tile::<S, W, 5, N>(simd, columns, group, stride),
                    _ => tile::<S, W, TILE, N>(simd, columns, group, stride),
                }
                end = end.saturating_sub(TILE);
            }
        }
    }
}

/// Replaces the last `H` of as many indices as there are `columns`, in `N` vectors of fibres.
#[inline(always)]
fn tile<S: Simd, W: Working, const H: usize, const N: usize>(
    simd: S,
    columns: &[[W; TILE]],
    group: [&[Cell<W::Vector<S>>]; N],
    stride: usize,
) {
    let (above, tip) = columns.split_at(columns.len() - H);
    let mut sums = [[W::splat(simd, W::default()); N]; H];
    for b in 0..H {
        add_column::<S, W, H, N>(simd, &tip[b], b, group, (above.len() + b) * stride, &mut sums);
    }
    for (j, column) in above.iter().enumerate() {
        add_column::<S, W, H, N>(simd, column, 0, group, j * stride, &mut sums);
    }
    for a in 0..H {
        for v in 0..N {
            group[v][(above.len() + a) * stride].set(sums[a][v]);
        }
    }
}

/// Adds the products of a column, from row `first` on, and the vectors at `at`.
#[inline(always)]
fn add_column<S: Simd, W: Working, const H: usize, const N: usize>(
    simd: S,
    column: &[W; TILE],
    first: usize,
    group: [&[Cell<W::Vector<S>>]; N],
    at: usize,
    sums: &mut [[W::Vector<S>; N]; H],
) {
    let mut x = [group[0][at].get(); N];
    for v in 1..N {
        x[v] = group[v][at].get();
    }
    for a in 0..H {
        if a >= first {
            let entry = W::splat(simd, column[a]);
            for v in 0..N {
                sums[a][v] = W::mul_add(simd, entry, x[v], sums[a][v]);
            }
        }
    }
}
