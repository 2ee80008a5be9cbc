//! Samples with missing cells: the distribution of those cells given the others.
//!
//! For the missing cells M the conditional covariance is Ω\[M,M\]⁻¹, and each entry of Ω is a product or a sum of the
//! factors' entries. That takes a Cholesky factor of M's size, which samples with the same gaps share. Whole missing
//! slices, such as a bad channel, have closed forms of the size of their mode.

use std::borrow::Cow;

use itertools::{Itertools, izip};

use super::{Crossed, Kind, Model, log_scale};
use crate::kernel::{self, Offset};
use crate::linalg::{self, Eigen, Matrix};
use crate::samples::with_values;
use crate::{Error, Part, Result, Samples, Shape, ensure, grid, message};

/// The most scattered gaps in one sample. So many take 200 MB and a second or two, in every iteration.
const MOST_SCATTERED: usize = 5000;

/// Some samples less a model's mean, with their missing cells at their conditional means.
pub(crate) struct Completed {
    pub values: Vec<f64>,
    /// For each sample, how many cells it has.
    pub observed: Vec<usize>,
    /// For each sample, log det Ω\[M,M\].
    pub log_dets: Vec<f64>,
}

/// The sum of some samples' conditional covariances, as the mode Grams of tensors with that scatter would sum it.
///
/// A product model's Gram of one mode is taken with its other modes whitened.
#[derive(Debug, Clone)]
pub(crate) struct Spread {
    /// H_k, for the Gram H_k + H_kᵀ + `of_model[k]` Θ_k⁻¹.
    halves: Vec<Matrix>,
    of_model: Vec<f64>,
    /// The diagonal of the sum, and that of each Θ_k⁻¹. Both are empty unless they were asked for.
    pub variances: Vec<f64>,
    diagonals: Vec<Vec<f64>>,
    /// What a Sylvester model needs beside the Grams, if that was asked for.
    pub crossed: Option<Crossed>,
}

impl Spread {
    pub fn new(model: &Model, with_variances: bool) -> Result<Self> {
        let (sizes, cells) = (model.shape().sizes(), if with_variances { model.shape().cells() } else { 0 });
        let diagonals = with_variances.then(|| model.covariance_factors()).transpose()?.unwrap_or_default();
        Ok(Self {
            halves: sizes.iter().map(|&d| Matrix::zeros(d, d)).collect(),
            of_model: vec![0.0; sizes.len()],
            variances: vec![0.0; cells],
            crossed: None,
            diagonals: diagonals.iter().map(linalg::diagonal).collect(),
        })
    }

    pub fn has_gaps(&self) -> bool {
        self.halves.iter().any(|half| linalg::mean_diagonal(half) != 0.0)
            || self.of_model.iter().any(|&sum| sum != 0.0)
    }

    /// The Grams, over the fibres of one sample. A product model's are whitened in their own mode too.
    pub fn grams(&self, model: &Model) -> Result<Vec<Matrix>> {
        let of_mode = |(mode, half): (usize, &Matrix)| {
            let mut gram = half + half.transpose();
            if model.kind == Kind::Product {
                gram = linalg::congruence(model.roots()?.roots()[mode].as_ref(), &gram);
                linalg::shift_diagonal(&mut gram, self.of_model[mode]);
            }
            Ok(faer::Scale((model.shape().fibres(mode) as f64).recip()) * gram)
        };
        self.halves.iter().enumerate().map(of_mode).collect()
    }
}

/// The gaps of one sample.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pattern {
    /// For each mode, the indices of which every cell is missing. Empty if no mode has any.
    slices: Vec<Vec<usize>>,
    /// The other missing cells.
    scattered: Vec<usize>,
}

impl Pattern {
    fn of(kind: Kind, shape: &Shape, cells: Vec<usize>) -> Self {
        let whole = |mode: usize| {
            let (d, stride, fibres) = (shape.sizes()[mode], shape.stride(mode), shape.fibres(mode));
            if cells.len() < fibres || kind == Kind::Sylvester {
                return Vec::new();
            }
            let mut counts = vec![0; d];
            cells.iter().for_each(|cell| counts[cell / stride % d] += 1);
            counts.iter().positions(|&count| count == fibres).collect_vec()
        };
        let mut slices = (0..shape.order()).map(whole).collect_vec();
        if kind == Kind::Sum {
            // Only the slices of one mode, with no other gap, leave a Kronecker sum.
            let only =
                (0..shape.order()).find(|&mode| slices[mode].len() * shape.fibres(mode) == cells.len());
            slices
                .iter_mut()
                .enumerate()
                .filter(|(mode, _)| Some(*mode) != only)
                .for_each(|(_, own)| own.clear());
        }
        if slices.iter().all(Vec::is_empty) {
            return Self { slices: Vec::new(), scattered: cells };
        }
        let is_scattered =
            |&cell: &usize| shape.indices(cell).zip(&slices).all(|(i, own)| own.binary_search(&i).is_err());
        Self { scattered: cells.into_iter().filter(is_scattered).collect(), slices }
    }
}

