//! The flags of every command.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use kronfusion::frontend::parse_size;
use kronfusion::{Kind, Method, Shape};
use kronfusion_core::Graph;

use crate::options::{OptionFlags, Runs, method_parser};
use crate::samples::Samples;
use crate::values::{parse_shape, parse_table};

/// Covariance and dependence graphs of tensor-valued samples, straight from Parquet.
#[derive(Debug, Parser)]
#[command(name = "kronfusion", version, max_term_width = 110)]
#[command(
    after_help = "Exit status: 0 done; 1 failed, with nothing written; 2 wrong usage; 3 written, but some groups have no model."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub running: Running,
}

/// The heading of the less common flags that have no other.
pub const MORE: &str = "More options";

impl Arguments {
    /// Reads a command line. To fit one screen, `--help` leaves out every flag that stands under a heading.
    pub fn read(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let shorten = |command: clap::Command| {
            command.mut_args(|flag| {
                let is_rare = flag.get_help_heading().is_some();
                flag.hide_short_help(is_rare)
            })
        };
        let help = |name, action, text| {
            Arg::new(name).long(name).global(true).action(action).help(text).display_order(usize::MAX)
        };
        let command = shorten(Self::command()).mut_subcommands(shorten).disable_help_flag(true).args([
            help("help", ArgAction::HelpShort, "Show the common flags").short('h').help_heading(None),
            help(
                "help-all",
                ArgAction::HelpLong,
                "Show every flag, such as those for other layouts, memory and clusters",
            )
            .help_heading(None),
        ]);
        Self::from_arg_matches(&command.try_get_matches_from(words)?)
    }
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Fit a model to samples, or to stored statistics
    Fit(Fit),
    /// Test every edge, or its difference between two groups, and whether a product model fits
    Test(Test),
    /// See which estimator best predicts units that it has not seen
    Compare(Compare),
    /// Compute the mode Grams of samples, or merge stored ones
    Grams(Grams),
    /// Give each sample its log-likelihood and Mahalanobis distance under a model
    Score(Score),
    /// Fill in the missing cells of each sample from its other cells, under a model
    Impute(Score),
    /// List the edges of a model, or write its graph
    Edges(Edges),
    /// Run SQL, in which FROM 'path' reads a file
    Sql(Sql),
    /// Show what an input holds, and the command that fits it
    Inspect(Samples),
    /// Draw samples from a known model
    Simulate(Simulate),
    /// Draw a file of models or tests as one page that opens offline
    Report(Report),
    /// Run scans for the commands that have --workers. The token is in KRONFUSION_TOKEN
    Worker(Worker),
}

impl Command {
    pub fn workers(&self) -> Option<&Workers> {
        match self {
            Self::Fit(Fit { aggregate: Aggregate { workers, .. }, .. })
            | Self::Grams(Grams { aggregate: Aggregate { workers, .. }, .. })
            | Self::Test(Test { aggregate: Aggregate { workers, .. }, .. })
            | Self::Compare(Compare { aggregate: Aggregate { workers, .. }, .. })
            | Self::Score(Score { workers, .. })
            | Self::Impute(Score { workers, .. })
            | Self::Sql(Sql { workers, .. }) => Some(workers).filter(|workers| !workers.urls.is_empty()),
            _ => None,
        }
    }
}

#[derive(Debug, Args)]
pub struct Workers {
    /// Run every scan on these workers. Their token is in KRONFUSION_TOKEN
    #[arg(long = "workers", value_name = "URL,…", value_delimiter = ',', help_heading = CLUSTER)]
    pub urls: Vec<String>,
    /// The authority of the workers' certificates, in PEM [default: the system's]
    #[arg(long, value_name = "FILE", requires = "urls", help_heading = CLUSTER)]
    pub tls_ca: Option<PathBuf>,
}

const CLUSTER: &str = "On a cluster";

