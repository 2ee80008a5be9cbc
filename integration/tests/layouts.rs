//! The same samples in each kind of table and folder.

use std::fs;

use kronfusion_core::Width;
use parquet::file::metadata::{ColumnChunkMetaDataBuilder, ParquetMetaDataReader, ParquetMetaDataWriter};
use parquet::file::statistics::Statistics;
use serde_json::{Value, json};

use crate::support::{Scratch, assert_close, assert_same, drifting, tensors};

/// A folder with 24 samples of 2x3 in `samples.parquet`, and their Grams.
fn samples() -> (Scratch, Value) {
    let scratch = Scratch::new();
    let values = drifting(&[2, 3], 24).into_iter().map(|value| f64::from(value as f32)).collect();
    scratch.write("samples.parquet", &tensors(&[2, 3], values, Width::F64), 5);
    let grams = scratch.json("grams samples.parquet").remove(0)["grams"]["gram"].take();
    (scratch, grams)
}

fn copy(scratch: &Scratch, query: &str, target: &str) {
    scratch.sql(&format!("COPY ({}) TO 'copy.parquet'", query.replace('$', "'samples.parquet'")));
    fs::rename(scratch.path("copy.parquet"), scratch.path(target)).unwrap();
}

const LONG: &str = "SELECT 't' || id AS trial, CASE WHEN k <= 3 THEN 'left' ELSE 'right' END AS side, ((k - 1) % 3) * 45 - 50 AS lag, x[k] AS v \
                    FROM $ CROSS JOIN generate_series(1, 6) AS cells (k)";

#[test]
fn every_layout_gives_the_same_grams_and_inspect_says_how() {
    let (scratch, expected) = samples();
    let cases = [
        (
            "SELECT [[x[1], x[2], x[3]], [x[4], x[5], x[6]]] AS nested FROM $",
            "",
            "nested lists of Float64, shape 2x3",
        ),
        (
            "SELECT [x[1], x[4], x[2], x[5], x[3], x[6]] AS flat FROM $",
            "--shape 2,3 --order F",
            "6 values in the first row; --shape is missing",
        ),
        (
            "SELECT x[1] AS c1, x[2] AS c2, x[3] AS c3, id, x[4] AS c4, x[5] AS c5, x[6] AS c10 FROM $",
            "--columns c* --shape 2,3",
            "--columns 'c[0-9]*'",
        ),
        (
            "SELECT [x[1], x[2], x[3]] AS acc_y, [x[4], x[5], x[6]] AS acc_x FROM $",
            "--columns acc_*",
            "--columns 'acc_*'",
        ),
        ("SELECT x AS \"My X\", x AS other FROM $", "--column 'My X'", "--column 'My X'"),
        (
            &format!("{LONG} ORDER BY v"),
            "--sample trial --modes side,lag --value v",
            "--sample trial --modes side,lag --value v",
        ),
    ];
    for (number, (query, flags, advice)) in cases.into_iter().enumerate() {
        copy(&scratch, query, &format!("{number}.parquet"));
        assert_close(
            &scratch.json(&format!("grams {number}.parquet {flags}"))[0]["grams"]["gram"],
            &expected,
            1e-12,
        );
        let report = scratch.ok(&format!("inspect {number}.parquet"));
        assert!(report.contains(advice), "{report}");
    }
    let long = scratch.json("grams 5.parquet --sample trial --modes side,lag --value v").remove(0);
    assert_eq!(long["grams"]["labels"], json!([["left", "right"], ["-50", "-5", "40"]]));
    scratch.fails(1, "fit 4.parquet", &["My X, other", "--column"]);
    scratch.fails(1, "fit 1.parquet", &["1.parquet", "\"flat\"", "--shape"]);
    scratch.fails(
        1,
        "fit 1.parquet --shape 2,2",
        &["1.parquet, row 1", "\"flat\"", "6 values, but shape 2x2 has 4"],
    );

    let report = scratch.ok("inspect 1.parquet --shape 2,3 --where \"flat[1] > 0\"");
    scratch.ok(report.lines().last().unwrap().trim().strip_prefix("kronfusion ").unwrap());
}

