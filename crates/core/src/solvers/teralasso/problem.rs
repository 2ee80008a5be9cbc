//! The TeraLasso objective, in units where the samples have variance 1, and its value at a point.

use std::sync::Arc;

use faer::Mat;
use itertools::{Itertools, izip};

use super::smooth;
use crate::linalg::{self, Eigen, Matrix, per_mode};
use crate::model::spectrum::Spectrum;
use crate::{Axes, Part, Result, ensure};

/// A penalty that no gradient reaches.
pub(crate) const FORBIDDEN: f64 = 1e30;

/// The objective over p: −mean log eig(Ω) + Σ_k (⟨S_k, Ψ_k⟩ + ⟨R_k, |Ψ_k|⟩) / d_k.
#[derive(Debug, Clone)]
pub(crate) struct Problem {
    pub sizes: Vec<usize>,
    pub(super) grams: Arc<Vec<Matrix>>,
    /// R_k: the penalty of each entry, zero on the diagonal.
    pub(super) penalties: Arc<Vec<Matrix>>,
    /// 1 / √S_k\[i,i\].
    pub scales: Vec<Vec<f64>>,
    axes: Axes,
    /// The mode of `axes` that is this problem's first.
    first_mode: usize,
}

/// Factors with everything that one eigendecomposition of each tells about them.
#[derive(Debug, Clone)]
pub(crate) struct Point {
    pub factors: Vec<Matrix>,
    pub objective: f64,
    pub residual: f64,
    pub eigen: Vec<Eigen>,
    pub spectrum: Spectrum,
    /// S_k − W_k, with W_k the mode Gram that the factors expect.
    pub gradient: Vec<Matrix>,
}

impl Problem {
    /// The unpenalised problem for some consecutive modes, whose Grams are divided by `variance`.
    pub fn new(axes: &Axes, first_mode: usize, grams: &[Matrix], variance: f64) -> Result<Self> {
        for (mode, gram) in (first_mode..).zip(grams) {
            check_variances(axes, mode, gram)?;
        }
        let grams = grams.iter().map(|gram| faer::Scale(variance.recip()) * gram).collect_vec();
        let sizes = grams.iter().map(Matrix::nrows).collect_vec();
        let scales = grams
            .iter()
            .map(|gram| linalg::diagonal(gram).iter().map(|v| v.sqrt().recip()).collect())
            .collect();
        let penalties = Arc::new(sizes.iter().map(|&d| Mat::zeros(d, d)).collect());
        Ok(Self { sizes, grams: grams.into(), penalties, scales, axes: axes.clone(), first_mode })
    }

    /// The graphical lasso of one mode's correlations, and that mode's standard deviations.
    pub fn of_correlations(axes: &Axes, mode: usize, gram: &Matrix) -> Result<(Self, Vec<f64>)> {
        check_variances(axes, mode, gram)?;
        let deviations = linalg::diagonal(gram).iter().map(|variance| variance.sqrt()).collect_vec();
        let correlations =
            linalg::scaled(gram, &deviations.iter().map(|deviation| deviation.recip()).collect_vec());
        Ok((Self::new(axes, mode, &[correlations], 1.0)?, deviations))
    }

    /// Fails if an index is constant.
    pub fn check_variances(grams: &crate::Grams) -> Result<()> {
        grams.grams.iter().enumerate().try_for_each(|(mode, gram)| check_variances(&grams.axes, mode, gram))
    }

    pub fn grams(&self) -> &[Matrix] {
        &self.grams
    }

    /// With one penalty per mode.
    pub fn with_rho(&self, rho: &[f64]) -> Self {
        self.with_penalties(|mode, _, _| rho[mode].min(FORBIDDEN))
    }

    pub(super) fn with_penalties(&self, penalty: impl Fn(usize, usize, usize) -> f64) -> Self {
        let of_mode = |(mode, &d): (usize, &usize)| {
            Mat::from_fn(d, d, |i, j| if i == j { 0.0 } else { penalty(mode, i, j) })
        };
        Self { penalties: Arc::new(self.sizes.iter().enumerate().map(of_mode).collect()), ..self.clone() }
    }

