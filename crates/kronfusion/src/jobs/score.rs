//! A result for each sample under its model, in the order of the samples.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, FieldRef, Float64Type, Schema, SchemaRef, UInt64Type};
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::{DataFrame, SessionContext, ident};
use futures::StreamExt;
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout};
use kronfusion_core::{Axes, Message, Options, Part, message};
use kronfusion_udfs::execution::{OrFail, scores};
use kronfusion_udfs::expr_fn;
use parking_lot::Mutex;
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use super::Models;
use super::ordered::in_row_order;
use crate::input::{BUNDLE, Input, Selected, Spread, Table, bundle};
use crate::keys::describe_key;
use crate::sources::Source;
use crate::table::ROW_NUMBER;

const SCORES: [&str; 2] = ["log_likelihood", "mahalanobis"];
/// Names that no user's column has.
const RESULT: &str = "kronfusion result";
const MATCHED: &str = "kronfusion matched";

/// What a table has for each sample, beside its other columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PerSample {
    /// Its log-likelihood and its Mahalanobis distance.
    Scores,
    /// The sample itself with its gaps filled in, in the rows and columns that it came in.
    Filled,
}

/// What an array has for each sample.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Numbers {
    /// One number.
    LogLikelihood,
    /// One number.
    Mahalanobis,
    /// Its cells, whitened.
    Whitened,
    /// Its cells, with the gaps filled in.
    Filled,
}

/// The samples that got no result.
#[derive(Debug, Default)]
pub struct Gaps {
    /// The key of each group that has samples and no model.
    pub groups: HashSet<String>,
    /// The samples that have a model, but are null or were dropped.
    pub samples: usize,
}

/// Samples that are joined to their models.
pub struct Scoring<'a> {
    source: &'a dyn Source,
    input: Input,
    frame: DataFrame,
    samples: Expr,
    model: Expr,
    axes: &'a Axes,
    options: Value,
    /// The columns that the samples are made from.
    sources: Vec<String>,
    spread: Spread,
    /// The columns of the table.
    schema: SchemaRef,
    /// All other columns that can be read, but for those that are in the [`BUNDLE`].
    others: Vec<String>,
    bundled: Vec<FieldRef>,
    /// Those of them that choose the model.
    keys: Vec<String>,
    /// Whether there is a [`ROW_NUMBER`]. The samples of a long table have no rows, and go by their names.
    numbered: bool,
    /// Says which order is assumed, if the model has labels and the samples have none.
    pub note: Option<Message>,
}

impl<'a> Scoring<'a> {
    /// Finds the samples, and the model of each. The keys of the `input` are those of the models.
    pub async fn new(
        ctx: &SessionContext,
        source: &'a dyn Source,
        input: Input,
        models: &'a Models,
        mut options: Map<String, Value>,
    ) -> Result<Self> {
        let mut input = input.with_options(&mut options, models.takes_gaps).or_fail()?;
        input.picks.like = Some(models.axes.clone());
        let (table, parsed) = (Table::of(source, true)?, Options::of_scores(&options).or_fail()?);
        // The model of one group is for that group alone, unless the samples do not say which they are in.
        input.keys =
            models.keys.iter().filter(|key| !models.is_one() || table.has_column(key)).cloned().collect();
        let Selected { mut frame, samples, keys, sources, spread } = input.select(ctx, &table).await?;

        let field = samples.to_field(frame.schema())?.1;
        let axes = Layout::new(&field, Hints::default()).and_then(|layout| layout.axes()).ok().flatten();
        let labelled =
            axes.and_then(|axes| parsed.label(&axes).ok()).is_some_and(|axes| axes.labels().is_some());
        let note = assumed_order(&models.axes)
            .filter(|_| !labelled && options.get("labels").is_none_or(Value::is_null));

        let unreadable = source.faults().iter().map(|(column, _)| column);
        let left_out: HashSet<_> = sources.iter().chain(unreadable).map(String::as_str).collect();
        let names = frame.schema().fields().iter().map(|field| field.name().clone());
        let (numbers, mut others): (Vec<_>, _) =
            names.filter(|name| !left_out.contains(name.as_str())).partition(|name| name == ROW_NUMBER);
        let key_names: Vec<_> = keys.iter().filter_map(|key| Some(key.try_as_col()?.name.clone())).collect();
        let is_passed_on = |name: &&String| !key_names.contains(name) && !SCORES.contains(&name.as_str());
        let (passed_on, mut bundled) =
            (others.iter().filter(is_passed_on).collect::<HashSet<_>>(), Vec::new());
        if !numbers.is_empty() && !passed_on.is_empty() {
            bundled.extend(
                frame.schema().fields().iter().filter(|field| passed_on.contains(field.name())).cloned(),
            );
            frame = bundle(frame, &passed_on)?;
            others =
                others.iter().filter(|name| !is_passed_on(name)).cloned().chain([BUNDLE.into()]).collect();
        }
        let (frame, model) = models.attach(ctx, frame, input.keys.iter().zip(keys).collect())?;
        let (axes, options, numbered) = (&models.axes, options.into(), !numbers.is_empty());
        Ok(Self {
            source,
            input,
            frame,
            samples,
            model,
            axes,
            options,
            sources,
            spread,
            schema: table.provider.schema(),
            others,
            bundled,
            keys: key_names,
            numbered,
            note,
        })
    }

