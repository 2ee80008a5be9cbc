//! How each front end spells the settings that a message names.

use std::sync::Arc;

use datafusion::prelude::SessionConfig;
use itertools::Itertools;
use kronfusion_core::{Plain, Wording};
use kronfusion_udfs::execution::FrontEnd;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The settings that messages name and that SQL has no words for.
const JOB_SETTINGS: [&str; 4] = ["memory_limit", "overwrite", "anonymous", "tls_ca"];

/// A way to give a setting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Spelling {
    /// `missing: 'drop'`
    #[default]
    Sql,
    /// `--missing drop`
    Flags,
    /// `missing="drop"`, with modes counted from 0.
    Keywords,
}

/// The words of a front end. They are data, so that a worker can word a result as its driver would.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Words {
    /// For the settings of the job.
    pub job: Spelling,
    /// For estimators, their options and the layout of the input.
    pub query: Spelling,
}

/// A name of SQL as the command line has it.
pub fn hyphenated(name: &str) -> String {
    name.replace('_', "-")
}

impl Words {
    /// Those of `fit` and the commands like it.
    pub const FLAGS: Self = Self { job: Spelling::Flags, query: Spelling::Flags };
    /// Those of Python's estimators.
    pub const KEYWORDS: Self = Self { job: Spelling::Keywords, query: Spelling::Keywords };

    /// The words of the same front end when it runs SQL.
    pub const fn in_sql(self) -> Self {
        Self { query: Spelling::Sql, ..self }
    }

    /// Makes these the words of a session.
    pub fn add_to(self, config: &mut SessionConfig) {
        config.set_extension(Arc::new(self));
        config.set_extension(Arc::new(FrontEnd(Arc::new(self))));
    }
}

impl Wording for Words {
    fn first(&self) -> usize {
        usize::from(self.query != Spelling::Keywords)
    }

    fn setting(&self, name: &str, value: Option<&Value>) -> String {
        match if JOB_SETTINGS.contains(&name) { self.job } else { self.query } {
            Spelling::Sql => Plain.setting(name, value),
            Spelling::Flags => flag(name, value),
            Spelling::Keywords => keyword(name, value),
        }
    }

    fn estimator(&self, name: &str) -> String {
        match (self.query, name) {
            (Spelling::Flags, "compare_models") => "kronfusion compare".into(),
            (Spelling::Flags, "all_tests" | "all_differences") => "kronfusion test".into(),
            (Spelling::Flags, _) => format!("--method {}", hyphenated(name)),
            _ => name.into(),
        }
    }
}

fn flag(name: &str, value: Option<&Value>) -> String {
    let flag = format!("--{}", hyphenated(name));
    match value {
        None | Some(Value::Bool(true)) => flag,
        Some(Value::String(text)) => format!("{flag} {text}"),
        Some(Value::Array(values)) => format!("{flag} {}", values.iter().join(",")),
        Some(value) => format!("{flag} {value}"),
    }
}

fn keyword(name: &str, value: Option<&Value>) -> String {
    let name = if name == "edges" { "n_edges" } else { name };
    let mode = |mode: &Value| mode.as_i64().map_or_else(|| mode.to_string(), |mode| (mode - 1).to_string());
    match value {
        None => name.into(),
        Some(Value::Bool(true)) => format!("{name}=True"),
        Some(Value::Array(modes)) if name == "mean" => {
            format!("{name}=[{}]", modes.iter().map(mode).join(", "))
        }
        Some(value) => format!("{name}={value}"),
    }
}
