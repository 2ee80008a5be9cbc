//! An HTTP client that follows only safe redirects, and sends a URL's escapes as they were written.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::client::{HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService};
use object_store::{ClientConfigKey, ClientOptions};
use reqwest::redirect::Policy;
use url::{Position, Url};

use super::faults::RefusedRedirect;
use super::{Address, Redirects};

/// As object_store's own client has it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Connector {
    pub redirects: Arc<Redirects>,
    /// Whether paths come from URLs, and not from the keys of a bucket.
    pub web: bool,
}

impl Redirects {
    fn check(&self, from: Option<&Url>, to: &Url) -> Result<(), RefusedRedirect> {
        // The query of a signed URL is a secret.
        let place = format!("{}://{}", to.scheme(), &to[Position::BeforeHost..Position::AfterPath]);
        if from.is_some_and(|from| from.scheme() == "https") && to.scheme() != "https" {
            return Err(RefusedRedirect(format!("it redirects to {place}, which is not encrypted")));
        }
        let covers = |prefix: &Address| Address::parse(&place).is_ok_and(|address| prefix.contains(&address));
        if self.0.get().is_some_and(|prefixes| !prefixes.iter().any(covers)) {
            return Err(RefusedRedirect(format!(
                "it redirects to {place}, outside the prefixes that the worker may read; add it to --allow"
            )));
        }
        Ok(())
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let failed = |error| object_store::Error::Generic { store: "HTTP", source: Box::new(error) };
        let is_set = |key| options.get_config_value(&key).is_some_and(|value| value == "true");
        let redirects = Arc::clone(&self.redirects);
        let policy =
            Policy::custom(move |attempt| match redirects.check(attempt.previous().last(), attempt.url()) {
                Ok(()) => Policy::default().redirect(attempt),
                Err(refusal) => attempt.error(refusal),
            });
        let mut client = reqwest::Client::builder()
            .redirect(policy)
            .user_agent(concat!("kronfusion/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .danger_accept_invalid_certs(is_set(ClientConfigKey::AllowInvalidCertificates))
            // Ranges on connections of their own are faster than on one that HTTP/2 shares.
            .http1_only()
            // Sizes are read from Content-Length, which compression would change.
            .no_gzip()
            .no_brotli()
            .no_zstd()
            .no_deflate();
        if let Some(proxy) = options.get_config_value(&ClientConfigKey::ProxyUrl) {
            client = client.proxy(reqwest::Proxy::all(proxy).map_err(failed)?);
        }
        let client = client.build().map_err(failed)?;
        Ok(if self.web { HttpClient::new(KeepingEscapes(client)) } else { HttpClient::new(client) })
    }
}

/// The path of an [`Address`] on the web keeps `%2F` and `%25`, which the store has escaped once more.
#[derive(Debug)]
struct KeepingEscapes(reqwest::Client);

#[async_trait]
impl HttpService for KeepingEscapes {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if let Ok(uri) = request.uri().to_string().replace("%252F", "%2F").replace("%2525", "%25").parse() {
            *request.uri_mut() = uri;
        }
        self.0.call(request).await
    }
}
