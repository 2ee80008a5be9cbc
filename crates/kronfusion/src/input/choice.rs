//! Finding the column that a user means.

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use datafusion::common::plan_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::Expr;
use datafusion::prelude::ident;
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_arrow::{Hints, Layout};
use kronfusion_core::{Fit, Grams, Part, message};
use kronfusion_udfs::execution::fail;

use super::{Input, Table};

/// A column, or a member of a struct column, that could hold samples or stored statistics.
#[derive(Debug, Clone)]
pub struct Candidate {
    /// The column's name, and then those of the members that lead to the field.
    pub path: Vec<String>,
    /// The field.
    pub field: FieldRef,
}

impl Candidate {
    /// All candidates of a table.
    pub fn all(table: &Table) -> Vec<Self> {
        Self::fields(table.schema().fields(), &[]).into_iter().filter(Self::could_hold).collect()
    }

    /// Every field, looking into the structs that are no tensors, statistics or models themselves.
    fn fields(fields: &Fields, above: &[String]) -> Vec<Self> {
        let of_field = |field: &FieldRef| {
            let own =
                Self { path: [above, std::slice::from_ref(field.name())].concat(), field: field.clone() };
            let members = match field.data_type() {
                DataType::Struct(members) if !own.could_hold() && !Fit::is(field.data_type()) => {
                    Self::fields(members, &own.path)
                }
                _ => Vec::new(),
            };
            [own].into_iter().chain(members)
        };
        fields.iter().flat_map(of_field).collect()
    }

    fn could_hold(&self) -> bool {
        Layout::could_hold(self.field.data_type()) || self.is_statistics()
    }

    /// Whether it holds stored statistics.
    pub fn is_statistics(&self) -> bool {
        Grams::is(self.field.data_type())
    }

    /// Whether it holds bytes, which only their contents can show to be tensors.
    pub fn is_bytes(&self) -> bool {
        !self.field.data_type().is_nested()
    }

    /// The name that `--column` takes.
    pub fn name(&self) -> String {
        self.path.join(".")
    }

    /// Its values.
    pub fn expr(&self) -> Expr {
        self.path[1..].iter().fold(ident(&self.path[0]), |parent, member| get_field(parent, member.as_str()))
    }

    pub(super) fn into_parts(self) -> (Expr, Vec<String>) {
        (self.expr(), self.path[..1].to_vec())
    }
}

/// The field with this name, or else the only one that has it in another letter case.
pub(super) fn named(table: &Table, name: &str) -> Result<Candidate> {
    let fields = Candidate::fields(table.schema().fields(), &[]);
    let exact = fields.iter().filter(|field| field.name() == name).min_by_key(|field| field.path.len());
    match exact
        .or_else(|| fields.iter().filter(|field| field.name().eq_ignore_ascii_case(name)).exactly_one().ok())
    {
        Some(field) => Ok(field.clone()),
        None => plan_err!("{table} has no column \"{name}\"; {}", list_columns(table)),
    }
}

/// The stored name of a top-level column.
pub(super) fn column(table: &Table, name: &str) -> Result<String> {
    match &named(table, name)?.path[..] {
        [column] => Ok(column.clone()),
        _ => plan_err!(
            "\"{name}\" is a member of a struct, and a whole column is needed here; use kronfusion sql"
        ),
    }
}

pub(super) fn list_columns(table: &Table) -> String {
    const SHOWN: usize = 20;
    let schema = table.schema();
    let more = schema.fields().len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    format!(
        "its columns are {}",
        schema.fields().iter().take(SHOWN).map(|field| field.name().clone()).chain(more).join(", ")
    )
}

/// The one column that could be read with the input's hints.
pub(super) fn only_candidate(table: &Table, input: &Input) -> Result<Candidate> {
    let mut candidates = Candidate::all(table);
    candidates.retain(|candidate| !input.keys.contains(&candidate.name()));
    let suits = |candidate: &Candidate| match &input.hints {
        Hints { dtype: Some(_), .. } => candidate.is_bytes(),
        Hints { shape: Some(_), .. } => !candidate.is_bytes(),
        _ => {
            !candidate.is_bytes()
                && !Layout::new(&candidate.field, Hints::default()).is_ok_and(|layout| layout.lacks_shape())
        }
    };
    if candidates.iter().any(suits) {
        candidates.retain(suits);
    }
    match &candidates[..] {
        [only] => Ok(only.clone()),
        [] if table.schema().fields().iter().any(|field| Fit::is(field.data_type())) => {
            plan_err!("{table} holds models, not samples; query it with kronfusion sql")
        }
        [] => {
            let cause = format!("no column of {table} holds tensors");
            let ways = message![cause; "for a column per cell use ", Part::setting("columns"), ", and for a row per cell "];
            fail(
                DataFusionError::Plan,
                ways.and(message![
                    Part::setting("sample"),
                    ", ",
                    Part::setting("modes"),
                    " and ",
                    Part::setting("value")
                ])
                .and(format!("; {}", list_columns(table)).into()),
            )
        }
        several => {
            let names = several.iter().map(Candidate::name).join(", ");
            let cause = format!("several columns of {table} could be the samples: {names}");
            let [one, wide] = ["column", "columns"].map(Part::setting);
            fail(
                DataFusionError::Plan,
                message![cause; "choose one with ", one, ", or stack them with ", wide],
            )
        }
    }
}
