//! A scratch folder to run the command line in.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;
use kronfusion_arrow::{Run, Tensors, tensor};
use kronfusion_core::{Graph, Kind, Samples, Shape, Width};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use serde_json::Value;
use tempfile::TempDir;

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

pub struct Scratch {
    folder: TempDir,
    pub environment: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Scratch {
    /// A folder with the shipped samples at `examples/data`, and as `trials.parquet`.
    pub fn new() -> Self {
        let scratch = Self { folder: TempDir::new().unwrap(), environment: Vec::new() };
        for file in ["examples/data/trials.parquet", "examples/data/labels.json", "examples/tour.sql"] {
            fs::copy(repository().join(file), scratch.path(file)).unwrap();
        }
        fs::copy(scratch.path("examples/data/trials.parquet"), scratch.path("trials.parquet")).unwrap();
        scratch
    }

    /// A path in the folder, whose parents now exist.
    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn entries(&self) -> Vec<String> {
        fs::read_dir(&self.folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .sorted()
            .collect()
    }

    /// The command line, with nothing of this process's environment.
    pub fn command(&self, words: &[impl AsRef<std::ffi::OsStr>]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kronfusion-under-test"));
        command.args(words).current_dir(&self.folder).env_clear().envs(self.environment.iter().cloned());
        command
    }

    pub fn run_words(&self, words: &[impl AsRef<std::ffi::OsStr>]) -> Ran {
        let output = self.command(words).output().unwrap();
        Ran {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    pub fn run(&self, line: &str) -> Ran {
        self.run_words(&shlex::split(line).unwrap())
    }

    /// The standard output of a command that must succeed.
    pub fn ok(&self, line: &str) -> String {
        let ran = self.run(line);
        assert_eq!(ran.status, Some(0), "{line}: {}", ran.stderr);
        ran.stdout
    }

    /// Asserts that a command ends with this status, says these things, and writes nothing.
    pub fn fails(&self, status: i32, line: &str, says: &[&str]) -> String {
        let (before, ran) = (self.entries(), self.run(&format!("{line} --quiet")));
        assert!(
            ran.status == Some(status) && says.iter().all(|words| ran.stderr.contains(words)),
            "{line}: {ran:?}"
        );
        assert_eq!(self.entries(), before, "{line}");
        ran.stderr
    }

    pub fn json(&self, line: &str) -> Vec<Value> {
        self.ok(&format!("{line} --format json"))
            .lines()
            .map(|row| serde_json::from_str(row).unwrap())
            .collect()
    }

    /// The rows of all results of some statements.
    pub fn sql(&self, statements: &str) -> Vec<Value> {
        self.json(&format!("sql {}", shlex::try_quote(statements).unwrap()))
    }

    pub fn write(&self, name: &str, batch: &RecordBatch, row_group: usize) {
        let properties = WriterProperties::builder()
            .set_max_row_group_row_count(Some(row_group))
            .set_dictionary_enabled(false)
            .build();
        let mut writer =
            ArrowWriter::try_new(File::create(self.path(name)).unwrap(), batch.schema(), Some(properties))
                .unwrap();
        writer.write(batch).unwrap();
        writer.close().unwrap();
    }
}

/// Values that drift from one product model to another, and so fit neither.
pub fn drifting(sizes: &[usize], n: usize) -> Vec<f64> {
    let shape = Shape::new(sizes.iter().copied()).unwrap();
    let draw = |graph: Graph, first: u64| {
        graph
            .model(Kind::Product, shape.clone().into(), 0)
            .unwrap()
            .sample(&(first..).take(n).collect_vec())
            .unwrap()
    };
    let (early, late) = (draw(Graph::Chain, 0), draw(Graph::Random, 1 << 32));
    let share = |at: usize| at as f64 / early.len() as f64;
    (0..early.len()).map(|at| (1.0 - share(at)) * early[at] + share(at) * late[at] + 3.0).collect()
}

/// A batch of `id`, from 0, and the tensor column `x`.
pub fn tensors(sizes: &[usize], values: Vec<f64>, width: Width) -> RecordBatch {
    let samples = Samples::new(Shape::new(sizes.iter().copied()).unwrap(), values).unwrap();
    let (rows, axes) = (samples.len(), samples.shape().clone().into());
    let schema =
        Schema::new(vec![Field::new("id", DataType::Int64, false), tensor::field("x", Some(&axes), width)]);
    let shape = samples.shape().clone();
    let tensors = Tensors { runs: vec![Run { rows: (0..rows).collect(), axes, samples }], holes: Vec::new() };
    let ids: ArrayRef = std::sync::Arc::new(Int64Array::from_iter_values(0..rows as i64));
    RecordBatch::try_new(
        schema.into(),
        vec![ids, tensor::array(&tensors, rows, Some(&shape), width).unwrap()],
    )
    .unwrap()
}

pub fn numbers(json: &Value) -> Vec<f64> {
    json.as_array()
        .map_or_else(|| vec![json.as_f64().unwrap()], |items| items.iter().flat_map(numbers).collect())
}

/// Asserts that two nests of numbers agree, relative to the largest.
#[track_caller]
pub fn assert_close(found: &Value, expected: &Value, tolerance: f64) {
    let (found, expected) = (numbers(found), numbers(expected));
    assert!(found.iter().chain(&expected).all(|x| x.is_finite()), "{found:?} against {expected:?}");
    let largest = expected.iter().fold(0.0, |most: f64, x| most.max(x.abs()));
    let error = found.iter().zip_eq(&expected).fold(0.0, |most: f64, (a, b)| most.max((a - b).abs()));
    assert!(error <= tolerance * largest, "off by {error} in {largest}");
}

/// Asserts that two results agree, apart from rounding and from how the solver got there.
#[track_caller]
pub fn assert_same(found: &Value, expected: &Value, tolerance: f64, what: &str) {
    match (found, expected) {
        (Value::Array(found), Value::Array(expected)) if found.len() == expected.len() => {
            found.iter().zip(expected).for_each(|(a, b)| assert_same(a, b, tolerance, what));
        }
        (Value::Object(found), Value::Object(expected)) if found.keys().eq(expected.keys()) => {
            let results =
                found.keys().filter(|name| !["residual", "iterations", "passes"].contains(&name.as_str()));
            results.for_each(|name| assert_same(&found[name], &expected[name], tolerance, what));
        }
        _ => {
            let near = found
                .as_f64()
                .zip(expected.as_f64())
                .map(|(a, b)| (a - b).abs() <= tolerance * b.abs().max(1.0));
            assert!(near.unwrap_or(found == expected), "{what}: {found} is not {expected}");
        }
    }
}
