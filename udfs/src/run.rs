//! One execution of a plan, as the accumulators and solvers in it see it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use kronfusion_core::{Job, Monitor, Plain, Wording};
use parking_lot::Mutex;

use crate::Progress;
use crate::memory::pool_size;

/// Makes estimators keep only a subsample, and scan again for the rest, although memory would hold all samples.
///
/// Add it to a `SessionConfig` as an extension, where keeping a sample costs more than reading it again.
#[derive(Debug, Clone, Copy)]
pub struct Subsampling {
    /// The share of a useful subsample to keep for each group.
    pub share: f64,
    /// The most bytes to keep for all groups together, unless the statistics of one are large beside that.
    pub most_bytes: usize,
}

/// The words of a session's front end, as an extension of its `SessionConfig`.
#[derive(Debug)]
pub struct FrontEnd(pub Arc<dyn Wording>);

/// The memory and the cancellation of one execution.
#[derive(Debug)]
pub struct Run {
    reservation: MemoryReservation,
    limit: usize,
    subsampling: Option<Subsampling>,
    /// The most that one solver will need.
    headroom: AtomicUsize,
    cancelled: AtomicBool,
    progress: Option<Arc<Progress>>,
    front_end: Option<Arc<FrontEnd>>,
}

impl Run {
    /// A run on the context's memory pool.
    pub fn new(context: &TaskContext) -> Self {
        Self {
            reservation: MemoryConsumer::new("kronfusion").register(context.memory_pool()),
            limit: pool_size(&context.runtime_env()),
            subsampling: context.session_config().get_extension().as_deref().copied(),
            headroom: AtomicUsize::new(0),
            cancelled: AtomicBool::new(false),
            progress: context.session_config().get_extension(),
            front_end: context.session_config().get_extension(),
        }
    }

    /// Stops every solver of this run at its next iteration.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// This run, as core takes it.
    pub fn job(self: &Arc<Self>) -> Job {
        Job::new(Arc::clone(self) as _)
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Keeps this much free of kept samples.
    pub(crate) fn expect_solver(&self, bytes: usize) {
        self.headroom.fetch_max(bytes, Relaxed);
    }

    /// Whether every thread can have a solver of its own.
    pub fn fits_parallel_solvers(&self) -> bool {
        self.headroom.load(Relaxed).saturating_mul(4 * rayon::current_num_threads()) <= self.limit
    }
}

impl Monitor for Run {
    fn cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    fn residual(&self, residual: f64) {
        self.progress.iter().for_each(|progress| progress.set_residual(residual));
    }

    fn edges(&self, edges: usize) {
        self.progress.iter().for_each(|progress| progress.set_edges(edges));
    }

    fn reserve(&self, bytes: usize, optional: bool) -> bool {
        if !optional {
            // Operators that can spill take whatever the pool has free, and give way when it is overdrawn.
            return (bytes <= self.limit).then(|| self.reservation.grow(bytes)).is_some();
        }
        // The other half is for scan buffers, accumulators and the rest of the query.
        let room = (self.limit / 2).min(self.limit.saturating_sub(self.headroom.load(Relaxed)));
        // A quarter of a solver is twice the statistics of a group, which a scan saved repays.
        let few = |few: Subsampling| few.most_bytes.max(self.headroom.load(Relaxed) / 4);
        let room = self.subsampling.map_or(room, |subsampling| room.min(few(subsampling)));
        self.reservation.size().saturating_add(bytes) <= room && self.reservation.try_grow(bytes).is_ok()
    }

    fn release(&self, bytes: usize) {
        self.reservation.shrink(bytes);
    }

    fn most_kept(&self, subsample: usize) -> usize {
        self.subsampling.map_or(usize::MAX, |subsampling| (subsample as f64 * subsampling.share) as usize)
    }

    fn wording(&self) -> &dyn Wording {
        self.front_end.as_ref().map_or(&Plain, |front_end| &*front_end.0)
    }
}

/// Where the functions of a physical plan find its current [`Run`].
#[derive(Debug, Clone, Default)]
pub struct RunSlot(Arc<Mutex<Weak<Run>>>);

impl RunSlot {
    /// Makes this the current run, for as long as it lives.
    pub fn set(&self, run: &Arc<Run>) {
        *self.0.lock() = Arc::downgrade(run);
    }

    /// The current run.
    pub fn get(&self) -> Option<Arc<Run>> {
        self.0.lock().upgrade()
    }
}

/// The slot is no part of what a function computes.
impl PartialEq for RunSlot {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for RunSlot {}

impl std::hash::Hash for RunSlot {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}
