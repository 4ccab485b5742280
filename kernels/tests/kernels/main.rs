//! Every kernel against a plain `f64` loop, and every fused layer against Burn's autodiff.

mod buffers;
mod compression;
mod evolution;
mod fleets;
mod guard;
mod layers;
mod masks;
mod optimizers;
mod reductions;

fn main() -> std::process::ExitCode {
    manynode_testkit::run([
        buffers::tests(),
        reductions::tests(),
        masks::tests(),
        optimizers::tests(),
        guard::tests(),
        compression::tests(),
        layers::tests(),
        evolution::tests(),
    ])
}
