//! From a description of how samples are stored to a frame and an expression for them.
//!
//! The result uses the same functions that SQL would, so every interface reads a layout the same way.

mod choice;
mod function;
mod long;
mod picks;
mod settings;
mod spread;
mod wide;
mod windows;

use std::fmt;
use std::sync::Arc;

pub use choice::Candidate;
use datafusion::arrow::datatypes::{Field, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::SchemaError;
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::prelude::{DataFrame, SessionContext, ident};
pub(crate) use function::SamplesFunction;
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_arrow::{Hints, Layout, Order};
use kronfusion_core::{Grams, Missing, Part, message};
use kronfusion_udfs::{Failure, expr_fn};
use long::Cells;
pub use long::Rows;
pub use picks::{Picks, axes_of, for_samples};
use serde_json::json;
pub(crate) use spread::Spread;
use wide::Stacked;
pub(crate) use wide::{BUNDLE, bundle};
use windows::Window;

use crate::sources::{Dialect, Source};

/// A condition in SQL on the columns of a frame.
pub(crate) fn condition(frame: &DataFrame, text: &str) -> Result<Expr> {
    frame.parse_sql_expr(text).or_else(|error| match error.find_root() {
        DataFusionError::SchemaError(fault, _) if let SchemaError::FieldNotFound { field, .. } = &**fault => {
            let cause = format!(" names the column {}, which is not there", field.name);
            let cure = "put text in single quotes, and a name that has capitals or spaces in double quotes";
            kronfusion_udfs::execution::fail(
                DataFusionError::Plan,
                message![Part::setting("where"), cause; cure],
            )
        }
        _ => Err(error),
    })
}

/// A table of any kind, and what messages call it.
#[derive(Debug, Clone)]
pub struct Table {
    /// Its name.
    pub name: String,
    /// Its rows.
    pub provider: Arc<dyn TableProvider>,
}

impl Table {
    /// The rows of a source, with a last column that counts them if `numbered`.
    pub fn of(source: &dyn Source, numbered: bool) -> Result<Self> {
        Ok(Self { name: source.to_string(), provider: source.table(numbered)? })
    }

    pub(crate) fn has_column(&self, name: &str) -> bool {
        choice::column(self, name).is_ok()
    }

    fn schema(&self) -> SchemaRef {
        self.provider.schema()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Which columns hold the samples.
#[derive(Debug, Clone, Default)]
pub enum Columns {
    /// The one column that could.
    #[default]
    Any,
    /// This column, or this member of a struct, as in `record.x`.
    Named(String),
    /// The columns that match a glob, in the order of the file: a cell each, or stacked as the first mode.
    Wide(Vec<String>),
    /// Several rows for each sample.
    Rows(Rows),
}

/// How a table holds its samples, and which of them are wanted.
#[derive(Debug, Clone, Default)]
pub struct Input {
    /// Where the samples are.
    pub columns: Columns,
    /// What the file does not say about them.
    pub hints: Hints,
    /// What a text file does not say about itself.
    pub dialect: Dialect,
    /// Which of their cells are wanted.
    pub picks: Picks,
    /// A condition on the rows, in SQL.
    pub filter: Option<String>,
    /// Columns to keep beside the samples of a long table, and never to take for samples.
    pub keys: Vec<String>,
    /// What the job does with a missing cell. Unless that is an error, an absent row of a long table is one.
    pub missing: Missing,
}

/// The rows that an [`Input`] describes.
#[derive(Debug, Clone)]
pub struct Selected {
    /// One row for each sample, or for each stored statistic.
    pub frame: DataFrame,
    /// The sample or the statistic in a row.
    pub samples: Expr,
    /// The input's keys.
    pub keys: Vec<Expr>,
    /// The columns of the frame that the samples are made from.
    pub sources: Vec<String>,
    /// How the cells of a sample lie in the table.
    pub(crate) spread: Spread,
}

impl Input {
    /// Finds the samples in a table. For a long table this reads its index columns.
    pub async fn select(&self, ctx: &SessionContext, table: &Table) -> Result<Selected> {
        let mut selected = self.stored(ctx, table).await?;
        selected.samples = self.picks.apply(&selected.frame, selected.samples).await?;
        if self.picks.changes_cells() {
            selected.spread = Spread::whole(if matches!(self.columns, Columns::Any | Columns::Named(_)) {
                &selected.sources[0]
            } else {
                "x"
            });
        }
        Ok(selected)
    }

    /// The samples with all their cells.
    async fn stored(&self, ctx: &SessionContext, table: &Table) -> Result<Selected> {
        let key_names: Vec<_> = self.keys.iter().map(|key| choice::column(table, key)).try_collect()?;
        let stacked = match &self.columns {
            Columns::Wide(globs) => Some(Stacked::new(table, globs, &key_names)?),
            Columns::Rows(rows @ Rows { cells: Cells::Columns(globs), .. }) => Some(Stacked::new(
                table,
                globs,
                &[key_names.clone(), rows.key_columns(table)?.concat()].concat(),
            )?),
            _ => None,
        };
        let cells = stacked.as_ref().map(Stacked::names).unwrap_or_default();
        let mut frame =
            ctx.read_table(stacked.map_or_else(|| Arc::clone(&table.provider), |stacked| Arc::new(stacked)))?;
        if let Some(filter) = &self.filter {
            frame = frame.filter(condition(&ctx.read_table(Arc::clone(&table.provider))?, filter)?)?;
        }
        let (values, sources) = match &self.columns {
            Columns::Rows(rows) => {
                let sources = if let Cells::Value(name) = &rows.cells {
                    vec![choice::column(table, name)?]
                } else {
                    cells
                };
                return rows.select(ctx, frame, (table, self), sources, &key_names).await;
            }
            Columns::Any => choice::only_candidate(table, self)?.into_parts(),
            Columns::Named(name) => choice::named(table, name)?.into_parts(),
            Columns::Wide(_) => (ident(&cells[cells.len() - 1]), cells),
        };
        let field = values.to_field(frame.schema())?.1;
        let samples = self.shaped(values, &field).map_err(|error| {
            Failure::carry(DataFusionError::Plan, error.map(|message| message.after(format!("{table}, "))))
        })?;
        let axes = || Layout::new(&field, Hints::default()).and_then(|layout| layout.axes()).ok().flatten();
        let spread = match sources.split_last() {
            Some((_, cells @ [_, ..])) => Spread::over(Vec::new(), cells.to_vec(), axes()),
            _ => Spread::whole(&sources[0]),
        };
        Ok(Selected { frame, samples, keys: key_names.iter().map(ident).collect(), sources, spread })
    }

    /// The values with their hints applied.
    fn shaped(&self, values: Expr, field: &Field) -> kronfusion_core::Result<Expr> {
        if Grams::is(field.data_type()) {
            return Ok(values);
        }
        let layout = Layout::new(field, self.hints.clone());
        layout
            .and_then(|layout| layout.require_shape()?.axes())
            .map_err(|error| error.in_column(field.name()).into_cause())?;
        if let Some(shape) = &self.hints.shape {
            let (order, dtype) = (
                if self.hints.order == Order::F { "F" } else { "C" },
                self.hints.dtype.as_ref().map(ToString::to_string),
            );
            return Ok(expr_fn::tensor(values, shape.sizes(), json!({ "order": order, "dtype": dtype })));
        }
        kronfusion_core::ensure!(
            self.hints.order == Order::C,
            Input,
            [Part::set("order", "F"), " needs ", Part::setting("shape")]
        );
        Ok(values)
    }
}
