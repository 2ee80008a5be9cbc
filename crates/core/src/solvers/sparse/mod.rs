//! The penalised problems behind a sparse model, and the choice of their penalty.

mod family;
mod penalty;

pub(crate) use self::family::{Family, Penalised, Solved, unit_penalties};
pub(crate) use self::penalty::{Choice, near, reachable};
use crate::{GramAccumulator, Grams, Job, Matrix, Options, Penalty, Result, Shape};

/// What a sparse solver found, on the scale of its problem.
#[derive(Debug, Clone)]
pub(crate) struct Factors {
    pub factors: Vec<Matrix>,
    pub residual: f64,
    pub iterations: usize,
}

/// The memory that a sparse estimator cannot do without.
pub(crate) fn solver_bytes(shape: &Shape) -> usize {
    super::teralasso::solver_bytes(shape).saturating_add(GramAccumulator::bytes_for(shape))
}

/// The factors of a sum model, for the Grams over their variance, under the penalty that the options ask for.
pub(crate) fn solve_sum(grams: &Grams, options: &Options, job: &Job) -> Result<(Choice, Factors)> {
    match options.penalty() {
        Penalty::Count => super::graph::search_sum(grams, options, job),
        penalty => Family::of_sum(grams, penalty)?.choose(options, job),
    }
}
