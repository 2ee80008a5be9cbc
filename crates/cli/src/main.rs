//! The `kronfusion` command.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    // Exiting here does not wait for a solver that is between two looks at its cancellation.
    std::process::exit(kronfusion_cli::run(std::env::args_os()).into());
}
