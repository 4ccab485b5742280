//! Every kernel and every fused layer against a plain `f64` loop.

mod buffers;
mod compression;
mod evolution;
mod exact;
mod families;
mod fleets;
mod guard;
mod layer_case;
mod layers;
mod masks;
mod optimizers;
mod products;
mod reductions;
mod robust;

fn main() -> std::process::ExitCode {
    manynode_testkit::run([
        buffers::tests(),
        reductions::tests(),
        robust::tests(),
        masks::tests(),
        optimizers::tests(),
        guard::tests(),
        compression::tests(),
        layers::tests(),
        products::tests(),
        families::tests(),
        evolution::tests(),
    ])
}
