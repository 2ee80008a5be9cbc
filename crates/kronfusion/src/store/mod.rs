//! Files and objects: finding them, reading them through faults, and writing them whole.

mod address;
#[cfg(feature = "clouds")]
mod clouds;
mod copy;
mod faults;
mod format;
mod listing;
mod location;
mod logs;
mod object;
mod output;
mod publish;
mod registry;
#[cfg(feature = "clouds")]
mod web;

pub use address::Address;
pub(crate) use copy::copy;
pub use faults::is_unreachable;
pub use format::{Format, as_json};
pub(crate) use listing::is_named_as_part;
pub(crate) use location::Location;
pub(crate) use logs::Logs;
pub use object::Admit;
pub(crate) use object::{Object, Pinned};
pub use output::Output;
pub(crate) use registry::CloudStores;
pub use registry::Redirects;
