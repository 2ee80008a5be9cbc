//! How a table without tensors may hold its samples, judged by the names, types and values of its columns.

use std::collections::HashSet;

use datafusion::arrow::datatypes::Field;
use datafusion::error::Result;
use datafusion::logical_expr::lit;
use datafusion::prelude::{DataFrame, floor, ident};
use itertools::Itertools;
use kronfusion::frontend::is_unnamed;
use kronfusion_arrow::is_number;
use serde_json::{Value, json};

/// What columns that tell samples apart are called, and what the indices of modes are.
const SAMPLES: [&str; 16] = [
    "sample",
    "epoch",
    "trial",
    "subject",
    "participant",
    "patient",
    "session",
    "run",
    "recording",
    "replicate",
    "condition",
    "id",
    "day",
    "date",
    "year",
    "event",
];
const TIMES: [&str; 6] = ["time", "times", "t", "timestamp", "datetime", "step"];
const MODES: [&str; 14] = [
    "hour",
    "lat",
    "latitude",
    "lon",
    "longitude",
    "level",
    "freq",
    "frequency",
    "channel",
    "sensor",
    "cell",
    "gene",
    "row",
    "lag",
];
/// More whole numbers than this beside floats are cells too.
const MOST_KEYS: usize = 8;
/// The keys of a larger table take too long to count.
const MOST_ROWS: usize = 100_000_000;

/// One way to read a table: what that means, its settings, and the flags that only its owner knows.
pub struct Reading {
    pub title: String,
    pub settings: Value,
    pub more: String,
}

fn reading(title: &str, settings: Value, more: &str) -> Reading {
    Reading { title: title.into(), settings, more: more.into() }
}

