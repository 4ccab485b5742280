//! The library through its public API: engine, strategies and tasks together.

mod checkpoints;
mod clusters;
mod collectives;
mod contract;
mod failures;
mod fixtures;
mod identities;
mod launches;
mod methods;
mod models;
mod own_parts;
mod recordings;
mod repeatability;

fn main() -> std::process::ExitCode {
    manynode_testkit::run([
        recordings::tests(),
        identities::tests(),
        methods::tests(),
        contract::tests(),
        collectives::tests(),
        clusters::tests(),
        own_parts::tests(),
        repeatability::tests(),
        models::tests(),
        failures::tests(),
        checkpoints::tests(),
        launches::tests(),
    ])
}
