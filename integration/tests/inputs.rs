//! Tables as scientists' tools leave them, and results as those tools read them.

use std::fs;

use itertools::{Itertools, iproduct};
use kronfusion_core::Width;
use serde_json::{Value, json};

use crate::support::*;

const CHANNELS: [&str; 3] = ["Fz", "C 3", "=O1"];

/// 40 samples of 5 times by 3 channels, as tensors in `x.parquet`.
fn samples() -> (Scratch, Vec<f64>) {
    let (scratch, values) = (Scratch::new(), drifting(&[5, 3], 40));
    scratch.write("x.parquet", &tensors(&[5, 3], values.clone(), Width::F64), 16);
    (scratch, values)
}

/// A row for each time, backwards, with a column for each channel.
fn by_time(values: &[f64], separator: &str) -> String {
    let row = |(at, row): (usize, &[f64])| {
        [format!("e{}", at / 5), (at % 5 * 4).to_string()]
            .into_iter()
            .chain(row.iter().map(f64::to_string))
            .join(separator)
    };
    let header = ["epoch", "time"].iter().chain(&CHANNELS).join(separator);
    [header].into_iter().chain(values.chunks(3).enumerate().rev().map(row)).join("\n") + "\n"
}

fn grams(scratch: &Scratch, input: &str) -> Value {
    scratch.json(&format!("grams {input}")).remove(0)["grams"].take()
}

const BY_TIME: &str = "--sample epoch --modes time --columns *";

#[test]
fn text_files_as_people_save_them_give_the_grams_of_the_tensors() {
    let (scratch, values) = samples();
    let (plain, expected) = (by_time(&values, ","), grams(&scratch, "x.parquet"));
    let wide = |text: &str| {
        [0xff, 0xfe].into_iter().chain(text.encode_utf16().flat_map(u16::to_le_bytes)).collect_vec()
    };
    let european = by_time(&values, ";").replace('.', ",");
    for (name, bytes, flags, otherwise) in [
        ("plain.csv", plain.clone().into_bytes(), "", ""),
        ("excel.csv", format!("\u{feff}{},,,,\r\n", plain.replace('\n', "\r\n")).into(), "", ""),
        ("padded.csv", by_time(&values, " , ").into(), "", ""),
        ("wide.tsv", wide(&by_time(&values, "\t")), "", ""),
        ("titled.csv", format!("Recorded in May\n{plain}").into(), "--skip-rows 1", "--skip-rows"),
        ("sheet.csv", format!("Recorded in May,,,,\n{plain}").into(), "--skip-rows 1", "--skip-rows"),
        ("semicolons.csv", by_time(&values, ";").into(), "--delimiter ;", "--delimiter"),
        ("european.tsv", european.replace(';', "\t").into(), "--decimal-comma", "--decimal-comma"),
    ] {
        fs::write(scratch.path(name), bytes).unwrap();
        let found = grams(&scratch, &format!("{name} {BY_TIME} {flags}"));
        assert_close(&found["gram"], &expected["gram"], 1e-12);
        assert_eq!(found["labels"], json!([["0", "4", "8", "12", "16"], CHANNELS]), "{name}");
        if !flags.is_empty() {
            scratch.fails(1, &format!("grams {name} {BY_TIME}"), &[name, otherwise]);
        }
    }
    assert!(
        scratch.ok("inspect plain.csv").contains("fit plain.csv --sample epoch --modes time --columns '*'\n")
    );
    let in_sql = "SELECT tensor_grams(x) AS g FROM samples('semicolons.csv', {sample: 'epoch', modes: 'time', columns: '*', delimiter: ';'})";
    assert_close(&scratch.sql(in_sql)[0]["g"]["gram"], &expected["gram"], 1e-12);
    assert_eq!(scratch.sql("SELECT sum(time) AS t FROM 'plain.csv'"), [json!({"t": 1600})]);

    fs::write(scratch.path("stray.csv"), format!("{plain}e9,20,1,oops,3\n")).unwrap();
    scratch.fails(
        1,
        &format!("grams stray.csv {BY_TIME}"),
        &["\"C 3\" is not all numbers: row 202 has \"oops\""],
    );
    fs::write(scratch.path("bare.csv"), values.chunks(15).map(|row| row.iter().join(",")).join("\n"))
        .unwrap();
    scratch.fails(1, "grams bare.csv --columns * --shape 5,3", &["--header no"]);
    assert_close(
        &grams(&scratch, "bare.csv --columns * --shape 5,3 --header no")["gram"],
        &expected["gram"],
        1e-12,
    );
}

