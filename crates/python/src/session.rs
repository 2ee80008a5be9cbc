//! The jobs that Python can ask for, each a plan like that of the command line.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{TableReference, exec_datafusion_err, exec_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;
use futures::TryStreamExt;
use itertools::Itertools;
use kronfusion::frontend::{Columns, Hints, Input, ModelFile, Output, Selected};
use kronfusion::{Fit, Method, Settings, Shape, Stored, expr_fn};
use kronfusion_cluster::{Cluster, Token};
use kronfusion_core::{Missing, Options};
use kronfusion_udfs::execution::{WorkerShare, sample_error, to_datafusion};
use numpy::{IntoPyArray, PyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3_arrow::PyTable;
use serde_json::{Map, Value};

use crate::model::Model;
use crate::runtime::{exception, run};
use crate::scores;
use crate::source::{Opened, Source};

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
            allow_missing: missing == Missing::Drop,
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

fn parse_options(method: Method, json: &str) -> PyResult<(Map<String, Value>, Missing)> {
    let options = serde_json::from_str(json).map_err(|error| PyValueError::new_err(error.to_string()))?;
    let missing =
        Options::parse(method, &options).map_err(|error| PyValueError::new_err(error.to_string()))?.missing;
    Ok((options, missing))
}

/// Adds the row of a malformed sample in memory to its error. A scan of files has done so itself.
fn locate(error: DataFusionError, opened: &Opened, input: &Input, sources: &[String]) -> DataFusionError {
    let (Some((_, fault)), Opened::Held(name, held), [column]) = (sample_error(&error), opened, sources)
    else {
        return error;
    };
    let missing = if input.allow_missing { Missing::Drop } else { Missing::Error };
    match held.find(column, &input.hints, missing, fault).filter(|_| input.filter.is_none()) {
        Some(row) => exec_datafusion_err!("{name}, row {row} (counting from 0), {fault}"),
        None => error,
    }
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
        settings.memory_limit =
            memory_limit.map(kronfusion_cli::parse_size).transpose().map_err(PyValueError::new_err)?;
        (settings.threads, settings.anonymous) = (Some(rayon::current_num_threads()), anonymous);
        let connect = |urls: Vec<String>| Cluster::at(&urls, Token::from_env()?);
        let (ctx, mut cluster) = (settings.session(), workers.map(connect).transpose().map_err(exception)?);
        if let Some(authority) = authority {
            cluster = cluster.map(|cluster| cluster.with_authority(authority));
        }
        cluster.iter().for_each(|cluster| cluster.attach(&ctx));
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
        source: Source,
        layout: Layout,
        method: &str,
        options: &str,
    ) -> PyResult<Model> {
        let methods = [Method::FlipFlop, Method::TeraLasso, Method::Gemini, Method::Tlasso];
        let method = methods.into_iter().find(|known| known.name() == method);
        let method = method.ok_or_else(|| PyValueError::new_err("there is no such method"))?;
        let (ctx, (options, missing)) = (self.ctx.clone(), parse_options(method, options)?);
        if source.keep_few {
            ctx.state_ref().write().config_mut().set_extension(Arc::new(WorkerShare(1.0)));
        }
        run(py, async move {
            let (input, opened) = (layout.input(missing)?, source.open(&ctx).await?);
            let table = opened.table()?;
            let Selected { frame, samples, sources, .. } = input.select(&ctx, &table).await?;
            let model = frame.aggregate(
                Vec::new(),
                vec![expr_fn::estimate(method, samples, options.into()).alias("model")],
            )?;
            let batches = model.collect().await.map_err(|error| locate(error, &opened, &input, &sources))?;
            let fit = batches.first().map(|batch| Fit::from_row(batch.column(0), 0));
            Model::of(fit.transpose().map_err(to_datafusion)?.flatten(), &table.name)
        })
    }

    /// For each sample in turn, its whitened cells or else its log-likelihood.
    fn score<'py>(
        &self,
        py: Python<'py>,
        source: Source,
        layout: Layout,
        model: &Model,
        whiten: bool,
        options: &str,
    ) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let (ctx, model, (options, missing)) =
            (self.ctx.clone(), model.clone(), parse_options(Method::Grams, options)?);
        let values = run(py, async move {
            let (input, opened) = (layout.input(missing)?, source.open(&ctx).await?);
            let table = opened.clone().with_row_numbers().table()?;
            let selected = input.select(&ctx, &table).await?;
            let sources = selected.sources.clone();
            match scores::in_order(&ctx, selected, &model, whiten, options.into()).await {
                Ok(values) if values.is_empty() => exec_err!("{table}: there are no samples"),
                outcome => outcome.map_err(|error| locate(error, &opened, &input, &sources)),
            }
        });
        Ok(values?.into_pyarray(py))
    }

    /// The result of the last statement.
    fn sql(
        &self,
        py: Python<'_>,
        query: String,
        tables: HashMap<String, Source>,
        overwrite: bool,
    ) -> PyResult<PyTable> {
        let ctx = self.ctx.clone();
        let (batches, schema) = run(py, async move {
            let (statements, mut open) = (DFParser::parse_sql(&query)?, Vec::new());
            for (name, source) in tables {
                let opened = source.open(&ctx).await?;
                // SQL reads a name in lower case unless it is quoted.
                for name in [name.to_lowercase(), name].into_iter().dedup() {
                    ctx.register_table(TableReference::bare(name), opened.table()?.provider)?;
                }
                open.push(opened);
            }
            let mut last = (Vec::new(), Arc::new(Schema::empty()));
            for statement in statements {
                let batches = kronfusion::frontend::execute(&ctx, statement, overwrite).await?;
                let schema = batches.schema();
                last = (batches.try_collect().await?, schema);
            }
            Ok(last)
        })?;
        table(batches, schema)
    }

    /// Writes rows that are in memory as one Parquet file.
    fn write(&self, py: Python<'_>, source: Source, path: String, overwrite: bool) -> PyResult<()> {
        let ctx = self.ctx.clone();
        run(py, async move {
            let output = Output::prepare(&ctx, &path, overwrite).await?;
            let Opened::Held(_, held) = source.open(&ctx).await? else {
                return plan_err!("only an array can be written; use COPY in kronfusion.sql for a file");
            };
            output.write(datafusion::physical_plan::coop::make_cooperative(held.stream())).await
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
