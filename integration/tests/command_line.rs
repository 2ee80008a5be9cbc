//! What each command prints, writes and exits with.

use std::fs;

use serde_json::json;

use crate::support::{Scratch, assert_close};

#[test]
fn fit_prints_a_summary_and_writes_the_model() {
    let scratch = Scratch::new();
    let summary = scratch.ok("fit trials.parquet --output model.parquet");
    for words in [
        "shape 6x8 (channel x time), n = 400",
        "\nconverged: residual",
        "mode 1 (channel)",
        "Cz -- Pz",
        "Fisher-Rao error 0.078 from leaving units out",
    ] {
        assert!(summary.contains(words), "{summary}");
    }
    let stored = &scratch.sql("SELECT model FROM 'model.parquet'")[0]["model"];
    assert_eq!(
        (&stored["version"], &stored["kind"], &stored["n"]),
        (&json!(2), &json!("product"), &json!(400))
    );
    for threads in [1, 3] {
        assert_close(
            &scratch.json(&format!("fit trials.parquet --threads {threads}"))[0]["model"]["precision"],
            &stored["precision"],
            1e-5,
        );
    }
    assert!(scratch.ok("fit trials.parquet --start model.parquet").contains("after 0 iterations"));
    assert!(scratch.ok("fit trials.parquet --max-iterations 1").contains("not converged"));
    let sparse = scratch.ok("fit trials.parquet --method teralasso");
    assert!(sparse.contains("chosen by BIC") && sparse.contains("no isolated index"), "{sparse}");
    assert!(scratch.ok("fit trials.parquet --method teralasso --penalty lasso").contains("the best by BIC"));
    assert!(scratch.ok("fit trials.parquet --method gemini --edges 5,7").contains("6 indices, 5 edges"));
}

#[test]
fn failures_and_wrong_usage_have_their_own_status() {
    let scratch = Scratch::new();
    scratch.fails(
        1,
        "fit trials.parquet --where 'id <= 2' -o model.parquet",
        &["trials.parquet", "mode 2 (time)", "shrinkage"],
    );
    scratch.fails(1, "grams trials.parquet --where 'id < 0' -o grams.parquet", &["there are no samples"]);
    scratch.fails(1, "fit nowhere.parquet", &["nowhere.parquet: it does not exist"]);
    scratch.fails(1, "fit trials.parquet --method teralasso --rho 1,2,3", &["rho has 3 values"]);
    scratch.fails(1, "fit trials.parquet --group-by sight", &["no column \"sight\"", "id, site, x"]);
    scratch.fails(2, "fit trials.parquet --rho 0.1", &["--method"]);
    scratch.fails(2, "fit trials.parquet --method teralasso --rho nan", &["rho is a finite number"]);
    scratch.fails(2, "fit trials.parquet --mean median", &["'cell', 'grand', 'zero'"]);
    scratch.fails(2, "fit trials.parquet --memory-limit lots", &["256M"]);
}

#[test]
fn simulated_samples_refit_to_their_model() {
    let scratch = Scratch::new();
    scratch.ok(
        "simulate --shape 4,5 -n 3000 --kind sum --seed 3 --output samples.parquet --model truth.parquet",
    );
    let error = "SELECT relative_error(teralasso(x, {rho: 0.001}), (SELECT model FROM 'truth.parquet'), 'frobenius') AS error FROM 'samples.parquet'";
    assert!(scratch.sql(error)[0]["error"].as_f64().unwrap() < 0.1);
}

#[test]
fn score_keeps_rows_and_columns_and_matches_sql() {
    let scratch = Scratch::new();
    scratch.ok("fit trials.parquet --output one.parquet");
    scratch.ok("fit trials.parquet --group-by site --method teralasso --output each.parquet");
    for (file, from) in [("one", "CROSS JOIN 'one.parquet'"), ("each", "JOIN 'each.parquet' USING (site)")] {
        let scores = scratch.json(&format!("score trials.parquet --model {file}.parquet"));
        let query = format!(
            "SELECT id, site, log_likelihood(x, model) AS l, mahalanobis(x, model) AS m FROM 'trials.parquet' {from} ORDER BY id"
        );
        assert_eq!(scores.len(), 400);
        for (score, expected) in scores.iter().zip(scratch.sql(&query)) {
            assert_eq!(
                (&score["id"], &score["site"], score.as_object().unwrap().len()),
                (&expected["id"], &expected["site"], 4)
            );
            assert_close(
                &json!([score["log_likelihood"], score["mahalanobis"]]),
                &json!([expected["l"], expected["m"]]),
                1e-12,
            );
        }
    }
}

#[test]
fn labels_and_sql_files_are_read_as_editors_save_them() {
    let scratch = Scratch::new();
    let labels = "[[\"é\",\"b\",\"c\",\"d\",\"e\",\"\\u001b[2J\"],\r\n[1,2,3,4,5,6,7,8]]\r\n";
    fs::write(scratch.path("bom.json"), format!("\u{feff}{labels}")).unwrap();
    fs::write(
        scratch.path("wide.json"),
        format!("\u{feff}{labels}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    )
    .unwrap();
    for file in ["bom.json", "wide.json"] {
        let summary = scratch.ok(&format!("fit trials.parquet --labels {file}"));
        assert!(summary.contains("é -- b") && !summary.contains('\u{1b}'), "{summary}");
    }
    fs::write(scratch.path("short.json"), r#"[["a"], ["b"]]"#).unwrap();
    scratch.fails(1, "fit trials.parquet --labels short.json", &["labels are for shape 1x1", "6x8"]);
    fs::write(scratch.path("query.sql"), "\u{feff}-- one\r\n-- two\rSELECT count(*) AS n FROM t;\r\n")
        .unwrap();
    assert_eq!(scratch.json("sql --file query.sql --table t=trials.parquet"), [json!({"n": 400})]);
}

#[test]
fn csv_has_nested_values_as_json_and_no_formulas() {
    let csv = Scratch::new().ok("sql --format csv \"SELECT '=1+1' AS a, '-5' AS b, [1, 2] AS c\"");
    assert_eq!(csv, "a,b,c\n'=1+1,-5,\"[1,2]\"\n");
}
