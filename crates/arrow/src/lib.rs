//! Tensor samples, statistics and models in Arrow and Parquet.
//!
//! - [`Layout`] turns a column into samples, however its writer stored them, and [`tensor`] makes columns.
//! - [`stored`] has the structs that statistics and models are kept in.
//! - [`pages`] reads Parquet row groups, with dense tensors taken straight from their pages.

mod conform;
mod error;
mod layout;
mod npy;
mod numbers;
pub mod pages;
mod stack;
pub mod stored;
mod strided;
mod tag;
pub mod tensor;

pub use conform::{Conversion, settled};
pub use error::{Error, Result};
pub use layout::{Hints, Layout, Order, Run, Tensors, incomplete};
pub use npy::Npy;
pub use numbers::{is_number, parse_dtype};
pub use stack::Stack;
pub use strided::Strided;
pub use tag::Tag;
