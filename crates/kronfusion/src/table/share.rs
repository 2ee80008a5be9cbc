//! The part of a scan that one worker reads.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::cursor::{Reading, Work};
use super::part::{self, Part};
use super::scan::{FileScan, TensorScanExec};
use crate::store::{Admit, Object, Pinned};

/// Some row groups of some files. Its size does not grow with the rows of a file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Share(Vec<File>);

#[derive(Debug, Serialize, Deserialize)]
struct File {
    object: Pinned,
    partitions: Vec<(String, Option<String>)>,
    rows_before: usize,
    row_groups: Vec<Range<usize>>,
}

impl TensorScanExec {
    /// The stored bytes of each row group that it reads.
    pub fn row_group_bytes(&self) -> impl Iterator<Item = u64> {
        self.works.iter().map(|work| work.stored_bytes)
    }

    /// A range of those row groups.
    pub fn share(&self, range: Range<usize>) -> Share {
        let file = |works: &[Arc<Work>]| {
            let each = works.iter().map(|work| work.selection.row_group..work.selection.row_group + 1);
            let runs = each.coalesce(|a, b| if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) });
            File {
                object: works[0].object.pinned(),
                partitions: works[0].partitions.to_vec(),
                rows_before: works[0].rows_before.1 - works[0].rows_before.0,
                row_groups: runs.collect(),
            }
        };
        // Not by name, as a table may have a file twice.
        Share(self.works[range].chunk_by(|a, b| Arc::ptr_eq(&a.origins, &b.origins)).map(file).collect())
    }
}

impl Share {
    /// Reads the footers, once every file has been admitted.
    pub async fn open(self, runtime: &RuntimeEnv, admit: Admit<'_>) -> Result<OpenShare> {
        let read = |File { object, partitions, rows_before, row_groups }| {
            let object = Object::from_pinned(runtime, object, admit)?;
            Ok(async move {
                let metadata = part::footer(&object).await?;
                let metadata =
                    metadata.map_err(|fault| exec_datafusion_err!("{}: {fault}", object.name()))?;
                let stored = metadata.metadata().num_row_groups();
                let row_groups = row_groups.into_iter().flatten().take(stored).collect();
                let part = Part { object, metadata, partitions: partitions.into() };
                Ok::<_, DataFusionError>(FileScan { part, row_groups, rows_before })
            })
        };
        let reads = self.0.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(OpenShare(stream::iter(reads).buffered(32).try_collect().await?))
    }
}

/// A [`Share`] with its footers.
#[derive(Debug)]
pub struct OpenShare(Vec<FileScan>);

impl OpenShare {
    /// The scan of it.
    pub fn scan(&self, reading: Reading, config: &SessionConfig) -> Result<TensorScanExec> {
        TensorScanExec::of_files("a share", &self.0, reading, config)
    }
}
