//! The samples of one array, and what to do about incomplete ones.

use kronfusion_core::{Axes, Message, Missing, Part, Samples, message};

use crate::{Error, Result};

/// The error of a sample that lacks a cell, with the ways to go on.
pub fn incomplete(cause: Message) -> Error {
    Error::input(cause.or(message!["to skip such samples, use ", Part::set("missing", "drop")]))
}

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
    /// The rows that have a null in place of a list of cells, and so no shape. A null cell is a NaN.
    pub holes: Vec<usize>,
}

impl Tensors {
    /// Fails on an infinity. A missing cell fails too, unless such samples are dropped: then they are returned.
    pub fn keep_complete(&mut self, missing: Missing) -> Result<Self> {
        if let (Some(&row), Missing::Error) = (self.holes.first(), missing) {
            return Err(incomplete("a sample has a null cell or a null list of cells".into()).at(row));
        }
        let mut dropped = Self { runs: Vec::new(), holes: std::mem::take(&mut self.holes) };
        for run in &mut self.runs {
            if run.samples.check_finite() {
                continue;
            }
            let (mut complete, mut lacking) = (Vec::new(), Vec::new());
            for (at, &row) in run.rows.iter().enumerate() {
                let sample = run.samples.slice(at..at + 1);
                match sample.first_non_finite() {
                    None => complete.push(at),
                    Some(_) if missing == Missing::Drop && sample.to_f64().iter().any(|x| x.is_nan()) => {
                        lacking.push(at)
                    }
                    Some((cell, value)) if value.is_nan() => {
                        return Err(incomplete(message![
                            "a sample has a null cell or a NaN at cell ",
                            run.axes.cell(cell)
                        ])
                        .at(row));
                    }
                    Some((cell, value)) => {
                        let message = message![
                            format!("a sample has an infinity ({value}) at cell "), run.axes.cell(cell);
                            "correct it, or filter that row out"
                        ];
                        return Err(Error::input(message).at(row));
                    }
                }
            }
            dropped.runs.push(run.take(&lacking));
            *run = run.take(&complete);
        }
        self.runs.retain(|run| !run.rows.is_empty());
        Ok(dropped)
    }
}

impl Run {
    /// The samples at these places in the run, which ascend.
    pub fn take(&self, places: &[usize]) -> Self {
        let samples = match places.first().zip(places.last()) {
            _ if places.len() == self.rows.len() => self.samples.clone(),
            Some((&first, &last)) if last - first + 1 == places.len() => self.samples.slice(first..last + 1),
            _ => self.samples.take(places),
        };
        Self { rows: places.iter().map(|&at| self.rows[at]).collect(), axes: self.axes.clone(), samples }
    }
}