/// The missing indices of one mode of a product model, and how they follow from the others.
struct Regression<'a> {
    mode: usize,
    missing: &'a [usize],
    /// Θ\[M,M\]⁻¹, and the log determinant of Θ\[M,M\].
    covariance: Matrix,
    log_det: f64,
    /// −Θ\[M,M\]⁻¹ Θ\[M,·\].
    weights: Matrix,
}

impl Regression<'_> {
    /// The matrix that keeps the observed indices, and predicts the missing ones from them.
    fn extension(&self) -> Matrix {
        let mut extension = Matrix::identity(self.weights.ncols(), self.weights.ncols());
        for (weights, &i) in self.weights.row_iter().zip(self.missing) {
            extension.row_mut(i).iter_mut().zip(weights.iter()).for_each(|(entry, weight)| *entry += weight);
        }
        extension
    }
}

fn singular() -> Error {
    Error::NoEstimate(
        message!["the model is too ill-conditioned to fill in these gaps"; "fit it with ", Part::set("shrinkage", "auto")],
    )
}

/// The Cholesky factor of a matrix, and its log determinant.
fn factorise(matrix: Matrix) -> Result<(Matrix, f64)> {
    let root = linalg::cholesky(matrix).ok_or_else(singular)?;
    let log_det = 2.0 * linalg::log_det_lower(&root);
    Ok((root, log_det))
}

/// Ω x for whole samples.
fn times_precision(kind: Kind, shape: &Shape, factors: &[Cow<'_, Matrix>], values: &[f64]) -> Vec<f64> {
    if kind == Kind::Product {
        return grid::multiply_modes(
            shape,
            values.to_vec(),
            &factors.iter().map(|factor| (**factor).as_ref()).collect_vec(),
        );
    }
    let once = grid::multiply_sum(shape, values, factors);
    if kind == Kind::Sum { once } else { grid::multiply_sum(shape, &once, factors) }
}

/// The lower triangle of (Ψ_1 ⊕ … ⊕ Ψ_L)² at some cells, given their `indices` in each mode.
fn squared_sum(factors: &[Cow<'_, Matrix>], indices: &[Vec<usize>]) -> Matrix {
    let entry = |a: usize, b: usize| {
        let own = |k: usize| factors[k][(indices[k][a], indices[k][b])];
        let square = |k: usize| {
            kernel::dot(factors[k].col_as_slice(indices[k][a]), factors[k].col_as_slice(indices[k][b]))
        };
        let (modes, mut differing) =
            (0..factors.len(), (0..factors.len()).filter(|&k| indices[k][a] != indices[k][b]));
        match (differing.next(), differing.next(), differing.next()) {
            (None, ..) => {
                modes.clone().map(own).sum::<f64>().powi(2)
                    + modes.map(|k| square(k) - own(k).powi(2)).sum::<f64>()
            }
            (Some(k), None, _) => square(k) + 2.0 * own(k) * modes.filter(|&l| l != k).map(own).sum::<f64>(),
            (Some(k), Some(l), None) => 2.0 * own(k) * own(l),
            _ => 0.0,
        }
    };
    Matrix::from_fn(indices[0].len(), indices[0].len(), |a, b| if a >= b { entry(a, b) } else { 0.0 })
}

/// Each run of `stride` cells that these indices of a mode have in one sample, as a range.
fn runs<'a>(
    shape: &Shape,
    mode: usize,
    indices: &'a [usize],
) -> impl Iterator<Item = std::ops::Range<usize>> + use<'a> {
    let (stride, slab) = (shape.stride(mode), shape.stride(mode) * shape.sizes()[mode]);
    (0..shape.cells())
        .step_by(slab)
        .flat_map(move |start| indices.iter().map(move |i| start + i * stride..start + (i + 1) * stride))
}

/// Samples with the same missing slices, while they are being completed.
struct Completion<'a> {
    model: &'a Model,
    slices: &'a [Vec<usize>],
    done: &'a mut Completed,
    spread: Option<&'a mut Spread>,
}

