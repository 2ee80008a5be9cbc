//! The estimators, one a file, and the table that lists them.
//!
//! The SQL aggregates, the flags of the command line and the SQL reference are all made from this table.

mod compare_models;
mod errors;
mod estimation;
mod fitting;
pub(crate) mod flip_flop;
pub(crate) mod gemini;
mod partial_traces;
mod survey;
mod sylvester;
mod tensor_grams;
pub(crate) mod teralasso;
pub(crate) mod teralasso_path;
mod tests;
pub(crate) mod tlasso;

use std::fmt;
use std::pin::Pin;

pub use estimation::{Estimate, Estimation, Outcome, Step};
use fitting::Fitting;
use itertools::Itertools;
use serde_json::{Map, Value};

use crate::options::OptionSpec;
use crate::{Fit, Kind, Missing, Model, Options, Part, Result, Shape};

macro_rules! table {
    ($($(#[$doc:meta])* $variant:ident: $entry:path,)+) => {
        /// One of the estimators.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Method { $($(#[$doc])* $variant,)+ }

        impl Method {
            /// All of them, in the order of the manual.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its entry in the table.
            pub fn estimator(self) -> &'static Estimator {
                match self { $(Self::$variant => &$entry,)+ }
            }
        }
    };
}

table! {
    /// Mode Grams.
    Grams: tensor_grams::ESTIMATOR,
    /// Mode Grams after whitening by a product model.
    PartialTraces: partial_traces::ESTIMATOR,
    /// The maximum-likelihood product model.
    FlipFlop: flip_flop::ESTIMATOR,
    /// The sparse Kronecker-sum model.
    TeraLasso: teralasso::ESTIMATOR,
    /// The sparse Kronecker-sum model at each of a series of penalties.
    TeraLassoPath: teralasso_path::ESTIMATOR,
    /// A sparse product model from the mode Grams.
    Gemini: gemini::ESTIMATOR,
    /// A sparse product model that whitens the other modes.
    Tlasso: tlasso::ESTIMATOR,
    /// The sparse model whose precision is a squared Kronecker sum.
    Sylvester: sylvester::ESTIMATOR,
    /// A test of every edge.
    EdgeTests: tests::EDGES,
    /// A test of every edge's difference between two groups.
    EdgeDifferences: tests::DIFFERENCES,
    /// A test of the product model.
    Separability: tests::SEPARABILITY,
    /// The model and both its tests.
    AllTests: tests::ALL,
    /// The same for two groups.
    AllDifferences: tests::ALL_DIFFERENCES,
    /// The held-out likelihood of each estimator.
    CompareModels: compare_models::ESTIMATOR,
}

/// All that there is to know about one estimator.
#[derive(Debug)]
pub struct Estimator {
    /// The name of its SQL function.
    pub name: &'static str,
    /// What it gives, in a few words.
    pub summary: &'static str,
    /// The rest of its reference text.
    pub description: &'static str,
    /// A query that calls it.
    pub example: &'static str,
    /// The options that it takes.
    pub options: &'static [&'static OptionSpec],
    /// The keys that it takes after its samples.
    pub keys: Keys,
    /// The model that it takes after those.
    pub model: ModelArgument,
    /// What its first pass gathers.
    pub reads: Reads,
    /// The memory that it cannot do without, for samples of a shape.
    pub(crate) bytes: fn(&Shape) -> usize,
    pub(crate) steps: Steps,
}

/// The keys that an estimator takes with each sample.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    /// None.
    None,
    /// That of its unit, or none.
    Unit,
    /// That of its group, and then that of its unit or none.
    GroupAndUnit,
}

/// The model that an estimator takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelArgument {
    /// Nothing.
    None,
    /// A product model to whiten by.
    Whitening,
    /// A product model to start from, or none.
    Start,
}

/// What the first pass of an estimator gathers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reads {
    /// The mode Grams, which are all that it needs.
    Grams,
    /// The samples, or what memory allows of them. It may then ask for more passes.
    Samples,
    /// The same, without summing up those that it could keep.
    Survey,
}

