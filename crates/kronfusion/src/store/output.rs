//! Outputs that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{exec_datafusion_err, exec_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::dml::CopyTo;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use itertools::Itertools;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tempfile::{TempDir, TempPath};
use walkdir::{DirEntry, WalkDir};

use super::faults::{explain, in_time, sent_in_time};
use super::{Address, Location};

pub(super) const EXISTS: &str = "it exists already; choose another name, or replace it with --overwrite";

/// Larger objects are uploaded in parts of this size.
const PART: u64 = 32 << 20;
/// The most parts that S3 takes.
const MOST_PARTS: u64 = 10_000;

/// A file, a folder or an object that is written elsewhere first, and then put in place in one step.
#[derive(Debug)]
pub struct Output {
    place: Location,
    overwrite: bool,
}

impl Output {
    /// Checks, before any work is done, that the target can be written and would replace nothing unasked.
    pub async fn prepare(ctx: &SessionContext, target: &str, overwrite: bool) -> Result<Self> {
        Self::checked(ctx, target, overwrite, None).await
    }

    /// `folder_of` is the extension of the parts, if the output is a folder.
    async fn checked(
        ctx: &SessionContext,
        target: &str,
        overwrite: bool,
        folder_of: Option<&str>,
    ) -> Result<Self> {
        let output = Self { place: Location::parse(&ctx.runtime_env(), target)?, overwrite };
        let Location { store, address: Address { path, local, .. }, .. } = &output.place;
        let exists = match (local, folder_of) {
            (Some(local), None) if target.ends_with('/') || local.exists() && !local.is_file() => {
                return exec_err!("{target}: it is not a plain file; give the name of a file to write");
            }
            (Some(local), Some(extension)) if local.exists() => {
                let files = files_below(local).map_err(|error| output.unwritable(error))?;
                let foreign = |file: &&PathBuf| file.extension().is_none_or(|found| found != extension);
                if let Some(file) = files.iter().find(foreign).filter(|_| overwrite) {
                    return exec_err!(
                        "{target}: replacing it would remove {}, which is no part of a table; choose another folder",
                        file.display()
                    );
                }
                !files.is_empty()
            }
            (Some(local), _) => local.exists(),
            (None, Some(_)) => {
                return plan_err!(
                    "{target}: a folder on an object store cannot appear in one step; COPY to one file"
                );
            }
            (None, None) if target.ends_with('/') || path.is_root() => {
                return plan_err!("{target}: give the name of an object to write");
            }
            (None, None) => !overwrite && output.place.head().await?.is_some(),
        };
        if exists && !overwrite {
            return exec_err!("{target}: {EXISTS}");
        }
        output.stage()?;
        if local.is_none() {
            // Only a write tells whether writing is allowed. Readers of folders skip names like this one.
            let name = format!(".{}.kronfusion-probe", path.filename().unwrap_or_default());
            let probe = path.parent().unwrap_or_default().join(name);
            in_time(store.put(&probe, PutPayload::new())).await.map_err(|error| explain(target, &error))?;
            _ = in_time(store.delete(&probe)).await;
        }
        Ok(output)
    }

    fn unwritable(&self, error: impl std::fmt::Display) -> DataFusionError {
        exec_datafusion_err!("{}: it cannot be written: {error}", self.place.name)
    }

    /// A hidden folder on the target's file system, which is removed when it is dropped.
    fn stage(&self) -> Result<TempDir> {
        let parent = self
            .place
            .address
            .local
            .as_ref()
            .and_then(|local| local.parent())
            .map_or_else(std::env::temp_dir, Path::to_owned);
        if !parent.is_dir() {
            return Err(self.unwritable(format!("the folder {} does not exist", parent.display())));
        }
        tempfile::Builder::new()
            .prefix(".kronfusion-")
            .tempdir_in(parent)
            .map_err(|error| self.unwritable(error.kind()))
    }

    /// Writes the batches as one Parquet file. If the stream fails, nothing is written.
    pub async fn write(self, mut batches: SendableRecordBatchStream) -> Result<()> {
        // Waiting for the first batch leaves nothing behind a job that is killed while it computes.
        let mut next = batches.try_next().await?;
        let stage = self.stage()?;
        let staged = stage.path().join("output");
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_max_row_group_bytes(Some(16 << 20));
        let file = File::create(&staged).map_err(|error| self.unwritable(error))?;
        let mut writer = ArrowWriter::try_new(file, batches.schema(), Some(properties.build()))?;
        while let Some(batch) = next {
            writer.write(&batch).map_err(|error| self.unwritable(error))?;
            next = batches.try_next().await?;
        }
        writer.close().map_err(|error| self.unwritable(error))?;
        self.publish(&staged).await
    }

    /// Writes any other file.
    pub async fn write_bytes(self, bytes: impl AsRef<[u8]>) -> Result<()> {
        let stage = self.stage()?;
        let staged = stage.path().join("output");
        fs::write(&staged, bytes).map_err(|error| self.unwritable(error))?;
        self.publish(&staged).await
    }

