//! The options of the estimators, defined and validated once for every interface.

use std::fmt;

use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Centring, Error, Labels, Result, Shape, ensure};

/// What an aggregate computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Method {
    /// Mode Grams.
    Grams,
    /// Mode Grams after whitening by a product model.
    PartialTraces,
    /// The maximum-likelihood product model.
    FlipFlop,
    /// The sparse Kronecker-sum model.
    TeraLasso,
    /// The sparse Kronecker-sum model at each of a series of penalties.
    TeraLassoPath,
    /// A sparse product model from the mode Grams.
    Gemini,
    /// A sparse product model that whitens the other modes.
    Tlasso,
}

impl Method {
    /// The name of the SQL function.
    pub fn name(self) -> &'static str {
        match self {
            Self::Grams => "tensor_grams",
            Self::PartialTraces => "partial_traces",
            Self::FlipFlop => "flip_flop",
            Self::TeraLasso => "teralasso",
            Self::TeraLassoPath => "teralasso_path",
            Self::Gemini => "gemini",
            Self::Tlasso => "tlasso",
        }
    }

    /// The options that the method takes.
    pub fn options(self) -> Vec<&'static str> {
        let own: &[&str] = match self {
            Self::Grams | Self::PartialTraces => &[],
            Self::FlipFlop => &["shrinkage", "updates", "tol", "max_iterations"],
            Self::TeraLasso | Self::Gemini | Self::Tlasso => &["rho", "edges", "tol", "max_iterations"],
            Self::TeraLassoPath => &["tol"],
        };
        [own, &["mean", "missing", "labels"]].concat()
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What to do with a sample that has a NaN or a null cell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Missing {
    /// Fail the job.
    #[default]
    Error,
    /// Skip the sample and count it.
    Drop,
}

/// The flip-flop algorithms of Franks, Oliveira, Ramachandran and Walter, step for step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Updates {
    /// Algorithm 1: each mode in turn.
    Cyclic,
    /// Algorithm 2: the mode whose gradient is largest.
    Greedy,
}

/// One value for all modes, or one for each.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum PerMode<T> {
    /// The same for every mode.
    All(T),
    /// One for each mode, or a list of one for all.
    Each(Vec<T>),
}

impl<T: Copy> PerMode<T> {
    fn values(&self) -> &[T] {
        match self {
            Self::All(value) => std::slice::from_ref(value),
            Self::Each(values) => values,
        }
    }

    pub(crate) fn expand(&self, name: &str, shape: &Shape) -> Result<Vec<T>> {
        let (values, order) = (self.values(), shape.order());
        ensure!(
            values.len() == 1 || values.len() == order,
            Option,
            "{name} has {} values, but shape {shape} has {order} modes; give one value, or one per mode",
            values.len()
        );
        Ok(values.iter().copied().cycle().take(order).collect())
    }
}

/// How the penalty of a sparse model is set.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Penalty {
    /// The best on a path, by the BIC of the model refitted on its edges.
    #[default]
    Chosen,
    /// As given.
    Rho(PerMode<f64>),
    /// Whatever gives about this many edges.
    Edges(PerMode<usize>),
}

/// Options that are known to be valid. Build them with [`Options::parse`], or take the defaults.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// The mean to subtract; `None` for [`Centring::default_for`].
    pub mean: Option<Centring>,
    /// What to do with incomplete samples.
    pub missing: Missing,
    /// Labels for the indices, which replace any that the input has.
    pub labels: Option<Labels>,
    /// The largest residual that counts as converged.
    pub tol: f64,
    /// Stop after this many iterations, and return the iterate even if it has not converged.
    pub max_iterations: Option<usize>,
    /// The weight α of diag(C) in the scatter (1 − α) C + α diag(C).
    pub shrinkage: f64,
    /// A published flip-flop variant, in place of the accelerated one.
    pub updates: Option<Updates>,
    /// The penalty of a sparse model.
    pub penalty: Penalty,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            mean: None,
            missing: Missing::Error,
            labels: None,
            tol: 1e-6,
            max_iterations: None,
            shrinkage: 0.0,
            updates: None,
            penalty: Penalty::Chosen,
        }
    }
}

