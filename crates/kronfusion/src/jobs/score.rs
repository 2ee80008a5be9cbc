//! A result for each sample under its model, in the order of the samples.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Field, Float64Type, Schema, UInt64Type};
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
use crate::input::{Input, Selected, Table};
use crate::keys::describe_key;
use crate::sources::Source;
use crate::table::ROW_NUMBER;

const SCORES: [&str; 2] = ["log_likelihood", "mahalanobis"];
/// Names that no user's column has.
const RESULT: &str = "kronfusion result";
const MATCHED: &str = "kronfusion matched";

/// The samples that got no score.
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
    /// All other columns that can be read.
    others: Vec<String>,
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
        mut input: Input,
        models: &'a Models,
        options: Map<String, Value>,
    ) -> Result<Self> {
        let (table, parsed) = (Table::of(source, true)?, Options::of_scores(&options).or_fail()?);
        // The model of one group is for that group alone, unless the samples do not say which they are in.
        input.keys =
            models.keys.iter().filter(|key| !models.is_one() || table.has_column(key)).cloned().collect();
        let Selected { frame, samples, keys, sources } = input.select(ctx, &table).await?;

        let field = samples.to_field(frame.schema())?.1;
        let axes = Layout::new(&field, Hints::default()).and_then(|layout| layout.axes()).ok().flatten();
        let labelled =
            axes.and_then(|axes| parsed.label(&axes).ok()).is_some_and(|axes| axes.labels().is_some());
        let note = assumed_order(&models.axes)
            .filter(|_| !labelled && options.get("labels").is_none_or(Value::is_null));

        let unreadable = source.faults().iter().map(|(column, _)| column);
        let left_out: HashSet<_> =
            sources.iter().chain(unreadable).map(String::as_str).chain(SCORES).collect();
        let names = frame.schema().fields().iter().map(|field| field.name().clone());
        let (numbers, others): (Vec<_>, _) =
            names.filter(|name| !left_out.contains(name.as_str())).partition(|name| name == ROW_NUMBER);
        let key_names = keys.iter().filter_map(|key| Some(key.try_as_col()?.name.clone())).collect();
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
            others,
            keys: key_names,
            numbered,
            note,
        })
    }

    fn order(&self) -> Vec<Expr> {
        if self.numbered { vec![ident(ROW_NUMBER)] } else { self.others.iter().map(ident).collect() }
    }

    /// The other columns of each sample, and then its scores. The gaps are complete when the stream has ended.
    pub async fn table(self) -> Result<(SendableRecordBatchStream, Arc<Mutex<Gaps>>)> {
        let (order, count) = (self.order(), self.others.len());
        let matched = if self.keys.is_empty() { lit(true) } else { self.model.clone().is_not_null() };
        let results = [scores(self.samples, self.model, self.options).alias(RESULT), matched.alias(MATCHED)];
        let numbers = self.numbered.then(|| ident(ROW_NUMBER));
        let columns = self.others.iter().map(ident).chain(results).chain(numbers).collect_vec();
        // Anything that the plan computed after the sort would be shared out between threads, and lose the order.
        let sorted = self.frame.select(columns)?.sort_by(order)?.execute_stream().await?;

        let float = |name| Arc::new(Field::new(name, datafusion::arrow::datatypes::DataType::Float64, true));
        let fields = sorted.schema().fields()[..count].iter().cloned().chain(SCORES.map(float)).collect_vec();
        let (schema, gaps) = (Arc::new(Schema::new(fields)), Arc::<Mutex<Gaps>>::default());
        let keys: Vec<_> = self.keys.iter().filter_map(|key| schema.index_of(key).ok()).collect();
        let (own, found) = (Arc::clone(&schema), Arc::clone(&gaps));
        let batches = sorted.map(move |batch| {
            let (batch, mut found) = (batch?, found.lock());
            let (scores, matched) = (batch[RESULT].as_struct().columns(), batch[MATCHED].as_boolean());
            let (keys, unmatched) = (batch.project(&keys)?, !matched.values());
            found.groups.extend(unmatched.set_indices().map(|row| describe_key(&keys, row)));
            found.samples += scores[0].null_count() - matched.false_count();
            Ok(RecordBatch::try_new(Arc::clone(&own), [&batch.columns()[..count], scores].concat())?)
        });
        Ok((Box::pin(RecordBatchStreamAdapter::new(schema, batches)), gaps))
    }

    /// The whitened cells or else the log-likelihood of each sample, and NaN for one that is null or was dropped.
    pub async fn values(self, whiten: bool) -> Result<Vec<f64>> {
        let (order, shape) = (self.order(), self.axes.shape());
        let (result, width) = match whiten {
            true => {
                let whitened = expr_fn::whiten(self.samples, self.model, self.options);
                (expr_fn::tensor(whitened, shape.sizes(), json!({})), shape.cells())
            }
            false => (expr_fn::log_likelihood(self.samples, self.model, self.options), 1),
        };
        let frame = self.frame.select([vec![result.alias(RESULT)], order.clone()].concat())?;
        let batches = if self.numbered { frame } else { frame.sort_by(order)? }.collect().await;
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
