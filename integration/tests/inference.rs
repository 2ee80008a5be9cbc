//! Errors, tests and comparisons, whatever the order of the rows, the threads and the memory.

use std::fs;

use kronfusion_core::Width;
use serde_json::json;

use crate::support::*;

#[test]
fn results_do_not_depend_on_how_the_job_is_run() {
    let scratch = Scratch::new();
    scratch.write("t.parquet", &tensors(&[20, 30], drifting(&[20, 30], 3000), Width::F32), 200);
    for (name, order) in [("a", "id"), ("b", "id * 7919 % 3001")] {
        scratch.sql(&format!("COPY (SELECT id % 40 AS subject, id % 3 = 0 AS side, x FROM 't.parquet' ORDER BY {order}) TO '{name}.parquet'"));
    }
    for command in [
        "test --unit subject --compare side --tol 1e-9",
        "test --tails 5 --transform standardize --tol 1e-9",
        "fit --method tlasso",
        "fit --unit subject",
    ] {
        let (expected, found) = (
            scratch.json(&format!("{command} a.parquet --threads 1")),
            scratch.json(&format!("{command} b.parquet --threads 3 --memory-limit 16M")),
        );
        assert_same(
            &json!(found),
            &json!(expected),
            if command.starts_with("fit") { 1e-3 } else { 1e-6 },
            command,
        );
    }
    let query = |name: &str| format!("sql \"SELECT separability(x, subject) AS test FROM '{name}.parquet'\"");
    assert_same(
        &scratch.json(&(query("b") + " --memory-limit 16M"))[0],
        &scratch.json(&query("a"))[0],
        1e-4,
        "separability",
    );
}

#[test]
fn the_summary_gives_the_verdicts_and_the_report_draws_them() {
    let scratch = Scratch::new();
    let summary = scratch.ok("test trials.parquet -o tests.parquet");
    for words in [
        "separability: not rejected",
        "(channel): 5 of 15 pairs are edges at q ≤ 0.05",
        "from leaving units out",
    ] {
        assert!(summary.contains(words), "{summary}");
    }
    assert!(scratch.ok("fit trials.parquet -o model.parquet").contains("units: none were named"));
    scratch.ok("report model.parquet --tests tests.parquet -o page.html");
    let page = fs::read_to_string(scratch.path("page.html")).unwrap();
    assert!(page.contains("Fisher-Rao error") && page.contains("grey where the test is not passed"));
    assert!(
        scratch
            .ok("test trials.parquet --compare site -o differences.csv")
            .contains("differences: south less north")
    );
    scratch.ok("report differences.csv -o differences.html");
    assert!(scratch.ok("compare trials.parquet").contains("tlasso predicts best"));
    assert!(scratch.ok("fit trials.parquet --unit site").contains("2 by site; errors need 8"));
    scratch.fails(1, "test trials.parquet --compare id", &["only two groups"]);
    scratch.fails(
        1,
        "sql \"SELECT tlasso(x, 0.1) FROM 'trials.parquet'\"",
        &["a key is a column that is not constant"],
    );
}

#[test]
fn compare_picks_the_family_that_the_samples_are_from() {
    let scratch = Scratch::new();
    for (kind, method) in [("product", "tlasso"), ("sum", "teralasso"), ("sylvester", "sylvester")] {
        scratch.ok(&format!("simulate --shape 10,12 -n 300 --kind {kind} --graph random -o {kind}.parquet"));
        let summary = scratch.ok(&format!("compare {kind}.parquet"));
        assert!(summary.contains(&format!("{method} predicts best")), "{summary}");
    }
}
