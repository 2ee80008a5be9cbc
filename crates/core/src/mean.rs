//! Which mean is subtracted from the samples.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::kernel::Real;
use crate::{Alignment, Error, Part, Result, Shape, bail, ensure};

/// The structure of the mean.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Centring {
    /// Each cell has its own mean.
    Cell,
    /// One mean over all cells.
    Grand,
    /// Nothing is subtracted.
    Zero,
    /// Each combination of indices of these modes, counted from 0, has its own mean.
    Modes(Vec<usize>),
}

impl Centring {
    /// What is used when nothing is asked: one sample less its own cell means would be zero.
    pub fn default_for(n: u64) -> Self {
        if n == 1 { Self::Grand } else { Self::Cell }
    }

    /// Fails if a mode is not one of `shape`.
    pub fn check(&self, shape: &Shape) -> Result<()> {
        let Self::Modes(modes) = self else { return Ok(()) };
        ensure!(
            modes.iter().all(|&mode| mode < shape.order()),
            Input,
            [
                Part::setting("mean"),
                format!(" names a mode that is out of range for samples of shape {shape}")
            ]
        );
        Ok(())
    }

    /// The same mean once the modes have been reordered.
    pub(crate) fn aligned(&self, alignment: &Alignment) -> Self {
        let Self::Modes(modes) = self else { return self.clone() };
        Self::Modes(alignment.modes().positions(|(old, _)| modes.contains(&old)).collect())
    }

    /// Whether every cell gets a mean of its own.
    pub(crate) fn is_per_cell(&self, shape: &Shape) -> bool {
        let free = |modes: &[usize]| {
            modes.iter().map(|&mode| shape.sizes()[mode]).product::<usize>() == shape.cells()
        };
        match self {
            Self::Cell => true,
            Self::Grand => free(&[]),
            Self::Zero => false,
            Self::Modes(modes) => free(modes),
        }
    }

    /// For each cell, which of the sets of cells that share a mean it is in; and how many sets there are.
    pub(crate) fn sets(&self, shape: &Shape) -> (Vec<usize>, usize) {
        let modes = match self {
            Self::Cell => (0..shape.order()).collect(),
            Self::Grand | Self::Zero => Vec::new(),
            Self::Modes(modes) => modes.clone(),
        };
        let (mut strides, mut sets) = (vec![0; shape.order()], 1);
        for mode in modes.into_iter().rev() {
            strides[mode] = sets;
            sets *= shape.sizes()[mode];
        }
        (shape.positions(&strides), sets)
    }

    /// The mean of this structure that is nearest to the cell means: one value, or one per cell.
    pub(crate) fn fit(&self, shape: &Shape, cell_means: &[f64]) -> Vec<f64> {
        match self {
            Self::Cell => cell_means.to_vec(),
            Self::Grand => vec![level(cell_means)],
            Self::Zero => vec![0.0],
            Self::Modes(_) => {
                let (class_of, classes) = self.sets(shape);
                // Summing differences from a member keeps the mean of a constant class exact.
                let (mut member, mut sums) = (vec![0.0; classes], vec![0.0; classes]);
                class_of.iter().zip(cell_means).for_each(|(&class, &x)| member[class] = x);
                class_of.iter().zip(cell_means).for_each(|(&class, &x)| sums[class] += x - member[class]);
                let size = (shape.cells() / classes) as f64;
                class_of.iter().map(|&class| member[class] + sums[class] / size).collect()
            }
        }
    }
}

/// The mean of some values, exact if they are all equal.
pub(crate) fn level<T: Real>(values: &[T]) -> f64 {
    let first = values[0].widen();
    let (groups, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    crate::kernel::vectorised!(for group in groups {
        sums.iter_mut().zip(group).for_each(|(sum, x)| *sum += x.widen() - first);
    });
    first
        + (sums.iter().sum::<f64>() + rest.iter().map(|x| x.widen() - first).sum::<f64>())
            / values.len() as f64
}

/// As users write it: `cell`, `grand`, `zero`, or modes counted from 1 and joined by commas.
impl fmt::Display for Centring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cell => f.write_str("cell"),
            Self::Grand => f.write_str("grand"),
            Self::Zero => f.write_str("zero"),
            Self::Modes(modes) => write!(f, "{}", modes.iter().map(|mode| mode + 1).format(",")),
        }
    }
}

impl FromStr for Centring {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mode = |word: &str| word.trim().parse::<u8>().ok()?.checked_sub(1).map(usize::from);
        match text.to_ascii_lowercase().as_str() {
            "cell" => Ok(Self::Cell),
            "grand" => Ok(Self::Grand),
            "zero" => Ok(Self::Zero),
            modes => match modes.split(',').map(mode).collect::<Option<Vec<_>>>() {
                Some(modes) => Ok(Self::Modes(modes.into_iter().sorted().dedup().collect())),
                None => bail!(
                    Option,
                    "mean is 'cell', 'grand', 'zero' or a list of modes, by name or counted from 1, not '{text}'"
                ),
            },
        }
    }
}