    pub fn describe(&self, mode: usize, indices: &[usize]) -> Part {
        self.axes.indices(self.first_mode + mode, indices)
    }

    fn unpenalised(&self, mode: usize) -> bool {
        let penalties = &self.penalties[mode];
        self.sizes[mode] > 1
            && (0..self.sizes[mode]).all(|j| penalties.col_as_slice(j).iter().all(|&rho| rho == 0.0))
    }

    /// Fails if a mode has no penalty and a singular Gram, as the objective then has no minimum.
    pub(super) fn check_bounded(&self) -> Result<()> {
        for mode in (0..self.sizes.len()).filter(|&mode| self.unpenalised(mode)) {
            let mut correlations = linalg::scaled(&self.grams[mode], &self.scales[mode]);
            linalg::shift_diagonal(&mut correlations, -1e-12);
            ensure!(
                linalg::cholesky(correlations).is_some(),
                NoEstimate,
                [
                    "no estimate exists at rho = 0: the indices of ", self.describe(mode, &[]), " are linearly dependent";
                    "set ", Part::setting("rho"), " above 0"
                ]
            );
        }
        Ok(())
    }

    /// The same problem with zeros between the components of |S_k| > R_k.
    ///
    /// The solution has no edges there and meets its optimality conditions there, so it is the same. But now
    /// every iterate is block diagonal too.
    pub(super) fn screened(&self) -> Self {
        let screen = |(gram, penalties): (&Matrix, &Matrix)| {
            let d = gram.nrows();
            let mut block_of = vec![0; d];
            for (block, members) in
                linalg::components(d, |i, j| gram[(i, j)].abs() > penalties[(i, j)]).iter().enumerate()
            {
                members.iter().for_each(|&i| block_of[i] = block);
            }
            Mat::from_fn(d, d, |i, j| if block_of[i] == block_of[j] { gram[(i, j)] } else { 0.0 })
        };
        Self {
            grams: Arc::new(self.grams.iter().zip(self.penalties.iter()).map(screen).collect()),
            ..self.clone()
        }
    }

    /// The best factors that are diagonal where there is a penalty, and share their Gram's eigenvectors where not.
    pub fn start(&self) -> Result<Vec<Matrix>> {
        let basis = |mode: usize| match &self.grams[mode] {
            gram if self.unpenalised(mode) => Eigen::of(gram),
            gram => Ok(Eigen {
                values: linalg::diagonal(gram),
                vectors: Mat::identity(gram.nrows(), gram.nrows()),
            }),
        };
        let bases: Vec<_> = per_mode(&self.sizes, basis).into_iter().try_collect()?;
        let (values, _) = best_eigenvalues(&bases.iter().map(|basis| basis.values.clone()).collect_vec());
        Ok(bases.iter().zip(values).map(|(basis, values)| basis.with_values(&values)).collect())
    }

    /// The least objective of diagonal factors.
    pub fn objective_without_edges(&self) -> f64 {
        // At the minimum the linear term is 1.
        1.0 - best_eigenvalues(&self.grams.iter().map(linalg::diagonal).collect_vec()).1.mean_log()
    }

