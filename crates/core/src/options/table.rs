//! Every option: its name, its text for the manual and the command line, and how its value is read.

use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Options, PerMode, Sparsity, Tuned, parse_labels};
use crate::{Part, Result, bail, ensure};

/// One option of the estimators.
#[derive(Debug)]
pub struct OptionSpec {
    /// Its name in SQL. The flag has hyphens for its underscores.
    pub name: &'static str,
    /// What stands for its value in a usage line.
    pub value: &'static str,
    /// What applies without it, in words; empty if nothing does.
    pub default: &'static str,
    /// What it does, as a sentence.
    pub help: &'static str,
    pub(super) set: fn(&mut Options, Given<'_>) -> Result<()>,
}

/// A value as a user gave it.
#[derive(Clone, Copy)]
pub(super) struct Given<'a> {
    pub name: &'static str,
    pub value: &'a Value,
}

impl Given<'_> {
    fn read<T: DeserializeOwned>(self, expected: &str, valid: impl Fn(&T) -> bool) -> Result<T> {
        match T::deserialize(self.value).ok().filter(valid) {
            Some(value) => Ok(value),
            None => bail!(Option, [Part::setting(self.name), format!(" is {expected}, not {}", self.value)]),
        }
    }

    fn tuned(self, expected: &str, valid: impl Fn(&f64) -> bool) -> Result<Tuned> {
        if self.value == "auto" {
            Ok(Tuned::Auto)
        } else {
            self.read(&format!("{expected}, or 'auto'"), valid).map(Tuned::Given)
        }
    }
}

pub(crate) static MEAN: OptionSpec = OptionSpec {
    name: "mean",
    value: "MEAN",
    default: "cell, or grand for one sample",
    help: "The mean to subtract: that of each cell, one grand mean, zero, or a list of modes whose indices each \
           get their own",
    set: |options, given| {
        options.mean = Some(match given.value {
            Value::String(text) => text.parse()?,
            Value::Array(modes) => modes.iter().join(",").parse()?,
            mode => mode.to_string().parse()?,
        });
        Ok(())
    },
};

pub(crate) static MISSING: OptionSpec = OptionSpec {
    name: "missing",
    value: "error|drop|em",
    default: "error",
    help: "What to do with a sample that has a missing cell: fail with an error, drop the sample and count it, or use \
           its other cells (em)",
    set: |options, given| {
        given.read("'error', 'drop' or 'em'", |_| true).map(|missing| options.missing = Some(missing))
    },
};

pub(crate) static MISSING_VALUE: OptionSpec = OptionSpec {
    name: "missing_value",
    value: "CODE",
    default: "",
    help: "A code, such as -9999, that stands for a missing cell as a NaN or a null does",
    set: |options, given| {
        given.read("a finite number", |_| true).map(|code| options.missing_value = Some(code))
    },
};

pub(crate) static TAILS: OptionSpec = OptionSpec {
    name: "tails",
    value: "NU|auto",
    default: "Gaussian",
    help: "Fit a t with these degrees of freedom, in which outlying samples count for less; auto estimates them",
    set: |options, given| {
        given.tuned("a number above 0", |&nu| nu > 0.0).map(|tails| options.tails = Some(tails))
    },
};

pub(crate) static TRANSFORM: OptionSpec = OptionSpec {
    name: "transform",
    value: "NAME",
    default: "none, but a sum model standardizes mixed units",
    help: "How to rescale the cells that share a mean: standardize, normal_scores or none",
    set: |options, given| {
        given
            .read("'none', 'standardize' or 'normal_scores'", |_| true)
            .map(|transform| options.transform = Some(transform))
    },
};

pub(crate) static LABELS: OptionSpec = OptionSpec {
    name: "labels",
    value: "FILE",
    default: "those of the column",
    help: "One list of index labels per mode, which replace any that the samples have",
    set: |options, given| parse_labels(given.value).map(|labels| options.labels = Some(labels)),
};

pub(crate) static TOL: OptionSpec = OptionSpec {
    name: "tol",
    value: "T",
    default: "1e-6",
    help: "The largest residual that counts as converged",
    set: |options, given| {
        given.read("a number above 0 and below 1", |&tol| tol > 0.0 && tol < 1.0).map(|tol| options.tol = tol)
    },
};

pub(crate) static MAX_ITERATIONS: OptionSpec = OptionSpec {
    name: "max_iterations",
    value: "N",
    default: "",
    help: "Stop after this many iterations, and return the model even if it has not converged",
    set: |options, given| {
        given.read("a whole number from 1 up", |&n| n > 0).map(|most| options.max_iterations = Some(most))
    },
};

pub(crate) static SHRINKAGE: OptionSpec = OptionSpec {
    name: "shrinkage",
    value: "A|auto",
    default: "0",
    help: "The weight α, from 0 to 1, of the cell variances in the scatter (1 − α) C + α diag(C); auto chooses it by \
           cross-validation",
    set: |options, given| {
        given
            .tuned("a number from 0 to 1", |a| (0.0..=1.0).contains(a))
            .map(|weight| options.shrinkage = weight)
    },
};

pub(crate) static UPDATES: OptionSpec = OptionSpec {
    name: "updates",
    value: "cyclic|greedy",
    default: "",
    help: "Follow a published flip-flop algorithm step for step from the identity, taking the modes in cyclic or \
           in greedy order",
    set: |options, given| {
        given.read("'cyclic' or 'greedy'", |_| true).map(|order| options.updates = Some(order))
    },
};

pub(crate) static PENALTY: OptionSpec = OptionSpec {
    name: "penalty",
    value: "count|lasso|scad|mcp",
    default: "count, or lasso with rho",
    help: "What edges are charged for: their count, which leaves them unshrunk, or their sizes under the lasso, SCAD \
           or MCP",
    set: |options, given| {
        given
            .read("'count', 'lasso', 'scad' or 'mcp'", |_| true)
            .map(|penalty| options.penalty = Some(penalty))
    },
};

pub(crate) static RHO: OptionSpec = OptionSpec {
    name: "rho",
    value: "R,…",
    default: "",
    help: "The size of a lasso, SCAD or MCP penalty, or one for each mode",
    set: |options, given| {
        let valid = |rho: &PerMode<f64>| rho.values().iter().all(|&rho| rho >= 0.0);
        options.set_sparsity(Sparsity::Rho(
            given.read("a finite number from 0 up, or a list of one per mode", valid)?,
        ))
    },
};

pub(crate) static EDGES: OptionSpec = OptionSpec {
    name: "edges",
    value: "K,…",
    default: "chosen by BIC",
    help: "How many edges each mode should have, or one count for each mode",
    set: |options, given| {
        let edges = given.read("a whole number from 0 up, or a list of one per mode", |_| true)?;
        options.set_sparsity(Sparsity::Edges(edges))
    },
};

impl Options {
    fn set_sparsity(&mut self, sparsity: Sparsity) -> Result<()> {
        let (rho, edges) = (Part::setting(RHO.name), Part::setting(EDGES.name));
        ensure!(self.sparsity == Sparsity::Chosen, Option, ["give ", rho, " or ", edges, ", not both"]);
        self.sparsity = sparsity;
        Ok(())
    }
}
