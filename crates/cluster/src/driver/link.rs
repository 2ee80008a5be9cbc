//! The connection to one worker, and what is known of its health.

use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::{config_datafusion_err, config_err, exec_datafusion_err, exec_err};
use datafusion::error::{DataFusionError, Result};
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{GetWorkerInfoRequest, WorkerChannel};
use kronfusion_udfs::execution::to_datafusion;
use tokio::sync::Semaphore;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;
use url::{Host, Url};

use crate::Token;
use crate::fault::Fault;
use crate::network::{self, PATIENCE, PING, root_cause};

/// How long a worker that has failed is left alone, so that not every scan of a job waits for it.
const REST: Duration = Duration::from_secs(60);

/// What one worker has done for a [`Cluster`](crate::Cluster).
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Usage {
    /// Its URL.
    pub url: String,
    /// The shares of scans that it has finished.
    pub tasks: usize,
    /// The stored bytes that it read for those.
    pub bytes_read: usize,
    /// The bytes of the plans and models that it was sent for them.
    pub bytes_sent: usize,
    /// The bytes of their results.
    pub bytes_received: usize,
    /// Why its share last went to the others, if it ever did.
    pub fault: Option<String>,
}

pub struct Link {
    pub url: Url,
    pub uploads: Arc<Semaphore>,
    channel: BoxCloneSyncChannel,
    /// With the time of its fault, unless it has answered since.
    record: Mutex<(Usage, Option<Instant>)>,
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// Refuses a URL that the token must not be sent to.
pub fn check(url: &Url) -> Result<()> {
    if !url.username().is_empty() || url.password().is_some() || url.path().len() > 1 || url.query().is_some()
    {
        return config_err!("the URL of a worker has only a host and a port, as in https://worker-1:50051");
    }
    match url.scheme() {
        "https" => Ok(()),
        "http" if is_loopback(url) => Ok(()),
        "http" => config_err!("{url} is beyond loopback, where the token needs TLS; use https://"),
        other => config_err!("the URL of a worker begins with https:// or http://, not {other}://"),
    }
}

impl Link {
    /// Connects when it is first used, and again after a fault.
    pub fn new(
        url: Url,
        token: Token,
        authority: Option<&Certificate>,
        uploads: &Arc<Semaphore>,
    ) -> Result<Self> {
        check(&url)?;
        let name = url.origin().ascii_serialization();
        let unusable = |error| config_datafusion_err!("worker {name}: {}", root_cause(&error));
        let mut endpoint = Endpoint::from_shared(url.to_string())
            .map_err(unusable)?
            .connect_timeout(PATIENCE)
            .http2_keep_alive_interval(PING)
            .keep_alive_timeout(PATIENCE);
        if url.scheme() == "https" {
            let tls = ClientTlsConfig::new()
                .domain_name(url.host_str().unwrap_or_default().trim_matches(['[', ']']));
            let tls = match authority {
                Some(authority) => tls.ca_certificate(authority.clone()),
                None => tls.with_native_roots(),
            };
            endpoint = endpoint.tls_config(tls.timeout(PATIENCE)).map_err(unusable)?;
        }
        let _context = network::runtime()?.enter();
        let channel =
            BoxCloneSyncChannel::new(endpoint.connect_lazy().map_request(move |request| token.sign(request)));
        let record = Mutex::new((Usage { url: name, ..Usage::default() }, None));
        Ok(Self { url, uploads: Arc::clone(uploads), channel, record })
    }

    pub fn client(&self) -> Box<dyn WorkerChannel> {
        create_worker_client(self.channel.clone())
    }

    fn record(&self) -> MutexGuard<'_, (Usage, Option<Instant>)> {
        self.record.lock()
    }

    pub fn usage(&self) -> Usage {
        self.record().0.clone()
    }

    pub fn count_task(&self, read: usize, sent: usize, received: usize) {
        let usage = &mut self.record().0;
        usage.tasks += 1;
        usage.bytes_read += read;
        usage.bytes_sent += sent;
        usage.bytes_received += received;
    }

    pub fn is_down(&self) -> bool {
        self.record().1.is_some()
    }

    pub fn is_resting(&self) -> bool {
        self.record().1.is_some_and(|since| since.elapsed() < REST)
    }

    pub fn mark_down(&self, fault: String) {
        let mut record = self.record();
        (record.0.fault, record.1) = (Some(fault), Some(Instant::now()));
    }

    /// Finds out whether the worker is up. One that must not be used at all is an error.
    pub async fn greet(&self) -> Result<()> {
        let mut client = self.client();
        match tokio::time::timeout(PATIENCE, client.get_worker_info(GetWorkerInfoRequest {})).await {
            Err(_) => self.mark_down(format!("it did not answer in {} s", PATIENCE.as_secs())),
            Ok(Err(error)) => self.absorb(&error)?,
            Ok(Ok(info)) if info.version != crate::version() => {
                let (name, theirs, ours) = (self.usage().url, info.version, crate::version());
                return exec_err!(
                    "worker {name} has version '{theirs}', and the driver '{ours}'; install the same on both"
                );
            }
            Ok(Ok(_)) => self.record().1 = None,
        }
        Ok(())
    }

    /// Marks the worker down if another could succeed where it failed. Any other error is the query's.
    pub fn absorb(&self, error: &DataFusionError) -> Result<()> {
        let (root, name) = (error.find_root(), self.usage().url);
        let status =
            if let DataFusionError::External(cause) = root { cause.downcast_ref::<Status>() } else { None };
        match status {
            Some(status) if status.code() == Code::Unauthenticated => {
                return exec_err!("worker {name}: {}", status.message());
            }
            Some(status) => {
                self.mark_down(
                    std::error::Error::source(status).map_or_else(|| status.message().into(), root_cause),
                );
            }
            None => match Fault::decode(error) {
                Some(Fault::Worker(fault)) => self.mark_down(fault),
                Some(Fault::Query(error)) => {
                    return Err(to_datafusion(
                        error.map(|message| message.and(format!(" (on worker {name})").into())),
                    ));
                }
                None => return Err(exec_datafusion_err!("{} (on worker {name})", root.message())),
            },
        }
        Ok(())
    }
}
