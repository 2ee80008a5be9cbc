//! Anderson acceleration of the triangular roots of a product model.

use faer::Mat;

use crate::anderson::Anderson;
use crate::kernel::axpy;
use crate::linalg::{self, Matrix};

/// Extrapolates in coordinates that are free of units and of scale: the entries of A_k R_k⁻¹ for fixed roots
/// R_k, divided by their geometric mean diagonal, with logarithms on the diagonal to keep it positive.
#[derive(Debug)]
pub(super) struct Extrapolation {
    /// Each mode that is extrapolated, with R_k and its inverse.
    references: Vec<(usize, Matrix, Matrix)>,
    /// Where the current step started.
    point: Vec<f64>,
    anderson: Anderson,
}

impl Extrapolation {
    /// Starts from these roots, of which one may be `left_out`.
    pub fn new(roots: &[Matrix], left_out: Option<usize>) -> Self {
        let modes = roots.iter().enumerate().filter(|&(mode, _)| Some(mode) != left_out);
        let point = vec![0.0; modes.clone().map(|(_, root)| root.nrows() * (root.nrows() + 1) / 2).sum()];
        let references = modes.map(|(mode, root)| (mode, root.clone(), linalg::invert_lower(root))).collect();
        Self { references, point, anderson: Anderson::new(6) }
    }

    /// Takes the roots after a plain step. If better ones are `wanted`, returns them once there is a history to go by.
    pub fn next(&mut self, stepped: &[Matrix], wanted: bool) -> Option<Vec<Matrix>> {
        let image = self.coordinates(stepped);
        let mut residual = image.clone();
        axpy(-1.0, &self.point, &mut residual);
        let better = self.anderson.next(image.clone(), residual);
        self.point = if wanted { better } else { image };
        (wanted && self.anderson.extrapolated()).then(|| self.roots(stepped.to_vec()))
    }

    fn coordinates(&self, roots: &[Matrix]) -> Vec<f64> {
        let mut coordinates = Vec::with_capacity(self.point.len());
        for (mode, _, inverse) in &self.references {
            let root = &roots[*mode];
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

    fn roots(&self, mut roots: Vec<Matrix>) -> Vec<Matrix> {
        let mut coordinates = self.point.iter();
        for (mode, reference, _) in &self.references {
            let d = reference.nrows();
            let mut relative = Mat::zeros(d, d);
            for j in 0..d {
                let below = relative.col_as_slice_mut(j)[j..].iter_mut();
                below.zip(coordinates.by_ref()).for_each(|(entry, value)| *entry = value * (d as f64).sqrt());
                relative[(j, j)] = f64::exp(relative[(j, j)]);
            }
            roots[*mode] = linalg::product(relative.as_ref(), reference.as_ref());
        }
        roots
    }
}
