//! The Sylvester model of Wang, Jang and Hero, by its exact likelihood, on a working set of the factors' entries.
//!
//! In units where the samples have variance 1, and over p, the objective is
//!
//! −mean log eig(A) + ½ mean ‖A x‖² / p + Σ_k ρ_k Σ_{i≠j} |Ψ_k\[i,j\]| / d_k.
//!
//! The first term is that of a sum model. The second is a quadratic, which one pass gives exactly on the working set. So
//! [`newton`] solves the problem there without the samples, and the next pass only has to tell whether the set was enough.

mod newton;

use faer::Mat;
use itertools::{Itertools, izip};

use super::graph::{Criterion, Moves};
use super::teralasso::hessian::{Hessian, Support};
use super::teralasso::restricted::{GROUP, add_sandwiches};
use super::teralasso::{Point, split};
use crate::kernel::{axpy, dot};
use crate::linalg::{self, Eigen, Matrix, per_mode};
use crate::model::spectrum::Spectrum;
use crate::{Grams, Result};

type Entry = (usize, usize);

/// The objective on a working set.
#[derive(Debug)]
pub(crate) struct Squared {
    pub set: Support,
    grams: Vec<Matrix>,
    /// For each mode, the terms of the quadratic between two of its own entries.
    own: Vec<Vec<(usize, usize, f64)>>,
    /// For each two modes, those between the later one's entries and the earlier one's.
    blocks: Vec<Matrix>,
    /// What turns a coordinate of the gradient into a residual.
    scales: Vec<f64>,
}

/// The terms of tr(Ψ S Ψ) / d for some entries of Ψ: two of their places, and a number.
fn own_terms(gram: &Matrix, entries: &[Entry]) -> Vec<(usize, usize, f64)> {
    let mut neighbours = vec![Vec::new(); gram.nrows()];
    for (at, &(i, j)) in entries.iter().enumerate() {
        neighbours[j].push((i, at));
        neighbours[i].extend((i != j).then_some((j, at)));
    }
    let pairs = neighbours.iter().flat_map(|column| column.iter().cartesian_product(column));
    pairs.map(|(&(i, e), &(j, f))| (e, f, gram[(i, j)] / gram.nrows() as f64)).collect()
}

impl Squared {
    /// `blocks` are those of [`Crossed`](crate::model::Crossed) for this set.
    pub fn new(grams: &Grams, set: Support, blocks: impl Iterator<Item = Matrix>) -> Self {
        let unit = |matrix: &Matrix| faer::Scale(grams.variance().recip()) * matrix;
        let (blocks, grams) =
            (blocks.map(|block| unit(&block)).collect(), grams.grams.iter().map(unit).collect_vec());
        let own = izip!(&grams, &set.entries).map(|(gram, entries)| own_terms(gram, entries)).collect();
        let scales = set
            .iter()
            .map(|(k, i, j)| (grams[k][(i, i)] * grams[k][(j, j)]).powf(-0.25) / set.weight(k, i, j))
            .collect();
        Self { set, grams, own, blocks, scales }
    }

    /// The coordinates of some factors.
    fn coordinates(&self, factors: &[Matrix]) -> Vec<f64> {
        self.set.iter().map(|(k, i, j)| factors[k][(i, j)]).collect()
    }

    /// The gradient of the quadratic at some coordinates.
    fn quadratic(&self, x: &[f64]) -> Vec<f64> {
        let parts = split(x, &self.set.counts());
        let mut images = parts.iter().map(|part| vec![0.0; part.len()]).collect_vec();
        for (image, terms, part) in izip!(&mut images, &self.own, &parts) {
            terms.iter().for_each(|&(e, f, term)| image[e] += term * part[f]);
        }
        for ((k, l), block) in (0..parts.len()).tuple_combinations().zip(&self.blocks) {
            for (e, &x) in parts[k].iter().enumerate() {
                images[k][e] += dot(block.col_as_slice(e), parts[l]);
                if x != 0.0 {
                    axpy(x, block.col_as_slice(e), &mut images[l]);
                }
            }
        }
        images.concat()
    }

