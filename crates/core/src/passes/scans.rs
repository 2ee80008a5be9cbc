//! How an estimator asks for a further pass.
//!
//! An estimator is a state machine that stops at each pass. It is written as an `async fn`, so that the compiler
//! makes the states and an iteration stays a loop. There is no runtime: the only thing to await is [`Scans::run`].

use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use super::{Accumulator, Listed, Request};
use crate::{Axes, Result};

/// The line between an estimator and its driver.
#[derive(Debug, Clone, Default)]
pub(crate) struct Scans(Arc<Mutex<Exchange>>);

#[derive(Debug, Default)]
struct Exchange {
    request: Option<Request>,
    reply: Option<Result<Accumulator>>,
    count: u64,
}

impl Scans {
    /// Waits until the driver has run a pass over all the samples.
    pub async fn run<P: Listed>(&self, axes: &Axes, request: P::Request) -> Result<P> {
        self.0.lock().request = Some(Request::new::<P>(axes, request));
        let reply = std::future::poll_fn(|_| self.0.lock().reply.take().map_or(Poll::Pending, Poll::Ready));
        Ok(reply.await?.finish()?.0)
    }

    /// How many passes have been run, after the first.
    pub fn count(&self) -> u64 {
        self.0.lock().count
    }

    /// The pass that the estimator is waiting for.
    pub fn take_request(&self) -> Option<Request> {
        self.0.lock().request.take()
    }

    pub fn reply(&self, pass: Result<Accumulator>) {
        let mut exchange = self.0.lock();
        exchange.count += u64::from(pass.is_ok());
        exchange.reply = Some(pass);
    }
}
