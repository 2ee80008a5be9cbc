//! How messages spell settings on the command line.

use itertools::Itertools;
use kronfusion::frontend::JOB_SETTINGS;
use kronfusion_core::{Plain, Wording};
use serde_json::Value;

use crate::options::hyphenated;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Words {
    Flags,
    Sql,
}

impl Wording for Words {
    fn setting(&self, name: &str, value: Option<&Value>) -> String {
        if *self == Self::Sql && !JOB_SETTINGS.contains(&name) {
            return Plain.setting(name, value);
        }
        let flag = format!("--{}", hyphenated(name));
        match value {
            None | Some(Value::Bool(true)) => flag,
            Some(Value::String(text)) => format!("{flag} {text}"),
            Some(Value::Array(values)) => format!("{flag} {}", values.iter().join(",")),
            Some(value) => format!("{flag} {value}"),
        }
    }

    fn estimator(&self, name: &str) -> String {
        if *self == Self::Sql { name.into() } else { format!("--method {}", hyphenated(name)) }
    }
}
