//! What Python gives as a table: an array, an Arrow stream or paths.

use std::sync::{Arc, Mutex, PoisonError};

use datafusion::arrow::array::{Array, RecordBatchReader};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::exec_datafusion_err;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::Result;
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::prelude::SessionContext;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use kronfusion::frontend::{Output, Table};
use kronfusion::{Axes, ParquetTable, Shape};
use kronfusion_arrow::Strided;
use kronfusion_udfs::execution::{memory_limit, to_datafusion};
use pyo3::prelude::*;
use pyo3_arrow::{PyArray, PyRecordBatch, PyRecordBatchReader};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::held::Held;
use crate::runtime::exception;

/// An array that reading would copy is scanned again instead, from this many samples and bytes on.
const TOO_LARGE_TO_COPY: (usize, usize) = (1000, 256 << 20);

/// A table that has not been opened yet.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Source {
    rows: Rows,
    /// Whether an estimator should keep only a subsample of it.
    pub keep_few: bool,
}

#[derive(Clone)]
enum Rows {
    Array(Held),
    Stream(Arc<Mutex<Option<Box<dyn RecordBatchReader + Send>>>>, Arc<OnceCell<Opened>>),
    Paths(Vec<String>),
}

#[pymethods]
impl Source {
    /// The samples in `values`, whose `shape` and `strides` begin with those of the samples' axis.
    #[staticmethod]
    fn array(
        values: PyArray,
        shape: Vec<usize>,
        strides: Vec<usize>,
        column: &str,
        names: Option<Vec<String>>,
        labels: Option<Vec<Vec<String>>>,
        keys: Option<PyRecordBatch>,
    ) -> PyResult<Self> {
        let (values, keys) = (values.into_inner().0, keys.map(PyRecordBatch::into_inner));
        let (rows, width) =
            (shape.first().copied().unwrap_or(0), values.data_type().primitive_width().unwrap_or(8));
        let read = || {
            let axes = Axes::from(Shape::new(shape.iter().copied().skip(1))?);
            let axes = axes.with_names(names.map(Into::into))?.with_labels(labels.map(Into::into))?;
            Ok::<_, kronfusion_arrow::Error>((
                axes.shape().cells() * width,
                Strided::new(values, rows, axes, &strides)?,
            ))
        };
        let (row_bytes, samples) = read().map_err(|error| exception(to_datafusion(error)))?;
        let keep_few =
            samples.copies() && rows >= TOO_LARGE_TO_COPY.0 && rows * row_bytes >= TOO_LARGE_TO_COPY.1;
        let fields = keys.iter().flat_map(|keys| keys.schema_ref().fields().to_vec());
        let schema = Arc::new(Schema::new(fields.chain([samples.field(column).into()]).collect_vec()));
        let held = Held::new(schema, std::iter::once(0..rows), row_bytes, move |rows| {
            let keys =
                keys.iter().flat_map(|keys| keys.columns()).map(|key| key.slice(rows.start, rows.len()));
            Ok(keys.chain([samples.read(rows.clone()).map_err(to_datafusion)?]).collect())
        });
        Ok(Self { rows: Rows::Array(held), keep_few })
    }

    #[staticmethod]
    fn stream(stream: PyRecordBatchReader) -> PyResult<Self> {
        Ok(Self {
            rows: Rows::Stream(Arc::new(Mutex::new(Some(stream.into_reader()?))), Arc::default()),
            keep_few: false,
        })
    }

    #[staticmethod]
    fn paths(paths: Vec<String>) -> Self {
        Self { rows: Rows::Paths(paths), keep_few: false }
    }
}

/// A table that can be scanned any number of times.
#[derive(Clone)]
pub enum Opened {
    Held(&'static str, Held),
    /// With the folder of its file, if that is temporary.
    Files {
        table: ParquetTable,
        _folder: Option<Arc<TempDir>>,
    },
}

impl Source {
    pub async fn open(self, ctx: &SessionContext) -> Result<Opened> {
        match self.rows {
            Rows::Array(held) => Ok(Opened::Held("the array", held)),
            Rows::Paths(paths) => Ok(Opened::Files {
                table: ParquetTable::open(&ctx.runtime_env(), &paths).await?,
                _folder: None,
            }),
            Rows::Stream(reader, drained) => {
                let reader = reader.lock().unwrap_or_else(PoisonError::into_inner).take();
                let read = || async {
                    drain(reader.ok_or_else(|| exec_datafusion_err!("the stream has failed"))?, ctx).await
                };
                drained.get_or_try_init(read).await.cloned()
            }
        }
    }
}

/// Keeps the batches of a stream, or writes them to a temporary file if they fill half of the memory limit.
async fn drain(mut reader: Box<dyn RecordBatchReader + Send>, ctx: &SessionContext) -> Result<Opened> {
    let schema = reader.schema();
    let mut builder = RecordBatchReceiverStream::builder(Arc::clone(&schema), 2);
    let sender = builder.tx();
    builder.spawn_blocking(move || {
        _ = reader.try_for_each(|batch| sender.blocking_send(batch.map_err(Into::into)).map_err(drop));
        Ok(())
    });
    let (mut rest, mut batches, mut memory) = (builder.build(), Vec::new(), RecordBatchMemoryCounter::new());
    let room = memory_limit(&ctx.task_ctx()) / 2;
    while memory.memory_usage() <= room {
        let Some(batch) = rest.try_next().await? else {
            return Ok(Opened::Held("the table", Held::of_batches(schema, batches, memory.memory_usage())));
        };
        memory.count_batch(&batch);
        batches.push(batch);
    }
    let folder = TempDir::new()?;
    let file = folder.path().join("stream.parquet").display().to_string();
    let all = RecordBatchStreamAdapter::new(schema, stream::iter(batches).map(Ok).chain(rest));
    Output::prepare(ctx, &file, false).await?.write(Box::pin(all)).await?;
    Ok(Opened::Files {
        table: ParquetTable::open(&ctx.runtime_env(), &[file]).await?,
        _folder: Some(folder.into()),
    })
}

impl Opened {
    pub fn with_row_numbers(self) -> Self {
        match self {
            Self::Held(name, held) => Self::Held(name, held.with_row_numbers()),
            Self::Files { table, _folder } => Self::Files { table: table.with_row_numbers(), _folder },
        }
    }

    pub fn table(&self) -> Result<Table> {
        Ok(match self {
            Self::Held(name, held) => Table { name: (*name).into(), provider: held.table()? },
            Self::Files { table, .. } => table.clone().into(),
        })
    }
}