#[test]
fn a_folder_is_read_as_writers_leave_it() {
    let (scratch, expected) = samples();
    let narrow = "tensor(arrow_cast(x, 'FixedSizeList(6, Float32)'), [2, 3]) AS x";
    copy(
        &scratch,
        &format!("SELECT {narrow}, id FROM $ WHERE id < 8"),
        "été 2024/site=a%2Fb/year=2023/000000_0",
    );
    copy(&scratch, "SELECT * FROM $ WHERE id >= 8 AND id < 20", "été 2024/site=c/year=2024/part 1.parquet");
    copy(
        &scratch,
        "SELECT * FROM $ WHERE id >= 20",
        "été 2024/site=__HIVE_DEFAULT_PARTITION__/year=2024/part.parquet",
    );
    copy(&scratch, "SELECT id FROM $ WHERE id < 0", "été 2024/site=a/year=2022/empty.parquet");
    for (name, contents) in [
        ("_SUCCESS", ""),
        (".part.parquet.crc", "crc"),
        ("README.md", "# Data"),
        ("_temporary/part.parquet", "half"),
    ] {
        fs::write(scratch.path(&format!("été 2024/{name}")), contents).unwrap();
    }
    assert_close(&scratch.json("grams 'été 2024'")[0]["grams"]["gram"], &expected, 1e-12);
    assert_eq!(scratch.json("grams 'été */site=*/*/*.parquet'")[0]["grams"]["n"], 16);
    assert_eq!(scratch.json("grams 'été 2024' --where 'year > 2023 AND id < 22'")[0]["grams"]["n"], 14);
    let groups = scratch.json("grams 'été 2024' --group-by site");
    assert_eq!(
        groups.iter().map(|group| json!([group["site"], group["grams"]["n"]])).collect::<Value>(),
        json!([[null, 4], ["a/b", 8], ["c", 12]])
    );

    let plan = scratch.ok("sql \"EXPLAIN FORMAT INDENT SELECT x FROM 'samples.parquet' WHERE id >= 20; \
                           EXPLAIN FORMAT INDENT SELECT x FROM 'été 2024' WHERE year = 2023\"");
    assert!(plan.contains("row_groups=1, pruned=4") && plan.contains("row_groups=1, pruned=2"), "{plan}");
}

#[test]
fn a_bad_part_is_named_and_never_skipped() {
    let (scratch, _) = samples();
    let good = fs::read(scratch.path("samples.parquet")).unwrap();
    let check = |folder: &str, says: &[&str]| {
        fs::write(scratch.path(&format!("{folder}/part-0.parquet")), &good).unwrap();
        scratch.fails(1, &format!("grams {folder} -o grams.parquet"), &[&["part-1"], says].concat());
    };
    let scrambled = [&good[..4], &[0xff; 400], &good[404..]].concat();
    for (folder, bytes, cause) in [
        ("a", &good[..500], "cut short"),
        ("b", b"", "empty"),
        ("c", b"id,x\n1,2\n", "not Parquet"),
        ("d", &scrambled, "damaged"),
    ] {
        fs::write(scratch.path(&format!("{folder}/part-1.parquet")), bytes).unwrap();
        check(folder, &[cause]);
    }
    scratch.write("shape/part-1.parquet", &tensors(&[3, 2], drifting(&[3, 2], 4), Width::F64), 5);
    check("shape", &["\"x\"", "2x3 and 3x2"]);
    let mut values = drifting(&[2, 3], 9);
    values[7 * 6 + 4] = f64::NAN;
    scratch.write("nan/part-1.parquet", &tensors(&[2, 3], values, Width::F64), 5);
    check("nan", &["row 8, column \"x\"", "NaN at cell [2, 2]", "--missing drop"]);
    assert!(scratch.ok("grams nan --missing drop").contains("n = 32 (1 dropped"));
    assert!(scratch.ok("grams nan --where 'id != 7'").contains("n = 31,"));
    copy(&scratch, "SELECT id FROM $", "other/part-1.parquet");
    check("other", &["has no column \"x\""]);

    copy(&scratch, "SELECT [[1, 2, 3], [4, 5, 6]] AS x", "nested/part-0.parquet");
    copy(&scratch, "SELECT [[1, 2], [3, 4], [5, 6]] AS x", "nested/part-1.parquet");
    scratch.fails(1, "grams nested --threads 2", &["part-0.parquet has 2x3", "part-1.parquet has 3x2"]);
    fs::write(scratch.path("a/_delta_log/0.json"), "{}").unwrap();
    scratch.fails(1, "grams a", &["Delta"]);
}

