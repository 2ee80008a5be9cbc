//! What is said to a user, kept as data so that each front end can put it in its own words.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A cause and its cure. Errors, the `problem` of a group and the notes of a fit are all made of these.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// What is wrong, and where.
    pub cause: Vec<Part>,
    /// What to do about it. It may be empty.
    pub cure: Vec<Part>,
}

/// A part of a [`Message`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// Words that are the same in every front end.
    Text(String),
    /// A mode, and perhaps some of its indices.
    Place(Place),
    /// A cell: the index in each mode.
    Cell(Vec<Index>),
    /// An option of an estimator or a setting of a job, by its name in SQL, and the value to give it.
    Setting(String, Option<Value>),
    /// An estimator, by its name in SQL.
    Estimator(String),
}

/// A mode, counted from 0, and some of its indices.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The mode.
    pub mode: usize,
    /// Its name.
    pub name: Option<String>,
    /// The indices, if the whole mode is not meant.
    pub indices: Vec<Index>,
}

/// An index, counted from 0, and its label.
pub type Index = (usize, Option<String>);

/// How a front end spells what its users type.
pub trait Wording: fmt::Debug + Send + Sync {
    /// The number of the first mode and of the first index.
    fn first(&self) -> usize {
        1
    }

    /// A setting, with a value if one is suggested. Modes in the value count from 1.
    fn setting(&self, name: &str, value: Option<&Value>) -> String;

    /// An estimator.
    fn estimator(&self, name: &str) -> String {
        name.into()
    }
}

/// The words of SQL and of Rust, such as `missing: 'drop'`.
#[derive(Debug, Clone, Copy)]
pub struct Plain;

impl Wording for Plain {
    fn setting(&self, name: &str, value: Option<&Value>) -> String {
        match value {
            None => name.into(),
            Some(Value::String(text)) => format!("{name}: '{text}'"),
            Some(value) => format!("{name}: {value}"),
        }
    }
}

/// A [`Message`] whose cause is these parts, each a string or a [`Part`]. A cure may follow after a semicolon.
#[macro_export]
macro_rules! message {
    ($($cause:expr),+ $(; $($cure:expr),+)? $(,)?) => {
        $crate::Message {
            cause: vec![$($crate::Part::from($cause)),+],
            cure: vec![$($($crate::Part::from($cure)),+)?],
        }
    };
}

impl Part {
    /// A setting, by its name alone.
    pub fn setting(name: &str) -> Self {
        Self::Setting(name.into(), None)
    }

    /// A setting with a value.
    pub fn set(name: &str, value: impl Into<Value>) -> Self {
        Self::Setting(name.into(), Some(value.into()))
    }

    /// The part in the words of a front end.
    pub fn worded(&self, wording: &dyn Wording) -> String {
        /// More indices than this would bury the cure.
        const SHOWN: usize = 8;
        let labelled = |noun: &str, number: usize, label: &Option<String>| {
            let label = label.as_ref().map(|label| format!(" ({label})")).unwrap_or_default();
            format!("{noun} {}{label}", number + wording.first())
        };
        match self {
            Self::Text(text) => text.clone(),
            Self::Place(Place { mode, name, indices }) => {
                let shown = indices.iter().take(SHOWN).map(|(index, label)| labelled("index", *index, label));
                let text = [labelled("mode", *mode, name)].into_iter().chain(shown).join(", ");
                match indices.len().saturating_sub(SHOWN) {
                    0 => text,
                    more => format!("{text} and {more} more"),
                }
            }
            Self::Cell(indices) => {
                let label = |(index, label): &Index| {
                    label.clone().unwrap_or_else(|| (index + wording.first()).to_string())
                };
                format!("[{}]", indices.iter().map(label).format(", "))
            }
            Self::Setting(name, value) => wording.setting(name, value.as_ref()),
            Self::Estimator(name) => wording.estimator(name),
        }
    }
}

impl<T: Into<String>> From<T> for Part {
    fn from(text: T) -> Self {
        Self::Text(text.into())
    }
}

impl Message {
    /// The message in the words of a front end.
    pub fn worded(&self, wording: &dyn Wording) -> String {
        let words = |parts: &Vec<Part>| parts.iter().map(|part| part.worded(wording)).join("");
        [&self.cause, &self.cure].into_iter().filter(|parts| !parts.is_empty()).map(words).join("; ")
    }

    /// The same message after some words that say where it applies.
    pub fn after(mut self, place: impl Into<Part>) -> Self {
        self.cause.insert(0, place.into());
        self
    }

    /// The same message with more words at the end of its cure.
    pub fn or(mut self, cure: Self) -> Self {
        self.cure.extend(cure.cause);
        self
    }

    /// This message followed by another. Once the cure has begun, all that follows is part of it.
    pub fn and(mut self, more: Self) -> Self {
        if self.cure.is_empty() { &mut self.cause } else { &mut self.cure }.extend(more.cause);
        self.cure.extend(more.cure);
        self
    }
}

impl<T: Into<String>> From<T> for Message {
    fn from(text: T) -> Self {
        message![text.into()]
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.worded(&Plain))
    }
}
