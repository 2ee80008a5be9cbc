//! Small samples, each in a vector lane of its own, so that every mode can be worked on where it lies.
#![allow(clippy::needless_range_loop)]

use std::cell::Cell;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use itertools::Itertools;
use pulp::{Arch, Simd, WithSimd};

use super::{Fibres, Offset, Real, Step, panel};
use crate::Shape;
use crate::kernel::{Sums, t_weight};

/// The most cells, and the largest mode. Beyond them a panel's copies cost less than leaving the cache does.
const LIMITS: (usize, usize) = (1 << 15, 128);

/// How many samples go together, if they are small enough.
pub(crate) fn count(shape: &Shape) -> Option<usize> {
    struct Count;
    impl WithSimd for Count {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F64_LANES
        }
    }
    let suits = (4..=LIMITS.0).contains(&shape.cells()) && shape.sizes().iter().all(|&d| d <= LIMITS.1);
    suits.then(|| Arch::new().dispatch(Count))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f64; 8]);

/// Room for some samples of one shape, with a vector for each cell.
struct Block {
    shape: Shape,
    lanes: usize,
    samples: usize,
    /// Cells lie in runs of this length, `pitch` apart.
    run: usize,
    pitch: usize,
    lines: Vec<Line>,
    /// For each mode, the stride of its fibres and where they start.
    modes: Vec<(usize, Vec<u32>)>,
}

impl Block {
    fn new(shape: &Shape, lanes: usize, samples: usize) -> Self {
        let (p, last) = (shape.cells(), shape.sizes()[shape.order() - 1]);
        // A line after each run keeps strides from being powers of two, which would crowd a few cache sets.
        let (run, pitch) = if last % 8 == 0 { (last, last + 8 / lanes) } else { (p, p) };
        let (place, cells) = (|cell: usize| cell / run * pitch + cell % run, samples / lanes * p);
        let mode = |(mode, &d): (usize, &usize)| {
            let stride = shape.stride(mode);
            let firsts = (0..cells).step_by(d * stride).flat_map(|slab| slab..slab + stride);
            (place(stride), firsts.map(|cell| place(cell) as u32).collect())
        };
        let modes = shape.sizes().iter().enumerate().map(mode).collect_vec();
        let lines = vec![Line::zeroed(); (place(cells) * lanes).div_ceil(8)];
        Self { shape: shape.clone(), lanes, samples, run, pitch, lines, modes }
    }
}

/// Takes steps on a centred copy of some samples, whose number is a multiple of their [`count`].
pub(crate) struct Visit<'a, T> {
    pub values: &'a [T],
    pub shape: &'a Shape,
    pub offset: Offset<'a>,
    pub steps: &'a [Step<'a>],
    pub sums: &'a mut Sums,
}

impl<T: Real> WithSimd for Visit<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        thread_local!(static BLOCK: Cell<Option<Block>> = Cell::default());
        let Self { values, shape, offset, steps, sums } = self;
        let (p, lanes, samples) = (shape.cells(), S::F64_LANES, values.len() / shape.cells());
        let kept = BLOCK
            .take()
            .filter(|block| (&block.shape, block.lanes) == (shape, lanes) && block.samples >= samples);
        let mut block = kept.unwrap_or_else(|| Block::new(shape, lanes, samples));
        let (vectors, run) = (cast_slice_mut::<_, S::f64s>(&mut block.lines), block.run);

        let mut runs = vectors.chunks_mut(block.pitch);
        for values in values.chunks_exact(lanes * p) {
            for (at, vectors) in (0..p).step_by(run).zip(&mut runs) {
                let (values, cells, vectors) =
                    (&values[at..], sums.cells.get_mut(at..at + run), &mut vectors[..run]);
                match offset {
                    Offset::Level(level) => fill(simd, values, p, Offset::Level(level), cells, vectors),
                    Offset::Cells(origin) => {
                        fill(simd, values, p, Offset::Cells(&origin[at..]), cells, vectors)
                    }
                }
            }
        }

        let (whitening, summing) = Step::split(steps, sums);
        let layout = (shape, &block.modes[..], values.len() / lanes);
        take_steps(simd, layout, vectors, whitening, sums);
        if let Some(norms) = &mut sums.norms {
            // The gaps between runs stay zero.
            for vectors in vectors.chunks_exact_mut(p / run * block.pitch).take(samples / lanes) {
                let mut roots = [add_norms(simd, vectors, norms)];
                if let Some(nu) = sums.tails {
                    cast_slice_mut::<_, f64>(&mut roots)
                        .iter_mut()
                        .for_each(|x| *x = t_weight(nu, p, *x).sqrt());
                    vectors.iter_mut().for_each(|vector| *vector = simd.mul_f64s(*vector, roots[0]));
                }
            }
        }
        take_steps(simd, layout, vectors, summing, sums);
        BLOCK.set(Some(block));
    }
}

