//! The `errand-guest` program.

fn main() -> std::process::ExitCode {
    errand_guest::main()
}
