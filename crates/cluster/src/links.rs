//! Connections to workers, from a driver or from another worker. They show the token, and insist on TLS.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::{config_datafusion_err, config_err};
use datafusion::error::Result;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{ChannelResolver, WorkerChannel};
use parking_lot::Mutex;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tower::ServiceExt;
use url::{Host, Url};

use crate::Token;
use crate::network::{self, PATIENCE, PING, root_cause};

/// A certificate in PEM, which is trusted in place of the system's authorities.
pub type Authority = Option<Vec<u8>>;

/// Clones share their connections. Each is made when it is first used, and again after a fault.
#[derive(Clone)]
pub struct Links {
    token: Token,
    pub authority: Authority,
    channels: Arc<Mutex<HashMap<(Url, Authority), BoxCloneSyncChannel>>>,
}

/// A worker as messages name it.
pub fn name(url: &Url) -> String {
    url.origin().ascii_serialization()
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

impl Links {
    pub fn new(token: Token) -> Self {
        Self { token, authority: None, channels: Arc::default() }
    }

    pub fn trusting(&self, authority: Authority) -> Self {
        Self { authority, ..self.clone() }
    }

    fn connect(&self, url: &Url) -> Result<BoxCloneSyncChannel> {
        check(url)?;
        let unusable = |error| config_datafusion_err!("worker {}: {}", name(url), root_cause(&error));
        let endpoint = Endpoint::from_shared(url.to_string()).map_err(unusable)?.connect_timeout(PATIENCE);
        let mut endpoint = endpoint.http2_keep_alive_interval(PING).keep_alive_timeout(PATIENCE);
        if url.scheme() == "https" {
            let tls = ClientTlsConfig::new()
                .domain_name(url.host_str().unwrap_or_default().trim_matches(['[', ']']));
            let tls = match &self.authority {
                Some(authority) => tls.ca_certificate(Certificate::from_pem(authority)),
                None => tls.with_native_roots(),
            };
            endpoint = endpoint.tls_config(tls.timeout(PATIENCE)).map_err(unusable)?;
        }
        let (_context, token) = (network::runtime()?.enter(), self.token.clone());
        Ok(BoxCloneSyncChannel::new(endpoint.connect_lazy().map_request(move |request| token.sign(request))))
    }
}

#[async_trait]
impl ChannelResolver for Links {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(create_worker_client(match self.channels.lock().entry((url.clone(), self.authority.clone())) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(self.connect(url)?).clone(),
        }))
    }
}
