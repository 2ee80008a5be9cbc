//! Partial traces of samples that are in memory.

use std::sync::Arc;

use faer::Mat;
use itertools::Itertools;

use super::traces::Traces;
use crate::job::Lease;
use crate::kernel::{self, Offset};
use crate::kernel::{Sums, Traversal, Working};
use crate::linalg::{self, Matrix};
use crate::samples::with_values;
use crate::{Job, Samples, Shape, Width};

/// An outlier is this many times as far, squared, as an ordinary sample.
pub(super) const OUTLYING: f64 = 2.0;

/// Whether a pass for `modes` must whiten mode `k`. A lone mode is whitened afterwards, on its small Gram.
fn whitens(modes: &[usize], k: usize) -> bool {
    modes != [k]
}

/// Runs a pass that applies `steps`, where `None` is the identity.
fn run<W: Working>(
    shape: &Shape,
    n: f64,
    steps: &[Option<&Matrix>],
    modes: &[usize],
    pass: impl FnOnce(&Traversal<W>, &mut Sums),
) -> Vec<Matrix> {
    let mut sums = Sums::of_modes(shape, |k| modes.contains(&k), false);
    let applied = steps.iter().enumerate().map(|(k, step)| step.filter(|_| whitens(modes, k)));
    pass(&Traversal::of(shape, applied), &mut sums);
    let mut grams = sums.grams(shape, n);
    // Squares below this have lost digits in `f32` without any sign of it.
    if W::WIDTH == Width::F32 && grams.iter().flat_map(linalg::diagonal).any(|square| square < 1e-30) {
        grams.iter_mut().for_each(|gram| gram.fill(f64::NAN));
    }
    if let [k] = *modes
        && let Some(step) = steps[k]
    {
        grams[0] = linalg::congruence(step.as_ref(), &grams[0]);
    }
    grams
}

/// Samples as they came. Each pass centres and whitens a copy of one block at a time.
#[derive(Debug, Clone)]
pub(crate) struct Held {
    pub shape: Shape,
    pub batches: Vec<Samples>,
    pub centre: Arc<Vec<f64>>,
    /// What to divide sums over the samples by.
    pub n: f64,
}

impl Held {
    pub fn new(shape: &Shape, batches: Vec<Samples>, centre: Arc<Vec<f64>>) -> Self {
        let n = batches.iter().map(Samples::len).sum::<usize>() as f64;
        Self { shape: shape.clone(), batches, centre, n }
    }

    /// At most p tensors whose outer products add up to a scatter: the columns of its square root.
    pub fn from_scatter(shape: &Shape, scatter: &Matrix) -> crate::Result<Self> {
        let values = match linalg::cholesky(scatter.clone()) {
            Some(root) => root.col_iter().flat_map(|column| column.iter().copied()).collect(),
            // What is left past a few dozen roundings of a cell's variance is no part of the samples.
            None => linalg::low_rank_root(scatter, 1e-14).concat(),
        };
        Ok(Self {
            n: 1.0,
            ..Self::new(shape, vec![Samples::new(shape.clone(), values)?], Arc::new(vec![0.0]))
        })
    }

    /// An evenly spread share of the samples, if fitting that first would save time.
    pub fn subsample(&self) -> Option<Self> {
        /// One sample in so many, but enough for so many fibres an index.
        const SHARE: usize = 24;
        const FIBRES_PER_INDEX: usize = 20;
        /// The pilot's sweeps cost about as much as this many passes over the subsample.
        const PILOT_PASSES: usize = 8;
        /// It is taken in at least so many runs, in case the samples drift.
        const RUNS: usize = 32;
        /// Fewer values take a millisecond a pass.
        const FEWEST_VALUES: usize = 1 << 20;
        let (shape, n) = (&self.shape, self.n as usize);
        let informative =
            shape.sizes().iter().map(|&d| (FIBRES_PER_INDEX * d * d).div_ceil(shape.cells())).max()?;
        let wanted = (n / SHARE).max(informative).max(8);
        if shape.order() == 1 || n < PILOT_PASSES * wanted || n * shape.cells() < FEWEST_VALUES {
            return None;
        }
        let (rows, lanes) = (wanted.div_ceil(RUNS), kernel::lanes::count::<f32>(shape).unwrap_or(1));
        let runs =
            self.batches.iter().flat_map(|samples| samples.chunks(rows)).step_by(n / wanted).collect_vec();
        // Joined, they fill the vectors.
        let join = |runs: &[Samples]| {
            let joined = Samples::join(runs);
            joined.slice(0..joined.len() - if joined.len() > 2 * lanes { joined.len() % lanes } else { 0 })
        };
        let batches = runs.chunk_by(|a, b| a.width() == b.width()).map(join).collect();
        Some(Self::new(shape, batches, Arc::clone(&self.centre)))
    }