impl Model {
    /// Completes samples that are in the model's own units, and adds their conditional covariances to `spread`.
    pub(crate) fn complete(&self, samples: &Samples, mut spread: Option<&mut Spread>) -> Result<Completed> {
        let (shape, p, n) = (self.shape(), self.shape().cells(), samples.len());
        let mut done = Completed { values: vec![0.0; n * p], observed: vec![p; n], log_dets: vec![0.0; n] };
        with_values!(samples, |values| kernel::centre(values, Offset::of(&self.mean), &mut done.values));
        if kernel::all_finite(&done.values) {
            return Ok(done);
        }
        ensure!(
            self.has_full_rank(),
            Input,
            ["a model of lower rank cannot fill in gaps"; "fit it with ", Part::set("shrinkage", "auto"), ", or use ", Part::Estimator("tlasso".into())]
        );
        let mut patterns = Vec::new();
        for (row, sample) in done.values.chunks_mut(p).enumerate() {
            let cells = sample.iter().positions(|x| x.is_nan()).collect_vec();
            cells.iter().for_each(|&cell| sample[cell] = 0.0);
            done.observed[row] -= cells.len();
            patterns.extend((!cells.is_empty()).then(|| (Pattern::of(self.kind, shape, cells), row)));
        }
        patterns.sort_unstable();
        for alike in patterns.chunk_by(|a, b| a.0.slices == b.0.slices) {
            let (slices, spread) = (&alike[0].0.slices[..], spread.as_deref_mut());
            let mut completion = Completion { model: self, slices, done: &mut done, spread };
            match slices.iter().position(|own| !own.is_empty()) {
                Some(mode) if self.kind == Kind::Sum => completion.slices_of_a_sum(mode, alike)?,
                _ => completion.run(alike)?,
            }
        }
        Ok(done)
    }
}

impl<'a> Completion<'a> {
    fn sample(&mut self, row: usize) -> &mut [f64] {
        let p = self.model.shape().cells();
        &mut self.done.values[row * p..][..p]
    }

    fn gather(&mut self, rows: impl Iterator<Item = usize>) -> Vec<f64> {
        let mut values = Vec::new();
        rows.for_each(|row| values.extend_from_slice(self.sample(row)));
        values
    }

    /// Without its missing slices a product model is still one. Its scattered gaps are filled in first, and then the slices.
    fn run(&mut self, samples: &[(Pattern, usize)]) -> Result<()> {
        let (model, shape) = (self.model, self.model.shape());
        let (mut factors, mut regressions) =
            (model.factors.iter().map(super::Factor::dense).collect_vec(), Vec::new());
        let gappy = samples.iter().filter(|(pattern, _)| !pattern.scattered.is_empty()).collect_vec();
        for (mode, missing) in self.slices.iter().enumerate().filter(|(_, missing)| !missing.is_empty()) {
            let rows =
                Matrix::from_fn(missing.len(), shape.sizes()[mode], |a, i| -factors[mode][(i, missing[a])]);
            let (root, log_det) = factorise(linalg::submatrix(&factors[mode], missing))?;
            let covariance = linalg::invert_cholesky(&root);
            let weights = linalg::product(covariance.as_ref(), rows.as_ref());
            if !gappy.is_empty() {
                *factors[mode].to_mut() -= linalg::symmetric_product(rows.transpose(), weights.as_ref());
            }
            regressions.push(Regression { mode, missing, covariance, log_det, weights });
        }
        if !gappy.is_empty() {
            let pulls =
                times_precision(model.kind, shape, &factors, &self.gather(gappy.iter().map(|(_, row)| *row)));
            let all = gappy
                .iter()
                .zip(pulls.chunks(shape.cells()))
                .map(|((pattern, row), pull)| (&pattern.scattered[..], *row, pull));
            for alike in all.collect_vec().chunk_by(|a, b| a.0 == b.0) {
                self.scattered(&factors, &regressions, alike)?;
            }
        }
        if regressions.is_empty() { Ok(()) } else { self.slices_of_a_product(&regressions, samples) }
    }

