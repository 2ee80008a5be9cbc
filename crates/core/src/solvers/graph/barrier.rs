//! The likelihood of a sum model, with a barrier that keeps Newton's method away from the boundary.
//!
//! The likelihood gives its least eigenvalue a weight of only 1/p, so a Newton step does not see the boundary until it
//! is there, and then crawls along it. Adding −t Σ_k log det Ψ_k / d_k, and lowering t to 0, is an interior-point method.

use itertools::{Itertools, izip};

use super::newton::{Equations, Likelihood, Trial, largest};
use crate::Result;
use crate::linalg::{self, Eigen, Matrix, per_mode};
use crate::model::spectrum::Spectrum;
use crate::solvers::teralasso::hessian::{Hessian, Support};
use crate::solvers::teralasso::{Point, Problem};

/// The relative accuracy of the V_r. Rougher ones can be indefinite where the factors are ill-conditioned.
const TERMS: f64 = 1e-3;

/// A problem, and t.
pub(super) struct Barrier<'a>(pub &'a Problem, pub f64);

/// The eigendecompositions of the factors.
pub(super) struct Spectral {
    pub eigen: Vec<Eigen>,
    spectrum: Spectrum,
    /// The t of the Hessian.
    pub barrier: f64,
    /// The objective without the barrier.
    pub unbarred: f64,
}

impl Spectral {
    pub fn hessian(&self) -> Hessian<'_> {
        Hessian::new(&self.eigen, &self.spectrum).with_barrier(self.barrier)
    }

    /// The V_r of a mode, for its M_k.
    pub fn sandwiches(&self, mode: usize, multiplier: &Matrix) -> Vec<Matrix> {
        linalg::low_rank_root(multiplier, TERMS).iter().map(|v| self.eigen[mode].with_values(v)).collect()
    }
}

impl Barrier<'_> {
    /// The objective and its gradient at factors that are positive definite, given their spectra.
    fn measure(
        &self,
        factors: &[Matrix],
        Spectral { eigen, spectrum, .. }: &Spectral,
    ) -> (f64, f64, Vec<Matrix>) {
        let Self(problem, barrier) = *self;
        let gradient = per_mode(&problem.sizes, |k| {
            let expected =
                izip!(spectrum.marginal(k), &eigen[k].values).map(|(w, value)| -w - barrier / value);
            eigen[k].with_values(&expected.collect_vec()) + &problem.grams()[k]
        });
        let linear = izip!(problem.grams(), factors)
            .map(|(gram, factor)| linalg::inner(gram, factor) / gram.nrows() as f64);
        let logs = eigen
            .iter()
            .map(|eigen| linalg::mean(&eigen.values.iter().map(|value| value.ln()).collect_vec()));
        let unbarred = linear.sum::<f64>() - spectrum.mean_log();
        (unbarred - barrier * logs.sum::<f64>(), unbarred, gradient)
    }

    /// Takes over the minimum under a higher barrier. That one's Hessian stays, so the first step follows the path of minima.
    pub fn adopt(&self, trial: &mut Trial<Spectral>) {
        (trial.objective, _, trial.gradient) = self.measure(&trial.factors, &trial.curvature);
        trial.residual = f64::MAX;
    }

    fn at(&self, graph: &Support, factors: Vec<Matrix>, eigen: Vec<Eigen>) -> Option<Trial<Spectral>> {
        let spectrum = Spectrum::new(&eigen.iter().map(|eigen| eigen.values.clone()).collect_vec());
        let mut curvature = Spectral { eigen, spectrum, barrier: self.1, unbarred: 0.0 };
        let (objective, gradient);
        (objective, curvature.unbarred, gradient) = self.measure(&factors, &curvature);
        let residual = largest(self.0, graph, |k, i, j| gradient[k][(i, j)]);
        objective.is_finite().then_some(Trial { factors, objective, gradient, residual, curvature })
    }

    fn decompose(&self, factors: &[Matrix]) -> Result<Vec<Eigen>> {
        per_mode(&self.0.sizes, |mode| Eigen::of(&factors[mode])).into_iter().collect()
    }

    /// The residual once more, with other rounding: from eigendecompositions of the factors with their indices reversed.
    pub fn residual_again(&self, graph: &Support, factors: &[Matrix]) -> Result<f64> {
        let mut eigen = self.decompose(
            &factors.iter().map(|factor| factor.reverse_rows_and_cols().to_owned()).collect_vec(),
        )?;
        eigen.iter_mut().for_each(|eigen| eigen.vectors = eigen.vectors.reverse_rows().to_owned());
        let is_definite = eigen.iter().map(Eigen::least).sum::<f64>() > 0.0;
        Ok(is_definite
            .then(|| self.at(graph, factors.to_vec(), eigen))
            .flatten()
            .map_or(f64::INFINITY, |trial| trial.residual))
    }

    /// Evaluates any symmetric factors, each shifted as far from the boundary as its Gram says it should be.
    pub fn inside(&self, graph: &Support, mut factors: Vec<Matrix>) -> Result<Option<Trial<Spectral>>> {
        if self.1 == 0.0 {
            return self.evaluate(graph, factors);
        }
        let mut eigen = self.decompose(&factors)?;
        for (factor, eigen, gram) in izip!(&mut factors, &mut eigen, self.0.grams()) {
            // At the minimum, t / λ is less than the variance along λ's eigenvector.
            let least =
                eigen.vectors.col(eigen.values.iter().position_min_by(|a, b| a.total_cmp(b)).unwrap_or(0));
            let variance: f64 = least.transpose() * gram * least;
            let shift = (self.1 / variance.max(1.0) - eigen.least()).max(0.0);
            linalg::shift_diagonal(factor, shift);
            eigen.values.iter_mut().for_each(|value| *value += shift);
        }
        Ok(self.at(graph, factors, eigen))
    }
}

