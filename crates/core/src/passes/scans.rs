//! How an estimator asks for a further pass.
//!
//! An estimator is a state machine that stops at each pass. It is written as an `async fn`, so that the compiler
//! makes the states and an iteration stays a loop. There is no runtime: the only thing to await is [`Scans::run`].

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use itertools::Itertools;
use parking_lot::Mutex;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Accumulator, Listed, Request};
use crate::units::{Dealing, Origin};
use crate::{Axes, Job, Result, Samples, Transform, bail};

/// Fewer values are not worth a second thread.
const SHARED_VALUES: usize = 1 << 14;

/// The samples as one fit of a cross-validation sees them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct View {
    pub dealing: Dealing,
    /// The folds that are held out.
    pub without: Vec<usize>,
    /// Whether each sample is one long vector.
    pub is_flat: bool,
}

impl View {
    pub fn apply(&self, samples: &Samples) -> Samples {
        let is_kept = |origin: &Origin| !self.without.contains(&self.dealing.fold(origin.unit));
        let kept = samples.take(&samples.origins().iter().positions(is_kept).collect_vec());
        if self.is_flat { kept.flattened() } else { kept }
    }
}

/// The line between an estimator and its driver.
#[derive(Debug, Clone, Default)]
pub(crate) struct Scans {
    exchange: Arc<Mutex<Exchange>>,
    /// What every pass does to the samples first.
    pub view: Option<Arc<View>>,
    pub transform: Option<Arc<Transform>>,
    /// All the samples, transformed already, if the estimator holds them. Passes then need no driver.
    held: Option<(Arc<[Samples]>, Job)>,
    /// A [`Sketch`](super::Sketch) of the samples, once some pass has made one on its way.
    pub sketch: Arc<OnceLock<Vec<Samples>>>,
}

/// The result of steps that ask the driver for nothing.
pub(crate) fn at_once<T>(steps: impl Future<Output = Result<T>>) -> Result<T> {
    match std::pin::pin!(steps).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => bail!(Input, "samples in memory were asked for again"),
    }
}

#[derive(Debug, Default)]
struct Exchange {
    request: Option<Request>,
    reply: Option<Result<Accumulator>>,
    count: u64,
}

impl Scans {
    /// The same line, with passes that run over these samples.
    pub fn holding(&self, samples: &[Samples], job: &Job) -> Self {
        Self { held: Some((samples.into(), job.clone())), ..self.clone() }
    }

    /// The same line, with passes that the driver runs.
    pub fn scanning(&self) -> Self {
        Self { held: None, ..self.clone() }
    }

    /// The same line, with passes over a view of the samples.
    pub fn viewing(&self, view: View) -> Self {
        let seen = |batches: &[Samples]| {
            batches.iter().map(|samples| view.apply(samples)).filter(|seen| !seen.is_empty()).collect()
        };
        let held = self.held.as_ref().map(|(batches, job)| (seen(batches), job.clone()));
        Self { held, view: Some(view.into()), sketch: Arc::default(), ..self.clone() }
    }

    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// Waits until a pass has been run over all the samples.
    pub async fn run<P: Listed>(&self, axes: &Axes, request: P::Request) -> Result<P> {
        let Some((batches, job)) = &self.held else {
            return Ok(self.accumulate(Request::new::<P>(axes, request)).await?.finish()?.0);
        };
        let (n, p) = (batches.iter().map(Samples::len).sum::<usize>(), axes.shape().cells());
        let parts = rayon::current_num_threads().min(n * p / SHARED_VALUES).min(n).max(1);
        // Several pieces for each part share out the samples that cost more, such as those with gaps.
        let pieces = batches
            .iter()
            .flat_map(|batch| batch.chunks(n.div_ceil(if parts > 1 { 2 * parts } else { 1 }).max(1)))
            .collect::<Vec<_>>();
        let part = |part: usize| {
            let mut pass = P::open(axes, &request, job)?;
            pieces
                .iter()
                .skip(part)
                .step_by(parts)
                .try_for_each(|samples| job.check().and_then(|()| pass.push(samples)))?;
            Ok(pass)
        };
        if parts == 1 {
            return part(0);
        }
        let mut passes = (0..parts).into_par_iter().map(part).collect::<Result<Vec<_>>>()?;
        let mut whole = passes.remove(0);
        passes
            .into_iter()
            .try_for_each(|pass| pass.state().and_then(|(state, samples)| whole.merge(state, samples)))?;
        Ok(whole)
    }

    /// The same for any pass, which is left as its driver sees it.
    pub async fn accumulate(&self, mut request: Request) -> Result<Accumulator> {
        if let Some((batches, job)) = &self.held {
            let mut pass = request.accumulator(job);
            return batches.iter().try_for_each(|samples| pass.push(samples)).map(|()| pass);
        }
        (request.view, request.transform) = (self.view.clone(), self.transform.clone());
        self.exchange.lock().request = Some(request);
        std::future::poll_fn(|_| self.exchange.lock().reply.take().map_or(Poll::Pending, Poll::Ready)).await
    }

    /// How many passes have been run, after the first.
    pub fn count(&self) -> u64 {
        self.exchange.lock().count
    }

    /// The pass that the estimator is waiting for.
    pub fn take_request(&self) -> Option<Request> {
        self.exchange.lock().request.take()
    }

    pub fn reply(&self, pass: Result<Accumulator>) {
        let mut exchange = self.exchange.lock();
        exchange.count += u64::from(pass.is_ok());
        exchange.reply = Some(pass);
    }
}
