//! Object stores, against servers on loopback with static credentials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kronfusion_core::Width;
use tokio::runtime::Runtime;

use crate::servers::{self, Fault, KEY, SECRET};
use crate::support::{Scratch, assert_close, drifting, tensors};

pub fn s3_environment(endpoint: SocketAddr, secret: &str) -> Vec<(&'static str, String)> {
    vec![
        ("AWS_ENDPOINT_URL", format!("http://{endpoint}")),
        ("AWS_ACCESS_KEY_ID", KEY.into()),
        ("AWS_SECRET_ACCESS_KEY", secret.into()),
    ]
}

/// A bucket `lab` with a folder of three parts, one of which takes several requests.
fn bucket(public: bool) -> (Scratch, Runtime, SocketAddr) {
    let (mut scratch, runtime) = (Scratch::new(), Runtime::new().unwrap());
    for (name, n) in [("day=1/a b", 1200), ("day=2/a", 40), ("day=2/b", 30)] {
        scratch.write(
            &format!("store/lab/eeg/{name}.parquet"),
            &tensors(&[33, 36], drifting(&[33, 36], n), Width::F64),
            1100,
        );
    }
    let address = runtime.block_on(servers::s3(&scratch.path("store"), public));
    scratch.environment = s3_environment(address, SECRET);
    (scratch, runtime, address)
}

#[test]
fn s3_gives_what_the_disk_gives_through_faults_too() {
    let (mut scratch, runtime, address) = bucket(false);
    let expected = scratch.json("grams store/lab/eeg").remove(0);
    assert_eq!(scratch.json("grams 's3://lab/eeg/*/b.parquet' --where 'day = 2'")[0]["grams"]["n"], 30);
    assert_close(
        &scratch.json("fit s3://lab/eeg/ --memory-limit 8M")[0]["model"]["precision"],
        &scratch.json("fit store/lab/eeg")[0]["model"]["precision"],
        1e-5,
    );
    // The phase moves the faults over the listing, the footers, the pages and the upload.
    for phase in 0..5 {
        scratch.environment =
            s3_environment(runtime.block_on(servers::unreliable(address, 2 * phase + 5)), SECRET);
        scratch.ok(&format!("grams s3://lab/eeg -o s3://lab/out/{phase}.parquet"));
        let found = scratch.json(&format!("grams s3://lab/out/{phase}.parquet")).remove(0);
        assert_eq!(found["grams"]["n"], 1270);
        assert_close(&found["grams"]["gram"], &expected["grams"]["gram"], 1e-12);
    }
    scratch.fails(1, "grams s3://lab/eeg -o s3://lab/out/0.parquet", &["exists already"]);
    scratch.ok("sql \"COPY (SELECT 1 AS a) TO 's3://lab/out/0.parquet'\" --overwrite");
    assert_eq!(scratch.sql("SELECT a FROM 's3://lab/out/0.parquet'")[0]["a"], 1);
}

#[test]
fn a_store_without_conditional_writes_takes_an_output_and_keeps_it() {
    let (mut scratch, runtime, address) = bucket(false);
    let old = |_, head: &str| head.contains("if-none-match").then_some(Fault::Status("501 Not Implemented"));
    scratch.environment = s3_environment(runtime.block_on(servers::proxy(address, old)), SECRET);
    scratch.ok("grams s3://lab/eeg/day=2 -o s3://lab/grams.parquet");
    scratch.fails(1, "grams s3://lab/eeg -o s3://lab/grams.parquet", &["exists already"]);
    assert_eq!(scratch.json("grams s3://lab/grams.parquet")[0]["grams"]["n"], 70);
}

#[test]
fn a_read_that_always_fails_is_retried_by_one_layer_only() {
    let ((mut scratch, runtime, address), reads) = (bucket(false), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&reads);
    let busy = move |_, head: &str| {
        let fault = head.contains("range: bytes").then_some(Fault::Status("503 Slow Down"));
        fault.inspect(|_| _ = counter.fetch_add(1, Relaxed))
    };
    scratch.environment = s3_environment(runtime.block_on(servers::proxy(address, busy)), SECRET);
    scratch.fails(1, "grams s3://lab/eeg/day=2/a.parquet", &["s3://lab/eeg/day=2/a.parquet", "503"]);
    assert_eq!(reads.load(Relaxed), 11);
}

#[test]
fn refusals_are_one_line_without_secrets() {
    let (mut scratch, _runtime, address) = bucket(false);
    let mut messages = vec![
        scratch.fails(1, "fit s3://nowhere/eeg/", &["s3://nowhere/eeg/: the bucket does not exist"]),
        scratch.fails(1, "fit s3://lab/nothing.parquet", &["it does not exist"]),
        scratch.fails(1, "fit s3://lab/eeg/ --anonymous", &["access was denied"]),
        scratch.fails(
            1,
            &format!("fit http://user:{SECRET}@{address}/lab/x.parquet"),
            &["may not hold a password"],
        ),
        scratch.fails(1, &format!("fit http://{address}/lab/x.parquet?token={SECRET}"), &["query string"]),
    ];
    scratch.environment = s3_environment(address, &format!("wrong-{SECRET}"));
    for line in [
        "fit s3://lab/eeg/",
        "fit s3://lab/eeg/day=2/a.parquet",
        "fit trials.parquet -o s3://lab/model.parquet",
    ] {
        messages.push(scratch.fails(1, line, &["access was denied", "credentials"]));
    }
    assert!(
        messages.iter().all(|message| message.lines().count() == 1
            && !message.contains(SECRET)
            && !message.contains(KEY)),
        "{messages:?}"
    );
}

#[test]
fn a_public_bucket_is_read_anonymously_and_over_http() {
    let (scratch, _runtime, address) = bucket(true);
    assert_eq!(scratch.json("grams s3://lab/eeg/day=2 --anonymous")[0]["grams"]["n"], 70);
    assert_eq!(
        scratch.json(&format!("grams http://{address}/lab/eeg/day=1/a%20b.parquet"))[0]["grams"]["n"],
        1200
    );
}