    /// Evaluates symmetric factors, after adding the multiple of the identity that is best for them.
    ///
    /// That shift costs nothing once the eigenvalues are known. It makes every point positive definite, and
    /// takes the steepest direction out of the problem. It also gives all factors the same least eigenvalue.
    pub fn evaluate(&self, mut factors: Vec<Matrix>) -> Result<Point> {
        let mut eigen: Vec<_> =
            per_mode(&self.sizes, |mode| Eigen::of(&factors[mode])).into_iter().try_collect()?;
        let spectrum =
            Spectrum::of_unit_variance(&eigen.iter().map(|eigen| eigen.values.clone()).collect_vec());
        for (factor, eigen) in factors.iter_mut().zip(&mut eigen) {
            let shift = spectrum.least() / self.sizes.len() as f64 - eigen.least();
            linalg::shift_diagonal(factor, shift);
            eigen.values.iter_mut().for_each(|value| *value += shift);
        }
        let of_mode = |mode: usize| {
            let mut gradient =
                eigen[mode].with_values(&spectrum.marginal(mode).iter().map(|w| -w).collect_vec());
            linalg::add_scaled(1.0, &self.grams[mode], &mut gradient);
            let (cost, residual) = self.measure(mode, &factors[mode], &gradient);
            (gradient, cost, residual)
        };
        let (gradient, costs, residuals): (_, Vec<_>, Vec<_>) =
            per_mode(&self.sizes, of_mode).into_iter().multiunzip();
        let (objective, residual) =
            (costs.iter().sum::<f64>() - spectrum.mean_log(), linalg::greatest(residuals));
        Ok(Point { factors, objective, residual, eigen, spectrum, gradient })
    }

    /// One mode's linear and penalty terms, and the largest entry of its least subgradient on the correlation scale.
    pub(super) fn measure(&self, mode: usize, factor: &Matrix, gradient: &Matrix) -> (f64, f64) {
        let (gram, penalties, scales) = (&self.grams[mode], &self.penalties[mode], &self.scales[mode]);
        let (mut cost, mut residual) = (0.0, 0.0f64);
        for (j, scale) in scales.iter().enumerate() {
            let columns = [factor, gradient, gram, penalties].map(|matrix| &matrix.col_as_slice(j)[j..]);
            let (mut sum, mut largest) = (-0.5 * factor[(j, j)] * gram[(j, j)], 0.0f64);
            for (&x, &g, s, &rho, scale) in
                izip!(columns[0], columns[1], columns[2], columns[3], &scales[j..])
            {
                sum += s * x + rho * x.abs();
                largest = largest.max(least_subgradient(x, g, rho).abs() * scale);
            }
            cost += 2.0 * sum;
            residual = residual.max(largest * scale);
        }
        (cost / scales.len() as f64, if gradient.is_all_finite() { residual } else { f64::INFINITY })
    }

    /// The same point under this problem's penalty, which takes no eigendecomposition.
    pub fn reassess(&self, point: &Point) -> (f64, f64) {
        let measures =
            (0..self.sizes.len()).map(|mode| self.measure(mode, &point.factors[mode], &point.gradient[mode]));
        measures.fold((-point.spectrum.mean_log(), 0.0), |(sum, most), (cost, residual)| {
            (sum + cost, residual.max(most))
        })
    }
}

/// The best eigenvalues for factors with fixed eigenvectors, along which the Grams have these variances.
fn best_eigenvalues(variances: &[Vec<f64>]) -> (Vec<Vec<f64>>, Spectrum) {
    let each = |f: &dyn Fn(f64) -> f64| {
        variances.iter().map(|mode| mode.iter().map(|&s| f(s)).collect()).collect_vec()
    };
    let order = variances.len();
    smooth::eigenvalues(&each(&|s| -s), &vec![0.0; order], each(&|s| (order as f64 * s).recip()))
}

fn check_variances(axes: &Axes, mode: usize, gram: &Matrix) -> Result<()> {
    let constant =
        linalg::diagonal(gram).iter().positions(|&variance| variance < f64::MIN_POSITIVE).collect_vec();
    ensure!(
        constant.is_empty(),
        NoEstimate,
        [
            "no estimate exists: ", axes.indices(mode, &constant), " is constant";
            "leave it out, or use ", Part::Estimator("flip_flop".into()), " with ", Part::setting("shrinkage"), " above 0"
        ]
    );
    Ok(())
}

/// x moved towards zero by `threshold`, and no further.
pub(super) fn soft_threshold(x: f64, threshold: f64) -> f64 {
    x - x.max(-threshold).min(threshold)
}

/// The subgradient of g x + ρ |x| that is nearest zero.
pub(crate) fn least_subgradient(x: f64, g: f64, rho: f64) -> f64 {
    if x == 0.0 { soft_threshold(g, rho) } else { g + rho.copysign(x) }
}
