//! A fitted model.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_err;
use datafusion::error::Result;
use kronfusion::{Fit, Shape, Stored};
use kronfusion_arrow::stored::read_pairs;
use kronfusion_core::{Pairs, flatten};
use kronfusion_report::{GraphMl, Group, Report};
use kronfusion_udfs::execution::to_datafusion;
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3_arrow::{PyArray, PyRecordBatch};
use rayon::prelude::*;

use crate::runtime::{compute, exception};

/// A fit that has a model.
#[pyclass(frozen, skip_from_py_object)]
#[derive(Clone)]
pub struct Model(Arc<Fit>);

impl Model {
    /// Fails with the problem of a fit, if it has one. `source` is where it came from.
    pub fn of(fit: Option<Fit>, source: &str) -> Result<Self> {
        match fit {
            None => exec_err!("{source}: there are no samples"),
            Some(Fit { model: Err(problem), .. }) => exec_err!("{source}: {problem}"),
            Some(fit) => Ok(Self(Arc::new(fit))),
        }
    }

    pub fn fitted(&self) -> Result<kronfusion::Model> {
        self.0.model().cloned().map_err(to_datafusion)
    }

    fn shape(&self) -> &Shape {
        self.0.axes.shape()
    }

    /// One row, as the command line stores it.
    pub fn batch(&self) -> Result<RecordBatch> {
        let column = Fit::to_array(&[Some(Fit::clone(&self.0))]);
        Ok(RecordBatch::try_from_iter_with_nullable([("model", column, true)])?)
    }
}

#[pymethods]
impl Model {
    /// The first of a column of models.
    #[new]
    fn new(models: PyArray) -> PyResult<Self> {
        let fit = (!models.array().is_empty()).then(|| Fit::from_row(models.array(), 0)).transpose();
        fit.map_err(to_datafusion).and_then(|fit| Self::of(fit.flatten(), "the model")).map_err(exception)
    }

    fn stored(&self) -> PyResult<PyRecordBatch> {
        self.batch().map(PyRecordBatch::new).map_err(exception)
    }

    fn covariances<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyArray1<f64>>>> {
        let fit = Arc::clone(&self.0);
        let matrices = compute(py, move || fit.model()?.covariance_factors())?;
        Ok(matrices.iter().map(|matrix| flatten(matrix).into_pyarray(py)).collect())
    }

    fn sample<'py>(&self, py: Python<'py>, seeds: Vec<u64>) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let (fit, cells) = (Arc::clone(&self.0), self.shape().cells());
        let draw = move || {
            let (model, rows, mut values) = (fit.model()?, (1usize << 17).div_ceil(cells), Vec::new());
            values
                .try_reserve_exact(seeds.len().saturating_mul(cells))
                .map_err(|_| kronfusion_core::Error::Input("so many samples do not fit in memory".into()))?;
            values.resize(seeds.len() * cells, 0.0);
            // The model is factorised before the threads ask for that at once.
            model.sample(&seeds[..seeds.len().min(1)])?;
            let blocks = values.par_chunks_mut(rows * cells).zip(seeds.par_chunks(rows));
            blocks.try_for_each(|(block, seeds)| {
                model.sample(seeds).map(|drawn| block.copy_from_slice(&drawn))
            })?;
            Ok(values)
        };
        Ok(compute(py, draw)?.into_pyarray(py))
    }

    fn unwhiten<'py>(
        &self,
        py: Python<'py>,
        white: PyReadonlyArray1<'_, f64>,
    ) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let (fit, white) = (Arc::clone(&self.0), white.as_array().to_vec());
        Ok(compute(py, move || fit.model()?.unwhiten(white))?.into_pyarray(py))
    }

    fn graphml(&self, mode: Option<usize>) -> PyResult<String> {
        self.0
            .model()
            .map(|model| GraphMl::new(model, mode).to_string())
            .map_err(|error| exception(to_datafusion(error)))
    }

    /// A whole page, or else an element for a notebook.
    fn report(
        &self,
        py: Python<'_>,
        title: String,
        whole: bool,
        tests: Option<PyRecordBatch>,
    ) -> PyResult<String> {
        let group =
            Group { key: String::new(), fit: Fit::clone(&self.0), tests: tests.map(pairs).transpose()? };
        compute(py, move || {
            Report::new(&title, &[group], 0)
                .map(|report| if whole { report.page() } else { report.to_string() })
        })
    }
}

fn pairs(tests: PyRecordBatch) -> PyResult<Pairs> {
    read_pairs(&tests.into_inner().into()).map_err(|error| exception(to_datafusion(error)))
}

/// The page of some tests.
#[pyfunction]
pub fn report_tests(py: Python<'_>, title: String, tests: PyRecordBatch) -> PyResult<String> {
    let pairs = pairs(tests)?;
    compute(py, move || Ok(Report::of_tests(&title, &pairs)?.page()))
}
