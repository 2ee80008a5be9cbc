//! Jobs beyond memory, many groups, stored statistics, and stopping.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use futures::TryStreamExt;
use kronfusion::{Settings, Stored};
use kronfusion_core::Width;
use serde_json::json;

use crate::support::{Scratch, assert_close, drifting, repository, tensors};

/// 5 MB of samples with too many cells for their scatter.
fn large() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("large/part-0.parquet", &tensors(&[33, 36], drifting(&[33, 36], 1100), Width::F32), 550);
    scratch
}

#[test]
fn the_same_command_and_sql_work_beyond_memory() {
    let scratch = large();
    let (whole, scanned) =
        (&scratch.json("fit large")[0]["model"], &scratch.json("fit large --memory-limit 8M")[0]["model"]);
    assert!(
        whole["passes"] == 1 && (2..=7).contains(&scanned["passes"].as_u64().unwrap()),
        "{}",
        scanned["passes"]
    );
    assert_close(&scanned["precision"], &whole["precision"], 1e-5);

    let query = "sql \"SELECT id % 3 = 0 AS third, flip_flop(x) FILTER (WHERE id != 5) AS m, tlasso(x, {rho: 0.05}) AS t, count(*) AS rows \
                 FROM 'large' WHERE id > 1 GROUP BY ROLLUP (1) ORDER BY third\"";
    let query = &query.replace("ROLLUP (1)", "ROLLUP (id % 3 = 0)");
    for (scanned, whole) in
        scratch.json(&format!("{query} --memory-limit 8M")).iter().zip(scratch.json(query))
    {
        assert_eq!(
            (&scanned["third"], &scanned["rows"], &scanned["m"]["n"]),
            (&whole["third"], &whole["rows"], &whole["m"]["n"])
        );
        assert!(!whole["third"].is_null() || scanned["m"]["passes"] != 1);
        assert_close(
            &json!([scanned["m"]["precision"], scanned["t"]["precision"]]),
            &json!([whole["m"]["precision"], whole["t"]["precision"]]),
            1e-4,
        );
    }
    assert!(scratch.ok("sql \"EXPLAIN SELECT flip_flop(x) FROM 'large'\"").contains("MultiScanExec"));
    scratch.fails(1, "fit large --memory-limit 2M --where 'random() < 0.9'", &["volatile"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_scan_sees_the_files_that_the_first_did() {
    let (scratch, mut settings) = (large(), Settings::default());
    settings.memory_limit = Some(4 << 20);
    let frame = settings
        .session()
        .sql(&format!("SELECT flip_flop(x) FROM '{}'", scratch.path("large").display()))
        .await
        .unwrap();
    let (first, added) = (scratch.path("large/part-0.parquet"), scratch.path("large/part-1.parquet"));

    fs::copy(&first, &added).unwrap();
    let fit =
        kronfusion::Fit::from_row(frame.clone().collect().await.unwrap()[0].column(0), 0).unwrap().unwrap();
    assert!(fit.n == 1100 && fit.passes > 1);
    fs::rename(&added, &first).unwrap();
    assert!(
        frame.clone().collect().await.unwrap_err().to_string().contains("part-0.parquet: it was replaced")
    );
    fs::remove_file(&first).unwrap();
    assert!(frame.collect().await.unwrap_err().to_string().contains("part-0.parquet: it was removed"));
}

#[test]
fn many_groups_spill_and_one_without_an_estimate_leaves_the_others_whole() {
    let scratch = Scratch::new();
    let mut values = drifting(&[4, 5], 30_000);
    values.chunks_mut(20).step_by(1500).for_each(|sample| sample[..5].fill(1.0));
    scratch.write("samples.parquet", &tensors(&[4, 5], values, Width::F64), 4000);
    scratch.sql("COPY (SELECT id % 1500 AS g, x FROM 'samples.parquet') TO 'groups.parquet'");
    for (name, limit) in [("roomy", "1G"), ("tight", "12M")] {
        let ran =
            scratch.run(&format!("fit groups.parquet --group-by g --memory-limit {limit} -o {name}.parquet"));
        assert!(
            ran.status == Some(3)
                && ran.stderr.contains("g = 0: no estimate exists: mode 1, index 1 is constant"),
            "{ran:?}"
        );
    }
    let compared = "SELECT count(*) AS groups, max(thompson(a.model, b.model)) < 1e-4 AS same \
                    FROM 'roomy.parquet' a JOIN 'tight.parquet' b USING (g) WHERE a.model['converged']";
    assert_eq!(scratch.sql(compared), [json!({"groups": 1499, "same": true})]);
    assert_eq!(
        scratch.run("score groups.parquet --model roomy.parquet --where 'g < 2' -o scores.parquet").status,
        Some(3)
    );
    assert_eq!(
        scratch.sql("SELECT count(*) AS rows, count(mahalanobis) AS scored FROM 'scores.parquet'"),
        [json!({"rows": 40, "scored": 20})]
    );
}

#[test]
fn statistics_stored_by_day_merge_and_fit_without_the_samples() {
    let scratch = Scratch::new();
    for (day, rows) in [(1, "id = 1"), (2, "id > 1 AND id < 150"), (3, "id >= 150")] {
        scratch.path(&format!("days/day={day}/grams.parquet"));
        scratch.ok(&format!("grams trials.parquet --where '{rows}' -o days/day={day}/grams.parquet"));
    }
    assert_close(
        &scratch.json("grams days")[0]["grams"]["gram"],
        &scratch.json("grams trials.parquet")[0]["grams"]["gram"],
        1e-12,
    );
    let fit = |input: &str| {
        scratch.json(&format!("fit {input} --method teralasso --rho 0.05")).remove(0)["model"].take()
    };
    assert_close(
        &fit("days --where 'day <= 2'")["precision"],
        &fit("trials.parquet --where 'id < 150'")["precision"],
        1e-5,
    );
    scratch.fails(1, "fit days", &["needs the samples", "teralasso"]);
}

#[test]
fn files_of_format_version_1_open_whole() {
    let scratch = Scratch::new();
    for name in ["grams", "product", "sum"] {
        fs::copy(
            repository().join(format!("integration/fixtures/version-1/{name}.parquet")),
            scratch.path(&format!("{name}.parquet")),
        )
        .unwrap();
    }
    let (stored, fresh) =
        (&scratch.json("grams grams.parquet")[0]["grams"], &scratch.json("grams trials.parquet")[0]["grams"]);
    assert_close(&json!([stored["n"], stored["mean"]]), &json!([fresh["n"], fresh["mean"]]), 1e-15);
    assert_close(&stored["gram"], &fresh["gram"], 1e-12);
    assert_eq!((&stored["labels"], &stored["mode_names"]), (&fresh["labels"], &fresh["mode_names"]));
    let models = "SELECT kl_divergence(flip_flop(x), (SELECT model FROM 'product.parquet')) < 1e-8 AS product, \
                  kl_divergence(teralasso(x, {rho: [0.05, 0.06]}), (SELECT model FROM 'sum.parquet')) < 1e-8 AS sum, \
                  (SELECT edges(model, 1)[1]['source'] IN ('Fz', 'Cz', 'Pz', 'Oz', 'C3') FROM 'sum.parquet') AS labelled FROM 'trials.parquet'";
    assert_eq!(scratch.sql(models), [json!({"product": true, "sum": true, "labelled": true})]);
}

#[test]
fn outputs_are_checked_first_and_replace_nothing_unasked() {
    let scratch = Scratch::new();
    fs::write(scratch.path("model.parquet"), "earlier").unwrap();
    scratch.fails(
        1,
        "fit nowhere.parquet -o model.parquet",
        &["model.parquet: it exists already", "--overwrite"],
    );
    scratch.fails(1, "fit nowhere.parquet -o no/folder.parquet", &["cannot be written"]);
    scratch.fails(1, "sql \"COPY (SELECT 1) TO 'model.parquet'\"", &["exists already"]);
    scratch.fails(1, "sql \"COPY (SELECT tensor(x, [6, 8, 1]), 1 / (id - 400) FROM 'trials.parquet') TO 'model.parquet'\" --overwrite", &["zero"]);
    scratch.fails(1, "fit trials.parquet -o examples --overwrite", &["not a plain file"]);
    scratch.fails(
        1,
        "sql \"COPY (SELECT 1 AS a) TO 'examples/' STORED AS PARQUET\" --overwrite",
        &["no part of a table"],
    );
    assert_eq!(fs::read(scratch.path("model.parquet")).unwrap(), b"earlier");
    scratch.ok("fit trials.parquet -o model.parquet --overwrite");

    let copy = |rows: usize| {
        format!(
            "sql \"COPY (SELECT * FROM 'trials.parquet' WHERE id <= {rows}) TO 'parts/' STORED AS PARQUET PARTITIONED BY (site)\""
        )
    };
    scratch.ok(&copy(10));
    scratch.fails(1, &copy(20), &["exists already"]);
    scratch.ok(&format!("{} --overwrite", copy(20)));
    assert_eq!(scratch.json("grams parts --where \"site = 'north'\"")[0]["grams"]["n"], 10);
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_earlier_output() {
    let scratch = Scratch::new();
    fs::write(scratch.path("out.parquet"), "earlier").unwrap();
    let (before, inner) = (
        scratch.entries(),
        scratch.command(&["simulate", "--shape=9,9", "--samples=999", "--output=out.parquet", "--overwrite"]),
    );
    let mut limited = std::process::Command::new("sh");
    limited
        .args(["-c", "ulimit -f 8; exec \"$@\"", "sh"])
        .arg(inner.get_program())
        .args(inner.get_args())
        .current_dir(inner.get_current_dir().unwrap());
    let ran = limited.output().unwrap();
    assert!(
        ran.status.code() == Some(1) && String::from_utf8_lossy(&ran.stderr).contains("cannot be written"),
        "{ran:?}"
    );
    assert_eq!(
        (scratch.entries(), fs::read(scratch.path("out.parquet")).unwrap()),
        (before, b"earlier".into())
    );
}

/// Flags for a solver that never reaches its tolerance.
const ENDLESS: [&str; 4] = ["--tol", "1e-30", "--max-iterations", "1000000000"];

#[cfg(unix)]
#[test]
fn a_signal_stops_a_solver_and_writes_nothing() {
    let scratch = Scratch::new();
    let before = scratch.entries();
    for (signal, status) in [("-INT", Some(1)), ("-TERM", Some(1)), ("-KILL", None)] {
        let mut child = scratch
            .command(&["fit", "trials.parquet", "-o", "model.parquet"])
            .args(ENDLESS)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("residual")));
        std::process::Command::new("sh")
            .args(["-c", &format!("kill {signal} {}", child.id())])
            .status()
            .unwrap();
        assert_eq!((child.wait().unwrap().code(), scratch.entries()), (status, before.clone()));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn dropping_a_query_stops_its_solver_and_frees_its_memory() {
    let (scratch, settings) = (Scratch::new(), Settings::default());
    let (progress, ctx) = (settings.progress.clone(), settings.session());
    let query = format!(
        "SELECT flip_flop(x, {{tol: 1e-30, max_iterations: 1000000000}}) FROM '{}'",
        scratch.path("trials.parquet").display()
    );
    let mut batches = ctx.sql(&query).await.unwrap().execute_stream().await.unwrap();
    while progress.residual().is_none() {
        assert!(tokio::time::timeout(Duration::from_millis(10), batches.try_next()).await.is_err());
    }
    assert!(ctx.runtime_env().memory_pool.reserved() > 0);
    drop(batches);
    let freed = async {
        while ctx.runtime_env().memory_pool.reserved() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), freed).await.unwrap();
}

#[test]
fn scores_keep_the_order_of_the_rows() {
    let scratch = Scratch::new();
    scratch.write("samples.parquet", &tensors(&[2, 3], drifting(&[2, 3], 200_000), Width::F64), 30_000);
    scratch.ok("fit samples.parquet -o model.parquet");
    let scores = scratch.json("score samples.parquet --model model.parquet --threads 4");
    assert!(scores.iter().map(|row| row["id"].as_u64().unwrap()).eq(0..200_000));
}
