//! Cutting long recordings into samples.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, UInt64Array};
use datafusion::arrow::compute::{CastOptions, cast_with_options, concat, partition, take};
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Schema, TimeUnit};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::Expr;
use datafusion::prelude::{DataFrame, SessionContext, ident};
use futures::TryStreamExt;
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout, tensor};
use kronfusion_core::{Axes, Part, Shape, Width, message};
use kronfusion_udfs::execution::{OrFail, fail};

use crate::keys::describe_key;
use crate::sources::{Kept, Memory, Source};

/// A step in time of over this many usual ones is a gap. Times that were rounded, and months, stay below it.
const GAP: f64 = 1.5;
/// The usual step is the median of the first so many.
const FIRST_STEPS: usize = 100_000;

/// Windows of so many rows, which start so many rows apart.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub(super) length: usize,
    pub(super) step: usize,
}

fn as_numbers(times: &ArrayRef, name: &str) -> Result<Vec<f64>> {
    let steps: &[DataType] = match times.data_type() {
        text if text.is_string() => &[DataType::Timestamp(TimeUnit::Microsecond, None), DataType::Int64],
        DataType::Date32 | DataType::Time32(_) => &[DataType::Int32],
        temporal if temporal.is_temporal() => &[DataType::Int64],
        _ => &[],
    };
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    match steps
        .iter()
        .chain([&DataType::Float64])
        .try_fold(Arc::clone(times), |times, to| cast_with_options(&times, to, &strict))
    {
        Ok(numbers) if numbers.null_count() == 0 => {
            Ok(numbers.as_primitive::<Float64Type>().values().to_vec())
        }
        _ => fail(
            DataFusionError::Execution,
            message![
                format!("column \"{name}\" has a value that is no time"); "give numbers or times such as 2024-01-31T12:00:00, and no nulls"
            ],
        ),
    }
}

/// Calls `each(row, step)` with the time since the row before, or with infinity where a recording starts.
fn steps(rows: &Kept, mut each: impl FnMut(usize, f64) -> bool) -> Result<()> {
    let keys = rows.schema.fields().len() - 2;
    for chunk in rows.chunks() {
        // With the last row of the chunk before.
        let first = chunk.start.saturating_sub(1);
        let batch = rows.read_columns(first..chunk.end, keys + 1)?;
        let (times, name) = (batch.column(keys), rows.schema.field(keys).name());
        let recordings = if keys == 0 {
            std::iter::once(0..batch.num_rows()).collect()
        } else {
            partition(&batch.columns()[..keys])?.ranges()
        };
        let times = as_numbers(times, name)?;
        for (at, is_first) in recordings
            .into_iter()
            .flat_map(|own| own.clone().map(move |at| (at, at == own.start)))
            .skip(chunk.start - first)
        {
            let step = if is_first { f64::INFINITY } else { times[at] - times[at - 1] };
            if step == 0.0 {
                let cause = format!("two rows have {}", describe_key(&batch, at));
                return fail(
                    DataFusionError::Execution,
                    message![cause; "name the columns that tell recordings apart with ", Part::setting("sample")],
                );
            }
            if !each(first + at, step) {
                return Ok(());
            }
        }
    }
    Ok(())
}

impl Window {
    /// The first row of each window. Windows start anew with each recording and after each gap.
    fn starts(self, rows: &Kept) -> Result<Vec<usize>> {
        let mut first = Vec::new();
        steps(rows, |_, step| {
            first.extend(step.is_finite().then_some(step));
            first.len() < FIRST_STEPS
        })?;
        first.sort_unstable_by(f64::total_cmp);
        let (usual, mut starts, mut next) =
            (first.get(first.len().saturating_sub(1) / 2).map_or(0.0, |&step| step), Vec::new(), 0);
        steps(rows, |row, step| {
            next = if step > GAP * usual { row } else { next };
            if row + 1 == next + self.length {
                starts.push(next);
                next += self.step;
            }
            true
        })?;
        Ok(starts)
    }

