//! The type of one column of a text file.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, StringArray};
use datafusion::arrow::compute::kernels::cast_utils::Parser;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type};
use kronfusion_arrow::tensor;
use kronfusion_core::{Message, Part, Width, message};

use super::Dialect;

/// What R, pandas, spreadsheets and databases write for a missing number.
const MISSING: [&str; 8] = ["", "NA", "N/A", "#N/A", "NaN", "null", "None", "\\N"];
/// A number that is written in no more characters has at most the digits of a 32-bit float.
const SHORT: usize = 15;

/// In a field's metadata: that its header was blank, and the first value that kept its numbers from being numbers.
const UNNAMED: &str = "kronfusion:unnamed";
const STRAY: &str = "kronfusion:stray";

#[derive(Debug)]
pub(super) struct TextColumn {
    name: String,
    is_unnamed: bool,
    data_type: DataType,
    longest: usize,
    /// The first value that is no number, with its row; and whether any value looks like one.
    stray: Option<String>,
    has_numbers: bool,
    /// Whether it has had a whole number.
    has_begun: bool,
}

impl TextColumn {
    /// `at` is its place, from 0.
    pub fn new(name: &str, at: usize, is_headless: bool) -> Self {
        let (is_unnamed, own) = (
            name.is_empty() && !is_headless,
            if name.is_empty() { format!("column_{}", at + 1) } else { name.into() },
        );
        Self {
            name: own,
            is_unnamed,
            data_type: DataType::Int64,
            longest: 0,
            stray: None,
            has_numbers: false,
            has_begun: false,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Some values, of which the first is in `row`, in the narrowest type that holds these and all before them.
    pub fn read(&mut self, text: &ArrayRef, row: usize, dialect: &Dialect) -> ArrayRef {
        let trimmed = || text.as_string::<i32>().iter().map(|value| value.map(str::trim));
        let is_missing = |value: &str| {
            !value.ends_with(|c: char| c.is_ascii_digit())
                && MISSING.iter().any(|word| word.eq_ignore_ascii_case(value))
        };
        let present = || trimmed().map(|value| value.filter(|value| !is_missing(value)));
        if self.data_type == DataType::Int64 {
            match present().map(|value| value.map(str::parse).transpose()).collect::<Result<Int64Array, _>>()
            {
                // A column that begins with nothing but gaps is one of measurements.
                Ok(numbers) if self.has_begun || numbers.null_count() < numbers.len() => {
                    self.has_begun = true;
                    return Arc::new(numbers);
                }
                _ => self.data_type = DataType::Float64,
            }
        }
        if self.data_type == DataType::Float64 {
            let number = |(at, value): (usize, Option<&str>)| {
                let Some(value) = value else { return Ok(None) };
                self.longest = self.longest.max(value.len());
                let parsed = match dialect.decimal_comma {
                    true => Float64Type::parse(&value.replace(',', ".")).filter(|_| !value.contains('.')),
                    false => Float64Type::parse(value),
                };
                parsed.map(Some).ok_or_else(|| format!("row {} has \"{value:.40}\"", row + at))
            };
            match present().enumerate().map(number).collect::<Result<Float64Array, _>>() {
                Ok(numbers) => {
                    self.has_numbers = true;
                    return Arc::new(numbers);
                }
                Err(stray) => (self.data_type, self.stray) = (DataType::Utf8, Some(stray)),
            }
        }
        let is_like_a_number = |value: &str| {
            value.contains(|c: char| c.is_ascii_digit())
                && !value.contains(|c: char| c.is_alphabetic() && !"eE".contains(c))
        };
        self.has_numbers = self.has_numbers || trimmed().flatten().any(is_like_a_number);
        Arc::new(trimmed().collect::<StringArray>())
    }

    pub fn field(&self) -> Field {
        let stray = self.stray.clone().filter(|_| self.has_numbers).map(|stray| (STRAY.into(), stray));
        let marks: HashMap<_, _> =
            stray.into_iter().chain(self.is_unnamed.then(|| (UNNAMED.into(), String::new()))).collect();
        let is_rounded = self.data_type == DataType::Float64 && self.longest <= SHORT;
        tensor::with_rounding(
            Field::new(&self.name, self.data_type.clone(), true).with_metadata(marks),
            is_rounded.then(|| Width::F32.rounding()),
        )
    }
}

/// Whether a column is an index that pandas or R wrote unasked, which no wildcard takes for a cell.
pub fn is_unnamed(field: &Field) -> bool {
    field.metadata().contains_key(UNNAMED) || field.name().starts_with("__index_level_")
}

/// Why a column of a text file that has numbers is text.
pub(crate) fn stray(field: &Field) -> Option<Message> {
    Some(message![
        format!("column \"{}\" is not all numbers: {}", field.name(), field.metadata().get(STRAY)?);
        "correct that value, leave a missing one empty, or for numbers such as 1,5 give ", Part::set("decimal_comma", true),
        "; a column that is no cell can be named in ", Part::setting("sample")
    ])
}
