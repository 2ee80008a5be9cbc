//! The driver's side: which workers there are, and a context that uses them.

mod attempt;
mod place;
mod query;
mod roster;
mod spool;

use std::sync::Arc;

pub use attempt::{Attempt, Peers};
use datafusion::common::{config_datafusion_err, config_err};
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedExt, WorkerResolver};
use kronfusion::execution::Placement;
use place::OnWorkers;
use roster::Roster;
pub use roster::Usage;
use url::Url;

use crate::Token;
use crate::codec::Codec;
use crate::links::{self, Links};

/// The side of a join that is sent to every worker may have this many bytes, or if that is unknown, rows.
const BROADCAST: (usize, usize) = (256 << 20, 4 << 20);

/// Adds kronfusion to a session of datafusion-distributed. Call it last, on the driver and for each task of a worker.
///
/// Queries with our functions or tables then run on the session's own workers, through its own connections, and
/// again on the others if one fails. Other queries are planned as before. `examples/distributed.rs` is a whole program.
pub fn with_kronfusion(state: SessionState) -> SessionState {
    let ctx = SessionContext::new_with_state(state);
    kronfusion::register(&ctx);
    let mut builder = SessionStateBuilder::new_from_existing(ctx.state()).with_session_id(ctx.session_id());
    let config = builder.config().get_or_insert_default();
    config.set_distributed_user_codec(Codec);
    config.set_extension(config.get_extension::<Roster>().unwrap_or_default());
    let options = config.options_mut();
    // A scan of one partition would have no first half of an aggregate to send, however small its files are.
    options.execution.target_partitions = options.execution.target_partitions.max(2);
    options.optimizer.repartition_file_min_size = 0;
    let rule = Arc::new(OnWorkers(config.clone()));
    config.set_extension(Arc::new(Placement(Arc::clone(&rule) as _)));
    builder.physical_optimizers().get_or_insert_default().rules.retain(|other| other.name() != rule.name());
    builder.with_physical_optimizer_rule(rule).build()
}

/// Some workers, and the connections to them. Clones share those.
#[derive(Clone)]
pub struct Cluster {
    resolver: Arc<dyn WorkerResolver>,
    links: Links,
    roster: Arc<Roster>,
}

struct Fixed(Vec<Url>);

impl WorkerResolver for Fixed {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

impl Cluster {
    /// The workers that `resolver` knows of. It is asked before each scan.
    pub fn new(resolver: impl WorkerResolver, token: Token) -> Self {
        Self { resolver: Arc::new(resolver), links: Links::new(token), roster: Arc::default() }
    }

    /// The workers at these URLs. Without a scheme, `HOST:PORT` has TLS unless it is on loopback.
    pub fn at(urls: &[impl AsRef<str>], token: Token) -> Result<Self> {
        let parse = |text: &str| {
            let bare = !text.contains("://");
            let mut url = Url::parse(&format!("{}{text}", if bare { "http://" } else { "" }))
                .map_err(|error| config_datafusion_err!("the URL of a worker is malformed: {error}"))?;
            if bare && !links::is_loopback(&url) {
                _ = url.set_scheme("https");
            }
            links::check(&url).map(|()| url)
        };
        let urls = urls.iter().map(|url| url.as_ref().trim()).filter(|url| !url.is_empty());
        match urls.map(parse).collect::<Result<Vec<_>>>()? {
            urls if urls.is_empty() => config_err!("the list of workers is empty"),
            urls => Ok(Self::new(Fixed(urls), token)),
        }
    }

    /// Trusts the certificates that this authority has signed, in place of the system's authorities. It is in PEM.
    pub fn with_authority(self, certificate: impl AsRef<[u8]>) -> Self {
        Self { links: self.links.trusting(Some(certificate.as_ref().into())), ..self }
    }

    /// Registers kronfusion in a context, and runs its scans of Parquet on the workers from now on.
    pub fn attach(&self, ctx: &SessionContext) {
        let mut state = ctx.state();
        let config = state.config_mut();
        config.set_distributed_worker_resolver(Arc::clone(&self.resolver));
        config.set_distributed_channel_resolver(self.links.clone());
        config.set_extension(Arc::new(self.links.clone()));
        config.set_extension(Arc::clone(&self.roster));
        // Floating-point numbers do not compress. This fails only without the configuration that was just made.
        _ = config.set_distributed_compression(None);
        let joins = &mut config.options_mut().optimizer;
        joins.hash_join_single_partition_threshold =
            joins.hash_join_single_partition_threshold.max(BROADCAST.0);
        joins.hash_join_single_partition_threshold_rows =
            joins.hash_join_single_partition_threshold_rows.max(BROADCAST.1);
        *ctx.state_ref().write() = with_kronfusion(state);
    }

    /// Attaches the workers at these URLs, with the token of the environment and perhaps an authority in PEM.
    pub fn attach_from_env(
        ctx: &SessionContext,
        urls: &[impl AsRef<str>],
        authority: Option<Vec<u8>>,
    ) -> Result<Self> {
        let cluster = authority.into_iter().fold(Self::at(urls, Token::from_env()?)?, Self::with_authority);
        cluster.attach(ctx);
        Ok(cluster)
    }

    /// What each worker has done so far.
    pub fn usage(&self) -> Vec<Usage> {
        self.roster.usage()
    }
}
