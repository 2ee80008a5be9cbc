//! Putting a finished file or folder in its place in one step.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use datafusion::error::Result;
use itertools::Itertools;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tempfile::TempPath;
use walkdir::{DirEntry, WalkDir};

use super::Location;
use super::faults::{exists, explain, in_time, is_denied, retrying, sent_in_time};

/// Larger objects are uploaded in parts of this size.
const PART: u64 = 32 << 20;
/// The most parts that S3 takes.
const MOST_PARTS: u64 = 10_000;

/// The file itself, or all files in a folder.
pub(super) fn files_below(path: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = WalkDir::new(path).follow_root_links(false).into_iter();
    let files = entries.filter_ok(|entry| !entry.file_type().is_dir()).map_ok(DirEntry::into_path);
    Ok(files.try_collect::<_, _, walkdir::Error>()?)
}

/// Where a folder that `staged` replaces is kept, until the stage is removed.
pub(super) fn earlier(staged: &Path) -> PathBuf {
    staged.with_added_extension("earlier")
}

/// Moves a file or a folder within its file system. What it replaces passes its permissions on.
pub(super) fn rename(staged: &Path, target: &Path, overwrite: bool) -> io::Result<()> {
    let before = target.exists().then(|| files_below(target)).transpose()?.unwrap_or_default();
    let of_files = before.first().map(fs::metadata).transpose()?;
    for file in files_below(staged)? {
        File::open(&file)?.sync_all()?;
        // Some file systems have no permissions to set.
        of_files.iter().for_each(|old| _ = fs::set_permissions(&file, old.permissions()));
    }
    if let Ok(old) = fs::metadata(target) {
        _ = fs::set_permissions(staged, old.permissions());
    }
    if staged.is_file() && !overwrite {
        let Err(failed) = TempPath::try_from_path(staged)?.persist_noclobber(target) else { return Ok(()) };
        // Mounts of object stores and some network shares can neither rename on condition nor make hard links.
        return if target.exists() { Err(failed.error) } else { fs::rename(&failed.path, target) };
    }
    if staged.is_file() || !target.exists() {
        return fs::rename(staged, target);
    }
    if !overwrite && !before.is_empty() {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    // A folder cannot be renamed over another, so the old one moves into the stage first.
    fs::rename(target, earlier(staged))?;
    fs::rename(staged, target).inspect_err(|_| _ = fs::rename(earlier(staged), target))
}

/// Sends a file to an object store.
pub(super) async fn upload(staged: &Path, place: &Location, overwrite: bool) -> Result<()> {
    let (mut file, failed) = (File::open(staged)?, |error| explain(&place.name, &error));
    let size = file.metadata()?.len();
    if size <= PART || place.address.is_web() {
        return put(place, fs::read(staged)?.into(), overwrite).await;
    }
    let mut upload = in_time(place.store.put_multipart(&place.address.path)).await.map_err(failed)?;
    let each = PART.max(size.div_ceil(MOST_PARTS));
    let send = async {
        for _ in 0..size.div_ceil(each) {
            let mut part = Vec::new();
            let bytes = file.by_ref().take(each).read_to_end(&mut part)?;
            sent_in_time(bytes, upload.put_part(part.into())).await.map_err(failed)?;
        }
        match if overwrite { Ok(None) } else { place.find().await } {
            Ok(None) => {}
            Ok(Some(_)) => return Err(exists(&place.name)),
            // Joining parts is unconditional, so where a store will not tell, an empty object claims the name.
            Err(error) if is_denied(&error) => put(place, Bytes::new(), false).await?,
            Err(error) => return Err(failed(error)),
        }
        // A store may take minutes to join the parts.
        sent_in_time(PART as usize, upload.complete()).await.map(drop).map_err(failed)
    };
    let outcome = send.await;
    if outcome.is_err() {
        _ = in_time(upload.abort()).await;
    }
    outcome
}

async fn put(place: &Location, bytes: Bytes, overwrite: bool) -> Result<()> {
    let (Location { store, address, name }, bytes) = (place, &bytes);
    let put = |mode: PutMode| {
        let payload = || PutPayload::from(bytes.clone());
        retrying(move || {
            sent_in_time(bytes.len(), store.put_opts(&address.path, payload(), mode.clone().into()))
        })
    };
    let is_unsupported = |error: &object_store::Error| {
        matches!(error, object_store::Error::NotImplemented { .. })
            || error.to_string().contains("501 Not Implemented")
    };
    let stored = || sent_in_time(bytes.len(), async { store.get(&address.path).await?.bytes().await });
    let outcome = match put(if overwrite { PutMode::Overwrite } else { PutMode::Create }).await {
        // A store without conditional writes is asked first.
        Err(error) if is_unsupported(&error) => match place.head().await? {
            Some(_) => return Err(exists(name)),
            None => put(PutMode::Overwrite).await,
        },
        // A retried request finds its own first attempt.
        Err(object_store::Error::AlreadyExists { .. })
            if retrying(stored).await.is_ok_and(|found| found == *bytes) =>
        {
            return Ok(());
        }
        outcome => outcome,
    };
    outcome.map(drop).map_err(|error| explain(name, &error))
}
