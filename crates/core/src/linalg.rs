//! The few dense operations that the solvers share, on faer.

use std::cell::Cell;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{
    ComputeEigenvectors, SelfAdjointEvdParams, self_adjoint_evd, self_adjoint_evd_scratch,
};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::{cholesky::llt, triangular_inverse, triangular_solve};
use faer::traits::RealField;
use faer::{Accum, Col, ColMut, Mat, MatMut, MatRef, Par};
use itertools::Itertools;
use rayon::prelude::*;

use crate::kernel::{Working, axpy, dot, worth_threads};
use crate::{Error, Result};

/// A dense matrix of `f64`.
pub type Matrix = Mat<f64>;

/// Threads for a job of this many multiply-adds.
pub(crate) fn threads_for(multiply_adds: usize) -> Par {
    if worth_threads(multiply_adds) && !POOL_IS_BUSY.get() { Par::rayon(0) } else { Par::Seq }
}

thread_local!(static POOL_IS_BUSY: Cell<bool> = const { Cell::new(false) });

/// Runs a job of cubic cost for each mode: side by side, unless they are tiny or one dwarfs the rest.
pub(crate) fn per_mode<T: Send>(sizes: &[usize], job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let costs = || sizes.iter().map(|&d| (d as f64).powi(3));
    let (largest, total) = (greatest(costs()), costs().sum::<f64>());
    let threads =
        if total - largest < 1e4 || largest > 0.9 * total { 1 } else { rayon::current_num_threads() };
    if threads == 1 {
        return (0..sizes.len()).map(job).collect();
    }
    let alone = |mode| {
        let before = POOL_IS_BUSY.replace(threads <= sizes.len());
        let result = job(mode);
        POOL_IS_BUSY.set(before);
        result
    };
    (0..sizes.len()).into_par_iter().map(alone).collect()
}

/// Copies the lower triangle over the upper.
pub(crate) fn mirror(mut matrix: MatMut<'_, f64>) {
    const TILE: usize = 16;
    let d = matrix.nrows();
    for (rows, columns) in (0..d).step_by(TILE).flat_map(|i| (0..=i).step_by(TILE).map(move |j| (i, j))) {
        for i in rows..d.min(rows + TILE) {
            for j in columns..i.min(columns + TILE) {
                matrix[(j, i)] = matrix[(i, j)];
            }
        }
    }
}

pub(crate) fn diagonal(matrix: &Matrix) -> Vec<f64> {
    matrix.diagonal().column_vector().iter().copied().collect()
}

/// The diagonal of Aᵀ A.
pub(crate) fn squared_column_norms(matrix: &Matrix) -> Vec<f64> {
    matrix.col_iter().map(|column| column.squared_norm_l2()).collect()
}

pub(crate) fn mean_diagonal(matrix: &Matrix) -> f64 {
    matrix.diagonal().column_vector().sum() / matrix.nrows() as f64
}

pub(crate) fn from_diagonal(entries: &[f64]) -> Matrix {
    let mut matrix = Mat::zeros(entries.len(), entries.len());
    entries.iter().enumerate().for_each(|(i, &entry)| matrix[(i, i)] = entry);
    matrix
}

pub(crate) fn shift_diagonal(matrix: &mut Matrix, by: f64) {
    (0..matrix.nrows()).for_each(|i| matrix[(i, i)] += by);
}

/// The rows and columns of a square matrix that have these indices.
pub(crate) fn submatrix(matrix: &Matrix, indices: &[usize]) -> Matrix {
    Mat::from_fn(indices.len(), indices.len(), |i, j| matrix[(indices[i], indices[j])])
}

/// diag(s) A diag(s).
pub(crate) fn scaled(matrix: &Matrix, scales: &[f64]) -> Matrix {
    Mat::from_fn(matrix.nrows(), matrix.ncols(), |i, j| matrix[(i, j)] * (scales[i] * scales[j]))
}

/// Σ A\[i,j\] B\[i,j\].
pub(crate) fn inner(a: &Matrix, b: &Matrix) -> f64 {
    (0..a.ncols()).map(|j| dot(a.col_as_slice(j), b.col_as_slice(j))).sum()
}

/// Y += a X.
pub(crate) fn add_scaled(a: f64, x: &Matrix, y: &mut Matrix) {
    (0..x.ncols()).for_each(|j| axpy(a, x.col_as_slice(j), y.col_as_slice_mut(j)));
}