impl Likelihood for Barrier<'_> {
    type Curvature = Spectral;

    fn evaluate(&self, graph: &Support, factors: Vec<Matrix>) -> Result<Option<Trial<Spectral>>> {
        if self.1 > 0.0 {
            // A Cholesky factor tells at a tenth of the cost that a step has gone too far.
            if per_mode(&self.0.sizes, |mode| linalg::cholesky(factors[mode].clone()).is_none())
                .contains(&true)
            {
                return Ok(None);
            }
            let eigen = self.decompose(&factors)?;
            return Ok(eigen
                .iter()
                .all(|eigen| eigen.least() > 0.0)
                .then(|| self.at(graph, factors, eigen))
                .flatten());
        }
        let Point { factors, objective, eigen, spectrum, gradient, .. } = self.0.evaluate(factors)?;
        let residual = largest(self.0, graph, |k, i, j| gradient[k][(i, j)]);
        let curvature = Spectral { eigen, spectrum, barrier: 0.0, unbarred: objective };
        Ok(objective.is_finite().then_some(Trial { factors, objective, gradient, residual, curvature }))
    }

    fn step(trial: &Trial<Spectral>, equations: Equations<'_>, error: f64) -> Vec<f64> {
        let (graph, spectral) = (equations.graph, &trial.curvature);
        let hessian = spectral.hessian();
        let inverses = per_mode(&graph.sizes, |k| {
            let values =
                linalg::diagonal(&hessian.multipliers[k]).iter().map(|m| m.sqrt().recip()).collect_vec();
            spectral.eigen[k].with_values(&values)
        });
        let terms = hessian.terms(TERMS);
        let (rank, restricted) =
            (terms.iter().map(Vec::len).max().unwrap_or(1), hessian.restrict(graph, &terms));
        equations.solve(|step| restricted.apply(step), (rank, |k| restricted.sandwiches(k)), &inverses, error)
    }
}
