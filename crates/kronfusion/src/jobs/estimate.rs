//! One estimator over a source, with a result for each group.

use std::sync::Arc;

use datafusion::arrow::compute::concat_batches;
use datafusion::common::config_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::{DataFrame, SessionContext};
use futures::{StreamExt, TryStreamExt, stream};
use kronfusion_core::{Centring, Method, Options, Part, Returns, message};
use kronfusion_udfs::execution::{OrFail, fail};
use kronfusion_udfs::{Failure, expr_fn};
use serde_json::{Map, Value};

use super::Models;
use crate::input::{Input, Selected, Table, axes_of};
use crate::keys::sorted_by_keys;
use crate::sources::Source;

/// A result up to this size is put in the order of its keys. A larger one is streamed as it comes.
const SORTED_BYTES: usize = 64 << 20;

/// An estimator with all that it takes but its samples.
#[derive(Debug)]
pub struct Call<'a> {
    /// The estimator.
    pub method: Method,
    /// Its options, as SQL names them.
    pub options: Map<String, Value>,
    /// The column of the groups to compare, if it compares any.
    pub compare: Option<String>,
    /// The column of the units.
    pub unit: Option<String>,
    /// The models to iterate from.
    pub start: Option<&'a Models>,
}

impl Call<'_> {
    /// An estimator that takes only its options.
    pub fn new(method: Method, options: Map<String, Value>) -> Self {
        Self { method, options, compare: None, unit: None, start: None }
    }
}

/// The input's keys, and then the result of each group, which is named `grams` for statistics and otherwise `model`.
pub async fn estimate(
    ctx: &SessionContext,
    source: &dyn Source,
    input: &Input,
    Call { method, mut options, compare, unit, start }: Call<'_>,
) -> Result<SendableRecordBatchStream> {
    let name = if method.estimator().returns() == Returns::Statistics { "grams" } else { "model" };
    if input.keys.iter().any(|key| key == name) {
        return config_err!(
            "the result's own column is named {name}, so it cannot group by one of that name; use SQL"
        );
    }
    if let Some(subsampling) = source.subsampling() {
        ctx.state_ref().write().config_mut().set_extension(Arc::new(subsampling));
    }
    let input = &input.clone().with_options(&mut options, false).or_fail()?;
    let with_units =
        Input { keys: input.keys.iter().cloned().chain(compare).chain(unit).collect(), ..input.clone() };
    let Selected { mut frame, samples, mut keys, sources, .. } =
        with_units.select(ctx, &Table::of(source, false)?).await?;
    name_modes(&mut options, &frame, &samples).await?;
    Options::parse(method, &options)
        .map_err(|error| Failure::carry(DataFusionError::Configuration, error))?;
    let mut arguments = [vec![samples], keys.split_off(input.keys.len())].concat();
    if let Some(models) = start {
        // Where an iteration starts does not change where it ends, so one model will do for all groups.
        let own = if models.is_one() { Vec::new() } else { models.keys.clone() };
        if !own.is_empty() && own != input.keys {
            let cause = format!("{models} has a model for each {}", own.join(","));
            return fail(
                DataFusionError::Execution,
                message![cause; "give the same to ", Part::setting("group_by")],
            );
        }
        let model;
        (frame, model) = models.attach(ctx, frame, own.iter().zip(keys.clone()).collect())?;
        arguments.push(model);
    }
    let call = expr_fn::estimate_with(method, arguments, options.into()).alias(name);
    let results = frame.aggregate(keys, vec![call])?.execute_stream().await?;
    in_key_order(results).await.map_err(|error| source.locate(error, input, &sources))
}

/// Turns the modes that `mean` has by name into their numbers.
async fn name_modes(options: &mut Map<String, Value>, frame: &DataFrame, samples: &Expr) -> Result<()> {
    let Some(mean) = options.get_mut("mean") else { return Ok(()) };
    let modes = if let Value::Array(modes) = mean { &mut modes[..] } else { std::slice::from_mut(mean) };
    for mode in modes {
        let Some(name) = mode.as_str().filter(|text| text.parse::<Centring>().is_err()) else { continue };
        if let Some(found) =
            axes_of(frame, samples).await.ok().flatten().and_then(|axes| axes.find_mode(name, 1).ok())
        {
            *mode = (found + 1).into();
        }
    }
    Ok(())
}

/// Sorts a result of moderate size by all its columns but the last.
async fn in_key_order(mut batches: SendableRecordBatchStream) -> Result<SendableRecordBatchStream> {
    let (schema, mut held, mut bytes) = (batches.schema(), Vec::new(), 0);
    while bytes <= SORTED_BYTES {
        let Some(batch) = batches.try_next().await? else {
            if let keys @ 1.. = schema.fields().len() - 1 {
                held = vec![sorted_by_keys(&concat_batches(&schema, &std::mem::take(&mut held))?, keys)?];
            }
            return Ok(Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter(held).map(Ok))));
        };
        bytes += batch.get_array_memory_size();
        held.push(batch);
    }
    Ok(Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter(held).map(Ok).chain(batches))))
}
