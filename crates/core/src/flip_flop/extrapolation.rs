//! Anderson acceleration of the triangular roots of a product model.

use faer::Mat;
use itertools::Itertools;

use crate::anderson::Anderson;
use crate::kernel::axpy;
use crate::linalg::{self, Matrix};

/// Extrapolates in coordinates that are free of units and of scale: the entries of A_k R_k⁻¹ for fixed roots
/// R_k, divided by their geometric mean diagonal, with logarithms on the diagonal to keep it positive.
#[derive(Debug)]
pub(super) struct Extrapolation {
    references: Vec<Matrix>,
    inverses: Vec<Matrix>,
    /// Where the current step started.
    point: Vec<f64>,
    anderson: Anderson,
}

impl Extrapolation {
    /// Starts from these roots.
    pub fn new(roots: &[Matrix]) -> Self {
        let point = vec![0.0; roots.iter().map(|root| root.nrows() * (root.nrows() + 1) / 2).sum()];
        let inverses = roots.iter().map(linalg::invert_lower).collect();
        Self { references: roots.to_vec(), inverses, point, anderson: Anderson::new(6) }
    }

    /// Given the roots after a plain step, returns better ones once there is a history to go by.
    pub fn next(&mut self, stepped: &[Matrix]) -> Option<Vec<Matrix>> {
        let image = self.coordinates(stepped);
        let mut residual = image.clone();
        axpy(-1.0, &self.point, &mut residual);
        self.point = self.anderson.next(image, residual);
        self.anderson.extrapolated().then(|| self.roots())
    }

    fn coordinates(&self, roots: &[Matrix]) -> Vec<f64> {
        let mut coordinates = Vec::with_capacity(self.point.len());
        for (root, inverse) in roots.iter().zip(&self.inverses) {
            let (relative, d) = (linalg::product(root.as_ref(), inverse.as_ref()), root.nrows());
            let (scale, weight) =
                ((-linalg::log_det_lower(&relative) / d as f64).exp(), (d as f64).sqrt().recip());
            for j in 0..d {
                coordinates.push(weight * (scale * relative[(j, j)]).ln());
                coordinates
                    .extend(relative.col_as_slice(j)[j + 1..].iter().map(|entry| weight * scale * entry));
            }
        }
        coordinates
    }

    fn roots(&self) -> Vec<Matrix> {
        let mut coordinates = self.point.iter();
        let root = |reference: &Matrix| {
            let d = reference.nrows();
            let mut relative = Mat::zeros(d, d);
            for j in 0..d {
                let below = relative.col_as_slice_mut(j)[j..].iter_mut();
                below.zip(coordinates.by_ref()).for_each(|(entry, value)| *entry = value * (d as f64).sqrt());
                relative[(j, j)] = f64::exp(relative[(j, j)]);
            }
            linalg::product(relative.as_ref(), reference.as_ref())
        };
        self.references.iter().map(root).collect_vec()
    }
}
