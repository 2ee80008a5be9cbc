//! Object stores from the scheme of a URL and each cloud's usual environment variables.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use object_store::ObjectStore;
use url::{Position, Url};

/// Makes a store for a bucket when it is first used, unless one was registered for it.
#[derive(Debug)]
pub(crate) struct CloudStores {
    registered: DefaultObjectStoreRegistry,
    /// DataFusion's registry would take `abfs://a@account` and `abfs://b@account` for one store.
    made: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
    anonymous: bool,
}

impl CloudStores {
    pub fn new(anonymous: bool) -> Self {
        Self { registered: DefaultObjectStoreRegistry::new(), made: Mutex::default(), anonymous }
    }
}

impl ObjectStoreRegistry for CloudStores {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.registered.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.registered.get_store(url).or_else(|_| {
            let mut made = self.made.lock().unwrap_or_else(PoisonError::into_inner);
            Ok(Arc::clone(match made.entry(url[..Position::BeforePath].into()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(connect(url, self.anonymous)?),
            }))
        })
    }
}

#[cfg(not(feature = "clouds"))]
fn connect(url: &Url, _anonymous: bool) -> Result<Arc<dyn ObjectStore>> {
    plan_err!("there is no store for {url}; register one, or turn on the feature `clouds` of kronfusion")
}

#[cfg(feature = "clouds")]
fn connect(url: &Url, anonymous: bool) -> Result<Arc<dyn ObjectStore>> {
    use std::time::Duration;

    use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
    use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
    use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
    use object_store::http::HttpBuilder;
    use object_store::{BackoffConfig, ClientConfigKey, RetryConfig};

    let backoff = BackoffConfig {
        init_backoff: Duration::from_millis(50),
        max_backoff: Duration::from_secs(4),
        base: 2.0,
    };
    let retry = RetryConfig { backoff, max_retries: 10, ..RetryConfig::default() };
    macro_rules! build {
        ($builder:expr, $key:expr) => {
            // The client's own timeout covers a whole body, so a slow link would trip it. We time silences instead.
            // Plain HTTP is only ever used where a URL or an endpoint asks for it.
            $builder
                .with_url(url.as_str())
                .with_retry(retry)
                .with_config($key(ClientConfigKey::Timeout), "24h")
                .with_config($key(ClientConfigKey::AllowHttp), "true")
        };
    }
    macro_rules! cloud {
        ($builder:ident, $key:ident) => {{
            let builder = build!($builder::from_env(), $key::Client);
            if anonymous { builder.with_skip_signature(true) } else { builder }
                .build()
                .map(|store| Arc::new(store) as _)
        }};
    }
    let store = match url.scheme() {
        "s3" | "s3a" => cloud!(AmazonS3Builder, AmazonS3ConfigKey),
        "gs" => cloud!(GoogleCloudStorageBuilder, GoogleConfigKey),
        "az" | "azure" | "abfs" | "abfss" => cloud!(MicrosoftAzureBuilder, AzureConfigKey),
        "http" | "https" => {
            build!(HttpBuilder::new(), std::convert::identity).build().map(|store| Arc::new(store) as _)
        }
        other => {
            return plan_err!(
                "there is no store for {other}:// URLs; use s3://, gs://, az://, http:// or https://"
            );
        }
    };
    store.map_err(|error| super::faults::explain(url.as_str(), &error))
}
