//! Every kernel and every fused layer against a plain `f64` loop.

mod arithmetic;
mod attention;
mod buffers;
mod compression;
mod evolution;
mod exact;
mod experts;
mod families;
mod fleets;
mod guard;
mod images;
mod layer_case;
mod layers;
mod losses;
mod masks;
mod optimizers;
mod products;
mod reductions;
mod robust;
mod waiting;

fn main() -> std::process::ExitCode {
    let together = [
        buffers::tests(),
        waiting::tests(),
        arithmetic::tests(),
        reductions::tests(),
        robust::tests(),
        masks::tests(),
        optimizers::tests(),
        guard::tests(),
        compression::tests(),
        layers::tests(),
        losses::tests(),
        images::tests(),
        attention::tests(),
        experts::tests(),
        evolution::tests(),
    ];
    // These force a family of kernels on the whole process, or read its memory.
    manynode_testkit::run(
        &together,
        &[
            products::tests(),
            families::tests(),
            experts::tests_of_families(),
            waiting::tests_of_memory(),
        ],
    )
}
