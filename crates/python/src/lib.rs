//! The native part of the `kronfusion` package. Arrow data goes in and out, and DataFusion plans do the work.

mod ffi;
mod model;
mod runtime;
mod session;
mod source;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{ffi::functions, model::Model, model::report_tests, session::Session, source::Unopened};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const DATAFUSION_VERSION: &str = datafusion::DATAFUSION_VERSION;

    /// Runs the command line, and returns its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
        py.detach(|| kronfusion_cli::run(words))
    }
}
