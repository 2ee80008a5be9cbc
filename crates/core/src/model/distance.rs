//! Distances between models, from their factors alone.

use std::borrow::Cow;
use std::str::FromStr;

use itertools::{Itertools, izip};

use super::{Kind, Model};
use crate::linalg::{self, Eigen, Matrix, greatest, least, mean};
use crate::{Error, Part, Result, Samples, Transform, bail, ensure, grid};

/// A matrix norm.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Norm {
    /// The root of the sum of squared entries.
    Frobenius,
    /// The largest singular value.
    Operator,
}

impl FromStr for Norm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "frobenius" => Ok(Self::Frobenius),
            "operator" => Ok(Self::Operator),
            _ => bail!(Option, "the norm is 'frobenius' or 'operator', not '{text}'"),
        }
    }
}

impl Model {
    /// ‖log λ‖₂ / √2, for the eigenvalues λ of B⁻¹A. Both must be product models.
    pub fn fisher_rao(&self, other: &Self) -> Result<f64> {
        if let Some((a, b)) = self.in_common_subspace(other)? {
            return a.fisher_rao(&b);
        }
        Ok(self.sum_norm(&self.log_ratios(other)?, Norm::Frobenius) / 2f64.sqrt())
    }

    /// max |log λ|, for the eigenvalues λ of B⁻¹A. Both must be product models.
    pub fn thompson(&self, other: &Self) -> Result<f64> {
        if let Some((a, b)) = self.in_common_subspace(other)? {
            return a.thompson(&b);
        }
        Ok(self.sum_norm(&self.log_ratios(other)?, Norm::Operator))
    }

    /// The error of this estimate A of the truth B, as the paper on their kind of model defines it.
    ///
    /// That is ‖I − B^−½ A B^−½‖ for products, and ‖A − B‖ / ‖B‖ for sums.
    pub fn relative_error(&self, truth: &Self, norm: Norm) -> Result<f64> {
        if let Some((a, b)) = self.in_common_subspace(truth)? {
            return a.relative_error(&b, norm);
        }
        let truth = &*self.comparable(truth)?;
        ensure!(
            self.kind == truth.kind,
            Input,
            "a {} model cannot be compared with a {} model",
            self.kind,
            truth.kind
        );
        let logs = match self.kind {
            Kind::Product => self.log_ratios(truth)?,
            Kind::Sum | Kind::Sylvester => {
                let errors = izip!(&self.factors, &truth.factors)
                    .map(|(a, b)| Eigen::of(&(&*a.dense() - &*b.dense())));
                let errors: Vec<_> = errors.map_ok(|error| error.values).try_collect()?;
                return Ok(self.sum_norm(&errors, norm) / self.sum_norm(&truth.eigenvalues()?, norm));
            }
        };
        if norm == Norm::Operator {
            return Ok(greatest(extremes(&logs).map(|log| log.exp_m1().abs())));
        }
        // The mean square of λ − 1 is its variance plus its squared mean, and neither needs a cancellation.
        let (mut log_mean, mut log_spread) = (0.0, 0.0);
        for logs in &logs {
            let ratios = logs.iter().map(|log| log.exp()).collect_vec();
            log_mean += mean(&ratios).ln();
            log_spread += (variance(&ratios) / mean(&ratios).powi(2)).ln_1p();
        }
        let mean_square = (2.0 * log_mean).exp() * log_spread.exp_m1() + log_mean.exp_m1().powi(2);
        Ok((self.shape().cells() as f64 * mean_square).sqrt())
    }

    /// KL(self ‖ other), means included.
    pub fn kl_divergence(&self, other: &Self) -> Result<f64> {
        ensure!(
            self.tails.or(other.tails).is_none(),
            Input,
            ["the divergence of a model with tails has no closed form";
                "compare log-likelihoods of samples from sample_tensor"]
        );
        if let Some((a, b)) = self.in_common_subspace(other)? {
            return a.kl_divergence(&b);
        }
        let other = &*self.comparable(other)?;
        let (shape, p) = (self.shape(), self.shape().cells());
        // tr(Ω_other Σ_self) / p
        let trace = match (self.kind, other.kind) {
            (_, Kind::Sum) => {
                let term = |k: usize| {
                    Ok(linalg::inner(&self.mode_covariance(k)?, &other.factors[k].dense())
                        / shape.sizes()[k] as f64)
                };
                (0..shape.order()).map(term).sum::<Result<f64>>()?
            }
            (Kind::Product, Kind::Product) => {
                other.relative_roots(self)?.iter().map(|b| b.squared_norm_l2() / b.nrows() as f64).product()
            }
            _ => self.trace_in_own_basis(other)?,
        };
        let mut apart = 0.0;
        if self.mean != other.mean {
            let centre = Samples::new(shape.clone(), self.mean.iter().copied().cycle().take(p).collect())?;
            apart = other.quadratic(&centre, crate::kernel::Offset::of(&other.mean))?[0];
        }
        let volume = self.mean_log_eigenvalue()? - other.mean_log_eigenvalue()?;
        Ok((0.5 * (p as f64 * (trace - 1.0 + volume) + apart)).max(0.0))
    }

