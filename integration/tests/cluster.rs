//! Worker processes on loopback, over an S3 server: results, faults and refusals.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use kronfusion_cluster::{Cluster, Token, Url, WorkerResolver};
use kronfusion_core::Width;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::manual::blocks;
use crate::servers::{self, Relay, SECRET};
use crate::stores::s3_environment;
use crate::support::{Ran, Scratch, assert_close, assert_same, drifting, repository, tensors};

#[path = "../../examples/distributed.rs"]
mod distributed;

const TOKEN: &str = "test-token-value";
const SHAPE: [usize; 2] = [33, 36];

struct Worker {
    process: Child,
    url: String,
}

impl Worker {
    fn start(mut command: Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, url: line.strip_prefix("listening on ").unwrap().into() }
    }

    fn address(&self) -> SocketAddr {
        self.url.split_once("://").unwrap().1.parse().unwrap()
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn urls(workers: &[Worker]) -> String {
    workers.iter().map(|worker| &worker.url).join(",")
}

/// A bucket `lab`, whose folder `eeg` has 960 samples in 32 row groups, over two days.
struct Lab {
    scratch: Scratch,
    runtime: Runtime,
    store: SocketAddr,
}

impl Lab {
    fn new() -> Self {
        let (mut scratch, runtime) = (Scratch::new(), Runtime::new().unwrap());
        let all = tensors(&SHAPE, drifting(&SHAPE, 960), Width::F32);
        scratch.write("store/lab/eeg/day=1/a.parquet", &all.slice(0, 600), 30);
        scratch.write("store/lab/eeg/day=2/a.parquet", &all.slice(600, 360), 30);
        let store = runtime.block_on(servers::s3(&scratch.path("store"), false));
        scratch.environment = s3_environment(store, SECRET);
        scratch.environment.push(("KRONFUSION_TOKEN", TOKEN.into()));
        Self { scratch, runtime, store }
    }

    fn command(&self, flags: &str) -> Command {
        self.scratch.command(&shlex::split(&format!("worker --listen 127.0.0.1:0 {flags}")).unwrap())
    }

    fn workers(&self, count: usize) -> Vec<Worker> {
        (0..count).map(|_| Worker::start(self.command("--threads 2 --allow s3://lab/eeg ."))).collect()
    }

    /// A worker that gets the footer of its file, and then waits for its pages.
    fn stalled_worker(&self) -> (Worker, Relay) {
        let relay = self.runtime.block_on(Relay::to(self.store, 100_000));
        let mut command = self.command("--allow s3://lab");
        command.envs(s3_environment(relay.address, SECRET));
        (Worker::start(command), relay)
    }

    /// Runs a command, and `interfere` once a relay is holding it up.
    fn run_and(&self, line: &str, stalled: &Relay, interfere: impl FnOnce()) -> Ran {
        std::thread::scope(|scope| {
            let job = scope.spawn(|| self.scratch.run(line));
            wait_until("the scan has begun", || stalled.is_stalled());
            interfere();
            job.join().unwrap()
        })
    }
}

fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn any_number_of_workers_gives_the_model_of_one_machine() {
    let lab = Lab::new();
    let (expected, workers) = (lab.scratch.json("fit s3://lab/eeg --tol 1e-9").remove(0), lab.workers(16));
    for count in [1, 3, 16] {
        let line = format!("fit s3://lab/eeg --tol 1e-9 --format json --workers {}", urls(&workers[..count]));
        let ran = lab.scratch.run(&line);
        let found: Value = serde_json::from_str(&ran.stdout).expect(&ran.stderr);
        assert!(found["model"]["n"] == 960 && found["model"]["passes"].as_u64() > Some(1), "{ran:?}");
        assert_close(&found["model"]["precision"], &expected["model"]["precision"], 1e-8);
        let read = |worker: &Worker| ran.stderr.contains(&format!("worker {}: read ", worker.url));
        assert!(workers[..count].iter().all(read) && !ran.stderr.contains("read 0 B"), "{}", ran.stderr);
    }
}

#[test]
fn every_function_and_layout_gives_the_same_on_workers() {
    let lab = Lab::new();
    let (scratch, workers) = (&lab.scratch, lab.workers(3));
    scratch.write("small/a.parquet", &tensors(&[3, 4], drifting(&[3, 4], 200), Width::F64), 23);
    let flat = "arrow_cast(x, 'List(Float64)')";
    scratch.sql(&format!(
        "CREATE VIEW t AS SELECT id, id % 3 AS site, x FROM 'small';
         COPY t TO 'sites/' STORED AS PARQUET PARTITIONED BY (site);
         COPY (SELECT id, {flat} AS v FROM t) TO 'flat.parquet';
         COPY (SELECT id, v[1] AS a1, v[2] AS a2, v[3] AS a3, v[4] AS a4 FROM 'flat.parquet') TO 'wide.parquet';
         COPY (SELECT id, 'c' || (k / 4) AS channel, 10 * (k % 4) AS time, v[k + 1] AS value
               FROM (SELECT id, {flat} AS v FROM t), (SELECT value AS k FROM range(12))) TO 'long.parquet';
         COPY (SELECT * FROM 'long.parquet' WHERE (id + time) % 17 > 0) TO 'holed.parquet';
         COPY (SELECT site, tensor_grams(x) AS grams FROM t GROUP BY site) TO 'grams.parquet';
         COPY (SELECT flip_flop(x) AS model FROM t) TO 'model.parquet';
         COPY (SELECT site, flip_flop(x) AS model FROM t GROUP BY site) TO 'models.parquet'"
    ));
    let model = "(SELECT model FROM 'model.parquet')";
    let (halves, eeg) =
        ("SELECT 2 AS part, x FROM 'small' UNION ALL SELECT 1, x FROM 'sites'", "'s3://lab/eeg'");
    let queries = [
        format!("SELECT partial_traces(x, {model})['gram'], count(*), max(id) FROM 'small' WHERE id > 7"),
        format!("SELECT id FROM 'small' ORDER BY mahalanobis(x, {model}) DESC LIMIT 5"),
        format!("SELECT id, whiten(x, {model}) FROM 'small' WHERE log_likelihood(x, {model}) > -12 ORDER BY id"),
        format!("SELECT tensor_grams(sample_tensor({model}, id))['gram'] FROM 'small'"),
        "SELECT avg(mahalanobis(x, (SELECT flip_flop(x, {tol: 1e-10}) FROM 'small'))) FROM 'small'".into(),
        "SELECT site, partial_traces(x, model)['gram'] FROM 'sites' JOIN 'models.parquet' USING (site) GROUP BY site ORDER BY site".into(),
        "SELECT site, gemini(x, {rho: 0.1})['precision'] FROM 'sites' GROUP BY ROLLUP (site) ORDER BY site".into(),
        "SELECT tlasso(x, {rho: 0.1, tol: 1e-9})['precision'], cardinality(teralasso_path(x)) FROM 'small'".into(),
        "SELECT flip_flop(x, {tol: 1e-9})['precision'] FROM (SELECT x FROM 's3://lab/eeg/day=1' UNION ALL SELECT x FROM 's3://lab/eeg' WHERE day = 2)".into(),
        "SELECT count(*) FROM (SELECT x FROM 'small' LIMIT 7)".into(),
        "SELECT sum(id) FROM (SELECT id FROM 'small' WHERE id > 3 LIMIT 4294967297)".into(),
        "SELECT array_agg(id)[1000], first_value(day), last_value(id) FROM 's3://lab/eeg'".into(),
        format!("SELECT part FROM ({halves}) ORDER BY part LIMIT 3"),
        format!("SELECT DISTINCT part, count(*) OVER (ORDER BY part) FROM ({halves}) ORDER BY 1"),
        format!("SELECT part, tensor_grams(x)['n'] FROM ({halves}) GROUP BY part ORDER BY part"),
        format!("SELECT flip_flop(x, {{tol: 1e-9}})['precision'] FROM {eeg} GROUP BY round(id % 2 / 2.0 - 0.25)"),
        format!("SELECT flip_flop(whiten(x, k), {{tol: 1e-9}})['precision'] FROM {eeg}, (SELECT flip_flop(x, {{tol: 1e-9}}) AS k FROM {eeg} WHERE day = 1)"),
        "SELECT count(*), flip_flop(x) FROM 'small' WHERE id < 0".into(),
        format!("SELECT sum({0}) FROM 'small' WHERE {0} > 9", (0..75).map(|at| format!("id + {at}")).join(" - 2 * ") + " + 99999"),
        "SELECT sum(arrow_cast(id, 'Float16') * arrow_cast(0.5, 'Float16')) FROM 'small' WHERE arrow_cast(id, 'Float16') > arrow_cast(7, 'Float16')".into(),
        "SELECT a.site, count(b.id) FROM 'sites' AS a LEFT JOIN 'small' AS b ON a.id = 2 * b.id GROUP BY 1 ORDER BY 1".into(),
        "SELECT site, n, last FROM (SELECT site, flip_flop(x)['n'] AS n FROM 'sites' GROUP BY site) FULL JOIN (SELECT site, max(id) AS last FROM 'sites' GROUP BY site) AS b USING (site) ORDER BY 1".into(),
        "SELECT id % 50 AS k, flip_flop(x)['problem'], tensor_grams(x)['gram'] FROM 'small' GROUP BY 1 ORDER BY 1".into(),
        "SELECT site, sylvester(x, {rho: 0.05, tol: 1e-9})['precision'] FROM 'sites' GROUP BY site ORDER BY site".into(),
        "SELECT edge_tests(x, id % 20, {tol: 1e-10}), separability(x, {tol: 1e-10}) FROM 'small'".into(),
        "SELECT id FROM 'small' LIMIT 3 OFFSET 100".into(),
        "SELECT day, id FROM 's3://lab/eeg' LIMIT 2".into(),
    ];
    let commands = [
        "grams s3://lab/eeg --group-by day --mean grand",
        "fit s3://lab/eeg --group-by day --tol 1e-9 --threads 1",
        "fit sites --group-by site --start models.parquet --tol 1e-9",
        "fit grams.parquet --method teralasso --rho 0.05 --tol 1e-9",
        "grams flat.parquet --shape 4,3 --order F",
        "grams wide.parquet --columns 'a*'",
        "grams long.parquet --sample id --modes channel,time --value value",
        "fit long.parquet --sample id --modes channel,time --value value --tol 1e-9",
        "fit holed.parquet --sample id --modes channel,time --value value --missing em --tails 6 --tol 1e-9",
        "impute holed.parquet --sample id --modes channel,time --value value --model model.parquet",
        "fit small --transform normal_scores --shrinkage auto --tol 1e-9",
        "test s3://lab/eeg --compare day --tol 1e-9",
        "grams wide.parquet --modes id --columns 'a*' --window 4",
        "score small --model model.parquet",
        "score sites --model models.parquet --where 'id % 2 = 0'",
    ];
    let queries = queries.iter().map(|query| format!("sql {}", shlex::try_quote(query).unwrap()));
    for line in queries.chain(commands.map(String::from)) {
        let expected = scratch.json(&line);
        assert!(!expected.is_empty(), "{line}");
        for workers in [&workers[..1], &workers] {
            let found = scratch.json(&format!("{line} --workers {}", urls(workers)));
            assert_same(&found.into(), &expected.clone().into(), 1e-7, &line);
        }
    }

    let mut values = drifting(&[3, 4], 90);
    values[12 * 70] = f64::NAN;
    scratch.write("bad.parquet", &tensors(&[3, 4], values, Width::F64), 10);
    scratch.fails(
        1,
        &format!("fit bad.parquet --workers {}", urls(&workers)),
        &["bad.parquet, row 71", "NaN"],
    );
}

#[test]
fn traffic_does_not_grow_with_the_samples() {
    let lab = Lab::new();
    let workers = lab.workers(2);
    lab.scratch.ok("fit s3://lab/eeg --group-by day --output models.parquet");
    let traffic = |command: &str, copies: usize| {
        let relay = |worker: &Worker| lab.runtime.block_on(Relay::to(worker.address(), usize::MAX));
        let relays = workers.iter().map(relay).collect_vec();
        let (inputs, urls) =
            ("store/lab/eeg ".repeat(copies), relays.iter().map(|relay| relay.address).join(","));
        let rows = lab.scratch.json(&format!("{command} {inputs} --workers {urls}"));
        let scans = rows[0]["model"]["passes"].as_u64().unwrap_or(1) as usize;
        relays.iter().map(|relay| relay.bytes.load(Relaxed)).sum::<usize>() / scans
    };
    let one_copy = 960 * SHAPE.iter().product::<usize>() * 4;
    let own_models = "SELECT avg(mahalanobis(x, k)) FROM t JOIN (SELECT day, gemini(x, {rho: 0.1}) AS k FROM t GROUP BY day) AS m USING (day)";
    assert!(traffic(&format!("sql '{own_models}' --table t=s3://lab/eeg"), 0) < one_copy / 4);
    for command in ["grams", "fit", "fit --group-by day --start models.parquet --tol 1e-9"] {
        let (few, many) = (traffic(command, 1), traffic(command, 10));
        assert!(many < 2 * few && many < one_copy / 4, "{command}: {few} and {many} bytes a scan");
    }
}

/// Writes a long table of 6 by 8 samples, with its cells in no order, and gives the flags that read it.
fn long_table(scratch: &Scratch, name: &str, samples: usize) -> String {
    scratch.sql(&format!(
        "COPY (SELECT value / 48 AS id, value % 6 AS channel, value / 6 % 8 AS time, sin(value * value % 1009) AS v
               FROM range({}) ORDER BY value * 7919 % 10007) TO '{name}' OPTIONS (max_row_group_size 4000)",
        48 * samples
    ));
    format!("{name} --sample id --modes channel,time --value v")
}

