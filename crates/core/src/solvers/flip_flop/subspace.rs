//! Modes of lower rank: samples that fill only a subspace, as after an average reference or a band-pass filter.
//!
//! The solver sees the samples in the coordinates of that subspace, and its factor Θ̃ then becomes U Θ̃ Uᵀ.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::held::Held;
use crate::linalg::{self, Eigen, Matrix};
use crate::model::whitener;
use crate::reference::FEW;
use crate::{Axes, Kind, Model, Result, Samples, Shape, grid, kernel, wire};

/// A mode has lower rank if a combination of its indices varies by no more than noise. A filter's spectrum falls off
/// gradually, so such a mode is cut at this share of its indices' variance, which can be stored to the default `tol`.
const CUT: f64 = 1e-7;

/// Where the samples lie.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Subspace {
    /// The axes and the mean of the samples as they come.
    pub axes: Axes,
    #[serde(with = "wire::floats")]
    pub centre: Vec<f64>,
    /// The axes of the coordinates, whose sizes are the ranks. Their indices have no labels.
    pub own: Axes,
    /// U_k: orthonormal columns, or none for a mode of full rank.
    #[serde(with = "wire::matrices")]
    bases: Vec<Matrix>,
}

/// The basis of a mode, `Some(None)` if it has full rank, or `None` if only a few of its indices depend on each other.
///
/// The `gram` is of indices that were multiplied by `weights`, and has this much `noise` on its diagonal. Unless it
/// `needs_empty` directions, a filtered series is also cut if its spectrum only falls too low.
pub(super) fn basis(
    gram: &Matrix,
    weights: &[f64],
    noise: &[f64],
    needs_empty: bool,
) -> Option<Option<Matrix>> {
    let floor = |share: f64| {
        linalg::diagonal(gram).iter().zip(noise).map(|(v, noise)| (share * v + noise).sqrt()).collect_vec()
    };
    let over =
        |floor: &[f64]| Eigen::of(&linalg::scaled(gram, &floor.iter().map(|x| x.recip()).collect_vec())).ok();
    if over(&floor(if needs_empty || !is_series(gram) { 0.0 } else { CUT }))?.least() > 1.0 {
        return Some(None);
    }
    let (floor, d) = (floor(CUT), gram.nrows());
    let eigen = over(&floor)?;
    let descending = (0..d).sorted_by(|&a, &b| eigen.values[b].total_cmp(&eigen.values[a]));
    let (kept, empty): (Vec<_>, _) = descending.partition(|&a| eigen.values[a] > 1.0);
    let columns = |of: &[usize], unit: &dyn Fn(usize) -> f64| {
        Matrix::from_fn(d, of.len(), |i, a| unit(i) * eigen.vectors[(i, of[a])])
    };
    let range = columns(&kept, &|i| floor[i] / weights[i]).qr().compute_thin_Q();
    let (null, onto) = (columns(&empty, &|_| 1.0), |basis: &Matrix| {
        linalg::symmetric_product(basis.as_ref(), basis.transpose())
    });
    // The projector onto what is empty, on the correlation scale and in the samples' own units.
    let (standard, own) = (onto(&null), Matrix::identity(d, d) - onto(&range));
    let is_few = has_small_group(&standard) || is_concentrated(&standard) && is_concentrated(&own);
    (!is_few && !kept.is_empty()).then_some(Some(range))
}

/// Whether all neighbours have about the same correlation, as in a filtered series.
fn is_series(gram: &Matrix) -> bool {
    /// The fewest indices, and the least ratio of the squared mean of those correlations to their mean square.
    const LEAST: (usize, f64) = (16, 0.9);
    let neighbours = (1..gram.nrows())
        .map(|i| gram[(i, i - 1)] / (gram[(i, i)] * gram[(i - 1, i - 1)]).sqrt())
        .collect_vec();
    gram.nrows() >= LEAST.0
        && linalg::mean(&neighbours).powi(2) * neighbours.len() as f64
            > LEAST.1 * kernel::dot(&neighbours, &neighbours)
}

/// Whether a few indices, short of the whole mode, depend only on each other.
fn has_small_group(projector: &Matrix) -> bool {
    /// Entries below this are the noise of the eigenvectors.
    const INVOLVED: f64 = 1e-4;
    let d = projector.nrows();
    let groups = linalg::components(d, |i, j| projector[(i, j)].abs() > INVOLVED);
    let is_small = |group: &Vec<usize>| group.len() <= 2 || group.len() <= FEW && group.len() < d;
    groups
        .iter()
        .any(|group| is_small(group) && group.iter().any(|&i| projector[(i, i)] > 1.0 / (2 * FEW) as f64))
}

