//! A result for each sample, in the order of the samples.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::{Float64Type, UInt64Type};
use datafusion::error::Result;
use datafusion::logical_expr::scalar_subquery;
use datafusion::prelude::{SessionContext, ident};
use itertools::Itertools;
use kronfusion::expr_fn;
use kronfusion::frontend::{ROW_NUMBER, Selected};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::model::Model;

const RESULT: &str = "kronfusion result";

/// The whitened cells or the log-likelihood of each sample, and NaN for one that is null or was dropped.
pub async fn in_order(
    ctx: &SessionContext,
    selected: Selected,
    model: &Model,
    whiten: bool,
    options: Value,
) -> Result<Vec<f64>> {
    let Selected { frame, samples, sources, .. } = selected;
    let (shape, argument) = (model.shape(), ctx.read_batch(model.batch()?)?.into_unoptimized_plan());
    let argument = scalar_subquery(Arc::new(argument));
    let (result, width) = match whiten {
        true => (
            expr_fn::tensor(expr_fn::whiten(samples, argument, options), shape.sizes(), json!({})),
            shape.cells(),
        ),
        false => (expr_fn::log_likelihood(samples, argument, options), 1),
    };
    // The samples of a long table have no rows of their own, and go by their names.
    let numbered = frame.schema().has_column_with_unqualified_name(ROW_NUMBER);
    let names = frame.schema().fields().iter().map(|field| field.name());
    let keys = names
        .filter(|name| if numbered { *name == ROW_NUMBER } else { !sources.contains(name) })
        .map(ident)
        .collect_vec();
    let frame = frame.select([vec![result.alias(RESULT)], keys.clone()].concat())?;
    let batches = if numbered { frame } else { frame.sort_by(keys)? }.collect().await?;

    // Putting each result in its place is quicker than a sort, and needs no second copy of tensors.
    let rows = batches
        .iter()
        .filter(|_| numbered)
        .flat_map(|batch| batch.column(1).as_primitive::<UInt64Type>().values());
    let (rows, count) =
        (rows.copied().collect_vec(), batches.iter().map(|batch| batch.num_rows()).sum::<usize>());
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
    Ok(out)
}

fn cells(results: &ArrayRef) -> &[f64] {
    results
        .as_fixed_size_list_opt()
        .map_or(results, |tensors| tensors.values())
        .as_primitive::<Float64Type>()
        .values()
}
