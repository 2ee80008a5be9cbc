//! The driver's side: which workers there are, and a context that uses them.

mod attempt;
mod link;
mod scan;
mod spool;
mod stage;

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::{config_datafusion_err, config_err};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::SessionContext;
use datafusion_distributed::WorkerResolver;
use itertools::Itertools;
use kronfusion::execution::Placement;
use link::Link;
pub use link::Usage;
use stage::OnWorkers;
use tokio::sync::Semaphore;
use tonic::transport::Certificate;
use url::Url;

use crate::Token;

/// The side of a join that is sent to every worker may have this many bytes, or if that is unknown, rows.
const BROADCAST: (usize, usize) = (256 << 20, 4 << 20);
/// How many workers are sent their task at once. Each upload holds copies of the stage, with its models.
const UPLOADS: usize = 8;

/// Some workers, and the connections to them. Clones share those.
#[derive(Clone)]
pub struct Cluster {
    resolver: Arc<dyn WorkerResolver>,
    token: Token,
    authority: Option<Certificate>,
    links: Arc<Mutex<BTreeMap<Url, Arc<Link>>>>,
    uploads: Arc<Semaphore>,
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
        let (links, uploads) = (Arc::default(), Arc::new(Semaphore::new(UPLOADS)));
        Self { resolver: Arc::new(resolver), token, authority: None, links, uploads }
    }

    /// The workers at these URLs. Without a scheme, `HOST:PORT` has TLS unless it is on loopback.
    pub fn at(urls: &[impl AsRef<str>], token: Token) -> Result<Self> {
        let parse = |text: &str| {
            let bare = !text.contains("://");
            let mut url = Url::parse(&format!("{}{text}", if bare { "http://" } else { "" }))
                .map_err(|error| config_datafusion_err!("the URL of a worker is malformed: {error}"))?;
            if bare && !link::is_loopback(&url) {
                _ = url.set_scheme("https");
            }
            link::check(&url).map(|()| url)
        };
        let urls = urls.iter().map(|url| url.as_ref().trim()).filter(|url| !url.is_empty());
        match urls.map(parse).collect::<Result<Vec<_>>>()? {
            urls if urls.is_empty() => config_err!("the list of workers is empty"),
            urls => Ok(Self::new(Fixed(urls), token)),
        }
    }

    /// Trusts the certificates that this authority has signed, in place of the system's authorities. It is in PEM.
    pub fn with_authority(self, certificate: impl AsRef<[u8]>) -> Self {
        Self { authority: Some(Certificate::from_pem(certificate)), links: Arc::default(), ..self }
    }

    /// Registers kronfusion in a context, and runs its scans of Parquet on the workers from now on.
    pub fn attach(&self, ctx: &SessionContext) {
        kronfusion::register(ctx);
        let state = ctx.state_ref();
        let mut state = state.write();
        if !state.physical_optimizers().iter().any(|rule| rule.name() == OnWorkers.name()) {
            let builder = SessionStateBuilder::new_from_existing(state.clone())
                .with_session_id(state.session_id().into());
            *state = builder.with_physical_optimizer_rule(Arc::new(OnWorkers)).build();
        }
        let config = state.config_mut();
        config.set_extension(Arc::new(self.clone()));
        config.set_extension(Arc::new(Placement(Arc::new(OnWorkers))));
        let options = config.options_mut();
        options.execution.target_partitions = options.execution.target_partitions.max(2);
        // A scan of one partition would have no first half of an aggregate to send, however small its files are.
        options.optimizer.repartition_file_min_size = 0;
        let joins = &mut options.optimizer;
        joins.hash_join_single_partition_threshold =
            joins.hash_join_single_partition_threshold.max(BROADCAST.0);
        joins.hash_join_single_partition_threshold_rows =
            joins.hash_join_single_partition_threshold_rows.max(BROADCAST.1);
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
        self.links.lock().values().map(|link| link.usage()).collect()
    }

    /// The connections to the workers that there are now. Those to any others are dropped.
    fn links(&self) -> Result<Vec<Arc<Link>>> {
        let (urls, mut links) = (self.resolver.get_urls()?, self.links.lock());
        let link = |url: Url| match links.get(&url) {
            Some(known) => Ok((url, Arc::clone(known))),
            None => Link::new(url.clone(), self.token.clone(), self.authority.as_ref(), &self.uploads)
                .map(|link| (url, Arc::new(link))),
        };
        *links = urls.into_iter().map(link).try_collect()?;
        Ok(links.values().cloned().collect())
    }
}
