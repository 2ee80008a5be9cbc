//! Covariance and dependence graphs of tensor-valued samples, for Apache DataFusion.
//!
//! [`register`] adds the SQL functions to a context of your own. [`session`] makes a ready one, in which
//! `FROM 'path'` reads Parquet with the fast scan, from disk or from an object store.
//!
//! ```
//! use kronfusion::{Fit, Stored};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # std::env::set_current_dir("../..")?;
//! let ctx = kronfusion::session();
//! let batches = ctx.sql("SELECT flip_flop(x) FROM 'examples/data/trials.parquet'").await?.collect().await?;
//! let fit = Fit::from_row(batches[0].column(0), 0)?.expect("the file has samples");
//! for edge in fit.model()?.edges(Some(0), 3) {
//!     println!("{} and {}: {:.2}", edge.i, edge.j, edge.partial_correlation);
//! }
//! # Ok(()) }
//! ```

mod input;
mod jobs;
mod keys;
mod plan;
mod session;
mod sources;
mod store;
mod table;
mod words;

pub use datafusion;
pub use kronfusion_arrow::stored::Stored;
pub use kronfusion_core::{
    Axes, Centring, Edge, Factor, Fit, Grams, Kind, Matrix, Method, Model, PathPoint, Shape,
};
pub use kronfusion_udfs::{Failure, Progress, aggregate_functions, expr_fn, scalar_functions};
pub use session::{Settings, register, session};
pub use table::{ParquetTable, read_parquet};

/// What the command line and the Python package share. It may change in any release.
#[doc(hidden)]
pub mod frontend {
    pub use kronfusion_arrow::{Hints, Layout, Order};

    pub use crate::input::{Candidate, Columns, Input, Selected, Table, axes_of, for_samples};
    pub use crate::jobs::{
        Call, Gaps, ModelFile, Models, Numbers, PerSample, Scoring, cause, estimate, execute,
        read_tests_file, register_table,
    };
    pub use crate::keys::describe_key;
    pub use crate::session::parse_size;
    pub use crate::sources::{Dialect, Memory, Source, drain, is_unnamed, open};
    pub use crate::store::{Address, Format, Output, as_json};
    pub use crate::words::{Spelling, Words, hyphenated};
}

/// What `kronfusion-cluster` needs of the plan and the scan. It may change in any release.
#[doc(hidden)]
pub mod execution {
    pub use crate::plan::{
        Behaviour, Pass, Placement, Rows, Unprinted, Wrapper, bind_stage, has_estimator, has_tensors,
        holds_left, is_binding, our_aggregate, partitioned_as, with_config,
    };
    pub use crate::store::{Address, Admit, Redirects, is_unreachable};
    pub use crate::table::{Reading, Share, Sizes, TensorScanExec};
}
