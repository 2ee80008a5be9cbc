//! Ways to a silent wrong answer or to lost work, each with its right outcome.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use kronfusion_core::Width;
use serde_json::{Value, json};

use crate::support::{Scratch, assert_close, drifting, tensors};

fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

/// A wide table of the columns a, b and c, in some order.
fn wide(scratch: &Scratch, file: &str, names: [&str; 3]) {
    let place = |name: &str| ["a", "b", "c"].iter().position(|known| *known == name).unwrap_or(0);
    let columns =
        names.map(|name| format!("x[{}:{}] AS ch_{name}", 8 * place(name) + 1, 8 * place(name) + 8));
    scratch.sql(&format!("COPY (SELECT {} FROM 'trials.parquet') TO '{file}'", columns.join(", ")));
}

#[test]
fn the_same_labels_in_another_order_are_aligned_and_others_are_refused() {
    let scratch = Scratch::new();
    wide(&scratch, "abc.parquet", ["a", "b", "c"]);
    wide(&scratch, "cab.parquet", ["c", "a", "b"]);
    wide(&scratch, "abd.parquet", ["a", "b", "d"]);
    for name in ["abc", "cab"] {
        assert!(
            scratch.ok(&format!("fit {name}.parquet --columns 'ch_*' -o m_{name}.parquet")).contains("ch_a")
        );
        scratch.ok(&format!("grams {name}.parquet --columns 'ch_*' -o g_{name}.parquet"));
    }
    let score = |file: &str| format!("score {file} --columns 'ch_*' --model m_abc.parquet");
    let distances = |file: &str| column(&scratch.json(&score(file)), "mahalanobis");
    assert_close(&distances("cab.parquet"), &distances("abc.parquet"), 1e-6);
    scratch.fails(1, &score("abd.parquet"), &["ch_d", "ch_c"]);

    scratch.sql("COPY (SELECT tensor(tensor_stack(ch_c, ch_a, ch_b), [3, 8]) AS x FROM 'cab.parquet') TO 'tagged.parquet'");
    for x in ["x", "coalesce(x, x)", "CASE WHEN x IS NOT NULL THEN x END"] {
        let query = format!(
            "SELECT mahalanobis(y, (SELECT model FROM 'm_abc.parquet')) AS d FROM (SELECT {x} AS y FROM 'tagged.parquet')"
        );
        assert_close(&column(&scratch.sql(&query), "d"), &distances("abc.parquet"), 1e-6);
    }

    let apart =
        scratch.sql("SELECT fisher_rao(a.model, b.model) AS d FROM 'm_abc.parquet' a, 'm_cab.parquet' b");
    assert!(apart[0]["d"].as_f64().unwrap() < 1e-3, "{apart:?}");
    let merged = &scratch.json("grams g_abc.parquet g_cab.parquet --threads 1")[0]["grams"];
    assert_close(&merged["gram"], &scratch.json("grams g_abc.parquet")[0]["grams"]["gram"], 1e-6);

    scratch.sql("COPY (SELECT tensor(x[1:24], [3, 8]) AS x FROM 'trials.parquet') TO 'bare.parquet'");
    assert!(
        scratch
            .run("score bare.parquet --model m_cab.parquet -o 1.parquet")
            .stderr
            .contains("from ch_c to ch_b")
    );
    fs::write(scratch.path("labels.json"), r#"[["ch_a", "ch_b", "ch_c"], null]"#).unwrap();
    let labelled = scratch.json("score bare.parquet --model m_cab.parquet --labels labels.json");
    assert_close(&column(&labelled, "mahalanobis"), &distances("abc.parquet"), 1e-4);
}

#[test]
fn what_depends_on_order_sees_the_order_of_the_files() {
    let scratch = Scratch::new();
    scratch.write("t.parquet", &tensors(&[8, 8], drifting(&[8, 8], 20_000), Width::F64), 1500);
    let ranked =
        "SELECT id, row_number() OVER () AS place, lag(id) OVER () AS before, x[1] AS v FROM 't.parquet'";
    let wrong = scratch
        .sql(&format!("SELECT count(v) AS n FROM ({ranked}) WHERE place != id + 1 OR before != id - 1"));
    assert_eq!(wrong[0]["n"], 0);
    let first = scratch.sql("SELECT min(id) AS low, max(id) AS high, sum(x[1]) FROM (SELECT * FROM 't.parquet' LIMIT 9000 OFFSET 7)");
    assert_eq!((&first[0]["low"], &first[0]["high"]), (&json!(7), &json!(9006)));
    let beside = "SELECT id, row_number() OVER () AS place, sum(x[1]) OVER (PARTITION BY id % 3), rank() OVER (ORDER BY x[2]) FROM 't.parquet'";
    assert!(scratch.sql(&format!("SELECT * FROM ({beside}) WHERE place != id + 1")).is_empty());
    let union = "SELECT 2 AS part, id FROM 't.parquet' UNION ALL SELECT 1, id FROM 't.parquet'";
    let top = scratch.sql(&format!("SELECT part, id FROM ({union}) ORDER BY part LIMIT 2"));
    assert_eq!(top, [json!({"part": 1, "id": 0}), json!({"part": 1, "id": 1})]);
}

#[test]
fn a_fill_value_is_named_wherever_it_is() {
    let scratch = Scratch::new();
    for row in [0, 377] {
        let mut values = drifting(&[6, 7], 500);
        values[42 * row + 9] = -32768.0;
        scratch.write("t.parquet", &tensors(&[6, 7], values, Width::F32), 100);
        for method in ["flip-flop", "gemini"] {
            scratch.fails(1, &format!("fit t.parquet --method {method}"), &["-32768", "[2, 3]"]);
        }
    }
}

#[test]
fn pruning_keeps_the_rows_that_a_cast_reorders() {
    let scratch = Scratch::new();
    scratch.write("t.parquet", &tensors(&[1], drifting(&[1], 300), Width::F64), 7);
    let kept = scratch.sql("SELECT count(*) AS n FROM 't.parquet' WHERE id::varchar >= '9'");
    assert_eq!(kept[0]["n"], (0..300).filter(|id| id.to_string().as_str() >= "9").count());
}

#[test]
fn a_sample_gets_the_model_of_its_own_group_or_none() {
    let scratch = Scratch::new();
    scratch.ok("fit trials.parquet --group-by site --where \"site = 'south'\" -o south.parquet");
    let ran = scratch.run("score trials.parquet --model south.parquet -o scores.parquet");
    assert!(
        ran.status == Some(3) && ran.stderr.contains("1 group") && ran.stderr.contains("site = north"),
        "{ran:?}"
    );
    let scored = scratch.sql("SELECT DISTINCT site FROM 'scores.parquet' WHERE mahalanobis IS NOT NULL");
    assert_eq!(scored, [json!({"site": "south"})]);
    scratch.sql("COPY (SELECT x FROM 'trials.parquet') TO 'keyless.parquet'");
    assert!(
        scratch
            .json("score keyless.parquet --model south.parquet")
            .iter()
            .all(|row| row["mahalanobis"].is_f64())
    );
}

#[test]
fn no_path_inside_a_table_with_a_log_is_read() {
    let logs = [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark"),
        ("metadata/00001-ab.metadata.json", "Iceberg"),
    ];
    for (log, kind) in logs {
        let scratch = Scratch::new();
        fs::copy(scratch.path("trials.parquet"), scratch.path("t/data/k=1/a.parquet")).unwrap();
        fs::write(scratch.path("t/metadata/notes.json"), "{}").unwrap();
        scratch.ok("grams t/data");
        fs::write(scratch.path(&format!("t/{log}")), "{}").unwrap();
        std::os::unix::fs::symlink(scratch.path("t/data"), scratch.path("link")).unwrap();
        for path in ["t", "t/data/k=1", "t/data/k=1/a.parquet", "'t*/data/*/*.parquet'", "link"] {
            scratch.fails(1, &format!("grams {path}"), &[kind]);
        }
    }
}

#[test]
fn a_partitioned_copy_replaces_only_the_partitions_that_it_writes() {
    let scratch = Scratch::new();
    let copy = |rows: &str| {
        format!(
            "sql \"COPY (SELECT * FROM (VALUES {rows}) t(a, b, v)) TO 'out' STORED AS PARQUET PARTITIONED BY (a, b)\""
        )
    };
    scratch.ok(&copy("(0, 'x', 1), (NULL, 'x', 2), (0, NULL, 3)"));
    scratch.ok(&copy("(0, 'y', 4)"));
    scratch.fails(1, &copy("(5, 'x', 5), (0, 'x', 6)"), &["out/a=0/b=x", "--overwrite"]);
    scratch.ok(&(copy("(0, 'x', 7)") + " --overwrite"));
    scratch.fails(1, &copy("(1, '', 8)"), &["read back as NULL"]);
    let rows = scratch.sql("SELECT a, b, v FROM 'out' ORDER BY v");
    assert_eq!(
        ["a", "b", "v"].map(|name| column(&rows, name)),
        [json!([null, 0, 0, 0]), json!(["x", null, "y", "x"]), json!([2, 3, 4, 7])]
    );
    assert!(scratch.path("out/a=__HIVE_DEFAULT_PARTITION__/b=x").is_dir());
}

#[test]
fn no_output_replaces_an_input_and_a_replaced_file_keeps_its_permissions() {
    let scratch = Scratch::new();
    scratch.ok("fit trials.parquet -o m.parquet");
    scratch.sql("COPY (SELECT * FROM 'trials.parquet') TO 'parts/' STORED AS PARQUET");
    std::os::unix::fs::symlink(scratch.path("trials.parquet"), scratch.path("link.parquet")).unwrap();
    for line in [
        "grams link.parquet -o ./trials.parquet",
        "score trials.parquet --model m.parquet -o m.parquet",
        "fit trials.parquet --start m.parquet -o m.parquet",
        "report m.parquet -o m.parquet",
        "sql \"COPY (SELECT * FROM 'parts' LIMIT 1) TO 'parts/' STORED AS PARQUET\"",
        "sql \"CREATE VIEW v AS SELECT * FROM 'm.parquet'; COPY (SELECT (SELECT count(*) FROM v) AS n) TO 'm.parquet'\"",
    ] {
        scratch.fails(1, &format!("{line} --overwrite"), &["an input of this job"]);
    }
    fs::set_permissions(scratch.path("m.parquet"), fs::Permissions::from_mode(0o600)).unwrap();
    scratch.ok("fit trials.parquet -o m.parquet --overwrite");
    assert_eq!(fs::metadata(scratch.path("m.parquet")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_closed_or_full_standard_stream_skips_no_work() {
    let scratch = Scratch::new();
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let full = || Stdio::from(fs::File::options().write(true).open("/dev/full").unwrap());
    let status = |line: &str, stdout: Stdio, stderr: Stdio| {
        scratch.command(&shlex::split(line).unwrap()).stdout(stdout).stderr(stderr).status().unwrap().code()
    };
    assert_eq!(status("fit trials.parquet --format json -o a.parquet", closed(), closed()), Some(0));
    assert_eq!(status("fit trials.parquet --format csv -o b.parquet", full(), full()), Some(1));
    assert_eq!(
        status("sql \"SELECT * FROM range(50000); COPY (SELECT 1 AS a) TO 'c.parquet'\"", closed(), full()),
        Some(0)
    );
    assert_eq!(status("fit absent.parquet", closed(), closed()), Some(1));
    assert!(["a", "b", "c"].iter().all(|name| scratch.path(&format!("{name}.parquet")).exists()));
}

#[test]
fn a_column_that_the_job_does_not_read_cannot_fail_it() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("t")).unwrap();
    scratch.sql("COPY (SELECT x, 'text' AS note FROM 'trials.parquet') TO 't/a.parquet'");
    scratch.sql("COPY (SELECT x, 0.5 AS note FROM 'trials.parquet') TO 't/b.parquet'");
    assert!(scratch.ok("fit t -o m.parquet").contains("n = 800"));
    assert_eq!(scratch.json("score t --model m.parquet").len(), 800);
    scratch.fails(1, "fit t --group-by note", &["\"note\"", "a.parquet", "b.parquet"]);
}

#[test]
fn each_front_end_words_the_cure() {
    let (scratch, mut values) = (Scratch::new(), drifting(&[3, 4], 30));
    values.iter_mut().skip(5).step_by(12).for_each(|value| *value = f64::NAN);
    scratch.write("t.parquet", &tensors(&[3, 4], values, Width::F64), 100);
    scratch.fails(1, "fit t.parquet", &["--missing drop"]);
    scratch.fails(1, "sql \"SELECT flip_flop(x) FROM 't.parquet'\"", &["missing: 'drop'"]);
    scratch.fails(1, "fit t.parquet --missing drop", &["all 30 samples", "[2, 2]"]);
}

#[test]
fn a_model_of_format_version_1_goes_in_one_column_with_a_new_one() {
    let scratch = Scratch::new();
    fs::copy(
        crate::support::repository().join("integration/fixtures/version-1/sum.parquet"),
        scratch.path("old.parquet"),
    )
    .unwrap();
    let both = "SELECT model FROM 'old.parquet' UNION ALL SELECT teralasso(x) FROM 'trials.parquet'";
    let rows = scratch.sql(&format!(
        "SELECT model['version'] AS version, cardinality(edges(model)) > 0 AS linked FROM ({both}) ORDER BY 1"
    ));
    assert_eq!(rows, [json!({"version": 1, "linked": true}), json!({"version": 2, "linked": true})]);
    scratch.ok("report old.parquet -o page.html");
    assert!(fs::read_to_string(scratch.path("page.html")).unwrap().contains("lasso at rho"));
}
