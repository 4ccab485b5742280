//! The library through its public API.

mod changed_inputs;
mod checkpoints;
mod clients;
mod clusters;
mod collectives;
mod concurrent_runs;
mod contract;
mod decoupled;
mod deliverable;
mod dice;
mod endings;
mod environments;
mod evolution;
mod failures;
mod fixtures;
mod forecasts;
mod identities;
mod language_models;
mod large_steps;
mod launches;
mod league;
mod manual;
mod methods;
mod mixed_fleets;
mod models;
mod open_networks;
mod own_kinds;
mod own_parts;
mod placement;
mod plans;
mod properties;
#[cfg(feature = "mpi")]
mod ranks;
mod recordings;
mod reference;
mod repeatability;
mod reports;
mod resizing;
mod rl;
mod rounds;
mod searches;
mod server;
mod stacked_experts;

fn main() -> std::process::ExitCode {
    #[cfg(feature = "mpi")]
    if ranks::serve_as_rank() {
        return std::process::ExitCode::SUCCESS;
    }
    let together = [
        recordings::tests(),
        identities::tests(),
        methods::tests(),
        stacked_experts::tests(),
        decoupled::tests(),
        open_networks::tests(),
        contract::tests(),
        collectives::tests(),
        clients::tests(),
        clusters::tests(),
        mixed_fleets::tests(),
        own_kinds::tests(),
        models::tests(),
        language_models::tests(),
        failures::tests(),
        checkpoints::tests(),
        resizing::tests(),
        placement::tests(),
        rounds::tests(),
        plans::tests(),
        properties::tests(),
        deliverable::tests(),
        endings::tests(),
        large_steps::tests(),
        reports::tests(),
        concurrent_runs::tests(),
        changed_inputs::tests(),
        environments::tests(),
        searches::tests(),
        forecasts::tests(),
        evolution::tests(),
        server::tests(),
        rl::tests(),
        league::tests(),
        manual::tests(),
        #[cfg(feature = "mpi")]
        ranks::tests(),
    ];
    let alone = [
        // Launches are counted for the whole process.
        launches::tests(),
        rounds::lone_tests(),
        // Burn has one random generator, which these seed.
        repeatability::tests(),
        own_parts::tests(),
    ];
    manynode_testkit::run(&together, &alone)
}
