//! The iterations that turn statistics into factors.

mod anderson;
pub(crate) mod flip_flop;
pub(crate) mod graph;
pub(crate) mod sparse;
pub(crate) mod teralasso;
pub(crate) mod tlasso;
