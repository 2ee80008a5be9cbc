//! One traversal of samples in memory: centre, whiten and sum each block while it is in cache.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use faer::Mat;
use itertools::Itertools;
use pulp::Arch;
use rayon::prelude::*;

use crate::kernel::{self, Ahead, FibreSums, Offset, Step, Triangle, Working, lanes};
use crate::linalg::Matrix;
use crate::samples::with_values;
use crate::{Real, Samples, Shape, Width};

/// What one traversal over samples does to each mode: multiply its fibres, sum them, both or neither.
#[derive(Debug, Clone)]
pub(crate) struct Traversal<W = f64> {
    shape: Shape,
    triangles: Vec<Option<Triangle<W>>>,
}

/// What a [`Traversal`] adds up.
#[derive(Debug, Clone, Default)]
pub(crate) struct Sums {
    /// Of the whitened fibres of each mode; `None` for a mode that is not wanted.
    pub modes: Vec<Option<FibreSums>>,
    /// Of each cell before whitening, by [`Traversal::stream`] in `f64` about an origin per cell; empty if not wanted.
    pub cells: Vec<f64>,
    /// Of each cell's square, by [`Traversal::add_moments`] alone.
    pub squares: Vec<f64>,
    /// Of the whitened squares of each sample in turn, if wanted of work in `f64`. Blocks are then taken in their order.
    pub norms: Option<Vec<f64>>,
    /// With `norms`, the ν of a t by whose weights [`Traversal::stream`] sums the whitened samples.
    pub tails: Option<f64>,
}

/// The weight in a t of a sample of so many cells at this squared distance.
#[inline(always)]
pub(crate) fn t_weight(tails: f64, cells: usize, squared: f64) -> f64 {
    (tails + cells as f64) / (tails + squared)
}

impl Sums {
    /// Zero sums for the modes that are `wanted`.
    pub fn of_modes(shape: &Shape, wanted: impl Fn(usize) -> bool, totals: bool) -> Self {
        let modes =
            shape.sizes().iter().enumerate().map(|(k, &d)| wanted(k).then(|| FibreSums::new(d, totals)));
        Self { modes: modes.collect(), ..Self::default() }
    }

    /// Zero sums of `p` cells and of their squares.
    pub fn of_cells(p: usize) -> Self {
        Self { cells: vec![0.0; p], squares: vec![0.0; p], ..Self::default() }
    }

    pub fn emptied(&self) -> Self {
        Self {
            modes: self.modes.iter().map(|sums| sums.as_ref().map(FibreSums::emptied)).collect(),
            cells: vec![0.0; self.cells.len()],
            squares: vec![0.0; self.squares.len()],
            norms: None,
            tails: None,
        }
    }

    pub fn add(&mut self, other: &Self, weight: f64) {
        self.modes.iter_mut().flatten().zip(other.modes.iter().flatten()).for_each(|(a, b)| a.add(b, weight));
        kernel::axpy(weight, &other.cells, &mut self.cells);
        kernel::axpy(weight, &other.squares, &mut self.squares);
    }

    /// The mean outer product of each wanted mode's fibres, given that `n` samples were summed.
    pub fn grams(&self, shape: &Shape, n: f64) -> Vec<Matrix> {
        let gram = |(k, sums): (usize, &Option<FibreSums>)| {
            Some(sums.as_ref()?.gram((n * shape.fibres(k) as f64).recip()))
        };
        self.modes.iter().enumerate().filter_map(gram).collect()
    }
}

