//! The `demitasse` command.

fn main() -> std::process::ExitCode {
    demitasse::cli::main(std::env::args_os(), None).into()
}
