//! The parts of a scan that a worker is handed while it reads.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::future::{BoxFuture, Shared};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc};

use super::cursor::{Reading, Work};
use super::part::{self, FOOTERS_AT_ONCE, Part};
use super::scan::{FileScan, TensorScanExec, works};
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

/// The footer of the file that the last share ended in, which the next one mostly begins in.
type Known = Option<(Pinned, ArrowReaderMetadata)>;

impl Share {
    /// Reads the footers, once every file has been admitted.
    async fn open(self, runtime: &RuntimeEnv, admit: &Admit, known: &mut Known) -> Result<Vec<FileScan>> {
        let last = self.0.last().map(|file| file.object.clone());
        let read = |File { object, partitions, rows_before, row_groups }| {
            let known = known.clone().filter(|(file, _)| *file == object);
            let object = Object::from_pinned(runtime, object, admit)?;
            Ok(async move {
                let metadata = match known {
                    Some((_, metadata)) => Ok(metadata),
                    None => part::footer(&object).await?,
                };
                let metadata =
                    metadata.map_err(|fault| exec_datafusion_err!("{}: {fault}", object.name()))?;
                let stored = metadata.metadata().num_row_groups();
                let row_groups = row_groups.into_iter().flatten().take(stored).collect();
                let part = Part { object, metadata, partitions: partitions.into() };
                Ok::<_, DataFusionError>(FileScan { part, row_groups, rows_before })
            })
        };
        let reads = self.0.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        let files: Vec<_> = stream::iter(reads).buffered(FOOTERS_AT_ONCE).try_collect().await?;
        *known = last.zip(files.last().map(|file| file.part.metadata.clone()));
        Ok(files)
    }
}

/// The row groups of a stream of shares. It keeps one share ready, and asks for the next once that is taken.
pub(super) struct Supply {
    pub shares: Mutex<mpsc::Receiver<Vec<Arc<Work>>>>,
    /// Why there are no more.
    pub ending: Shared<BoxFuture<'static, Result<(), Arc<DataFusionError>>>>,
}

impl Supply {
    pub fn start(
        mut shares: BoxStream<'static, Result<Share>>,
        (runtime, admit): (Arc<RuntimeEnv>, Admit),
        reading: Arc<Reading>,
        batch_size: usize,
    ) -> Self {
        let (sender, receiver) = mpsc::channel(1);
        let task = SpawnedTask::spawn(async move {
            let mut known = None;
            while let Ok(room) = sender.reserve().await
                && let Some(share) = shares.try_next().await?
            {
                room.send(works(&share.open(&runtime, &admit, &mut known).await?, &reading, batch_size)?);
            }
            Ok(())
        });
        let ending = task.map(|ended| {
            ended.unwrap_or_else(|error| Err(DataFusionError::ExecutionJoin(error.into()))).map_err(Arc::new)
        });
        Self { shares: Mutex::new(receiver), ending: ending.boxed().shared() }
    }
}