/// The bytes that the driver was sent, by its own account.
fn returned(ran: &Ran) -> f64 {
    let amounts = ran.stderr.lines().filter_map(|line| line.split_once("returned ")?.1.split_once(' '));
    let scale =
        |unit: &str| 1000f64.powi(["B", "kB", "MB"].iter().position(|known| *known == unit).unwrap() as i32);
    amounts.map(|(number, unit)| number.parse::<f64>().unwrap() * scale(unit)).sum()
}

#[test]
fn a_long_table_is_put_together_on_the_workers() {
    let lab = Lab::new();
    let (scratch, running) = (&lab.scratch, lab.workers(2));
    let workers = urls(&running);
    let [few, many] = [200, 2000].map(|samples| {
        let job = format!("grams {}", long_table(scratch, &format!("long{samples}.parquet"), samples));
        let ran = scratch.run(&format!("{job} --format json --workers {workers}"));
        assert_same(
            &serde_json::from_str(&ran.stdout).expect(&ran.stderr),
            &scratch.json(&job)[0],
            1e-10,
            &job,
        );
        returned(&ran)
    });
    assert!(few > 0.0 && many < 1.5 * few, "{few} and {many} bytes");
    let cells =
        "SELECT tensor_agg(v, [channel + 1, time + 1], [6, 8]) AS x FROM 'long200.parquet' GROUP BY id";
    let plan = scratch.ok(&format!("sql \"EXPLAIN SELECT flip_flop(x) FROM ({cells})\" --workers {workers}"));
    assert!(["Stage 1", "Stage 2", "NetworkShuffleExec"].iter().all(|words| plan.contains(words)), "{plan}");
}

