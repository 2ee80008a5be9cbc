//! Which store a path or a URL names, and where in it.

use std::path::PathBuf;

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use url::Url;

const FILES: &str = "file:///";

/// A place in a store.
#[derive(Debug, Clone)]
pub struct Address {
    /// The URL of the store.
    pub root: String,
    /// The place in it, which has no `..`.
    pub path: Path,
    /// The path in the file system, if that is the store.
    pub local: Option<PathBuf>,
}

impl Address {
    pub(super) fn new(root: String, path: Path) -> Self {
        let local = (root == FILES).then(|| LocalFileSystem::new().path_to_filesystem(&path).ok()).flatten();
        Self { root, path, local }
    }

    /// The place that a path or a URL names. Links are followed as far as the path exists.
    pub fn parse(name: &str) -> Result<Self> {
        let Some((scheme, rest)) = name.split_once("://").filter(|(scheme, _)| *scheme != "file") else {
            let local = Url::parse(name)
                .ok()
                .filter(|url| url.scheme() == "file")
                .and_then(|url| url.to_file_path().ok());
            let local = std::path::absolute(local.unwrap_or(name.into()))
                .map_err(|error| plan_datafusion_err!("'{name}': {error}"))?;
            return Self::of_file(local).map_err(|error| plan_datafusion_err!("{name}: {error}"));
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
        let path = if web { web_path(key) } else { Path::parse(key) }
            .map_err(|error| plan_datafusion_err!("{name}: {error}"))?;
        Ok(Self { root: format!("{scheme}://{host}"), path, local: None })
    }

    /// Whether another place is this one, or is below it. `s3://lab/eeg` does not contain `s3://lab/eeg-private`.
    pub fn contains(&self, other: &Self) -> bool {
        self.root == other.root && other.path.prefix_matches(&self.path) && !other.climbs()
    }

    /// Whether a server that reads an escaped slash as a plain one would find a `..` in the path.
    fn climbs(&self) -> bool {
        self.is_web() && self.path.as_ref().replace("%2F", "/").split(['/', '\\']).any(|name| name == "..")
    }

    pub(super) fn is_web(&self) -> bool {
        self.root.starts_with("http")
    }

    /// The place that an absolute path names.
    pub fn of_file(local: PathBuf) -> Result<Self, object_store::path::Error> {
        // Store paths have no `..`, and resolving the part that exists removes them.
        let resolve =
            |base: &std::path::Path| Some(base.canonicalize().ok()?.join(local.strip_prefix(base).ok()?));
        let path = Path::from_absolute_path(local.ancestors().find_map(resolve).unwrap_or(local.clone()))?;
        Ok(Self { root: FILES.into(), path, local: Some(local) })
    }
}

/// An escaped slash is part of a name, as in `refs%2Fconvert`, so it stays escaped, and with it the escape sign.
fn web_path(path: &str) -> Result<Path, object_store::path::Error> {
    Path::from_url_path(path.replace("%25", "%2525").replace("%2F", "%252F").replace("%2f", "%252F"))
}
