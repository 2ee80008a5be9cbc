//! The result of any estimator, as a column.

use arrow::array::ArrayRef;
use itertools::Itertools;
use kronfusion_core::{Fit, Grams, Outcome, Returns};

use super::{Members, Stored, tests};

/// The array of the results of an estimator that `returns` these.
pub fn outcomes(returns: Returns, rows: Vec<Option<Outcome>>) -> ArrayRef {
    let rows = rows.into_iter();
    match returns {
        Returns::Statistics => {
            let grams = |row| if let Some(Outcome::Statistics(grams)) = row { Some(*grams) } else { None };
            Grams::to_array(&rows.map(grams).collect_vec())
        }
        Returns::Model(_) => Fit::to_array(&rows.map(|row| row?.into_fit().ok()).collect_vec()),
        Returns::Tests(tested) => {
            let rows = rows
                .map(|row| if let Some(Outcome::Tests(tests)) = row { Some(tests) } else { None })
                .collect_vec();
            tests::tests(tested, &rows.iter().map(Option::as_deref).collect_vec())
        }
        Returns::Predictions => {
            let rows = rows
                .map(|row| if let Some(Outcome::Predictions(rows)) = row { Some(rows) } else { None })
                .collect_vec();
            tests::predictions(&rows.iter().map(Option::as_deref).collect_vec())
        }
        Returns::Path => {
            let paths = rows.map(|row| row.map(Outcome::into_fits)).collect_vec();
            Members::list(&paths.iter().map(Option::as_deref).collect_vec(), |members: Members<'_, Fit>| {
                members
                    .add("rho", |fit| fit.rho.clone())
                    .add("edges", |fit| {
                        Some(fit.path.first()?.edges.iter().map(|&edges| edges as i64).collect_vec())
                    })
                    .add("score", |fit| Some(fit.path.first()?.score))
                    .add_whole("model")
            })
        }
    }
}
