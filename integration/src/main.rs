//! The command line, for the tests of this package to run.

fn main() {
    std::process::exit(kronfusion_cli::run(std::env::args_os()).into());
}
