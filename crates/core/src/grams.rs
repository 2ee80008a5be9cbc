//! Mode Grams: the small, mergeable statistics of a set of samples.

use serde::{Deserialize, Serialize};

use crate::kernel::{self, Offset};
use crate::kernel::{Sums, Traversal};
use crate::linalg::{self, Matrix};
use crate::{Axes, Centring, Part, Result, Shape, bail, ensure, grid, wire};

/// Fails unless sums of squares are `finite`. That is the trouble of one group of samples, not of a whole job.
pub(crate) fn check_overflow(finite: bool) -> Result<()> {
    ensure!(
        finite,
        NoEstimate,
        ["the squares of the values overflow 64-bit floats"; "divide the samples by a constant"]
    );
    Ok(())
}

/// The mode Grams S_k = Σ_i X_i(k) X_i(k)ᵀ / (n m_k) of centred samples, with what it takes to merge them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grams {
    /// The shape of the samples, with any names and labels.
    pub axes: Axes,
    /// The number of samples.
    pub n: u64,
    /// The number of incomplete samples that were skipped.
    pub dropped: u64,
    /// The mean that the Grams are centred on.
    pub centring: Centring,
    /// The mean of every cell; or one value, where the `grand` or `zero` mean was asked for.
    #[serde(with = "wire::floats")]
    pub mean: Vec<f64>,
    /// S_k for each mode.
    #[serde(with = "wire::matrices")]
    pub grams: Vec<Matrix>,
    /// With one grand mean, the mean of each index less that, mode by mode. Otherwise empty.
    pub index_offsets: Vec<Vec<f64>>,
}

impl Grams {
    /// The shape of the samples.
    pub fn shape(&self) -> &Shape {
        self.axes.shape()
    }

    /// Fails if the fields contradict each other, as they may in a stored file.
    pub fn validate(&self) -> Result<()> {
        let (shape, sizes) = (self.shape(), self.shape().sizes().iter().copied());
        ensure!(self.n > 0, Input, "n is 0, but there are Grams");
        self.centring.check(shape)?;
        let level = matches!(self.centring, Centring::Grand | Centring::Zero) && self.mean.len() == 1;
        ensure!(
            self.has_cell_means() || level,
            Input,
            "mean has {} values, which does not fit shape {shape} and a {} mean",
            self.mean.len(),
            self.centring
        );
        ensure!(
            self.grams.iter().map(Matrix::nrows).eq(sizes.clone()),
            Input,
            "gram does not fit shape {shape}"
        );
        if self.centring == Centring::Grand && !self.has_cell_means() {
            let fits = self.index_offsets.iter().map(Vec::len).eq(sizes);
            ensure!(fits, Input, "index_offsets does not fit shape {shape}");
        }
        let finite = self.index_offsets.iter().chain([&self.mean]).all(|values| kernel::all_finite(values));
        ensure!(finite && self.grams.iter().all(Matrix::is_all_finite), Input, "a value is NaN or infinite");
        // Every S_k has the same mean diagonal: the mean square of all cells.
        let variance = self.variance();
        for (mode, gram) in (1..).zip(&self.grams) {
            ensure!(linalg::is_symmetric(gram), Input, "the gram of mode {mode} is not symmetric");
            let agrees = (linalg::mean_diagonal(gram) - variance).abs() <= 1e-6 * variance;
            let signs = linalg::least(&linalg::diagonal(gram)) >= -1e-9 * variance;
            ensure!(
                agrees && signs,
                Input,
                "the diagonal of the gram of mode {mode} is not of the same samples"
            );
        }
        Ok(())
    }

    /// The costly check that [`Self::validate`] leaves out, for stored statistics that a solver is to be given.
    pub fn check_semidefinite(&self) -> Result<()> {
        for (mode, gram) in (1..).zip(&self.grams) {
            ensure!(
                is_semidefinite(gram, self.variance()),
                Input,
                "the gram of mode {mode} is not positive semidefinite, so no samples have it"
            );
        }
        Ok(())
    }

    /// The same statistics with their modes and indices in the order of `axes`.
    pub(crate) fn aligned_to(self, axes: &Axes) -> Result<Self> {
        let Some(alignment) = self.axes.alignment(axes)? else { return Ok(self) };
        let offsets = |(mode, indices): (usize, &[usize])| {
            Some(self.index_offsets.get(mode)?).map(|old| indices.iter().map(|&i| old[i]).collect())
        };
        Ok(Self {
            axes: axes.clone(),
            centring: self.centring.aligned(&alignment),
            mean: alignment.cells(&self.mean),
            grams: alignment.matrices(|mode| &self.grams[mode]),
            index_offsets: alignment.modes().filter_map(offsets).collect(),
            ..self
        })
    }

