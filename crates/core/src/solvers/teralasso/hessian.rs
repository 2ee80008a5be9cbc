//! The Hessian of the smooth part.
//!
//! In the eigenbases U_k of the factors it multiplies entry (a, b) of mode k by M_k\[a,b\], the mean of
//! 1/(x_a x_b), and joins the modes only through their diagonals. M_k has a low numerical rank: with
//! M_k = Σ_r v_r v_rᵀ and V_r = U_k diag(v_r) U_kᵀ, the first part maps Δ to Σ_r V_r Δ V_r, which is cheap if Δ is sparse.

use faer::Mat;
use itertools::Itertools;

use super::restricted::{GROUP, Restricted, add_sandwiches};
use crate::kernel::Working;
use crate::linalg::{self, Eigen, Matrix, per_mode};
use crate::model::spectrum::Spectrum;
use crate::{Job, Lease};

/// The largest support whose Hessian is factorised, which takes 512 MB.
pub(crate) const MOST_DENSE: usize = 8000;

/// The entries (i, j), i ≥ j, of each mode that may move, column by column.
///
/// They are the coordinates of a step, each standing for both of its mirror entries.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Support {
    pub sizes: Vec<usize>,
    pub entries: Vec<Vec<(usize, usize)>>,
}

impl Support {
    /// The diagonal, and the other entries that are `free`.
    pub fn new(sizes: &[usize], free: impl Fn(usize, usize, usize) -> bool) -> Self {
        let lower = |d: usize| (0..d).flat_map(move |j| (j..d).map(move |i| (i, j)));
        let of_mode =
            |(mode, &d): (usize, &usize)| lower(d).filter(|&(i, j)| i == j || free(mode, i, j)).collect();
        Self { sizes: sizes.to_vec(), entries: sizes.iter().enumerate().map(of_mode).collect() }
    }

    pub fn counts(&self) -> Vec<usize> {
        self.entries.iter().map(Vec::len).collect()
    }

    /// The edges of each mode.
    pub fn edges(&self) -> Vec<usize> {
        self.entries.iter().zip(&self.sizes).map(|(entries, d)| entries.len() - d).collect()
    }

    /// The memory for a dense Hessian on the support, unless that is too large or the job refuses.
    pub fn lease(&self, job: &Job) -> Option<Lease> {
        let entries: usize = self.counts().iter().sum();
        (entries <= MOST_DENSE).then(|| job.try_lease(entries * entries * size_of::<f64>()))?
    }

    /// (mode, i, j) of each coordinate.
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.entries
            .iter()
            .enumerate()
            .flat_map(|(mode, entries)| entries.iter().map(move |&(i, j)| (mode, i, j)))
    }

    /// The weight of an entry in the inner product Σ_k ⟨A_k, B_k⟩ / d_k.
    pub fn weight(&self, mode: usize, i: usize, j: usize) -> f64 {
        multiplicity(i, j) / self.sizes[mode] as f64
    }

    /// The gradient, in these coordinates, of the inner product with `matrices`.
    pub fn gather(&self, matrices: &[Matrix]) -> Vec<f64> {
        self.iter().map(|(mode, i, j)| self.weight(mode, i, j) * matrices[mode][(i, j)]).collect()
    }

    /// The symmetric matrices with these coordinates.
    pub fn scatter(&self, values: &[f64]) -> Vec<Matrix> {
        let mut matrices = self.sizes.iter().map(|&d| Mat::zeros(d, d)).collect_vec();
        for ((mode, i, j), &value) in self.iter().zip(values) {
            (matrices[mode][(i, j)], matrices[mode][(j, i)]) = (value, value);
        }
        matrices
    }
}

pub(crate) fn multiplicity(i: usize, j: usize) -> f64 {
    if i == j { 1.0 } else { 2.0 }
}

/// The Hessian at one point.
pub(crate) struct Hessian<'a> {
    pub(super) sizes: Vec<usize>,
    pub(super) eigen: &'a [Eigen],
    pub(super) spectrum: &'a Spectrum,
    /// The M_k.
    pub multipliers: Vec<Matrix>,
}

impl<'a> Hessian<'a> {
    pub fn new(eigen: &'a [Eigen], spectrum: &'a Spectrum) -> Self {
        let sizes = eigen.iter().map(|eigen| eigen.values.len()).collect_vec();
        let multipliers = per_mode(&sizes, |mode| spectrum.pair_marginal(mode));
        Self { sizes, eigen, spectrum, multipliers }
    }

