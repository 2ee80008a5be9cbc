//! The server that a driver sends tasks to.

mod allowed;
mod host;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use allowed::Allowed;
use datafusion::common::{config_datafusion_err, config_err, exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{
    DistributedExt, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext,
};
pub(crate) use host::Host;
use kronfusion::execution::Wrapper;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::Token;
use crate::network::{self, PATIENCE, PING, root_cause};
use crate::task::{Task, TaskCodec};

/// Reads shares of scans for any driver that has its token.
pub struct Worker {
    host: Host,
    token: Token,
    identity: Option<Identity>,
}

impl Worker {
    /// A worker that reads only below the `allow`ed folders and URLs. Call this on the runtime that is to compute.
    ///
    /// It has the functions, object stores, threads and memory pool of the context.
    pub fn new(ctx: SessionContext, token: Token, allow: &[impl AsRef<str>]) -> Result<Self> {
        kronfusion::register(&ctx);
        let allowed = Allowed::new(allow)?;
        if let Some(redirects) = ctx.copied_config().get_extension::<kronfusion::execution::Redirects>() {
            redirects.confine(allowed.0.clone());
        }
        Ok(Self { host: Host::new(&ctx, allowed)?, token, identity: None })
    }

    /// Serves TLS with this certificate chain and private key, both in PEM.
    pub fn with_tls(self, certificates: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some(Identity::from_pem(certificates, key)), ..self }
    }

    /// Calls `log` with a line about each task that ends.
    pub fn with_log(mut self, log: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.host.log = Box::new(log);
        self
    }

    /// Takes `HOST:PORT`, or a port on loopback. Any other host than loopback needs TLS.
    pub fn listen(self, address: &str) -> Result<Listening> {
        let found = match address.trim_start_matches(':').parse::<u16>() {
            Ok(port) => Some(SocketAddr::from((Ipv4Addr::LOCALHOST, port))),
            Err(_) => address.to_socket_addrs().ok().and_then(|found| found.min()),
        };
        let found = found.ok_or_else(|| {
            config_datafusion_err!("'{address}' is no address to listen on; give one such as 127.0.0.1:50051")
        })?;
        let mut server =
            Server::builder().http2_keepalive_interval(Some(PING)).http2_keepalive_timeout(Some(PATIENCE));
        let scheme = if self.identity.is_some() { "https" } else { "http" };
        match self.identity {
            Some(identity) => {
                server = server.tls_config(ServerTlsConfig::new().identity(identity)).map_err(|error| {
                    config_datafusion_err!(
                        "the TLS certificate and key are no pair in PEM: {}",
                        root_cause(&error)
                    )
                })?;
            }
            None if found.ip().is_loopback() => {}
            None => {
                return config_err!(
                    "{address} is beyond loopback, where the token and the results need TLS; add --tls-cert and --tls-key"
                );
            }
        }
        if !found.ip().is_loopback() {
            self.token.check_length()?;
        }
        let _context = network::runtime()?.enter();
        let refused = |error| exec_datafusion_err!("cannot listen on {address}: {error}");
        let incoming = TcpIncoming::bind(found).map_err(refused)?.with_nodelay(Some(true));
        let url = format!("{scheme}://{}", incoming.local_addr().map_err(refused)?);
        Ok(Listening { url, server, incoming, host: Arc::new(self.host), token: self.token })
    }
}

/// A [`Worker`] that has its address.
pub struct Listening {
    url: String,
    server: Server,
    incoming: TcpIncoming,
    host: Arc<Host>,
    token: Token,
}

impl Listening {
    /// Where it listens, with the port that was chosen if 0 was asked for.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Accepts drivers until this is dropped. The standard gRPC health check needs no token.
    pub async fn serve(self) -> Result<()> {
        let Self { mut server, incoming, host, token, .. } = self;
        let (runtime, _serving) = (host.runtime_without_stores(), host::Serving(Arc::clone(&host)));
        let session = move |query: WorkerQueryContext| {
            let builder =
                query.builder.with_distributed_user_codec(TaskCodec(Some(Host::runner(Arc::clone(&host)))));
            async move { Ok(builder.with_distributed_worker_plan_rewrite_handler(only_tasks).build()) }
        };
        let worker = datafusion_distributed::Worker::from_session_builder(session)
            .with_runtime_env(runtime)
            .with_version(crate::version());
        let router = server
            .add_service(tonic_health::server::health_reporter().1)
            .add_service(InterceptedService::new(worker.into_worker_server(), token.guard()));
        network::run(async move {
            let outcome = router.serve_with_incoming(incoming).await;
            outcome.map_err(|error| exec_datafusion_err!("the worker stopped: {}", root_cause(&error)))
        })
        .await
    }
}

/// Any other plan could read, write or connect where it liked.
fn only_tasks(event: WorkerPlanRewriteEvent<'_>) -> Result<WorkerPlanRewriteEventResponse> {
    if !event.plan.is::<Wrapper<Task>>() {
        return exec_err!("this worker runs only the scans of kronfusion, not {}", event.plan.name());
    }
    Ok(WorkerPlanRewriteEventResponse::new(event.plan))
}
