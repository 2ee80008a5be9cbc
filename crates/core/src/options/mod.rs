//! The options of the estimators, defined and validated once for every interface.

pub(crate) mod table;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value};
pub use table::OptionSpec;

use crate::{Axes, Centring, Error, Labels, Part, Result, Shape, bail, ensure};

/// What to do with a sample that has a NaN or a null cell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Missing {
    /// Fail the job.
    #[default]
    Error,
    /// Skip the sample and count it.
    Drop,
    /// Use its observed cells, by expectation-maximisation.
    Em,
}

/// A number that an option gives, or leaves to the samples.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Tuned {
    Given(f64),
    Auto,
}

/// Which [`Transform`](crate::Transform) to fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Transforming {
    None,
    Standardize,
    NormalScores,
}

/// The flip-flop algorithms of Franks, Oliveira, Ramachandran and Walter, step for step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Updates {
    /// Algorithm 1: each mode in turn.
    Cyclic,
    /// Algorithm 2: the mode whose gradient is largest.
    Greedy,
}

/// One value for all modes, or one for each.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(untagged)]
pub(crate) enum PerMode<T> {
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
            [
                Part::setting(name), format!(" has {} values, but shape {shape} has {order} modes", values.len());
                "give one value, or one per mode"
            ]
        );
        Ok(values.iter().copied().cycle().take(order).collect())
    }
}

/// What a sparse estimator charges for its edges.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Penalty {
    /// A price for each edge, whatever its size. The model is the maximum-likelihood one on its graph.
    Count,
    /// The sum of their sizes, which shrinks them all.
    Lasso,
    /// The smoothly clipped absolute deviation, which leaves large edges unshrunk.
    Scad,
    /// The minimax concave penalty, which does the same.
    Mcp,
}

impl Penalty {
    /// Its name as an option and in a stored model.
    pub fn name(self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::Lasso => "lasso",
            Self::Scad => "scad",
            Self::Mcp => "mcp",
        }
    }

    /// The penalty with this name.
    pub fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

/// How sparse a model is to be.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum Sparsity {
    /// As BIC chooses.
    #[default]
    Chosen,
    /// As given.
    Rho(PerMode<f64>),
    /// This many edges: exactly if they are counted, and otherwise about.
    Edges(PerMode<usize>),
}

/// Options that are known to be valid. Build them with [`Options::parse`], or take the defaults.
#[derive(Debug, Clone, PartialEq)]
pub struct Options {
    /// The mean to subtract; `None` for [`Centring::default_for`].
    pub(crate) mean: Option<Centring>,
    /// What to do with incomplete samples, if that was said.
    pub(crate) missing: Option<Missing>,
    /// A code that stands for a missing cell.
    pub(crate) missing_value: Option<f64>,
    /// The degrees of freedom of a t; `None` for a Gaussian.
    pub(crate) tails: Option<Tuned>,
    /// The transform, if one was named.
    pub(crate) transform: Option<Transforming>,
    /// Labels for the indices, which replace any that the input has.
    pub(crate) labels: Option<Labels>,
    /// The largest residual that counts as converged.
    pub(crate) tol: f64,
    /// Stop after this many iterations, and return the iterate even if it has not converged.
    pub(crate) max_iterations: Option<usize>,
    /// The weight α of diag(C) in the scatter (1 − α) C + α diag(C).
    pub(crate) shrinkage: Tuned,
    /// A published flip-flop variant, in place of the accelerated one.
    pub(crate) updates: Option<Updates>,
    /// How sparse a model is to be.
    pub(crate) sparsity: Sparsity,
    /// The penalty, if one was named.
    pub(crate) penalty: Option<Penalty>,
    /// The share of each mode's fibres that count in the choice of a graph. It is measured, and no option sets it.
    pub(crate) worth: Option<Vec<f64>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            mean: None,
            missing: None,
            missing_value: None,
            tails: None,
            transform: None,
            labels: None,
            tol: 1e-6,
            max_iterations: None,
            shrinkage: Tuned::Given(0.0),
            updates: None,
            sparsity: Sparsity::Chosen,
            penalty: None,
            worth: None,
        }
    }
}

