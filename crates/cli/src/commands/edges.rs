//! `edges`: the graph of a model, as a table or as GraphML.

use datafusion::arrow::array::{AsArray, RecordBatch, UInt64Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use kronfusion::frontend::{Format, ModelFile, Output};
use kronfusion::{Failure, Model};
use kronfusion_arrow::stored::edge_lists;
use kronfusion_report::GraphMl;

use crate::Outcome;
use crate::arguments::{Edges, Running};
use crate::print::Printer;

pub async fn run(ctx: &SessionContext, flags: &Edges, running: &Running) -> Result<Outcome> {
    let is_graph = flags.output.as_deref().and_then(Format::of) == Some(Format::GraphMl);
    let output = match &flags.output {
        Some(target) if is_graph => Some(Output::prepare(ctx, target, running.overwrite).await?),
        target => super::prepare(ctx, target.as_ref(), None, running).await?,
    };
    let file = ModelFile::read(ctx, &flags.model, flags.filter.as_deref()).await?;
    output.iter().try_for_each(|output| output.spare(file.files.clone()))?;
    let mode = |model: &Model| {
        let mode = flags.mode.as_ref().map(|name| model.axes().find_mode(name, 1)).transpose();
        mode.map_err(|error| Failure::carry(DataFusionError::Configuration, error))
    };
    let model = |row: usize| Ok::<_, DataFusionError>(file.fit(row)?.and_then(|fit| fit.model.ok()));
    if let (true, Some(_)) = (is_graph, &output) {
        let (Some(output), 1, Some(model)) = (output, file.models.len(), model(0)?) else {
            return exec_err!(
                "{}: GraphML holds the graph of one model; choose a group that has one with --where",
                flags.model
            );
        };
        return output
            .write_bytes(GraphMl::new(&model, mode(&model)?).to_string())
            .await
            .map(|()| Outcome::Done);
    }
    let (mut batches, mut outcome) = (Vec::new(), Outcome::Done);
    for row in 0..file.models.len() {
        let Some(model) = model(row)? else {
            outcome = Outcome::SomeGroupsHaveNoModel;
            continue;
        };
        let edges = edge_lists(&[Some((model.axes().clone(), model.edges(mode(&model)?, usize::MAX)))]);
        let edges = RecordBatch::from(edges.as_list::<i64>().values().as_struct());
        let rows = UInt64Array::from_value(row as u64, edges.num_rows());
        let keys: Vec<_> = file.keys.columns().iter().map(|key| take(key, &rows, None)).try_collect()?;
        let schema = Schema::new([&file.keys.schema().fields()[..], edges.schema().fields()].concat());
        batches.push(RecordBatch::try_new(schema.into(), [&keys, edges.columns()].concat())?);
    }
    let Some(schema) = batches.first().map(RecordBatch::schema) else {
        return exec_err!("{}: it has no model", flags.model);
    };
    let rows = Box::pin(MemoryStream::try_new(batches, schema, None)?);
    match output {
        Some(output) => output.write(rows).await?,
        None => Printer::all(flags.format, rows).await?,
    }
    Ok(outcome)
}
