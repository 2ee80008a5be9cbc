//! Files and objects: finding them, reading them through faults, and writing them whole.

mod cloud;
mod faults;
mod location;
mod output;

pub(crate) use cloud::CloudStores;
pub(crate) use location::{Location, Object};
pub use output::Output;
