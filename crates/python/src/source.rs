//! What Python gives as a table: an array, an Arrow stream or paths.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatchReader};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use kronfusion::frontend::{Dialect, Memory, Source, drain, open};
use kronfusion::{Axes, Shape};
use kronfusion_arrow::Strided;
use kronfusion_udfs::execution::to_datafusion;
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3_arrow::{PyArray, PyRecordBatch, PyRecordBatchReader};
use tokio::sync::OnceCell;

use crate::runtime::exception;

/// An array that reading would copy is scanned again instead, from this many samples and bytes on.
const TOO_LARGE_TO_COPY: (usize, usize) = (1000, 256 << 20);

/// A table that has not been opened yet.
#[pyclass(frozen, from_py_object, name = "Source")]
#[derive(Clone)]
pub struct Unopened(pub Rows);

#[derive(Clone)]
pub enum Rows {
    Array(Memory),
    Stream(Arc<Mutex<Option<Box<dyn RecordBatchReader + Send>>>>, Arc<OnceCell<Arc<dyn Source>>>),
    Paths(Vec<String>),
}

#[pymethods]
impl Unopened {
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
        let costly =
            samples.copies() && rows >= TOO_LARGE_TO_COPY.0 && rows * row_bytes >= TOO_LARGE_TO_COPY.1;
        let fields = keys.iter().flat_map(|keys| keys.schema_ref().fields().to_vec());
        let schema = Arc::new(Schema::new(fields.chain([samples.field(column).into()]).collect_vec()));
        let memory = Memory::new("the array", schema, std::iter::once(0..rows), row_bytes, move |rows| {
            let keys =
                keys.iter().flat_map(|keys| keys.columns()).map(|key| key.slice(rows.start, rows.len()));
            Ok(keys.chain([samples.read(rows.clone()).map_err(to_datafusion)?]).collect())
        });
        Ok(Self(Rows::Array(memory.costly_to_keep(costly))))
    }

    /// An array that is not in memory. `read(start, stop)` gives the array of some samples, at most `block` of them.
    #[staticmethod]
    fn blocks(read: Py<PyAny>, rows: usize, block: usize) -> PyResult<Self> {
        let part = move |rows: Range<usize>| {
            let part = Python::attach(|py| {
                read.call1(py, (rows.start, rows.end))?.extract::<Self>(py).map_err(PyErr::from)
            })?;
            let Rows::Array(memory) = part.0 else {
                return Err(PyValueError::new_err("a block is no array"));
            };
            memory.whole().map_err(exception)
        };
        let schema = part(0..rows.min(1))?.schema();
        let read = move |rows| {
            Ok(part(rows)
                .map_err(|error| exec_datafusion_err!("the array cannot be read: {error}"))?
                .columns()
                .to_vec())
        };
        let batches =
            (0..rows).step_by(block.max(1)).map(|start| start..rows.min(start + block.max(1))).collect();
        Ok(Self(Rows::Array(Memory::new("the array", schema, [], 0, read).in_batches(batches))))
    }

    #[staticmethod]
    fn stream(stream: PyRecordBatchReader) -> PyResult<Self> {
        Ok(Self(Rows::Stream(Arc::new(Mutex::new(Some(stream.into_reader()?))), Arc::default())))
    }

    #[staticmethod]
    fn paths(paths: Vec<String>) -> Self {
        Self(Rows::Paths(paths))
    }
}

impl Unopened {
    pub async fn open(self, ctx: &SessionContext, dialect: &Dialect) -> Result<Arc<dyn Source>> {
        match self.0 {
            Rows::Array(memory) => Ok(Arc::new(memory)),
            Rows::Paths(paths) => open(&ctx.runtime_env(), &paths, dialect).await,
            Rows::Stream(reader, drained) => {
                let reader =
                    reader.lock().take().ok_or_else(|| exec_datafusion_err!("the stream has failed"));
                drained.get_or_try_init(|| async { drain(reader?, &ctx.runtime_env()).await }).await.cloned()
            }
        }
    }
}
