//! Naming the modes of an input, leaving indices out, and joining modes.

use std::collections::{HashMap, HashSet};

use datafusion::arrow::array::Array;
use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::prelude::DataFrame;
use futures::TryStreamExt;
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout, Run};
use kronfusion_core::{Axes, Labels, Selection};
use kronfusion_udfs::Failure;
use kronfusion_udfs::execution::{OrFail, select_cells};

/// What to change about the samples as they are stored. Modes and indices go by name or by number.
#[derive(Debug, Clone, Default)]
pub struct Picks {
    pub(super) names: Option<Vec<String>>,
    pub(super) labels: Option<Labels>,
    pub(super) omit: Vec<(String, Vec<String>)>,
    pub(super) keep: Vec<(String, Vec<String>)>,
    pub(super) join: Vec<String>,
    /// The number of the first mode and of the first index.
    pub(crate) first: usize,
    pub(super) missing_value: Option<f64>,
    /// The axes of the model that the samples are for. Its joined mode has the cells to keep.
    pub(crate) like: Option<Axes>,
}

/// Calls `each` for the samples of a frame, in no order, until it returns true.
pub async fn for_samples(
    frame: &DataFrame,
    samples: &Expr,
    mut each: impl FnMut(Run) -> Result<bool>,
) -> Result<()> {
    let field = samples.to_field(frame.schema())?.1;
    let layout = Layout::new(&field, Hints::default()).in_column(&field)?;
    let mut batches = frame.clone().select([samples.clone().alias("samples")])?.execute_stream().await?;
    while let Some(batch) = batches.try_next().await? {
        let tensors = (batch.column(0).null_count() < batch.num_rows()).then(|| layout.read(batch.column(0)));
        for run in tensors.transpose().in_column(&field)?.into_iter().flat_map(|tensors| tensors.runs) {
            if each(run)? {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// The axes of some samples: those of their field, or else of the first one.
pub async fn axes_of(frame: &DataFrame, samples: &Expr) -> Result<Option<Axes>> {
    let field = samples.to_field(frame.schema())?.1;
    let mut axes =
        Layout::new(&field, Hints::default()).and_then(|layout| layout.axes()).in_column(&field)?;
    if axes.is_none() {
        for_samples(frame, samples, |run| Ok(axes.replace(run.axes).is_none())).await?;
    }
    Ok(axes)
}

impl Picks {
    /// Whether a sample may lose cells.
    pub(crate) fn changes_cells(&self) -> bool {
        !(self.omit.is_empty() && self.keep.is_empty() && self.join.is_empty())
    }

    pub(super) async fn apply(&self, frame: &DataFrame, samples: Expr) -> Result<Expr> {
        if !self.changes_cells() && self.names.is_none() && self.labels.is_none() {
            return Ok(samples);
        }
        let Some(axes) = axes_of(frame, &samples).await? else { return exec_err!("there are no samples") };
        let misused = |error| Failure::carry(DataFusionError::Configuration, error);
        let axes = axes
            .with_names(self.names.clone().map(Into::into))
            .and_then(|axes| axes.with_labels(self.labels.clone()))
            .or_fail()?;
        let (selection, joined) = self.selection(&axes).map_err(misused)?;
        let Some(mode) = joined else { return Ok(select_cells(samples, &selection)) };
        let (shape, known) =
            (selection.axes.shape().clone(), self.like.as_ref().and_then(|like| like.labels()?.get(mode)));
        let mut is_seen = vec![false; shape.sizes()[mode]];
        match known.map(|labels| labels.iter().collect::<HashSet<_>>()) {
            Some(known) => {
                is_seen = (0..is_seen.len())
                    .map(|index| known.contains(&selection.axes.label(mode, index)))
                    .collect()
            }
            None => {
                let note = |run: Run| {
                    for (values, index) in
                        run.samples.to_f64().chunks(shape.stride(mode)).zip((0..is_seen.len()).cycle())
                    {
                        // A code is compared as the samples were rounded.
                        let is_code = |x: f64| {
                            self.missing_value.is_some_and(|code| x == code || x == f64::from(code as f32))
                        };
                        is_seen[index] = is_seen[index] || values.iter().any(|&x| !x.is_nan() && !is_code(x));
                    }
                    Ok(!is_seen.contains(&false))
                };
                for_samples(frame, &select_cells(samples.clone(), &selection), note).await?;
            }
        }
        Ok(select_cells(samples, &selection.retain(mode, |index| is_seen[index]).or_fail()?))
    }

    /// The cells that are asked for, and which mode is the joined one.
    fn selection(&self, axes: &Axes) -> kronfusion_core::Result<(Selection, Option<usize>)> {
        let find = |picks: &[(String, Vec<String>)]| {
            let mut found = Vec::new();
            for (name, labels) in picks {
                let mode = axes.find_mode(name, self.first)?;
                for label in labels {
                    found.extend(
                        axes.find_indices(mode, label, self.first)?.into_iter().map(|index| (mode, index)),
                    );
                }
            }
            Ok::<_, kronfusion_core::Error>(found.into_iter().into_grouping_map().collect::<HashSet<_>>())
        };
        let (omitted, kept, mut selection) = (find(&self.omit)?, find(&self.keep)?, Selection::of(axes));
        for &mode in omitted.keys().chain(kept.keys()).unique() {
            let has =
                |picks: &HashMap<_, HashSet<_>>, index| picks.get(&mode).map(|own| own.contains(&index));
            selection = selection.retain(mode, |index| {
                has(&omitted, index) != Some(true) && has(&kept, index) != Some(false)
            })?;
        }
        let modes: Vec<_> = self.join.iter().map(|name| axes.find_mode(name, self.first)).try_collect()?;
        if modes.is_empty() {
            Ok((selection, None))
        } else {
            selection.join(&modes).map(|(joined, mode)| (joined, Some(mode)))
        }
    }
}