/// What an estimator returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Returns {
    /// [`Grams`](crate::Grams).
    Statistics,
    /// A [`Fit`] of this kind.
    Model(Kind),
    /// A [`Fit`] for each of a series of penalties.
    Path,
    /// [`Tests`](crate::Tests), of which only this part is wanted.
    Tests(Tested),
    /// A [`Prediction`](crate::Prediction) for each estimator.
    Predictions,
}

/// What is tested.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tested {
    /// Each partial correlation.
    Edges,
    /// Each one's difference between two groups.
    Differences,
    /// The product model.
    Separability,
    /// The model and the edges.
    All,
    /// The model and the differences.
    AllDifferences,
}

type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// What an estimator does with its first pass.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Steps {
    /// Nothing: the Grams are the result.
    Statistics,
    /// Finds a model of this kind, and its residual.
    Model(Kind, fn(&mut Fitting) -> Pending<'_, (Model, f64)>),
    Path(Kind, fn(&mut Fitting) -> Result<Vec<Fit>>),
    Other(Returns, fn(&mut Fitting) -> Pending<'_, Outcome>),
}

impl Estimator {
    /// What it returns.
    pub fn returns(&self) -> Returns {
        match self.steps {
            Steps::Statistics => Returns::Statistics,
            Steps::Model(kind, _) => Returns::Model(kind),
            Steps::Path(..) => Returns::Path,
            Steps::Other(returns, _) => returns,
        }
    }

    /// Whether stored statistics can stand for the samples.
    pub fn takes_statistics(&self) -> bool {
        self.reads == Reads::Grams && self.model == ModelArgument::None
    }

    /// Whether it may ask for more passes than one, with some options or other.
    pub fn may_rescan(&self) -> bool {
        self.reads != Reads::Grams || self.options.iter().any(|option| option.name == "transform")
    }

    /// How it is called in SQL.
    pub fn syntax(&self) -> String {
        let model = match self.model {
            ModelArgument::None => "",
            ModelArgument::Whitening => ", model",
            ModelArgument::Start => " [, start]",
        };
        let keys = match self.keys {
            Keys::None => "",
            Keys::Unit => " [, unit]",
            Keys::GroupAndUnit => ", group [, unit]",
        };
        format!(
            "{}(x{}{keys}{model} [, options])",
            self.name,
            if self.takes_statistics() { " or grams" } else { "" }
        )
    }
}

impl Method {
    /// The name of the SQL function.
    pub fn name(self) -> &'static str {
        self.estimator().name
    }

    /// The estimator with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|method| method.name() == name)
    }

    /// Those that give one model.
    pub fn fitting() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|method| matches!(method.estimator().returns(), Returns::Model(_)))
    }

    /// The names of the options that it takes.
    pub fn options(self) -> Vec<&'static str> {
        self.estimator().options.iter().map(|option| option.name).collect()
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Options {
    /// Reads options as users name them, with modes counted from 1. A null value stands for the default.
    pub fn parse(method: Method, given: &Map<String, Value>) -> Result<Self> {
        let own = method.estimator().options;
        for name in
            given.keys().filter(|name| !own.iter().any(|option| option.name.eq_ignore_ascii_case(name)))
        {
            let others = Method::fitting().filter(|other| other.options().contains(&name.as_str()));
            let others = others.map(|other| Part::Estimator(other.name().into())).collect_vec();
            if !others.is_empty() {
                let mut message = crate::message![
                    Part::Estimator(method.name().into()), " has no option '", Part::setting(name), "'";
                    format!("the valid options are {}, and that one is for ", method.options().join(", "))
                ];
                message.cure.extend(Itertools::intersperse(others.into_iter(), ", ".into()));
                return Err(crate::Error::Option(message));
            }
        }
        let options = Self::of(method.name(), own, given)?;
        if options.missing == Some(Missing::Em) && !method.options().contains(&"tails") {
            let others = Method::fitting().filter(|other| other.options().contains(&"tails"));
            let mut message = crate::message![
                Part::Estimator(method.name().into()), " has no likelihood to fill gaps by, so it cannot take ", Part::set("missing", "em");
                "use ", Part::set("missing", "drop"), ", or "
            ];
            message.cure.extend(Itertools::intersperse(
                others.map(|other| Part::Estimator(other.name().into())),
                ", ".into(),
            ));
            return Err(crate::Error::Option(message));
        }
        Ok(options)
    }
}
