//! Gaps, tails and transforms through the command line and SQL.

use std::fs;

use itertools::Itertools;
use kronfusion_core::Width;
use serde_json::json;

use crate::support::*;

#[test]
fn every_spelling_of_a_gap_gives_one_model_and_is_filled_in_where_it_was() {
    let (scratch, values) = (Scratch::new(), drifting(&[3, 4], 60));
    let with =
        |gap: f64| values.iter().enumerate().map(|(at, &x)| if at % 11 == 3 { gap } else { x }).collect_vec();
    scratch.write("nan.parquet", &tensors(&[3, 4], with(f64::NAN), Width::F64), 25);
    scratch.write("code.parquet", &tensors(&[3, 4], with(-9999.0), Width::F64), 25);
    let rows = with(f64::NAN)
        .into_iter()
        .enumerate()
        .filter(|(_, x)| !x.is_nan())
        .map(|(at, x)| format!("{},{x},{},{}", at / 12, at / 4 % 3, at % 4));
    fs::write(scratch.path("long.csv"), format!("id,v,a,b\n{}", rows.format("\n"))).unwrap();
    let long = "long.csv --sample id --modes a,b --value v";
    let refusal = scratch.fails(1, "fit nan.parquet", &["--missing em", "--missing drop"]);
    assert!(refusal.find("--missing em") < refusal.find("--missing drop"));

    let expected = scratch.json("fit nan.parquet --missing em --tails 8 -o model.parquet").remove(0);
    assert_eq!((&expected["model"]["missing_cells"], &expected["model"]["tails"]), (&json!(66), &json!(8.0)));
    let filled = scratch
        .sql("SELECT impute(x, (SELECT model FROM 'model.parquet')) AS x FROM 'nan.parquet' ORDER BY id");
    let filled = filled.iter().flat_map(|row| numbers(&row["x"])).collect_vec();
    for (input, column) in [("code.parquet --missing-value -9999", "x"), (long, "v")] {
        let found = scratch.json(&format!("fit {input} --missing em --tails 8"));
        assert_close(&found[0]["model"]["precision"], &expected["model"]["precision"], 1e-5);
        let rows = scratch.json(&format!("impute {input} --model model.parquet"));
        assert_close(&rows.iter().map(|row| row[column].clone()).collect(), &json!(filled), 1e-12);
        assert!(
            scratch
                .json(&format!("score {input} --model model.parquet"))
                .iter()
                .all(|row| row["log_likelihood"].is_f64())
        );
    }
    assert!(
        scratch.ok(&format!("impute {long} --model model.parquet --format csv")).starts_with("id,v,a,b\n")
    );
}

#[test]
fn a_combination_without_a_meaning_is_refused_before_any_scan() {
    let scratch = Scratch::new();
    scratch.ok("grams trials.parquet -o grams.parquet");
    scratch.fails(
        2,
        "fit nowhere.parquet --method gemini --missing em",
        &["no likelihood", "--method tlasso"],
    );
    scratch.fails(2, "fit nowhere.parquet --method gemini --tails 4", &["--tails"]);
    scratch.fails(1, "fit grams.parquet --method teralasso --transform standardize", &["needs the samples"]);
}

#[test]
fn files_of_format_version_2_open_whole() {
    let scratch = Scratch::new();
    for (name, call) in [
        ("t", "flip_flop(x, id % 20, {missing: 'em', tails: 6, transform: 'standardize', shrinkage: 0.1})"),
        ("copula", "teralasso(x, {transform: 'normal_scores', mean: [1], rho: 0.05, penalty: 'mcp'})"),
    ] {
        fs::copy(
            repository().join(format!("integration/fixtures/version-2/{name}.parquet")),
            scratch.path("stored.parquet"),
        )
        .unwrap();
        let both = format!(
            "(SELECT model AS stored FROM 'stored.parquet'), (SELECT {call} AS fresh FROM 'trials.parquet')"
        );
        let row = &scratch.sql(&format!("SELECT stored, fresh FROM {both}"))[0];
        for field in [
            "penalty",
            "tails",
            "transform",
            "scales",
            "quantiles",
            "quantile_scores",
            "ranks",
            "errors",
            "units",
            "missing_cells",
        ] {
            assert_same(&row["stored"][field], &row["fresh"][field], 1e-2, field);
        }
        let gap = scratch.sql(&format!("SELECT max(abs(log_likelihood(x, stored) - log_likelihood(x, fresh))) AS gap FROM 'trials.parquet', {both}"));
        assert!(gap[0]["gap"].as_f64().unwrap() < 1e-3);
    }
}
