//! Square roots of a product model's factors.

use std::sync::{Arc, OnceLock};

use crate::kernel::Traversal;
use crate::linalg::{self, Matrix};
use crate::{Error, Result, Shape};

/// The lower-triangular A with Aᵀ A = Θ, or `None` unless Θ is positive definite.
pub(crate) fn root(precision: &Matrix) -> Option<Matrix> {
    let reversed = linalg::cholesky(precision.reverse_rows_and_cols().to_owned())?;
    Some(reversed.transpose().reverse_rows_and_cols().to_owned())
}

/// For an r × d matrix B, r ≤ d: a lower-triangular d × d matrix A, and an r × d matrix Q of orthonormal rows with B = Q A.
pub(crate) fn triangular(wide: &Matrix) -> (Matrix, Matrix) {
    let ((r, d), qr) = (wide.shape(), wide.reverse_rows_and_cols().qr());
    let (mut lower, mut rotation) = (Matrix::zeros(d, d), Matrix::zeros(r, d));
    lower.subrows_mut(d - r, r).copy_from(qr.thin_R().reverse_rows_and_cols());
    rotation.subcols_mut(d - r, r).copy_from(qr.compute_thin_Q().reverse_rows_and_cols());
    (lower, rotation)
}

/// Θ = Aᵀ A.
pub(crate) fn square(root: &Matrix) -> Matrix {
    linalg::symmetric_product(root.transpose(), root.as_ref())
}

/// A mode's Gram with only the other modes whitened, from its partial trace G = A S Aᵀ.
pub(crate) fn unwhitened(trace: &Matrix, root: &Matrix) -> Matrix {
    linalg::congruence(linalg::invert_lower(root).as_ref(), trace)
}

/// Maps samples of a product model to independent cells of variance 1.
///
/// Triangular roots do this in half the work. Results that users see are then rotated to the symmetric roots
/// Θ_k^½, which do not depend on the order of the indices.
#[derive(Debug)]
pub(crate) struct Whitener {
    roots: Vec<Matrix>,
    traversal: Arc<Traversal>,
    inverse: OnceLock<Traversal>,
    rotations: OnceLock<Result<Vec<Matrix>>>,
    symmetric: OnceLock<Vec<Matrix>>,
}

impl Whitener {
    pub(crate) fn new(shape: &Shape, roots: Vec<Matrix>) -> Self {
        let traversal = Arc::new(Traversal::new(shape, roots.iter().map(Some)));
        Self {
            roots,
            traversal,
            inverse: OnceLock::new(),
            rotations: OnceLock::new(),
            symmetric: OnceLock::new(),
        }
    }

    pub(crate) fn roots(&self) -> &[Matrix] {
        &self.roots
    }

    pub(crate) fn traversal(&self) -> &Arc<Traversal> {
        &self.traversal
    }

    /// The orthogonal Q_k with Q_k A_k = Θ_k^½, from the polar decomposition of A_k.
    pub(crate) fn rotations(&self) -> Result<&[Matrix]> {
        let rotation = |root: &Matrix| {
            let svd = (faer::Scale(root.norm_max().recip()) * root).svd();
            let svd = svd.map_err(|_| Error::Input("a factor of the model is out of range".into()))?;
            Ok(linalg::product(svd.V(), svd.U().transpose()))
        };
        self.rotations
            .get_or_init(|| self.roots.iter().map(rotation).collect())
            .as_deref()
            .map_err(Error::clone)
    }

    /// Θ_k^½ for each mode.
    pub(crate) fn symmetric_roots(&self) -> Result<&[Matrix]> {
        let pairs = self.rotations()?.iter().zip(&self.roots);
        Ok(self
            .symmetric
            .get_or_init(|| pairs.map(|(q, root)| linalg::product(q.as_ref(), root.as_ref())).collect()))
    }

    /// The traversal that undoes [`Self::traversal`].
    pub(crate) fn inverse(&self) -> &Traversal {
        self.inverse.get_or_init(|| {
            let inverses: Vec<_> = self.roots.iter().map(linalg::invert_lower).collect();
            Traversal::new(self.traversal.shape(), inverses.iter().map(Some))
        })
    }
}
