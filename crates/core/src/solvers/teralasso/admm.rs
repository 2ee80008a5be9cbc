//! ADMM, as a Douglas–Rachford iteration with Anderson acceleration.
//!
//! The variable z = Z + Y / σ holds the sparse factors Z and the multipliers Y, which soft thresholding
//! separates. A step finds the smooth proximal point X of Z − Y / σ, and moves z by X − Z.

use faer::Mat;
use itertools::{Itertools, izip};

use super::problem::soft_threshold;
use super::smooth::{Prox, split};
use super::{Point, Problem};
use crate::job::Lease;
use crate::kernel::{axpy, dot};
use crate::linalg::{self, Matrix};
use crate::solvers::anderson::Anderson;
use crate::{Job, Result, Width};

/// σ_k over ‖Y_k‖ / ‖X_k‖, as tuned on real and simulated samples. The lower one is for graphs that are too large for the
/// proximal method, on which ADMM has to go all the way.
const STIFFNESS: (f64, f64) = (4.0, 2.0);
/// Until a step moves z by less than this share, the rounding of `f32` is a few hundredths of it.
const ROUGH_MOVE: f64 = 3e-5;

pub(super) struct Admm<'a> {
    problem: &'a Problem,
    pub sigma: Vec<f64>,
    /// The lower triangles of z, weighted so that the Euclidean norm is the one in which steps contract.
    z: Vec<f64>,
    pub eigenvalues: Vec<Vec<f64>>,
    steps: usize,
    last_move: f64,
    /// Of the eigendecompositions.
    width: Width,
    anderson: Anderson,
    _lease: Option<Lease>,
}

impl<'a> Admm<'a> {
    pub fn new(problem: &'a Problem, from: &Point, job: &Job) -> Self {
        let bytes = problem.sizes.iter().map(|d| d * (d + 1)).sum::<usize>() * size_of::<f64>();
        let memory = ((400 << 20) / bytes).clamp(3, 20);
        let lease = job.try_lease(memory * bytes);
        let mut admm = Self {
            problem,
            sigma: vec![1.0; problem.sizes.len()],
            z: Vec::new(),
            eigenvalues: from.eigen.iter().map(|eigen| eigen.values.clone()).collect(),
            steps: 0,
            last_move: f64::INFINITY,
            width: Width::F32,
            anderson: Anderson::new(if lease.is_some() { memory } else { 3 }),
            _lease: lease,
        };
        let multiplier = |(x, g, rho): (&Matrix, &Matrix, &Matrix)| {
            faer::zip!(x, g, rho).map(
                |faer::unzip!(&x, &g, &rho)| if x == 0.0 { (-g).clamp(-rho, rho) } else { rho.copysign(x) },
            )
        };
        let multipliers =
            izip!(&from.factors, &from.gradient, problem.penalties.iter()).map(multiplier).collect_vec();
        admm.restart(&from.factors, &multipliers, admm.balanced_sigma(&from.factors, &multipliers));
        admm
    }

    pub fn sparse(&self) -> Vec<Matrix> {
        (0..self.sigma.len()).map(|mode| self.unpack(mode, |sparse, _| sparse)).collect()
    }

    pub fn multipliers(&self) -> Vec<Matrix> {
        (0..self.sigma.len()).map(|mode| self.unpack(mode, |_, multiplier| multiplier)).collect()
    }

    pub fn step(&mut self) -> Result<()> {
        if self.last_move < ROUGH_MOVE * dot(&self.z, &self.z).sqrt() {
            self.width = Width::F64;
        }
        let pull =
            |mode: usize| self.unpack(mode, |sparse, multiplier| self.sigma[mode] * sparse - multiplier);
        let smooth = Prox::new(self.problem, &self.sigma, pull, self.eigenvalues.clone(), self.width)?;
        self.eigenvalues = smooth.eigenvalues();
        self.steps += 1;
        if self.steps >= 4 && self.steps.is_power_of_two() {
            let (sparse, multipliers) = (self.sparse(), self.multipliers());
            let sigma = self.balanced_sigma(&sparse, &multipliers);
            if sigma.iter().zip(&self.sigma).any(|(new, old)| (new / old).ln().abs() > 0.5) {
                self.restart(&sparse, &multipliers, sigma);
                return Ok(());
            }
        }
        let mut step = self.pack(&smooth.factors);
        for (step, z, threshold) in izip!(&mut step, &self.z, self.thresholds()) {
            *step -= soft_threshold(*z, threshold);
        }
        let length = dot(&step, &step).sqrt();
        if self.anderson.extrapolated() && (length > 2.0 * self.last_move || length.is_nan()) {
            // Plain steps never grow, so the extrapolation was at fault.
            self.z = self.anderson.restart().unwrap_or_default();
            return Ok(());
        }
        self.last_move = length;
        axpy(1.0, &step, &mut self.z);
        self.z = self.anderson.next(std::mem::take(&mut self.z), step);
        Ok(())
    }

