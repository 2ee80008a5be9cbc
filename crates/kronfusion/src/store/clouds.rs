//! Object stores from the scheme of a URL and each cloud's usual environment variables.

use std::str::FromStr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::common::plan_err;
use datafusion::error::Result;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::http::HttpBuilder;
use object_store::list::PaginatedListStore;
use object_store::{BackoffConfig, ClientConfigKey, ObjectStore, RetryConfig, StaticCredentialProvider};
use parking_lot::Mutex;
use url::Url;

use super::Redirects;
use super::faults::explain;
use super::web::Connector;

/// The buckets that have been made. `ObjectStore` lists only whole folders, and cannot be downcast.
static BUCKETS: Mutex<Vec<Weak<dyn PaginatedListStore>>> = Mutex::new(Vec::new());

/// The same store as one that lists keys by their first letters, if it is a bucket that was made here.
pub(super) fn as_bucket(store: &Arc<dyn ObjectStore>) -> Option<Arc<dyn PaginatedListStore>> {
    BUCKETS.lock().iter().find(|bucket| std::ptr::addr_eq(bucket.as_ptr(), Arc::as_ptr(store)))?.upgrade()
}

fn bucket(store: impl ObjectStore + PaginatedListStore) -> Arc<dyn ObjectStore> {
    let (store, mut buckets) = (Arc::new(store), BUCKETS.lock());
    buckets.retain(|bucket| bucket.strong_count() > 0);
    buckets.push(Arc::downgrade(&store) as _);
    store
}

/// A cloud's settings in the environment.
struct Environment<Key> {
    settings: Vec<(Key, String)>,
    /// Whether an endpoint asks for plain HTTP.
    plain: bool,
}

impl<Key: FromStr> Environment<Key> {
    /// Refuses values that no request can hold, on which object_store would panic. It never quotes one.
    fn read(prefix: &str) -> Result<Self> {
        let mut found = Self { settings: Vec::new(), plain: false };
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            let Some(key) = name.to_ascii_lowercase().parse().ok().filter(|_| name.starts_with(prefix))
            else {
                continue;
            };
            // A value that was read from a file ends in a line break.
            let value = value.trim();
            if name.contains("ENDPOINT") && !name.ends_with("FABRIC_ENDPOINT") || name.ends_with("BASE_URL") {
                let url = Url::parse(value).ok().filter(|_| !value.contains(char::is_whitespace));
                let Some(url) = url.filter(|url| ["http", "https"].contains(&url.scheme())) else {
                    return plan_err!("{name} is no URL; write it with its scheme, as in https://host:9000");
                };
                found.plain |= url.scheme() == "http";
            }
            let is_document = value.starts_with(['{', '-']) && !name.contains("TOKEN");
            let in_host = name.contains("REGION") || name.ends_with("ACCOUNT_NAME");
            let is_foreign =
                |c: char| c.is_control() || in_host && !c.is_ascii_alphanumeric() && !"-_.".contains(c);
            if !is_document && value.contains(is_foreign) {
                return plan_err!(
                    "{name} holds a line break or another character that it cannot have; set it again"
                );
            }
            found.settings.push((key, value.into()));
        }
        Ok(found)
    }
}

pub(super) fn connect(
    url: &Url,
    anonymous: bool,
    redirects: &Arc<Redirects>,
) -> Result<Arc<dyn ObjectStore>> {
    let backoff = BackoffConfig {
        init_backoff: Duration::from_millis(50),
        max_backoff: Duration::from_secs(4),
        base: 2.0,
    };
    let retry = RetryConfig { backoff, max_retries: 10, ..RetryConfig::default() };
    let connector = |web: bool| Connector { redirects: Arc::clone(redirects), web };
    // The client's own timeout covers a whole body, so a slow link would trip it. Silences are timed instead.
    let timeout = "24h";
    macro_rules! cloud {
        ($builder:expr, $key:ident, $prefix:literal) => {{
            let Environment { settings, plain } = Environment::<$key>::read($prefix)?;
            let set =
                settings.into_iter().fold($builder, |builder, (key, value)| builder.with_config(key, value));
            let mut builder = set.with_url(url.as_str()).with_retry(retry);
            builder = builder.with_config($key::Client(ClientConfigKey::Timeout), timeout);
            if plain {
                builder = builder.with_config($key::Client(ClientConfigKey::AllowHttp), "true");
            }
            if redirects.0.get().is_some() {
                builder = builder.with_http_connector(connector(false));
            }
            if anonymous { builder.with_skip_signature(true) } else { builder }.build().map(bucket)
        }};
    }
    let store = match url.scheme() {
        "s3" | "s3a" => cloud!(AmazonS3Builder::from_env(), AmazonS3ConfigKey, "AWS_"),
        "gs" => {
            // A service account file may name an emulator, whose URL is then the user's own choice.
            let mut builder = GoogleCloudStorageBuilder::from_env();
            if builder.get_config_value(&GoogleConfigKey::ServiceAccount).is_some()
                || builder.get_config_value(&GoogleConfigKey::ServiceAccountKey).is_some()
            {
                builder = builder.with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), "true");
            }
            if anonymous {
                // Without credentials of its own the builder reads the default file, and fails on kinds it lacks.
                let none = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
                builder = builder.with_credentials(Arc::new(none));
            }
            cloud!(builder, GoogleConfigKey, "GOOGLE_")
        }
        "az" | "azure" | "abfs" | "abfss" => {
            cloud!(MicrosoftAzureBuilder::from_env(), AzureConfigKey, "AZURE_")
        }
        "http" | "https" => HttpBuilder::new()
            .with_url(url.as_str())
            .with_retry(retry)
            .with_config(ClientConfigKey::AllowHttp, "true")
            .with_http_connector(connector(true))
            .build()
            .map(|store| Arc::new(store) as _),
        other => {
            return plan_err!(
                "there is no store for {other}:// URLs; use s3://, gs://, az://, http:// or https://"
            );
        }
    };
    store.map_err(|error| explain(url.as_str(), &error))
}
