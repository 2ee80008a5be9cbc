//! Models for people: a [`summary`] in words, and a [`Report`] with figures.
//!
//! A report is HTML and SVG without scripts or links, so it opens offline and in any notebook.

mod arrangement;
mod communities;
mod figures;
mod graphml;
mod page;
pub mod summary;
mod verdicts;

pub use graphml::GraphMl;
pub use page::{Group, Report};
