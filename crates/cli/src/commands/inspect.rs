//! `inspect`: what an input holds, from its footers and at most one batch of each candidate column.

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::catalog::TableProvider;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::prelude::{DataFrame, SessionContext};
use indicatif::DecimalBytes;
use itertools::Itertools;
use kronfusion::frontend::{Candidate, Columns, Hints, Input, Layout, Order, Source as _, Table, Words};
use kronfusion::{Axes, Fit, Grams, ParquetTable, Stored};
use kronfusion_arrow::is_number;
use kronfusion_report::summary::{self, plural};

use crate::arguments::Samples;
use crate::{Outcome, print};

/// The most candidates to describe one by one. More than that are a wide table.
const CANDIDATES: usize = 8;

pub async fn run(ctx: &SessionContext, flags: &Samples) -> Result<Outcome> {
    let table = ParquetTable::open(&ctx.runtime_env(), &flags.inputs).await?;
    let (schema, size) = (table.schema(), DecimalBytes(table.stored_bytes()));
    let counts =
        [plural(table.files(), "file"), plural(table.rows(), "row"), plural(schema.fields().len(), "column")];
    let mut lines = vec![format!("{table}: {}, {size}", counts.join(", "))];
    lines.extend(
        table
            .faults()
            .iter()
            .map(|(_, fault)| format!("unreadable: {}", fault.message().worded(&Words::FLAGS))),
    );
    let table = Table::of(&table, false)?;
    let (input, inspector) = (flags.input(&[])?, Inspector { ctx, table: &table, flags });

    let candidates = Candidate::all(&table);
    if !matches!(input.columns, Columns::Any) {
        lines.extend(inspector.describe("these columns", &input).await?);
    } else {
        let others = schema
            .fields()
            .iter()
            .filter(|field| !candidates.iter().any(|candidate| candidate.path[0] == *field.name()))
            .collect_vec();
        lines.extend((!others.is_empty()).then(|| format!("other columns: {}", list(&others))));
        for candidate in candidates.iter().take(CANDIDATES) {
            let columns = if candidates.len() > 1 { Columns::Named(candidate.name()) } else { Columns::Any };
            lines.extend(inspector.candidate(candidate, &Input { columns, ..input.clone() }).await?);
        }
        lines.extend(inspector.without_a_column(&input, &schema, &candidates));
    }
    print::text(print::visible(&(lines.join("\n") + "\n")).as_bytes())?;
    Ok(Outcome::Done)
}

fn list(fields: &[&FieldRef]) -> String {
    const SHOWN: usize = 12;
    let name = |field: &&FieldRef| {
        if field.data_type().is_nested() {
            field.name().clone()
        } else {
            format!("{} ({})", field.name(), field.data_type())
        }
    };
    let more =
        fields.len().checked_sub(SHOWN).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    fields.iter().take(SHOWN).map(name).chain(more).join(", ")
}

/// The first value that is not null.
async fn first(frame: DataFrame, values: Expr) -> Result<Option<ArrayRef>> {
    use futures::TryStreamExt;
    let mut batches = frame.select([values.alias("values")])?.execute_stream().await?;
    while let Some(batch) = batches.try_next().await? {
        if let Some(row) = (0..batch.num_rows()).find(|&row| batch.column(0).is_valid(row)) {
            return Ok(Some(batch.column(0).slice(row, 1)));
        }
    }
    Ok(None)
}

fn first_axes(layout: &Layout, value: Option<&ArrayRef>) -> kronfusion_arrow::Result<Option<Axes>> {
    Ok(value
        .map(|value| layout.read(value))
        .transpose()?
        .and_then(|mut tensors| tensors.runs.pop())
        .map(|run| run.axes))
}

struct Inspector<'a> {
    ctx: &'a SessionContext,
    table: &'a Table,
    flags: &'a Samples,
}

