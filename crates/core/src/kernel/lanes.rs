//! Small samples, each in a vector lane of its own, so that every mode can be worked on where it lies.
#![allow(clippy::needless_range_loop)]

use std::cell::Cell;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use itertools::Itertools;
use pulp::{Arch, Simd, WithSimd};

use super::working::has_many_registers;
use super::{Ahead, Fibres, Offset, Real, Step, Working, panel};
use crate::kernel::{Sums, t_weight};
use crate::{Shape, Width};

/// The most cells. Beyond them a panel's copies cost less than leaving the cache does.
const MOST_CELLS: usize = 1 << 15;
/// The same for the largest mode: with AVX2, and with the larger tiles of AVX-512.
const LARGEST_MODE: (usize, usize) = (128, 320);

/// How many samples go together, if they are small enough.
pub(crate) fn count<W: Working>(shape: &Shape) -> Option<usize> {
    struct Count;
    impl WithSimd for Count {
        type Output = (usize, usize);

        fn with_simd<S: Simd>(self, _: S) -> Self::Output {
            (S::F64_LANES, if has_many_registers::<S>() { LARGEST_MODE.1 } else { LARGEST_MODE.0 })
        }
    }
    let (lanes, largest) = Arch::new().dispatch(Count);
    let suits = (4..=MOST_CELLS).contains(&shape.cells()) && shape.sizes().iter().all(|&d| d <= largest);
    suits.then_some(lanes * size_of::<f64>() / size_of::<W>())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f64; 8]);

/// Room for some samples of one shape, with a vector for each cell.
struct Block {
    shape: Shape,
    /// Of a vector: how many, and their bytes.
    lanes: (usize, usize),
    samples: usize,
    /// Cells lie in runs of this length, `pitch` apart.
    run: usize,
    pitch: usize,
    lines: Vec<Line>,
    /// For each mode, the stride of its fibres and where they start.
    modes: Vec<(usize, Vec<u32>)>,
}

impl Block {
    fn new(shape: &Shape, (lanes, bytes): (usize, usize), samples: usize) -> Self {
        let (p, last) = (shape.cells(), shape.sizes()[shape.order() - 1]);
        // A line after each run keeps strides from being powers of two, which would crowd a few cache sets.
        let (run, pitch) = if last % 8 == 0 { (last, last + size_of::<Line>() / bytes) } else { (p, p) };
        let (place, cells) = (|cell: usize| cell / run * pitch + cell % run, samples / lanes * p);
        let mode = |(mode, &d): (usize, &usize)| {
            let stride = shape.stride(mode);
            let firsts = (0..cells).step_by(d * stride).flat_map(|slab| slab..slab + stride);
            (place(stride), firsts.map(|cell| place(cell) as u32).collect())
        };
        let modes = shape.sizes().iter().enumerate().map(mode).collect_vec();
        let lines = vec![Line::zeroed(); (place(cells) * bytes).div_ceil(size_of::<Line>())];
        Self { shape: shape.clone(), lanes: (lanes, bytes), samples, run, pitch, lines, modes }
    }
}

/// Takes steps on a centred copy of some samples, whose number is a multiple of their [`count`].
pub(super) struct Visit<'a, T, W> {
    pub values: &'a [T],
    pub shape: &'a Shape,
    pub offset: Offset<'a>,
    pub steps: &'a [Step<'a, W>],
    pub sums: &'a mut Sums,
    pub ahead: &'a Ahead,
}

impl<T: Real, W: Working> WithSimd for Visit<'_, T, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        thread_local!(static BLOCK: Cell<Option<Block>> = Cell::default());
        let Self { values, shape, offset, steps, sums, ahead } = self;
        let (p, lanes, samples) = (shape.cells(), W::lanes::<S>(), values.len() / shape.cells());
        let kept = BLOCK.take().filter(|block| {
            (&block.shape, block.lanes) == (shape, (lanes, size_of::<W::Vector<S>>()))
                && block.samples >= samples
        });
        let mut block =
            kept.unwrap_or_else(|| Block::new(shape, (lanes, size_of::<W::Vector<S>>()), samples));
        let (vectors, run) = (cast_slice_mut::<_, W::Vector<S>>(&mut block.lines), block.run);

        let mut runs = vectors.chunks_mut(block.pitch);
        for values in values.chunks_exact(lanes * p) {
            for (at, vectors) in (0..p).step_by(run).zip(&mut runs) {
                let (values, cells, vectors) =
                    (&values[at..], sums.cells.get_mut(at..at + run), &mut vectors[..run]);
                match offset {
                    Offset::Level(level) => {
                        fill::<S, T, W>(simd, values, p, Offset::Level(level), cells, vectors)
                    }
                    Offset::Cells(origin) => {
                        fill::<S, T, W>(simd, values, p, Offset::Cells(&origin[at..]), cells, vectors)
                    }
                }
            }
        }

        let (whitening, summing) = Step::split(steps, sums);
        let layout = (shape, &block.modes[..], values.len() / lanes);
        take_steps(simd, layout, vectors, (whitening, ahead), sums);
        if let Some(norms) = &mut sums.norms {
            // The gaps between runs stay zero.
            for vectors in vectors.chunks_exact_mut(p / run * block.pitch).take(samples / lanes) {
                let mut roots = [add_norms::<S, W>(simd, vectors, norms)];
                if let Some(nu) = sums.tails {
                    cast_slice_mut::<_, W>(&mut roots)
                        .iter_mut()
                        .for_each(|x| *x = W::narrow(t_weight(nu, p, x.widen()).sqrt()));
                    vectors.iter_mut().for_each(|vector| *vector = W::times(simd, *vector, roots[0]));
                }
            }
        }
        take_steps(simd, layout, vectors, (summing, ahead), sums);
        BLOCK.set(Some(block));
    }
}