#[test]
fn groups_are_solved_on_the_workers_in_the_words_of_the_driver() {
    let (lab, job) = (Lab::new(), "fit trials.parquet --group-by id --where 'id < 3' --format json");
    let workers = lab.workers(2);
    let (found, expected) =
        (lab.scratch.run(&format!("{job} --workers {}", urls(&workers))), lab.scratch.run(job));
    assert!(found.stdout == expected.stdout && found.stdout.contains("--"), "{found:?}");
}

#[test]
fn a_worker_that_falls_behind_takes_fewer_row_groups() {
    let lab = Lab::new();
    let (slow, store) = lab.stalled_worker();
    let fast = lab.runtime.block_on(Relay::to(lab.store, usize::MAX));
    let mut command = lab.command("--allow s3://lab");
    command.envs(s3_environment(fast.address, SECRET));
    let sound = Worker::start(command);
    let (inputs, stored) = ("s3://lab/eeg ".repeat(8), 8 * 960 * SHAPE.iter().product::<usize>() * 4);
    let ran = lab.run_and(
        &format!("grams {inputs} --format json --workers {},{}", slow.url, sound.url),
        &store,
        || {
            wait_until("the other has read four fifths", || fast.bytes.load(Relaxed) > stored / 5 * 4);
            store.resume();
        },
    );
    assert!(ran.stdout.contains("\"n\":7680") && !ran.stderr.contains("took over"), "{ran:?}");
}

