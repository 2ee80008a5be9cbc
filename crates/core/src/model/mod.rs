//! Gaussian and t models whose precision is a Kronecker product, a Kronecker sum or the square of one.

mod crossed;
mod distance;
mod edges;
mod factor;
mod gaps;
mod rank;
mod score;
pub(crate) mod spectrum;
pub(crate) mod whitener;

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

pub(crate) use crossed::Crossed;
pub use distance::Norm;
pub use edges::Edge;
pub use factor::Factor;
pub(crate) use gaps::{Completed, Spread};
use itertools::Itertools;
pub use score::Score;
pub(crate) use score::standard_log_density;
use serde::{Deserialize, Serialize};
use spectrum::Spectrum;
pub(crate) use whitener::Whitener;

use crate::linalg::{self, Eigen, Matrix};
use crate::{Axes, Centring, Error, Result, Shape, Transform, bail, ensure, kernel, message, wire};

/// How a model's factors make up its precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    /// Θ_1 ⊗ … ⊗ Θ_L, scaled so that det(Θ_k)^(1/d_k) is the same for all k.
    Product,
    /// Ψ_1 ⊕ … ⊕ Ψ_L, shifted so that all Ψ_k have the same smallest eigenvalue.
    Sum,
    /// The square of such a sum, with its factors shifted in the same way.
    Sylvester,
}

impl Kind {
    /// The power of the Kronecker sum that is the precision, unless that is a product.
    pub(crate) fn power(self) -> i32 {
        if self == Self::Sylvester { 2 } else { 1 }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Product => "product",
            Self::Sum => "sum",
            Self::Sylvester => "sylvester",
        })
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "product" => Ok(Self::Product),
            "sum" => Ok(Self::Sum),
            "sylvester" => Ok(Self::Sylvester),
            _ => bail!(Input, "kind is 'product', 'sum' or 'sylvester', not '{text}'"),
        }
    }
}

