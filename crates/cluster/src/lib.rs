//! Runs the scans of kronfusion's queries on workers, through datafusion-distributed.
//!
//! The engine plans the stages and shuffles between them. Each [`Worker`] asks for row groups as it needs them, and
//! reads them with its own credentials. When one fails, a [`Cluster`] runs the query again on the others. If you
//! have a cluster of datafusion-distributed already, [`with_kronfusion`] is all that you need.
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
mod expressions;
mod fault;
mod feed;
mod flight;
mod links;
mod network;
mod task;
mod token;
mod worker;

pub use datafusion_distributed::WorkerResolver;
pub use driver::{Cluster, Usage, with_kronfusion};
pub use token::Token;
pub use url::Url;
pub use worker::{Listening, Worker};

type Plan = std::sync::Arc<dyn datafusion::physical_plan::ExecutionPlan>;

/// Plans and partial results have no stable format, so both ends must be built from the same code.
fn version() -> String {
    format!(
        "kronfusion {} with protocol 2 on DataFusion {}",
        env!("CARGO_PKG_VERSION"),
        datafusion::DATAFUSION_VERSION
    )
}
