//! Lists of edges, and the results of tests and of comparisons.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use itertools::{Itertools, izip};
use kronfusion_core::{
    Axes, Edge, Fit, HeldOut, PairTest, Pairs, Prediction, Separability, Shape, Tested, Tests, ensure,
};

use super::{Column, Members, Record, Stored};
use crate::{Error, Result};

fn errors_from(are_measured: bool) -> Option<String> {
    Some(if are_measured { "units" } else { "model" }.into())
}

fn estimate_name(are_differences: bool) -> &'static str {
    if are_differences { "difference" } else { "partial_correlation" }
}

impl<T> Members<'_, T> {
    /// The members that say which two indices of which mode a row is of.
    fn pair(self, pair: impl Fn(&T) -> (&Axes, [usize; 3])) -> Self {
        let (number, label) = (
            |row: &T, at: usize| Some(pair(row).1[at] as i64 + 1),
            |(axes, numbers): (&Axes, [usize; 3]), at: usize| Some(axes.label(numbers[0], numbers[at])),
        );
        self.add("mode", |row| number(row, 0))
            .add("i", |row| number(row, 1))
            .add("j", |row| number(row, 2))
            .add("source", |row| label(pair(row), 1))
            .add("target", |row| label(pair(row), 2))
    }
}

/// The column of some models' edges.
pub fn edge_lists(rows: &[Option<(Axes, Vec<Edge>)>]) -> ArrayRef {
    let lists = rows
        .iter()
        .map(|row| row.as_ref().map(|(axes, edges)| edges.iter().map(|edge| (axes, edge)).collect_vec()))
        .collect_vec();
    Members::list(
        &lists.iter().map(Option::as_deref).collect_vec(),
        |members: Members<'_, (&Axes, &Edge)>| {
            members
                .pair(|(axes, edge)| (axes, [edge.mode, edge.i, edge.j]))
                .add(estimate_name(false), |(_, edge)| Some(edge.partial_correlation))
        },
    )
}

fn pairs(rows: &[Option<&Tests>], are_differences: bool) -> ArrayRef {
    type Row<'a> = (&'a Pairs, &'a PairTest);
    let lists = rows
        .iter()
        .map(|row| row.map(|Tests { pairs, .. }| pairs.tests.iter().map(|test| (pairs, test)).collect_vec()))
        .collect_vec();
    Members::list(&lists.iter().map(Option::as_deref).collect_vec(), |members: Members<'_, Row<'_>>| {
        members
            .pair(|(pairs, test)| (&pairs.axes, [test.mode, test.i, test.j]))
            .add(estimate_name(are_differences), |(_, test)| Some(test.estimate))
            .add("standard_error", |(_, test)| Some(test.standard_error))
            .add("p_value", |(_, test)| Some(test.p_value))
            .add("q_value", |(_, test)| Some(test.q_value))
            .add("errors_from", |(pairs, _)| errors_from(pairs.are_measured))
            .add("mode_name", |(pairs, test)| Some(pairs.axes.names()?[test.mode].clone()))
    })
}

