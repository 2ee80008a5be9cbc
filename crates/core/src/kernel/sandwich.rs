//! Some entries of V Δ V, for a symmetric V and a sparse symmetric Δ.
#![allow(clippy::needless_range_loop)]

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use faer::Mat;
use pulp::{Arch, Simd, WithSimd};

use super::{Working, dot};

/// The vectors of columns that are taken at a time. Δ times so many stays in the second cache.
const VECTORS: usize = 4;

/// Adds the `entries` of V Δ V to `image`, for the Δ that has `step` at the same entries.
///
/// They are (i, j) for i ≥ j, column by column, and include the diagonal.
pub(crate) fn add_sandwich<W: Working>(
    v: &Mat<W>,
    entries: &[(usize, usize)],
    step: &[f64],
    image: &mut [f64],
) {
    Arch::new().dispatch(Sandwich { v, entries, step, image });
}

pub(super) struct Sandwich<'a, W> {
    pub v: &'a Mat<W>,
    pub entries: &'a [(usize, usize)],
    pub step: &'a [f64],
    pub image: &'a mut [f64],
}

impl<W: Working> WithSimd for Sandwich<'_, W> {
    type Output = ();

    /// (V Δ V)\[i,j\] is the dot product of column i of V and column j of Δ V.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { v, entries, step, image } = self;
        let (d, lanes, zeros) = (v.nrows(), W::lanes::<S>(), [W::Vector::<S>::zeroed(); VECTORS]);
        let (mut across, mut product) = (vec![zeros; d], vec![zeros; d.next_multiple_of(lanes)]);
        let (mut columns, order, mut done) =
            (vec![W::Vector::<S>::zeroed(); 4 * d.div_ceil(lanes)], lane_order::<S, W>(simd), 0);
        for first in (0..d).step_by(VECTORS * lanes) {
            let width = (VECTORS * lanes).min(d - first);
            for a in 0..d {
                cast_slice_mut(&mut across[a])[..width].copy_from_slice(&v.col_as_slice(a)[first..][..width]);
            }
            product.fill(zeros);
            let mut own = zeros;
            for (&(i, j), &value) in entries.iter().zip(step).rev() {
                let (value, ours, theirs, out) =
                    (W::splat(simd, W::narrow(value)), across[i], across[j], &mut product[i]);
                for k in 0..VECTORS {
                    out[k] = W::mul_add(simd, value, theirs[k], out[k]);
                }
                // Going backwards, the diagonal entry ends a column.
                if i == j {
                    for k in 0..VECTORS {
                        out[k] = W::add(simd, out[k], own[k]);
                    }
                    own = zeros;
                } else {
                    for k in 0..VECTORS {
                        own[k] = W::mul_add(simd, value, ours[k], own[k]);
                    }
                }
            }
            for quad in (0..width).step_by(4) {
                let height = columns.len() / 4;
                for (at, rows) in product.chunks_exact(lanes).enumerate() {
                    let mut tile = [W::Vector::<S>::zeroed(); 4];
                    for lane in 0..lanes {
                        cast_slice_mut::<_, [W; 4]>(&mut tile)[lane] =
                            cast_slice::<_, [W; 4]>(&rows[order[lane] % lanes])[quad / 4];
                    }
                    let tile = W::deinterleave(simd, tile);
                    for k in 0..4 {
                        columns[k * height + at] = tile[k];
                    }
                }
                while let Some(&(i, j)) = entries.get(done).filter(|&&(_, j)| j < first + quad + 4) {
                    image[done] +=
                        dot(v.col_as_slice(i), cast_slice(&columns[(j - first - quad) * height..][..height]));
                    done += 1;
                }
            }
        }
    }
}

/// The lane in which [`Working::deinterleave`] puts each group of four values.
#[inline(always)]
fn lane_order<S: Simd, W: Working>(simd: S) -> [usize; 16] {
    let (mut tile, mut order) = ([W::Vector::<S>::zeroed(); 4], [0; 16]);
    for lane in 0..W::lanes::<S>() {
        cast_slice_mut::<_, [W; 4]>(&mut tile)[lane] = [W::narrow(lane as f64); 4];
    }
    let tile = W::deinterleave(simd, tile);
    for lane in 0..W::lanes::<S>() {
        order[cast_slice::<_, W>(&tile)[lane].widen() as usize] = lane;
    }
    order
}
