//! Multiplying fibres by a lower-triangular matrix, in place.
#![allow(clippy::needless_range_loop)]

use std::cell::Cell;

use faer::Mat;
use pulp::Simd;

use super::fibres::{Fibres, Starts};

/// Rows of a tile. With two vectors of fibres that makes twelve sums, which fit in sixteen registers.
const TILE: usize = 6;

/// A lower-triangular matrix, packed in the order in which [`Triangle::multiply`] reads it.
#[derive(Debug, Clone)]
pub(crate) struct Triangle(Vec<[f64; TILE]>);

impl Triangle {
    /// Packs the lower triangle of `matrix`: tiles from the bottom up, each column by column.
    pub fn new(matrix: &Mat<f64>) -> Self {
        let mut packed = Vec::new();
        for end in (1..=matrix.nrows()).rev().step_by(TILE) {
            let start = end.saturating_sub(TILE);
            let entry = |i: usize, j: usize| if j <= i && i < end { matrix[(i, j)] } else { 0.0 };
            packed.extend((0..end).map(|j| std::array::from_fn(|a| entry(start + a, j))));
        }
        Self(packed)
    }

    /// Row i of the product needs rows 0 to i, so going from the bottom up overwrites nothing too early.
    #[inline(always)]
    pub(super) fn multiply<S: Simd>(&self, simd: S, fibres: &mut Fibres<'_, S, impl Starts>) {
        let (stride, length) = (fibres.stride, (fibres.d - 1) * fibres.stride + 1);
        let vectors = Cell::from_mut(fibres.vectors).as_slice_of_cells();
        let count = fibres.starts.count();
        for first in (0..count).step_by(2) {
            // A vector without a partner is computed twice.
            let starts = [fibres.starts.at(first), fibres.starts.at((first + 1).min(count - 1))];
            let pair = [&vectors[starts[0]..][..length], &vectors[starts[1]..][..length]];
            let (mut end, mut packed) = (fibres.d, &self.0[..]);
            while end > 0 {
                let columns;
                (columns, packed) = packed.split_at(end);
                match end {
                    1 => tile::<S, 1>(simd, columns, pair, stride),
                    2 => tile::<S, 2>(simd, columns, pair, stride),
                    3 => tile::<S, 3>(simd, columns, pair, stride),
                    4 => tile::<S, 4>(simd, columns, pair, stride),
                    5 => tile::<S, 5>(simd, columns, pair, stride),
                    _ => tile::<S, TILE>(simd, columns, pair, stride),
                }
                end = end.saturating_sub(TILE);
            }
        }
    }
}

/// Replaces the last `H` of as many indices as there are `columns`, in two vectors of fibres.
#[inline(always)]
fn tile<S: Simd, const H: usize>(
    simd: S,
    columns: &[[f64; TILE]],
    pair: [&[Cell<S::f64s>]; 2],
    stride: usize,
) {
    let (above, tip) = columns.split_at(columns.len() - H);
    let mut sums = [[simd.splat_f64s(0.0); 2]; H];
    for b in 0..H {
        add_column::<S, H>(simd, &tip[b], b, pair, (above.len() + b) * stride, &mut sums);
    }
    for (j, column) in above.iter().enumerate() {
        add_column::<S, H>(simd, column, 0, pair, j * stride, &mut sums);
    }
    for a in 0..H {
        let at = (above.len() + a) * stride;
        pair[0][at].set(sums[a][0]);
        pair[1][at].set(sums[a][1]);
    }
}

/// Adds the products of a column, from row `first` on, and the vectors at `at`.
#[inline(always)]
fn add_column<S: Simd, const H: usize>(
    simd: S,
    column: &[f64; TILE],
    first: usize,
    pair: [&[Cell<S::f64s>]; 2],
    at: usize,
    sums: &mut [[S::f64s; 2]; H],
) {
    let x = [pair[0][at].get(), pair[1][at].get()];
    for a in first..H {
        let entry = simd.splat_f64s(column[a]);
        sums[a] =
            [simd.mul_add_e_f64s(entry, x[0], sums[a][0]), simd.mul_add_e_f64s(entry, x[1], sums[a][1])];
    }
}