impl Traversal {
    /// A traversal that multiplies each mode by its lower-triangular matrix, if it has one.
    pub fn new<'a>(shape: &Shape, roots: impl IntoIterator<Item = Option<&'a Mat<f64>>>) -> Self {
        Self::of(shape, roots)
    }

    /// A traversal that only sums.
    pub fn plain(shape: &Shape) -> Self {
        Self::new(shape, [])
    }

    /// Adds the cells of samples about an origin, and their squares, to `sums`.
    pub fn add_moments(batches: &[Samples], origin: &[f64], sums: &mut Sums) {
        let (p, n) = (origin.len(), batches.iter().map(Samples::len).sum::<usize>());
        let blocks = batches.iter().flat_map(|batch| batch.chunks((1usize << 16).div_ceil(p).max(4)));
        fold(blocks.collect(), 8 * n * p, sums, |block, _, sums| {
            with_values!(block, |values| kernel::add_moments(
                values,
                origin,
                &mut sums.cells,
                &mut sums.squares
            ))
        });
    }

    /// The sum of squares of each centred sample, after multiplying these modes only.
    pub fn norms(&self, samples: &Samples, offset: Offset<'_>, modes: Range<usize>) -> Vec<f64> {
        let steps = modes.map(|mode| Step { mode, triangle: self.triangles[mode].as_ref(), summed: false });
        let (steps, lanes) = (steps.collect_vec(), lanes::count::<f64>(&self.shape).unwrap_or(1));
        let mut sums = Sums { norms: Some(Vec::with_capacity(samples.len() + lanes)), ..Sums::default() };
        for mut block in samples.chunks(kernel::block_samples(&self.shape)) {
            // With every lane filled, a sample's norm does not depend, to the last bit, on its place in a batch.
            if !block.len().is_multiple_of(lanes) {
                block = block
                    .take(&(0..block.len()).cycle().take(block.len().next_multiple_of(lanes)).collect_vec());
            }
            with_values!(block, |values| self.stream_block(
                values,
                offset,
                &steps,
                &mut sums,
                &Ahead::default()
            ));
        }
        let mut norms = sums.norms.unwrap_or_default();
        norms.truncate(samples.len());
        norms
    }
}

