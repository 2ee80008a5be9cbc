//! The samples of one array, and what to do about incomplete ones.

use itertools::Itertools;
use kronfusion_core::{Axes, Missing, Samples};

use crate::{Error, Result};

const DROP: &str = "to skip such samples, use missing: 'drop' in SQL or --missing drop";

/// Samples of one shape.
#[derive(Debug, Clone)]
pub struct Run {
    /// The row of each sample, ascending.
    pub rows: Vec<usize>,
    /// Their shape, with any names and labels.
    pub axes: Axes,
    /// Their values.
    pub samples: Samples,
}

/// What an array holds. Null rows are in neither list.
#[derive(Debug, Clone, Default)]
pub struct Tensors {
    /// The samples, in the order of their rows.
    pub runs: Vec<Run>,
    /// The rows that have a null cell.
    pub holes: Vec<usize>,
}

impl Tensors {
    /// Fails on an infinity. A NaN or a null cell fails too, or else its row ends up among the `holes`.
    pub fn finite(mut self, missing: Missing) -> Result<Self> {
        if let (Some(&row), Missing::Error) = (self.holes.first(), missing) {
            return Err(Error::Sample { row, message: format!("a sample has a null cell; {DROP}") });
        }
        for run in self.runs.iter_mut().filter(|run| run.samples.first_non_finite().is_some()) {
            let mut complete = Vec::new();
            for (at, &row) in run.rows.iter().enumerate() {
                let sample = run.samples.slice(at..at + 1);
                let Some((cell, value)) = sample.first_non_finite() else {
                    complete.push(at);
                    continue;
                };
                if missing == Missing::Drop && sample.to_f64().iter().any(|value| value.is_nan()) {
                    self.holes.push(row);
                    continue;
                }
                let cell = describe_cell(&run.axes, cell);
                let message = match value.is_nan() {
                    true => format!("a sample has NaN at cell {cell}; {DROP}"),
                    false => format!(
                        "a sample has an infinity ({value}) at cell {cell}; correct it, or filter that row out"
                    ),
                };
                return Err(Error::Sample { row, message });
            }
            run.rows = complete.iter().map(|&at| run.rows[at]).collect();
            run.samples = run.samples.take(&complete);
        }
        self.runs.retain(|run| !run.rows.is_empty());
        Ok(self)
    }
}

fn describe_cell(axes: &Axes, cell: usize) -> String {
    format!(
        "[{}]",
        axes.shape().indices(cell).enumerate().map(|(mode, index)| axes.label(mode, index)).join(", ")
    )
}
