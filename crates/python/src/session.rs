//! The jobs that Python can ask for.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;
use futures::TryStreamExt;
use kronfusion::frontend::{
    Columns, Hints, Input, ModelFile, Models, Output, Scoring, Words, estimate, execute, parse_size,
    register_table,
};
use kronfusion::{Fit, Method, Settings, Shape, Stored};
use kronfusion_cluster::Cluster;
use kronfusion_core::{Missing, Options};
use kronfusion_udfs::execution::{OrFail, to_datafusion};
use numpy::{IntoPyArray, PyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3_arrow::PyTable;
use serde_json::{Map, Value};

use crate::model::Model;
use crate::runtime::{exception, run, worded};
use crate::source::{Rows, Unopened};

/// How a table holds its samples, by the names of the command line's flags.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Layout {
    column: Option<String>,
    columns: Option<String>,
    shape: Option<Vec<i64>>,
    order: Option<String>,
    dtype: Option<String>,
    sample: Vec<String>,
    modes: Vec<String>,
    value: Option<String>,
    filter: Option<String>,
}

impl Layout {
    fn input(self, missing: Missing) -> Result<Input> {
        let hints = || {
            Ok::<_, kronfusion_arrow::Error>(Hints {
                shape: self.shape.map(Shape::new).transpose()?,
                order: self.order.map(|order| order.parse()).transpose()?.unwrap_or_default(),
                dtype: self.dtype.as_deref().map(kronfusion_arrow::parse_dtype).transpose()?,
            })
        };
        Ok(Input {
            hints: hints().map_err(to_datafusion)?,
            columns: Columns::chosen(self.column, self.columns, self.sample, self.modes, self.value)?,
            filter: self.filter,
            keys: Vec::new(),
            missing,
        })
    }
}

/// The context of one job.
#[pyclass(frozen)]
pub struct Session {
    ctx: SessionContext,
    cluster: Option<Cluster>,
}

fn table(batches: Vec<RecordBatch>, schema: SchemaRef) -> PyResult<PyTable> {
    let with_schema = |batch: RecordBatch| {
        let rows = datafusion::arrow::array::RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        RecordBatch::try_new_with_options(Arc::clone(&schema), batch.columns().to_vec(), &rows)
    };
    let batches = batches.into_iter().map(with_schema).collect::<Result<_, _>>();
    PyTable::try_new(batches.map_err(|error| exception(error.into()))?, schema)
}

