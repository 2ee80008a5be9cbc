//! Tests and comparisons in words.

use itertools::Itertools;
use kronfusion_core::{PairTest, Pairs, Prediction, Separability, Tests};

use crate::summary::{EDGES, account, listed, plural, significant};

/// Where the errors of some tests come from.
pub(crate) fn basis(pairs: &Pairs) -> String {
    match pairs.are_measured {
        true => "standard errors: from leaving units out".into(),
        false => "standard errors: the model's, as there are fewer than 8 units; on real samples they are often far too small".into(),
    }
}

/// How many pairs of a mode pass, and those pairs, strongest first.
pub(crate) fn passing(pairs: &Pairs, mode: usize) -> (String, Vec<&PairTest>) {
    let own = pairs.tests.iter().filter(|test| test.mode == mode).collect_vec();
    let passing = own
        .iter()
        .copied()
        .filter(|test| test.passes())
        .sorted_by(|a, b| b.estimate.abs().total_cmp(&a.estimate.abs()))
        .collect_vec();
    let what = if pairs.are_differences { "differ" } else { "are edges" };
    (format!("{} of {} {what} at q ≤ {}", passing.len(), plural(own.len(), "pair"), PairTest::LEVEL), passing)
}

fn separability(Separability { p_value, misfit, .. }: &Separability) -> String {
    let verdict = if *p_value <= PairTest::LEVEL {
        "rejected, so the covariance is no Kronecker product"
    } else {
        "not rejected"
    };
    format!(
        "separability: {verdict} (p = {}); the misfit is {misfit:.2}, where 0 is none",
        significant(*p_value, 2)
    )
}

/// The account of the fit, the verdict on its model, and the strongest pairs that pass.
pub fn tests(Tests { fit, groups, pairs, separability: check }: &Tests) -> String {
    let mut lines = account(fit);
    lines.extend(
        groups
            .iter()
            .collect_tuple()
            .map(|(lesser, greater)| format!("differences: {greater} less {lesser}")),
    );
    lines.push(basis(pairs));
    lines.extend(
        check.iter().map(|check| {
            check.as_ref().map_or_else(|problem| format!("separability: {problem}"), separability)
        }),
    );
    for mode in 0..fit.axes.shape().order() {
        let (facts, passing) = passing(pairs, mode);
        let row = |test: &&PairTest| {
            let figures = format!(
                "{:+.3} ± {:.3}  q = {}",
                test.estimate,
                test.standard_error,
                significant(test.q_value, 2)
            );
            (test.i, test.j, figures)
        };
        lines.extend(listed(
            &fit.axes,
            mode,
            (facts, "the strongest"),
            passing.iter().take(EDGES).map(row).collect(),
        ));
    }
    lines.extend(fit.notes.iter().map(|note| format!("\nnote: {note}")));
    lines.join("\n") + "\n"
}

/// A table of the estimators, best first, and which of them cannot be told from the best.
pub fn predictions(rows: &[Prediction], unit: Option<&str>) -> String {
    /// A loss of so many standard errors is seldom chance.
    const CLEAR: f64 = 2.0;
    let width = rows.iter().map(|row| row.method.len()).max().unwrap_or(0);
    let held_out = unit.map_or("each sample".into(), |unit| format!("each {unit}"));
    let mut lines = vec![format!(
        "log-likelihood per cell, with {held_out} held out in one of five folds; higher is better\n"
    )];
    lines.extend(rows.iter().enumerate().map(|(at, Prediction { method, held_out })| match held_out {
        Ok(found) => {
            let loss = if at == 0 {
                "best".into()
            } else {
                format!("{:.4} ± {:.4} below the best", found.loss, found.loss_error)
            };
            format!("  {method:width$}  {:9.4} ± {:.4}  {loss}", found.log_likelihood, found.standard_error)
        }
        Err(problem) => format!("  {method:width$}  none: {problem}"),
    }));
    let is_close =
        |row: &&Prediction| row.held_out.as_ref().is_ok_and(|found| found.loss <= CLEAR * found.loss_error);
    let close = rows.iter().skip(1).filter(is_close).map(|row| &row.method).join("; ");
    let close = if close.is_empty() { close } else { format!(", but not clearly better than: {close}") };
    lines.extend(rows.first().map(|best| format!("\n{} predicts best{close}", best.method)));
    lines.join("\n") + "\n"
}