#[test]
fn a_worker_that_dies_in_a_shuffle_costs_no_row() {
    let lab = Lab::new();
    let job = format!("grams {}", long_table(&lab.scratch, "store/lab/eeg/long.parquet", 2000));
    let (others, (victim, store)) = (lab.workers(2), lab.stalled_worker());
    let remote = job.replace("store/", "s3://");
    let ran = lab.run_and(
        &format!("{remote} --format json --workers {},{}", victim.url, urls(&others)),
        &store,
        || victim.signal("KILL"),
    );
    let warnings = ran.stderr.lines().filter(|line| line.contains("took over")).collect_vec();
    assert!(warnings.len() == 1 && warnings[0].contains(&victim.url), "{ran:?}");
    assert_same(&serde_json::from_str(&ran.stdout).unwrap(), &lab.scratch.json(&job)[0], 1e-10, &job);
}

#[test]
fn the_functions_run_in_an_embedders_cluster() {
    distributed::main().unwrap();
    let (scratch, runtime) = (Scratch::new(), Runtime::new().unwrap());
    let rows = |ctx: &SessionContext, sql: &str| {
        let batches = runtime.block_on(async { ctx.sql(sql).await?.collect().await }).unwrap();
        datafusion::arrow::util::pretty::pretty_format_batches(&batches).unwrap().to_string()
    };
    let (theirs, local) = (runtime.block_on(distributed::context()).unwrap(), kronfusion::session());
    let samples = tensors(&[3, 4], drifting(&[3, 4], 200), Width::F64);
    scratch.write("stock/a.parquet", &samples.slice(0, 120), 50);
    scratch.write("stock/b.parquet", &samples.slice(120, 80), 50);
    let (trials, stock) = (scratch.path("trials.parquet"), scratch.path("stock"));
    for (name, path) in [("trials", &trials), ("stock", &stock)] {
        rows(&local, &format!("CREATE VIEW {name} AS SELECT * FROM '{}'", path.display()));
    }
    rows(&theirs, "SET distributed.file_scan_config_bytes_per_partition = 100");
    rows(&theirs, &format!("CREATE EXTERNAL TABLE stock STORED AS PARQUET LOCATION '{}/'", stock.display()));
    for sql in [
        "SELECT site, round(flip_flop(x, {tol: 1e-10})['precision'][1][2], 6) FROM trials GROUP BY site ORDER BY site",
        "SELECT id % 2, round(flip_flop(x, {tol: 1e-10})['precision'][1][2], 6) FROM stock GROUP BY 1 ORDER BY 1",
        "SELECT round(avg(mahalanobis(x, m)), 3) AS mean FROM trials, (SELECT flip_flop(x) AS m FROM trials)",
        "SELECT id % 3, count(*) FROM stock GROUP BY 1 ORDER BY 1",
    ] {
        let values = |table: String| table.lines().skip(3).filter(|row| row.starts_with('|')).join("\n");
        assert_eq!(values(rows(&theirs, sql)).replace(' ', ""), values(rows(&local, sql)).replace(' ', ""));
        // EXPLAIN does not go through the engine's planner, which distributes the queries that are not ours.
        let plan = runtime.block_on(async { theirs.sql(sql).await?.create_physical_plan().await }).unwrap();
        let plan = datafusion::physical_plan::displayable(plan.as_ref()).indent(false).to_string();
        assert!(plan.contains("Network"), "{plan}");
    }
}

