//! The files of a folder or a glob that may be parts of a table.

use std::collections::HashSet;
use std::path::PathBuf;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{exec_datafusion_err, exec_err, plan_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt, stream};
use glob::{MatchOptions, Pattern};
use itertools::Itertools;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};
use walkdir::WalkDir;

use super::faults::{explain, retrying};
use super::{Location, Object};

/// Whether a file must be Parquet, by its path below its input. The input itself has the empty path.
pub(crate) fn is_named_as_part(below: &str) -> bool {
    let name = below.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let numbered = |text: &str| text.trim_start_matches(['-', '_']).starts_with(|c: char| c.is_ascii_digit());
    match name.rsplit_once('.') {
        Some((_, extension)) => ["parquet", "parq", "pq"].contains(&extension),
        // Hive numbers its parts and gives them no extension.
        None => {
            below.is_empty()
                || name.strip_prefix("part").is_some_and(numbered)
                || numbered(&name) && name.contains('_')
        }
    }
}

/// Whether a path is one that writers use for their own bookkeeping, such as `_SUCCESS` or `.part-0.crc`.
fn is_marker(below: &str) -> bool {
    below.ends_with("$folder$")
        || below.split('/').any(|name| name.starts_with('.') || name.starts_with('_') && !name.contains('='))
}

/// The folder of the Delta, Hudi or Iceberg table whose log this path is in. It is empty, or ends in a slash.
fn logged_table(below: &str) -> Option<&str> {
    let iceberg = below.ends_with(".metadata.json").then(|| below.rfind("metadata/").unwrap_or(0));
    below.find("_delta_log").or(below.find(".hoodie")).or(iceberg).map(|at| &below[..at])
}

/// A pattern for each level of folders, up to the last or to one that has any depth.
#[derive(Clone)]
struct Glob {
    whole: Option<Pattern>,
    levels: Vec<Pattern>,
}

impl Glob {
    fn new(text: &str) -> Result<Self, glob::PatternError> {
        let text = text.trim_end_matches('/');
        let levels =
            text.split_terminator('/').take_while(|level| *level != "**").map(Pattern::new).try_collect()?;
        Ok(Self { whole: (!text.is_empty()).then(|| Pattern::new(text)).transpose()?, levels })
    }

    fn may_lead_on(&self, below: &str) -> bool {
        !is_marker(below) && self.levels.iter().zip(below.split('/')).all(|(level, name)| level.matches(name))
    }

    /// Whether it matches the file, or a folder that the file is in.
    fn takes(&self, below: &str) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::default() };
        let mut prefixes = below.match_indices('/').map(|(at, _)| &below[..at]).chain([below]);
        !is_marker(below)
            && self
                .whole
                .as_ref()
                .is_none_or(|glob| prefixes.any(|prefix| glob.matches_with(prefix, options)))
    }
}

/// The folder before any wildcard, and the rest. What exists on disk is no wildcard, even if it has brackets.
fn split(place: &Location) -> (&str, &str) {
    let name = place.name.as_str();
    let ends = name.match_indices('/').map(|(at, _)| at).chain([name.len()]);
    let literal =
        ends.rev().find(|&end| place.address.local.is_some() && std::path::Path::new(&name[..end]).exists());
    let wildcard = name[literal.unwrap_or(0)..].find(['*', '?', '[']).map(|at| at + literal.unwrap_or(0));
    name.split_at(wildcard.map_or(name.len(), |at| name[..at].rfind('/').map_or(0, |slash| slash + 1)))
}

