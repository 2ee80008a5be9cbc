//! Sorting the samples of a batch into their groups.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray};
use datafusion::arrow::compute::filter;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::utils::normalize_float_zero;
use datafusion::error::Result;
use itertools::Itertools;
use kronfusion_arrow::{Error, Hints, Layout, Run};
use kronfusion_core::{self as core, Axes, Missing, Options, Part, Side, message};

use crate::error::OrFail;

/// Some rows of one group.
#[derive(Debug, Clone, Copy)]
pub enum Found<'a> {
    /// Samples to use.
    Complete(&'a Run),
    /// Samples that are dropped for their missing cells.
    Incomplete(&'a Run),
    /// A row that is dropped for a null in place of a list.
    Shapeless,
}

/// Reads the sample argument of an aggregate.
#[derive(Debug, Clone)]
pub struct SampleReader {
    field: FieldRef,
    /// `None` for the literal NULL.
    layout: Option<Layout>,
    /// The place among the arguments and the field of the unit's key, and of the group's.
    keys: [Option<(usize, FieldRef)>; 2],
    missing: Missing,
    missing_value: Option<f64>,
}

impl SampleReader {
    pub(super) fn new(
        field: &FieldRef,
        keys: [Option<(usize, FieldRef)>; 2],
        options: &Options,
    ) -> Result<Self> {
        let (missing, missing_value) = (options.missing(), options.missing_value());
        let layout = (!field.data_type().is_null()).then(|| Layout::new(field, Hints::default()));
        Ok(Self {
            field: Arc::clone(field),
            layout: layout.transpose().in_column(field)?,
            keys,
            missing,
            missing_value,
        })
    }

    /// The shape, names and labels, if the field tells them.
    pub fn axes(&self) -> Option<Axes> {
        self.layout.as_ref()?.axes().ok()?
    }

    /// Calls `push(group, found)` for the samples in the rows that are `wanted`.
    ///
    /// `argument` gives the values of one of the call's arguments. `groups` has the group of each row, or nothing if there is only one.
    pub fn read(
        &self,
        argument: &dyn Fn(usize) -> Result<ArrayRef>,
        groups: &[usize],
        wanted: Option<&BooleanArray>,
        mut push: impl FnMut(usize, Found<'_>) -> core::Result<()>,
    ) -> Result<()> {
        let Some(layout) = &self.layout else { return Ok(()) };
        let kept = wanted.map(|wanted| wanted.iter().positions(|wanted| wanted == Some(true)).collect_vec());
        let original = |row: usize| kept.as_ref().map_or(row, |kept| kept[row]);
        let column =
            |at: usize| wanted.map_or_else(|| argument(at), |wanted| Ok(filter(&argument(at)?, wanted)?));
        let (array, mut keys) = (column(0)?, [None, None]);
        for ((at, field), (role, keys)) in self
            .keys
            .iter()
            .zip(["unit", "group"].iter().zip(&mut keys))
            .filter_map(|(key, own)| Some((key.as_ref()?, own)))
        {
            let values = normalize_float_zero(&column(*at)?);
            let is_used = |row: &usize| array.is_valid(*row);
            if let Some(row) = values
                .logical_nulls()
                .and_then(|valid| (0..valid.len()).filter(is_used).find(|&row| valid.is_null(row)))
            {
                let message = message![format!("the {role} of a sample is NULL"); "give it one, or filter such rows out with ", Part::setting("where")];
                return Err(Error::from(core::Error::Input(message)).at(original(row))).in_column(field);
            }
            *keys = Some((
                RowConverter::new(vec![SortField::new(values.data_type().clone())])?
                    .convert_columns(&[Arc::clone(&values)])?,
                values,
            ));
        }
        let sides =
            keys[1].as_ref().map(|(keys, values)| sides(keys, values)).transpose()?.unwrap_or_default();
        let mut sort = || {
            // Not checked earlier, as the final stage of an aggregate may not know a tag that the first one does.
            let mut tensors = layout.require_shape()?.read(&array)?.without(self.missing_value)?;
            let dropped = tensors.keep_usable(self.missing)?;
            for run in tensors.runs.iter_mut().filter(|_| keys.iter().any(Option::is_some)) {
                let of_row =
                    |&row: &usize| keys.each_ref().map(|keys| Some(keys.as_ref()?.0.row(row).data()));
                run.samples = run.samples.clone().with_keys(run.rows.iter().map(of_row), &sides);
            }
            let group_of = |row: usize| groups.get(original(row)).copied().unwrap_or(0);
            let mut push = |row: usize, found: Found<'_>| {
                push(group_of(row), found).map_err(|error| match error {
                    core::Error::Input(_) | core::Error::ShapesDiffer(_) => Error::from(error).at(row),
                    other => other.into(),
                })
            };
            for (runs, complete) in [(&tensors.runs, true), (&dropped.runs, false)] {
                let mut push = |run: &Run| {
                    push(run.rows[0], if complete { Found::Complete(run) } else { Found::Incomplete(run) })
                };
                for run in runs {
                    if groups.is_empty() {
                        push(run)?;
                        continue;
                    }
                    let group_at = |at: &usize| group_of(run.rows[*at]);
                    let places = (0..run.rows.len()).sorted_by_key(group_at).collect_vec();
                    places
                        .chunk_by(|a, b| group_at(a) == group_at(b))
                        .try_for_each(|places| push(&run.take(places)))?;
                }
            }
            dropped.holes.iter().try_for_each(|&row| push(row, Found::Shapeless))
        };
        sort().map_err(|error: Error| error.map_row(original)).in_column(&self.field)
    }
}

/// The distinct values of a column, given their `keys`.
fn sides(keys: &Rows, values: &ArrayRef) -> Result<Arc<[Side]>> {
    let rows = keys.iter().enumerate().dedup_by(|a, b| a.1 == b.1).unique_by(|(_, key)| *key);
    rows.map(|(row, key)| Ok(Side { key: key.data().into(), label: array_value_to_string(values, row)? }))
        .collect()
}
