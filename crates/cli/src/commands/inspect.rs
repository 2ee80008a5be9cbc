//! `inspect`: what an input holds, and the command that fits it. Of a column of tensors it reads one batch.

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::prelude::{DataFrame, SessionContext};
use itertools::Itertools;
use kronfusion::frontend::{
    Candidate, Columns, Input, Layout, Selected, Table, Words, axes_of, cause, for_samples, hyphenated, open,
};
use kronfusion::{Axes, Fit, Grams, Stored};
use kronfusion_report::summary::{self, plural};
use serde_json::{Map, Value, json};

use super::guess::{self, Reading};
use crate::samples::{self, Samples};
use crate::{Outcome, print};

type Settings = Map<String, Value>;

/// The most candidates to describe one by one. More than that are a wide table.
const CANDIDATES: usize = 8;

pub async fn run(ctx: &SessionContext, flags: &Samples) -> Result<Outcome> {
    let (input, settings) = (flags.input(&[])?, flags.settings());
    let source = open(&ctx.runtime_env(), &flags.inputs, &input.dialect).await?;
    let table = Table::of(&*source, false)?;
    let schema = table.provider.schema();
    let counts = [
        plural(source.files().len(), "file"),
        plural(source.rows(), "row"),
        plural(schema.fields().len(), "column"),
    ];
    let mut lines = vec![format!("{table}: {}", counts.join(", "))];
    lines.extend(
        source
            .faults()
            .iter()
            .map(|(_, fault)| format!("unreadable: {}", fault.message().worded(&Words::FLAGS))),
    );
    let (inspector, candidates) =
        (Inspector { ctx, table: &table, flags, options: flags.options(None)? }, Candidate::all(&table));
    if !matches!(input.columns, Columns::Any) {
        lines.extend(inspector.describe("these columns", &settings, "").await?);
    } else {
        let others = schema
            .fields()
            .iter()
            .filter(|field| !candidates.iter().any(|candidate| candidate.path[0] == *field.name()))
            .collect_vec();
        let title = if candidates.is_empty() { "columns" } else { "other columns" };
        lines.extend((!others.is_empty()).then(|| format!("{title}: {}", list(&others))));
        for candidate in candidates.iter().take(CANDIDATES) {
            let named = if candidates.len() > 1 { json!({"column": candidate.name()}) } else { json!({}) };
            lines.extend(inspector.candidate(candidate, &input, &with(&settings, named)).await?);
        }
        lines.extend(inspector.without_a_column(&settings, &candidates, source.rows()).await?);
    }
    print::text(print::visible(&(lines.join("\n") + "\n")).as_bytes())?;
    Ok(Outcome::Done)
}

fn with(settings: &Settings, more: Value) -> Settings {
    let more = more.as_object().into_iter().flatten().filter(|(_, value)| **value != json!([]));
    settings.iter().chain(more).map(|(name, value)| (name.clone(), value.clone())).collect()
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
    options: Settings,
}

