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

#[test]
fn the_last_write_survives_a_reset_and_a_key_that_may_not_be_looked_for() {
    let (mut scratch, runtime, address) = bucket(false);
    let writes = Arc::new(AtomicUsize::new(0));
    let fault = move |_, head: &str| match head {
        _ if head.starts_with("HEAD /lab/out.parquet") => Some(Fault::Status("403 Forbidden")),
        _ if head.contains("if-none-match") && writes.fetch_add(1, Relaxed) < 2 => Some(Fault::Reset),
        _ => None,
    };
    scratch.environment = s3_environment(runtime.block_on(servers::proxy(address, fault)), SECRET);
    scratch.ok("grams s3://lab/eeg/day=2 -o s3://lab/out.parquet");
    scratch.fails(1, "grams s3://lab/eeg -o s3://lab/out.parquet", &["exists already"]);
    assert_eq!(scratch.json("grams store/lab/out.parquet")[0]["grams"]["n"], 70);
}

#[test]
fn a_glob_lists_only_what_it_can_match_and_a_log_above_it_is_seen() {
    let (mut scratch, runtime, address) = bucket(false);
    let is_wide = |head: &str| head.contains("list-type") && !head.contains("prefix=");
    let fault = move |_, head: &str| is_wide(head).then_some(Fault::Status("400 Bad Request"));
    scratch.environment = s3_environment(runtime.block_on(servers::proxy(address, fault)), SECRET);
    assert_eq!(scratch.json("grams 's3://lab/ee*/day=2'")[0]["grams"]["n"], 70);
    std::fs::write(scratch.path("store/lab/eeg/_delta_log/0.json"), "{}").unwrap();
    for path in ["eeg/day=2/", "eeg/day=2/a.parquet", "eeg/day*/b.parquet", "ee*/day=2"] {
        scratch.fails(1, &format!("grams 's3://lab/{path}'"), &["Delta"]);
    }
}

#[test]
fn a_url_keeps_its_escaped_slashes_and_needs_no_head() {
    let (scratch, runtime, address) = bucket(true);
    let fault = |_, head: &str| {
        (!head.starts_with("GET /lab/eeg%2Fday=2/a.parquet ")).then_some(Fault::Status("405 No"))
    };
    let address = runtime.block_on(servers::proxy(address, fault));
    assert_eq!(
        scratch.json(&format!("grams http://{address}/lab/eeg%2Fday=2/a.parquet"))[0]["grams"]["n"],
        40
    );
}

#[test]
fn a_redirect_does_not_lead_a_worker_out_of_what_it_may_read() {
    use kronfusion_cluster::{Cluster, Token, Worker};
    let (_scratch, runtime, address) = bucket(true);
    let moved = format!("302 Found\r\nlocation: http://{address}/lab/eeg/day=2/a.parquet").leak();
    let front = runtime.block_on(servers::proxy(address, |_, _: &str| Some(Fault::Status(moved))));
    let count = |allowed: Vec<String>| {
        runtime.block_on(async {
            let token = Token::new("a long random secret").unwrap();
            let worker =
                Worker::new(kronfusion::session(), token.clone(), &allowed)?.listen("127.0.0.1:0")?;
            let ctx = kronfusion::session();
            Cluster::at(&[worker.url()], token)?.attach(&ctx);
            tokio::spawn(worker.serve());
            ctx.sql(&format!("SELECT sum(id) FROM 'http://{front}/open/a.parquet'")).await?.collect().await
        })
    };
    let refusal = count(vec![format!("http://{front}/open")]).unwrap_err().to_string();
    assert!(refusal.contains("redirects") && refusal.contains("--allow"), "{refusal}");
    assert!(count(vec![format!("http://{front}/open"), format!("http://{address}/lab")]).is_ok());
}

#[test]
fn settings_that_no_request_can_hold_are_named_and_never_quoted() {
    let (mut scratch, _runtime, address) = bucket(false);
    scratch.environment = s3_environment(address, &format!("{SECRET}\n"));
    scratch.ok("grams s3://lab/eeg/day=2");
    for (name, value) in
        [("AWS_ENDPOINT_URL", address.to_string()), ("AWS_SESSION_TOKEN", "hidden\nwords".into())]
    {
        scratch.environment = s3_environment(address, SECRET);
        scratch.environment.push((name, value));
        assert!(!scratch.fails(1, "grams s3://lab/eeg", &[name]).contains("hidden"));
    }
}
