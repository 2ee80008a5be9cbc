//! The flip-flop iteration: Θ_k ← (the mode Gram of the samples with the other modes whitened)⁻¹, mode by mode.

use super::acceleration::Acceleration;
use super::iterate::{Iterate, Update};
use super::precision;
use super::traces::Traces;
use crate::{Job, Result, Width};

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
    /// Whether passes may run in `f32`.
    pub allows_rough: bool,
    /// Whether the last residual is reported, and must therefore be measured in `f64`.
    pub is_final: bool,
}

impl Limits {
    /// For a model that only leads to another.
    pub fn on_the_way(tol: f64, steps: usize) -> Self {
        Self { tol, steps, allows_rough: true, is_final: false }
    }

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
        let width = precision::choose(iterate, samples, iterate.order(), limits);
        iterate.measure_in(width, samples, &[mode]).await?;
        if acceleration.retreats(iterate, Some(mode)) {
            continue;
        }
        job.report(iterate.residual())?;
        if limits.reached(iterate) {
            if limits.is_final {
                iterate.forget_rough();
            }
            let width = if limits.is_final { Width::F64 } else { width };
            iterate.measure_in(width, samples, &iterate.unmeasured()).await?;
        }
        if !limits.reached(iterate) {
            iterate.step(&[mode], job)?;
            mode = (mode + 1) % iterate.order();
            acceleration.after_step(iterate, mode, limits.tol);
        }
    }
    Ok(())
}