/// Takes steps on the first `used` vectors of a block, whose modes lie as `modes` says.
#[inline(always)]
fn take_steps<S: Simd>(
    simd: S,
    (shape, modes, used): (&Shape, &[(usize, Vec<u32>)], usize),
    vectors: &mut [S::f64s],
    steps: &[Step<'_>],
    sums: &mut Sums,
) {
    for &Step { mode, triangle, summed } in steps {
        let (d, (stride, starts)) = (shape.sizes()[mode], &modes[mode]);
        let count = used / d;
        // A panel's worth at a time stays in the first cache.
        for starts in starts[..count]
            .chunks(count.div_ceil(count.div_ceil(panel::WIDTH / S::F64_LANES)).next_multiple_of(2))
        {
            let mut fibres = Fibres { vectors, d, stride: *stride, starts };
            if let Some(triangle) = triangle {
                triangle.multiply(simd, &mut fibres);
            }
            if summed && let Some(sums) = &mut sums.modes[mode] {
                sums.update(simd, &fibres);
            }
        }
    }
}

/// Fills at least four vectors with the first cells, less the offset, of samples that are `p` apart.
#[inline(always)]
fn fill<S: Simd, T: Real>(
    simd: S,
    values: &[T],
    p: usize,
    offset: Offset<'_>,
    mut sums: Option<&mut [f64]>,
    vectors: &mut [S::f64s],
) {
    let (mut samples, run) = ([values; 8], vectors.len());
    for lane in 0..S::F64_LANES {
        samples[lane] = &values[lane * p..][..run];
    }
    for group in 0..run.div_ceil(4) {
        let (i, mut tile, mut total) = (panel::quad(group, run), [simd.splat_f64s(0.0); 4], [0.0; 4]);
        let origin = match offset {
            Offset::Level(level) => &[level; 4],
            Offset::Cells(origin) => &origin[i..][..4],
        };
        for lane in 0..S::F64_LANES {
            let (x, out) = (&samples[lane][i..][..4], &mut cast_slice_mut::<_, [f64; 4]>(&mut tile)[lane]);
            for k in 0..4 {
                out[k] = x[k].widen() - origin[k];
                total[k] += out[k];
            }
        }
        vectors[i..][..4].copy_from_slice(&simd.deinterleave_shfl_f64s(tile));
        if let Some(sums) = &mut sums {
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
fn add_norms<S: Simd>(simd: S, vectors: &[S::f64s], norms: &mut Vec<f64>) -> S::f64s {
    let (mut sums, (quads, rest)) = ([simd.splat_f64s(0.0); 4], vectors.as_chunks::<4>());
    for quad in quads {
        for k in 0..4 {
            sums[k] = simd.mul_add_e_f64s(quad[k], quad[k], sums[k]);
        }
    }
    for &vector in rest {
        sums[0] = simd.mul_add_e_f64s(vector, vector, sums[0]);
    }
    norms.extend(
        cast_slice::<_, [f64; 4]>(&simd.interleave_shfl_f64s(sums))
            .iter()
            .map(|sums| sums.iter().sum::<f64>()),
    );
    simd.add_f64s(simd.add_f64s(sums[0], sums[1]), simd.add_f64s(sums[2], sums[3]))
}