/// A distribution of tensors. Factorisations are made when first needed, and kept.
#[derive(Debug, Clone)]
pub struct Model {
    kind: Kind,
    axes: Axes,
    mean: Vec<f64>,
    centring: Option<Centring>,
    factors: Vec<Factor>,
    tails: Option<f64>,
    transform: Option<Arc<Transform>>,
    takes_gaps: bool,
    whitener: OnceLock<Result<Arc<Whitener>>>,
    eigen: OnceLock<Result<Vec<Eigen>>>,
    volume: OnceLock<Result<f64>>,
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
        let checked = |(mode, factor)| Factor::new(factor).ok_or_else(|| not_positive_definite(&axes, mode));
        let factors = factors.into_iter().enumerate().map(checked).try_collect()?;
        Ok(Self {
            kind,
            axes,
            mean,
            centring: None,
            factors,
            whitener: OnceLock::new(),
            eigen: OnceLock::new(),
            volume: OnceLock::new(),
            tails: None,
            transform: None,
            takes_gaps: false,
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
        given.normalised()
    }

    /// The same precision, with its factors as [`Kind`] says.
    pub(crate) fn normalised(self) -> Result<Self> {
        let (roots, mut factors, eigen) = (self.roots()?, self.dense_factors(), OnceLock::new());
        factors.iter_mut().for_each(|factor| linalg::mirror(factor.as_mut()));
        match self.kind {
            Kind::Product => balance(&mut factors, roots.roots(), 1.0),
            Kind::Sum | Kind::Sylvester => {
                let mut shifted = self.eigen()?.to_vec();
                let common = linalg::mean(&shifted.iter().map(Eigen::least).collect_vec());
                for (factor, eigen) in factors.iter_mut().zip(&mut shifted) {
                    let shift = common - eigen.least();
                    linalg::shift_diagonal(factor, shift);
                    eigen.values.iter_mut().for_each(|value| *value += shift);
                }
                eigen.get_or_init(|| Ok(shifted));
            }
        }
        Ok(Self { eigen, ..Self::new(self.kind, self.axes, self.mean, factors)? })
    }

    /// A product model rescaled so that its cells have this mean variance, and normalised.
    pub(crate) fn with_variance(self, variance: f64) -> Result<Self> {
        let mut factors = self.dense_factors();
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

    /// The same model about another mean of as many values.
    pub(crate) fn moved_to(self, mean: Vec<f64>) -> Self {
        Self { mean, ..self }
    }

    /// The mean variance of a product model's cells.
    pub(crate) fn variance(&self) -> Result<f64> {
        Ok(self.covariance_roots()?.iter().map(|root| root.squared_norm_l2() / root.nrows() as f64).product())
    }

    /// Records the structure of mean that the model was fitted with.
    pub fn with_centring(self, centring: Option<Centring>) -> Self {
        Self { centring, ..self }
    }

    /// The structure of mean that the model was fitted with.
    pub fn centring(&self) -> Option<&Centring> {
        self.centring.as_ref()
    }

    /// The same model as a t with ν degrees of freedom, or as a Gaussian. Its factors are then those of the t's scale.
    pub fn with_tails(self, tails: Option<f64>) -> Result<Self> {
        ensure!(tails.is_none_or(|nu| nu.is_finite() && nu > 0.0), Input, "tails is not a number above 0");
        Ok(Self { tails, ..self })
    }

    /// ν, or `None` for a Gaussian.
    pub fn tails(&self) -> Option<f64> {
        self.tails
    }

    /// The same mean and factors, as those of samples that have been transformed.
    pub fn with_transform(self, transform: Option<Arc<Transform>>) -> Result<Self> {
        transform.iter().try_for_each(|transform| transform.check(self.shape()))?;
        Ok(Self { transform, volume: OnceLock::new(), ..self })
    }

    /// What is done to samples before the mean and the factors apply.
    pub fn transform(&self) -> Option<&Transform> {
        self.transform.as_deref()
    }

    /// Records whether the model was fitted with `missing: 'em'`.
    pub fn taking_gaps(self, takes_gaps: bool) -> Self {
        Self { takes_gaps, ..self }
    }

    /// Whether it was. Such a model scores incomplete samples without being asked to.
    pub fn takes_gaps(&self) -> bool {
        self.takes_gaps
    }

    /// The precision factor of each mode.
    pub fn factors(&self) -> &[Factor] {
        &self.factors
    }

    /// A copy of each factor as a matrix.
    pub fn dense_factors(&self) -> Vec<Matrix> {
        self.factors.iter().map(|factor| factor.dense().into_owned()).collect()
    }

    /// About the bytes that the model holds once it has been applied to samples.
    pub fn bytes(&self) -> usize {
        /// A factor, its root and the kernels' copy of that; and a label for each index.
        const COPIES: usize = 3;
        const LABEL: usize = 48;
        /// The headers of all these, and the padding of small matrices.
        const OVERHEAD: usize = 1024;
        let of_mode = |&d: &usize| COPIES * size_of::<f64>() * d * d + LABEL * d + OVERHEAD;
        self.shape().sizes().iter().map(of_mode).sum::<usize>()
            + size_of_val(&self.mean[..])
            + self.transform().map_or(0, Transform::bytes)
    }

    /// The same model with its modes and indices in the order of `axes`, which must have the same labels.
    pub fn aligned_to(&self, axes: &Axes) -> Result<Cow<'_, Self>> {
        axes.alignment_to_model(&self.axes)?;
        let Some(alignment) = self.axes.alignment(axes)? else { return Ok(Cow::Borrowed(self)) };
        let dense = self.factors.iter().map(Factor::dense).collect_vec();
        let (mean, factors) = (alignment.cells(&self.mean), alignment.matrices(|mode| &dense[mode]));
        let centring = self.centring.as_ref().map(|centring| centring.aligned(&alignment));
        let ranks = alignment.modes().map(|(mode, _)| self.factors[mode].rank()).collect_vec();
        let transform = self.transform().map(|transform| transform.aligned(&alignment).into());
        let aligned = Self::new(self.kind, axes.clone(), mean, factors)?.with_ranks(&ranks)?;
        Ok(Cow::Owned(Self {
            centring,
            transform,
            tails: self.tails,
            takes_gaps: self.takes_gaps,
            ..aligned
        }))
    }

    /// The model as bytes, for another stage of the same query.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let dense = self.factors.iter().map(Factor::dense).collect_vec();
        let (mean, factors) =
            (wire::Floats(self.mean.clone()), wire::Borrowed(dense.iter().map(AsRef::as_ref).collect()));
        let habits = (&self.centring, self.tails, self.transform(), self.takes_gaps);
        wire::encode(&(self.kind, &self.axes, self.ranks(), mean, factors, habits))
    }

