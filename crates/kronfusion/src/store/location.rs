//! What a path, a glob or a URL refers to.

use std::sync::Arc;

use datafusion::common::{exec_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use url::Url;

use super::faults::{explain, in_time, retrying};
use super::{Address, Object, listing};

/// A place in a store, as a user wrote it.
#[derive(Debug, Clone)]
pub(crate) struct Location {
    pub name: String,
    pub store: Arc<dyn ObjectStore>,
    pub address: Address,
}

impl Location {
    pub fn parse(runtime: &RuntimeEnv, name: &str) -> Result<Self> {
        Self::at(runtime, name.into(), Address::parse(name)?)
    }

    pub(super) fn at(runtime: &RuntimeEnv, name: String, address: Address) -> Result<Self> {
        let root =
            Url::parse(&address.root).map_err(|error| plan_datafusion_err!("a URL is malformed: {error}"))?;
        Ok(Self { name, store: runtime.object_store_registry.get_store(&root)?, address })
    }

    /// The object at exactly this place, if there is one.
    pub async fn head(&self) -> Result<Option<ObjectMeta>> {
        self.find().await.map_err(|error| explain(&self.name, &error))
    }

    pub(super) async fn find(&self) -> object_store::Result<Option<ObjectMeta>> {
        if self.address.path.is_root()
            || self.name.ends_with('/')
            || self.address.local.as_ref().is_some_and(|local| local.is_dir())
        {
            return Ok(None);
        }
        match retrying(|| self.timed(self.describe())).await {
            Ok(meta) => Ok(Some(meta)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn describe(&self) -> object_store::Result<ObjectMeta> {
        let path = &self.address.path;
        if !self.address.is_web() {
            return self.store.head(path).await;
        }
        // Some web servers refuse HEAD. The reply to a request for one byte tells as much, unless there is none.
        match self.store.get_opts(path, GetOptions::new().with_range(Some(0..1))).await {
            Err(error) if error.to_string().contains("416 Range Not Satisfiable") => {
                self.store.head(path).await
            }
            reply => reply.map(|reply| reply.meta),
        }
    }

    pub(super) async fn timed<T>(
        &self,
        step: impl Future<Output = object_store::Result<T>>,
    ) -> object_store::Result<T> {
        if self.address.local.is_some() { step.await } else { in_time(step).await }
    }

    /// The file itself, everything in the folder, or what the glob matches, by name.
    ///
    /// Each comes with its path below the folder, or below the last one in the glob without a wildcard.
    pub async fn objects(&self, runtime: &RuntimeEnv) -> Result<Vec<(Object, String)>> {
        let object = |name: String, meta| Object { place: Self { name, ..self.clone() }, meta };
        let file = || async {
            // Hierarchical stores have empty objects for folders.
            let meta = self.head().await?.filter(|meta| meta.size > 0 || self.address.local.is_some());
            Ok(Vec::from_iter(meta.map(|meta| (object(self.name.clone(), meta), String::new()))))
        };
        let web = self.address.is_web();
        // A name without an extension is mostly a folder, and some servers fail when asked about one.
        let file_first = web || self.address.local.is_some() || self.address.path.extension().is_some();
        let found = if file_first { file().await? } else { Vec::new() };
        if web && found.is_empty() {
            return exec_err!(
                "{}: it does not exist, or is empty; over HTTP, give the URL of each file",
                self.name
            );
        }
        if !found.is_empty() {
            return Ok(found);
        }
        let listed = listing::matching(self, runtime).await;
        let none = listed.as_ref().map_or(true, Vec::is_empty);
        // A file may be readable where listing is denied.
        match if none && !file_first { file().await } else { Ok(Vec::new()) } {
            Ok(found) if !found.is_empty() => Ok(found),
            Err(error) if listed.is_ok() => Err(error),
            _ => listed,
        }
    }
}