    /// Fills in the cells that some samples lack. Each comes with its row, and with Ω x for its zero-filled cells x.
    fn scattered(
        &mut self,
        factors: &[Cow<'_, Matrix>],
        slices: &[Regression<'_>],
        samples: &[(&[usize], usize, &[f64])],
    ) -> Result<()> {
        let (kind, shape, cells) = (self.model.kind, self.model.shape(), samples[0].0);
        ensure!(
            cells.len() <= MOST_SCATTERED,
            Input,
            [format!(
                "a sample has {} scattered missing cells, and the limit is {MOST_SCATTERED}",
                cells.len()
            ); "filter such samples out, or use smaller samples"]
        );
        let (m, modes) = (cells.len(), 0..shape.order());
        let indices = modes
            .clone()
            .map(|k| cells.iter().map(|cell| cell / shape.stride(k) % shape.sizes()[k]).collect_vec())
            .collect_vec();
        // Multiplies a column, from its diagonal down, by what the modes other than k contribute to Ω there.
        let weigh = |column: &mut [f64], b: usize, k: usize| {
            for l in modes.clone().filter(|&l| l != k) {
                let (own, entries) = (indices[l][b], column.iter_mut().zip(&indices[l][b..]));
                let factor = factors[l].col_as_slice(own);
                match kind {
                    Kind::Product => entries.for_each(|(entry, &i)| *entry *= factor[i]),
                    Kind::Sum | Kind::Sylvester => {
                        entries.for_each(|(entry, &i)| *entry *= f64::from(i == own))
                    }
                }
            }
        };
        let (mut precision, mut column) = (Matrix::zeros(m, m), Vec::with_capacity(m));
        let terms = match kind {
            Kind::Product => 1,
            Kind::Sum => shape.order(),
            Kind::Sylvester => 0,
        };
        for (b, k) in (0..m).cartesian_product(0..terms) {
            let factor = factors[k].col_as_slice(indices[k][b]);
            column.clear();
            column.extend(indices[k][b..].iter().map(|&i| factor[i]));
            weigh(&mut column, b, k);
            izip!(&mut precision.col_as_slice_mut(b)[b..], &column).for_each(|(entry, term)| *entry += term);
        }
        if kind == Kind::Sylvester {
            precision = squared_sum(factors, &indices);
        }
        let (root, log_det) = factorise(precision)?;
        for &(_, row, pull) in samples {
            let mut filled = cells.iter().map(|&cell| -pull[cell]).collect_vec();
            linalg::solve_cholesky(&root, &mut filled);
            let sample = self.sample(row);
            cells.iter().zip(filled).for_each(|(&cell, value)| sample[cell] = value);
            self.done.log_dets[row] = log_det;
        }
        let (Some(spread), count) = (&mut self.spread, samples.len() as f64) else { return Ok(()) };
        if let Some(crossed) = &mut spread.crossed {
            crossed.add_scatter(cells, &linalg::invert_lower(&root), count);
        }
        let (covariance, mut extensions) = (linalg::invert_cholesky(&root), vec![None; shape.order()]);
        slices.iter().for_each(|slices| extensions[slices.mode] = Some(slices.extension()));
        for (k, (half, extension)) in spread.halves.iter_mut().zip(&extensions).enumerate() {
            let mut own =
                extension.as_ref().map(|extension| Matrix::zeros(extension.nrows(), extension.nrows()));
            for b in 0..m {
                column.clear();
                column.extend_from_slice(&covariance.col_as_slice(b)[b..]);
                column[0] /= 2.0;
                weigh(&mut column, b, k);
                let sums = own.as_mut().unwrap_or(half).col_as_slice_mut(indices[k][b]);
                column.iter().zip(&indices[k][b..]).for_each(|(entry, &i)| sums[i] += count * entry);
            }
            if let Some((own, extension)) = own.zip(extension.as_ref()) {
                *half += extension * own * extension.transpose();
            }
        }
        if spread.variances.is_empty() {
            return Ok(());
        }
        cells.iter().enumerate().for_each(|(a, &cell)| spread.variances[cell] += count * covariance[(a, a)]);
        // A cell of a missing slice is predicted from these, and so shares in their variance.
        for cell in
            slices.iter().flat_map(|slices| runs(shape, slices.mode, slices.missing)).flatten().unique()
        {
            let weight = |a: usize| {
                let of_mode = |(k, i): (usize, usize)| {
                    extensions[k]
                        .as_ref()
                        .map_or(f64::from(i == indices[k][a]), |extension| extension[(i, indices[k][a])])
                };
                shape.indices(cell).enumerate().map(of_mode).product::<f64>()
            };
            let weights = (0..m).map(|a| (a, weight(a))).filter(|(_, weight)| *weight != 0.0).collect_vec();
            let terms = weights
                .iter()
                .cartesian_product(&weights)
                .map(|(&(a, x), &(b, y))| x * y * covariance[(a, b)]);
            spread.variances[cell] += count * terms.sum::<f64>();
        }
        Ok(())
    }

    /// The covariance that is left is ⊗ Σ_k − ⊗ (Σ_k − E_k), for E_k = Θ_k\[M,M\]⁻¹ on the missing indices.
    fn slices_of_a_product(
        &mut self,
        regressions: &[Regression<'_>],
        samples: &[(Pattern, usize)],
    ) -> Result<()> {
        let (shape, count) = (self.model.shape(), samples.len() as f64);
        let kept =
            izip!(shape.sizes(), self.slices).map(|(d, missing)| (d - missing.len()) as f64).collect_vec();
        let kept_fibres = |k: usize| (0..kept.len()).filter(|&l| l != k).map(|l| kept[l]).product::<f64>();
        let lost_fibres = |k: usize| shape.fibres(k) as f64 - kept_fibres(k);
        let roots = self.model.roots()?.roots().iter().enumerate();
        let log_det =
            roots.map(|(k, root)| lost_fibres(k) * log_scale(root) * root.nrows() as f64).sum::<f64>()
                + regressions.iter().map(|slices| kept_fibres(slices.mode) * slices.log_det).sum::<f64>();
        for &(_, row) in samples {
            let sample = self.sample(row);
            for Regression { mode, missing, weights, .. } in regressions {
                let predicted = grid::multiply_mode(sample, weights.as_ref(), shape.stride(*mode));
                for (run, values) in runs(shape, *mode, missing).zip(predicted.chunks(shape.stride(*mode))) {
                    sample[run].iter_mut().zip(values).for_each(|(cell, value)| *cell += value);
                }
            }
            self.done.log_dets[row] += log_det;
        }
        let Some(spread) = &mut self.spread else { return Ok(()) };
        spread.of_model.iter_mut().enumerate().for_each(|(k, sum)| *sum += count * lost_fibres(k));
        let mut explained = spread.diagonals.clone();
        for Regression { mode, missing, covariance, .. } in regressions {
            for ((a, &i), (b, &j)) in missing.iter().enumerate().cartesian_product(missing.iter().enumerate())
            {
                spread.halves[*mode][(i, j)] += count * kept_fibres(*mode) * covariance[(a, b)] / 2.0;
            }
            if let Some(explained) = explained.get_mut(*mode) {
                missing.iter().enumerate().for_each(|(a, &i)| explained[i] -= covariance[(a, a)]);
            }
        }
        for (diagonals, sign) in [(&spread.diagonals, 1.0), (&explained, -1.0)] {
            kernel::axpy(sign * count, &grid::outer(diagonals, 1.0, |a, b| a * b), &mut spread.variances);
        }
        Ok(())
    }

    /// Ω\[M,M\] is the sum model whose factor of that mode has only the missing indices.
    fn slices_of_a_sum(&mut self, mode: usize, samples: &[(Pattern, usize)]) -> Result<()> {
        let (model, shape, missing) = (self.model, self.model.shape(), &self.slices[mode]);
        let (mut factors, mut eigen) = (model.dense_factors(), model.eigen()?.to_vec());
        let rows =
            Matrix::from_fn(missing.len(), shape.sizes()[mode], |a, i| -factors[mode][(i, missing[a])]);
        factors[mode] = linalg::submatrix(&factors[mode], missing);
        eigen[mode] = Eigen::of(&factors[mode])?;
        let gaps =
            Model::new(Kind::Sum, Shape::new(factors.iter().map(Matrix::nrows))?.into(), vec![0.0], factors)?;
        gaps.eigen.get_or_init(|| Ok(eigen));
        let pulls = grid::multiply_mode(
            &self.gather(samples.iter().map(|(_, row)| *row)),
            rows.as_ref(),
            shape.stride(mode),
        );
        let (filled, cells) = (gaps.sum_function(pulls, f64::recip)?, gaps.shape().cells());
        let log_det = cells as f64 * gaps.mean_log_eigenvalue()?;
        for (&(_, row), filled) in samples.iter().zip(filled.chunks(cells)) {
            let sample = self.sample(row);
            runs(shape, mode, missing)
                .zip(filled.chunks(shape.stride(mode)))
                .for_each(|(run, values)| sample[run].copy_from_slice(values));
            self.done.log_dets[row] = log_det;
        }
        let Some(spread) = &mut self.spread else { return Ok(()) };
        for (k, half) in spread.halves.iter_mut().enumerate() {
            let (gram, weight) =
                (gaps.mode_covariance(k)?, (samples.len() * gaps.shape().fibres(k)) as f64 / 2.0);
            let place = |a: usize| if k == mode { missing[a] } else { a };
            for (b, a) in (0..gram.nrows()).cartesian_product(0..gram.nrows()) {
                half[(place(a), place(b))] += weight * gram[(a, b)];
            }
        }
        Ok(())
    }
}