#[test]
fn a_long_table_names_the_sample_at_fault() {
    let (scratch, _) = samples();
    let flags = "--sample trial --modes side,lag --value v";
    let cell = "trial = 't7' AND side = 'right' AND lag = -5";
    copy(&scratch, LONG, "long.parquet");
    scratch.fails(
        1,
        &format!("grams long.parquet {flags} --where \"NOT ({cell})\""),
        &["trial = t7 lacks cell [side = right, lag = -5]"],
    );
    copy(&scratch, &format!("SELECT * FROM 'long.parquet' WHERE {cell}"), "extra.parquet");
    scratch.fails(
        1,
        &format!("grams long.parquet extra.parquet {flags}"),
        &["trial = t7 has cell [side = right, lag = -5] more than once"],
    );
    copy(
        &scratch,
        &format!("SELECT trial, side, lag, CASE WHEN NOT ({cell}) THEN v END AS v FROM 'long.parquet'"),
        "holed.parquet",
    );
    scratch.fails(1, &format!("grams holed.parquet {flags}"), &["holed.parquet, row", "\"v\"", "null"]);
    assert!(scratch.ok(&format!("grams holed.parquet {flags} --missing drop")).contains("n = 23 (1 dropped"));
}

#[test]
fn a_wide_table_is_filtered_grouped_and_scored_by_any_column() {
    let (scratch, _) = samples();
    let cells = (1..=6).map(|cell| format!("x[{cell}] AS c{cell}")).collect::<Vec<_>>().join(", ");
    copy(&scratch, &format!("SELECT id % 2 AS half, {cells}, id, 1 AS \"c1 to c6\" FROM $"), "wide.parquet");
    copy(&scratch, "SELECT id % 2 AS half, x, id, 1 AS \"c1 to c6\" FROM $", "tall.parquet");
    let (wide, tall) =
        ("wide.parquet --columns 'c?' --shape 2,3 --where 'c4 > 2'", "tall.parquet --where 'x[4] > 2'");
    scratch.ok("fit tall.parquet --group-by half --output models.parquet");
    for (command, flags) in [("grams", "--group-by half"), ("score", "--model models.parquet")] {
        let [found, expected] = [wide, tall].map(|input| scratch.json(&format!("{command} {input} {flags}")));
        assert!((2..24).contains(&expected.len()));
        assert_same(&found.into(), &expected.into(), 1e-12, command);
    }
    copy(
        &scratch,
        "SELECT c1, CASE WHEN id != 6 THEN c2 END AS c2 FROM 'wide.parquet' ORDER BY id",
        "holed.parquet",
    );
    scratch.fails(
        1,
        "grams holed.parquet --columns 'c*'",
        &["holed.parquet, row 7", "c1 to c2", "null cell"],
    );
}

/// Rewrites what a footer says of each column chunk.
fn edit_footer(
    scratch: &Scratch,
    name: &str,
    edit: impl Fn(ColumnChunkMetaDataBuilder) -> ColumnChunkMetaDataBuilder,
) {
    let file = fs::OpenOptions::new().read(true).append(true).open(scratch.path(name)).unwrap();
    let mut footer = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap().into_builder();
    let mut groups = footer.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        *chunk = edit(chunk.clone().into_builder()).build().unwrap();
    }
    ParquetMetaDataWriter::new(file, &footer.set_row_groups(groups).build()).finish().unwrap();
}

#[test]
fn the_footers_of_old_writers_lose_no_row() {
    let (scratch, expected) = samples();
    edit_footer(&scratch, "samples.parquet", |chunk| chunk.set_dictionary_page_offset(Some(0)));
    assert_close(&scratch.json("grams samples.parquet")[0]["grams"]["gram"], &expected, 1e-12);

    copy(&scratch, "SELECT unnest(['a', 'z', 'é']) AS name", "names.parquet");
    let signed = Statistics::byte_array(Some("é".into()), Some("z".into()), None, Some(0), true);
    edit_footer(&scratch, "names.parquet", |chunk| chunk.set_statistics(signed.clone()));
    assert_eq!(scratch.sql("SELECT name FROM 'names.parquet' WHERE name = 'a'"), [json!({"name": "a"})]);
}
