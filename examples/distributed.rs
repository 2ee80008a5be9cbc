//! kronfusion in a datafusion-distributed cluster of your own: `cargo run -p kronfusion-examples --example distributed`.

use datafusion::arrow::util::pretty::print_batches;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{
    DistributedExt, SessionStateBuilderExt, Worker, WorkerQueryContext, WorkerResolver,
};
use kronfusion_cluster::{Url, with_kronfusion};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

const TRIALS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/data/trials.parquet");

type Failure = Box<dyn std::error::Error>;

struct Workers(Vec<Url>);

impl WorkerResolver for Workers {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

/// A worker of the engine's own. Yours would be a process on another machine, with your own TLS and credentials.
fn start_worker() -> Result<Url, Failure> {
    let session = async |query: WorkerQueryContext| Ok(with_kronfusion(query.builder.build()));
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    let (url, service) = (
        format!("http://{}", incoming.local_addr()?),
        Worker::from_session_builder(session).into_worker_server(),
    );
    tokio::spawn(Server::builder().add_service(service).serve_with_incoming(incoming));
    Ok(url.parse()?)
}

/// A context with two workers, and the samples as the table `trials`.
pub async fn context() -> Result<SessionContext, Failure> {
    let state = SessionStateBuilder::new()
        .with_default_features()
        .with_distributed_worker_resolver(Workers(vec![start_worker()?, start_worker()?]))
        .with_distributed_planner()
        .build();
    let ctx = SessionContext::from(with_kronfusion(state));
    ctx.register_table("trials", kronfusion::read_parquet(&ctx, &[TRIALS]).await?.into_view())?;
    Ok(ctx)
}

/// Fits a model for each site.
#[tokio::main]
pub async fn main() -> Result<(), Failure> {
    let sql = "SELECT site, flip_flop(x)['n'] AS samples FROM trials GROUP BY site ORDER BY site";
    Ok(print_batches(&context().await?.sql(sql).await?.collect().await?)?)
}
