//! `simulate`: samples from a known model, and that model.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{config_datafusion_err, config_err, exec_datafusion_err};
use datafusion::error::Result;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::SessionContext;
use futures::stream;
use itertools::Itertools;
use kronfusion::frontend::Output;
use kronfusion::{Axes, Fit, Model, Stored};
use kronfusion_arrow::{Run, Tensors, tensor};
use kronfusion_core::{Samples, Width, parse_labels};
use kronfusion_report::summary::{self, plural};

use crate::arguments::{Running, Simulate};
use crate::values::read_labels;
use crate::{Outcome, print};

/// The values in a batch, unless one sample has more.
const BATCH_VALUES: usize = 1 << 19;
/// The largest mode and the most cells. A model and a sample must fit in memory.
const LIMITS: (usize, usize) = (10_000, 1 << 28);

pub async fn run(ctx: &SessionContext, flags: &Simulate, running: &Running) -> Result<Outcome> {
    if flags.shape.sizes().iter().any(|&d| d > LIMITS.0) || flags.shape.cells() > LIMITS.1 {
        return config_err!(
            "simulate takes modes of up to {} indices, and up to {} cells",
            LIMITS.0,
            LIMITS.1
        );
    }
    if flags.model.as_ref() == Some(&flags.output) {
        return config_err!("--output and --model name the same file");
    }
    let labels = flags.labels.as_deref().map(read_labels).transpose()?;
    let axes = Axes::from(flags.shape.clone()).with_names(flags.names.clone().map(Into::into));
    let axes = axes.and_then(|axes| axes.with_labels(labels.as_ref().map(parse_labels).transpose()?));
    let samples_output = Output::prepare(ctx, &flags.output, running.overwrite).await?;
    let model_output = super::prepare(ctx, flags.model.as_ref(), flags.labels.as_deref(), running).await?;
    let model = axes
        .and_then(|axes| flags.graph.model(flags.kind, axes, flags.seed.into()))
        .map_err(|error| config_datafusion_err!("{error}"))?;

    let width = if flags.dtype == "f32" { Width::F32 } else { Width::F64 };
    let schema = Arc::new(Schema::new(vec![
        Field::new("id", DataType::Int64, false),
        tensor::field("x", Some(model.axes()), width),
    ]));
    let (rows, total, seed) =
        (BATCH_VALUES.div_ceil(flags.shape.cells()), i64::from(flags.samples), flags.seed);
    let (own_model, own_schema) = (model.clone(), Arc::clone(&schema));
    let batches = (1..=total).step_by(rows).map(move |first| {
        let ids = Int64Array::from_iter_values((first..=total).take(rows));
        let samples = draw(&own_model, seed, &ids, width).map_err(|error| exec_datafusion_err!("{error}"))?;
        Ok(RecordBatch::try_new(Arc::clone(&own_schema), vec![Arc::new(ids), samples])?)
    });
    samples_output
        .write(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter(batches)))))
        .await?;

    let shape = summary::shape(model.axes());
    if let Some(output) = model_output {
        let batch = RecordBatch::try_from_iter_with_nullable([(
            "model",
            Fit::to_array(&[Some(Fit::given(model))]),
            true,
        )])?;
        output
            .write(Box::pin(RecordBatchStreamAdapter::new(batch.schema(), stream::iter([Ok(batch)]))))
            .await?;
    }
    print::text(format!(
        "wrote {} of shape {shape} from a {} model to {}\n",
        plural(flags.samples, "sample"),
        flags.kind,
        flags.output
    ))?;
    Ok(Outcome::Done)
}

/// The samples with these ids. With seed 0, each is `sample_tensor(model, id)`.
fn draw(model: &Model, seed: u32, ids: &Int64Array, width: Width) -> kronfusion_arrow::Result<ArrayRef> {
    let values =
        model.sample(&ids.values().iter().map(|&id| u64::from(seed) << 32 | id as u64).collect_vec())?;
    let run = Run {
        rows: (0..ids.len()).collect(),
        axes: model.axes().clone(),
        samples: Samples::new(model.shape().clone(), values)?,
    };
    tensor::array(&Tensors { runs: vec![run], holes: Vec::new() }, ids.len(), Some(model.shape()), width)
}