/// The driver and each worker have a network of their own, joined by a bridge. All are inside one user namespace.
#[cfg(target_os = "linux")]
#[test]
fn workers_on_other_hosts_shuffle_over_tls() {
    const HOSTS: &str = r#"
        set -e
        ip link add switch type bridge && ip addr add 10.0.0.1/24 dev switch && ip link set switch up
        trap 'kill $workers' EXIT
        for host in 2 3; do
            mkfifo ready$host
            unshare --net "$0" worker --listen 0.0.0.0:50051 --allow . --tls-cert tls.crt --tls-key tls.key >ready$host &
            workers="$workers $!"
            read -r _ <ready$host
            ip link add port$host type veth peer name wire netns $! && ip link set port$host master switch up
            nsenter --net --target $! sh -c "ip addr add 10.0.0.$host/24 dev wire && ip link set wire up"
        done
        "$0" "$@" --format json --workers 10.0.0.2:50051,10.0.0.3:50051 --tls-ca tls.crt
    "#;
    let scratch = Scratch::new();
    let pair = rcgen::generate_simple_self_signed(["10.0.0.2".into(), "10.0.0.3".into()]).unwrap();
    std::fs::write(scratch.path("tls.crt"), pair.cert.pem()).unwrap();
    std::fs::write(scratch.path("tls.key"), pair.signing_key.serialize_pem()).unwrap();
    let job = format!("grams {}", long_table(&scratch, "long.parquet", 500));
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net", "sh", "-c", HOSTS, env!("CARGO_BIN_EXE_kronfusion-under-test")])
        .args(job.split(' '))
        .current_dir(scratch.path("."))
        .env_clear()
        .envs([("KRONFUSION_TOKEN", TOKEN), ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")])
        .output();
    let (output, expected) = (output.unwrap(), scratch.json(&job).remove(0));
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !said.contains("took over") && !said.contains("read 0 B"), "{said}");
    assert_same(&serde_json::from_slice(&output.stdout).unwrap(), &expected, 1e-10, &job);
}

#[test]
fn a_lost_worker_costs_a_retry_and_no_row() {
    let lab = Lab::new();
    let others = lab.workers(2);
    let (grams, ids) = ("grams s3://lab/eeg", "sql \"SELECT id, x[1] FROM 's3://lab/eeg' ORDER BY id\"");
    std::thread::scope(|scope| {
        for (command, fault) in
            [(grams, "KILL"), (ids, "KILL"), (grams, "TERM"), (grams, "STOP"), (ids, "cut off")]
        {
            let (lab, others) = (&lab, &others);
            scope.spawn(move || {
                let (victim, store) = lab.stalled_worker();
                let line = lab.runtime.block_on(Relay::to(victim.address(), usize::MAX));
                let job = format!("{command} --format json --workers {},{}", line.address, urls(others));
                let ran = lab.run_and(&job, &store, || match fault {
                    "cut off" => line.stall(),
                    signal => victim.signal(signal),
                });
                assert!(
                    ran.stderr.contains(&format!("took over from worker http://{}", line.address)),
                    "{ran:?}"
                );
                let found =
                    ran.stdout.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()).collect();
                assert_same(&found, &lab.scratch.json(command).into(), 1e-12, fault);
            });
        }
    });
}

