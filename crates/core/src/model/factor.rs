//! One mode's factor of a precision.

use std::borrow::Cow;

use itertools::Itertools;

use super::whitener;
use crate::Result;
use crate::linalg::{self, Eigen, Matrix};

/// A symmetric d × d factor. How it is held is its own business, so that other forms can be added here.
#[derive(Debug, Clone, PartialEq)]
pub struct Factor {
    matrix: Matrix,
    pub(super) rank: usize,
}

impl Factor {
    /// `None` unless the matrix is finite and symmetric, with a positive diagonal.
    pub(super) fn new(matrix: Matrix) -> Option<Self> {
        let sound = matrix.is_all_finite() && linalg::is_symmetric(&matrix);
        (sound && linalg::least(&linalg::diagonal(&matrix)) > 0.0)
            .then_some(Self { rank: matrix.nrows(), matrix })
    }

    /// The number of indices, d.
    pub fn size(&self) -> usize {
        self.matrix.nrows()
    }

    /// The dimension of the subspace that the mode's fibres lie in, which is d unless the factor is singular.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// All d × d entries.
    pub fn dense(&self) -> Cow<'_, Matrix> {
        Cow::Borrowed(&self.matrix)
    }

    /// The diagonal.
    pub fn diagonal(&self) -> Vec<f64> {
        linalg::diagonal(&self.matrix)
    }

    /// Each pair i < j whose entry is not zero, with that entry.
    pub fn edges(&self) -> impl Iterator<Item = (usize, usize, f64)> {
        linalg::edges(&self.matrix).map(|(i, j)| (i, j, self.matrix[(j, i)]))
    }

    /// Whether each index has an edge.
    pub fn linked(&self) -> Vec<bool> {
        let mut linked = vec![false; self.size()];
        self.edges().for_each(|(i, j, _)| (linked[i], linked[j]) = (true, true));
        linked
    }

    /// A lower-triangular A with Aᵀ A equal to this, or `None` unless it is positive definite in its subspace.
    pub(super) fn root(&self) -> Option<Matrix> {
        if self.rank == self.size() {
            return whitener::root(&self.matrix);
        }
        let Eigen { values, vectors } = self.eigen().ok()?;
        let wide = Matrix::from_fn(self.rank, self.size(), |a, i| values[a].sqrt() * vectors[(i, a)]);
        wide.is_all_finite().then(|| whitener::triangular(&wide).0)
    }

    /// As many eigenvalues as its rank, with their eigenvectors.
    pub(super) fn eigen(&self) -> Result<Eigen> {
        let all = Eigen::of(&self.matrix)?;
        if self.rank == self.size() {
            return Ok(all);
        }
        let largest = (0..self.size())
            .k_largest_by(self.rank, |&a, &b| all.values[a].total_cmp(&all.values[b]))
            .collect_vec();
        let vectors = Matrix::from_fn(self.size(), self.rank, |i, a| all.vectors[(i, largest[a])]);
        Ok(Eigen { values: largest.iter().map(|&a| all.values[a]).collect(), vectors })
    }
}

impl std::ops::Index<(usize, usize)> for Factor {
    type Output = f64;

    fn index(&self, entry: (usize, usize)) -> &f64 {
        &self.matrix[entry]
    }
}
