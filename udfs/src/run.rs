//! One execution of a plan, as the accumulators and solvers in it see it.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use kronfusion_core::{Job, Monitor, Scans};
use sysinfo::{MemoryRefreshKind, System};

/// The memory of this machine, or of its container if that has less.
pub fn machine_memory() -> usize {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
    });
    // A platform that does not tell has no limit.
    usize::try_from(*BYTES).ok().filter(|&bytes| bytes > 0).unwrap_or(usize::MAX)
}

/// The size of a context's memory pool, or of the machine's memory if the pool has no limit.
pub fn memory_limit(context: &TaskContext) -> usize {
    match context.memory_pool().memory_limit() {
        MemoryLimit::Finite(limit) => limit,
        _ => machine_memory(),
    }
}

/// How far the queries of a session have got. Add one to its `SessionConfig` as an extension, and poll it.
#[derive(Debug, Default)]
pub struct Progress {
    scans: AtomicU64,
    bytes_read: AtomicU64,
    bytes_total: AtomicU64,
    residual: AtomicU64,
}

impl Progress {
    /// How many scans of Parquet tables have begun.
    pub fn scans(&self) -> u64 {
        self.scans.load(Relaxed)
    }

    /// The stored bytes that the latest scan has read, and that it has to read in all.
    pub fn bytes(&self) -> (u64, u64) {
        (self.bytes_read.load(Relaxed), self.bytes_total.load(Relaxed))
    }

    /// The latest residual of a solver, once there is one.
    pub fn residual(&self) -> Option<f64> {
        Some(f64::from_bits(self.residual.load(Relaxed))).filter(|&residual| residual > 0.0)
    }

    #[doc(hidden)]
    pub fn begin_scan(&self, bytes: u64) {
        self.scans.fetch_add(1, Relaxed);
        self.bytes_read.store(0, Relaxed);
        self.bytes_total.store(bytes, Relaxed);
    }

    #[doc(hidden)]
    pub fn advance(&self, bytes: u64) {
        self.bytes_read.fetch_add(bytes, Relaxed);
    }
}

/// The share of a table that a worker reads, as an extension of its `SessionConfig`.
#[derive(Debug, Clone, Copy)]
pub struct WorkerShare(pub f64);

/// The most bytes of samples that all workers together send for all groups, beyond a few of each group.
const SENT_SAMPLES: f64 = (32 << 20) as f64;

/// The memory, the cancellation and the unfinished business of one execution.
#[derive(Debug)]
pub struct Run {
    reservation: MemoryReservation,
    limit: usize,
    share: Option<f64>,
    /// The most that one solver will need.
    headroom: AtomicUsize,
    cancelled: AtomicBool,
    progress: Option<Arc<Progress>>,
    unfinished: Mutex<Vec<Option<Box<Scans>>>>,
    faults: Mutex<Vec<String>>,
}

impl Run {
    /// A run on the context's memory pool.
    pub fn new(context: &TaskContext) -> Self {
        Self {
            reservation: MemoryConsumer::new("kronfusion").register(context.memory_pool()),
            limit: memory_limit(context),
            share: context.session_config().get_extension::<WorkerShare>().map(|share| share.0),
            headroom: AtomicUsize::new(0),
            cancelled: AtomicBool::new(false),
            progress: context.session_config().get_extension(),
            unfinished: Mutex::default(),
            faults: Mutex::default(),
        }
    }

    /// Stops every solver of this run at its next iteration.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
        // Unfinished estimates hold leases, which hold this run.
        drop(std::mem::take(&mut *self.unfinished.lock().unwrap_or_else(PoisonError::into_inner)));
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

    /// Leaves an estimate for the plan to finish. Returns the ticket that its row carries in the meantime.
    pub(crate) fn defer(&self, scans: Box<Scans>) -> usize {
        let mut unfinished = self.unfinished.lock().unwrap_or_else(PoisonError::into_inner);
        unfinished.push(Some(scans).filter(|_| !self.cancelled()));
        unfinished.len() - 1
    }

    /// Takes the estimate that a ticket stands for.
    pub fn redeem(&self, ticket: usize) -> Option<Box<Scans>> {
        self.unfinished.lock().unwrap_or_else(PoisonError::into_inner).get_mut(ticket)?.take()
    }

    /// Leaves the fault of a group for the plan, which knows the group's key. Returns its ticket.
    pub(crate) fn report_fault(&self, message: String) -> usize {
        let mut faults = self.faults.lock().unwrap_or_else(PoisonError::into_inner);
        faults.push(message);
        faults.len() - 1
    }

    pub(crate) fn fault(&self, ticket: usize) -> Option<String> {
        self.faults.lock().unwrap_or_else(PoisonError::into_inner).get(ticket).cloned()
    }
}

impl Monitor for Run {
    fn cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    fn residual(&self, residual: f64) {
        self.progress.iter().for_each(|progress| progress.residual.store(residual.to_bits(), Relaxed));
    }

    fn reserve(&self, bytes: usize, optional: bool) -> bool {
        if !optional {
            // Operators that can spill take whatever the pool has free, and give way when it is overdrawn.
            return (bytes <= self.limit).then(|| self.reservation.grow(bytes)).is_some();
        }
        // The other half is for scan buffers, accumulators and the rest of the query.
        let room = (self.limit / 2).min(self.limit.saturating_sub(self.headroom.load(Relaxed)));
        // With large modes, a worker may as well send twice the bytes of its statistics, which a scan saved repays.
        let sent = |share: f64| ((SENT_SAMPLES * share) as usize).max(self.headroom.load(Relaxed) / 4);
        let room = self.share.map_or(room, |share| room.min(sent(share)));
        self.reservation.size().saturating_add(bytes) <= room && self.reservation.try_grow(bytes).is_ok()
    }

    fn release(&self, bytes: usize) {
        self.reservation.shrink(bytes);
    }

    fn share(&self) -> Option<f64> {
        self.share
    }
}

/// Where the functions of a physical plan find its current [`Run`].
#[derive(Debug, Clone, Default)]
pub struct RunSlot(Arc<Mutex<Weak<Run>>>);

impl RunSlot {
    /// Makes this the current run, for as long as it lives.
    pub fn set(&self, run: &Arc<Run>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(run);
    }

    /// The current run.
    pub fn get(&self) -> Option<Arc<Run>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).upgrade()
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