impl Options {
    /// Reads the options of a `function` that takes those in `specs`.
    pub(crate) fn of(function: &str, specs: &[&OptionSpec], given: &Map<String, Value>) -> Result<Self> {
        let mut options = Self::default();
        for (name, value) in given {
            let Some(spec) = specs.iter().find(|spec| spec.name.eq_ignore_ascii_case(name)) else {
                let valid = specs.iter().map(|spec| spec.name).join(", ");
                bail!(
                    Option,
                    [format!("{function} has no option '{name}'"); format!("the valid options are {valid}")]
                );
            };
            if !value.is_null() {
                (spec.set)(&mut options, table::Given { name: spec.name, value })?;
            }
        }
        ensure!(
            options.penalty() != Penalty::Count || !matches!(options.sparsity, Sparsity::Rho(_)),
            Option,
            [Part::set("penalty", "count"), " has no ", Part::setting("rho"); "leave one out, or ask for ", Part::setting("edges")]
        );
        ensure!(
            options.updates.is_none() || !options.needs_expectations() && options.shrinkage != Tuned::Auto,
            Option,
            [
                Part::setting("updates"), " follows a published algorithm, which has no gaps, tails or choice of shrinkage";
                "leave it out"
            ]
        );
        Ok(options)
    }

    /// Whether the statistics of the samples may depend on the model.
    pub(crate) fn needs_expectations(&self) -> bool {
        self.missing == Some(Missing::Em) || self.tails.is_some()
    }

    /// Whether the first pass must be a survey of the cells.
    pub(crate) fn needs_survey(&self) -> bool {
        self.needs_expectations() || self.transform.is_some_and(|transform| transform != Transforming::None)
    }

    /// The options of a function that applies a model to samples.
    pub const OF_SCORES: &[&OptionSpec] = &[&table::MISSING, &table::MISSING_VALUE, &table::LABELS];

    /// Reads those.
    pub fn of_scores(given: &Map<String, Value>) -> Result<Self> {
        Self::of("a score", Self::OF_SCORES, given)
    }

    /// The penalty that was named, or else the lasso for a given `rho`, and otherwise the count.
    pub(crate) fn penalty(&self) -> Penalty {
        self.penalty.unwrap_or(if matches!(self.sparsity, Sparsity::Rho(_)) {
            Penalty::Lasso
        } else {
            Penalty::Count
        })
    }

    /// Whether BIC chooses the graph under the count penalty, as it does by default.
    pub(crate) fn chooses_by_count(&self) -> bool {
        self.penalty() == Penalty::Count && self.sparsity == Sparsity::Chosen
    }

    /// The same without a limit on iterations.
    pub(crate) fn unlimited(&self) -> Self {
        Self { max_iterations: None, ..self.clone() }
    }

    /// The same with a tolerance no tighter than this, and no limit.
    pub(crate) fn roughly(&self, tol: f64) -> Self {
        Self { tol: self.tol.max(tol), ..self.unlimited() }
    }

    /// The mean that was asked for.
    pub fn mean(&self) -> Option<&Centring> {
        self.mean.as_ref()
    }

    /// What to do with incomplete samples.
    pub fn missing(&self) -> Missing {
        self.missing.unwrap_or_default()
    }

    /// The same when they are scored under a model, which says so itself if it was fitted with gaps.
    pub fn missing_under(&self, model_takes_gaps: bool) -> Missing {
        self.missing.unwrap_or(if model_takes_gaps { Missing::Em } else { Missing::Error })
    }

    /// The code that stands for a missing cell.
    pub fn missing_value(&self) -> Option<f64> {
        self.missing_value
    }

    /// The axes of some samples, with the labels that were given.
    pub fn label(&self, axes: &Axes) -> Result<Axes> {
        axes.clone().with_labels(self.labels.clone())
    }

    /// Fails if the options do not suit samples of this shape.
    pub(crate) fn check(&self, shape: &Shape) -> Result<()> {
        self.mean.iter().try_for_each(|mean| mean.check(shape))?;
        self.label(&shape.clone().into())?;
        match &self.sparsity {
            Sparsity::Chosen => Ok(()),
            Sparsity::Rho(rho) => rho.expand("rho", shape).map(drop),
            Sparsity::Edges(edges) => edges.expand("edges", shape).map(drop),
        }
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
