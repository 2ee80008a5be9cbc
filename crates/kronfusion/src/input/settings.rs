//! The settings that describe an input, which have the same names as flags, as keywords and in SQL.

use itertools::Itertools;
use kronfusion_arrow::{Hints, parse_dtype};
use kronfusion_core::{Options, Part, Result, Shape, bail, ensure, parse_labels};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Cells, Columns, Input, Picks, Rows, Window};
use crate::sources::Dialect;

const NAMES: [&str; 21] = [
    "column",
    "columns",
    "sample",
    "modes",
    "value",
    "fill",
    "window",
    "step",
    "shape",
    "order",
    "dtype",
    "names",
    "labels",
    "omit",
    "keep",
    "join",
    "where",
    "delimiter",
    "skip_rows",
    "header",
    "decimal_comma",
];

struct Given<'a>(&'a Map<String, Value>);

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// The items of a list, or of text with commas between them.
fn items(value: &Value) -> Vec<String> {
    value.as_array().map_or_else(
        || text(value).split(',').map(Into::into).collect(),
        |items| items.iter().map(text).collect(),
    )
}

impl Given<'_> {
    fn get(&self, name: &str) -> Option<&Value> {
        self.0
            .get(name)
            .filter(|value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()))
    }

    fn read<T: DeserializeOwned>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let Ok(read) = T::deserialize(value) else {
            bail!(Option, [Part::setting(name), format!(" is {expected}, not {value}")])
        };
        Ok(Some(read))
    }

    fn count(&self, name: &str) -> Result<Option<usize>> {
        Ok(self
            .read::<std::num::NonZeroU32>(name, "a whole number from 1 up")?
            .map(|count| count.get() as usize))
    }

    fn list(&self, name: &str) -> Vec<String> {
        self.get(name).map(items).unwrap_or_default()
    }

    fn shape(&self) -> Result<Option<Shape>> {
        let Some(shape) = self.get("shape") else { return Ok(None) };
        let Ok(sizes) = items(shape).iter().map(|size| size.trim().parse()).collect::<Result<Vec<i64>, _>>()
        else {
            bail!(Option, "a shape is whole numbers, such as [3, 4], not {shape}");
        };
        Shape::new(sizes).map(Some)
    }

    /// Indices by mode, from a struct or from texts such as `channel=X,Y`.
    fn indices(&self, name: &str) -> Result<Vec<(String, Vec<String>)>> {
        let split = |item: &Value| match text(item).split_once('=') {
            Some((mode, indices)) => Ok((mode.into(), items(&indices.into()))),
            None => bail!(
                Option,
                [
                    Part::setting(name),
                    format!(" takes a mode and its indices, as in channel=X,Y, not {item}")
                ]
            ),
        };
        match self.get(name) {
            None => Ok(Vec::new()),
            Some(Value::Object(modes)) => {
                Ok(modes.iter().map(|(mode, indices)| (mode.clone(), items(indices))).collect())
            }
            Some(Value::Array(modes)) => modes.iter().map(split).collect(),
            Some(one) => Ok(vec![split(one)?]),
        }
    }

    fn columns(&self) -> Result<Columns> {
        let [column, value] = ["column", "value"].map(|name| self.get(name).map(text));
        let (globs, sample, modes) = (
            Some(self.list("columns")).filter(|globs| !globs.is_empty()),
            self.list("sample"),
            self.list("modes"),
        );
        let (fill, length, step) =
            (self.read("fill", "a number")?, self.count("window")?, self.count("step")?);
        let [one, wide, by, of] = ["column", "columns", "modes", "value"].map(Part::setting);
        ensure!(
            step.is_none() || length.is_some(),
            Option,
            [Part::setting("step"), " needs ", Part::setting("window")]
        );
        let has_rows = !modes.is_empty() || !sample.is_empty() || fill.is_some() || length.is_some();
        let cells = match (column, globs, value) {
            (None, None, None) if !has_rows => return Ok(Columns::Any),
            (Some(name), None, None) if !has_rows => return Ok(Columns::Named(name)),
            (None, Some(globs), None) if !has_rows => return Ok(Columns::Wide(globs)),
            (None, Some(globs), None) if !modes.is_empty() => Cells::Columns(globs),
            (None, None, Some(value)) if !modes.is_empty() => Cells::Value(value),
            _ => bail!(Option, [
                "these settings describe no layout";
                "for a row per sample give ", one, " or ", wide.clone(), ", and otherwise give ", by, " with either ", of, " or ", wide
            ]),
        };
        let window = length.map(|length| Window { length, step: step.unwrap_or(length) });
        Ok(Columns::Rows(Rows { sample, modes, cells, fill, window }))
    }

    fn dialect(&self, shape: Option<Shape>) -> Result<Dialect> {
        let delimiter = match self.get("delimiter").map(text).as_deref() {
            None => None,
            Some("tab" | "\\t") => Some(b'\t'),
            Some(one) if one.len() == 1 => one.bytes().next(),
            Some(other) => bail!(
                Option,
                [Part::setting("delimiter"), format!(" is one character or 'tab', not '{other}'")]
            ),
        };
        let header = match self.get("header").and_then(Value::as_str) {
            Some(word @ ("yes" | "no")) => Some(word == "yes"),
            _ => self.read("header", "'yes' or 'no'")?,
        };
        let (skip_rows, decimal_comma) =
            (self.read("skip_rows", "a whole number")?, self.read("decimal_comma", "true or false")?);
        Ok(Dialect {
            delimiter,
            header,
            skip_rows: skip_rows.unwrap_or(0),
            decimal_comma: decimal_comma.unwrap_or(false),
            shape,
        })
    }
}

