//! The values of flags, and the text files that they name.

use std::path::Path;

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use kronfusion::Shape;
use serde_json::Value;

pub fn parse_shape(text: &str) -> Result<Shape, String> {
    let sizes = text
        .trim_matches(['[', ']', '(', ')', ',', ' '])
        .split([',', 'x', '×'])
        .map(|size| size.trim().parse::<i64>());
    let sizes: Vec<_> = sizes
        .collect::<Result<_, _>>()
        .map_err(|_| "a shape is whole numbers joined by commas, such as 3,4,5")?;
    Shape::new(sizes).map_err(|error| error.to_string())
}

pub fn parse_finite(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite()).ok_or("give a finite number")
}

pub fn parse_table(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, input)| (name.into(), input.into()))
        .ok_or("a table is given as NAME=INPUT")
}

/// A text file, in UTF-8 or in the encoding that its byte order mark names, with its lines ended by LF.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| exec_datafusion_err!("{}: {error}", path.display()))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(exec_datafusion_err!("{}: it is not UTF-8 text; save it as UTF-8", path.display())),
    }
}

/// The JSON of a labels file, once it is known to be labels.
pub fn read_labels(path: &Path) -> Result<Value> {
    let json = serde_json::from_str(&read_text(path)?)
        .map_err(|error| exec_datafusion_err!("{}: it is not JSON: {error}", path.display()))?;
    kronfusion_core::parse_labels(&json)
        .map_err(|error| exec_datafusion_err!("{}: {error}", path.display()))?;
    Ok(json)
}