    /// Reads what [`Self::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (
            kind,
            axes,
            ranks,
            wire::Floats(mean),
            wire::Matrices(factors),
            (centring, tails, transform, takes_gaps),
        ) = wire::decode::<(_, _, Vec<usize>, _, _, (_, _, Option<Transform>, _))>(bytes)?;
        let model = Self { centring, takes_gaps, ..Self::new(kind, axes, mean, factors)? };
        model.with_ranks(&ranks)?.with_tails(tails)?.with_transform(transform.map(Arc::new))
    }

    /// The whitener of a product model.
    pub(crate) fn whitener(&self) -> Result<Arc<Whitener>> {
        match self.kind {
            Kind::Product => self.roots().cloned(),
            Kind::Sum | Kind::Sylvester => {
                bail!(Input, "this needs a product model, such as flip_flop gives, not a {} model", self.kind)
            }
        }
    }

    /// The triangular root of each factor.
    pub(crate) fn roots(&self) -> Result<&Arc<Whitener>> {
        let root =
            |(mode, factor)| Factor::root(factor).ok_or_else(|| not_positive_definite(&self.axes, mode));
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
            let eigen = self.factors[mode].eigen()?;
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
        Ok(match self.kind {
            Kind::Sum => self.eigen()?[mode].with_values(&Spectrum::new(&self.eigenvalues()?).marginal(mode)),
            Kind::Sylvester => {
                self.eigen()?[mode].with_values(&Spectrum::new(&self.eigenvalues()?).square_marginal(mode))
            }
            Kind::Product => {
                let mut inverses = self.covariance_roots()?;
                let own = inverses.remove(mode);
                let others: f64 = inverses.iter().map(|b| b.squared_norm_l2() / b.nrows() as f64).product();
                faer::Scale(others) * linalg::symmetric_product(own.as_ref(), own.transpose())
            }
        })
    }

    /// The partial trace of the inverse of a model's Kronecker sum, for each mode.
    pub(crate) fn inverse_traces(&self) -> Result<Vec<Matrix>> {
        let (eigen, spectrum) = (self.eigen()?, Spectrum::new(&self.eigenvalues()?));
        Ok(linalg::per_mode(self.shape().sizes(), |mode| eigen[mode].with_values(&spectrum.marginal(mode))))
    }

    /// The factors of a product model's covariance. That of any other has none, so it gives its mode covariances.
    pub fn covariance_factors(&self) -> Result<Vec<Matrix>> {
        match self.kind {
            Kind::Sum | Kind::Sylvester => {
                (0..self.shape().order()).map(|mode| self.mode_covariance(mode)).collect()
            }
            Kind::Product => {
                let inverses = self.covariance_roots()?.into_iter();
                Ok(inverses.map(|b| linalg::symmetric_product(b.as_ref(), b.transpose())).collect())
            }
        }
    }

    /// log det Ω / p, in the subspace of the model.
    pub(crate) fn mean_log_eigenvalue(&self) -> Result<f64> {
        Ok(match self.kind {
            Kind::Product if self.has_full_rank() => self.roots()?.roots().iter().map(log_scale).sum(),
            Kind::Product => {
                let mean_log = |values: &Vec<f64>| {
                    values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64
                };
                self.eigenvalues()?.iter().map(mean_log).sum()
            }
            kind => f64::from(kind.power()) * Spectrum::new(&self.eigenvalues()?).mean_log(),
        })
    }
}

fn not_positive_definite(axes: &Axes, mode: usize) -> Error {
    Error::Input(message!["the factor of ", axes.mode(mode), " is not symmetric positive definite"])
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