impl Options {
    /// Reads options as users name them, with modes counted from 1. A null value stands for the default.
    pub fn parse(method: Method, given: &Map<String, Value>) -> Result<Self> {
        let (valid, mut options) = (method.options(), Self::default());
        for (name, value) in given {
            let name = name.to_ascii_lowercase();
            ensure!(
                valid.contains(&name.as_str()),
                Option,
                "{method} has no option '{name}'; the valid options are {}",
                valid.join(", ")
            );
            if !value.is_null() {
                options.set(Given { name: &name, value })?;
            }
        }
        Ok(options)
    }

    fn set(&mut self, given: Given<'_>) -> Result<()> {
        match given.name {
            "mean" => {
                self.mean = Some(match given.value {
                    Value::String(text) => text.parse()?,
                    Value::Array(modes) => modes.iter().join(",").parse()?,
                    mode => mode.to_string().parse()?,
                });
            }
            "missing" => self.missing = given.read("'error' or 'drop'", |_| true)?,
            "labels" => self.labels = Some(parse_labels(given.value)?),
            "tol" => self.tol = given.read("a number above 0 and below 1", |&tol| tol > 0.0 && tol < 1.0)?,
            "max_iterations" => {
                self.max_iterations = Some(given.read("a whole number from 1 up", |&n| n > 0)?)
            }
            "shrinkage" => {
                self.shrinkage = given.read("a number from 0 to 1", |a| (0.0..=1.0).contains(a))?
            }
            "updates" => self.updates = Some(given.read("'cyclic' or 'greedy'", |_| true)?),
            _ => {
                ensure!(self.penalty == Penalty::Chosen, Option, "give rho or edges, not both");
                self.penalty = if given.name == "rho" {
                    let valid = |rho: &PerMode<f64>| rho.values().iter().all(|&rho| rho >= 0.0);
                    Penalty::Rho(given.read("a finite number from 0 up, or a list of one per mode", valid)?)
                } else {
                    Penalty::Edges(
                        given.read("a whole number from 0 up, or a list of one per mode", |_| true)?,
                    )
                };
            }
        }
        Ok(())
    }

    /// Fails if the options do not suit samples of this shape.
    pub fn check(&self, shape: &Shape) -> Result<()> {
        self.mean.iter().try_for_each(|mean| mean.check(shape))?;
        crate::Axes::from(shape.clone()).with_labels(self.labels.clone())?;
        match &self.penalty {
            Penalty::Chosen => Ok(()),
            Penalty::Rho(rho) => rho.expand("rho", shape).map(drop),
            Penalty::Edges(edges) => edges.expand("edges", shape).map(drop),
        }
    }
}

#[derive(Clone, Copy)]
struct Given<'a> {
    name: &'a str,
    value: &'a Value,
}

impl Given<'_> {
    fn read<T: DeserializeOwned>(self, expected: &str, valid: impl Fn(&T) -> bool) -> Result<T> {
        let error = || Error::Option(format!("{} is {expected}, not {}", self.name, self.value));
        T::deserialize(self.value).ok().filter(valid).ok_or_else(error)
    }
}

/// Reads one list of labels per mode. Numbers are taken as their text, and null as an empty list.
pub fn parse_labels(value: &Value) -> Result<Labels> {
    let label = |label: &Value| match label {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    };
    let mode = |labels: &Value| {
        if labels.is_null() { Some(Vec::new()) } else { labels.as_array()?.iter().map(label).collect() }
    };
    value.as_array().and_then(|modes| modes.iter().map(mode).collect()).ok_or_else(|| {
        Error::Option(
            r#"labels is one list of labels per mode, such as [["Cz", "Pz"], ["early", "late"]]"#.into(),
        )
    })
}
