//! The step of the maximum-likelihood estimate: Θ_k ← A_kᵀ G_k⁻¹ A_k.

use std::sync::Arc;

use itertools::Itertools;

use super::existence;
use super::iterate::Update;
use crate::linalg::{self, Matrix};
use crate::model::whitener;
use crate::{Axes, Job, Result, Shape, bail, grid};

/// Makes each partial trace the identity.
#[derive(Debug, Clone)]
pub(crate) struct Inverse {
    pub axes: Axes,
    pub shrinkage: Option<Arc<Shrinkage>>,
}

impl Update for Inverse {
    const IS_EXACT: bool = true;

    fn adjust(&self, mode: usize, trace: &Matrix, roots: &[Matrix]) -> Matrix {
        self.shrinkage.as_ref().map_or_else(|| trace.clone(), |shrinkage| shrinkage.apply(mode, trace, roots))
    }

    /// ‖G_k − I‖_F / √d_k.
    fn residual(&self, _: usize, trace: &Matrix, _: &Matrix) -> Result<f64> {
        let entries =
            |j: usize| trace.col_as_slice(j).iter().enumerate().map(move |(i, g)| g - f64::from(i == j));
        let squares: f64 = (0..trace.ncols()).flat_map(entries).map(|error| error * error).sum();
        Ok(linalg::greatest([(squares / trace.nrows() as f64).sqrt()]))
    }

    fn apply(&mut self, mode: usize, trace: &Matrix, root: &mut Matrix, _: f64, _: &Job) -> Result<f64> {
        let lower =
            linalg::cholesky(trace.clone()).ok_or_else(|| existence::diverged::<Self>(&self.axes, mode))?;
        *root = linalg::product(linalg::invert_lower(&lower).as_ref(), root.as_ref());
        Ok(0.0)
    }

    fn factors(&self, roots: &[Matrix]) -> Vec<Matrix> {
        roots.iter().map(whitener::square).collect()
    }
}

/// Replaces the scatter C by (1 − α) C + α diag(C).
#[derive(Debug)]
pub(crate) struct Shrinkage {
    shape: Shape,
    weight: f64,
    variances: Vec<f64>,
}

impl Shrinkage {
    /// A cell of variance zero takes the smallest positive variance.
    pub fn new(shape: &Shape, weight: f64, mut variances: Vec<f64>) -> Result<Self> {
        let Some(least) = variances.iter().copied().filter(|&variance| variance > 0.0).reduce(f64::min)
        else {
            bail!(NoEstimate, "no estimate exists: every cell is constant");
        };
        variances.iter_mut().for_each(|variance| *variance = variance.max(least));
        Ok(Self { shape: shape.clone(), weight, variances })
    }

    pub fn variances(&self) -> &[f64] {
        &self.variances
    }

    fn apply(&self, mode: usize, trace: &Matrix, roots: &[Matrix]) -> Matrix {
        let diagonals = roots.iter().map(linalg::squared_column_norms).collect_vec();
        let target = grid::contract(&self.shape, &self.variances, &diagonals, mode);
        let mut shrunk = linalg::congruence(roots[mode].as_ref(), &linalg::from_diagonal(&target));
        shrunk *= faer::Scale(self.weight / self.shape.fibres(mode) as f64);
        linalg::add_scaled(1.0 - self.weight, trace, &mut shrunk);
        shrunk
    }
}
