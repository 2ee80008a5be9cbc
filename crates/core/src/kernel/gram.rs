//! Sums of outer products of fibres, as dot products between their indices.
#![allow(clippy::needless_range_loop)]

use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, Mat, MatMut, MatRef, Par};
use pulp::Simd;

use super::fibres::{Fibres, Starts};
use super::working::{Working, has_many_registers};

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
        let mut gram = faer::Scale(scale) * MatRef::from_column_major_slice(&self.products, self.d, self.d);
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
            super::axpy(weight, &gram.col_as_slice(i)[..=i], row);
        }
        super::axpy(weight, mean, &mut self.totals);
    }

    #[inline(always)]
    pub(super) fn update<S: Simd, W: Working>(
        &mut self,
        simd: S,
        fibres: &Fibres<'_, W::Vector<S>, impl Starts>,
    ) {
        for (i, total) in self.totals.iter_mut().enumerate() {
            let ([row], mut sum) = (fibres.rows(i), [W::splat(simd, W::default()); 2]);
            for vector in 0..fibres.starts.count() {
                let at = fibres.starts.at(vector);
                sum = [sum[1], W::add(simd, sum[0], row[at])];
            }
            *total += W::sum(simd, W::add(simd, sum[0], sum[1]));
        }
        let count = fibres.starts.count();
        if self.d > LARGE && W::WIDTH == crate::Width::F64 && fibres.starts.at(count - 1) == count - 1 {
            let (values, lanes) = (bytemuck::cast_slice(fibres.vectors), S::F64_LANES);
            self.update_large(MatRef::from_row_major_slice_with_stride(
                values,
                self.d,
                count * lanes,
                fibres.stride * lanes,
            ));
        } else if has_many_registers::<S>() {
            self.update_tiled::<S, W, 6, 4>(simd, fibres);
        } else {
            self.update_tiled::<S, W, 4, 3>(simd, fibres);
        }
    }

    fn update_large(&mut self, x: MatRef<'_, f64>) {
        use BlockStructure::{Rectangular, TriangularLower};
        let lower = MatMut::from_row_major_slice_mut(&mut self.products, self.d, self.d);
        matmul(lower, TriangularLower, Accum::Add, x, Rectangular, x.transpose(), Rectangular, 1.0, Par::Seq);
    }

    /// Covers the lower triangle with strips of `H` rows, each a diagonal tile and tiles of up to `C` columns.
    #[inline(always)]
    fn update_tiled<S: Simd, W: Working, const H: usize, const C: usize>(
        &mut self,
        simd: S,
        fibres: &Fibres<'_, W::Vector<S>, impl Starts>,
    ) {
        // The rows left over go first, where a strip has no tile but the diagonal one.
        let short = self.d % H;
        match short {
            1 => self.diagonal::<S, W, 1>(simd, fibres, 0),
            2 => self.diagonal::<S, W, 2>(simd, fibres, 0),
            3 => self.diagonal::<S, W, 3>(simd, fibres, 0),
            4 => self.diagonal::<S, W, 4>(simd, fibres, 0),
            5 => self.diagonal::<S, W, 5>(simd, fibres, 0),
            _ => {}
        }
        for i in (short..self.d).step_by(H) {
            self.diagonal::<S, W, H>(simd, fibres, i);
            let mut j = 0;
            while j < i {
                // A lone column has too few independent sums to hide the latency of a multiply-add.
                let columns = if i - j == C + 1 { C - 1 } else { C.min(i - j) };
                match columns {
                    1 => self.tile::<S, W, H, 1>(simd, fibres, i, j),
                    2 => self.tile::<S, W, H, 2>(simd, fibres, i, j),
                    3 => self.tile::<S, W, H, 3>(simd, fibres, i, j),
                    _ => self.tile::<S, W, H, C>(simd, fibres, i, j),
                }
                j += columns;
            }
        }
    }

    #[inline(always)]
    fn diagonal<S: Simd, W: Working, const H: usize>(
        &mut self,
        simd: S,
        fibres: &Fibres<'_, W::Vector<S>, impl Starts>,
        i: usize,
    ) {
        let rows = fibres.rows::<H>(i);
        fibres.ahead.fetch(fibres.starts.count() * H * H / 2);
        let mut sums = [[W::splat(simd, W::default()); H]; H];
        for vector in 0..fibres.starts.count() {
            let at = fibres.starts.at(vector);
            for a in 0..H {
                for b in 0..a + 1 {
                    sums[a][b] = W::mul_add(simd, rows[a][at], rows[b][at], sums[a][b]);
                }
            }
        }
        for a in 0..H {
            add_sums::<S, W>(simd, &sums[a][..=a], &mut self.products[(i + a) * self.d + i..]);
        }
    }

    #[inline(always)]
    fn tile<S: Simd, W: Working, const H: usize, const C: usize>(
        &mut self,
        simd: S,
        fibres: &Fibres<'_, W::Vector<S>, impl Starts>,
        i: usize,
        j: usize,
    ) {
        let (left, right) = (fibres.rows::<H>(i), fibres.rows::<C>(j));
        fibres.ahead.fetch(fibres.starts.count() * H * C);
        let mut sums = [[W::splat(simd, W::default()); C]; H];
        for vector in 0..fibres.starts.count() {
            let at = fibres.starts.at(vector);
            for a in 0..H {
                for b in 0..C {
                    sums[a][b] = W::mul_add(simd, left[a][at], right[b][at], sums[a][b]);
                }
            }
        }
        for a in 0..H {
            add_sums::<S, W>(simd, &sums[a], &mut self.products[(i + a) * self.d + j..]);
        }
    }
}

/// Adds the sum of each vector to a value of `out`.
#[inline(always)]
fn add_sums<S: Simd, W: Working>(simd: S, vectors: &[W::Vector<S>], out: &mut [f64]) {
    let (out, (quads, rest)) = (&mut out[..vectors.len()], vectors.as_chunks::<4>());
    for (at, quad) in quads.iter().enumerate() {
        let sums = W::sums(simd, *quad);
        for k in 0..4 {
            out[4 * at + k] += sums[k];
        }
    }
    for k in 0..rest.len() {
        out[4 * quads.len() + k] += W::sum(simd, rest[k]);
    }
}