    /// The mean square of the centred cells.
    pub fn variance(&self) -> f64 {
        linalg::mean_diagonal(&self.grams[0])
    }

    fn has_cell_means(&self) -> bool {
        self.mean.len() == self.shape().cells()
    }

    /// The mean that was asked for when these Grams were made, or `None` if the default serves.
    pub fn asked(&self) -> Option<Centring> {
        let default = self.has_cell_means() && matches!(self.centring, Centring::Cell | Centring::Grand);
        (!default).then(|| self.centring.clone())
    }

    /// The mean that the Grams are centred on: one value, or one per cell.
    pub fn fitted_mean(&self) -> Vec<f64> {
        if self.has_cell_means() { self.centring.fit(self.shape(), &self.mean) } else { self.mean.clone() }
    }

    /// The same samples about another mean. Cell means are kept if they are known.
    pub(crate) fn about(mut self, centring: &Centring) -> Result<Self> {
        if self.centring == *centring {
            return Ok(self);
        }
        if self.has_cell_means() {
            let traversal = Traversal::plain(self.shape());
            if self.n == 1 {
                self.grams.iter_mut().for_each(|gram| gram.fill(0.0));
            } else {
                self.add_misfit(&traversal, &self.centring.clone(), -1.0);
            }
            self.add_misfit(&traversal, centring, 1.0);
        } else if (&self.centring, centring) == (&Centring::Grand, &Centring::Zero) {
            for (gram, offsets) in self.grams.iter_mut().zip(&mut self.index_offsets) {
                move_level(gram, offsets, self.mean[0]);
            }
            (self.mean, self.index_offsets) = (vec![0.0], Vec::new());
        } else {
            bail!(Input, [
                format!("statistics stored with mean '{}' cannot be used with mean '{centring}'", self.centring);
                "ask for ", Part::set("mean", self.centring.to_string()), ", or compute them again from the samples"
            ]);
        }
        self.centring = centring.clone();
        Ok(self)
    }

    /// The same samples about the `grand` or `zero` mean, without their cell means.
    pub(crate) fn about_level(self, centring: &Centring) -> Result<Self> {
        let mut grams = self.about(centring)?;
        if grams.has_cell_means() {
            let level = grams.fitted_mean();
            if *centring == Centring::Grand {
                grams.index_offsets = grams.centred_index_means();
            }
            grams.mean = level;
        }
        Ok(grams)
    }

    /// Adds `weight` times the Grams of the cell means less their fit by `centring`, as `traversal` sees them.
    pub(crate) fn add_misfit(&mut self, traversal: &Traversal, centring: &Centring, weight: f64) {
        if *centring == Centring::Cell {
            return;
        }
        let shape = self.shape();
        let mut sums = Sums::of_modes(shape, |_| true, false);
        traversal.run(&mut self.centred_means(centring), &mut sums);
        let misfits = sums.grams(shape, 1.0);
        self.grams
            .iter_mut()
            .zip(&misfits)
            .for_each(|(gram, misfit)| linalg::add_scaled(weight, misfit, gram));
    }

    /// The mean of each index, mode by mode, that is left after centring. Empty if there is none to tell.
    pub(crate) fn centred_index_means(&self) -> Vec<Vec<f64>> {
        if !self.has_cell_means() || self.centring == Centring::Cell {
            return self.index_offsets.clone();
        }
        let misfit = self.centred_means(&self.centring);
        (0..self.shape().order()).map(|mode| grid::index_means(self.shape(), &misfit, mode)).collect()
    }

    fn centred_means(&self, centring: &Centring) -> Vec<f64> {
        let mut misfit = vec![0.0; self.mean.len()];
        kernel::centre(&self.mean, Offset::of(&centring.fit(self.shape(), &self.mean)), &mut misfit);
        misfit
    }
}

/// Whether a Gram has no negative eigenvalue, beyond what a trip through 32-bit floats could give it.
fn is_semidefinite(gram: &Matrix, variance: f64) -> bool {
    const RELATIVE: f64 = 1e-5;
    /// Changing the mean leaves rounding errors on the scale of the other indices in one that is constant.
    const ABSOLUTE: f64 = 2e-9;
    let mut raised = gram.clone();
    for i in 0..gram.nrows() {
        raised[(i, i)] += RELATIVE * gram[(i, i)] + ABSOLUTE * variance + f64::MIN_POSITIVE;
    }
    linalg::cholesky(raised).is_some()
}

/// Turns the mean and mean outer product of fibres x into those of x + `by`.
pub(crate) fn move_level(gram: &mut Matrix, means: &mut [f64], by: f64) {
    for j in 0..means.len() {
        for (entry, mean) in gram.col_as_slice_mut(j).iter_mut().zip(&*means) {
            *entry += by * ((mean + means[j]) + by);
        }
    }
    means.iter_mut().for_each(|mean| *mean += by);
}