impl Inspector<'_> {
    /// The `fit` command for an input, quoted for a shell, and then `more` as it is.
    fn command(&self, settings: &Settings, more: &str) -> String {
        /// The settings that are read first.
        const FIRST: [&str; 4] = ["sample", "modes", "columns", "value"];
        let quote = |word: &str| {
            let plain =
                !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.,/:=".contains(c));
            if plain { word.to_owned() } else { shlex::try_quote(word).map(Into::into).unwrap_or_default() }
        };
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let flag = |(name, value): (&String, &Value)| {
            let values = match value {
                Value::Bool(true) => return format!("--{}", hyphenated(name)),
                Value::Array(items) if ["omit", "keep"].contains(&name.as_str()) => {
                    items.iter().map(text).collect()
                }
                Value::Array(items) => vec![items.iter().map(text).join(",")],
                one => vec![text(one)],
            };
            values
                .iter()
                .map(|value| {
                    format!(
                        "--{}{}{}",
                        hyphenated(name),
                        if value.starts_with('-') { '=' } else { ' ' },
                        quote(value)
                    )
                })
                .join(" ")
        };
        let flags = settings
            .iter()
            .chain(&self.options)
            .sorted_by_key(|(name, _)| FIRST.iter().position(|first| first == name).unwrap_or(FIRST.len()));
        let words = self.flags.inputs.iter().map(|input| quote(input)).chain(flags.map(flag)).join(" ");
        format!("  kronfusion fit {words} {more}").trim_end().to_owned()
    }

    async fn candidate(
        &self,
        candidate: &Candidate,
        input: &Input,
        settings: &Settings,
    ) -> Result<Vec<String>> {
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
                self.command(settings, "--method teralasso"),
            ]);
        }
        let layout = match Layout::new(&candidate.field, input.hints.clone()) {
            Ok(layout) => layout,
            Err(error) => return Ok(vec![format!("\n{title}: {error}")]),
        };
        if !layout.lacks_shape() && (!candidate.is_bytes() || input.hints.dtype.is_some()) {
            return self.describe(&format!("{title}: {layout}"), settings, "").await;
        }
        let value = value().await?;
        Ok(match first_axes(&layout, value.as_ref()) {
            Ok(Some(_)) if candidate.is_bytes() => {
                self.describe(&format!("{title}: .npy bytes"), settings, "").await?
            }
            _ if candidate.is_bytes() => {
                let bytes = value
                    .and_then(|value| datafusion::arrow::compute::cast(&value, &DataType::LargeBinary).ok());
                let length = bytes
                    .map(|bytes| format!(" of length {}", bytes.as_binary::<i64>().value_length(0)))
                    .unwrap_or_default();
                vec![
                    format!("\n{title}: raw bytes{length}; --shape and --dtype are missing"),
                    self.command(settings, "--shape D1,D2,… --dtype TYPE"),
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
                    self.command(settings, "--shape D1,D2,…"),
                ]
            }
        })
    }

    /// The shape that some settings give and the command that fits it, or else what is wrong with them.
    async fn describe(&self, title: &str, settings: &Settings, more: &str) -> Result<Vec<String>> {
        let found = async {
            let input = Input { missing: kronfusion_core::Missing::Em, ..samples::input(settings)? };
            let Selected { frame, samples, .. } = input.select(self.ctx, self.table).await?;
            let (axes, mut mask) = (axes_of(&frame, &samples).await?, Vec::new());
            // A shape that was given is tried on the first rows. A long table would have to be read whole for that.
            if !matches!(input.columns, Columns::Rows(_)) {
                let first = |run: kronfusion_arrow::Run| {
                    mask = masked_modes(&run.samples);
                    Ok(true)
                };
                for_samples(&frame, &samples, first).await?;
            }
            Ok((axes, mask))
        };
        Ok(match found.await {
            Ok((Some(axes), mask)) if mask.len() > 1 => {
                let names = mask
                    .iter()
                    .map(|&mode| {
                        axes.names().map_or_else(|| (mode + 1).to_string(), |names| names[mode].clone())
                    })
                    .collect_vec();
                let title = format!(
                    "\n{title}, shape {}; the first samples all lack the same cells, as under a mask",
                    summary::shape(&axes)
                );
                vec![title, self.command(&with(settings, json!({"join": names})), more)]
            }
            Ok((Some(axes), _)) => vec![
                format!("\n{title}, shape {}", summary::shape(&axes)).replace("?, shape", "? Its shape is"),
                self.command(settings, more),
            ],
            Ok((None, _)) => {
                vec![format!("\n{title}; no sample shows its shape"), self.command(settings, more)]
            }
            Err(error) => vec![format!("\n{title}; {}", cause(&error, &Words::FLAGS))],
        })
    }

    /// The ways to read several columns, and what to say of a table that has no samples in one.
    async fn without_a_column(
        &self,
        settings: &Settings,
        candidates: &[Candidate],
        rows: usize,
    ) -> Result<Vec<String>> {
        if let Some(models) =
            self.table.provider.schema().fields().iter().find(|field| Fit::is(field.data_type()))
        {
            return Ok(vec![format!(
                "\ncolumn \"{}\" holds models; use them with kronfusion edges, score or report",
                models.name()
            )]);
        }
        if let [_, more @ ..] = candidates {
            let glob = guess::family(&candidates.iter().map(Candidate::name).collect_vec())
                .filter(|_| !more.is_empty());
            let title = format!("\nas a wide table, with {} columns as the first mode", candidates.len());
            return Ok(glob
                .into_iter()
                .flat_map(|glob| [title.clone(), self.command(&with(settings, json!({"columns": glob})), "")])
                .collect());
        }
        let (frame, mut lines) = (self.ctx.read_table(self.table.provider.clone())?, Vec::new());
        for Reading { title, settings: own, more } in guess::readings(&frame, rows).await? {
            let settings = with(settings, own);
            // Capitals stand for what only the table's owner knows.
            lines.extend(match more.contains(char::is_uppercase) {
                true => vec![format!("\n{title}"), self.command(&settings, &more)],
                false => self.describe(&title, &settings, &more).await?,
            });
        }
        Ok(lines)
    }
}

/// The modes along which the cells vary that all of several samples lack.
fn masked_modes(samples: &kronfusion_core::Samples) -> Vec<usize> {
    let (shape, values) = (samples.shape(), samples.to_f64());
    let lacked = (0..shape.cells())
        .map(|cell| values.iter().skip(cell).step_by(shape.cells()).all(|x| x.is_nan()))
        .collect_vec();
    let varies = |&mode: &usize| {
        (0..lacked.len()).any(|cell| {
            lacked[cell]
                != lacked[cell - cell / shape.stride(mode) % shape.sizes()[mode] * shape.stride(mode)]
        })
    };
    (0..shape.order()).filter(varies).filter(|_| samples.len() > 1).collect()
}
