//! What a path, a glob or a URL refers to.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{exec_datafusion_err, exec_err, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use glob::{MatchOptions, Pattern};
use itertools::Itertools;
use object_store::path::Path;
use object_store::{GetOptions, GetResult, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt};
use url::Url;

use super::faults::{explain, in_time, retrying};

/// A place in a store, as a user wrote it.
#[derive(Debug, Clone)]
pub(crate) struct Location {
    pub name: String,
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
    /// The path in the file system, if that is the store.
    pub local: Option<std::path::PathBuf>,
}

impl Location {
    pub fn parse(runtime: &RuntimeEnv, name: &str) -> Result<Self> {
        let store = |root: &str| {
            let root =
                Url::parse(root).map_err(|error| plan_datafusion_err!("a URL is malformed: {error}"))?;
            runtime.object_store_registry.get_store(&root)
        };
        let Some((scheme, rest)) = name.split_once("://").filter(|(scheme, _)| *scheme != "file") else {
            let local = Url::parse(name)
                .ok()
                .filter(|url| url.scheme() == "file")
                .and_then(|url| url.to_file_path().ok());
            let local = std::path::absolute(local.unwrap_or(name.into()))
                .map_err(|error| plan_datafusion_err!("'{name}': {error}"))?;
            // Store paths have no `..`, and resolving the part that exists removes them.
            let resolve =
                |base: &std::path::Path| Some(base.canonicalize().ok()?.join(local.strip_prefix(base).ok()?));
            let resolved = local.ancestors().find_map(resolve).unwrap_or(local.clone());
            let path = Path::from_absolute_path(resolved)
                .map_err(|error| plan_datafusion_err!("{name}: {error}"))?;
            return Ok(Self { name: name.into(), store: store("file:///")?, path, local: Some(local) });
        };
        let ((host, key), web) = (rest.split_once('/').unwrap_or((rest, "")), scheme.starts_with("http"));
        // In abfs://container@account the part before the @ is no secret.
        let has_user = host.contains('@') && !scheme.starts_with("abfs");
        if has_user
            || host.contains('?')
            || key.split_once('?').is_some_and(|(_, query)| web || query.contains('='))
        {
            return plan_err!(
                "a URL may not hold a password or a query string, which plans and logs would show; put credentials in the environment"
            );
        }
        let path = if web { Path::from_url_path(key) } else { Path::parse(key) }
            .map_err(|error| plan_datafusion_err!("{name}: {error}"))?;
        Ok(Self { name: name.into(), store: store(&format!("{scheme}://{host}"))?, path, local: None })
    }