    fn order(&self) -> Vec<Expr> {
        if self.numbered { vec![ident(ROW_NUMBER)] } else { self.others.iter().map(ident).collect() }
    }

    /// Tensors as a column of a fixed shape: their own if that is known, and otherwise the model's.
    fn fixed(&self, tensors: Expr) -> Result<Expr> {
        let is_fixed = matches!(tensors.get_type(self.frame.schema())?, DataType::FixedSizeList(..));
        Ok(if is_fixed { tensors } else { expr_fn::tensor(tensors, self.axes.shape().sizes(), json!({})) })
    }

    /// The other columns of each sample, and what is `wanted` of it. The gaps are complete when the stream has ended.
    pub async fn table(mut self, wanted: PerSample) -> Result<(SendableRecordBatchStream, Arc<Mutex<Gaps>>)> {
        let (samples, model, options) = (self.samples.clone(), self.model.clone(), self.options.clone());
        let result = match wanted {
            PerSample::Scores => scores(samples, model, options),
            PerSample::Filled => self.fixed(expr_fn::impute(samples, model, options))?,
        };
        self.others.retain(|name| wanted != PerSample::Scores || !SCORES.contains(&name.as_str()));
        let (order, count) = (self.order(), self.others.len());
        let matched = if self.keys.is_empty() { lit(true) } else { self.model.is_not_null() };
        let numbers = self.numbered.then(|| ident(ROW_NUMBER));
        let columns = self
            .others
            .iter()
            .map(ident)
            .chain([result.alias(RESULT), matched.alias(MATCHED)])
            .chain(numbers);
        // Anything that the plan computed after the sort would be shared out between threads, and lose the order.
        let frame = self.frame.select(columns.collect_vec())?;
        let sorted = if self.numbered {
            let context = Arc::new(frame.task_ctx());
            in_row_order(frame.execute_stream().await?, context)
        } else {
            if order.is_empty() { frame } else { frame.sort_by(order)? }.execute_stream().await?
        };

        let keys: Vec<_> = self.keys.iter().filter_map(|key| sorted.schema().index_of(key).ok()).collect();
        let (gaps, shape) = (Arc::<Mutex<Gaps>>::default(), self.axes.shape().clone());
        let places: HashMap<_, _> =
            self.schema.fields().iter().map(|field| field.name().clone()).zip(0..).collect();
        let (found, spread, bundled) = (Arc::clone(&gaps), self.spread, self.bundled);
        let convert = move |batch: RecordBatch| {
            let mut columns = batch
                .schema_ref()
                .fields()
                .iter()
                .cloned()
                .zip(batch.columns().iter().cloned())
                .collect_vec();
            let (result, matched) = (columns.split_off(count).remove(0), batch[MATCHED].as_boolean());
            let nulls = result.1.as_struct_opt().map_or(&result.1, |scores| scores.column(0)).null_count();
            let (keys, unmatched, mut found) = (batch.project(&keys)?, !matched.values(), found.lock());
            found.groups.extend(unmatched.set_indices().map(|row| describe_key(&keys, row)));
            found.samples += nulls - matched.false_count();
            if let Some((_, bundle)) = columns.pop_if(|(field, _)| field.name() == BUNDLE) {
                columns.extend(bundled.iter().cloned().zip(bundle.as_struct().columns().iter().cloned()));
            }
            let scores = result.1.as_struct_opt().cloned();
            if scores.is_none() {
                columns = spread.apply(columns, result, &shape)?;
            }
            if !bundled.is_empty() || scores.is_none() {
                columns
                    .sort_by_cached_key(|(field, _)| places.get(field.name()).copied().unwrap_or(usize::MAX));
            }
            if let Some(scores) = scores {
                columns.extend(scores.fields().iter().cloned().zip(scores.columns().iter().cloned()));
            }
            let (fields, columns): (Vec<_>, _) = columns.into_iter().unzip();
            Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
        };
        let schema = convert(RecordBatch::new_empty(sorted.schema()))?.schema();
        Ok((
            Box::pin(RecordBatchStreamAdapter::new(
                schema,
                sorted.map(move |batch| batch.and_then(&convert)),
            )),
            gaps,
        ))
    }