/// Takes steps on the first `used` vectors of a block, whose modes lie as `modes` says.
#[inline(always)]
fn take_steps<S: Simd, W: Working>(
    simd: S,
    (shape, modes, used): (&Shape, &[(usize, Vec<u32>)], usize),
    vectors: &mut [W::Vector<S>],
    (steps, ahead): (&[Step<'_, W>], &Ahead),
    sums: &mut Sums,
) {
    for &Step { mode, triangle, summed } in steps {
        let (d, (stride, starts)) = (shape.sizes()[mode], &modes[mode]);
        let count = used / d;
        // A panel's worth at a time stays in the first cache.
        for starts in starts[..count]
            .chunks(count.div_ceil(count.div_ceil(panel::width::<W>() / W::lanes::<S>())).next_multiple_of(4))
        {
            let mut fibres = Fibres { vectors, d, stride: *stride, starts, ahead };
            if let Some(triangle) = triangle {
                triangle.multiply(simd, &mut fibres);
            }
            if summed && let Some(sums) = &mut sums.modes[mode] {
                sums.update::<S, W>(simd, &fibres);
            }
        }
    }
}

/// Fills at least four vectors with the first cells, less the offset, of samples that are `p` apart.
#[inline(always)]
fn fill<S: Simd, T: Real, W: Working>(
    simd: S,
    values: &[T],
    p: usize,
    offset: Offset<'_>,
    mut sums: Option<&mut [f64]>,
    vectors: &mut [W::Vector<S>],
) {
    let (mut samples, run) = ([values; 16], vectors.len());
    for lane in 0..W::lanes::<S>() {
        samples[lane] = &values[lane * p..][..run];
    }
    // Values of `f32` need not be widened for work in `f32`, if the offset is taken off in two parts.
    let is_narrow = (T::WIDTH, W::WIDTH) == (Width::F32, Width::F32);
    for group in 0..run.div_ceil(4) {
        let (i, mut tile, mut total) = (panel::quad(group, run), [W::splat(simd, W::default()); 4], [0.0; 4]);
        let origin = match offset {
            Offset::Level(level) => &[level; 4],
            Offset::Cells(origin) => &origin[i..][..4],
        };
        for lane in 0..W::lanes::<S>() {
            let (x, out) = (&samples[lane][i..][..4], &mut cast_slice_mut::<_, [W; 4]>(&mut tile)[lane]);
            for k in 0..4 {
                out[k] = W::narrow(if is_narrow { x[k].widen() } else { x[k].widen() - origin[k] });
                total[k] += out[k].widen();
            }
        }
        tile = W::deinterleave(simd, tile);
        for k in 0..if is_narrow { 4 } else { 0 } {
            let high = W::narrow(-origin[k]);
            let low = W::narrow(-origin[k] - high.widen());
            tile[k] = W::add(simd, W::add(simd, tile[k], W::splat(simd, high)), W::splat(simd, low));
        }
        vectors[i..][..4].copy_from_slice(&tile);
        if let (Some(sums), Width::F64) = (&mut sums, W::WIDTH) {
            // The cells that the last group shares with the one before are counted once.
            let (sums, fresh) =
                (&mut sums[i..][..4], &[0.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0][3 + i - 4 * group..][..4]);
            for k in 0..4 {
                sums[k] += fresh[k] * total[k];
            }
        }
    }
}

/// Appends the sum of squares of each lane, in the order in which [`fill`] took the samples. Also returns them.
#[inline(always)]
fn add_norms<S: Simd, W: Working>(simd: S, vectors: &[W::Vector<S>], norms: &mut Vec<f64>) -> W::Vector<S> {
    let (mut sums, (quads, rest)) = ([W::splat(simd, W::default()); 4], vectors.as_chunks::<4>());
    for quad in quads {
        for k in 0..4 {
            sums[k] = W::mul_add(simd, quad[k], quad[k], sums[k]);
        }
    }
    for &vector in rest {
        sums[0] = W::mul_add(simd, vector, vector, sums[0]);
    }
    norms.extend(
        cast_slice::<_, [W; 4]>(&W::interleave(simd, sums))
            .iter()
            .map(|sums| sums.iter().map(|sum| sum.widen()).sum::<f64>()),
    );
    W::add(simd, W::add(simd, sums[0], sums[1]), W::add(simd, sums[2], sums[3]))
}