fn is_called(name: &str, words: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    let stem =
        ["_id", "_idx", "_index", "_s", "_ms"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(&name);
    words.contains(&stem) || words == SAMPLES && name.ends_with("_id") && !is_called(stem, &MODES)
}

/// The glob of some names, if they differ only after their last underscore or from their first digit.
pub fn family(names: &[String]) -> Option<String> {
    let glob = |name: &String| match name.find(|c: char| c.is_ascii_digit()) {
        Some(digit) => Some(format!("{}[0-9]*", glob::Pattern::escape(&name[..digit]))),
        None => name.rsplit_once('_').map(|(stem, _)| format!("{}_*", glob::Pattern::escape(stem))),
    };
    names.iter().map(glob).all_equal_value().ok()?
}

async fn distinct(frame: &DataFrame, columns: &[String]) -> Result<usize> {
    if columns.is_empty() {
        Ok(1)
    } else {
        frame.clone().select(columns.iter().map(ident))?.distinct()?.count().await
    }
}

/// The readings that the table allows, the likeliest first.
pub async fn readings(frame: &DataFrame, rows: usize) -> Result<Vec<Reading>> {
    let fields = frame
        .schema()
        .fields()
        .iter()
        .filter(|field| !(is_unnamed(field) && is_number(field.data_type())))
        .collect_vec();
    let is_whole = |field: &Field| !field.data_type().is_floating();
    let has_few_whole = fields.iter().filter(|field| is_whole(field)).count()
        <= MOST_KEYS.min(fields.len().saturating_sub(1));
    // In the midst of many columns of numbers, LAT is a gene.
    let inner = fields.iter().take(fields.len().saturating_sub(MOST_KEYS)).skip(MOST_KEYS);
    let inner: HashSet<_> = inner.map(|field| field.name()).collect();
    let is_key = |field: &Field| {
        let is_known = [&SAMPLES[..], &TIMES, &MODES].iter().any(|words| is_called(field.name(), words));
        let is_known = is_known && !inner.contains(field.name());
        is_known || !is_number(field.data_type()) || has_few_whole && is_whole(field)
    };
    let (keys, values): (Vec<_>, Vec<_>) =
        fields.iter().map(|field| field.as_ref()).partition(|field| is_key(field));
    let [mut keys, mut values] =
        [keys, values].map(|fields| fields.iter().map(|field| field.name().clone()).collect_vec());
    if values.is_empty() {
        // Trying all columns names any whose numbers were read as text.
        return Ok(vec![reading("no column holds measurements", json!({"columns": "*"}), "")]);
    }
    let are_countable = keys.len() <= 2 * MOST_KEYS && rows <= MOST_ROWS;
    if are_countable && (2..=MOST_KEYS).contains(&values.len()) && distinct(frame, &keys).await? < rows {
        // Fractions that take few values, such as doses, may be the keys that are lacking.
        let mut more = keys.clone();
        for value in values.chunks(1) {
            if distinct(frame, value).await? <= rows.isqrt() {
                more.extend_from_slice(value);
            }
        }
        if more.len() < keys.len() + values.len() && distinct(frame, &more).await? == rows {
            values.retain(|value| !more.contains(value));
            keys =
                fields.iter().map(|field| field.name().clone()).filter(|name| more.contains(name)).collect();
        }
    }
    let cells = match &values[..] {
        [value] => json!({"value": value}),
        _ => json!({"columns": family(&values).unwrap_or("*".into())}),
    };
    let with = |sample: &[String], modes: &[String]| {
        let mut settings = cells.clone();
        (settings["sample"], settings["modes"]) = (json!(sample), json!(modes));
        settings
    };
    let unknown = reading(
        "which columns tell samples apart, and which are the indices of modes?",
        cells.clone(),
        "--sample COL --modes COL,…",
    );
    let per_row = || {
        let columns = family(&values).unwrap_or_else(|| {
            if keys.iter().any(|key| is_numeric(frame, key)) { values.join(",") } else { "*".into() }
        });
        reading(
            &format!(
                "is each row a sample of {} cells? Then give their shape, if they have one",
                values.len()
            ),
            json!({"columns": columns}),
            "--shape D1,D2,…",
        )
    };
    if !are_countable || distinct(frame, &keys).await? < rows {
        return Ok(if values.len() > 1 { vec![per_row(), unknown] } else { vec![unknown] });
    }
    // The index of a mode takes each of its values with each value of the other keys.
    let (mut sample, mut modes, mut own) = (Vec::new(), Vec::new(), Vec::new());
    for key in &keys {
        let (size, others) = (
            distinct(frame, std::slice::from_ref(key)).await?,
            keys.iter().filter(|other| *other != key).cloned().collect_vec(),
        );
        let is_crossed = size > 1 && size * distinct(frame, &others).await? == rows;
        let is_mode =
            is_called(key, &TIMES) || is_called(key, &MODES) || is_crossed && !is_called(key, &SAMPLES);
        if is_mode {
            modes.push(key.clone())
        } else {
            sample.push(key.clone())
        }
        own.extend((size == rows).then_some(key.clone()));
    }
    let is_time = |key: &String| {
        is_called(key, &TIMES)
            || frame
                .schema()
                .field_with_unqualified_name(key)
                .is_ok_and(|field| field.data_type().is_temporal())
    };
    if let (Some(key), 2..) = (own.first(), values.len()) {
        // A row has a key of its own. The others describe it, and are no cells.
        let is_plain = keys.iter().all(|other| other == key || !is_numeric(frame, other));
        let columns = family(&values).unwrap_or_else(|| if is_plain { "*".into() } else { values.join(",") });
        let whole = json!({"modes": [key], "columns": columns});
        let matrix = reading(&format!("is it one matrix, with a row for each {key}?"), whole.clone(), "");
        return Ok(match key {
            _ if is_time(key) => vec![reading(
                "it is one long recording; how many rows make a window?",
                whole,
                "--window ROWS",
            )],
            _ if is_called(key, &SAMPLES) => vec![per_row()],
            _ => vec![matrix, per_row()],
        });
    }
    if modes.is_empty() {
        return Ok(vec![unknown]);
    }
    let samples = distinct(frame, &sample).await?;
    let is_full = samples.saturating_mul(product(frame, &modes).await?) == rows;
    let mut settings = with(&sample, &modes);
    let more = match &values[..] {
        _ if is_full => "",
        _ if samples > 1 && samples * distinct(frame, &modes).await? == rows => {
            settings["join"] = json!(masked(frame, &modes).await?);
            ""
        }
        [value] if lacks_zeros(frame, value).await? => {
            settings["fill"] = 0.into();
            ""
        }
        [_, _, ..] if modes.len() == 1 && is_time(&modes[0]) => {
            return Ok(vec![reading(
                "its recordings differ in their times; how many rows make a window?",
                settings,
                "--window ROWS",
            )]);
        }
        _ => "--missing em",
    };
    let whole = reading(
        if values.len() > 1 {
            "a sample has several rows, and the columns are its last mode"
        } else {
            "a row for each cell"
        },
        settings,
        more,
    );
    if !sample.is_empty() || modes.len() == 1 {
        return Ok(vec![whole]);
    }
    let by_first =
        reading(&format!("or is each {} a sample?", modes[0]), with(&modes[..1], &modes[1..]), more);
    let is_matrix = modes.len() == 2 && values.len() == 1 && !is_time(&modes[0]);
    Ok([Reading { title: "is the whole table one sample?".into(), ..whole }]
        .into_iter()
        .chain((!is_matrix).then_some(by_first))
        .collect())
}

fn is_numeric(frame: &DataFrame, name: &str) -> bool {
    frame.schema().field_with_unqualified_name(name).is_ok_and(|field| is_number(field.data_type()))
}

async fn product(frame: &DataFrame, columns: &[String]) -> Result<usize> {
    let sizes =
        futures::future::try_join_all(columns.chunks(1).map(|column| distinct(frame, column))).await?;
    Ok(sizes.into_iter().fold(1, usize::saturating_mul))
}

/// The modes of a mask that all samples share: those whose indices do not each occur with all the others'.
async fn masked(frame: &DataFrame, modes: &[String]) -> Result<Vec<String>> {
    let (cells, mut masked) = (distinct(frame, modes).await?, Vec::new());
    for mode in modes.chunks(1) {
        let others = modes.iter().filter(|other| **other != mode[0]).cloned().collect_vec();
        if distinct(frame, mode).await? * distinct(frame, &others).await? != cells {
            masked.extend_from_slice(mode);
        }
    }
    Ok(masked)
}

/// Whether all values are counts above 0.
async fn lacks_zeros(frame: &DataFrame, value: &str) -> Result<bool> {
    let is_no_count = ident(value).lt_eq(lit(0)).or(ident(value).not_eq(floor(ident(value))));
    Ok(frame.clone().filter(is_no_count)?.count().await? == 0)
}