    fn balanced_sigma(&self, sparse: &[Matrix], multipliers: &[Matrix]) -> Vec<f64> {
        let stiffness = if super::proximal::cost(sparse).is_finite() { STIFFNESS.0 } else { STIFFNESS.1 };
        let common = self.eigenvalues.iter().map(|values| linalg::least(values)).sum::<f64>()
            / self.sigma.len() as f64;
        let balance = |(values, multiplier): (&Vec<f64>, &Matrix)| {
            let shifted = values.iter().map(|value| value - linalg::least(values) + common).collect_vec();
            let size = dot(&shifted, &shifted).sqrt();
            // A mode with no penalty has no multiplier, and is best left almost free.
            (stiffness * multiplier.norm_l2() / size).max(1e-3 * values.len() as f64 / (size * size))
        };
        self.eigenvalues.iter().zip(multipliers).map(balance).collect()
    }

    fn restart(&mut self, sparse: &[Matrix], multipliers: &[Matrix], sigma: Vec<f64>) {
        let z = izip!(sparse, multipliers, &sigma)
            .map(|(x, y, sigma)| x + faer::Scale(sigma.recip()) * y)
            .collect_vec();
        self.sigma = sigma;
        self.z = self.pack(&z);
        self.anderson.restart();
    }

    /// The weights of a diagonal and of any other entry of a mode.
    fn weights(&self, mode: usize) -> (f64, f64) {
        let weight = (self.sigma[mode] / self.problem.sizes[mode] as f64).sqrt();
        (weight, weight * 2f64.sqrt())
    }

    fn pack(&self, matrices: &[Matrix]) -> Vec<f64> {
        let mut packed = Vec::with_capacity(self.z.len());
        for (mode, matrix) in matrices.iter().enumerate() {
            let (diagonal, other) = self.weights(mode);
            for j in 0..matrix.ncols() {
                packed.push(diagonal * matrix[(j, j)]);
                packed.extend(matrix.col_as_slice(j)[j + 1..].iter().map(|entry| other * entry));
            }
        }
        packed
    }

    /// R / σ, packed.
    fn thresholds(&self) -> impl Iterator<Item = f64> {
        self.problem.penalties.iter().enumerate().flat_map(move |(mode, penalties)| {
            let scale = self.weights(mode).1 / self.sigma[mode];
            (0..penalties.ncols())
                .flat_map(move |j| penalties.col_as_slice(j)[j..].iter().map(move |rho| scale * rho))
        })
    }

    /// The symmetric matrix of `combine(Z, Y)`.
    fn unpack(&self, mode: usize, combine: impl Fn(f64, f64) -> f64) -> Matrix {
        let lengths = self.problem.sizes.iter().map(|d| d * (d + 1) / 2).collect_vec();
        let (mut packed, d, sigma) =
            (split(&self.z, &lengths)[mode], self.problem.sizes[mode], self.sigma[mode]);
        let ((diagonal, other), mut matrix) = (self.weights(mode), Mat::zeros(d, d));
        let (unweight, softness) = (other.recip(), sigma.recip());
        for j in 0..d {
            let column = packed.split_off(..d - j).unwrap_or_default();
            for (out, z, rho) in izip!(
                &mut matrix.col_as_slice_mut(j)[j..],
                column,
                &self.problem.penalties[mode].col_as_slice(j)[j..]
            ) {
                let sparse = soft_threshold(z * unweight, rho * softness);
                *out = combine(sparse, sigma * (z * unweight - sparse));
            }
            matrix[(j, j)] = combine(column[0] / diagonal, 0.0);
        }
        linalg::mirror(matrix.as_mut());
        matrix
    }
}
