//! How messages spell settings in Python.

use itertools::Itertools;
use kronfusion_core::Wording;
use serde_json::Value;

#[derive(Debug)]
pub struct Keywords;

impl Wording for Keywords {
    fn first(&self) -> usize {
        0
    }

    fn setting(&self, name: &str, value: Option<&Value>) -> String {
        let name = if name == "edges" { "n_edges" } else { name };
        let mode =
            |mode: &Value| mode.as_i64().map_or_else(|| mode.to_string(), |mode| (mode - 1).to_string());
        match value {
            None => name.into(),
            Some(Value::Bool(true)) => format!("{name}=True"),
            Some(Value::Array(modes)) if name == "mean" => {
                format!("{name}=[{}]", modes.iter().map(mode).join(", "))
            }
            Some(value) => format!("{name}={value}"),
        }
    }
}

/// The words of `kronfusion.sql`, where only the settings of the job are keywords.
#[derive(Debug)]
pub struct Sql;

impl Wording for Sql {
    fn setting(&self, name: &str, value: Option<&Value>) -> String {
        let words: &dyn Wording = if kronfusion::frontend::JOB_SETTINGS.contains(&name) {
            &Keywords
        } else {
            &kronfusion_core::Plain
        };
        words.setting(name, value)
    }
}