/// Whether one index bears far more of the dependence than the others, as a copy does beside an average reference.
fn is_concentrated(projector: &Matrix) -> bool {
    let shares = linalg::diagonal(projector);
    linalg::greatest(shares.iter().copied()) > (3.0 * linalg::mean(&shares)).max(1.0 / FEW as f64 + 0.05)
}

impl Subspace {
    /// `None` if every mode has full rank, or if a rank is only that of `independent` samples.
    pub(super) fn new(
        axes: &Axes,
        centre: &[f64],
        bases: Vec<Option<Matrix>>,
        independent: u64,
    ) -> Option<Self> {
        let ranks =
            bases.iter().zip(axes.shape().sizes()).map(|(basis, &d)| basis.as_ref().map_or(d, Matrix::ncols));
        let shape = Shape::new(ranks).ok().filter(|shape| shape != axes.shape())?;
        let is_filled = |mode: usize| {
            bases[mode].is_none() || (shape.sizes()[mode] as u64) < independent * shape.fibres(mode) as u64
        };
        let is_filled = (0..shape.order()).all(is_filled);
        let own = Axes::from(shape).with_names(axes.names().map(Into::into)).ok().filter(|_| is_filled)?;
        let bases = bases.into_iter().map(|basis| basis.unwrap_or_else(Matrix::new)).collect();
        Some(Self { axes: axes.clone(), centre: centre.to_vec(), own, bases })
    }

    pub fn shape(&self) -> &Shape {
        self.own.shape()
    }

    fn basis(&self, mode: usize) -> Option<&Matrix> {
        Some(&self.bases[mode]).filter(|basis| basis.ncols() > 0)
    }

    /// Multiplies each mode of lower rank of whole tensors, whose modes have these `sizes`, by a matrix of its basis.
    fn map(
        &self,
        mut values: Vec<f64>,
        sizes: &[usize],
        matrix: fn(&Matrix) -> faer::MatRef<'_, f64>,
    ) -> Vec<f64> {
        for (mode, basis) in (0..sizes.len()).filter_map(|mode| Some((mode, self.basis(mode)?))) {
            values = grid::multiply_mode(&values, matrix(basis), sizes[mode + 1..].iter().product());
        }
        values
    }

    /// The coordinates of samples, about their `centre`.
    pub fn project(&self, samples: &Samples, centre: &[f64]) -> Result<Samples> {
        let mut values = samples.to_f64();
        values.iter_mut().zip(centre.iter().cycle()).for_each(|(value, mean)| *value -= mean);
        Samples::new(
            self.shape().clone(),
            self.map(values, self.axes.shape().sizes(), |basis| basis.transpose()),
        )
    }

    /// The same for samples that are held.
    pub(super) fn project_held(&self, held: &Held) -> Result<Held> {
        let blocks = held.batches.iter().flat_map(|batch| batch.chunks(kernel::block_samples(&held.shape)));
        let batches = blocks.map(|block| self.project(&block, &held.centre)).try_collect()?;
        let mut projected = Held::new(self.shape(), batches, vec![0.0].into());
        projected.n = held.n;
        Ok(projected)
    }

    /// Roots for the samples as they come that whiten as these do, and what turns their partial traces into these roots'.
    pub(super) fn lift(&self, roots: &[Matrix]) -> (Vec<Matrix>, Vec<Matrix>) {
        let of_mode = |(mode, root): (usize, &Matrix)| {
            let d = self.axes.shape().sizes()[mode];
            let (lifted, rotation) = match self.basis(mode) {
                Some(basis) => whitener::triangular(&linalg::product(root.as_ref(), basis.transpose())),
                None => (root.clone(), Matrix::identity(d, d)),
            };
            // A partial trace is a mean over the fibres, of which the subspace has fewer.
            let fibres = self.axes.shape().fibres(mode) as f64 / self.shape().fibres(mode) as f64;
            (lifted, faer::Scale(fibres.sqrt()) * rotation)
        };
        roots.iter().enumerate().map(of_mode).unzip()
    }

    /// The model of the samples as they come, from that of their coordinates.
    pub fn embed(&self, model: &Model) -> Result<Model> {
        let embed = |(mode, factor): (usize, Matrix)| {
            self.basis(mode).map(|basis| linalg::congruence(basis.as_ref(), &factor)).unwrap_or(factor)
        };
        let factors = model.dense_factors().into_iter().enumerate().map(embed).collect();
        let mut mean = self.centre.clone();
        if model.mean().len() > 1 {
            kernel::axpy(
                1.0,
                &self.map(model.mean().to_vec(), self.shape().sizes(), |basis| basis.as_ref()),
                &mut mean,
            );
        }
        Model::new(Kind::Product, self.axes.clone(), mean, factors)?
            .with_ranks(self.shape().sizes())?
            .with_tails(model.tails())
    }
}