#[test]
fn a_column_of_whole_numbers_may_turn_out_to_have_fractions() {
    let scratch = Scratch::new();
    fs::write(scratch.path("late.csv"), format!("a,b\n{}0.5,NA\n", "1,2\n".repeat(200_000))).unwrap();
    assert_eq!(
        scratch.sql("SELECT sum(a) AS a, count(b) AS b FROM 'late.csv'"),
        [json!({"a": 200_000.5, "b": 200_000})]
    );
}

#[test]
fn npy_files_give_the_grams_of_the_tensors() {
    let (scratch, values) = samples();
    let npy = |name: &str, header: &str, values: Vec<[u8; 8]>| {
        let header = format!("{{{header}, 'shape': (40, 5, 3), }}\n");
        fs::write(
            scratch.path(name),
            [
                b"\x93NUMPY\x01\x00",
                &(header.len() as u16).to_le_bytes()[..],
                header.as_bytes(),
                &values.concat(),
            ]
            .concat(),
        )
        .unwrap();
    };
    npy("c.npy", "'descr': '<f8', 'fortran_order': False", values.iter().map(|x| x.to_le_bytes()).collect());
    let turned = iproduct!(0..3, 0..5, 0..40).map(|(k, j, i)| values[15 * i + 3 * j + k].to_be_bytes());
    npy("f.npy", "'descr': '>f8', 'fortran_order': True", turned.collect());
    for input in ["c.npy", "f.npy"] {
        assert_close(&grams(&scratch, input)["gram"], &grams(&scratch, "x.parquet")["gram"], 1e-12);
    }
    assert_eq!(
        (&grams(&scratch, "c.npy c.npy")["n"], &grams(&scratch, "f.npy --shape 40,5,3")["n"]),
        (&json!(80), &json!(1))
    );
    npy("objects.npy", "'descr': '|O', 'fortran_order': False", Vec::new());
    npy("short.npy", "'descr': '<f8', 'fortran_order': False", vec![[0; 8]]);
    npy("deep.npy", &format!("'descr': {}", "[".repeat(5000)), Vec::new());
    for (name, says) in [
        ("objects", "not plain real numbers"),
        ("short", "8 bytes of values"),
        ("deep", "not plain real numbers"),
    ] {
        scratch.fails(1, &format!("grams {name}.npy"), &[name, says]);
    }
}

#[test]
fn a_window_spans_neither_two_recordings_nor_a_gap() {
    let scratch = Scratch::new();
    let row = |(recording, at): (usize, usize)| {
        format!("r{recording},{},{at},{}", 0.1 * at as f64, 100 * recording)
    };
    let rows = iproduct!(1..3, 0..12).filter(|&at| at != (1, 5)).map(row).join("\n");
    fs::write(scratch.path("long.csv"), format!("run,time,ch_a,ch_b\n{rows}")).unwrap();
    let firsts = |more: &str| {
        let settings = format!("{{sample: 'run', modes: 'time', columns: 'ch_*', window: 4{more}}}");
        let rows = scratch.sql(&format!("SELECT x FROM samples('long.csv', {settings}) ORDER BY run, time"));
        let windows =
            rows.iter().map(|row| numbers(&row["x"])).inspect(|x| assert_eq!(x[6..], [x[0] + 3.0, x[1]]));
        windows.map(|x| (x[0] + x[1]) as usize).collect_vec()
    };
    assert_eq!(firsts(""), [100, 106, 200, 204, 208]);
    assert_eq!(firsts(", step: 3"), [100, 106, 200, 203, 206]);
    assert_eq!(firsts(", step: 7"), [100, 106, 200, 207]);
    scratch.fails(1, "fit long.csv --modes time --columns ch_* --window 4", &["two rows have", "--sample"]);
    scratch.fails(
        1,
        "fit long.csv --sample run --modes time --columns ch_* --window 13",
        &["shorter --window"],
    );
    fs::write(scratch.path("long.csv"), format!("run,time,ch_a,ch_b\n{}", rows.lines().rev().join("\n")))
        .unwrap();
    assert_eq!(firsts(""), [100, 106, 200, 204, 208]);
}