#[derive(Debug, Args)]
pub struct Worker {
    /// Where to listen. Beyond loopback it needs TLS
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051")]
    pub listen: String,
    /// The folders and URLs below which it may read
    #[arg(long, value_name = "PREFIX", required = true, num_args = 1..)]
    pub allow: Vec<String>,
    /// Its certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Edges {
    /// The model file
    pub model: String,
    /// Only this mode, by its name or number
    #[arg(long, value_name = "MODE")]
    pub mode: Option<String>,
    /// Only the groups that meet this SQL condition
    #[arg(long = "where", value_name = "SQL", allow_hyphen_values = true)]
    pub filter: Option<String>,
    /// The .csv, .tsv, .json, .parquet or .graphml file to write, in place of printing
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<String>,
    /// How to print the edges
    #[arg(long, default_value = "table", conflicts_with = "output")]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct Report {
    /// The model file, or a file of tests or differences
    pub model: String,
    /// Mark the edges that pass in this file of tests
    #[arg(long, value_name = "FILE")]
    pub tests: Option<String>,
    /// The HTML file or URL to write
    #[arg(long, short, value_name = "FILE")]
    pub output: String,
    /// Show only the groups that meet this SQL condition
    #[arg(long = "where", value_name = "SQL", allow_hyphen_values = true)]
    pub filter: Option<String>,
    /// The heading of the page [default: the name of the model file]
    #[arg(long)]
    pub title: Option<String>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Running the job")]
pub struct Running {
    /// Threads to use [default: one per core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Memory to use, such as 256M or 4G [default: 60% of the machine or container]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    pub memory_limit: Option<usize>,
    /// Send no credentials to the object store, as for a public bucket
    #[arg(long, global = true)]
    pub anonymous: bool,
    /// Replace an output that exists
    #[arg(long, global = true, help_heading = None)]
    pub overwrite: bool,
    /// Show no progress
    #[arg(long, short, global = true)]
    pub quiet: bool,
}

#[derive(Debug, Args)]
pub struct Aggregate {
    #[command(flatten)]
    pub samples: Samples,
    /// A JSON file with one list of index labels per mode
    #[arg(long, value_name = "FILE", help_heading = MORE)]
    pub labels: Option<PathBuf>,
    /// The .parquet, .csv, .tsv or .json file or URL to write the result to
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<String>,
    /// Print the whole result in this format, in place of the summary
    #[arg(long, help_heading = MORE)]
    pub format: Option<Format>,
    #[command(flatten)]
    pub workers: Workers,
}

#[derive(Debug, Args)]
pub struct Fit {
    /// The estimator
    #[arg(long, default_value = "flip-flop", value_parser = method_parser())]
    pub method: Method,
    /// The column of what was sampled independently, such as a subject [default: each sample is a unit]
    #[arg(long, value_name = "COL")]
    pub unit: Option<String>,
    /// Give one result for each value of these columns
    #[arg(long, value_name = "COL,…", value_delimiter = ',')]
    pub group_by: Vec<String>,
    /// A model file to iterate from [for flip-flop]
    #[arg(long, value_name = "FILE", help_heading = MORE)]
    pub start: Option<String>,
    #[command(flatten)]
    pub options: OptionFlags<Self>,
    #[command(flatten)]
    pub aggregate: Aggregate,
}

#[derive(Debug, Args)]
pub struct Grams {
    /// Give one result for each value of these columns
    #[arg(long, value_name = "COL,…", value_delimiter = ',')]
    pub group_by: Vec<String>,
    #[command(flatten)]
    pub options: OptionFlags<Self>,
    #[command(flatten)]
    pub aggregate: Aggregate,
}

#[derive(Debug, Args)]
pub struct Test {
    /// The column of what was sampled independently, such as a subject [default: each sample is a unit]
    #[arg(long, value_name = "COL")]
    pub unit: Option<String>,
    /// Test the differences between the two groups of this column
    #[arg(long, value_name = "COL")]
    pub compare: Option<String>,
    #[command(flatten)]
    pub options: OptionFlags<Self>,
    #[command(flatten)]
    pub aggregate: Aggregate,
}

#[derive(Debug, Args)]
pub struct Compare {
    /// The column of what was sampled independently, such as a subject [default: each sample is a unit]
    #[arg(long, value_name = "COL")]
    pub unit: Option<String>,
    #[command(flatten)]
    pub options: OptionFlags<Self>,
    #[command(flatten)]
    pub aggregate: Aggregate,
}

impl Runs for Fit {
    fn methods() -> Vec<Method> {
        Method::fitting().collect()
    }
}

impl Runs for Grams {
    fn methods() -> Vec<Method> {
        vec![Method::Grams]
    }
}

impl Runs for Test {
    fn methods() -> Vec<Method> {
        vec![Method::AllTests]
    }
}

impl Runs for Compare {
    fn methods() -> Vec<Method> {
        vec![Method::CompareModels]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// For reading; long lists are cut short
    Table,
    /// One object a line
    Json,
    /// With lists and structs as JSON
    Csv,
}

#[derive(Debug, Args)]
pub struct Score {
    /// The model file. If it has one model per group, each sample gets that of its group
    #[arg(long, value_name = "FILE")]
    pub model: String,
    /// The .parquet, .csv, .tsv or .json file or URL to write the result to, in place of printing it
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<String>,
    /// A JSON file with one list of index labels per mode, by which the samples are matched to the model
    #[arg(long, value_name = "FILE")]
    pub labels: Option<PathBuf>,
    /// How to print the result
    #[arg(long, default_value = "table", conflicts_with = "output")]
    pub format: Format,
    #[command(flatten)]
    pub samples: Samples,
    #[command(flatten)]
    pub workers: Workers,
}

#[derive(Debug, Args)]
pub struct Sql {
    /// One or more statements
    #[arg(required_unless_present = "file", conflicts_with = "file", allow_hyphen_values = true)]
    pub query: Option<String>,
    /// A file of statements
    #[arg(long, short, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Give an input a name. Repeat a name to put several inputs in one table
    #[arg(long, value_name = "NAME=INPUT", value_parser = parse_table)]
    pub table: Vec<(String, String)>,
    /// How to print results
    #[arg(long, default_value = "table")]
    pub format: Format,
    #[command(flatten)]
    pub workers: Workers,
}

#[derive(Debug, Args)]
pub struct Simulate {
    /// The shape of a sample, such as 6,8
    #[arg(long, value_name = "D,…", value_parser = parse_shape)]
    pub shape: Shape,
    /// The number of samples
    #[arg(long, short = 'n', visible_alias = "n", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    pub samples: u32,
    /// How the factors make up the precision
    #[arg(long, default_value = "product", value_name = "product|sum|sylvester")]
    pub kind: Kind,
    /// The edges of each factor
    #[arg(long, default_value = "random", value_name = "chain|random")]
    pub graph: Graph,
    /// The same seed gives the same model and samples
    #[arg(long, default_value_t = 0)]
    pub seed: u32,
    /// The type of the values
    #[arg(long, default_value = "f32", value_parser = ["f32", "f64"])]
    pub dtype: String,
    /// A name for each mode
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    pub names: Option<Vec<String>>,
    /// A JSON file with one list of index labels per mode
    #[arg(long, value_name = "FILE")]
    pub labels: Option<PathBuf>,
    /// The Parquet file or URL to write the samples to
    #[arg(long, short, value_name = "FILE")]
    pub output: String,
    /// The Parquet file or URL to write the true model to
    #[arg(long, value_name = "FILE")]
    pub model: Option<String>,
}