#[test]
fn rows_that_a_worker_sent_before_it_died_count_once() {
    let lab = Lab::new();
    let workers = lab.workers(2);
    // The samples come to the driver, where so little memory makes them wait on disk.
    let rows = "CREATE TABLE held AS SELECT x FROM (SELECT x FROM 's3://lab/eeg' UNION ALL SELECT x FROM 's3://lab/eeg')";
    let job = &format!("sql \"{rows}; SELECT tensor_grams(x) FROM held\" --memory-limit 16M");
    let line = lab.runtime.block_on(Relay::to(workers[0].address(), 1_000_000));
    let on_workers = format!("{job} --format json --workers {},{}", line.address, workers[1].url);
    let ran = lab.run_and(&on_workers, &line, || workers[0].signal("KILL"));
    assert!(ran.stderr.contains("took over"), "{ran:?}");
    assert_same(&serde_json::from_str(&ran.stdout).unwrap(), &lab.scratch.json(job)[0], 1e-10, job);
}

#[test]
fn the_job_needs_one_worker_and_names_all_if_none_is_left() {
    let lab = Lab::new();
    let (mut workers, (last, store)) = (lab.workers(2), lab.stalled_worker());
    let (all, down) = (urls(&workers), workers.remove(0).url.clone());
    assert_eq!(lab.scratch.json(&format!("grams s3://lab/eeg --workers {all}"))[0]["grams"]["n"], 960);

    let line = format!("fit s3://lab/eeg --output model.parquet --workers {down},{}", last.url);
    let ran = lab.run_and(&line, &store, || last.signal("KILL"));
    let named = ["no worker is left", &down, &last.url].iter().all(|words| ran.stderr.contains(words));
    assert!(ran.status == Some(1) && named && !lab.scratch.path("model.parquet").exists(), "{ran:?}");
}

