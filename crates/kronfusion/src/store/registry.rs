//! The object stores of a session, each made when it is first used.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, OnceLock};

use datafusion::error::Result;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use object_store::ObjectStore;
use parking_lot::Mutex;
use url::{Position, Url};

use super::Address;
#[cfg(feature = "clouds")]
use super::clouds::connect;

/// Makes a store for a bucket when it is first used, unless one was registered for it.
#[derive(Debug)]
pub(crate) struct CloudStores {
    registered: DefaultObjectStoreRegistry,
    /// DataFusion's registry would take `abfs://a@account` and `abfs://b@account` for one store.
    made: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
    anonymous: bool,
    redirects: Arc<Redirects>,
}

impl CloudStores {
    pub fn new(anonymous: bool, redirects: Arc<Redirects>) -> Self {
        Self { registered: DefaultObjectStoreRegistry::new(), made: Mutex::default(), anonymous, redirects }
    }
}

impl ObjectStoreRegistry for CloudStores {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.registered.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.registered.get_store(url).or_else(|_| {
            let mut made = self.made.lock();
            Ok(Arc::clone(match made.entry(url[..Position::BeforePath].into()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(connect(url, self.anonymous, &self.redirects)?),
            }))
        })
    }
}

#[cfg(not(feature = "clouds"))]
fn connect(url: &Url, _anonymous: bool, _: &Arc<Redirects>) -> Result<Arc<dyn ObjectStore>> {
    datafusion::common::plan_err!(
        "there is no store for {url}; register one, or turn on the feature `clouds` of kronfusion"
    )
}

/// Where a server may send the requests of a session on to, as an extension of its `SessionConfig`.
#[derive(Debug, Default)]
pub struct Redirects(pub(super) OnceLock<Vec<Address>>);

impl Redirects {
    /// From now on a redirect is followed only to a place below one of these.
    pub fn confine(&self, prefixes: Vec<Address>) {
        _ = self.0.set(prefixes);
    }
}
