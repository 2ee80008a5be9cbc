//! One mode's factor of a precision.

use std::borrow::Cow;

use crate::Result;
use crate::linalg::{self, Eigen, Matrix};

/// A symmetric d × d factor. How it is held is its own business, so that other forms can be added here.
#[derive(Debug, Clone, PartialEq)]
pub struct Factor(Matrix);

impl Factor {
    /// `None` unless the matrix is finite and symmetric, with a positive diagonal.
    pub(super) fn new(matrix: Matrix) -> Option<Self> {
        let sound = matrix.is_all_finite() && linalg::is_symmetric(&matrix);
        (sound && linalg::least(&linalg::diagonal(&matrix)) > 0.0).then_some(Self(matrix))
    }

    /// The number of indices, d.
    pub fn size(&self) -> usize {
        self.0.nrows()
    }

    /// All d × d entries.
    pub fn dense(&self) -> Cow<'_, Matrix> {
        Cow::Borrowed(&self.0)
    }

    /// The diagonal.
    pub fn diagonal(&self) -> Vec<f64> {
        linalg::diagonal(&self.0)
    }

    /// Each pair i < j whose entry is not zero, with that entry.
    pub fn edges(&self) -> impl Iterator<Item = (usize, usize, f64)> {
        linalg::edges(&self.0).map(|(i, j)| (i, j, self.0[(j, i)]))
    }

    /// Whether each index has an edge.
    pub fn linked(&self) -> Vec<bool> {
        let mut linked = vec![false; self.size()];
        self.edges().for_each(|(i, j, _)| (linked[i], linked[j]) = (true, true));
        linked
    }

    /// The lower-triangular A with Aᵀ A equal to this, or `None` unless it is positive definite.
    pub(super) fn root(&self) -> Option<Matrix> {
        super::whitener::root(&self.0)
    }

    pub(super) fn eigen(&self) -> Result<Eigen> {
        Eigen::of(&self.0)
    }
}

impl std::ops::Index<(usize, usize)> for Factor {
    type Output = f64;

    fn index(&self, entry: (usize, usize)) -> &f64 {
        &self.0[entry]
    }
}