    /// Runs a `COPY` so that its target appears whole or not at all. Returns its count of rows.
    pub(crate) async fn copy(
        ctx: &SessionContext,
        mut copy: CopyTo,
        overwrite: bool,
    ) -> Result<Vec<RecordBatch>> {
        let target = std::mem::take(&mut copy.output_url);
        let one_file = !target.ends_with('/') && Path::new(&target).extension().is_some();
        let folder_of = (!one_file || !copy.partition_by.is_empty()).then(|| copy.file_type.get_ext());
        let output = Self::checked(ctx, &target, overwrite, folder_of.as_deref()).await?;
        let stage = output.stage()?;
        let staged = stage.path().join("output");
        let url = match folder_of {
            Some(_) => fs::create_dir(&staged).map(|()| url::Url::from_directory_path(&staged))?,
            None => url::Url::from_file_path(&staged),
        };
        copy.output_url = url.map_err(|()| output.unwritable("its path is not absolute"))?.into();
        copy.options.insert("single_file_output".into(), folder_of.is_none().to_string());
        let count = ctx.execute_logical_plan(LogicalPlan::Copy(copy)).await?.collect().await?;
        output.publish(&staged).await?;
        Ok(count)
    }

    async fn publish(self, staged: &Path) -> Result<()> {
        match &self.place.address.local {
            Some(local) => self.rename(staged, local).map_err(|error| match error.kind() {
                io::ErrorKind::AlreadyExists | io::ErrorKind::DirectoryNotEmpty => {
                    exec_datafusion_err!("{}: {EXISTS}", self.place.name)
                }
                _ => self.unwritable(error),
            }),
            None => self.upload(staged).await,
        }
    }

    fn rename(&self, staged: &Path, target: &Path) -> io::Result<()> {
        files_below(staged)?.iter().try_for_each(|file| File::open(file)?.sync_all())?;
        if staged.is_file() && !self.overwrite {
            return Ok(TempPath::try_from_path(staged)?.persist_noclobber(target)?);
        }
        if staged.is_file() || !self.overwrite || !target.exists() {
            return fs::rename(staged, target);
        }
        // A folder cannot be renamed over another, so the old one moves into the stage first.
        let earlier = staged.with_file_name("earlier");
        fs::rename(target, &earlier)?;
        fs::rename(staged, target).inspect_err(|_| _ = fs::rename(&earlier, target))
    }

    async fn upload(&self, staged: &Path) -> Result<()> {
        let (Location { name, store, address: Address { path, .. } }, mut file) =
            (&self.place, File::open(staged)?);
        let (size, failed) = (file.metadata()?.len(), |error| explain(name, &error));
        if size <= PART || name.starts_with("http") {
            let whole = PutPayload::from(fs::read(staged)?);
            let put = |mode: PutMode| {
                sent_in_time(whole.content_length(), store.put_opts(path, whole.clone(), mode.into()))
            };
            let unsupported = |error: &object_store::Error| {
                matches!(error, object_store::Error::NotImplemented { .. })
                    || error.to_string().contains("501 Not Implemented")
            };
            return match put(if self.overwrite { PutMode::Overwrite } else { PutMode::Create }).await {
                // A store without conditional writes is asked first, as for an upload in parts.
                Err(error) if unsupported(&error) => {
                    self.still_free().await?;
                    put(PutMode::Overwrite).await.map(drop).map_err(failed)
                }
                // A retried request finds its own first attempt.
                Err(object_store::Error::AlreadyExists { .. }) if self.holds(&whole).await => Ok(()),
                outcome => outcome.map(drop).map_err(failed),
            };
        }
        let (mut upload, each) =
            (in_time(store.put_multipart(path)).await.map_err(failed)?, PART.max(size.div_ceil(MOST_PARTS)));
        let send = async {
            for _ in 0..size.div_ceil(each) {
                let mut part = Vec::new();
                let bytes = file.by_ref().take(each).read_to_end(&mut part)?;
                sent_in_time(bytes, upload.put_part(part.into())).await.map_err(failed)?;
            }
            self.still_free().await?;
            // A store may take minutes to join the parts.
            sent_in_time(PART as usize, upload.complete()).await.map(drop).map_err(failed)
        };
        let outcome = send.await;
        if outcome.is_err() {
            _ = in_time(upload.abort()).await;
        }
        outcome
    }

    async fn still_free(&self) -> Result<()> {
        if !self.overwrite && self.place.head().await?.is_some() {
            exec_err!("{}: {EXISTS}", self.place.name)
        } else {
            Ok(())
        }
    }

    async fn holds(&self, payload: &PutPayload) -> bool {
        let stored = async { self.place.store.get(&self.place.address.path).await?.bytes().await };
        in_time(stored).await.is_ok_and(|stored| stored == bytes::Bytes::from(payload.clone()))
    }
}

/// The file itself, or all files in a folder.
fn files_below(path: &Path) -> io::Result<Vec<PathBuf>> {
    let files = WalkDir::new(path)
        .follow_root_links(false)
        .into_iter()
        .filter_ok(|entry| !entry.file_type().is_dir());
    Ok(files.map_ok(DirEntry::into_path).try_collect::<_, _, walkdir::Error>()?)
}
