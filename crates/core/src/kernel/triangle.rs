//! Multiplying the fibres of a panel by a lower-triangular matrix, in place.
#![allow(clippy::needless_range_loop)]

use faer::Mat;
use pulp::Simd;

use super::panel::Row;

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
    pub(super) fn multiply<S: Simd>(&self, simd: S, rows: &mut [Row], fibres: usize) {
        for pair in 0..fibres.div_ceil(2 * S::F64_LANES) {
            let (mut end, mut packed) = (rows.len(), &self.0[..]);
            while end > 0 {
                let columns;
                (columns, packed) = packed.split_at(end);
                let rows = &mut rows[..end];
                match end {
                    1 => tile::<S, 1>(simd, columns, rows, 2 * pair),
                    2 => tile::<S, 2>(simd, columns, rows, 2 * pair),
                    3 => tile::<S, 3>(simd, columns, rows, 2 * pair),
                    4 => tile::<S, 4>(simd, columns, rows, 2 * pair),
                    5 => tile::<S, 5>(simd, columns, rows, 2 * pair),
                    _ => tile::<S, TILE>(simd, columns, rows, 2 * pair),
                }
                end = end.saturating_sub(TILE);
            }
        }
    }
}

/// Replaces vectors `v` and `v + 1` of the last `H` rows.
#[inline(always)]
fn tile<S: Simd, const H: usize>(simd: S, columns: &[[f64; TILE]], rows: &mut [Row], v: usize) {
    let start = rows.len() - H;
    let (above, own) = rows.split_at_mut(start);
    let mut sums = [[simd.splat_f64s(0.0); 2]; H];
    for (column, row) in columns.iter().zip(above.iter()) {
        let x = &row.lanes::<S::f64s>()[v..v + 2];
        for a in 0..H {
            let entry = simd.splat_f64s(column[a]);
            sums[a] =
                [simd.mul_add_e_f64s(entry, x[0], sums[a][0]), simd.mul_add_e_f64s(entry, x[1], sums[a][1])];
        }
    }
    let tip = &columns[start..][..H];
    for b in 0..H {
        let x = &mut own[b].lanes_mut::<S::f64s>()[v..v + 2];
        for a in b..H {
            let entry = simd.splat_f64s(tip[b][a]);
            sums[a] =
                [simd.mul_add_e_f64s(entry, x[0], sums[a][0]), simd.mul_add_e_f64s(entry, x[1], sums[a][1])];
        }
        x.copy_from_slice(&sums[b]);
    }
}
