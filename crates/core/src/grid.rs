//! Sums and products over the cells of one tensor, mode by mode.

use faer::linalg::matmul::matmul;
use faer::mat::AsMatRef;
use faer::{Accum, MatMut, MatRef};

use crate::Shape;
use crate::kernel::{axpy, dot};
use crate::linalg::threads_for;

/// Σ values\[i_1, …, i_L\] Π_{l ≠ mode} weights\[l\]\[i_l\], for each index of `mode`.
pub(crate) fn contract(shape: &Shape, values: &[f64], weights: &[Vec<f64>], mode: usize) -> Vec<f64> {
    let (before, after) =
        (outer(&weights[..mode], 1.0, |a, b| a * b), outer(&weights[mode + 1..], 1.0, |a, b| a * b));
    let mut sums = vec![0.0; shape.sizes()[mode]];
    for (slab, weight) in values.chunks(sums.len() * after.len()).zip(before) {
        if let [scale] = after[..] {
            axpy(weight * scale, slab, &mut sums);
        } else {
            sums.iter_mut()
                .zip(slab.chunks(after.len()))
                .for_each(|(sum, run)| *sum += weight * dot(run, &after));
        }
    }
    sums
}

/// The mean of the cells that have each index of `mode`.
pub(crate) fn index_means(shape: &Shape, values: &[f64], mode: usize) -> Vec<f64> {
    let weights: Vec<_> = shape.sizes().iter().map(|&d| vec![1.0 / d as f64; d]).collect();
    contract(shape, values, &weights, mode)
}

/// The row-major tensor whose cell (i_1, …, i_L) folds `vectors[k][i_k]` over the modes.
pub(crate) fn outer<T: Copy>(vectors: &[Vec<T>], unit: T, join: impl Fn(T, T) -> T) -> Vec<T> {
    vectors.iter().fold(vec![unit], |cells, vector| {
        let mut wider = Vec::with_capacity(cells.len() * vector.len());
        cells.iter().for_each(|&cell| wider.extend(vector.iter().map(|&entry| join(cell, entry))));
        wider
    })
}

/// Multiplies the fibres of one mode, whose entries are `stride` apart, by a matrix of any shape.
pub(crate) fn multiply_mode(values: &[f64], matrix: MatRef<'_, f64>, stride: usize) -> Vec<f64> {
    let ((rows, d), fibres) = (matrix.shape(), values.len() / matrix.ncols());
    let mut out = vec![0.0; fibres * rows];
    if stride == 1 {
        let (to, from) = (
            MatMut::from_column_major_slice_mut(&mut out, rows, fibres),
            MatRef::from_column_major_slice(values, d, fibres),
        );
        matmul(to, Accum::Replace, matrix, from, 1.0, threads_for(values.len() * rows));
        return out;
    }
    for (to, from) in out.chunks_mut(rows * stride).zip(values.chunks(d * stride)) {
        let (to, from) = (
            MatMut::from_row_major_slice_mut(to, rows, stride),
            MatRef::from_row_major_slice(from, d, stride),
        );
        matmul(to, Accum::Replace, matrix, from, 1.0, threads_for(rows * d * stride));
    }
    out
}

/// Multiplies the fibres of each mode of whole samples by that mode's square matrix.
pub(crate) fn multiply_modes(
    shape: &Shape,
    mut values: Vec<f64>,
    matrices: &[impl AsMatRef<T = f64, Rows = usize, Cols = usize>],
) -> Vec<f64> {
    // Each product also moves the last axis to the front, so that every one is a single matrix product.
    let mut out = vec![0.0; values.len()];
    for matrix in matrices.iter().rev().map(AsMatRef::as_mat_ref) {
        let (d, fibres) = (matrix.nrows(), values.len() / matrix.nrows());
        let from = MatRef::from_row_major_slice(&values, fibres, d);
        let to = MatMut::from_column_major_slice_mut(&mut out, fibres, d);
        matmul(to, Accum::Replace, from, matrix.transpose(), 1.0, threads_for(values.len() * d));
        std::mem::swap(&mut values, &mut out);
    }
    let (p, n) = (shape.cells(), values.len() / shape.cells());
    MatMut::from_column_major_slice_mut(&mut out, p, n)
        .copy_from(MatRef::from_row_major_slice(&values, p, n));
    out
}

/// Multiplies whole samples by the Kronecker sum of one square matrix for each mode.
pub(crate) fn multiply_sum(
    shape: &Shape,
    values: &[f64],
    matrices: &[impl std::borrow::Borrow<crate::Matrix>],
) -> Vec<f64> {
    let terms = matrices
        .iter()
        .enumerate()
        .map(|(mode, matrix)| multiply_mode(values, matrix.borrow().as_ref(), shape.stride(mode)));
    let add = |mut sum: Vec<f64>, term: Vec<f64>| {
        crate::kernel::axpy(1.0, &term, &mut sum);
        sum
    };
    terms.reduce(add).unwrap_or_default()
}