    /// The `wanted` numbers of each sample, and NaN for one that is null or was dropped.
    pub async fn values(self, wanted: Numbers) -> Result<Vec<f64>> {
        let (order, cells) = (self.order(), self.axes.shape().cells());
        let of = |function: fn(Expr, Expr, Value) -> Expr| {
            function(self.samples.clone(), self.model.clone(), self.options.clone())
        };
        let (result, width) = match wanted {
            Numbers::LogLikelihood => (of(expr_fn::log_likelihood), 1),
            Numbers::Mahalanobis => (of(expr_fn::mahalanobis), 1),
            Numbers::Whitened => (self.fixed(of(expr_fn::whiten))?, cells),
            Numbers::Filled => (self.fixed(of(expr_fn::impute))?, cells),
        };
        let frame = self.frame.select([vec![result.alias(RESULT)], order.clone()].concat())?;
        let batches =
            if self.numbered || order.is_empty() { frame } else { frame.sort_by(order)? }.collect().await;
        let batches = batches.map_err(|error| self.source.locate(error, &self.input, &self.sources))?;
        match placed(batches, self.numbered, width) {
            values if values.is_empty() => exec_err!("{}: there are no samples", self.source),
            values => Ok(values),
        }
    }
}

fn assumed_order(axes: &Axes) -> Option<Message> {
    let mut note = message![
        "the model has labels and the samples have none, so they are taken to be in its order";
        "if theirs is another, give it with ", Part::setting("labels")
    ];
    for (mode, labels) in (0..axes.shape().order()).filter_map(|mode| Some((mode, axes.own_labels(mode)?))) {
        note.cause.extend([
            ", ".into(),
            axes.mode(mode),
            format!(" from {} to {}", labels[0], labels.last()?).into(),
        ]);
    }
    Some(note).filter(|note| note.cause.len() > 1)
}

/// The results in the order of their row numbers, if they have any. Putting each in its place is quicker than a
/// sort, and needs no second copy of tensors.
fn placed(batches: Vec<RecordBatch>, numbered: bool, width: usize) -> Vec<f64> {
    let rows = batches
        .iter()
        .filter(|_| numbered)
        .flat_map(|batch| batch.column(1).as_primitive::<UInt64Type>().values());
    let (rows, count) =
        (rows.copied().collect_vec(), batches.iter().map(RecordBatch::num_rows).sum::<usize>());
    let filtered =
        rows.iter().any(|&row| row >= count as u64).then(|| rows.iter().copied().sorted().collect_vec());
    let place = |at: usize| match (rows.get(at), &filtered) {
        (Some(row), Some(sorted)) => sorted.partition_point(|other| other < row),
        (row, _) => row.map_or(at, |&row| row as usize),
    };
    let mut out = vec![0.0; count * width];
    let mut places = out.chunks_mut(width).collect_vec();
    let mut targets = (0..count).map(|at| std::mem::take(&mut places[place(at)]));
    let batches =
        batches.into_iter().map(|batch| (targets.by_ref().take(batch.num_rows()).collect_vec(), batch));
    // Most of the time goes to the first touch of each page, which threads can share.
    batches.collect_vec().into_par_iter().for_each(|(targets, batch)| {
        let results = batch.column(0);
        for (row, (values, target)) in cells(results).chunks_exact(width).zip(targets).enumerate() {
            if results.is_valid(row) { target.copy_from_slice(values) } else { target.fill(f64::NAN) }
        }
    });
    out
}

fn cells(results: &ArrayRef) -> &[f64] {
    results
        .as_fixed_size_list_opt()
        .map_or(results, |tensors| tensors.values())
        .as_primitive::<Float64Type>()
        .values()
}