#[test]
fn indices_are_left_out_by_label_or_by_number() {
    let (scratch, values) = samples();
    fs::write(scratch.path("t.csv"), by_time(&values, ",")).unwrap();
    let kept =
        values.iter().enumerate().filter(|(at, _)| at % 3 != 1 && at / 3 % 5 < 2).map(|(_, &x)| x).collect();
    scratch.write("kept.parquet", &tensors(&[2, 2], kept, Width::F64), 16);
    for input in [
        "x.parquet --omit 2=2 --keep 1=1,2".into(),
        format!("t.csv {BY_TIME} --omit 'column=C 3' --omit time=8,12,16"),
    ] {
        assert_close(&grams(&scratch, &input)["gram"], &grams(&scratch, "kept.parquet")["gram"], 1e-12);
    }
    scratch.fails(2, &format!("grams t.csv {BY_TIME} --omit time=2"), &["no index '2'", "0, 4, 8, 12, 16"]);
    scratch.fails(2, "grams x.parquet --omit channel=1", &["no mode 'channel'"]);
}

#[test]
fn an_extension_decides_the_format_and_labels_stay_text() {
    let (scratch, values) = samples();
    fs::write(scratch.path("t.csv"), by_time(&values, ",")).unwrap();
    scratch.ok(&format!("fit t.csv {BY_TIME} -o model.parquet"));
    scratch.ok(&format!("score t.csv {BY_TIME} --model model.parquet -o scores.tsv"));
    assert!(
        fs::read_to_string(scratch.path("scores.tsv"))
            .unwrap()
            .starts_with("epoch\tlog_likelihood\tmahalanobis\ne0\t-")
    );
    scratch.ok("edges model.parquet --mode column -o edges.csv");
    let edges = fs::read_to_string(scratch.path("edges.csv")).unwrap();
    assert!(edges.lines().count() == 4 && edges.contains("\n2,1,3,Fz,'=O1,"), "{edges}");
    scratch.fails(1, "edges model.parquet -o edges.xlsx", &[".csv"]);
}

#[test]
fn inspect_sees_masks_doses_dead_channels_and_genes_with_the_names_of_modes() {
    let scratch = Scratch::new();
    let suggests = |select: &str, flags: &str| {
        let query = format!("COPY (SELECT {select}) TO 'table.csv'");
        assert_eq!(scratch.run_words(&["sql", &query, "--overwrite"]).status, Some(0));
        let answer = scratch.ok("inspect table.csv");
        assert!(answer.contains(&format!("fit table.csv {flags}\n")), "{answer}");
    };
    let grid =
        "value / 24 AS day, value % 2 AS hour, value / 2 % 3 AS lat, value / 6 % 4 AS lon, sin(value) AS t2m";
    suggests(
        &format!("{grid} FROM range(240) WHERE value / 2 % 12 > 1"),
        "--sample day --modes hour,lat,lon --value t2m --join lat,lon",
    );
    suggests(
        "value / 4 AS subject, value % 4 * 0.5 AS dose, sin(value) AS response FROM range(40)",
        "--sample subject --modes dose --value response",
    );
    suggests(
        "value / 4 AS epoch, value % 4 AS time, sin(value) AS fz, NULL::DOUBLE AS cz FROM range(40)",
        "--sample epoch --modes time --columns '*'",
    );
    let gene = |at: usize| {
        format!("sin(value + {at}) AS {}", if at == 12 { "lat".into() } else { format!("g{at}") })
    };
    suggests(
        &format!("'c' || value AS cell, {} FROM range(9)", (0..30).map(gene).join(",")),
        "--modes cell --columns '*'",
    );
}

#[test]
fn ordinary_slips_get_their_own_messages() {
    let (scratch, values) = samples();
    fs::write(scratch.path("t.csv"), by_time(&values, ",")).unwrap();
    let header = by_time(&values, ",").lines().next().unwrap().to_owned();
    let fit =
        format!("fit t.csv --sample epoch --modes time --columns {}", header.rsplit(',').next().unwrap());
    scratch.ok(&format!("{fit} --output model.csv"));
    scratch.fails(1, &format!("{fit},nonsense"), &["matches 'nonsense'"]);
    scratch.fails(
        1,
        &format!("{fit} --where epoch=first"),
        &["--where names the column first", "single quotes"],
    );
    scratch.fails(1, &fit.replace("--sample epoch ", ""), &["more than once", "--sample"]);
    scratch.fails(1, "edges model.csv", &["only from Parquet"]);
}
