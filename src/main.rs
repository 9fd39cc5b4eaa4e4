//! The `errand` command. It uses the library's public API alone.

mod cli;
mod serve;

fn main() -> std::process::ExitCode {
    cli::main()
}
