//! Files of models, and models beside the samples that they are for.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::{concat_batches, filter_record_batch, is_not_null};
use datafusion::common::{JoinType, exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, binary_expr, cast, scalar_subquery};
use datafusion::prelude::{DataFrame, SessionContext, ident};
use futures::TryStreamExt;
use itertools::Itertools;
use kronfusion_arrow::stored::{Column, Stored, read_pairs};
use kronfusion_core::{Axes, Fit, Model, Pairs};
use kronfusion_udfs::execution::{pack_model, shared_model};

use crate::ParquetTable;
use crate::input::condition;
use crate::keys::sorted_by_keys;
use crate::store::{Address, Format};
use crate::table::ROW_NUMBER;

/// A name that no user's column has.
const MODEL: &str = "kronfusion model";

async fn open(ctx: &SessionContext, path: &str) -> Result<ParquetTable> {
    match ParquetTable::open(&ctx.runtime_env(), &[path]).await {
        Err(_) if matches!(Format::of(path), Some(Format::Csv | Format::Tsv | Format::Json)) => {
            exec_err!(
                "{path}: models are read only from Parquet; write the model to a name that ends in .parquet"
            )
        }
        table => table,
    }
}

/// The rows of a file, and which of its columns is the one with models.
fn rows(ctx: &SessionContext, table: ParquetTable) -> Result<(DataFrame, usize)> {
    let name = table.to_string();
    let frame = ctx.read_table(Arc::new(table))?;
    let columns = frame.schema().fields().iter().positions(|field| Fit::is(field.data_type())).collect_vec();
    match columns[..] {
        [at] => Ok((frame, at)),
        _ => exec_err!("{name}: it should have one column of models, as kronfusion fit --output writes"),
    }
}

fn fit(name: &str, models: &ArrayRef, row: usize) -> Result<Option<Fit>> {
    Fit::from_row(models, row).map_err(|error| exec_datafusion_err!("{name}: {error}"))
}

/// The rows of a file with one column of models. Its other columns are their keys.
#[derive(Debug, Clone)]
pub struct ModelFile {
    name: String,
    /// The column of models.
    pub models: ArrayRef,
    /// The other columns.
    pub keys: RecordBatch,
    /// The files that were read.
    pub files: Vec<Address>,
}

impl ModelFile {
    /// Reads the rows that meet a condition in SQL, or all of them, in the order of their keys.
    pub async fn read(ctx: &SessionContext, path: &str, filter: Option<&str>) -> Result<Self> {
        let table = open(ctx, path).await?.with_row_numbers();
        let (files, (mut frame, at)) = (table.addresses(), rows(ctx, table)?);
        let schema = Arc::clone(frame.schema().inner());
        if let Some(filter) = filter {
            frame = frame.clone().filter(condition(&frame, filter)?)?;
        }
        // A GROUP BY writes its rows in any order. The row number, which comes last, settles ties.
        let mut keys = sorted_by_keys(&concat_batches(&schema, &frame.collect().await?)?, at)?;
        keys.remove_column(schema.index_of(ROW_NUMBER)?);
        if keys.num_rows() == 0 {
            let which = if filter.is_some() { " that meets the condition" } else { "" };
            return exec_err!("{path}: it has no model{which}");
        }
        Ok(Self { name: path.into(), models: keys.remove_column(at), keys, files })
    }

    /// The fit in a row, unless its group had no samples.
    pub fn fit(&self, row: usize) -> Result<Option<Fit>> {
        fit(&self.name, &self.models, row)
    }
}

/// The pairs of a file that `kronfusion test` wrote, and the files that were read. `None` if it is another kind of file.
pub async fn read_tests_file(
    ctx: &SessionContext,
    path: &str,
    filter: Option<&str>,
) -> Result<Option<(Pairs, Vec<Address>)>> {
    let source = crate::sources::open(&ctx.runtime_env(), &[path], &Default::default()).await?;
    let mut frame = ctx.read_table(source.table(false)?)?;
    let schema = Arc::clone(frame.schema().inner());
    if schema.column_with_name("q_value").is_none() {
        return Ok(None);
    }
    if let Some(filter) = filter {
        frame = frame.clone().filter(condition(&frame, filter)?)?;
    }
    let pairs = read_pairs(&concat_batches(&schema, &frame.collect().await?)?.into());
    Ok(Some((pairs.map_err(|error| exec_datafusion_err!("{path}: {error}"))?, source.files())))
}