/// A B.
pub(crate) fn product(a: MatRef<'_, f64>, b: MatRef<'_, f64>) -> Matrix {
    let mut out = Mat::zeros(a.nrows(), b.ncols());
    let threads = threads_for(a.nrows() * a.ncols() * b.ncols());
    faer::linalg::matmul::matmul(&mut out, Accum::Replace, a, b, 1.0, threads);
    out
}

/// A B, where the product is known to be symmetric, at half the cost and symmetric to the last bit.
pub(crate) fn symmetric_product(a: MatRef<'_, f64>, b: MatRef<'_, f64>) -> Matrix {
    use BlockStructure::{Rectangular, TriangularLower};
    let mut out = Mat::zeros(a.nrows(), b.ncols());
    let threads = threads_for(a.nrows() * a.ncols() * b.ncols() / 2);
    triangular::matmul(
        &mut out,
        TriangularLower,
        Accum::Replace,
        a,
        Rectangular,
        b,
        Rectangular,
        1.0,
        threads,
    );
    mirror(out.as_mut());
    out
}

/// A S Aᵀ for a symmetric S.
pub(crate) fn congruence(a: MatRef<'_, f64>, s: &Matrix) -> Matrix {
    symmetric_product(product(a, s.as_ref()).as_ref(), a.transpose())
}

/// The lower-triangular L with L Lᵀ = A, from A's lower triangle, or `None` unless A is positive definite.
pub(crate) fn cholesky(mut matrix: Matrix) -> Option<Matrix> {
    let d = matrix.nrows();
    let threads = threads_for(d.pow(3) / 6);
    let mut buffer =
        MemBuffer::new(llt::factor::cholesky_in_place_scratch::<f64>(d, threads, Default::default()));
    let stack = MemStack::new(&mut buffer);
    llt::factor::cholesky_in_place(matrix.as_mut(), Default::default(), threads, stack, Default::default())
        .ok()?;
    (1..d).for_each(|j| matrix.col_as_slice_mut(j)[..j].fill(0.0));
    diagonal(&matrix).iter().all(|entry| entry.is_normal()).then_some(matrix)
}

/// Turns the Cholesky factor of a matrix into that of the matrix without one index.
pub(crate) fn remove_from_cholesky(lower: &mut Matrix, index: usize) {
    let d = lower.nrows();
    let mut lost = lower.col_as_slice(index)[index + 1..].to_vec();
    (0..index).for_each(|j| lower.col_as_slice_mut(j).copy_within(index + 1.., index));
    // Rotations fold the lost column into the later ones, which move up and to the left.
    for (done, j) in (index..d - 1).enumerate() {
        let (left, right) = lower.split_at_col_mut(j + 1);
        let (to, from) =
            (left.col_mut(j).subrows_mut(j, d - 1 - j), right.as_ref().col(0).subrows(j + 1, d - 1 - j));
        let length = from[0].hypot(lost[done]);
        let (cos, sin) = (from[0] / length, lost[done] / length);
        faer::zip!(to, from, ColMut::from_slice_mut(&mut lost[done..])).for_each(
            |faer::unzip!(to, from, lost)| {
                (*to, *lost) = (cos * from + sin * *lost, cos * *lost - sin * from)
            },
        );
    }
    lower.truncate(d - 1, d - 1);
}

/// L⁻¹ for a lower-triangular L.
pub(crate) fn invert_lower(lower: &Matrix) -> Matrix {
    let d = lower.nrows();
    let mut inverse = Mat::zeros(d, d);
    triangular_inverse::invert_lower_triangular(inverse.as_mut(), lower.as_ref(), threads_for(d.pow(3) / 6));
    inverse
}

/// The inverse of L Lᵀ.
pub(crate) fn invert_cholesky(lower: &Matrix) -> Matrix {
    let half = invert_lower(lower);
    symmetric_product(half.transpose(), half.as_ref())
}

/// Overwrites b with the solution of L Lᵀ x = b.
pub(crate) fn solve_cholesky(lower: &Matrix, b: &mut [f64]) {
    let mut b = ColMut::from_slice_mut(b);
    triangular_solve::solve_lower_triangular_in_place(lower.as_ref(), b.as_mut().as_mat_mut(), Par::Seq);
    triangular_solve::solve_upper_triangular_in_place(lower.transpose(), b.as_mat_mut(), Par::Seq);
}

/// Σ log L\[i,i\].
pub(crate) fn log_det_lower(lower: &Matrix) -> f64 {
    diagonal(lower).iter().map(|entry| entry.ln()).sum()
}

