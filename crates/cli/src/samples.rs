//! The flags that say where the samples are, and how they are stored.

use std::path::Path;

use clap::Args;
use datafusion::error::{DataFusionError, Result};
use kronfusion::frontend::Input;
use kronfusion::{Failure, Shape};
use serde_json::{Map, Value, json};

use crate::arguments::MORE;
use crate::values::{parse_finite, parse_shape, read_labels};

const LAYOUT: &str = "How the samples are stored (kronfusion inspect suggests these)";
const PICKS: &str = "Which cells to use";
const TEXT: &str = "CSV and TSV";

#[derive(Debug, Args)]
pub struct Samples {
    /// Parquet, CSV, TSV or .npy files, folders, globs or URLs (s3://, gs://, az://, https://)
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<String>,
    /// Use only the rows that meet this SQL condition
    #[arg(long = "where", value_name = "SQL", allow_hyphen_values = true)]
    filter: Option<String>,
    /// What to do with a sample that has a missing cell: fail, drop it, or use its other cells [default: error]
    #[arg(long, value_parser = ["error", "drop", "em"])]
    missing: Option<String>,
    /// A code, such as -9999, that stands for a missing cell
    #[arg(long, value_name = "CODE", allow_negative_numbers = true, value_parser = parse_finite, help_heading = MORE)]
    missing_value: Option<f64>,

    /// The column of samples, where several could be
    #[arg(long, value_name = "NAME", help_heading = LAYOUT)]
    column: Option<String>,
    /// The columns that have the cells, such as 'EEG*'. With --modes they are the last mode, and otherwise the first
    #[arg(long, value_name = "GLOB,…", help_heading = LAYOUT)]
    columns: Option<String>,
    /// The columns that tell one sample from another. Without them, a table with --modes is one sample
    #[arg(long, value_name = "COL,…", value_delimiter = ',', help_heading = LAYOUT)]
    sample: Vec<String>,
    /// The index column of each mode that runs down the rows. Its values become the labels
    #[arg(long, value_name = "COL,…", value_delimiter = ',', help_heading = LAYOUT)]
    modes: Vec<String>,
    /// The column of each cell's value, where a row is a cell
    #[arg(long, value_name = "COL", help_heading = LAYOUT)]
    value: Option<String>,
    /// The value of a cell that has no row, such as 0
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = parse_finite, help_heading = LAYOUT)]
    fill: Option<f64>,
    /// Cut the first of --modes into samples of so many rows, which never span a gap
    #[arg(long, value_name = "ROWS", help_heading = LAYOUT)]
    window: Option<u32>,
    /// The rows from the start of one window to that of the next [default: the window]
    #[arg(long, value_name = "ROWS", help_heading = LAYOUT)]
    step: Option<u32>,
    /// The shape of a sample, such as 3,4,5, where its cells are flat
    #[arg(long, value_name = "D,…", value_parser = parse_shape, help_heading = LAYOUT)]
    shape: Option<Shape>,
    /// The order of flat values: C (row-major) or F (column-major) [default: C]
    #[arg(long, value_name = "C|F", requires = "shape", help_heading = LAYOUT)]
    order: Option<String>,
    /// The type of raw little-endian bytes, such as f32 or i16
    #[arg(long, value_name = "TYPE", requires = "shape", help_heading = LAYOUT)]
    dtype: Option<String>,
    /// A name for each mode
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = LAYOUT)]
    names: Vec<String>,

    /// Leave these indices of a mode out, as in channel=X,Y. Both go by name or by number
    #[arg(long, value_name = "MODE=INDEX,…", help_heading = PICKS)]
    omit: Vec<String>,
    /// Use only these indices of a mode
    #[arg(long, value_name = "MODE=INDEX,…", help_heading = PICKS)]
    keep: Vec<String>,
    /// Make one mode of these, without the cells that no sample has, as for land and sea
    #[arg(long, value_name = "MODE,…", value_delimiter = ',', help_heading = PICKS)]
    join: Vec<String>,

    /// What separates the fields, such as ';' or tab [default: as the extension says]
    #[arg(long, value_name = "CHAR", help_heading = TEXT)]
    delimiter: Option<String>,
    /// The lines before the header
    #[arg(long, value_name = "N", help_heading = TEXT)]
    skip_rows: Option<u32>,
    /// Whether the first line names the columns [default: yes]
    #[arg(long, value_parser = ["yes", "no"], help_heading = TEXT)]
    header: Option<String>,
    /// One and a half is written 1,5
    #[arg(long, help_heading = TEXT)]
    decimal_comma: bool,
}

fn given(all: Value) -> Map<String, Value> {
    let Value::Object(mut all) = all else { return Map::new() };
    all.retain(|_, value| ![json!(null), json!(false), json!([])].contains(value));
    all
}

/// The input that some settings describe.
pub fn input(settings: &Map<String, Value>) -> Result<Input> {
    Input::parse(settings, 1).map_err(|error| Failure::carry(DataFusionError::Configuration, error))
}

impl Samples {
    /// Those of the flags that are options of an estimator or a score, with the `labels` of a file.
    pub fn options(&self, labels: Option<&Path>) -> Result<Map<String, Value>> {
        let labels = labels.map(read_labels).transpose()?;
        Ok(given(json!({"missing": self.missing, "missing_value": self.missing_value, "labels": labels})))
    }

    /// The others.
    pub fn settings(&self) -> Map<String, Value> {
        given(json!({
            "where": self.filter, "column": self.column, "columns": self.columns, "sample": self.sample, "modes": self.modes,
            "value": self.value, "fill": self.fill, "window": self.window, "step": self.step,
            "shape": self.shape.as_ref().map(Shape::sizes), "order": self.order, "dtype": self.dtype, "names": self.names,
            "omit": self.omit, "keep": self.keep, "join": self.join, "delimiter": self.delimiter, "skip_rows": self.skip_rows,
            "header": self.header, "decimal_comma": self.decimal_comma,
        }))
    }

    pub fn input(&self, keys: &[String]) -> Result<Input> {
        Ok(Input { keys: keys.to_vec(), ..input(&self.settings())? })
    }
}