impl Inspector<'_> {
    /// The `fit` command for an input, quoted for a shell, and then `more` as it is.
    fn command(&self, input: &Input, more: &str) -> String {
        let mut flags: Vec<(&str, String)> = match &input.columns {
            Columns::Any => Vec::new(),
            Columns::Named(name) => vec![("--column", name.clone())],
            Columns::Wide(glob) => vec![("--columns", glob.clone())],
            Columns::Long { sample, modes, value } => {
                vec![("--sample", sample.join(",")), ("--modes", modes.join(",")), ("--value", value.clone())]
            }
        };
        flags.extend(input.hints.shape.iter().map(|shape| ("--shape", shape.sizes().iter().join(","))));
        flags.extend((input.hints.order == Order::F).then(|| ("--order", "F".into())));
        flags.extend(input.hints.dtype.iter().map(|dtype| ("--dtype", dtype.to_string().to_lowercase())));
        flags.extend(input.filter.iter().map(|filter| ("--where", filter.clone())));
        flags.extend(self.flags.missing.iter().map(|missing| ("--missing", missing.clone())));
        let quote = |word: &str| {
            let plain =
                !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.,/:=".contains(c));
            if plain { word.to_owned() } else { shlex::try_quote(word).map(Into::into).unwrap_or_default() }
        };
        let flag = |(name, value): &(&str, String)| {
            format!("{name}{}{}", if value.starts_with('-') { '=' } else { ' ' }, quote(value))
        };
        let words =
            self.flags.inputs.iter().map(|input| quote(input)).chain(flags.iter().map(flag)).join(" ");
        format!("  kronfusion fit {words} {more}").trim_end().to_owned()
    }

    async fn candidate(&self, candidate: &Candidate, input: &Input) -> Result<Vec<String>> {
        let title = format!("column \"{}\"", candidate.name());
        let value =
            || async { first(self.ctx.read_table(self.table.provider.clone())?, candidate.expr()).await };
        if candidate.is_statistics() {
            let grams = value().await?.and_then(|value| Grams::from_row(&value, 0).transpose());
            let shape = grams.map(|grams| {
                grams.map_or_else(
                    |error| format!(" ({error})"),
                    |grams| format!(" of shape {}", summary::shape(&grams.axes)),
                )
            });
            return Ok(vec![
                format!("\n{title}: stored statistics{}", shape.unwrap_or_default()),
                self.command(input, "--method teralasso"),
            ]);
        }
        let layout = match Layout::new(&candidate.field, input.hints.clone()) {
            Ok(layout) => layout,
            Err(error) => return Ok(vec![format!("\n{title}: {error}")]),
        };
        if !layout.lacks_shape() && (!candidate.is_bytes() || input.hints.dtype.is_some()) {
            return self.describe(&format!("{title}: {layout}"), input).await;
        }
        let value = value().await?;
        Ok(match first_axes(&layout, value.as_ref()) {
            Ok(Some(_)) if candidate.is_bytes() => {
                self.describe(&format!("{title}: .npy bytes"), input).await?
            }
            _ if candidate.is_bytes() => {
                let bytes = value
                    .and_then(|value| datafusion::arrow::compute::cast(&value, &DataType::LargeBinary).ok());
                let length = bytes
                    .map(|bytes| format!(" of length {}", bytes.as_binary::<i64>().value_length(0)))
                    .unwrap_or_default();
                vec![
                    format!("\n{title}: raw bytes{length}; --shape and --dtype are missing"),
                    self.command(input, "--shape D1,D2,… --dtype TYPE"),
                ]
            }
            axes => {
                let length = axes
                    .ok()
                    .flatten()
                    .map(|axes| format!(", {} values in the first row", axes.shape()))
                    .unwrap_or_default();
                vec![
                    format!("\n{title}: {layout}{length}; --shape is missing"),
                    self.command(input, "--shape D1,D2,…"),
                ]
            }
        })
    }

    /// The shape that an input gives and the command that fits it, or else what is wrong with it.
    async fn describe(&self, title: &str, input: &Input) -> Result<Vec<String>> {
        let axes = async {
            let selected = input.select(self.ctx, self.table).await?;
            let invalid =
                |error: kronfusion_arrow::Error| datafusion::common::exec_datafusion_err!("{error}");
            let layout =
                Layout::new(&selected.samples.to_field(selected.frame.schema())?.1, Hints::default())
                    .map_err(invalid)?;
            // A shape that was given is tried on the first rows. A long table would have to be read whole for that.
            match layout.axes().map_err(invalid)? {
                Some(axes) if input.hints.shape.is_none() => Ok(Some(axes)),
                _ => first_axes(&layout, first(selected.frame, selected.samples).await?.as_ref())
                    .map_err(invalid),
            }
        };
        Ok(match axes.await {
            Ok(Some(axes)) => {
                vec![format!("\n{title}, shape {}", summary::shape(&axes)), self.command(input, "")]
            }
            Ok(None) => vec![format!("\n{title}; no sample shows its shape"), self.command(input, "")],
            Err(error) => vec![format!(
                "\n{title}; {}",
                datafusion::error::DataFusionError::find_root(&error).message()
            )],
        })
    }

    /// The ways to read several columns, and what to say of a table that has no samples in one.
    fn without_a_column(&self, input: &Input, schema: &Schema, candidates: &[Candidate]) -> Vec<String> {
        if let Some(models) = schema.fields().iter().find(|field| Fit::is(field.data_type())) {
            return vec![format!(
                "\ncolumn \"{}\" holds models; use them with kronfusion score --model, or in kronfusion sql",
                models.name()
            )];
        }
        let numbers = schema
            .fields()
            .iter()
            .filter(|field| is_number(field.data_type()))
            .map(|field| field.name().clone())
            .collect_vec();
        let stackable = if candidates.is_empty() {
            numbers.clone()
        } else {
            candidates.iter().map(Candidate::name).collect()
        };
        let mut lines = Vec::new();
        if let Some((glob, count)) =
            family(&stackable).filter(|&(_, count)| count >= if candidates.is_empty() { 4 } else { 2 })
        {
            let (what, more) = if candidates.is_empty() {
                ("the cells; --shape is missing", "--shape D1,D2,…")
            } else {
                ("the first mode", "")
            };
            lines.push(format!("\nas a wide table, with {count} columns as {what}"));
            lines.push(self.command(&Input { columns: Columns::Wide(glob), ..input.clone() }, more));
        }
        if candidates.is_empty() && lines.is_empty() {
            let floats = schema
                .fields()
                .iter()
                .filter(|field| field.data_type().is_floating())
                .map(|field| field.name());
            let value = floats
                .exactly_one()
                .ok()
                .filter(|name| name.chars().all(char::is_alphanumeric))
                .map_or("COL", String::as_str);
            lines.push("\nno column holds tensors; for a row per cell --sample and --modes are missing, and for a column per cell --columns".into());
            lines.push(self.command(input, &format!("--sample COL --modes COL,… --value {value}")));
        }
        lines
    }
}

/// The glob of the largest set of names that differ only after their last underscore or in their digits.
fn family(names: &[String]) -> Option<(String, usize)> {
    let glob = |name: &String| match name.find(|c: char| c.is_ascii_digit()) {
        Some(digit) => Some(format!("{}[0-9]*", glob::Pattern::escape(&name[..digit]))),
        None => name.rsplit_once('_').map(|(stem, _)| format!("{}_*", glob::Pattern::escape(stem))),
    };
    names.iter().filter_map(glob).counts().into_iter().max_by(|a, b| (a.1, &a.0).cmp(&(b.1, &b.0)))
}
