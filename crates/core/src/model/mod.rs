//! Gaussian models whose precision is a Kronecker product or a Kronecker sum.

mod distance;
mod edges;
mod score;

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

pub use distance::Norm;
pub use edges::Edge;
use itertools::Itertools;

use crate::linalg::{self, Eigen, Matrix};
use crate::spectrum::Spectrum;
use crate::whitener::{self, Whitener};
use crate::{Axes, Centring, Error, Result, Shape, ensure, kernel};

/// How a model's factors make up its precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Θ_1 ⊗ … ⊗ Θ_L, scaled so that det(Θ_k)^(1/d_k) is the same for all k.
    Product,
    /// Ψ_1 ⊕ … ⊕ Ψ_L, shifted so that all Ψ_k have the same smallest eigenvalue.
    Sum,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Product => "product",
            Self::Sum => "sum",
        })
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Product, Self::Sum].into_iter().find(|kind| kind.to_string() == text);
        found.ok_or_else(|| Error::Input(format!("kind is 'product' or 'sum', not '{text}'")))
    }
}

/// A Gaussian distribution of tensors. Factorisations are made when first needed, and kept.
#[derive(Debug, Clone)]
pub struct Model {
    kind: Kind,
    axes: Axes,
    mean: Vec<f64>,
    centring: Option<Centring>,
    factors: Vec<Matrix>,
    whitener: OnceLock<Result<Arc<Whitener>>>,
    eigen: OnceLock<Result<Vec<Eigen>>>,
    peak: OnceLock<Result<f64>>,
}

impl Model {
    /// A model with exactly these factors, and a mean of one value or one per cell.
    pub fn new(kind: Kind, axes: Axes, mean: Vec<f64>, factors: Vec<Matrix>) -> Result<Self> {
        let shape = axes.shape();
        let fits = factors.iter().map(Matrix::shape).eq(shape.sizes().iter().map(|&d| (d, d)));
        ensure!(fits, Input, "precision does not fit shape {shape}");
        let values = mean.len();
        ensure!(
            values == 1 || values == shape.cells(),
            Input,
            "mean has {values} values, but the shape is {shape}"
        );
        ensure!(kernel::all_finite(&mean), Input, "the mean has a NaN or an infinity");
        for (mode, factor) in factors.iter().enumerate() {
            let sound = factor.is_all_finite() && linalg::is_symmetric(factor);
            if !(sound && linalg::least(&linalg::diagonal(factor)) > 0.0) {
                return Err(not_positive_definite(&axes, mode));
            }
        }
        Ok(Self {
            kind,
            axes,
            mean,
            centring: None,
            factors,
            whitener: OnceLock::new(),
            eigen: OnceLock::new(),
            peak: OnceLock::new(),
        })
    }

    /// A zero-mean model from symmetric positive definite factors, normalised as [`Kind`] says.
    pub fn from_factors(kind: Kind, factors: Vec<Matrix>) -> Result<Self> {
        for (mode, factor) in (1..).zip(&factors) {
            let (rows, columns) = factor.shape();
            ensure!(rows == columns, Input, "the factor of mode {mode} is {rows}x{columns}, not square");
        }
        let axes = Axes::from(Shape::new(factors.iter().map(Matrix::nrows))?);
        let given = Self::new(kind, axes.clone(), vec![0.0], factors)?;
        let roots = given.roots()?;
        let mut factors = given.factors.clone();
        factors.iter_mut().for_each(|factor| linalg::mirror(factor.as_mut()));
        match kind {
            Kind::Product => balance(&mut factors, roots.roots(), 1.0),
            Kind::Sum => {
                let least = given.eigen()?.iter().map(Eigen::least).collect_vec();
                let common = linalg::mean(&least);
                factors
                    .iter_mut()
                    .zip(least)
                    .for_each(|(factor, own)| linalg::shift_diagonal(factor, common - own));
            }
        }
        Self::new(kind, axes, vec![0.0], factors)
    }

    /// A product model rescaled so that its cells have this mean variance, and normalised.
    pub(crate) fn with_variance(self, variance: f64) -> Result<Self> {
        let mut factors = self.factors.clone();
        balance(
            &mut factors,
            self.roots()?.roots(),
            linalg::mean_diagonal(&self.mode_covariance(0)?) / variance,
        );
        Self::new(self.kind, self.axes, self.mean, factors)
    }

    /// Product or sum.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The shape, with any names and labels.
    pub fn axes(&self) -> &Axes {
        &self.axes
    }

