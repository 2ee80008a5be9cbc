//! Tables whose log says which of their files count. Their folders also hold rows that were deleted or never
//! committed, so no path inside one is read.

use std::collections::HashSet;
use std::path::Path;

use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::{Location, Object};

/// The folder of each kind's log.
const LOGS: [(&str, &str); 4] = [
    ("_delta_log", "a Delta"),
    (".hoodie", "a Hudi"),
    ("_spark_metadata", "a Spark streaming"),
    (ICEBERG, "an Iceberg"),
];
const ICEBERG: &str = "metadata";

/// Whether a file shows that its folder is a log. Anybody may have a folder named `metadata`.
fn is_entry(log: &str, file: &str) -> bool {
    let numbered = file.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit());
    log != ICEBERG || numbered && file.contains(".metadata.json")
}

/// The folder and the kind of the table whose log a listed path is in. The folder is empty, or ends in a slash.
pub(super) fn table_of(path: &str) -> Option<(String, &'static str)> {
    let names = path.split('/').collect_vec();
    let kind = |at: usize| LOGS.iter().find(|(log, _)| *log == names[at] && is_entry(log, names[at + 1]));
    (0..names.len() - 1)
        .find_map(|at| Some((names[..at].iter().map(|name| format!("{name}/")).join(""), kind(at)?.1)))
}

pub(super) fn refusal(name: &str, kind: &str) -> DataFusionError {
    exec_datafusion_err!(
        "{name} is in {kind} table, whose folders also hold rows that its log has deleted or never committed; \
         export the table to plain Parquet"
    )
}

/// The folders that are known to have no log, each with its store.
#[derive(Debug, Default)]
pub(crate) struct Logs(HashSet<(String, String)>);

impl Logs {
    /// Fails if a log is above the `objects` that were found at `place`.
    pub async fn refuse(&mut self, place: &Location, objects: &[(Object, String)]) -> Result<()> {
        let kind = match &place.address.local {
            Some(_) => objects.iter().find_map(|(object, _)| self.on_disk(&object.address().local?)),
            // A web server lists nothing.
            None if place.address.is_web() || objects.is_empty() => None,
            None => self.in_bucket(place, objects[0].1.is_empty()).await,
        };
        kind.map_or(Ok(()), |kind| Err(refusal(&place.name, kind)))
    }

    fn on_disk(&mut self, file: &Path) -> Option<&'static str> {
        let has = |folder: &Path, log: &str| {
            let mut entries = folder.join(log).read_dir().into_iter().flatten().flatten();
            log != ICEBERG && folder.join(log).is_dir()
                || entries.any(|entry| is_entry(log, &entry.file_name().to_string_lossy()))
        };
        let file = file.canonicalize().ok()?;
        let is_new = |folder: &&Path| self.0.insert((String::new(), folder.display().to_string()));
        let mut folders = file.ancestors().skip(1).take_while(is_new);
        folders.find_map(|folder| LOGS.iter().find(|(log, _)| has(folder, log)).map(|(_, kind)| *kind))
    }

    /// Looks in the folders that the listing of `place` has not shown. One that may not be listed tells nothing.
    async fn in_bucket(&mut self, place: &Location, is_file: bool) -> Option<&'static str> {
        /// Iceberg's manifests may come before its numbered files, but not by more than a page.
        const PAGE: usize = 1000;
        let names = place.address.path.parts().collect_vec();
        let literal =
            names.iter().take_while(|name| is_file || !name.as_ref().contains(['*', '?', '['])).count();
        let folders = (0..(literal + 1).min(names.len()))
            .map(|depth| object_store::path::Path::from_iter(names[..depth].iter().cloned()))
            .filter(|folder| self.0.insert((place.address.root.clone(), folder.to_string())));
        let searches = folders.cartesian_product(LOGS).map(|(folder, (log, kind))| async move {
            let mut files = place.store.list(Some(&folder.join(log))).take(PAGE);
            while let Some(file) = place.timed(files.try_next()).await.ok()? {
                if is_entry(log, file.location.filename()?) {
                    return Some(kind);
                }
            }
            None
        });
        join_all(searches.collect_vec()).await.into_iter().flatten().next()
    }
}