    /// A row for each window, with its `keys`, its first `time`, and as the column `name` the `cells` of its rows.
    pub(super) async fn cut(
        self,
        ctx: &SessionContext,
        frame: DataFrame,
        (keys, time): (&[String], &str),
        (cells, name): (Expr, &str),
    ) -> Result<DataFrame> {
        let order = keys.iter().map(ident).chain([ident(time)]).collect_vec();
        let frame = frame.select([order.clone(), vec![cells.alias(name)]].concat())?;
        // Recordings are nearly always stored in order, and then need no sort.
        let mut rows = keep(ctx, frame.clone()).await?;
        if !rows.sort_chunks(order.len())? {
            drop(rows);
            rows = keep(ctx, frame.sort_by(order)?).await?;
        }
        let (starts, last) = (self.starts(&rows)?, keys.len() + 1);
        if starts.is_empty() {
            let cause = format!("no recording has {} rows without a gap in \"{time}\"", self.length);
            return fail(
                DataFusionError::Execution,
                message![cause; "give a shorter ", Part::setting("window")],
            );
        }
        let stored = rows.schema.field(last);
        let inner = Layout::new(stored, Hints::default()).and_then(|layout| layout.axes()).ok().flatten();
        let axes = self.axes(time, inner.as_ref()).or_fail()?;
        let item = Arc::new(Field::new_list_field(
            match stored.data_type() {
                DataType::FixedSizeList(item, _) => item.data_type().clone(),
                number => number.clone(),
            },
            true,
        ));
        let size = axes.shape().cells() as i32;
        let field = tensor::field(name, Some(&axes), Width::F64)
            .with_data_type(DataType::FixedSizeList(Arc::clone(&item), size));
        let field = tensor::with_rounding(field, Some(tensor::rounding(stored)));
        let schema = Arc::new(Schema::new(
            rows.schema.fields()[..last].iter().cloned().chain([field.into()]).collect_vec(),
        ));
        let (count, row_bytes) = (starts.len(), rows.bytes / rows.len() * self.length.max(self.step));
        let windows =
            Memory::new("the windows", schema, std::iter::once(0..count), row_bytes, move |windows| {
                let starts = &starts[windows];
                let batch = rows.read(starts[0]..starts[starts.len() - 1] + self.length)?;
                let places =
                    UInt64Array::from_iter_values(starts.iter().map(|start| (start - starts[0]) as u64));
                let parts = places
                    .values()
                    .iter()
                    .map(|&at| flat(&batch.column(last).slice(at as usize, self.length)))
                    .collect_vec();
                let values = concat(&parts.iter().map(AsRef::as_ref).collect_vec())?;
                let mut columns: Vec<_> =
                    batch.columns()[..last].iter().map(|key| take(key, &places, None)).try_collect()?;
                columns.push(Arc::new(FixedSizeListArray::try_new(Arc::clone(&item), size, values, None)?));
                Ok(columns)
            });
        ctx.read_table(windows.table(false)?)
    }

    /// Time comes first, and is numbered from 1.
    fn axes(self, time: &str, inner: Option<&Axes>) -> kronfusion_core::Result<Axes> {
        let sizes = inner.map_or(&[][..], |inner| inner.shape().sizes());
        let names = inner
            .and_then(Axes::names)
            .map_or_else(|| vec![super::long::COLUMNS.into(); sizes.len()], <[_]>::to_vec);
        let labels = inner.and_then(Axes::labels).map(|labels| [&[Vec::new()], labels].concat().into());
        Axes::from(Shape::new([&[self.length], sizes].concat())?)
            .with_names(Some([vec![time.into()], names].concat().into()))?
            .with_labels(labels)
    }
}

async fn keep(ctx: &SessionContext, frame: DataFrame) -> Result<Kept> {
    let mut batches = frame.execute_stream().await?;
    let mut rows = Kept::new(batches.schema(), &ctx.runtime_env());
    while let Some(batch) = batches.try_next().await? {
        rows.push(batch)?;
    }
    Ok(rows)
}

/// The cells of some rows. Those of a null row are null already.
fn flat(rows: &ArrayRef) -> ArrayRef {
    Arc::clone(rows.as_fixed_size_list_opt().map_or(rows, |lists| lists.values()))
}