    /// The object at exactly this place, if there is one.
    pub async fn head(&self) -> Result<Option<ObjectMeta>> {
        if self.path.is_root()
            || self.name.ends_with('/')
            || self.local.as_ref().is_some_and(|local| local.is_dir())
        {
            return Ok(None);
        }
        match retrying(|| self.timed(self.store.head(&self.path))).await {
            Ok(meta) => Ok(Some(meta)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(explain(&self.name, &error)),
        }
    }

    async fn timed<T>(&self, step: impl Future<Output = object_store::Result<T>>) -> object_store::Result<T> {
        if self.local.is_some() { step.await } else { in_time(step).await }
    }

    /// The file itself, everything in the folder, or what the glob matches, by name.
    ///
    /// Each comes with its path below the folder, or below the last one in the glob without a wildcard.
    pub async fn objects(&self, runtime: &RuntimeEnv) -> Result<Vec<(Object, String)>> {
        let object = |name: String, meta| Object { place: Self { name, ..self.clone() }, meta };
        let file = || async {
            // Hierarchical stores have empty objects for folders.
            let meta = self.head().await?.filter(|meta| meta.size > 0 || self.local.is_some());
            Ok(Vec::from_iter(meta.map(|meta| (object(self.name.clone(), meta), String::new()))))
        };
        let web = self.name.starts_with("http://") || self.name.starts_with("https://");
        // A name without an extension is mostly a folder, and some servers fail when asked about one.
        let file_first = web || self.local.is_some() || self.path.extension().is_some();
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
            .filter(|_| !self.local.as_ref().is_some_and(|local| local.exists()));
        let split =
            wildcard.map_or(self.name.len(), |at| self.name[..at].rfind('/').map_or(0, |slash| slash + 1));
        let (folder, glob) = self.name.split_at(split);
        let glob = Pattern::new(glob.trim_end_matches('/'))
            .map_err(|error| plan_datafusion_err!("{}: {error}", self.name))?;
        let root = Self::parse(runtime, if folder.is_empty() { "." } else { folder })?;
        let list = || async {
            let (mut pages, mut found) = (root.store.list(Some(&root.path)), Vec::new());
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
        let found = retrying(list)
            .await
            .map_err(|error| explain(&self.name, &error))?
            .into_iter()
            .filter_map(|meta| {
                let below =
                    meta.location.prefix_match(&root.path)?.map(|part| part.as_ref().to_owned()).join("/");
                let name = if folder.is_empty() {
                    below.clone()
                } else {
                    format!("{}/{below}", folder.trim_end_matches('/'))
                };
                matches(&below).then(|| (object(name, meta), below))
            });
        let found = found.sorted_by(|a, b| a.1.cmp(&b.1)).collect_vec();
        if found.is_empty() && !file_first { file().await } else { Ok(found) }
    }
}

/// One version of one file. Reading it fails once it has been replaced or removed.
#[derive(Debug, Clone)]
pub(crate) struct Object {
    place: Location,
    meta: ObjectMeta,
}

impl Object {
    /// An object that someone else has found in the store at `url`.
    pub fn listed(url: &str, store: &Arc<dyn ObjectStore>, meta: &ObjectMeta) -> Self {
        let local = url.starts_with("file:").then(|| format!("/{}", meta.location).into());
        let place = Location {
            name: format!("{url}{}", meta.location),
            store: Arc::clone(store),
            path: meta.location.clone(),
            local,
        };
        Self { place, meta: meta.clone() }
    }

    pub fn name(&self) -> &str {
        &self.place.name
    }

    pub fn size(&self) -> u64 {
        self.meta.size
    }

    pub fn is_local(&self) -> bool {
        self.place.local.is_some()
    }

    async fn get(&self, range: Option<Range<u64>>) -> object_store::Result<GetResult> {
        // If-Match takes only strong tags, and some servers ignore it, so the reply is compared as well.
        let if_match = self.meta.e_tag.clone().filter(|tag| !tag.starts_with("W/"));
        let options = GetOptions { if_match, range: range.map(Into::into), ..GetOptions::default() };
        let reply = self.place.timed(self.place.store.get_opts(&self.meta.location, options)).await?;
        let tag = |meta: &ObjectMeta| meta.e_tag.as_ref().map(|tag| tag.trim_matches('"').to_owned());
        if reply.meta.size != self.meta.size
            || tag(&reply.meta).zip(tag(&self.meta)).is_some_and(|(now, before)| now != before)
        {
            return Err(object_store::Error::Precondition {
                path: self.name().into(),
                source: "another version".into(),
            });
        }
        Ok(reply)
    }

    fn explain(&self, error: &object_store::Error) -> datafusion::error::DataFusionError {
        match error {
            object_store::Error::NotFound { .. } => exec_datafusion_err!(
                "{}: it was removed while the job was running; run the job again",
                self.name()
            ),
            other => explain(self.name(), other),
        }
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let read = || async {
            let reply = self.get(Some(range.clone())).await?;
            if matches!(reply.payload, GetResultPayload::File(..)) {
                return reply.bytes().await;
            }
            let (mut body, mut bytes) =
                (reply.into_stream(), Vec::with_capacity((range.end - range.start) as usize));
            while let Some(chunk) = self.place.timed(body.try_next()).await? {
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes.into())
        };
        let bytes = retrying(read).await.map_err(|error| self.explain(&error))?;
        if bytes.len() as u64 != range.end - range.start {
            return exec_err!("{}: it is shorter than its footer says", self.name());
        }
        Ok(bytes)
    }

    /// The open file, if the store is the file system.
    pub async fn open(&self) -> Result<Option<File>> {
        match self.get(None).await.map_err(|error| self.explain(&error))?.payload {
            GetResultPayload::File(file, _) => Ok(Some(file)),
            GetResultPayload::Stream(_) => Ok(None),
        }
    }
}
