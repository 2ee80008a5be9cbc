//! Defect correction, for when a pass over all samples costs far more than a solve on a subsample.
//!
//! Each pass gives the partial traces of every mode. The subsample is corrected to have those very traces, and
//! solved. It then only has to tell how the modes move each other, which a few samples do well.

use itertools::Itertools;

use super::acceleration::Acceleration;
use super::held::{Corrected, Held};
use super::iterate::{Iterate, Update};
use super::precision;
use super::sweeps::{Limits, Order, sweep};
use super::traces::Traces;
use crate::{Error, Job, Result, Width};

/// The subsample's own solve cuts the residual by this much, which is more than a pass can confirm.
const INNER_GAIN: f64 = 0.01;
/// It goes no further than this share of the tolerance.
const INNER_FLOOR: f64 = 0.3;
/// A subsample that needs more sweeps than this is a poor guide anyway.
const INNER_SWEEPS: usize = 20;

/// Takes a pass and a step in all modes at a time, until the limits are reached.
///
/// Without a subsample, each mode is updated as if the others stood still.
pub(super) async fn correct_defects<U: Update>(
    iterate: &mut Iterate<U>,
    samples: &mut Traces,
    subsample: &mut Option<Held>,
    limits: Limits,
    job: &Job,
) -> Result<()> {
    let (modes, mut acceleration) = ((0..iterate.order()).collect_vec(), Acceleration::none());
    loop {
        let mut traces =
            iterate.pass(precision::choose(iterate, samples, 1, limits), samples, &modes).await?;
        if limits.reached(iterate) {
            iterate.forget_rough();
            if !iterate.unmeasured().is_empty() {
                traces = iterate.pass(Width::F64, samples, &modes).await?;
            }
        }
        job.report(iterate.residual())?;
        if limits.reached(iterate) {
            return Ok(());
        }
        if acceleration.retreats(iterate, None) {
            // A step in one mode always descends.
            iterate.step(&[iterate.worst_mode()], job)?;
            continue;
        }
        acceleration.before_pass_step(iterate);
        let corrected = subsample.as_ref().and_then(|subsample| {
            Corrected::new(samples.stratify(subsample, &iterate.roots), &iterate.roots, &traces)
        });
        match solve_corrected(iterate, corrected, limits.tol, job).await {
            Ok(()) => {}
            Err(Error::NoEstimate(_)) => {
                *subsample = None;
                iterate.step(&modes, job)?;
            }
            Err(error) => return Err(error),
        }
        acceleration.after_pass_step(iterate);
    }
}

pub(super) async fn solve_corrected<U: Update>(
    iterate: &mut Iterate<U>,
    corrected: Option<Corrected>,
    tol: f64,
    job: &Job,
) -> Result<()> {
    let Some(corrected) = corrected else { return iterate.step(&(0..iterate.order()).collect_vec(), job) };
    let limits = Limits::on_the_way(
        (INNER_GAIN * iterate.residual().min(1.0)).max(INNER_FLOOR * tol),
        INNER_SWEEPS * iterate.order(),
    );
    let (mut inner, order) =
        (Iterate::new(iterate.update.clone(), iterate.roots.clone()), Order::of(&iterate.roots));
    sweep(&mut inner, &mut Traces::Corrected(corrected), order, limits, &job.quiet()).await?;
    iterate.history.push(iterate.residual());
    iterate.restore(inner);
    iterate.forget();
    Ok(())
}