#[test]
fn the_token_is_required_and_credentials_stay_home() {
    let mut lab = Lab::new();
    let mut command = lab.command("--allow s3://lab");
    command.envs(s3_environment(lab.store, "not-the-secret"));
    let (workers, stranger) = (lab.workers(1), Worker::start(command));
    lab.scratch.fails(
        1,
        &format!("grams s3://lab/eeg --workers {}", stranger.url),
        &["access was denied", &stranger.url],
    );

    let unsigned = lab.runtime.block_on(async {
        let channels = datafusion_distributed::grpc::DefaultChannelResolver::default();
        let channel = channels.get_channel(&Url::parse(&workers[0].url).unwrap()).await.unwrap();
        let mut client = datafusion_distributed::grpc::create_worker_client(channel);
        client.get_worker_info(datafusion_distributed::GetWorkerInfoRequest {}).await.map(drop)
    });
    assert!(unsigned.unwrap_err().to_string().contains("the token is missing"));

    let job = format!("grams s3://lab/eeg --output grams.parquet --workers {}", urls(&workers));
    lab.scratch.environment.push(("KRONFUSION_TOKEN", "another-token".into()));
    let said = lab.scratch.fails(1, &job, &["the token is wrong", &workers[0].url]);
    assert!(!said.contains(TOKEN) && !said.contains("another-token"), "{said}");
    lab.scratch.environment.push(("KRONFUSION_TOKEN", format!("{TOKEN}\r\n")));
    lab.scratch.ok(&job);
    lab.scratch.environment.retain(|(name, _)| *name != "KRONFUSION_TOKEN");
    lab.scratch.fails(2, &job, &["KRONFUSION_TOKEN"]);
    lab.scratch.fails(2, "worker --listen 127.0.0.1:0 --allow .", &["KRONFUSION_TOKEN"]);
}

#[cfg(unix)]
#[test]
fn a_worker_reads_only_where_it_may() {
    let lab = Lab::new();
    let scratch = &lab.scratch;
    for name in [
        "open/a.parquet",
        "open-not/a.parquet",
        "store/lab/eeg-private/a.parquet",
        "store/other/eeg/a.parquet",
    ] {
        std::fs::copy(scratch.path("trials.parquet"), scratch.path(name)).unwrap();
    }
    let link = |target: &str, name: &str| {
        std::os::unix::fs::symlink(scratch.path(target), scratch.path(name)).unwrap()
    };
    link("trials.parquet", "open/files/out.parquet");
    link("open-not", "open/folders/out");
    link("open/a.parquet", "open/inner/in.parquet");
    let worker = Worker::start(lab.command("--allow open s3://lab/eeg"));
    let grams = |input: &str| format!("grams {input} --workers {}", worker.url);
    for input in ["open/a.parquet", "open/inner", "open/inner/../a.parquet", "s3://lab/eeg/day=1"] {
        scratch.ok(&grams(input));
    }
    for input in [
        "trials.parquet",
        "open-not",
        "open/../trials.parquet",
        "open/files",
        "open/files/out.parquet",
        "open/folders",
        "s3://lab/eeg-private",
        "s3://other/eeg",
    ] {
        scratch.fails(1, &grams(input), &["outside the prefixes", "--allow"]);
    }
    scratch.fails(1, &grams("s3://lab/eeg/../eeg-private"), &[".."]);
    scratch.fails(2, "worker --listen 127.0.0.1:0", &["--allow"]);
    scratch.fails(2, "worker --listen 127.0.0.1:0 --allow nowhere", &["does not exist"]);
}

#[test]
fn beyond_loopback_needs_tls() {
    let lab = Lab::new();
    let scratch = &lab.scratch;
    // Both are refused before any socket is opened.
    scratch.fails(2, "worker --listen 0.0.0.0:0 --allow .", &["beyond loopback", "--tls-cert"]);
    let beyond = Cluster::at(&["http://worker.invalid:50051"], Token::new(TOKEN).unwrap()).map(drop);
    assert!(beyond.unwrap_err().to_string().contains("needs TLS"));

    for name in ["ours", "other"] {
        let pair = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        std::fs::write(scratch.path(&format!("{name}.crt")), pair.cert.pem()).unwrap();
        std::fs::write(scratch.path(&format!("{name}.key")), pair.signing_key.serialize_pem()).unwrap();
    }
    scratch.fails(
        2,
        "worker --listen 127.0.0.1:0 --allow . --tls-cert ours.crt --tls-key other.key",
        &["no pair"],
    );
    let mut open = scratch.command(&[
        "worker",
        "--listen",
        "0.0.0.0:0",
        "--allow",
        ".",
        "--tls-cert",
        "ours.crt",
        "--tls-key",
        "ours.key",
    ]);
    assert!(
        String::from_utf8(open.env("KRONFUSION_TOKEN", "short").output().unwrap().stderr)
            .unwrap()
            .contains("16 characters")
    );
    let worker = Worker::start(lab.command("--allow s3://lab --tls-cert ours.crt --tls-key ours.key"));
    let job = format!("grams s3://lab/eeg --workers {}", worker.url);
    assert_eq!(scratch.json(&format!("{job} --tls-ca ours.crt"))[0]["grams"]["n"], 960);
    scratch.fails(1, &format!("{job} --tls-ca other.crt"), &["invalid peer certificate"]);
    scratch.fails(1, &job.replace("https", "http"), &["https://"]);
}

