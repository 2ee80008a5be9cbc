//! What a driver knows of each worker: its health, and what it has done.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

/// How long a worker that has failed is left alone, so that not every scan of a job waits for it.
const REST: Duration = Duration::from_secs(60);

/// What one worker has done for a [`Cluster`](crate::Cluster).
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Usage {
    /// Its URL.
    pub url: String,
    /// The tasks that it was given: one for each stage of each scan.
    pub tasks: usize,
    /// The stored bytes of the row groups that it took.
    pub bytes_read: usize,
    /// The bytes of the plans and models that the driver sent it.
    pub bytes_sent: usize,
    /// The bytes of the results that it sent the driver.
    pub bytes_received: usize,
    /// Why its work last went to the others, if it ever did.
    pub fault: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Unknown,
    Up,
    /// Since this time.
    Down(Instant),
}

impl Health {
    pub fn is_resting(self) -> bool {
        matches!(self, Self::Down(since) if since.elapsed() < REST)
    }
}

#[derive(Debug, Default)]
pub struct Roster(Mutex<BTreeMap<String, (Usage, Health)>>);

impl Roster {
    pub fn of(&self, name: &str) -> MappedMutexGuard<'_, (Usage, Health)> {
        let new = || (Usage { url: name.into(), ..Usage::default() }, Health::Unknown);
        MutexGuard::map(self.0.lock(), |all| all.entry(name.into()).or_insert_with(new))
    }

    pub fn mark_down(&self, name: &str, cause: String) {
        let (usage, health) = &mut *self.of(name);
        (usage.fault, *health) = (Some(cause), Health::Down(Instant::now()));
    }

    pub fn usage(&self) -> Vec<Usage> {
        self.0.lock().values().map(|(usage, _)| usage.clone()).collect()
    }
}
