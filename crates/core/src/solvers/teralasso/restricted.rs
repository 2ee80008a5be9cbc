//! The [`Hessian`] on a sparse support, as a sum of products V Δ V.

use faer::Mat;
use itertools::{Itertools, izip};

use super::hessian::{Hessian, Support, multiplicity};
use super::smooth::split;
use crate::kernel::{Working, add_sandwich, axpy, dot, vectorised};
use crate::linalg::{self, Matrix, per_mode};

/// How many V_r are interleaved while assembling, so that one cache line serves them all.
pub(crate) const GROUP: usize = 8;

/// Adds Σ_r (V_r\[i,k\] V_r\[j,l\] + V_r\[i,l\] V_r\[j,k\]), weighted, for each pair of entries (i, j) and (k, l).
pub(crate) fn add_sandwiches(
    sandwiches: &[Matrix],
    entries: &[(usize, usize)],
    block: faer::MatMut<'_, f64>,
) {
    use rayon::prelude::*;
    let d = sandwiches[0].nrows();
    let interleave =
        |at: usize| std::array::from_fn(|r| sandwiches.get(r).map_or(0.0, |v| v[(at % d, at / d)]));
    let table: Vec<[f64; GROUP]> = (0..d * d).map(interleave).collect();
    block.par_col_iter_mut().zip(entries).enumerate().with_min_len(64).for_each(|(f, (column, &(k, l)))| {
        let (at_k, at_l, weight) =
            (&table[k * d..][..d], &table[l * d..][..d], multiplicity(k, l) / (2 * d) as f64);
        vectorised!(for (out, &(i, j)) in column.iter_mut().zip(entries).skip(f) {
            // A closure here may be left out of line, and so without the vector instructions.
            let (ik, jl, il, jk, mut half) = (&at_k[i], &at_l[j], &at_l[i], &at_k[j], [0.0; 4]);
            for r in 0..GROUP {
                half[r % 4] += ik[r] * jl[r] + il[r] * jk[r];
            }
            *out += weight * multiplicity(i, j) * ((half[0] + half[2]) + (half[1] + half[3]));
        });
    });
}

/// An approximate Hessian on a sparse support, whose products cost d times the size of the support.
///
/// They are bound by memory, and so take half the time in `f32`.
pub(crate) struct Restricted<'a, W = f64> {
    hessian: &'a Hessian<'a>,
    support: &'a Support,
    modes: Vec<Mode<W>>,
}

struct Mode<W> {
    /// The V_r.
    sandwiches: Vec<Mat<W>>,
    /// What they leave of the diagonal of M_k. Keeping it keeps the shifts between modes free of curvature.
    remainder: Vec<f64>,
    /// Uᵀ, whose columns are the rows of U.
    rows: Mat<W>,
}

impl<'a, W: Working> Restricted<'a, W> {
    pub(super) fn new(hessian: &'a Hessian<'a>, support: &'a Support, terms: &[Vec<Vec<f64>>]) -> Self {
        let of_mode = |k: usize| {
            let (mut remainder, eigen, d) =
                (linalg::diagonal(&hessian.multipliers[k]), &hessian.eigen[k], hessian.sizes[k]);
            terms[k].iter().for_each(|v| remainder.iter_mut().zip(v).for_each(|(left, v)| *left -= v * v));
            let narrowed =
                |matrix: faer::MatRef<'_, f64>| Mat::from_fn(d, d, |i, j| W::narrow(matrix[(i, j)]));
            let sandwiches = terms[k].iter().map(|v| narrowed(eigen.with_values(v).as_ref())).collect();
            Mode { sandwiches, remainder, rows: narrowed(eigen.vectors.transpose()) }
        };
        Self { hessian, support, modes: per_mode(&hessian.sizes, of_mode) }
    }

    pub fn apply(&self, step: &[f64]) -> Vec<f64> {
        let (sizes, entries) = (&self.hessian.sizes, &self.support.entries);
        let steps = split(step, &self.support.counts());
        let exact = sizes.len() == 1;
        let rises = per_mode(sizes, |k| self.modes[k].rises(if exact { &[] } else { &entries[k] }, steps[k]));
        let coupling = self.hessian.spectrum.coupling(&rises);
        let of_mode = |k: usize| {
            let (mode, mut image) = (&self.modes[k], vec![0.0; entries[k].len()]);
            mode.sandwiches.iter().for_each(|v| add_sandwich(v, &entries[k], steps[k], &mut image));
            if !exact {
                let diagonal =
                    izip!(&coupling[k], &mode.remainder, &rises[k]).map(|(c, left, rise)| c + left * rise);
                mode.add_diagonal(&diagonal.collect_vec(), &entries[k], &mut image);
            }
            image
                .iter_mut()
                .zip(&entries[k])
                .for_each(|(value, &(i, j))| *value *= self.support.weight(k, i, j));
            image
        };
        per_mode(sizes, of_mode).concat()
    }

    /// The V_r of a mode.
    pub fn sandwiches(&self, mode: usize) -> &[Mat<W>] {
        &self.modes[mode].sandwiches
    }

    /// The diagonal, without the coupling between modes.
    pub fn diagonal(&self) -> Vec<f64> {
        let entry = |(k, i, j): (usize, usize, usize)| {
            let term = |v: &Mat<W>| {
                v[(i, i)].widen() * v[(j, j)].widen() + if i == j { 0.0 } else { v[(i, j)].widen().powi(2) }
            };
            self.support.weight(k, i, j) * self.modes[k].sandwiches.iter().map(term).sum::<f64>()
        };
        self.support.iter().map(entry).collect()
    }
}

impl<W: Working> Mode<W> {
    /// The diagonal of Uᵀ Δ U: how the eigenvalues move.
    fn rises(&self, entries: &[(usize, usize)], step: &[f64]) -> Vec<f64> {
        let (mut rises, mut sum) = (vec![0.0; self.rows.nrows()], vec![W::default(); self.rows.nrows()]);
        for (&(i, j), value) in entries.iter().zip(step).rev() {
            axpy(W::narrow(multiplicity(i, j) * value), self.rows.col_as_slice(i), &mut sum);
            // Going backwards, the diagonal entry ends a column.
            if i == j {
                izip!(&mut rises, &mut sum, self.rows.col_as_slice(j))
                    .for_each(|(rise, sum, &u)| *rise += (u * std::mem::take(sum)).widen());
            }
        }
        rises
    }

    /// Adds the entries of U diag(values) Uᵀ.
    fn add_diagonal(&self, values: &[f64], entries: &[(usize, usize)], image: &mut [f64]) {
        let mut weighted = vec![W::default(); values.len()];
        for (out, &(i, j)) in image.iter_mut().zip(entries) {
            if i == j {
                izip!(&mut weighted, values, self.rows.col_as_slice(j))
                    .for_each(|(out, &value, &u)| *out = W::narrow(value) * u);
            }
            *out += dot(self.rows.col_as_slice(i), &weighted);
        }
    }
}
