//! Tables with several rows for a sample, whose index columns may have any values.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use datafusion::prelude::{DataFrame, SessionContext, ident};
use futures::future::try_join_all;
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout, is_number, tensor};
use kronfusion_core::{Axes, Missing, Part, Shape, message};
use kronfusion_udfs::execution::{self, OrFail, fail};
use kronfusion_udfs::expr_fn;
use serde_json::json;

use super::{Input, Selected, Spread, Table, Window, choice};
use crate::sources::stray;

/// The most values in an index column. No solver could take a mode of this size.
const MOST_INDICES: usize = 1 << 20;

/// The name of the mode that a table's columns make.
pub(super) const COLUMNS: &str = "column";

/// A table with a row for each cell, or for each fibre of the last mode.
#[derive(Debug, Clone)]
pub struct Rows {
    /// The columns that tell one sample from another. Without any, the table is one sample.
    pub(super) sample: Vec<String>,
    /// The column of each mode's index. Its values, ascending, become the labels.
    pub(super) modes: Vec<String>,
    pub(super) cells: Cells,
    /// The value of a cell that has no row.
    pub(super) fill: Option<f64>,
    /// How to cut the first mode into samples.
    pub(super) window: Option<Window>,
}

/// Where a row has its cells.
#[derive(Debug, Clone)]
pub(super) enum Cells {
    Value(String),
    /// In the columns that match these globs, which are the last mode.
    Columns(Vec<String>),
}

impl Rows {
    /// The stored names of the sample's columns and of the modes'.
    pub(super) fn key_columns(&self, table: &Table) -> Result<[Vec<String>; 2]> {
        let [sample, modes] = [&self.sample, &self.modes]
            .map(|names| names.iter().map(|name| choice::column(table, name)).collect::<Result<Vec<_>>>());
        Ok([sample?, modes?])
    }

    /// `sources` are the columns with the cells, of which the last has them all.
    pub(super) async fn select(
        &self,
        ctx: &SessionContext,
        frame: DataFrame,
        (table, input): (&Table, &Input),
        sources: Vec<String>,
        keys: &[String],
    ) -> Result<Selected> {
        let ([sample, mut modes], name) = (self.key_columns(table)?, sources[sources.len() - 1].clone());
        let value = ident(&name).to_field(frame.schema())?.1;
        self.check(table, input, &value, sample.iter().chain(&modes).chain([&name]))?;
        // Samples of different groups may have the same name.
        let mut group_by = keys.iter().chain(&sample).unique().cloned().collect_vec();
        let time = self.window.map(|_| modes.remove(0));
        group_by.extend(time.clone());
        let inner = Layout::new(&value, Hints::default()).and_then(|layout| layout.axes()).ok().flatten();
        let (mut frame, mut samples, mut spread) = (frame, ident(&name), Spread::whole(&name));
        if !modes.is_empty() {
            let levels = try_join_all(modes.iter().map(|mode| levels(frame.clone(), table, mode))).await?;
            let axes = axes(&modes, &levels, inner.as_ref())?;
            let indices =
                modes.iter().zip(&levels).map(|(mode, levels)| index_of(mode, levels)).try_collect()?;
            // A cell that is left out later need not have a row.
            let takes_gaps = input.missing != Missing::Error || input.picks.changes_cells();
            let checked = if inner.is_some() { samples } else { execution::finite(samples, takes_gaps) };
            let (sizes, fill) = (axes.shape().sizes(), self.fill.or(takes_gaps.then_some(f64::NAN)));
            let cells = execution::labelled_tensor_agg(checked, indices, sizes, Some(&axes), fill);
            frame = frame.aggregate(group_by.iter().map(ident).collect(), vec![cells.alias(&name)])?;
            let options = json!({ "names": axes.names(), "labels": axes.labels(), "rounding": tensor::rounding(&value) });
            samples = expr_fn::tensor(ident(&name), sizes, options);
            spread = Spread::over(
                modes.into_iter().zip(levels).collect(),
                sources[..(sources.len() - 1).max(1)].to_vec(),
                Some(axes),
            );
        }
        if let Some((window, time)) = self.window.zip(time) {
            group_by.pop();
            frame = window.cut(ctx, frame, (&group_by, &time), (samples, &name)).await?;
            (samples, spread) = (ident(&name), Spread::whole("x"));
        }
        Ok(Selected { frame, samples, keys: keys.iter().map(ident).collect(), sources: vec![name], spread })
    }

