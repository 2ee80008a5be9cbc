//! The shape of a sample.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use crate::{Result, ensure};

/// The most modes a sample may have.
pub const MAX_ORDER: usize = 32;
/// The most cells a sample may have, which is what an Arrow fixed-size list can hold.
pub const MAX_CELLS: usize = i32::MAX as usize;

/// The sizes d_1 × … × d_L of a row-major tensor: at least one mode, and none of them empty.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape(Arc<[usize]>);

impl Shape {
    /// Checks the sizes against [`MAX_ORDER`] and [`MAX_CELLS`].
    pub fn new<D>(sizes: impl IntoIterator<Item = D>) -> Result<Self>
    where
        D: TryInto<usize> + fmt::Display + Copy,
    {
        let given = sizes.into_iter().take(MAX_ORDER + 1).collect_vec();
        ensure!((1..=MAX_ORDER).contains(&given.len()), Input, "a shape has from 1 to {MAX_ORDER} modes");
        let sizes = given.iter().map(|&d| d.try_into().unwrap_or(0)).collect_vec();
        ensure!(!sizes.contains(&0), Input, "shape {} has a size below 1", given.iter().join("x"));
        let cells = sizes.iter().fold(1usize, |p, &d| p.saturating_mul(d));
        ensure!(
            cells <= MAX_CELLS,
            Input,
            "shape {} has more than {MAX_CELLS} cells",
            given.iter().join("x")
        );
        Ok(Self(sizes.into()))
    }

    /// The size d_k of each mode.
    pub fn sizes(&self) -> &[usize] {
        &self.0
    }

    /// The number of modes, L.
    pub fn order(&self) -> usize {
        self.0.len()
    }

    /// The number of cells, p.
    pub fn cells(&self) -> usize {
        self.0.iter().product()
    }

    /// The number of fibres that one sample has along a mode, m_k = p / d_k.
    pub fn fibres(&self, mode: usize) -> usize {
        self.cells() / self.0[mode]
    }

    /// The distance between cells whose indices differ by one in `mode`.
    pub fn stride(&self, mode: usize) -> usize {
        self.0[mode + 1..].iter().product()
    }

    /// The index in each mode of the cell at a row-major position.
    pub fn indices(&self, cell: usize) -> impl Iterator<Item = usize> {
        (0..self.order()).map(move |mode| cell / self.stride(mode) % self.0[mode])
    }

    /// Where each cell is, in row-major order, in a buffer with these strides.
    pub fn positions(&self, strides: &[usize]) -> Vec<usize> {
        let steps =
            self.sizes().iter().zip(strides).map(|(&d, &stride)| (0..d).map(|i| i * stride).collect());
        crate::grid::outer(&steps.collect::<Vec<Vec<_>>>(), 0, |a, b| a + b)
    }

    /// The same cells as one long mode.
    pub fn flattened(&self) -> Self {
        Self([self.cells()].into())
    }

    /// Σ d_k², the numbers in one matrix per mode.
    pub fn factor_entries(&self) -> usize {
        self.0.iter().fold(0, |sum: usize, &d| sum.saturating_add(d.saturating_mul(d)))
    }

    /// Converts a mode that a user counted from 1.
    pub fn mode(&self, counted_from_one: i64) -> Result<usize> {
        let order = self.order();
        ensure!(
            (1..=order as i64).contains(&counted_from_one),
            Input,
            "mode {counted_from_one} is out of range: shape {self} has modes 1 to {order}"
        );
        Ok(counted_from_one as usize - 1)
    }

    /// Fails unless samples of this shape suit a model of that one.
    pub(crate) fn expect_of_model(&self, model: &Self) -> Result<()> {
        ensure!(self == model, Input, "the samples have shape {self}, but the model has shape {model}");
        Ok(())
    }

    /// Fails unless `other` is the same shape.
    pub fn expect(&self, other: &Self) -> Result<()> {
        ensure!(
            self == other,
            ShapesDiffer,
            [format!("shapes differ: {self} and {other}"); "select the rows of one shape, or group by it"]
        );
        Ok(())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.iter().format("x"))
    }
}