    /// Adds the quadratic's Hessian on some of the coordinates, ascending, to a lower triangle.
    fn add_hessian(&self, chosen: &[usize], hessian: &mut Matrix) {
        let mut places = vec![None; self.scales.len()];
        chosen.iter().enumerate().for_each(|(place, &at)| places[at] = Some(place));
        let places =
            self.set.counts().into_iter().map(|count| places.drain(..count).collect_vec()).collect_vec();
        for (terms, places) in izip!(&self.own, &places) {
            terms
                .iter()
                .filter_map(|&(e, f, term)| Some((places[e].zip(places[f])?, term)))
                .for_each(|(at, term)| hessian[at] += term);
        }
        for ((ours, theirs), block) in places.iter().tuple_combinations().zip(&self.blocks) {
            for (e, column) in ours.iter().enumerate().filter_map(|(e, place)| Some((e, (*place)?))) {
                let sums = hessian.col_as_slice_mut(column);
                izip!(theirs, block.col_as_slice(e))
                    .for_each(|(row, term)| row.iter().for_each(|&row| sums[row] += term));
            }
        }
    }

    /// Evaluates symmetric factors without any penalty, after adding the multiple of the identity that is best for them.
    ///
    /// The gradient is known on the working set alone.
    pub fn evaluate(&self, mut factors: Vec<Matrix>) -> Result<Point> {
        let mut eigen: Vec<_> =
            per_mode(&self.set.sizes, |mode| Eigen::of(&factors[mode])).into_iter().try_collect()?;
        // With the least eigenvalue at t, the quadratic's slope along the identity is this plus t.
        let slopes = izip!(&self.grams, &factors, &eigen)
            .map(|(gram, factor, eigen)| linalg::inner(gram, factor) / gram.nrows() as f64 - eigen.least());
        let spectrum =
            Spectrum::balanced(&eigen.iter().map(|eigen| eigen.values.clone()).collect_vec(), slopes.sum());
        for (factor, eigen) in izip!(&mut factors, &mut eigen) {
            let shift = spectrum.least() / self.grams.len() as f64 - eigen.least();
            linalg::shift_diagonal(factor, shift);
            eigen.values.iter_mut().for_each(|value| *value += shift);
        }
        let fitted = per_mode(&self.set.sizes, |mode| eigen[mode].with_values(&spectrum.marginal(mode)));
        let x = self.coordinates(&factors);
        let image = self.quadratic(&x);
        let slopes = izip!(self.set.iter(), &image)
            .map(|((k, i, j), image)| image / self.set.weight(k, i, j) - fitted[k][(i, j)]);
        let (gradient, objective) =
            (self.set.scatter(&slopes.collect_vec()), dot(&x, &image) / 2.0 - spectrum.mean_log());
        Ok(Point { factors, objective, residual: f64::INFINITY, eigen, spectrum, gradient })
    }

    /// Calls `find` with the moves of each mode, at a point with these `gradients` that is the best on its `graph`.
    pub fn moves<T: Send>(
        &self,
        (point, gradients): (&Point, &[Matrix]),
        graph: &Support,
        criteria: &[Criterion],
        find: impl Fn(Moves<'_>, usize) -> T + Sync,
    ) -> Vec<T> {
        /// The relative accuracy of the Hessian of the log determinant.
        const TERMS: f64 = 1e-4;
        let hessian = Hessian::new(&point.eigen, &point.spectrum);
        // The deviance has twice the objective.
        per_mode(&graph.counts(), |mode| {
            let (Eigen { vectors, .. }, of_determinant) = (&point.eigen[mode], &hessian.multipliers[mode]);
            let variances = linalg::diagonal(&linalg::congruence(vectors.transpose(), &self.grams[mode]));
            let multiplier = &Mat::from_fn(variances.len(), variances.len(), |a, b| {
                2.0 * of_determinant[(a, b)] + variances[a] + variances[b]
            });
            let root = &|entries: &[Entry]| {
                let sandwiches = linalg::low_rank_root(of_determinant, TERMS)
                    .iter()
                    .map(|v| point.eigen[mode].with_values(v))
                    .collect_vec();
                let mut block = Mat::zeros(entries.len(), entries.len());
                sandwiches.chunks(GROUP).for_each(|group| add_sandwiches(group, entries, block.as_mut()));
                own_terms(&self.grams[mode], entries)
                    .into_iter()
                    .for_each(|(e, f, term)| block[(e, f)] += term);
                linalg::cholesky(faer::Scale(2.0) * block)
            };
            let (factor, gradient, entries) =
                (&point.factors[mode], &(faer::Scale(2.0) * &gradients[mode]), &graph.entries[mode]);
            find(
                Moves { factor, vectors, gradient, multiplier, root, entries, criterion: &criteria[mode] },
                mode,
            )
        })
    }
}