    /// Whether correcting this subsample would pay in memory, given the `rate` of its own sweeps.
    ///
    /// It does where the modes move each other by more than sampling error: on data that is not separable.
    pub fn steers(&self, rate: f64) -> bool {
        /// Separable samples have a rate near 4 d_k d_l / (n p), and this is five times that.
        const CHANCE: f64 = 20.0;
        /// At a better rate, plain passes are done in four.
        const SLOW: f64 = 0.03;
        let largest_two: usize = self.shape.sizes().iter().sorted().rev().take(2).product();
        rate > (CHANCE * largest_two as f64 / (self.n * self.shape.cells() as f64)).max(SLOW)
    }

    /// This random subsample of `n` samples, with the `furthest` of those at their true weight if they are outliers.
    ///
    /// Each comes with its squared distance under the `roots`.
    pub fn stratified(&self, n: f64, furthest: &[(f64, Samples)], roots: &[Matrix]) -> Self {
        let traversal = Traversal::new(&self.shape, roots.iter().map(Some));
        let of_batch = |samples| traversal.norms(samples, Offset::of(&self.centre), 0..roots.len());
        let distances = self.batches.iter().filter(|_| !furthest.is_empty()).map(of_batch).collect_vec();
        let median = distances.iter().flatten().sorted_by(|a, b| a.total_cmp(b)).nth(self.n as usize / 2);
        let outliers =
            furthest.iter().take_while(|(far, _)| median.is_some_and(|median| *far > OUTLYING * median));
        // The same sample is at the same distance here, but for rounding.
        let Some(cut) = outliers.clone().last().map(|(distance, _)| distance * (1.0 - 1e-9)) else {
            return self.clone();
        };
        let ordinary = |(samples, distances): (&Samples, &Vec<f64>)| {
            let rows = distances.iter().positions(|&distance| distance < cut).collect_vec();
            if rows.len() == samples.len() { samples.clone() } else { samples.take(&rows) }
        };
        let mut stratified = Self::new(
            &self.shape,
            self.batches.iter().zip(&distances).map(ordinary).collect(),
            Arc::clone(&self.centre),
        );
        let share = stratified.n / (n - outliers.clone().count() as f64);
        let values = outliers.flat_map(|(_, sample)| sample.to_f64()).zip(self.centre.iter().cycle());
        let scaled = values.map(|(x, centre)| centre + share.sqrt() * (x - centre)).collect();
        stratified.batches.extend(Samples::new(self.shape.clone(), scaled));
        Self { n: share * n, ..stratified }
    }

    pub(super) fn value_count(&self) -> usize {
        self.batches.iter().map(Samples::len).sum::<usize>() * self.shape.cells()
    }

    /// A copy of all the samples, less their centre.
    pub fn centred(&self) -> Vec<f64> {
        let mut values = vec![0.0; self.value_count()];
        self.centre_into(&mut values);
        values
    }

    fn centre_into<W: Working>(&self, mut values: &mut [W]) {
        for samples in &self.batches {
            let out;
            (out, values) = values.split_at_mut(samples.len() * self.shape.cells());
            with_values!(samples, |x| kernel::centre(x, Offset::of(&self.centre), out));
        }
    }

    /// These samples in the form in which sweeps are quickest, as far as memory is granted.
    pub fn quickest(&self, job: &Job) -> Traces {
        self.working_copy(job).map_or_else(|| Traces::Held(self.clone()), Traces::Whitened)
    }

