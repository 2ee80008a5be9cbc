//! What a computation needs from whoever runs it: memory, a place to report progress, and a way to be stopped.

use std::fmt::Debug;
use std::sync::Arc;

use crate::{Error, Message, Plain, Result, Wording};

/// Watches running computations, which call it from any thread.
pub trait Monitor: Debug + Send + Sync {
    /// Whether to stop. Solvers ask between iterations.
    fn cancelled(&self) -> bool;

    /// Receives the latest residual of a solver.
    fn residual(&self, residual: f64);

    /// Receives the number of edges that a search for a graph has reached.
    fn edges(&self, _edges: usize) {}

    /// Grants or refuses memory. What is `optional` only saves time, and should leave room for what is not.
    fn reserve(&self, bytes: usize, optional: bool) -> bool;

    /// Takes back memory that was granted.
    fn release(&self, bytes: usize);

    /// The most bytes of samples that an accumulator should keep, given those of a subsample that steers scans well.
    fn most_kept(&self, _subsample: usize) -> usize {
        usize::MAX
    }

    /// How the problems and notes of a result are worded.
    fn wording(&self) -> &dyn Wording {
        &Plain
    }
}

/// A handle on a [`Monitor`]. The default has none: it grants all memory and never cancels.
#[derive(Debug, Clone, Default)]
pub struct Job {
    monitor: Option<Arc<dyn Monitor>>,
    quiet: bool,
}

impl Job {
    /// A job that `monitor` watches.
    pub fn new(monitor: Arc<dyn Monitor>) -> Self {
        Self { monitor: Some(monitor), quiet: false }
    }

    /// The same job for an inner solver, whose residuals would mean nothing to a user.
    pub(crate) fn quiet(&self) -> Self {
        Self { quiet: true, ..self.clone() }
    }

    /// Fails if the job was cancelled.
    pub fn check(&self) -> Result<()> {
        if self.monitor.as_ref().is_some_and(|monitor| monitor.cancelled()) {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }

    pub(crate) fn report(&self, residual: f64) -> Result<()> {
        self.monitor.iter().filter(|_| !self.quiet).for_each(|monitor| monitor.residual(residual));
        self.check()
    }

    pub(crate) fn report_edges(&self, edges: usize) -> Result<()> {
        self.monitor.iter().for_each(|monitor| monitor.edges(edges));
        self.check()
    }

    pub(crate) fn most_kept(&self, subsample: usize) -> usize {
        self.monitor.as_ref().map_or(usize::MAX, |monitor| monitor.most_kept(subsample))
    }

    /// A message in the words of whoever runs the job.
    pub fn say(&self, message: &Message) -> String {
        message.worded(self.monitor.as_ref().map_or(&Plain, |monitor| monitor.wording()))
    }

    /// A lease on no memory yet.
    pub fn lease(&self) -> Lease {
        Lease { job: self.clone(), bytes: 0 }
    }

    /// A lease on memory that the computation can do without.
    pub(crate) fn try_lease(&self, bytes: usize) -> Option<Lease> {
        let mut lease = self.lease();
        lease.resize(bytes, true).then_some(lease)
    }

    /// A lease on memory that `purpose` cannot do without.
    pub fn require(&self, bytes: usize, purpose: impl FnOnce() -> String) -> Result<Lease> {
        let mut lease = self.lease();
        if lease.resize(bytes, false) { Ok(lease) } else { Err(Error::out_of_memory(&purpose(), bytes)) }
    }
}

/// Memory that is held until this is dropped.
#[derive(Debug)]
pub struct Lease {
    job: Job,
    bytes: usize,
}

impl Lease {
    /// The bytes that the monitor knows of.
    pub(crate) fn counted(&self) -> usize {
        if self.job.monitor.is_some() { self.bytes } else { 0 }
    }

    /// Returns whether the lease now has this size. Shrinking always succeeds.
    pub fn resize(&mut self, bytes: usize, optional: bool) -> bool {
        match &self.job.monitor {
            Some(monitor) if bytes < self.bytes => monitor.release(self.bytes - bytes),
            Some(monitor) if bytes > self.bytes && !monitor.reserve(bytes - self.bytes, optional) => {
                return false;
            }
            _ => {}
        }
        self.bytes = bytes;
        true
    }
}

/// The copy holds no memory until it is resized, as what it stands for is shared with the original.
impl Clone for Lease {
    fn clone(&self) -> Self {
        self.job.lease()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0, true);
    }
}