fn parse(json: &str) -> PyResult<Map<String, Value>> {
    serde_json::from_str(json).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        memory_limit: Option<&str>,
        anonymous: bool,
        workers: Option<Vec<String>>,
        authority: Option<Vec<u8>>,
    ) -> PyResult<Self> {
        let mut settings = Settings::default();
        settings.memory_limit = memory_limit.map(parse_size).transpose().map_err(PyValueError::new_err)?;
        (settings.threads, settings.anonymous) = (Some(rayon::current_num_threads()), anonymous);
        settings.words = Words::KEYWORDS;
        let ctx = settings.session();
        let cluster = workers
            .map(|urls| Cluster::attach_from_env(&ctx, &urls, authority))
            .transpose()
            .map_err(exception)?;
        Ok(Self { ctx, cluster })
    }

    /// The URL and the fault of each worker whose share went to the others.
    fn faults(&self) -> Vec<(String, String)> {
        self.cluster
            .iter()
            .flat_map(Cluster::usage)
            .filter_map(|usage| Some((usage.url, usage.fault?)))
            .collect()
    }

    fn fit(
        &self,
        py: Python<'_>,
        source: Unopened,
        layout: Layout,
        method: &str,
        options: &str,
    ) -> PyResult<Model> {
        let method = Method::fitting().find(|known| known.name() == method);
        let method = method.ok_or_else(|| PyValueError::new_err("there is no such method"))?;
        let (ctx, options) = (self.ctx.clone(), parse(options)?);
        run(py, async move {
            let input = layout.input(Options::parse(method, &options).or_fail()?.missing())?;
            let source = source.open(&ctx).await?;
            let batch = estimate(&ctx, &*source, &input, kronfusion::frontend::Call::new(method, options))
                .await?
                .try_next()
                .await?;
            let fit = batch.map(|batch| Fit::from_row(batch.column(0), 0)).transpose().or_fail()?;
            Model::of(fit.flatten(), &source.to_string())
        })
    }

    /// The names of the options that each estimator of a model takes.
    #[staticmethod]
    fn options() -> HashMap<&'static str, Vec<&'static str>> {
        Method::fitting().map(|method| (method.name(), method.options())).collect()
    }

    /// The `wanted` numbers of each sample in turn, and which order was assumed.
    fn score<'py>(
        &self,
        py: Python<'py>,
        source: Unopened,
        layout: Layout,
        model: &Model,
        wanted: &str,
        options: &str,
    ) -> PyResult<(Bound<'py, PyArray1<f64>>, Option<String>)> {
        let (ctx, model, options) = (self.ctx.clone(), model.clone(), parse(options)?);
        let wanted = serde_json::from_value(wanted.into())
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let (values, note) = run(py, async move {
            let input = layout.input(Missing::default())?;
            let (source, models) = (source.open(&ctx).await?, Models::one(model.fitted()?)?);
            let mut scoring = Scoring::new(&ctx, &*source, input, &models, options).await?;
            let note = scoring.note.take().map(|note| note.worded(&Words::KEYWORDS));
            Ok((scoring.values(wanted).await?, note))
        })?;
        Ok((values.into_pyarray(py), note))
    }

    /// The result of the last statement.
    fn sql(
        &self,
        py: Python<'_>,
        query: String,
        tables: HashMap<String, Unopened>,
        overwrite: bool,
    ) -> PyResult<PyTable> {
        let ctx = self.ctx.clone();
        Words::KEYWORDS.in_sql().add_to(ctx.state_ref().write().config_mut());
        let job = async move {
            let (statements, mut open) = (DFParser::parse_sql(&query)?, Vec::new());
            for (name, source) in tables {
                open.push(source.open(&ctx).await?);
                register_table(&ctx, &name, &*open[open.len() - 1])?;
            }
            let mut last = (Vec::new(), Arc::new(Schema::empty()));
            for statement in statements {
                let batches = execute(&ctx, statement, overwrite).await?;
                let schema = batches.schema();
                last = (batches.try_collect().await?, schema);
            }
            Ok(last)
        };
        let (batches, schema) =
            run(py, async { Ok(job.await) })?.map_err(|error| worded(error, &Words::KEYWORDS.in_sql()))?;
        table(batches, schema)
    }

    /// Writes rows that are in memory as one Parquet file.
    fn write(&self, py: Python<'_>, source: Unopened, path: String, overwrite: bool) -> PyResult<()> {
        let ctx = self.ctx.clone();
        run(py, async move {
            let output = Output::prepare(&ctx, &path, overwrite).await?;
            if matches!(source.0, Rows::Paths(_)) {
                return plan_err!("only an array can be written; use COPY in kronfusion.sql for a file");
            }
            let rows = match source.0 {
                Rows::Array(memory) => memory.stream(),
                _ => ctx.read_table(source.open(&ctx).await?.table(false)?)?.execute_stream().await?,
            };
            output.write(datafusion::physical_plan::coop::make_cooperative(rows)).await
        })
    }

    fn write_text(&self, py: Python<'_>, text: String, path: String, overwrite: bool) -> PyResult<()> {
        let ctx = self.ctx.clone();
        run(py, async move { Output::prepare(&ctx, &path, overwrite).await?.write_bytes(text).await })
    }

    fn load(&self, py: Python<'_>, path: String, filter: Option<String>) -> PyResult<Model> {
        let ctx = self.ctx.clone();
        run(py, async move {
            let file = ModelFile::read(&ctx, &path, filter.as_deref()).await?;
            if file.models.len() > 1 {
                let (count, first) = (file.models.len(), kronfusion::frontend::describe_key(&file.keys, 0));
                return exec_err!(
                    "{path}: it has {count} models, the first for {first}; choose one with where"
                );
            }
            Model::of(file.fit(0)?, &path)
        })
    }
}
