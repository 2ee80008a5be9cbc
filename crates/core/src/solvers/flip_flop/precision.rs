//! Which passes may run in `f32`, at about twice the speed.
//!
//! Each pass corrects what the ones before got wrong. So a pass needs only to be more accurate than the model that it
//! leads to, and only those that give the final residual need `f64`.

use super::iterate::{Iterate, Update};
use super::rounding;
use super::sweeps::Limits;
use super::traces::Traces;
use crate::Width;

/// Samples that are whitened in place gather about so many times the errors of one pass.
const IN_PLACE: f64 = 3.0;
/// Near its rounding, an iteration that leaves more than this of its residual may be stuck on that.
const SLOW: f64 = 0.5;
const NEAR: f64 = 30.0;
/// What one step is taken to leave of the residual, until two have been seen.
const FIRST_RATE: f64 = 0.05;
/// Later steps are always exact, in case the rounding has been underestimated.
const MOST_STEPS: usize = 100;

/// The width for the next pass of an iteration that takes `period` steps to move every mode.
pub(super) fn choose<U: Update>(
    iterate: &Iterate<U>,
    samples: &Traces,
    period: usize,
    limits: Limits,
) -> Width {
    let history = &iterate.history;
    let is_allowed = limits.allows_rough && history.len() < MOST_STEPS.min(limits.steps);
    let Some(values) = samples.values_for_f32().filter(|_| is_allowed) else { return Width::F64 };
    let recent = &history[history.len().saturating_sub(period + 1)..];
    let (rate, last) = match *recent {
        [] => (FIRST_RATE, f64::INFINITY),
        [only] => (FIRST_RATE, only),
        [first, .., last] => ((last / first).powf(((recent.len() - 1) as f64).recip()).min(1.0), last),
    };
    let gathered = if matches!(samples, Traces::Whitened(_)) { IN_PLACE } else { 1.0 };
    let (now, noise) = (last * rate, gathered * rounding::of_rough_pass(&iterate.roots, values));
    let is_needed = match period {
        1 => now <= limits.tol,
        // With two modes, the last step makes its own mode's residual zero, if its trace was exact.
        2 => now * rate <= limits.tol,
        // With more, the end takes a pass of its own in any case.
        _ => false,
    };
    let is_harmless = noise <= limits.tol.max(now * rate);
    let is_stuck = last <= NEAR * noise && rate.powi(period as i32) > SLOW;
    if is_harmless && !is_stuck && !(is_needed && limits.is_final) { Width::F32 } else { Width::F64 }
}