    fn check<'a>(
        &self,
        table: &Table,
        input: &Input,
        value: &Field,
        columns: impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        let [sample, modes, cells, shape, order, dtype] =
            ["sample", "modes", "value", "shape", "order", "dtype"].map(Part::setting);
        let is_sound = match self.cells {
            Cells::Value(_) => is_number(value.data_type()),
            Cells::Columns(_) => matches!(value.data_type(), DataType::FixedSizeList(..)),
        };
        let fault = if let Some(name) = columns.duplicates().next() {
            message![format!("column \"{name}\" is named twice in "), sample, ", ", modes, " and ", cells]
        } else if !is_sound {
            let cause = format!("column \"{}\": its type is {}, but ", value.name(), value.data_type());
            stray(value).unwrap_or(message![cause, cells, " takes numbers"]).after(format!("{table}, "))
        } else if input.hints != Hints::default() {
            message!["a long table takes its shape from its index columns"; "leave out ", shape, ", ", order, " and ", dtype]
        } else {
            return Ok(());
        };
        fail(DataFusionError::Plan, fault)
    }
}

/// The modes of the index columns, and then those of a row's own cells.
fn axes(modes: &[String], levels: &[ArrayRef], inner: Option<&Axes>) -> Result<Axes> {
    let text =
        |levels: &ArrayRef| (0..levels.len()).map(|at| array_value_to_string(levels, at)).try_collect();
    let (mut names, mut labels): (_, Vec<Vec<String>>) =
        (modes.to_vec(), levels.iter().map(text).try_collect()?);
    for (inner, (mode, &size)) in
        inner.iter().flat_map(|inner| inner.shape().sizes().iter().enumerate().map(move |mode| (inner, mode)))
    {
        names.push(if mode == 0 { COLUMNS.into() } else { format!("mode {}", names.len() + 1) });
        labels.push((0..size).map(|index| inner.label(mode, index)).collect());
    }
    let axes = Shape::new(labels.iter().map(Vec::len)).map(Axes::from);
    axes.and_then(|axes| axes.with_names(Some(names.into()))?.with_labels(Some(labels.into()))).or_fail()
}

/// The values of an index column, ascending.
async fn levels(frame: DataFrame, table: &Table, name: &str) -> Result<ArrayRef> {
    // A limit after the sort would make DataFusion keep a heap of the groups, which takes ten times as long.
    let distinct = frame.select([ident(name)])?.distinct()?.limit(0, Some(MOST_INDICES + 1))?;
    let batches = distinct.sort_by(vec![ident(name)])?.collect().await?;
    let levels = batches
        .iter()
        .map(|batch| batch.column(0).as_ref())
        .filter(|levels| !levels.is_empty())
        .collect_vec();
    if levels.is_empty() {
        return exec_err!("{table}: there are no samples");
    }
    match concat(&levels)? {
        levels if levels.len() > MOST_INDICES => {
            exec_err!("{table}, column \"{name}\": it has over {MOST_INDICES} values, too many for a mode")
        }
        levels if levels.null_count() > 0 => {
            let cause = format!("{table}, column \"{name}\": an index is null");
            fail(
                DataFusionError::Execution,
                message![cause; "filter such rows out with ", Part::setting("where")],
            )
        }
        levels => Ok(levels),
    }
}

/// The place of a column's value among its `levels`, from 1.
fn index_of(mode: &String, levels: &ArrayRef) -> Result<Expr> {
    if levels.data_type().is_integer() {
        let numbers = cast(levels, &DataType::Int64)?;
        let numbers: &Int64Array = numbers.as_primitive();
        let (first, last) = (numbers.value(0), numbers.value(numbers.len() - 1));
        if numbers.null_count() == 0 && last.abs_diff(first) + 1 == numbers.len() as u64 && first > i64::MIN {
            return Ok(datafusion::prelude::cast(ident(mode), DataType::Int64) - lit(first - 1));
        }
    }
    Ok(execution::index_of(ident(mode), Arc::clone(levels)))
}
