//! Files and objects: finding them, reading them through faults, and writing them whole.

mod address;
mod cloud;
mod faults;
mod listing;
mod location;
mod object;
mod output;

pub use address::Address;
pub(crate) use cloud::CloudStores;
pub use faults::UNREACHABLE;
pub(crate) use listing::is_named_as_part;
pub(crate) use location::Location;
pub use object::Admit;
pub(crate) use object::{Object, Pinned};
pub use output::Output;
