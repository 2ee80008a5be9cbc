//! What the arithmetic kernels work on.

use super::Ahead;

/// Vectors of fibres. Index i of those that start at `at` is `vectors[at + i * stride]`.
pub(super) struct Fibres<'a, V, A> {
    pub vectors: &'a mut [V],
    pub d: usize,
    pub stride: usize,
    pub starts: A,
    pub ahead: &'a Ahead,
}

/// Where vectors of fibres start: so many side by side, or at listed places.
pub(super) trait Starts: Copy {
    fn count(self) -> usize;

    fn at(self, vector: usize) -> usize;
}

impl Starts for usize {
    #[inline(always)]
    fn count(self) -> usize {
        self
    }

    #[inline(always)]
    fn at(self, vector: usize) -> usize {
        vector
    }
}

impl Starts for &[u32] {
    #[inline(always)]
    fn count(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn at(self, vector: usize) -> usize {
        self[vector] as usize
    }
}

impl<V, A> Fibres<'_, V, A> {
    /// Index `first` and the next ones, by where a fibre starts. Having one length, they share a bounds check.
    #[inline(always)]
    pub fn rows<const N: usize>(&self, first: usize) -> [&[V]; N] {
        let (length, mut rows) = (self.vectors.len() - (self.d - 1) * self.stride, [&self.vectors[..0]; N]);
        for (i, row) in rows.iter_mut().enumerate() {
            *row = &self.vectors[(first + i) * self.stride..][..length];
        }
        rows
    }
}
