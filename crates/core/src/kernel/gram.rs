//! Sums of outer products of fibres, as dot products between the rows of a panel.
#![allow(clippy::needless_range_loop)]

use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, Mat, MatMut, Par};
use pulp::Simd;

use super::panel::{self, Row};

/// The mode size past which a panel leaves the second cache, and faer's blocked product is the faster.
const LARGE: usize = 320;

/// Σ x xᵀ over the fibres x of one mode, and Σ x if asked.
#[derive(Debug, Clone)]
pub(crate) struct FibreSums {
    d: usize,
    /// Row-major, of which only the lower triangle is used.
    products: Vec<f64>,
    totals: Vec<f64>,
}

impl FibreSums {
    pub fn new(d: usize, totals: bool) -> Self {
        Self { d, products: vec![0.0; d * d], totals: vec![0.0; if totals { d } else { 0 }] }
    }

    /// Zero sums of the same kind.
    pub fn emptied(&self) -> Self {
        Self::new(self.d, !self.totals.is_empty())
    }

    /// Σ x, or nothing if it is not kept.
    pub fn totals(&self) -> &[f64] {
        &self.totals
    }

    /// `scale` Σ x xᵀ.
    pub fn gram(&self, scale: f64) -> Mat<f64> {
        let upper = faer::MatRef::from_column_major_slice(&self.products, self.d, self.d);
        let mut gram = faer::Scale(scale) * upper;
        crate::linalg::mirror(gram.as_mut().transpose_mut());
        gram
    }

    pub fn add(&mut self, other: &Self, weight: f64) {
        super::axpy(weight, &other.products, &mut self.products);
        super::axpy(weight, &other.totals, &mut self.totals);
    }

    /// Adds `weight` times a mean outer product, and as many times a mean fibre where totals are kept.
    pub fn add_moments(&mut self, gram: &Mat<f64>, mean: &[f64], weight: f64) {
        for (i, row) in self.products.chunks_mut(self.d).enumerate() {
            super::axpy(weight, &gram.col_as_slice(i)[..=i], &mut row[..=i]);
        }
        super::axpy(weight, mean, &mut self.totals);
    }

    #[inline(always)]
    pub(super) fn update<S: Simd>(&mut self, simd: S, rows: &[Row], fibres: usize) {
        let steps = fibres.div_ceil(S::F64_LANES);
        for (total, row) in self.totals.iter_mut().zip(rows) {
            let mut sum = [simd.splat_f64s(0.0); 2];
            for pair in row.lanes::<[S::f64s; 1]>()[..steps.next_multiple_of(2)].chunks_exact(2) {
                sum = [simd.add_f64s(sum[0], pair[0][0]), simd.add_f64s(sum[1], pair[1][0])];
            }
            *total += simd.reduce_sum_f64s(simd.add_f64s(sum[0], sum[1]));
        }
        if self.d > LARGE {
            self.update_large(panel::as_matrix(rows, fibres));
        } else if S::F64_LANES == 8 {
            // AVX-512 has 32 registers.
            self.update_tiled::<S, 6, 4>(simd, rows, steps);
        } else {
            self.update_tiled::<S, 4, 3>(simd, rows, steps);
        }
    }

    fn update_large(&mut self, x: faer::MatRef<'_, f64>) {
        use BlockStructure::{Rectangular, TriangularUpper};
        let upper = MatMut::from_column_major_slice_mut(&mut self.products, self.d, self.d);
        matmul(upper, TriangularUpper, Accum::Add, x, Rectangular, x.transpose(), Rectangular, 1.0, Par::Seq);
    }

    /// Covers the lower triangle with strips of `H` rows, each a diagonal tile and tiles of up to `C` columns.
    #[inline(always)]
    fn update_tiled<S: Simd, const H: usize, const C: usize>(&mut self, simd: S, rows: &[Row], steps: usize) {
        // The rows left over go first, where a strip has no tile but the diagonal one.
        let short = self.d % H;
        match short {
            1 => self.diagonal::<S, 1>(simd, rows, 0, steps),
            2 => self.diagonal::<S, 2>(simd, rows, 0, steps),
            3 => self.diagonal::<S, 3>(simd, rows, 0, steps),
            4 => self.diagonal::<S, 4>(simd, rows, 0, steps),
            5 => self.diagonal::<S, 5>(simd, rows, 0, steps),
            _ => {}
        }
        for i in (short..self.d).step_by(H) {
            self.diagonal::<S, H>(simd, rows, i, steps);
            let mut j = 0;
            while j < i {
                // A lone column has too few independent sums to hide the latency of a multiply-add.
                let columns = if i - j == C + 1 { C - 1 } else { C.min(i - j) };
                match columns {
                    1 => self.tile::<S, H, 1>(simd, rows, i, j, steps),
                    2 => self.tile::<S, H, 2>(simd, rows, i, j, steps),
                    3 => self.tile::<S, H, 3>(simd, rows, i, j, steps),
                    _ => self.tile::<S, H, C>(simd, rows, i, j, steps),
                }
                j += columns;
            }
        }
    }

    #[inline(always)]
    fn diagonal<S: Simd, const H: usize>(&mut self, simd: S, rows: &[Row], i: usize, steps: usize) {
        let rows = &rows[i..i + H];
        let mut sums = [[simd.splat_f64s(0.0); H]; H];
        for t in 0..steps.min(rows[0].lanes::<S::f64s>().len()) {
            for a in 0..H {
                for b in 0..a + 1 {
                    sums[a][b] = simd.mul_add_e_f64s(rows[a].lanes()[t], rows[b].lanes()[t], sums[a][b]);
                }
            }
        }
        for a in 0..H {
            let out = &mut self.products[(i + a) * self.d + i..][..H];
            for b in 0..a + 1 {
                out[b] += simd.reduce_sum_f64s(sums[a][b]);
            }
        }
    }

    #[inline(always)]
    fn tile<S: Simd, const H: usize, const C: usize>(
        &mut self,
        simd: S,
        rows: &[Row],
        i: usize,
        j: usize,
        steps: usize,
    ) {
        let (left, right) = (&rows[i..i + H], &rows[j..j + C]);
        let mut sums = [[simd.splat_f64s(0.0); C]; H];
        for t in 0..steps.min(left[0].lanes::<S::f64s>().len()) {
            for a in 0..H {
                for b in 0..C {
                    sums[a][b] = simd.mul_add_e_f64s(left[a].lanes()[t], right[b].lanes()[t], sums[a][b]);
                }
            }
        }
        for a in 0..H {
            let out = &mut self.products[(i + a) * self.d + j..][..C];
            for b in 0..C {
                out[b] += simd.reduce_sum_f64s(sums[a][b]);
            }
        }
    }
}
