//! Sums of outer products of fibres, as dot products between their indices.
#![allow(clippy::needless_range_loop)]

use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, Mat, MatMut, MatRef, Par};
use pulp::Simd;

use super::fibres::{Fibres, Starts};

/// The mode size past which a panel leaves the second cache, and faer's blocked product is the faster.
const LARGE: usize = 320;

/// Σ x xᵀ over the fibres x of one mode, and Σ x if asked.
#[derive(Debug, Clone)]
pub(crate) struct FibreSums {
    d: usize,
    /// Column-major, of which only the lower triangle is used.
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
        let mut gram = faer::Scale(scale) * MatRef::from_column_major_slice(&self.products, self.d, self.d);
        crate::linalg::mirror(gram.as_mut());
        gram
    }

    pub fn add(&mut self, other: &Self, weight: f64) {
        super::axpy(weight, &other.products, &mut self.products);
        super::axpy(weight, &other.totals, &mut self.totals);
    }

    /// Adds `weight` times a mean outer product, and as many times a mean fibre where totals are kept.
    pub fn add_moments(&mut self, gram: &Mat<f64>, mean: &[f64], weight: f64) {
        for (j, column) in self.products.chunks_mut(self.d).enumerate() {
            super::axpy(weight, &gram.col_as_slice(j)[j..], &mut column[j..]);
        }
        super::axpy(weight, mean, &mut self.totals);
    }

    #[inline(always)]
    pub(super) fn update<S: Simd>(&mut self, simd: S, fibres: &Fibres<'_, S, impl Starts>) {
        for (i, total) in self.totals.iter_mut().enumerate() {
            let ([row], mut sum) = (fibres.rows(i), [simd.splat_f64s(0.0); 2]);
            for vector in 0..fibres.starts.count() {
                let at = fibres.starts.at(vector);
                sum = [sum[1], simd.add_f64s(sum[0], row[at])];
            }
            *total += simd.reduce_sum_f64s(simd.add_f64s(sum[0], sum[1]));
        }
        let count = fibres.starts.count();
        if self.d > LARGE && fibres.starts.at(count - 1) == count - 1 {
            let (values, lanes) = (bytemuck::cast_slice(fibres.vectors), S::F64_LANES);
            self.update_large(MatRef::from_row_major_slice_with_stride(
                values,
                self.d,
                count * lanes,
                fibres.stride * lanes,
            ));
        } else if S::F64_LANES == 8 {
            // AVX-512 has 32 registers.
            self.update_tiled::<S, 6, 4>(simd, fibres);
        } else {
            self.update_tiled::<S, 4, 3>(simd, fibres);
        }
    }

    fn update_large(&mut self, x: MatRef<'_, f64>) {
        use BlockStructure::{Rectangular, TriangularLower};
        let lower = MatMut::from_column_major_slice_mut(&mut self.products, self.d, self.d);
        matmul(lower, TriangularLower, Accum::Add, x, Rectangular, x.transpose(), Rectangular, 1.0, Par::Seq);
    }

    /// Covers the lower triangle with strips of `H` rows, each a diagonal tile and tiles of up to `C` columns.
    #[inline(always)]
    fn update_tiled<S: Simd, const H: usize, const C: usize>(
        &mut self,
        simd: S,
        fibres: &Fibres<'_, S, impl Starts>,
    ) {
        // The rows left over go first, where a strip has no tile but the diagonal one.
        let short = self.d % H;
        match short {
            1 => self.diagonal::<S, 1>(simd, fibres, 0),
            2 => self.diagonal::<S, 2>(simd, fibres, 0),
            3 => self.diagonal::<S, 3>(simd, fibres, 0),
            4 => self.diagonal::<S, 4>(simd, fibres, 0),
            5 => self.diagonal::<S, 5>(simd, fibres, 0),
            _ => {}
        }
        for i in (short..self.d).step_by(H) {
            self.diagonal::<S, H>(simd, fibres, i);
            let mut j = 0;
            while j < i {
                // A lone column has too few independent sums to hide the latency of a multiply-add.
                let columns = if i - j == C + 1 { C - 1 } else { C.min(i - j) };
                match columns {
                    1 => self.tile::<S, H, 1>(simd, fibres, i, j),
                    2 => self.tile::<S, H, 2>(simd, fibres, i, j),
                    3 => self.tile::<S, H, 3>(simd, fibres, i, j),
                    _ => self.tile::<S, H, C>(simd, fibres, i, j),
                }
                j += columns;
            }
        }
    }

    #[inline(always)]
    fn diagonal<S: Simd, const H: usize>(&mut self, simd: S, fibres: &Fibres<'_, S, impl Starts>, i: usize) {
        let rows = fibres.rows::<H>(i);
        let mut sums = [[simd.splat_f64s(0.0); H]; H];
        for vector in 0..fibres.starts.count() {
            let at = fibres.starts.at(vector);
            for a in 0..H {
                for b in 0..a + 1 {
                    sums[a][b] = simd.mul_add_e_f64s(rows[a][at], rows[b][at], sums[a][b]);
                }
            }
        }
        for b in 0..H {
            let out = &mut self.products[(i + b) * self.d + i..][..H];
            for a in b..H {
                out[a] += simd.reduce_sum_f64s(sums[a][b]);
            }
        }
    }

    #[inline(always)]
    fn tile<S: Simd, const H: usize, const C: usize>(
        &mut self,
        simd: S,
        fibres: &Fibres<'_, S, impl Starts>,
        i: usize,
        j: usize,
    ) {
        let (left, right) = (fibres.rows::<H>(i), fibres.rows::<C>(j));
        let mut sums = [[simd.splat_f64s(0.0); C]; H];
        for vector in 0..fibres.starts.count() {
            let at = fibres.starts.at(vector);
            for a in 0..H {
                for b in 0..C {
                    sums[a][b] = simd.mul_add_e_f64s(left[a][at], right[b][at], sums[a][b]);
                }
            }
        }
        for b in 0..C {
            let out = &mut self.products[(j + b) * self.d + i..][..H];
            for a in 0..H {
                out[a] += simd.reduce_sum_f64s(sums[a][b]);
            }
        }
    }
}