/// The files in a folder, or those that a glob matches, each with its path below the folder and in that order.
pub(super) async fn matching(place: &Location, runtime: &RuntimeEnv) -> Result<Vec<(Object, String)>> {
    let (folder, glob) = split(place);
    let glob = Glob::new(glob).map_err(|error| plan_datafusion_err!("{}: {error}", place.name))?;
    let root = Location::parse(runtime, if folder.is_empty() { "." } else { folder })?;
    let name = |below: &str| {
        if folder.is_empty() { below.into() } else { format!("{}/{below}", folder.trim_end_matches('/')) }
    };
    let mut found = match root.address.local.clone() {
        Some(local) => {
            let glob = glob.clone();
            let paths = SpawnedTask::spawn_blocking(move || walk(local, &glob)).await;
            let paths = paths.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?;
            paths
                .map_err(|error| exec_datafusion_err!("{}: {error}", place.name))?
                .into_iter()
                .map(|below| (below, None))
                .collect()
        }
        None => list(&root).await.map_err(|error| explain(&place.name, &error))?,
    };
    let logged: HashSet<_> =
        found.iter().filter_map(|(below, _)| logged_table(below)).map(str::to_owned).collect();
    found.retain(|(below, _)| glob.takes(below));
    if found.iter().any(|(below, _)| logged.iter().any(|table| below.starts_with(table))) {
        return exec_err!(
            "{} is a Delta, Hudi or Iceberg table, whose folder also holds rows that were deleted; \
             export it to plain Parquet, or name its current files",
            place.name
        );
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    let object = |(below, listed): (String, Option<ObjectMeta>)| {
        let (root, name) = (&root, name(&below));
        async move {
            let path = Path::parse(format!("{}/{below}", root.address.path));
            let head = async move { root.store.head(&path?).await };
            let meta = match if let Some(meta) = listed { Ok(meta) } else { head.await } {
                Ok(meta) => meta,
                Err(_) if !is_named_as_part(&below) => return Ok(None),
                Err(object_store::Error::NotFound { .. }) => {
                    return exec_err!("{name}: it is a link to nothing; fetch the file, or leave it out");
                }
                Err(error) => return Err(explain(&name, &error)),
            };
            Ok(Some((Object { place: Location { name, ..place.clone() }, meta }, below)))
        }
    };
    let objects = stream::iter(found.into_iter().map(object).collect_vec()).buffered(32);
    Ok(objects.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

/// object_store's own listing of a disk would skip broken links, and fail on odd names that no pattern matches.
fn walk(root: PathBuf, glob: &Glob) -> walkdir::Result<Vec<String>> {
    let below = |path: &std::path::Path| {
        path.strip_prefix(&root).unwrap_or(path).iter().map(|name| name.to_string_lossy()).join("/")
    };
    let (mut entries, mut paths) =
        (WalkDir::new(&root).min_depth(1).follow_links(true).into_iter(), Vec::new());
    while let Some(entry) = entries.next() {
        match entry {
            Ok(entry) if entry.file_type().is_dir() && glob.may_lead_on(&below(entry.path())) => {}
            Ok(entry) if entry.file_type().is_dir() => {
                entries.skip_current_dir();
                paths.extend(Some(below(entry.path())).filter(|below| is_marker(below)));
            }
            Ok(entry) => paths.extend(entry.file_type().is_file().then(|| below(entry.path()))),
            Err(error) => match error.path().map(|path| (below(path), path.exists())) {
                Some((below, false)) => paths.extend(Some(below).filter(|below| !below.is_empty())),
                Some((below, _)) if !below.is_empty() && !glob.may_lead_on(&below) => {}
                _ => return Err(error),
            },
        }
    }
    Ok(paths)
}

async fn list(root: &Location) -> object_store::Result<Vec<(String, Option<ObjectMeta>)>> {
    retrying(|| async {
        let (mut pages, mut found) = (root.store.list(Some(&root.address.path)), Vec::new());
        while let Some(meta) = root.timed(pages.try_next()).await? {
            // Consoles, Hadoop and hierarchical stores have an empty object for each folder.
            let folder = meta.size == 0 && meta.location.extension().is_none();
            let below = meta
                .location
                .prefix_match(&root.address.path)
                .map(|parts| parts.map(|part| part.as_ref().to_owned()).join("/"));
            found.extend(below.filter(|below| !folder && !below.is_empty()).map(|below| (below, Some(meta))));
        }
        let parents: HashSet<_> =
            found.iter().filter_map(|(below, _)| Some(below.rsplit_once('/')?.0.to_owned())).collect();
        found.retain(|(below, meta)| {
            !parents.contains(below) || meta.as_ref().is_some_and(|meta| meta.size > 0)
        });
        Ok(found)
    })
    .await
}
