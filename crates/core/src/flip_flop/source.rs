//! Partial traces of samples that are in memory.

use std::sync::Arc;

use faer::Mat;
use itertools::Itertools;

use crate::job::Lease;
use crate::kernel::{self, Offset};
use crate::linalg::{self, Matrix};
use crate::pass::{Pass, Sums};
use crate::samples::with_values;
use crate::{Job, Samples, Shape};

/// Gives the partial traces G_k of the wanted modes, for the model with the given triangular roots.
pub(super) trait Source {
    fn traces(&mut self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix>;
}

/// Whether a pass for `modes` must whiten mode `k`. A lone mode is whitened afterwards, on its small Gram.
fn whitens(modes: &[usize], k: usize) -> bool {
    modes != [k]
}

/// Runs a pass that applies `steps`, where `None` is the identity.
fn run(
    shape: &Shape,
    n: f64,
    steps: &[Option<&Matrix>],
    modes: &[usize],
    pass: impl FnOnce(&Pass, &mut Sums),
) -> Vec<Matrix> {
    let mut sums = Sums::of_modes(shape, |k| modes.contains(&k), false);
    let applied = steps.iter().enumerate().map(|(k, step)| step.filter(|_| whitens(modes, k)));
    pass(&Pass::new(shape, applied), &mut sums);
    let mut grams = sums.grams(shape, n);
    if let [k] = *modes
        && let Some(step) = steps[k]
    {
        grams[0] = linalg::congruence(step.as_ref(), &grams[0]);
    }
    grams
}

/// Samples as they came. Each pass centres and whitens a copy of one block at a time.
#[derive(Debug, Clone)]
pub(super) struct Held {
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

    /// At most p stand-ins for the samples, whose outer products add up to their scatter.
    pub fn from_scatter(shape: &Shape, scatter: &Matrix) -> crate::Result<Self> {
        let values = match linalg::cholesky(scatter.clone()) {
            Some(root) => root.col_iter().flat_map(|column| column.iter().copied()).collect(),
            None => linalg::low_rank_root(scatter, 1e-14).concat(),
        };
        Ok(Self {
            n: 1.0,
            ..Self::new(shape, vec![Samples::new(shape.clone(), values)?], Arc::new(vec![0.0]))
        })
    }

    /// An evenly spread share of the samples, if fitting that first would save time.
    pub fn subsample(&self) -> Option<Self> {
        const SHARE: usize = 24;
        let (shape, n) = (&self.shape, self.n as usize);
        let informative = shape.sizes().iter().map(|&d| (20 * d * d).div_ceil(shape.cells())).max()?;
        let wanted = (n / SHARE).max(informative).max(8);
        if shape.order() == 1 || n < 8 * wanted || n * shape.cells() < 1 << 20 {
            return None;
        }
        let rows = kernel::block_samples(shape).min(wanted.div_ceil(16));
        let runs = self.batches.iter().flat_map(|samples| samples.chunks(rows)).step_by(n / wanted);
        Some(Self::new(shape, runs.collect(), Arc::clone(&self.centre)))
    }

    /// The factor by which a sweep cuts the residual if only sampling error joins the modes.
    pub fn chance_rate(&self) -> f64 {
        let largest_two: usize = self.shape.sizes().iter().sorted().rev().take(2).product();
        4.0 * largest_two as f64 / (self.n * self.shape.cells() as f64)
    }

    fn value_count(&self) -> usize {
        self.batches.iter().map(Samples::len).sum::<usize>() * self.shape.cells()
    }

    /// A copy of all the samples, less their centre.
    pub fn centred(&self) -> Vec<f64> {
        let (mut values, mut start) = (vec![0.0; self.value_count()], 0);
        for samples in &self.batches {
            let out = &mut values[start..][..samples.len() * self.shape.cells()];
            with_values!(samples, |x| kernel::centre(x, Offset::of(&self.centre), out));
            start += out.len();
        }
        values
    }

    /// The quicker way to take one mode at a time, if there is one and the memory for it is granted.
    pub fn working_copy(&self, job: &Job) -> Option<Whitened> {
        let lease =
            (self.shape.order() > 2).then(|| job.try_lease(self.value_count() * size_of::<f64>()))??;
        let values = self.centred();
        let applied = self.shape.sizes().iter().map(|&d| Mat::identity(d, d)).collect();
        Some(Whitened { shape: self.shape.clone(), n: self.n, values, applied, _lease: lease })
    }
}

impl Source for Held {
    fn traces(&mut self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix> {
        let steps =
            roots.iter().map(|root| Some(root).filter(|root| !linalg::is_identity(root))).collect_vec();
        run(&self.shape, self.n, &steps, modes, |pass, sums| {
            pass.stream(&self.batches, Offset::of(&self.centre), sums)
        })
    }
}

/// Samples that are whitened in place, so that a step multiplies only the mode that changed.
#[derive(Debug)]
pub(super) struct Whitened {
    shape: Shape,
    n: f64,
    values: Vec<f64>,
    applied: Vec<Matrix>,
    _lease: Lease,
}

impl Source for Whitened {
    fn traces(&mut self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix> {
        let step = |(root, applied): (&Matrix, &Matrix)| {
            (root != applied).then(|| linalg::product(root.as_ref(), linalg::invert_lower(applied).as_ref()))
        };
        let steps = roots.iter().zip(&self.applied).map(step).collect_vec();
        (0..roots.len()).filter(|&k| whitens(modes, k)).for_each(|k| self.applied[k].copy_from(&roots[k]));
        let steps = steps.iter().map(Option::as_ref).collect_vec();
        run(&self.shape, self.n, &steps, modes, |pass, sums| pass.run(&mut self.values, sums))
    }
}

/// A subsample that stands in for all samples near one model, where the two are made to agree.
///
/// With G_k and G⁰_k the partial traces of the whole and of the subsample at that model, each of the
/// subsample's is conjugated by G_k^½ (G⁰_k)^−½. It then only has to tell how the modes move each other.
pub(super) struct Corrected {
    subsample: Held,
    corrections: Vec<Matrix>,
}

impl Corrected {
    /// `None` if either side is singular.
    pub fn new(mut subsample: Held, roots: &[Matrix], whole: &[Matrix]) -> Option<Self> {
        let own = subsample.traces(roots, &(0..roots.len()).collect_vec());
        let correction = |(root, whole, own): (&Matrix, &Matrix, Matrix)| {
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
}

impl Source for Corrected {
    fn traces(&mut self, roots: &[Matrix], modes: &[usize]) -> Vec<Matrix> {
        let trace = |&k: &usize| {
            let mut roots = roots.to_vec();
            roots[k] = linalg::product(roots[k].as_ref(), self.corrections[k].as_ref());
            self.subsample.traces(&roots, &[k])
        };
        modes.iter().flat_map(trace).collect()
    }
}
