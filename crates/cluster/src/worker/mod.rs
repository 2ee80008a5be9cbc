//! The server that a driver sends tasks to.

mod allowed;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allowed::Allowed;
use datafusion::common::{config_datafusion_err, config_err, exec_datafusion_err, exec_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry, ObjectStoreUrl};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::prelude::SessionContext;
use datafusion_distributed::{
    DistributedConfig, DistributedExt, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse,
    WorkerQueryContext,
};
use kronfusion::execution::{Admit, Redirects, Wrapper};
use tokio::runtime::Handle;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::Token;
use crate::codec::Codec;
use crate::feed::Asks;
use crate::links::Links;
use crate::network::{self, PATIENCE, PING, root_cause};
use crate::task::Task;

/// What all tasks of a worker share.
pub struct Host {
    pub stores: Arc<RuntimeEnv>,
    pub admit: Admit,
    /// `None` where an embedder makes the connections.
    pub links: Option<Links>,
    pub compute: Handle,
    pub log: Box<dyn Fn(&str) + Send + Sync>,
    stopping: AtomicBool,
}

impl Host {
    fn new(stores: Arc<RuntimeEnv>, admit: Admit, links: Option<Links>) -> Result<Self> {
        let compute = Handle::try_current().map_err(|error| DataFusionError::External(error.into()))?;
        Ok(Self { stores, admit, links, compute, log: Box::new(|_| {}), stopping: AtomicBool::new(false) })
    }

    /// That of a [`Worker`]. An embedder's worker may read whatever its stores can, as for any other plan.
    pub fn of(context: &TaskContext) -> Result<Arc<Self>> {
        let embedded =
            || Self::new(context.runtime_env(), Arc::new(|_, address| Ok(address)), None).map(Arc::new);
        context.session_config().get_extension().map_or_else(embedded, Ok)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }
}

/// Marks a host as stopping when it is dropped.
struct Serving(Arc<Host>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.stopping.store(true, Relaxed);
    }
}

/// Runs stages for any driver that has its token.
pub struct Worker {
    state: SessionState,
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
        if let Some(redirects) = ctx.copied_config().get_extension::<Redirects>() {
            redirects.confine(allowed.0.clone());
        }
        let admit: Admit = Arc::new(move |name, address| allowed.admit(name, address));
        let host = Host::new(ctx.runtime_env(), admit, Some(Links::new(token.clone())))?;
        Ok(Self { state: ctx.state(), host, token, identity: None })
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
        Ok(Listening {
            url,
            server,
            incoming,
            state: self.state,
            host: Arc::new(self.host),
            token: self.token,
        })
    }
}

/// A [`Worker`] that has its address.
pub struct Listening {
    url: String,
    server: Server,
    incoming: TcpIncoming,
    state: SessionState,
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
        let Self { mut server, incoming, state, host, token, .. } = self;
        // A stage has no object stores, so that it can read nothing but the shares that were admitted.
        let (none, _serving) = (DefaultObjectStoreRegistry::new(), Serving(Arc::clone(&host)));
        none.deregister_store(ObjectStoreUrl::local_filesystem().as_ref())?;
        let runtime =
            Arc::new(RuntimeEnv { object_store_registry: Arc::new(none), ..(*host.stores).clone() });
        let session = move |query| std::future::ready(task_state(query, &state, &host));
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

/// The engine's state for a task, with the functions and settings of the worker's own.
fn task_state(mut query: WorkerQueryContext, own: &SessionState, host: &Arc<Host>) -> Result<SessionState> {
    let mut config = query.builder.config().take().unwrap_or_default().with_extension(Arc::clone(host));
    let (engine, rows) = (DistributedConfig::from_session_config(&config)?.clone(), config.batch_size());
    *config.options_mut() = own.config().options().as_ref().clone();
    let config =
        config.with_option_extension(engine).with_batch_size(rows).with_distributed_user_codec(Codec);
    let builder = SessionStateBuilder::new_from_existing(own.clone())
        .with_config(config.with_distributed_worker_plan_rewrite_handler(only_tasks));
    Ok(query
        .builder
        .runtime_env()
        .take()
        .into_iter()
        .fold(builder, SessionStateBuilder::with_runtime_env)
        .build())
}

/// Any other plan could read, write or connect where it liked.
fn only_tasks(event: WorkerPlanRewriteEvent<'_>) -> Result<WorkerPlanRewriteEventResponse> {
    if !event.plan.is::<Wrapper<Task>>() && !event.plan.is::<Wrapper<Asks>>() {
        return exec_err!("this worker runs only the scans of kronfusion, not {}", event.plan.name());
    }
    Ok(WorkerPlanRewriteEventResponse::new(event.plan))
}
