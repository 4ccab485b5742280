//! The `manynode` command.

fn main() -> std::process::ExitCode {
    manynode::cli::main_with(manynode::Registry::default())
}