/// Columns r with Σ r rᵀ = A, for a positive semidefinite A, by Cholesky with pivoting.
///
/// It stops once no diagonal entry has more than the share `tolerance` of itself left, so the error of
/// entry (i, j) is within `tolerance` √(A\[i,i\] A\[j,j\]) whatever the scales of the indices.
pub(crate) fn low_rank_root(matrix: &Matrix, tolerance: f64) -> Vec<Vec<f64>> {
    let whole = diagonal(matrix);
    let (mut left, mut columns) = (whole.clone(), Vec::<Vec<f64>>::new());
    loop {
        let shares = (0..whole.len()).filter(|&i| whole[i] > 0.0).map(|i| (i, left[i] / whole[i]));
        let Some((pivot, _)) =
            shares.filter(|&(_, share)| share > tolerance).max_by(|a, b| a.1.total_cmp(&b.1))
        else {
            return columns;
        };
        let mut column = matrix.col_as_slice(pivot).to_vec();
        columns.iter().for_each(|earlier| axpy(-earlier[pivot], earlier, &mut column));
        let scale = left[pivot].sqrt().recip();
        for (entry, left) in column.iter_mut().zip(&mut left) {
            *entry *= scale;
            *left -= *entry * *entry;
        }
        left[pivot] = 0.0;
        columns.push(column);
    }
}

/// The connected components of the graph that joins i and j below `d` where `linked(i, j)`, each ascending.
pub(crate) fn components(d: usize, linked: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let mut unseen = (0..d).rev().collect_vec();
    let mut components = Vec::new();
    while let Some(first) = unseen.pop() {
        let (mut members, mut visited) = (vec![first], 0);
        while let Some(&member) = members.get(visited) {
            members.extend(unseen.extract_if(.., |&mut i| linked(i, member)));
            visited += 1;
        }
        members.sort_unstable();
        components.push(members);
    }
    components
}

/// A = U diag(values) Uᵀ, with the values in no particular order.
#[derive(Debug, Clone)]
pub(crate) struct Eigen {
    pub values: Vec<f64>,
    pub vectors: Matrix,
}

impl Eigen {
    /// Decomposes each diagonal block on its own, which is quicker and keeps their scales apart.
    pub fn of(matrix: &Matrix) -> Result<Self> {
        Self::of_in::<f64>(matrix)
    }

    /// The same to the accuracy of a narrower type.
    pub fn of_in<W: Working + RealField>(matrix: &Matrix) -> Result<Self> {
        let (d, blocks) = (matrix.nrows(), components(matrix.nrows(), |i, j| matrix[(i, j)] != 0.0));
        if blocks.len() == 1 {
            return Self::of_block::<W>(matrix);
        }
        let mut whole = Self { values: diagonal(matrix), vectors: Mat::identity(d, d) };
        for members in blocks.iter().filter(|members| members.len() > 1) {
            let block = Self::of_block::<W>(&submatrix(matrix, members))?;
            for (j, &column) in members.iter().enumerate() {
                whole.values[column] = block.values[j];
                let out = whole.vectors.col_as_slice_mut(column);
                members.iter().zip(block.vectors.col_as_slice(j)).for_each(|(&i, &entry)| out[i] = entry);
            }
        }
        Ok(whole)
    }

    fn of_block<W: Working + RealField>(matrix: &Matrix) -> Result<Self> {
        let d = matrix.nrows();
        let failed =
            || Error::NoEstimate("an eigendecomposition failed, as the numbers are out of range".into());
        // faer's thresholds are absolute.
        let scale = matrix.norm_max();
        if !matrix.is_all_finite() {
            return Err(failed());
        }
        if d == 1 {
            return Ok(Self { values: diagonal(matrix), vectors: Mat::identity(1, 1) });
        }
        let (unit, widened) =
            (scale.recip(), |matrix: Mat<W>| faer::zip!(&matrix).map(|faer::unzip!(x)| x.widen()));
        let matrix = faer::zip!(matrix).map(|faer::unzip!(x)| W::narrow(unit * x));
        let threads = threads_for(d.pow(3));
        let params = SelfAdjointEvdParams { recursion_threshold: 32, ..faer::Auto::<W>::auto() }.into();
        let mut buffer =
            MemBuffer::new(self_adjoint_evd_scratch::<W>(d, ComputeEigenvectors::Yes, threads, params));
        let (mut values, mut vectors) = (Col::<W>::zeros(d), Mat::zeros(d, d));
        let stack = MemStack::new(&mut buffer);
        self_adjoint_evd(
            matrix.as_ref(),
            values.as_diagonal_mut(),
            Some(vectors.as_mut()),
            threads,
            stack,
            params,
        )
        .map_err(|_| failed())?;
        Ok(Self {
            values: values.iter().map(|value| value.widen() * scale).collect(),
            vectors: widened(vectors),
        })
    }

