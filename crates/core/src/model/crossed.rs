//! What the likelihood of a Sylvester model needs of the samples, beside their mode Grams.
//!
//! ‖A x‖² is a quadratic in the entries of the factors. Its terms within a mode follow from that mode's Gram. Those between
//! two modes are too many to keep for all entries, but cost little for a sparse working set of them.

use faer::MatRef;
use itertools::{Itertools, izip};
use rayon::prelude::*;

use super::Model;
use crate::kernel::{self, Sums, Traversal};
use crate::solvers::teralasso::hessian::multiplicity;
use crate::{Matrix, Result, Shape, grid, linalg};

const LANES: usize = 8;

/// Sums over centred samples.
#[derive(Debug, Clone)]
pub(crate) struct Crossed {
    shape: Shape,
    factors: Vec<Matrix>,
    /// The entries (i, j), i ≥ j, of each mode's working set.
    entries: Vec<Vec<(usize, usize)>>,
    /// The Grams of x + c A x and of x − c A x differ by 4c times the wanted products. With this c both terms are alike.
    size: f64,
    sums: [Sums; 2],
    /// For each two modes, ⟨B x, B' x⟩ for the symmetric unit matrices of their entries.
    blocks: Vec<Matrix>,
}

impl Crossed {
    pub fn new(model: &Model, entries: &[Vec<(usize, usize)>]) -> Result<Self> {
        let (shape, factors) = (model.shape().clone(), model.dense_factors());
        let size = model
            .eigenvalues()
            .map(|values| linalg::mean(&super::Spectrum::new(&values).square_marginal(0)).sqrt())?;
        let blocks =
            entries.iter().tuple_combinations().map(|(a, b)| Matrix::zeros(b.len(), a.len())).collect();
        let sums = [(); 2].map(|()| Sums::of_modes(&shape, |_| true, false));
        Ok(Self { shape, factors, entries: entries.to_vec(), size, sums, blocks })
    }

    /// The entries of the matrices that [`Self::finish`] gives.
    pub fn entries(shape: &Shape, working: &[Vec<(usize, usize)>]) -> usize {
        shape.factor_entries()
            + working.iter().tuple_combinations().map(|(a, b)| a.len() * b.len()).sum::<usize>()
    }

    /// Adds whole samples.
    pub fn add(&mut self, values: &[f64]) {
        let Self { shape, entries, .. } = self;
        let images = grid::multiply_sum(shape, values, &self.factors);
        for (sums, size) in self.sums.iter_mut().zip([self.size, -self.size]) {
            let mut mixed = values.to_vec();
            kernel::axpy(size, &images, &mut mixed);
            Traversal::plain(shape).run(&mut mixed, sums);
        }
        for ((k, l), block) in (0..shape.order()).tuple_combinations().zip(&mut self.blocks) {
            let (runs, width) = by_two_modes(shape, values, (k, l));
            if is_crowded(shape, entries, (k, l)) {
                let cells =
                    MatRef::from_column_major_slice(runs.as_flattened(), width * LANES, runs.len() / width);
                let (scatter, d) = (linalg::symmetric_product(cells.transpose(), cells), shape.sizes()[l]);
                for (column, &(i, j)) in block.col_iter_mut().zip(&entries[k]) {
                    for (out, &(a, b)) in column.iter_mut().zip(&entries[l]) {
                        let products = scatter[(j * d + b, i * d + a)] + scatter[(j * d + a, i * d + b)];
                        *out += multiplicity(i, j) / 2.0 * multiplicity(a, b) * products;
                    }
                }
                continue;
            }
            let slab = |i: usize| &runs[i * shape.sizes()[l] * width..][..shape.sizes()[l] * width];
            let least = if kernel::worth_threads(16 * block.nrows() * block.ncols() * width) {
                1
            } else {
                usize::MAX
            };
            block.par_col_iter_mut().zip(&entries[k]).with_min_len(least).for_each(|(column, &(i, j))| {
                add_column(
                    (slab(i), slab(j)),
                    width,
                    &entries[l],
                    multiplicity(i, j) / 2.0,
                    column.iter_mut(),
                );
            });
        }
    }