impl Input {
    /// Reads the settings. The first mode, and the first index of each, has the number `first`.
    pub fn parse(given: &Map<String, Value>, first: usize) -> Result<Self> {
        if let Some(name) = given.keys().find(|name| !NAMES.contains(&name.as_str())) {
            bail!(
                Option,
                [format!("an input has no setting '{name}'");
                    format!("the valid ones are {}", NAMES.iter().join(", "))]
            );
        }
        let (given, invalid) = (Given(given), kronfusion_arrow::Error::into_cause);
        let hints = Hints {
            shape: given.shape()?,
            order: given
                .get("order")
                .map(|order| text(order).parse())
                .transpose()
                .map_err(invalid)?
                .unwrap_or_default(),
            dtype: given.get("dtype").map(|dtype| parse_dtype(&text(dtype))).transpose().map_err(invalid)?,
        };
        let picks = Picks {
            names: given.get("names").map(items),
            labels: given.get("labels").map(parse_labels).transpose()?,
            omit: given.indices("omit")?,
            keep: given.indices("keep")?,
            join: given.list("join"),
            first,
            ..Picks::default()
        };
        let (columns, dialect) = (given.columns()?, given.dialect(hints.shape.clone())?);
        Ok(Self { columns, hints, picks, dialect, filter: given.get("where").map(text), ..Self::default() })
    }

    /// Takes what it needs of the options of a job. Labels go to the input if it picks indices, which they may name.
    pub(crate) fn with_options(
        mut self,
        options: &mut Map<String, Value>,
        model_takes_gaps: bool,
    ) -> Result<Self> {
        let own = Options::OF_SCORES
            .iter()
            .filter_map(|option| Some((option.name.into(), options.get(option.name)?.clone())));
        let parsed = Options::of_scores(&own.collect())?;
        (self.missing, self.picks.missing_value) =
            (parsed.missing_under(model_takes_gaps), parsed.missing_value());
        if self.picks.changes_cells()
            && let Some(labels) = options.remove("labels").filter(|labels| !labels.is_null())
        {
            self.picks.labels = Some(parse_labels(&labels)?);
        }
        Ok(self)
    }
}