impl<W: Working> Traversal<W> {
    /// [`Traversal::new`] for work in any type.
    pub fn of<'a>(shape: &Shape, roots: impl IntoIterator<Item = Option<&'a Mat<f64>>>) -> Self {
        let triangles =
            roots.into_iter().map(|root| root.map(Triangle::new)).pad_using(shape.order(), |_| None);
        Self { shape: shape.clone(), triangles: triangles.collect() }
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Whitens centred samples in place and adds them to `sums`.
    pub fn run(&self, values: &mut [W], sums: &mut Sums) {
        let (block, steps) =
            (kernel::block_samples_in::<W>(&self.shape) * self.shape.cells(), self.steps(sums));
        let work = self.work(values.len(), &steps);
        fold(values.chunks_mut(block).collect(), work, sums, |block, next, sums| {
            self.run_block(block, &steps, sums, &Ahead::of(next.map_or(&[], |next| cast_slice(next))))
        });
    }

    /// Centres and whitens a copy of each block of samples, and adds it to `sums`.
    pub fn stream(&self, batches: &[Samples], offset: Offset<'_>, sums: &mut Sums) {
        let (rows, steps) = (kernel::block_samples_in::<W>(&self.shape), self.steps(sums));
        let work = self.work(batches.iter().map(Samples::len).sum::<usize>() * self.shape.cells(), &steps);
        fold(
            batches.iter().flat_map(|batch| batch.chunks(rows)).collect(),
            work,
            sums,
            |block, next, sums| {
                let ahead = &Ahead::of(next.map_or(&[], |next| next.bytes()));
                with_values!(block, |values| self.stream_block(values, offset, &steps, sums, ahead))
            },
        );
    }

    fn stream_block<T: Real>(
        &self,
        values: &[T],
        offset: Offset<'_>,
        steps: &[Step<'_, W>],
        sums: &mut Sums,
        ahead: &Ahead,
    ) {
        thread_local!(static BLOCK: Cell<Vec<f64>> = Cell::default());
        /// The most values that a thread keeps allocated between calls.
        const KEPT: usize = 1 << 18;

        let (shape, p) = (&self.shape, self.shape.cells());
        let lanes = lanes::count::<W>(shape);
        let (together, values) =
            values.split_at(lanes.map_or(0, |lanes| values.len() - values.len() % (lanes * p)));
        if !together.is_empty() {
            Arch::new().dispatch(lanes::Visit { values: together, shape, offset, steps, sums, ahead });
        }
        if values.is_empty() {
            return;
        }
        let (mut buffer, len) = (BLOCK.take(), (values.len() * size_of::<W>()).div_ceil(size_of::<f64>()));
        if buffer.len() < len + 7 {
            buffer = vec![0.0; len + 7];
        }
        let start = buffer.as_ptr().align_offset(64).min(7);
        let block: &mut [W] = &mut cast_slice_mut(&mut buffer[start..])[..values.len()];
        match offset {
            Offset::Cells(origin) if !sums.cells.is_empty() => {
                kernel::centre_and_sum(values, origin, cast_slice_mut(block), &mut sums.cells)
            }
            _ => kernel::centre(values, offset, block),
        }
        let (whitening, summing) = Step::split(steps, sums);
        self.run_block(block, whitening, sums, ahead);
        if let Some(norms) = &mut sums.norms {
            for sample in block.chunks_mut(p) {
                norms.push(match W::WIDTH {
                    Width::F64 => kernel::dot(cast_slice::<W, f64>(sample), cast_slice(sample)),
                    Width::F32 => sample.iter().map(|x| x.widen().powi(2)).sum(),
                });
                if let Some(root) = sums.tails.map(|nu| t_weight(nu, p, norms[norms.len() - 1]).sqrt()) {
                    kernel::vectorised!(sample.iter_mut().for_each(|x| *x = *x * W::narrow(root)));
                }
            }
        }
        self.run_block(block, summing, sums, ahead);
        if len <= KEPT {
            BLOCK.set(buffer);
        }
    }

    /// The last mode to be whitened is summed in the same step, while its fibres are in cache.
    fn steps(&self, sums: &Sums) -> Vec<Step<'_, W>> {
        let last = self.triangles.iter().rposition(Option::is_some).filter(|_| sums.tails.is_none());
        let wanted = |mode: usize| sums.modes.get(mode).is_some_and(Option::is_some);
        let products = self.triangles.iter().positions(Option::is_some).map(|mode| Step {
            mode,
            triangle: self.triangles[mode].as_ref(),
            summed: Some(mode) == last && wanted(mode),
        });
        let others = (0..self.triangles.len()).filter(|&mode| wanted(mode) && Some(mode) != last);
        products.chain(others.map(|mode| Step { mode, triangle: None, summed: true })).collect()
    }

    fn run_block(&self, block: &mut [W], steps: &[Step<'_, W>], sums: &mut Sums, ahead: &Ahead) {
        for &Step { mode, triangle, summed } in steps {
            let sums = sums.modes.get_mut(mode).and_then(Option::as_mut).filter(|_| summed);
            kernel::visit_mode(block, &self.shape, mode, triangle, sums, ahead);
        }
    }

    fn work(&self, values: usize, steps: &[Step<'_, W>]) -> usize {
        let cost = |step: &Step<'_, W>| {
            let kernels = usize::from(step.triangle.is_some()) + usize::from(step.summed);
            kernels * kernel::cost_per_value(self.shape.sizes()[step.mode])
        };
        values * steps.iter().map(cost).fold(16, usize::saturating_add)
    }
}

/// Adds blocks to `sums`, on several threads if there are enough of them. Few large blocks are taken in turn,
/// and the kernels share out each one. `add` is also shown the block that its thread takes next.
fn fold<B: Send>(
    blocks: Vec<B>,
    work: usize,
    sums: &mut Sums,
    add: impl Fn(B, Option<&B>, &mut Sums) + Sync,
) {
    let add_all = |blocks: &mut dyn Iterator<Item = B>, sums: &mut Sums| {
        let mut blocks = blocks.peekable();
        while let Some(block) = blocks.next() {
            add(block, blocks.peek(), sums);
        }
    };
    let threads = rayon::current_num_threads();
    if sums.norms.is_some()
        || !kernel::worth_threads(work)
        || blocks.len() < 2
        || kernel::worth_threads(work / blocks.len() / 4)
    {
        return add_all(&mut blocks.into_iter(), sums);
    }
    // Each thread starts on a block of its own, lest one take two of very few.
    let mut blocks = blocks.into_iter();
    let (firsts, queue) = (blocks.by_ref().take(threads).collect_vec(), std::sync::Mutex::new(blocks));
    let drain = |first: B| {
        let mut part = sums.emptied();
        add_all(&mut [first].into_iter().chain(std::iter::from_fn(|| queue.lock().ok()?.next())), &mut part);
        part
    };
    let parts: Vec<Sums> = firsts.into_par_iter().map(drain).collect();
    parts.iter().for_each(|part| sums.add(part, 1.0));
}