    /// tr(Ω_other Σ_self) / p for a product or a Sylvester model, in the basis in which Σ_self is diagonal.
    fn trace_in_own_basis(&self, other: &Self) -> Result<f64> {
        let turned = izip!(self.eigen()?, &other.factors)
            .map(|(eigen, factor)| linalg::congruence(eigen.vectors.transpose(), &factor.dense()))
            .collect_vec();
        let combined = |kind: Kind, values: &[Vec<f64>]| match kind {
            Kind::Product => grid::outer(values, 1.0, |a, b| a * b),
            _ => grid::outer(values, 0.0, |a, b| a + b).iter().map(|sum| sum.powi(kind.power())).collect(),
        };
        let diagonals = turned.iter().map(linalg::diagonal).collect_vec();
        let mut weights = combined(other.kind, &diagonals);
        if other.kind == Kind::Sylvester {
            // The square of a sum also has the squares of each factor's entries off its diagonal.
            let rest = |(factor, diagonal): (&Matrix, &Vec<f64>)| {
                izip!(linalg::squared_column_norms(factor), diagonal)
                    .map(|(all, own)| all - own * own)
                    .collect()
            };
            crate::kernel::axpy(
                1.0,
                &combined(Kind::Sum, &izip!(&turned, &diagonals).map(rest).collect_vec()),
                &mut weights,
            );
        }
        Ok(izip!(&weights, combined(self.kind, &self.eigenvalues()?))
            .map(|(weight, value)| weight / value)
            .sum::<f64>()
            / weights.len() as f64)
    }

    /// The other model, with its indices in the order of this one's.
    pub(super) fn comparable<'a>(&self, other: &'a Self) -> Result<Cow<'a, Self>> {
        let [ours, theirs] = [self, other].map(|model| model.transform().map_or("none", Transform::name));
        ensure!(
            ours == theirs,
            Input,
            [format!("models with transform '{ours}' and '{theirs}' are in different units"); "fit both with the same ", Part::setting("transform")]
        );
        match other.axes.alignment(&self.axes) {
            Ok(_) => other.aligned_to(&self.axes),
            Err(Error::ShapesDiffer(_)) => {
                bail!(
                    Input,
                    "models of shape {} and shape {} cannot be compared",
                    self.shape(),
                    other.shape()
                )
            }
            Err(error) => Err(error.map(|message| message.after("the models cannot be compared, as their "))),
        }
    }

    /// A_k B_k⁻¹, for the roots A_k of this model and B_k of the other.
    fn relative_roots(&self, other: &Self) -> Result<Vec<Matrix>> {
        let (ours, theirs) = (self.whitener()?, other.whitener()?);
        let relative = |(a, b): (&Matrix, _)| linalg::product(a.as_ref(), linalg::invert_lower(b).as_ref());
        Ok(ours.roots().iter().zip(theirs.roots()).map(relative).collect())
    }

    /// The logarithms of the eigenvalues of each mode's B_k⁻¹ A_k.
    fn log_ratios(&self, other: &Self) -> Result<Vec<Vec<f64>>> {
        let other = &*self.comparable(other)?;
        let logs = |root: &Matrix| {
            let scale = root.norm_max();
            let values = (faer::Scale(scale.recip()) * root).singular_values();
            let values =
                values.map_err(|_| Error::Input("the models are too far apart to compare".into()))?;
            Ok(values.iter().map(|value| 2.0 * (value * scale).ln()).collect())
        };
        self.relative_roots(other)?.iter().map(logs).collect()
    }

    /// The norm of a Kronecker sum whose factors have these eigenvalues.
    fn sum_norm(&self, values: &[Vec<f64>], norm: Norm) -> f64 {
        if norm == Norm::Operator {
            return greatest(extremes(values).map(f64::abs));
        }
        let (centre, spread): (f64, f64) =
            values.iter().fold((0.0, 0.0), |(a, b), v| (a + mean(v), b + variance(v)));
        (self.shape().cells() as f64 * (centre * centre + spread)).sqrt()
    }
}

/// The least and the greatest sum of one value from each mode.
fn extremes(values: &[Vec<f64>]) -> [f64; 2] {
    [values.iter().map(|v| least(v)).sum(), values.iter().map(|v| greatest(v.iter().copied())).sum()]
}

fn variance(values: &[f64]) -> f64 {
    let centre = mean(values);
    values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / values.len() as f64
}
