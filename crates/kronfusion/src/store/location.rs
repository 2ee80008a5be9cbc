//! What a path, a glob or a URL refers to.

use std::sync::Arc;

use datafusion::common::{exec_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use glob::{MatchOptions, Pattern};
use itertools::Itertools;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use url::Url;

use super::faults::{explain, in_time, retrying};
use super::{Address, Object};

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
        if self.address.path.is_root()
            || self.name.ends_with('/')
            || self.address.local.as_ref().is_some_and(|local| local.is_dir())
        {
            return Ok(None);
        }
        match retrying(|| self.timed(self.store.head(&self.address.path))).await {
            Ok(meta) => Ok(Some(meta)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(explain(&self.name, &error)),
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
        let web = self.name.starts_with("http://") || self.name.starts_with("https://");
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
        let wildcard = self
            .name
            .find(['*', '?', '['])
            .filter(|_| !self.address.local.as_ref().is_some_and(|local| local.exists()));
        let split =
            wildcard.map_or(self.name.len(), |at| self.name[..at].rfind('/').map_or(0, |slash| slash + 1));
        let (folder, glob) = self.name.split_at(split);
        let glob = Pattern::new(glob.trim_end_matches('/'))
            .map_err(|error| plan_datafusion_err!("{}: {error}", self.name))?;
        let root = Self::parse(runtime, if folder.is_empty() { "." } else { folder })?;
        let list = || async {
            let (mut pages, mut found) = (root.store.list(Some(&root.address.path)), Vec::new());
            while let Some(meta) = root.timed(pages.try_next()).await? {
                found.push(meta);
            }
            Ok(found)
        };
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::default() };
        let matches = |below: &str| {
            let mut prefixes = below.match_indices('/').map(|(at, _)| &below[..at]).chain([below]);
            wildcard.is_none() || prefixes.any(|prefix| glob.matches_with(prefix, options))
        };
        let found =
            retrying(list).await.map_err(|error| explain(&self.name, &error))?.into_iter().filter_map(
                |meta| {
                    let below = meta
                        .location
                        .prefix_match(&root.address.path)?
                        .map(|part| part.as_ref().to_owned())
                        .join("/");
                    let name = if folder.is_empty() {
                        below.clone()
                    } else {
                        format!("{}/{below}", folder.trim_end_matches('/'))
                    };
                    matches(&below).then(|| (object(name, meta), below))
                },
            );
        let found = found.sorted_by(|a, b| a.1.cmp(&b.1)).collect_vec();
        if found.is_empty() && !file_first { file().await } else { Ok(found) }
    }
}