    /// Adds `count` times the scatter Rᵀ R of some `cells`.
    pub fn add_scatter(&mut self, cells: &[usize], root: &Matrix, count: f64) {
        let p = self.shape.cells();
        for rows in &root.row_iter().chunks(Self::block_samples(&self.shape)) {
            let mut values = Vec::new();
            for (start, row) in (0..).step_by(p).zip(rows) {
                values.resize(start + p, 0.0);
                cells.iter().zip(row.iter()).for_each(|(cell, x)| values[start + cell] = count.sqrt() * x);
            }
            self.add(&values);
        }
    }

    /// How many samples to add at a time: enough to fill the vectors, and few enough to stay in cache.
    pub fn block_samples(shape: &Shape) -> usize {
        const VALUES: (usize, usize) = (1 << 16, 1 << 21);
        (VALUES.0 / shape.cells()).max(8 * LANES).min(VALUES.1 / shape.cells()).max(1)
    }

    /// For each mode, the symmetric part of Σ x (A x)ᵀ over the fibres of one sample; and then the blocks, over its cells.
    pub fn finish(self) -> Vec<Matrix> {
        let [plus, minus] = self.sums.map(|sums| sums.grams(&self.shape, 4.0 * self.size));
        let blocks =
            self.blocks.into_iter().map(|block| faer::Scale((self.shape.cells() as f64).recip()) * block);
        izip!(plus, minus).map(|(plus, minus)| plus - minus).chain(blocks).collect()
    }
}

/// Whether two modes have so many entries that one matrix product for all pairs of their cells is quicker.
fn is_crowded(shape: &Shape, entries: &[Vec<(usize, usize)>], (k, l): (usize, usize)) -> bool {
    /// A pair of entries takes as long as this many entries of that product, which should stay within 8 MB.
    const SLOWER: usize = 12;
    const MOST_CELLS: usize = 1000;
    let cells = shape.sizes()[k] * shape.sizes()[l];
    cells <= MOST_CELLS && cells * cells <= SLOWER * entries[k].len() * entries[l].len()
}

/// The values with modes k and l first, and for each pair of their indices all others in a run of so many vectors.
fn by_two_modes(shape: &Shape, values: &[f64], (k, l): (usize, usize)) -> (Vec<[f64; LANES]>, usize) {
    let sizes = shape.sizes();
    let offsets = |mode: usize| (0..sizes[mode]).map(|i| i * shape.stride(mode)).collect_vec();
    let others = (0..shape.order()).filter(|mode| ![k, l].contains(mode)).map(offsets);
    let starts = [(0..values.len()).step_by(shape.cells()).collect()].into_iter().chain(others).collect_vec();
    let starts = grid::outer(&starts, 0, |a, b| a + b);
    let width = starts.len().div_ceil(LANES);
    let mut runs = vec![[0.0; LANES]; sizes[k] * sizes[l] * width];
    for (run, offset) in runs.chunks_mut(width).zip(grid::outer(&[offsets(k), offsets(l)], 0, |a, b| a + b)) {
        run.as_flattened_mut().iter_mut().zip(&starts).for_each(|(x, start)| *x = values[start + offset]);
    }
    (runs, width)
}

/// Adds the products of one entry, whose two indices have these slabs, with each entry of the other mode.
fn add_column<'a>(
    (ours, theirs): (&[[f64; LANES]], &[[f64; LANES]]),
    width: usize,
    entries: &[(usize, usize)],
    weight: f64,
    column: impl Iterator<Item = &'a mut f64>,
) {
    kernel::vectorised!(for (out, &(a, b)) in column.zip(entries) {
        let (mut one, mut other) = ([0.0; LANES], [0.0; LANES]);
        for (x, y, u, v) in izip!(
            &ours[a * width..][..width],
            &theirs[b * width..][..width],
            &ours[b * width..][..width],
            &theirs[a * width..][..width]
        ) {
            for lane in 0..LANES {
                one[lane] += x[lane] * y[lane];
                other[lane] += u[lane] * v[lane];
            }
        }
        let half: [f64; 4] =
            std::array::from_fn(|lane| (one[lane] + other[lane]) + (one[lane + 4] + other[lane + 4]));
        *out += weight * multiplicity(a, b) * ((half[0] + half[2]) + (half[1] + half[3]));
    });
}