    /// With the Hessian of −`weight` Σ_k log det Ψ_k / d_k added.
    pub fn with_barrier(mut self, weight: f64) -> Self {
        for (multiplier, Eigen { values, .. }) in
            self.multipliers.iter_mut().zip(self.eigen).filter(|_| weight > 0.0)
        {
            *multiplier += Mat::from_fn(values.len(), values.len(), |a, b| weight / (values[a] * values[b]));
        }
        self
    }

    /// The change of the gradient S_k − W_k along dense steps, exactly, plus σ_k times the steps.
    pub fn apply(&self, steps: &[Matrix], sigma: &[f64]) -> Vec<Matrix> {
        let rotated =
            per_mode(&self.sizes, |k| linalg::congruence(self.eigen[k].vectors.transpose(), &steps[k]));
        let coupling = self.spectrum.coupling(&rotated.iter().map(linalg::diagonal).collect_vec());
        per_mode(&self.sizes, |k| {
            let mut image =
                faer::zip!(&rotated[k], &self.multipliers[k]).map(|faer::unzip!(x, m)| x * (m + sigma[k]));
            coupling[k].iter().enumerate().for_each(|(a, value)| image[(a, a)] += value);
            linalg::congruence(self.eigen[k].vectors.as_ref(), &image)
        })
    }

    /// The vectors v_r of each mode, to a relative accuracy of `tolerance` in M_k.
    pub fn terms(&self, tolerance: f64) -> Vec<Vec<Vec<f64>>> {
        self.multipliers.iter().map(|multiplier| linalg::low_rank_root(multiplier, tolerance)).collect()
    }

    /// The Hessian on a support, from some leading `terms`.
    pub fn restrict<W: Working>(
        &'a self,
        support: &'a Support,
        terms: &[Vec<Vec<f64>>],
    ) -> Restricted<'a, W> {
        Restricted::new(self, support, terms)
    }

    /// Solves (H + σ) u = `side` on a support by Cholesky, refining with the exact Hessian until the error is `small`.
    pub fn solve(
        &self,
        support: &Support,
        sigma: &[f64],
        side: Vec<f64>,
        small: impl Fn(&[f64]) -> bool,
    ) -> Option<Vec<f64>> {
        let factorise = |ridge: f64| {
            let mut matrix = self.assemble(support, sigma);
            (0..matrix.nrows()).for_each(|e| matrix[(e, e)] *= 1.0 + ridge);
            linalg::cholesky(matrix)
        };
        let root = [1e-14, 1e-10].into_iter().find_map(factorise)?;
        let precondition = |residual: &[f64]| {
            let mut x = residual.to_vec();
            linalg::solve_cholesky(&root, &mut x);
            x
        };
        let apply = |u: &[f64]| support.gather(&self.apply(&support.scatter(u), sigma));
        Some(linalg::conjugate_gradients(side, apply, precondition, |r, _| small(r), 5).0)
    }

    /// The lower triangle of the Hessian on a support, plus σ_k times the identity, as a dense matrix.
    pub fn assemble(&self, support: &Support, sigma: &[f64]) -> Matrix {
        let (counts, terms) = (support.counts(), self.terms(1e-13));
        let starts =
            counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect_vec();
        let total = counts.iter().sum();
        let mut matrix = Mat::zeros(total, total);
        let mut features = Vec::new();
        for (k, entries) in support.entries.iter().enumerate() {
            let (start, count, u) = (starts[k], counts[k], &self.eigen[k].vectors);
            for group in terms[k].chunks(GROUP) {
                let sandwiches = group.iter().map(|v| self.eigen[k].with_values(v)).collect_vec();
                add_sandwiches(&sandwiches, entries, matrix.submatrix_mut(start, start, count, count));
            }
            for (e, &(i, j)) in (start..).zip(entries) {
                matrix[(e, e)] += sigma[k] * support.weight(k, i, j);
            }
            // How each coordinate moves the mean of each exponential in the spectrum's sum.
            let rises = Mat::from_fn(count, u.ncols(), |e, a| {
                let (i, j) = entries[e];
                support.weight(k, i, j) * u[(i, a)] * u[(j, a)]
            });
            features.push(linalg::product(rises.as_ref(), self.spectrum.decay(k).as_ref()));
            for l in 0..k {
                let weights = self.spectrum.square_weights_without(&[k, l]);
                let weighted =
                    Mat::from_fn(weights.len(), counts[l], |r, e| weights[r] * features[l][(e, r)]);
                let block = linalg::product(features[k].as_ref(), weighted.as_ref());
                matrix.submatrix_mut(start, starts[l], count, counts[l]).copy_from(block);
            }
        }
        matrix
    }
}
