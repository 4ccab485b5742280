//! The binary, end to end.

mod bad_input;
mod data_files;
mod main_job;
mod model_files;
mod resuming;
mod sandbox;

fn main() -> std::process::ExitCode {
    manynode_testkit::run([
        main_job::tests(),
        bad_input::tests(),
        data_files::tests(),
        resuming::tests(),
        model_files::tests(),
    ])
}
