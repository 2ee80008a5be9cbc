//! The samples of one array, and what to do about incomplete ones.

use kronfusion_core::{Axes, Message, Missing, Part, Samples, message};

use crate::{Error, Result};

/// The error of a sample that lacks a cell, with the ways to go on.
pub fn incomplete(cause: Message) -> Error {
    Error::input(cause.or(message![
        "use ",
        Part::set("missing", "em"),
        " to fit its other cells, or ",
        Part::set("missing", "drop"),
        " to skip such samples"
    ]))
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
    /// Turns each value that equals a code into a missing cell.
    pub fn without(mut self, code: Option<f64>) -> Result<Self> {
        for (run, code) in self.runs.iter_mut().zip(code.into_iter().cycle()) {
            run.samples = run.samples.without(code)?;
        }
        Ok(self)
    }

    /// Fails on an infinity, and on a missing cell unless that is allowed. Returns the samples that are dropped.
    pub fn keep_usable(&mut self, missing: Missing) -> Result<Self> {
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
                let values = sample.first_non_finite().map(|_| sample.to_f64()).unwrap_or_default();
                let (gap, infinity) =
                    (values.iter().position(|x| x.is_nan()), values.iter().position(|x| x.is_infinite()));
                match (missing, gap, infinity) {
                    (Missing::Drop, Some(_), _) => lacking.push(at),
                    (_, _, Some(cell)) => {
                        let message = message![
                            format!("a sample has an infinity ({}) at cell ", values[cell]), run.axes.cell(cell);
                            "correct it, or filter that row out"
                        ];
                        return Err(Error::input(message).at(row));
                    }
                    (Missing::Error, Some(cell), _) => {
                        return Err(incomplete(message![
                            "a sample has a null cell or a NaN at cell ",
                            run.axes.cell(cell)
                        ])
                        .at(row));
                    }
                    _ => complete.push(at),
                }
            }
            dropped.runs.extend((!lacking.is_empty()).then(|| run.take(&lacking)));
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
