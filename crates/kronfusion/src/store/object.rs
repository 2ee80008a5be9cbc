//! Reading one version of one file.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{GetOptions, GetResult, GetResultPayload, ObjectMeta, ObjectStore};
use serde::{Deserialize, Serialize};

use super::faults::{explain, retrying};
use super::{Address, Location};

/// What another process needs to read the same version of a file. It has no credentials.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pinned {
    name: String,
    root: String,
    path: String,
    size: u64,
    e_tag: Option<String>,
    modified: SystemTime,
}

/// Given the name and the address of a file, the address to read, or why it may not be read.
pub type Admit = Arc<dyn Fn(&str, Address) -> Result<Address> + Send + Sync>;

/// One version of one file. Reading it fails once it has been replaced or removed.
#[derive(Debug, Clone)]
pub(crate) struct Object {
    pub(super) place: Location,
    pub(super) meta: ObjectMeta,
}

impl Object {
    /// An object that someone else has found in the store at `url`.
    pub fn listed(url: &str, store: &Arc<dyn ObjectStore>, meta: &ObjectMeta) -> Self {
        let address = Address::new(url.into(), meta.location.clone());
        let place = Location { name: format!("{url}{}", meta.location), store: Arc::clone(store), address };
        Self { place, meta: meta.clone() }
    }

    pub fn pinned(&self) -> Pinned {
        Pinned {
            name: self.name().into(),
            root: self.place.address.root.clone(),
            path: self.meta.location.to_string(),
            size: self.meta.size,
            // The tag of a local file holds its inode, which another mount numbers differently.
            e_tag: self.meta.e_tag.clone().filter(|_| !self.is_local()),
            modified: self.meta.last_modified.into(),
        }
    }

    pub fn from_pinned(runtime: &RuntimeEnv, pinned: Pinned, admit: &Admit) -> Result<Self> {
        let Pinned { name, root, path, size, e_tag, modified } = pinned;
        let address = admit(&name, Address::new(root, Path::parse(path)?))?;
        let location = address.path.clone();
        let meta = ObjectMeta { location, size, e_tag, last_modified: modified.into(), version: None };
        Ok(Self { place: Location::at(runtime, name, address)?, meta })
    }

    pub fn name(&self) -> &str {
        &self.place.name
    }

    pub fn address(&self) -> Address {
        Address::new(self.place.address.root.clone(), self.meta.location.clone())
    }

    pub fn size(&self) -> u64 {
        self.meta.size
    }

    pub fn is_local(&self) -> bool {
        self.place.address.local.is_some()
    }

    async fn get(&self, range: Option<Range<u64>>) -> object_store::Result<GetResult> {
        // If-Match takes only strong tags, and some servers ignore it, so the reply is compared as well.
        let if_match = self.meta.e_tag.clone().filter(|tag| !tag.starts_with("W/"));
        let options = GetOptions { if_match, range: range.map(Into::into), ..GetOptions::default() };
        let reply = self.place.timed(self.place.store.get_opts(&self.meta.location, options)).await?;
        let tag = |meta: &ObjectMeta| meta.e_tag.as_ref().map(|tag| tag.trim_matches('"').to_owned());
        let changed = match tag(&reply.meta).zip(tag(&self.meta)) {
            Some((now, before)) => now != before,
            None => {
                // Some mounts, and all HTTP headers, keep only whole seconds.
                let (now, before) = (reply.meta.last_modified, self.meta.last_modified);
                let exact = now.timestamp_subsec_nanos() != 0 && before.timestamp_subsec_nanos() != 0;
                let differ = now.timestamp() != before.timestamp()
                    || exact && (now - before).num_microseconds() != Some(0);
                self.meta.e_tag.is_none() && differ
            }
        };
        if changed || reply.meta.size != self.meta.size {
            return Err(object_store::Error::Precondition {
                path: self.name().into(),
                source: "another version".into(),
            });
        }
        Ok(reply)
    }

    /// Opens a local file from any thread. It must be as it was when it was listed.
    pub fn open_local(&self) -> Result<File> {
        let opened = File::open(self.address().local.unwrap_or_default())
            .and_then(|file| Ok((file.metadata()?, file)));
        let (now, file) = opened.map_err(|error| exec_datafusion_err!("{}: {error}", self.name()))?;
        if (now.len(), now.modified()?) != (self.size(), self.meta.last_modified.into()) {
            return exec_err!("{}: it was changed while the job was running; run the job again", self.name());
        }
        Ok(file)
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