#[test]
fn another_version_is_refused_by_name() {
    let lab = Lab::new();
    let address = lab.runtime.block_on(async {
        let incoming = tonic::transport::server::TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (address, old) = (incoming.local_addr().unwrap(), datafusion_distributed::Worker::default());
        let service = old.with_version("kronfusion 0.0.1").into_worker_server();
        tokio::spawn(tonic::transport::Server::builder().add_service(service).serve_with_incoming(incoming));
        address.to_string()
    });
    let says = [&address, "kronfusion 0.0.1", env!("CARGO_PKG_VERSION")];
    lab.scratch.fails(1, &format!("grams s3://lab/eeg --workers {address}"), &says);
}

struct Directory(String);

impl WorkerResolver for Directory {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(vec![Url::parse(&self.0).unwrap()])
    }
}

#[test]
fn an_embedded_worker_frees_what_a_cancelled_query_held() {
    let (lab, token) = (Lab::new(), Token::new(TOKEN).unwrap());
    let (_context, ctx) = (lab.runtime.enter(), kronfusion::session());
    let public = lab.runtime.block_on(servers::s3(&lab.scratch.path("store"), true));
    // Enough for the driver's footers and the worker's, but not for the pages.
    let store = lab.runtime.block_on(Relay::to(public, 300_000));
    let (pool, root) = (ctx.runtime_env().memory_pool.clone(), format!("http://{}/lab", store.address));
    let worker = kronfusion_cluster::Worker::new(ctx, token.clone(), &[&root]).unwrap().listen("0").unwrap();
    let driver = kronfusion::session();
    Cluster::new(Directory(worker.url().into()), token).attach(&driver);
    lab.runtime.spawn(worker.serve());

    let sql = format!("SELECT flip_flop(x) FROM '{root}/eeg/day=1/a.parquet'");
    let query = lab.runtime.spawn(async move { driver.sql(&sql).await.unwrap().collect().await });
    wait_until("the worker holds memory", || store.is_stalled() && pool.reserved() > 0);
    query.abort();
    wait_until("the worker has freed it", || pool.reserved() == 0);
}

#[test]
fn the_example_of_the_manual_runs() {
    let (mut scratch, mut workers) = (Scratch::new(), Vec::new());
    let page = std::fs::read_to_string(repository().join("docs/cluster.md")).unwrap();
    let mut script = blocks(&page, "bash").next().unwrap().to_owned();
    while let Some((line, rest)) = script.clone().split_once('\n') {
        script = rest.into();
        if let Some(token) = line.strip_prefix("export KRONFUSION_TOKEN=") {
            scratch.environment.push(("KRONFUSION_TOKEN", token.into()));
        } else if let Some(mut words) = line.strip_suffix(" &").and_then(shlex::split) {
            // The manual's ports may be taken.
            let address = std::mem::replace(&mut words[3], "127.0.0.1:0".into());
            workers.push(Worker::start(scratch.command(&words[1..])));
            script = script.replace(&address, &workers.last().unwrap().url);
        } else {
            return assert!(scratch.ok(line.strip_prefix("kronfusion ").unwrap()).contains("converged"));
        }
    }
    panic!("the example has no job");
}

#[test]
fn the_health_check_needs_no_token() {
    use tonic_health::pb::{
        HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
    };
    let lab = Lab::new();
    let worker = lab.workers(1).remove(0);
    let reply = lab.runtime.block_on(async {
        let channel = tonic::transport::Endpoint::new(worker.url.clone()).unwrap().connect().await.unwrap();
        HealthClient::new(channel).check(HealthCheckRequest::default()).await.unwrap()
    });
    assert_eq!(reply.get_ref().status(), ServingStatus::Serving);
}
