//! Where rows come from. Jobs and SQL know a source only by this trait.

mod memory;
mod stream;

use std::fmt;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use kronfusion_udfs::execution::Subsampling;
pub use memory::Memory;
pub use stream::drain;

use crate::ParquetTable;
use crate::input::Input;
use crate::store::Address;

/// Rows that can be scanned any number of times. It displays as messages name it.
pub trait Source: fmt::Display + Send + Sync {
    /// Its rows. If `numbered`, a last column counts them from 0.
    fn table(&self, numbered: bool) -> Result<Arc<dyn TableProvider>>;

    /// The files that it reads, which no output may replace.
    fn files(&self) -> Vec<Address> {
        Vec::new()
    }

    /// The columns that cannot be read, each with the cause.
    fn faults(&self) -> &[(String, kronfusion_core::Error)] {
        &[]
    }

    /// Adds the place of a malformed sample in these `columns` to its error, unless the scan has done so.
    fn locate(&self, error: DataFusionError, _input: &Input, _columns: &[String]) -> DataFusionError {
        error
    }

    /// How few samples an estimator should keep, if reading them again costs less than keeping them.
    fn subsampling(&self) -> Option<Subsampling> {
        None
    }
}

/// The source at some paths, globs or URLs.
pub async fn open(runtime: &RuntimeEnv, inputs: &[impl AsRef<str>]) -> Result<Arc<dyn Source>> {
    Ok(Arc::new(ParquetTable::open(runtime, inputs).await?))
}

impl Source for ParquetTable {
    fn table(&self, numbered: bool) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(if numbered { self.clone().with_row_numbers() } else { self.clone() }))
    }

    fn files(&self) -> Vec<Address> {
        self.addresses()
    }

    fn faults(&self) -> &[(String, kronfusion_core::Error)] {
        self.faults()
    }
}
