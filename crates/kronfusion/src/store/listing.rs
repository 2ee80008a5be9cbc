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
use super::{Location, Object, logs};

/// The requests that are under way together, to hide the latency of a store.
const AT_ONCE: usize = 32;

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
        None => list(&root, &glob).await.map_err(|error| explain(&place.name, &error))?,
    };
    let logged: HashSet<_> = found.iter().filter_map(|(below, _)| logs::table_of(below)).collect();
    found.retain(|(below, _)| glob.takes(below));
    if let Some((_, kind)) =
        logged.iter().find(|(table, _)| found.iter().any(|(below, _)| below.starts_with(table)))
    {
        return Err(logs::refusal(&place.name, kind));
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    let object = |(below, listed): (String, Option<ObjectMeta>)| {
        let (root, name) = (&root, name(&below));
        async move {
            let path = Path::parse(format!("{}/{below}", root.address.path));
            let head = async move { root.timed(root.store.head(&path?)).await };
            // A listing shows the marker of the folder `a.parquet/` as an empty file, which is then not found.
            let (is_listed, listed) = (listed.is_some(), listed.filter(|meta| meta.size > 0));
            let meta = match if let Some(meta) = listed { Ok(meta) } else { head.await } {
                Ok(meta) => meta,
                Err(_) if !is_named_as_part(&below) => return Ok(None),
                Err(object_store::Error::NotFound { .. }) if is_listed => return Ok(None),
                Err(object_store::Error::NotFound { .. }) => {
                    return exec_err!("{name}: it is a link to nothing; fetch the file, or leave it out");
                }
                Err(error) => return Err(explain(&name, &error)),
            };
            Ok(Some((Object { place: Location { name, ..place.clone() }, meta }, below)))
        }
    };
    let objects = stream::iter(found.into_iter().map(object).collect_vec()).buffered(AT_ONCE);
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
            Ok(entry) if entry.file_type().is_dir() => entries.skip_current_dir(),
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

/// The objects that the first level of a glob may lead to. `None` if the store can only list whole folders.
#[cfg(feature = "clouds")]
async fn under_first_level(root: &Location, glob: &Glob) -> object_store::Result<Option<Vec<ObjectMeta>>> {
    use object_store::list::PaginatedListOptions;

    let Some((bucket, level)) = super::clouds::as_bucket(&root.store).zip(glob.levels.first()) else {
        return Ok(None);
    };
    let letters = level.as_str().split(['*', '?', '[']).next().unwrap_or_default();
    let prefix = format!("{}/{letters}", root.address.path);
    let prefix = Some(prefix.trim_start_matches('/')).filter(|prefix| !prefix.is_empty());
    let (mut objects, mut folders, mut page_token) = (Vec::new(), Vec::new(), None);
    loop {
        let options = PaginatedListOptions { delimiter: Some("/".into()), page_token, ..Default::default() };
        let page = root.timed(bucket.list_paginated(prefix, options)).await?;
        objects.extend(page.result.objects);
        folders.extend(page.result.common_prefixes);
        page_token = page.page_token;
        if page_token.is_none() {
            break;
        }
    }
    folders.retain(|folder| {
        *folder != root.address.path && folder.filename().is_some_and(|name| level.matches(name))
    });
    let listings = stream::iter(folders.iter().map(|folder| under(root, folder)).collect_vec());
    objects.extend(listings.buffered(AT_ONCE).try_concat().await?);
    Ok(Some(objects))
}

#[cfg(not(feature = "clouds"))]
async fn under_first_level(_: &Location, _: &Glob) -> object_store::Result<Option<Vec<ObjectMeta>>> {
    Ok(None)
}

async fn under(root: &Location, folder: &Path) -> object_store::Result<Vec<ObjectMeta>> {
    let (mut pages, mut objects) = (root.store.list(Some(folder)), Vec::new());
    while let Some(meta) = root.timed(pages.try_next()).await? {
        objects.push(meta);
    }
    Ok(objects)
}

async fn list(root: &Location, glob: &Glob) -> object_store::Result<Vec<(String, Option<ObjectMeta>)>> {
    let objects = retrying(|| async {
        match under_first_level(root, glob).await? {
            Some(objects) => Ok(objects),
            None => under(root, &root.address.path).await,
        }
    });
    let below = |meta: ObjectMeta| {
        let below =
            meta.location.prefix_match(&root.address.path)?.map(|part| part.as_ref().to_owned()).join("/");
        (!below.is_empty()).then_some((below, meta))
    };
    let found = objects.await?.into_iter().filter_map(below).collect_vec();
    // Consoles, Hadoop and hierarchical stores have an empty object for each folder.
    let parents: HashSet<_> =
        found.iter().filter_map(|(below, _)| Some(below.rsplit_once('/')?.0.to_owned())).collect();
    let is_folder = |(below, meta): &(String, ObjectMeta)| {
        meta.size == 0 && (meta.location.extension().is_none() || parents.contains(below))
    };
    Ok(found.into_iter().filter(|found| !is_folder(found)).map(|(below, meta)| (below, Some(meta))).collect())
}
