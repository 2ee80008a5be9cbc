//! Outputs that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{exec_datafusion_err, exec_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use object_store::{ObjectStoreExt, PutPayload};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tempfile::TempDir;

use super::faults::{exists, explain, in_time, is_denied, retrying};
use super::{Address, Format, Location, publish};

/// A file, a folder or an object that is written elsewhere first, and then put in place in one step.
#[derive(Debug)]
pub struct Output {
    pub(super) place: Location,
    pub(super) overwrite: bool,
}

impl Output {
    /// Checks, before any work is done, that the target can be written and would replace nothing unasked.
    pub async fn prepare(ctx: &SessionContext, target: &str, overwrite: bool) -> Result<Self> {
        let output = Self { place: Location::parse(&ctx.runtime_env(), target)?, overwrite };
        let Location { store, address: Address { path, local, .. }, .. } = &output.place;
        let taken = match local {
            Some(local) if target.ends_with('/') || local.exists() && !local.is_file() => {
                return exec_err!("{target}: it is not a plain file; give the name of a file to write");
            }
            Some(local) => local.exists(),
            None if target.ends_with('/') || path.is_root() => {
                return plan_err!("{target}: give the name of an object to write");
            }
            None if overwrite => false,
            None => match output.place.find().await {
                // S3 denies an absent key to those who may not list. The write itself is conditional.
                Err(error) if is_denied(&error) => false,
                found => found.map_err(|error| explain(target, &error))?.is_some(),
            },
        };
        if taken && !overwrite {
            return Err(exists(target));
        }
        output.stage()?;
        if local.is_none() {
            // Only a write tells whether writing is allowed. Readers of folders skip names like this one.
            let name = format!(".{}.kronfusion-probe", path.filename().unwrap_or_default());
            let probe = path.parent().unwrap_or_default().join(name);
            let put = retrying(|| in_time(store.put(&probe, PutPayload::new())));
            put.await.map_err(|error| explain(target, &error))?;
            _ = in_time(store.delete(&probe)).await;
        }
        Ok(output)
    }

    /// The same for rows, which cannot be written in every format.
    pub async fn for_rows(ctx: &SessionContext, target: &str, overwrite: bool) -> Result<Self> {
        if matches!(Format::of(target), Some(Format::Npy | Format::GraphMl | Format::Other))
            || target.ends_with(".gz")
        {
            return plan_err!(
                "{target}: its extension is of a format that is not written here; use .parquet, .csv, .tsv or .json"
            );
        }
        Self::prepare(ctx, target, overwrite).await
    }

    /// Fails if the output is, or contains, one of the files that its job reads.
    pub fn spare(&self, inputs: impl IntoIterator<Item = Address>) -> Result<()> {
        let own = &self.place.address;
        if own.local.as_ref().is_some_and(|local| !local.exists()) {
            return Ok(());
        }
        for input in inputs {
            let linked = input.local.clone().map(Address::of_file).transpose()?;
            if [input].iter().chain(&linked).any(|input| own.contains(input)) {
                return exec_err!(
                    "{}: it is or holds an input of this job, which would be lost; write to another place",
                    self.place.name
                );
            }
        }
        Ok(())
    }

    pub(super) fn unwritable(&self, error: impl std::fmt::Display) -> DataFusionError {
        exec_datafusion_err!("{}: it cannot be written: {error}", self.place.name)
    }

    /// A hidden folder on the target's file system, which is removed when it is dropped.
    pub(super) fn stage(&self) -> Result<TempDir> {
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

    /// Writes the batches as one file, in the format of its extension or else as Parquet. If the stream fails, nothing is written.
    pub async fn write(self, mut batches: SendableRecordBatchStream) -> Result<()> {
        // Waiting for the first batch leaves nothing behind a job that is killed while it computes.
        let mut next = batches.try_next().await?;
        let stage = self.stage()?;
        let staged = stage.path().join("output");
        let file = File::create(&staged).map_err(|error| self.unwritable(error))?;
        if let Some(format @ (Format::Csv | Format::Tsv | Format::Json)) = Format::of(&self.place.name) {
            let (mut text, empty) = (BufWriter::new(file), RecordBatch::new_empty(batches.schema()));
            format.write_text(&empty, true, &mut text).map_err(|error| self.unwritable(error))?;
            while let Some(batch) = next {
                format.write_text(&batch, false, &mut text).map_err(|error| self.unwritable(error))?;
                next = batches.try_next().await?;
            }
            text.into_inner().map_err(|error| self.unwritable(error))?;
            return self.publish(&staged).await;
        }
        /// A lone row of this size is mostly floats, which Snappy takes long over and hardly shrinks.
        const LARGE_ROW: usize = 1 << 20;
        let is_large = next
            .as_ref()
            .is_some_and(|batch| batch.num_rows() == 1 && batch.get_array_memory_size() > LARGE_ROW);
        let properties = WriterProperties::builder()
            .set_compression(if is_large { Compression::UNCOMPRESSED } else { Compression::SNAPPY })
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_max_row_group_bytes(Some(16 << 20));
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

    pub(super) async fn publish(self, staged: &Path) -> Result<()> {
        match &self.place.address.local {
            Some(local) => {
                publish::rename(staged, local, self.overwrite).map_err(|error| self.unmoved(error))
            }
            None => publish::upload(staged, &self.place, self.overwrite).await,
        }
    }

    pub(super) fn unmoved(&self, error: io::Error) -> DataFusionError {
        match error.kind() {
            io::ErrorKind::AlreadyExists | io::ErrorKind::DirectoryNotEmpty => exists(&self.place.name),
            _ => self.unwritable(error),
        }
    }
}
