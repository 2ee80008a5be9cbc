//! Plain p × p computations that share no code with the crate, and data to run them on.

use faer::linalg::solvers::DenseSolveCore;
use faer::{Mat, Scale, Side};
use kronfusion_core::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use serde_json::Value;

/// Samples as the rows of a matrix.
#[derive(Clone)]
pub struct Data {
    pub shape: Shape,
    pub rows: Matrix,
}

pub fn noise(rows: usize, columns: usize, seed: u64) -> Matrix {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    Mat::from_fn(rows, columns, |_, _| random.sample(StandardNormal))
}

pub fn options(method: Method, json: Value) -> Options {
    Options::parse(method, json.as_object().unwrap()).unwrap()
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

pub fn kronecker(factors: &[Matrix]) -> Matrix {
    factors.iter().fold(Mat::identity(1, 1), |whole, factor| whole.kron(factor))
}

/// The matrix that applies `matrix` to one mode.
pub fn lifted(shape: &Shape, mode: usize, matrix: &Matrix) -> Matrix {
    let factor = |(k, &d): (usize, &usize)| if k == mode { matrix.clone() } else { Mat::identity(d, d) };
    kronecker(&shape.sizes().iter().enumerate().map(factor).collect::<Vec<_>>())
}

pub fn precision(model: &Model) -> Matrix {
    let terms = model
        .dense_factors()
        .into_iter()
        .enumerate()
        .map(|(mode, factor)| lifted(model.shape(), mode, &factor));
    let sum = terms.reduce(|a, b| a + b).unwrap();
    match model.kind() {
        Kind::Product => kronecker(&model.dense_factors()),
        Kind::Sum => sum,
        Kind::Sylvester => &sum * &sum,
    }
}

pub fn inverse(matrix: &Matrix) -> Matrix {
    matrix.partial_piv_lu().inverse()
}

pub fn eigenvalues(matrix: &Matrix) -> Vec<f64> {
    matrix.self_adjoint_eigenvalues(Side::Lower).unwrap()
}

pub fn power(matrix: &Matrix, exponent: f64) -> Matrix {
    let eigen = matrix.self_adjoint_eigen(Side::Lower).unwrap();
    Mat::from_fn(matrix.nrows(), matrix.nrows(), |i, j| eigen.U()[(i, j)] * eigen.S()[j].powf(exponent))
        * eigen.U().transpose()
}

/// The mean of the diagonal blocks of a p × p matrix that belong to one mode.
pub fn partial_trace(shape: &Shape, whole: &Matrix, mode: usize) -> Matrix {
    let (d, stride) = (shape.sizes()[mode], shape.stride(mode));
    let bases = || (0..shape.cells()).filter(move |cell| cell / stride % d == 0);
    Mat::from_fn(d, d, |i, j| {
        bases().map(|base| whole[(base + i * stride, base + j * stride)]).sum::<f64>()
            / shape.fibres(mode) as f64
    })
}

pub fn distance(a: &Matrix, b: &Matrix) -> f64 {
    (a - b).norm_l2() / b.norm_l2().max(f64::MIN_POSITIVE)
}

impl Data {
    /// A sum of `terms` tensor normals with random factors, around random cell means.
    pub fn new(sizes: &[usize], n: usize, terms: u64, seed: u64) -> Self {
        let shape = Shape::new(sizes.iter().copied()).unwrap();
        let mean = noise(1, shape.cells(), seed);
        let mut data = Self { rows: Mat::from_fn(n, shape.cells(), |_, cell| mean[(0, cell)]), shape };
        for seed in (0..terms).map(|term| 100 * seed + 10 * term + 1) {
            let mut term = Self { rows: noise(n, data.shape.cells(), seed), shape: data.shape.clone() };
            for (mode, &d) in sizes.iter().enumerate() {
                term = term.times(
                    mode,
                    &(Mat::<f64>::identity(d, d)
                        + Scale(0.6 / (d as f64).sqrt()) * noise(d, d, seed + 1 + mode as u64)),
                );
            }
            data.rows += term.rows;
        }
        data
    }

    pub fn drawn(model: &Model, n: usize, seed: u64) -> Self {
        let values = model.sample(&(0..n as u64).map(|i| seed << 32 | i).collect::<Vec<_>>()).unwrap();
        Self {
            shape: model.shape().clone(),
            rows: faer::MatRef::from_row_major_slice(&values, n, model.shape().cells()).to_owned(),
        }
    }

    /// Multiplies the fibres of one mode.
    pub fn times(&self, mode: usize, matrix: &Matrix) -> Self {
        let (d, stride) = (self.shape.sizes()[mode], self.shape.stride(mode));
        self.map(|row, cell, _| {
            let index = cell / stride % d;
            (0..d).map(|j| matrix[(index, j)] * self.rows[(row, cell - index * stride + j * stride)]).sum()
        })
    }

    /// `change(row, cell, value)` of every value.
    pub fn map(&self, change: impl Fn(usize, usize, f64) -> f64) -> Self {
        let rows = Mat::from_fn(self.rows.nrows(), self.rows.ncols(), |row, cell| {
            change(row, cell, self.rows[(row, cell)])
        });
        Self { shape: self.shape.clone(), rows }
    }

    fn values(&self) -> impl Iterator<Item = f64> {
        self.rows.row_iter().flat_map(|row| row.iter().copied())
    }

    pub fn samples(&self) -> Samples {
        Samples::new(self.shape.clone(), self.values().collect()).unwrap()
    }

    pub fn samples_f32(&self) -> Samples {
        Samples::new(self.shape.clone(), self.values().map(|value| value as f32).collect()).unwrap()
    }

    pub fn grams(&self, centring: Option<Centring>) -> Grams {
        let mut accumulator = GramAccumulator::new(self.shape.clone().into(), centring).unwrap();
        accumulator.push(&self.samples()).unwrap();
        accumulator.finish().unwrap().unwrap()
    }

    pub fn centred(&self, centring: &Centring) -> Self {
        let modes = match centring {
            Centring::Zero => return self.clone(),
            Centring::Cell => (0..self.shape.order()).collect(),
            Centring::Grand => Vec::new(),
            Centring::Modes(modes) => modes.clone(),
        };
        let class = |cell: usize| {
            self.shape.indices(cell).enumerate().filter(|(mode, _)| modes.contains(mode)).collect::<Vec<_>>()
        };
        let mut classes = std::collections::HashMap::<_, Vec<f64>>::new();
        (0..self.shape.cells())
            .for_each(|cell| classes.entry(class(cell)).or_default().extend(self.rows.col(cell).iter()));
        // Differences from one member are exact, however large the mean.
        let centres: Vec<_> = (0..self.shape.cells())
            .map(|cell| &classes[&class(cell)])
            .map(|members| {
                (members[0], members.iter().map(|x| x - members[0]).sum::<f64>() / members.len() as f64)
            })
            .collect();
        self.map(|_, cell, value| value - centres[cell].0 - centres[cell].1)
    }

    pub fn scatter(&self, centring: &Centring) -> Matrix {
        let centred = self.centred(centring).rows;
        Scale(1.0 / centred.nrows() as f64) * (centred.transpose() * &centred)
    }

    /// The flip-flop residual of a model, from samples that are whitened one mode at a time.
    pub fn product_residual(&self, fit: &Fit) -> f64 {
        let mut white = self.centred(fit.centring.as_ref().unwrap());
        for (mode, factor) in fit.model().unwrap().dense_factors().iter().enumerate() {
            white = white.times(mode, &factor.llt(Side::Lower).unwrap().L().transpose().to_owned());
        }
        worst_trace(&self.shape, &white.scatter(&Centring::Zero))
    }
}

/// max_k ‖G_k − I‖_F / √d_k of a whitened scatter.
pub fn worst_trace(shape: &Shape, white: &Matrix) -> f64 {
    let residual =
        |(mode, &d): (usize, &usize)| distance(&partial_trace(shape, white, mode), &Mat::identity(d, d));
    shape.sizes().iter().enumerate().map(residual).fold(0.0, worst)
}

/// The largest entry of the least subgradient of one mode, on the correlation scale.
pub fn lasso_residual(factor: &Matrix, gram: &Matrix, expected: &Matrix, rho: f64) -> f64 {
    let entry = |i: usize, j: usize| {
        let (gradient, rho) = (gram[(i, j)] - expected[(i, j)], if i == j { 0.0 } else { rho });
        let least = if factor[(i, j)] == 0.0 {
            (gradient.abs() - rho).max(0.0)
        } else {
            gradient + rho * factor[(i, j)].signum()
        };
        least / (gram[(i, i)] * gram[(j, j)]).sqrt()
    };
    Mat::from_fn(gram.nrows(), gram.nrows(), entry).norm_max()
}

/// The larger of two, where `f64::max` would hide a NaN.
pub fn worst(a: f64, b: f64) -> f64 {
    assert!(!a.is_nan() && !b.is_nan());
    a.max(b)
}
