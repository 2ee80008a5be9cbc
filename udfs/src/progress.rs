//! How far a query has got.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How far the queries of a session have got. Add one to its `SessionConfig` as an extension, and poll it.
#[derive(Debug, Default)]
pub struct Progress {
    scans: AtomicU64,
    bytes_read: AtomicU64,
    bytes_total: AtomicU64,
    residual: AtomicU64,
    /// One more than the edges, so that 0 means no search.
    edges: AtomicU64,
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

    /// How many edges a search for a graph has reached, once there is one.
    pub fn edges(&self) -> Option<u64> {
        self.edges.load(Relaxed).checked_sub(1)
    }

    pub(crate) fn set_residual(&self, residual: f64) {
        self.residual.store(residual.to_bits(), Relaxed);
    }

    pub(crate) fn set_edges(&self, edges: usize) {
        self.edges.store(edges as u64 + 1, Relaxed);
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