    /// The shape of a sample.
    pub fn shape(&self) -> &Shape {
        self.axes.shape()
    }

    /// One value, or one per cell.
    pub fn mean(&self) -> &[f64] {
        &self.mean
    }

    /// Records the structure of mean that the model was fitted with.
    pub fn with_centring(self, centring: Option<Centring>) -> Self {
        Self { centring, ..self }
    }

    /// The structure of mean that the model was fitted with.
    pub fn centring(&self) -> Option<&Centring> {
        self.centring.as_ref()
    }

    /// The precision factor of each mode.
    pub fn factors(&self) -> &[Matrix] {
        &self.factors
    }

    /// The whitener of a product model.
    pub fn whitener(&self) -> Result<Arc<Whitener>> {
        ensure!(
            self.kind == Kind::Product,
            Input,
            "this needs a product model, such as flip_flop gives, not a sum model"
        );
        self.roots().cloned()
    }

    /// The triangular root of each factor.
    fn roots(&self) -> Result<&Arc<Whitener>> {
        let root =
            |(mode, factor)| whitener::root(factor).ok_or_else(|| not_positive_definite(&self.axes, mode));
        let make = || {
            Ok(Arc::new(Whitener::new(
                self.shape(),
                self.factors.iter().enumerate().map(root).try_collect()?,
            )))
        };
        self.whitener.get_or_init(make).as_ref().map_err(Error::clone)
    }

    fn eigen(&self) -> Result<&[Eigen]> {
        let decompose = |mode: usize| {
            let eigen = Eigen::of(&self.factors[mode])?;
            if eigen.least() > 0.0 { Ok(eigen) } else { Err(not_positive_definite(&self.axes, mode)) }
        };
        let make = || linalg::per_mode(self.shape().sizes(), decompose).into_iter().collect();
        self.eigen.get_or_init(make).as_deref().map_err(Error::clone)
    }

    fn eigenvalues(&self) -> Result<Vec<Vec<f64>>> {
        Ok(self.eigen()?.iter().map(|eigen| eigen.values.clone()).collect())
    }

    /// The mode Gram S_k that samples of the model have on average.
    pub fn mode_covariance(&self, mode: usize) -> Result<Matrix> {
        self.shape().mode(mode as i64 + 1)?;
        if self.kind == Kind::Sum {
            return Ok(self.eigen()?[mode].with_values(&Spectrum::new(&self.eigenvalues()?).marginal(mode)));
        }
        let mut inverses = self.roots()?.roots().iter().map(linalg::invert_lower).collect_vec();
        let own = inverses.remove(mode);
        let others: f64 = inverses.iter().map(|b| b.squared_norm_l2() / b.nrows() as f64).product();
        Ok(faer::Scale(others) * linalg::symmetric_product(own.as_ref(), own.transpose()))
    }

    /// The factors of a product model's covariance. That of a sum model has none, so it gives its mode covariances.
    pub fn covariance_factors(&self) -> Result<Vec<Matrix>> {
        if self.kind == Kind::Sum {
            return (0..self.shape().order()).map(|mode| self.mode_covariance(mode)).collect();
        }
        let inverses = self.roots()?.roots().iter().map(linalg::invert_lower);
        Ok(inverses.map(|b| linalg::symmetric_product(b.as_ref(), b.transpose())).collect())
    }

    /// log det Ω / p.
    fn mean_log_eigenvalue(&self) -> Result<f64> {
        Ok(match self.kind {
            Kind::Product => self.roots()?.roots().iter().map(log_scale).sum(),
            Kind::Sum => Spectrum::new(&self.eigenvalues()?).mean_log(),
        })
    }
}

fn not_positive_definite(axes: &Axes, mode: usize) -> Error {
    Error::Input(format!("the factor of {} is not symmetric positive definite", axes.describe_mode(mode)))
}

/// log det(Aᵀ A) / d.
pub(crate) fn log_scale(root: &Matrix) -> f64 {
    2.0 * linalg::log_det_lower(root) / root.nrows() as f64
}

/// Multiplies the product of the factors by `scale`, and gives them all the same det(Θ_k)^(1/d_k).
pub(crate) fn balance(factors: &mut [Matrix], roots: &[Matrix], scale: f64) {
    let logs = roots.iter().map(log_scale).collect_vec();
    let common = linalg::mean(&logs) + scale.ln() / logs.len() as f64;
    factors.iter_mut().zip(logs).for_each(|(factor, own)| *factor *= faer::Scale((common - own).exp()));
}