    pub fn least(&self) -> f64 {
        least(&self.values)
    }

    /// U diag(values) Uᵀ.
    pub fn with_values(&self, values: &[f64]) -> Matrix {
        let u = &self.vectors;
        if is_identity(u) {
            return from_diagonal(values);
        }
        let mut weighted = Mat::zeros(u.nrows(), u.ncols());
        values
            .iter()
            .enumerate()
            .for_each(|(j, &value)| axpy(value, u.col_as_slice(j), weighted.col_as_slice_mut(j)));
        symmetric_product(weighted.as_ref(), u.transpose())
    }
}

pub(crate) fn least(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}

/// The largest value, or infinity if one is NaN, so that a NaN never passes for a small residual.
pub(crate) fn greatest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::NEG_INFINITY, |most, x| if x.is_nan() { f64::INFINITY } else { most.max(x) })
}

pub(crate) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Solves A x = b by preconditioned conjugate gradients, from zero.
///
/// Returns x and the steps taken, which are `None` if `limit` came before the residual was `small`. That is
/// also told rᵀ P r before the last step, over xᵀ A x. If P ≥ A⁻¹, this bounds the squared relative error of x.
pub(crate) fn conjugate_gradients(
    mut residual: Vec<f64>,
    apply: impl Fn(&[f64]) -> Vec<f64>,
    precondition: impl Fn(&[f64]) -> Vec<f64>,
    small: impl Fn(&[f64], f64) -> bool,
    limit: usize,
) -> (Vec<f64>, Option<usize>) {
    let mut x = vec![0.0; residual.len()];
    let (mut direction, mut energy, mut gained) = (x.clone(), 1.0, 0.0);
    for steps in 0..=limit {
        if small(&residual, energy / gained) {
            return (x, Some(steps));
        }
        let mut next = precondition(&residual);
        let before = std::mem::replace(&mut energy, dot(&residual, &next));
        axpy(energy / before, &direction, &mut next);
        direction = next;
        if steps == limit {
            break;
        }
        let image = apply(&direction);
        let length = energy / dot(&direction, &image);
        if !(length.is_finite() && length > 0.0) {
            break;
        }
        gained += length * energy;
        axpy(length, &direction, &mut x);
        axpy(-length, &image, &mut residual);
    }
    (x, None)
}

/// Whether A = Aᵀ, up to rounding on the scale of its diagonal.
pub(crate) fn is_symmetric(matrix: &Matrix) -> bool {
    let scales = diagonal(matrix).iter().map(|entry| entry.abs().sqrt()).collect_vec();
    let close = |i: usize, j: usize| (matrix[(i, j)] - matrix[(j, i)]).abs() <= 1e-7 * scales[i] * scales[j];
    (0..scales.len()).all(|j| (0..j).all(|i| close(i, j)))
}

pub(crate) fn is_identity(matrix: &Matrix) -> bool {
    let unit =
        |j: usize| matrix.col_as_slice(j).iter().enumerate().all(|(i, &entry)| entry == f64::from(i == j));
    (0..matrix.ncols()).all(unit)
}

/// The pairs i < j whose entry in a symmetric matrix is not zero.
pub(crate) fn edges(matrix: &Matrix) -> impl Iterator<Item = (usize, usize)> {
    let below = |i: usize| matrix.col_as_slice(i).iter().enumerate().skip(i + 1);
    (0..matrix.nrows())
        .flat_map(move |i| below(i).filter(|(_, entry)| **entry != 0.0).map(move |(j, _)| (i, j)))
}

pub(crate) fn edge_count(matrix: &Matrix) -> usize {
    edges(matrix).count()
}

/// The entries of a symmetric matrix, row by row.
pub fn flatten(symmetric: &Matrix) -> Vec<f64> {
    (0..symmetric.ncols()).map(|j| symmetric.col_as_slice(j)).collect_vec().concat()
}

/// The square matrix with these entries, row by row, unless their number is no square.
pub fn square_matrix(entries: &[f64]) -> Option<Matrix> {
    let d = entries.len().isqrt();
    (d * d == entries.len()).then(|| MatRef::from_row_major_slice(entries, d, d).to_owned())
}

/// Adds each matrix to its sum. An empty list stands for zeros.
pub(crate) fn add_all(matrices: Vec<Matrix>, sums: &mut Vec<Matrix>) {
    if sums.is_empty() {
        *sums = matrices;
    } else {
        sums.iter_mut().zip(&matrices).for_each(|(sum, matrix)| add_scaled(1.0, matrix, sum));
    }
}