fn separability<'a>(rows: &'a [Option<&'a Tests>]) -> Members<'a, Tests> {
    let found = |tests: &Tests| tests.separability.clone()?.ok();
    Members::new(rows)
        .add("p_value", |tests| Some(found(tests)?.p_value))
        .add("misfit", |tests| Some(found(tests)?.misfit))
        .add("samples", |tests| Some(found(tests)?.samples as i64))
        .add("errors_from", |tests| errors_from(found(tests)?.is_by_unit))
}

/// The column of what was `tested`.
pub(super) fn tests(tested: Tested, rows: &[Option<&Tests>]) -> ArrayRef {
    match tested {
        Tested::Edges | Tested::Differences => pairs(rows, tested == Tested::Differences),
        Tested::Separability => Arc::new(separability(rows).finish()),
        Tested::All | Tested::AllDifferences => {
            let check = separability(rows).add("problem", |tests| tests.separability.clone()?.err());
            let all = Members::new(rows)
                .add_array(
                    "model",
                    Fit::to_array(&rows.iter().map(|row| row.map(|tests| tests.fit.clone())).collect_vec()),
                )
                .add("groups", |tests| Some(tests.groups.clone()))
                .add_array("pairs", pairs(rows, tested == Tested::AllDifferences))
                .add_array("separability", Arc::new(check.finish()));
            Arc::new(all.finish())
        }
    }
}

/// The first row of a column of all tests, and its pairs as they are stored.
pub fn read_tests(column: &ArrayRef) -> Result<Option<(Tests, StructArray)>> {
    let Some([models, _, lists, check]) = column.as_struct_opt().map(StructArray::columns) else {
        return Err(Error::input("the result of the tests is malformed"));
    };
    let Some(fit) = Fit::from_row(models, 0)? else { return Ok(None) };
    let (rows, check) = (lists.as_list::<i64>().value(0).as_struct().clone(), Record::new(check, 0));
    let separability = match check.optional("problem")? {
        Some(problem) => Err(problem),
        None => Ok(Separability {
            p_value: check.required("p_value")?,
            misfit: check.required("misfit")?,
            samples: check.count("samples")?,
            is_by_unit: check.optional("errors_from")? == errors_from(true),
        }),
    };
    let (groups, pairs) =
        (Record::new(column, 0).required("groups")?, Pairs { axes: fit.axes.clone(), ..read_pairs(&rows)? });
    Ok(Some((Tests { fit, groups, pairs, separability: Some(separability) }, rows)))
}

/// Rows of `edge_tests` or of `edge_differences`, which may have been filtered or sorted.
pub fn read_pairs(rows: &StructArray) -> Result<Pairs> {
    /// No solver takes a larger mode, and a label is kept for each index.
    const MOST_INDICES: i64 = 1 << 20;
    fn column<C: Column>(rows: &StructArray, name: &str) -> Result<Vec<C>> {
        rows.column_by_name(name)
            .and_then(C::values)
            .ok_or_else(|| Error::input(format!("the tests have no whole column {name}")))
    }
    let are_differences = rows.column_by_name(estimate_name(true)).is_some();
    let [modes, lower, higher] = ["mode", "i", "j"].map(|name| column::<i64>(rows, name));
    let [estimates, errors, p_values, q_values] =
        [estimate_name(are_differences), "standard_error", "p_value", "q_value"]
            .map(|name| column::<f64>(rows, name));
    let (sources, targets) = (column::<String>(rows, "source")?, column::<String>(rows, "target")?);
    let (mut tests, mut labels) = (Vec::with_capacity(rows.len()), vec![Vec::new()]);
    for ((mode, i, j), (estimate, standard_error, p_value, q_value), source, target) in izip!(
        izip!(modes?, lower?, higher?),
        izip!(estimates?, errors?, p_values?, q_values?),
        sources,
        targets
    ) {
        let is_pair =
            (1..=kronfusion_core::MAX_ORDER as i64).contains(&mode) && 0 < i && i < j && j <= MOST_INDICES;
        ensure!(
            is_pair && estimate.is_finite(),
            Input,
            "the tests have a row with mode {mode}, i {i} and j {j}, which is no pair's"
        );
        let [mode, i, j] = [mode, i, j].map(|number| number as usize - 1);
        labels.resize(labels.len().max(mode + 1), Vec::new());
        let own: &mut Vec<String> = &mut labels[mode];
        own.extend((own.len()..=j).map(|index| (index + 1).to_string()));
        (own[i], own[j]) = (source, target);
        tests.push(PairTest { mode, i, j, estimate, standard_error, p_value, q_value });
    }
    let names = column::<String>(rows, "mode_name").ok().map(|names| {
        let name = |mode: usize| {
            tests
                .iter()
                .position(|test| test.mode == mode)
                .map_or_else(|| format!("mode {}", mode + 1), |row| names[row].clone())
        };
        (0..labels.len()).map(name).collect()
    });
    let axes = Axes::from(Shape::new(labels.iter().map(|own| own.len().max(1)))?)
        .with_names(names)?
        .with_labels(Some(labels.into()))?;
    let are_measured =
        column::<String>(rows, "errors_from").is_ok_and(|from| from.into_iter().next() == errors_from(true));
    tests.sort_by_key(|test| (test.mode, test.i, test.j));
    Ok(Pairs { axes, tests, are_differences, are_measured })
}

/// The column of comparisons.
pub(super) fn predictions(rows: &[Option<&[Prediction]>]) -> ArrayRef {
    let figure = |figure: fn(&HeldOut) -> f64| move |row: &Prediction| row.held_out.as_ref().ok().map(figure);
    Members::list(rows, |members: Members<'_, Prediction>| {
        members
            .add("method", |row| Some(row.method.clone()))
            .add("log_likelihood", figure(|found| found.log_likelihood))
            .add("standard_error", figure(|found| found.standard_error))
            .add("loss", figure(|found| found.loss))
            .add("loss_error", figure(|found| found.loss_error))
            .add("problem", |row| row.held_out.clone().err())
    })
}

/// The items of one comparison.
pub fn read_predictions(items: &ArrayRef) -> Result<Vec<Prediction>> {
    let read = |record: Record<'_>| {
        let figures = || {
            let [log_likelihood, standard_error, loss, loss_error] =
                ["log_likelihood", "standard_error", "loss", "loss_error"].map(|name| record.required(name));
            Ok::<_, Error>(HeldOut {
                log_likelihood: log_likelihood?,
                standard_error: standard_error?,
                loss: loss?,
                loss_error: loss_error?,
            })
        };
        let held_out =
            record.optional("problem")?.map_or_else(|| figures().map(Ok), |problem| Ok(Err(problem)))?;
        Ok(Prediction { method: record.required("method")?, held_out })
    };
    (0..items.len()).map(|row| read(Record::new(items, row))).collect()
}
