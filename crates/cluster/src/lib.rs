//! Runs the scans of kronfusion's queries on workers, through datafusion-distributed.
//!
//! The driver plans a query and finishes it. Each [`Worker`] reads a share of the row groups with its own
//! credentials, and returns statistics. A [`Cluster`] sends the share of a worker that fails to the others.
//!
//! ```
//! use kronfusion_cluster::{Cluster, Token, Worker};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # std::env::set_current_dir("../..")?;
//! let token = Token::new("a long random secret")?;
//!
//! let worker = Worker::new(kronfusion::session(), token.clone(), &["examples/data"])?.listen("127.0.0.1:0")?;
//! let cluster = Cluster::at(&[worker.url()], token)?;
//! tokio::spawn(worker.serve());
//!
//! let ctx = kronfusion::session();
//! cluster.attach(&ctx);
//! ctx.sql("SELECT flip_flop(x) FROM 'examples/data/trials.parquet'").await?.collect().await?;
//! assert!(cluster.usage()[0].bytes_read > 0);
//! # Ok(()) }
//! ```

mod codec;
mod driver;
mod fault;
mod network;
mod task;
mod token;
mod worker;

pub use datafusion_distributed::WorkerResolver;
pub use driver::{Cluster, Usage};
pub use token::Token;
pub use url::Url;
pub use worker::{Listening, Worker};

/// Plans and partial results have no stable format, so both ends must be built from the same code.
fn version() -> String {
    format!("kronfusion {} on DataFusion {}", env!("CARGO_PKG_VERSION"), datafusion::DATAFUSION_VERSION)
}
