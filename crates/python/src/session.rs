//! The jobs that Python can ask for.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;
use futures::TryStreamExt;
use kronfusion::frontend::{
    Call, Dialect, Input, ModelFile, Models, Output, Scoring, Words, estimate, execute, parse_size,
    register_table,
};
use kronfusion::{Fit, Method, Settings, Stored};
use kronfusion_arrow::stored::Record;
use kronfusion_cluster::Cluster;
use kronfusion_udfs::execution::OrFail;
use numpy::{IntoPyArray, PyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3_arrow::PyTable;
use serde_json::{Map, Value};

use crate::model::Model;
use crate::runtime::{exception, run, worded};
use crate::source::{Rows, Unopened};

/// The input that some settings in JSON describe.
fn input(settings: &str) -> PyResult<Input> {
    Input::parse(&parse(settings)?, 0).or_fail().map_err(exception)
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

    /// The result of an estimator, as one row. `keys` has the column of the groups to compare, and that of the units.
    fn estimate(
        &self,
        py: Python<'_>,
        source: Unopened,
        settings: &str,
        method: &str,
        options: &str,
        keys: (Option<String>, Option<String>),
    ) -> PyResult<PyTable> {
        let method = Method::named(method).ok_or_else(|| PyValueError::new_err("there is no such method"))?;
        let (ctx, input, call) = (
            self.ctx.clone(),
            input(settings)?,
            Call { compare: keys.0, unit: keys.1, ..Call::new(method, parse(options)?) },
        );
        let (batches, schema) = run(py, async move {
            let source = source.open(&ctx, &input.dialect).await?;
            let results = estimate(&ctx, &*source, &input, call).await?;
            let (schema, batches): (_, Vec<RecordBatch>) = (results.schema(), results.try_collect().await?);
            let result = batches.first().map(|batch| batch.column(0));
            match result
                .filter(|result| Fit::is(result.data_type()))
                .map(|models| Record::new(models, 0).optional::<String>("problem"))
            {
                _ if result.is_none_or(|result| result.is_null(0)) => {
                    exec_err!("{source}: there are no samples")
                }
                Some(Ok(Some(problem))) => exec_err!("{source}: {problem}"),
                _ => Ok((batches, schema)),
            }
        })?;
        table(batches, schema)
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
        settings: &str,
        model: &Model,
        wanted: &str,
        options: &str,
    ) -> PyResult<(Bound<'py, PyArray1<f64>>, Option<String>)> {
        let (ctx, model, options) = (self.ctx.clone(), model.clone(), parse(options)?);
        let wanted = serde_json::from_value(wanted.into())
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let input = self::input(settings)?;
        let (values, note) = run(py, async move {
            let (source, models) = (source.open(&ctx, &input.dialect).await?, Models::one(model.fitted()?)?);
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
                open.push(source.open(&ctx, &Dialect::default()).await?);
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
            let output = Output::for_rows(&ctx, &path, overwrite).await?;
            if matches!(source.0, Rows::Paths(_)) {
                return plan_err!("only an array can be written; use COPY in kronfusion.sql for a file");
            }
            let rows = match source.0 {
                Rows::Array(memory) => memory.stream(),
                _ => {
                    ctx.read_table(source.open(&ctx, &Dialect::default()).await?.table(false)?)?
                        .execute_stream()
                        .await?
                }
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
