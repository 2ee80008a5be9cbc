//! The flip-flop iteration: Θ_k ← (the mode Gram of the samples with the other modes whitened)⁻¹, mode by mode.

use super::acceleration::Acceleration;
use super::iterate::{Iterate, Update};
use super::traces::Traces;
use crate::{Job, Result};

/// Which mode a step updates.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// Each in turn: Algorithm 1 of Franks, Oliveira, Ramachandran and Walter.
    Cyclic,
    /// The one with the largest residual: their Algorithm 2.
    Greedy,
    /// Each in turn from this one, with an extrapolation after every sweep.
    Accelerated { first: usize },
}

/// When an iteration ends.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub tol: f64,
    pub steps: usize,
}

impl Limits {
    pub fn reached<U: Update>(self, iterate: &Iterate<U>) -> bool {
        iterate.residual() <= self.tol || iterate.steps() >= self.steps
    }
}

/// Steps until the limits are reached. The residual of every mode is then known.
pub(super) async fn sweep<U: Update>(
    iterate: &mut Iterate<U>,
    samples: &mut Traces,
    order: Order,
    limits: Limits,
    job: &Job,
) -> Result<()> {
    let (mut mode, mut acceleration) = match order {
        Order::Accelerated { first } => (first, Acceleration::of_sweeps(first)),
        Order::Cyclic | Order::Greedy => (0, Acceleration::none()),
    };
    while !(iterate.unmeasured().is_empty() && limits.reached(iterate)) {
        if order == Order::Greedy {
            iterate.measure_all(samples).await?;
            mode = iterate.worst_mode();
        }
        iterate.measure(samples, &[mode]).await?;
        if acceleration.retreats(iterate, Some(mode)) {
            continue;
        }
        job.report(iterate.residual())?;
        if limits.reached(iterate) {
            iterate.measure(samples, &iterate.unmeasured()).await?;
        }
        if !limits.reached(iterate) {
            iterate.step(&[mode], job)?;
            mode = (mode + 1) % iterate.order();
            acceleration.after_step(iterate, mode, limits.tol);
        }
    }
    Ok(())
}