/// One model, or one for each value of some keys, packed so that no row of a join copies one.
#[derive(Debug)]
pub struct Models {
    name: String,
    /// The names of the keys.
    pub keys: Vec<String>,
    /// The files that were read.
    pub files: Vec<Address>,
    /// The axes of the first model.
    pub(super) axes: Axes,
    /// Whether it was fitted with gaps.
    pub(super) takes_gaps: bool,
    /// The keys and then the model, which is null for a group that has none.
    table: RecordBatch,
}

impl Models {
    /// A model that is in memory.
    pub fn one(model: Model) -> Result<Self> {
        let (axes, takes_gaps) = (model.axes().clone(), model.takes_gaps());
        let table = RecordBatch::try_from_iter([(MODEL, Bytes::array(vec![Some(pack_model(Ok(model))?)]))])?;
        Ok(Self { name: "the model".into(), keys: Vec::new(), files: Vec::new(), axes, takes_gaps, table })
    }

    /// The models of a file, whose other columns are their keys.
    pub async fn read(ctx: &SessionContext, path: &str) -> Result<Self> {
        let table = open(ctx, path).await?;
        let (files, (frame, at)) = (table.addresses(), rows(ctx, table)?);
        let mut keys = frame.schema().fields().iter().map(|field| field.name().clone()).collect_vec();
        keys.remove(at);
        let (mut stored, mut batches, mut axes, mut problem) =
            (frame.execute_stream().await?, Vec::new(), None, None);
        while let Some(mut batch) = stored.try_next().await? {
            let models = batch.remove_column(at);
            let mut pack = |row: usize| match fit(path, &models, row)?.map(|fit| fit.model) {
                Some(Ok(model)) => {
                    axes.get_or_insert_with(|| (model.axes().clone(), model.takes_gaps()));
                    pack_model(Ok(model)).map(Some)
                }
                none => {
                    problem = problem.take().or(none.and_then(Result::err));
                    Ok(None)
                }
            };
            let packed = Bytes::array((0..models.len()).map(&mut pack).try_collect()?);
            let columns =
                (0..).map(key_name).zip(batch.columns().iter().cloned()).chain([(MODEL.into(), packed)]);
            batches.push(RecordBatch::try_from_iter_with_nullable(
                columns.map(|(name, values)| (name, values, true)),
            )?);
        }
        let Some((axes, takes_gaps)) = axes else {
            let only =
                problem.map(|problem| format!(", only the problem that {problem}")).unwrap_or_default();
            return exec_err!("{path}: it has no model{only}");
        };
        let table = concat_batches(batches[0].schema_ref(), &batches)?;
        let distinct = || ctx.read_batch(table.project(&(0..keys.len()).collect_vec())?)?.distinct();
        if table.num_rows() > 1 && (keys.is_empty() || distinct()?.count().await? < table.num_rows()) {
            return exec_err!("{path}: it has several models, and its other columns do not tell them apart");
        }
        Ok(Self { name: path.into(), keys, files, axes, takes_gaps, table })
    }

    pub(super) fn is_one(&self) -> bool {
        self.table.num_rows() == 1
    }

    /// The samples with their models, and the model of a row. `keys` has the samples' value for each key that counts.
    pub(super) fn attach(
        &self,
        ctx: &SessionContext,
        samples: DataFrame,
        keys: Vec<(&String, Expr)>,
    ) -> Result<(DataFrame, Expr)> {
        if keys.is_empty() {
            let model = RecordBatch::try_from_iter([(MODEL, shared_model(Arc::clone(&self.table[MODEL])))])?;
            return Ok((samples, scalar_subquery(Arc::new(ctx.read_batch(model)?.into_unoptimized_plan()))));
        }
        let same = |(name, theirs): (&String, Expr)| {
            let at = self.keys.iter().position(|key| key == name).unwrap_or_default();
            let (ours, our_type, their_type) =
                (ident(key_name(at)), self.table.column(at).data_type(), theirs.get_type(samples.schema())?);
            // The type of a hive partition depends on which folders there are, so one side may have it as text.
            let (ours, theirs) = match (our_type.is_string(), their_type.is_string()) {
                (true, false) => (ours, cast(theirs, our_type.clone())),
                (false, true) => (cast(ours, their_type), theirs),
                _ => (ours, theirs),
            };
            Ok(binary_expr(ours, Operator::IsNotDistinctFrom, theirs))
        };
        let same = keys.into_iter().map(same).collect::<Result<Vec<_>>>()?;
        let models = ctx.read_batch(filter_record_batch(&self.table, &is_not_null(&self.table[MODEL])?)?)?;
        Ok((models.join_on(samples, JoinType::Right, same)?, ident(MODEL)))
    }
}

impl fmt::Display for Models {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

fn key_name(number: usize) -> String {
    format!("kronfusion key {number}")
}