    fn working_copy(&self, job: &Job) -> Option<Whitened> {
        let lease =
            (self.shape.order() > 2).then(|| job.try_lease(self.value_count() * size_of::<f64>()))??;
        let values = vec![0.0; self.value_count()];
        Some(Whitened {
            held: self.clone(),
            values,
            width: None,
            has_left_f32: false,
            applied: Vec::new(),
            _lease: lease,
        })
    }

    pub fn traces(&self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix> {
        self.traces_in::<f64>(roots, modes)
    }

    pub(super) fn traces_in<W: Working>(&self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix> {
        let steps =
            roots.iter().map(|root| Some(root).filter(|root| !linalg::is_identity(root))).collect_vec();
        run::<W>(&self.shape, self.n, &steps, modes, |pass, sums| {
            pass.stream(&self.batches, Offset::of(&self.centre), sums)
        })
    }
}

/// Samples that are whitened in place, so that a step multiplies only the mode that changed.
#[derive(Debug)]
pub(crate) struct Whitened {
    pub(super) held: Held,
    /// Room for the samples, and the type that they have there. A pass in another type starts from `held` again.
    values: Vec<f64>,
    width: Option<Width>,
    pub(super) has_left_f32: bool,
    applied: Vec<Matrix>,
    _lease: Lease,
}

impl Whitened {
    pub fn traces<W: Working>(&mut self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix> {
        let values: &mut [W] = &mut bytemuck::cast_slice_mut(&mut self.values)[..self.held.value_count()];
        self.has_left_f32 |= (self.width, W::WIDTH) == (Some(Width::F32), Width::F64);
        if self.width.replace(W::WIDTH) != Some(W::WIDTH) {
            self.held.centre_into(values);
            self.applied = roots.iter().map(|root| Mat::identity(root.nrows(), root.nrows())).collect();
        }
        let step = |(root, applied): (&Matrix, &Matrix)| {
            (root != applied).then(|| linalg::product(root.as_ref(), linalg::invert_lower(applied).as_ref()))
        };
        let steps = roots.iter().zip(&self.applied).map(step).collect_vec();
        (0..roots.len()).filter(|&k| whitens(modes, k)).for_each(|k| self.applied[k].copy_from(&roots[k]));
        let steps = steps.iter().map(Option::as_ref).collect_vec();
        run(&self.held.shape, self.held.n, &steps, modes, |pass, sums| pass.run(values, sums))
    }
}

/// A subsample that acts for all samples near one model, where the two are made to agree.
///
/// With G_k and G⁰_k the partial traces of the whole and of the subsample at that model, each of the
/// subsample's is conjugated by G_k^½ (G⁰_k)^−½. It then only has to tell how the modes move each other.
#[derive(Debug)]
pub(crate) struct Corrected {
    pub(super) subsample: Held,
    corrections: Vec<Matrix>,
}

impl Corrected {
    /// `None` if either side is singular.
    pub fn new(subsample: Held, roots: &[Matrix], whole: &[(usize, Matrix)]) -> Option<Self> {
        let own = subsample.traces(roots, &(0..roots.len()).collect_vec());
        let correction = |(root, (_, whole), own): (&Matrix, &(usize, Matrix), Matrix)| {
            let (whole, own) =
                (linalg::cholesky(whole.clone())?, linalg::invert_lower(&linalg::cholesky(own)?));
            let factors = [&whole, &own, root];
            Some(
                factors
                    .iter()
                    .fold(linalg::invert_lower(root), |a, b| linalg::product(a.as_ref(), b.as_ref())),
            )
        };
        let corrections = itertools::izip!(roots, whole, own).map(correction).collect::<Option<_>>()?;
        Some(Self { subsample, corrections })
    }

    pub fn traces<W: Working>(&self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix> {
        let trace = |&k: &usize| {
            let mut roots = roots.to_vec();
            roots[k] = linalg::product(roots[k].as_ref(), self.corrections[k].as_ref());
            self.subsample.traces_in::<W>(&roots, &[k])
        };
        modes.iter().flat_map(trace).collect()
    }
}
