//! The binary, end to end.

mod advising;
mod as_library;
mod bad_input;
mod clients;
mod comparing;
mod conversations;
mod corpora;
#[cfg(target_os = "linux")]
mod crashes;
mod data_files;
mod exports;
mod families;
mod figures;
mod forecasting;
#[cfg(feature = "hub")]
mod hub;
mod initial_models;
mod input_tables;
mod input_text;
mod input_tokens;
mod inputs;
mod inputs_weights;
mod language_models;
mod leaks;
mod lengths;
#[cfg(target_os = "linux")]
mod limits;
mod main_job;
mod memory;
mod model_files;
mod own_files;
mod pages;
mod planning;
mod pretrained;
mod published;
#[cfg(feature = "mpi")]
mod ranks;
mod recommending;
mod released_methods;
mod resizing;
mod resuming;
mod sandbox;
mod scoring;
mod sources;
mod tuning;
mod workflows;

fn main() -> std::process::ExitCode {
    if let Some(status) = as_library::main_if_asked() {
        return status;
    }
    let together = [
        main_job::tests(),
        language_models::tests(),
        bad_input::tests(),
        data_files::tests(),
        clients::tests(),
        input_tables::tests(),
        input_text::tests(),
        input_tokens::tests(),
        corpora::tests(),
        conversations::tests(),
        sources::tests(),
        scoring::tests(),
        leaks::tests(),
        initial_models::tests(),
        exports::tests(),
        #[cfg(feature = "hub")]
        hub::tests(),
        #[cfg(target_os = "linux")]
        crashes::tests(),
        #[cfg(target_os = "linux")]
        limits::tests(),
        resuming::tests(),
        resizing::tests(),
        lengths::tests(),
        model_files::tests(),
        pretrained::tests(),
        families::tests(),
        inputs_weights::tests(),
        published::tests(),
        released_methods::tests(),
        memory::tests(),
        own_files::tests(),
        comparing::tests(),
        pages::tests(),
        planning::tests(),
        recommending::tests(),
        tuning::tests(),
        forecasting::tests(),
        advising::tests(),
        figures::tests(),
        workflows::tests(),
        as_library::tests(),
        #[cfg(feature = "mpi")]
        ranks::tests(),
    ];
    manynode_testkit::run(&together, &[])
}
