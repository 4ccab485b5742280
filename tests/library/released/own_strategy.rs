//! A new strategy, DDP with gradients of one byte, compared with DDP and DiLoCo on one page.
//!
//! `cargo run --release --example own_strategy`

use manynode::models::{Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::{Result, Sweep, data};

struct Int8Ddp;

impl Strategy for Int8Ddp {
    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let mut bytes = 0;
        fleet.gradients.map(|gradients| {
            // A node sends one byte for each value, and one float that scales them.
            bytes += gradients.dims()[1] + 4;
            let scales = gradients.clone().abs().max_dim(1).clamp_min(1e-30) / 127.0;
            (gradients / scales.clone()).round() * scales
        })?;
        network.all_reduce(&mut fleet.gradients, &Exchange::everyone().payload_bytes(bytes))?;
        fleet.local_step()
    }
}

fn trainer(strategy: impl Strategy + 'static, seed: u64) -> Result<Trainer<Mlp>> {
    let device = DeviceInfo::find("auto")?.open()?;
    let digits = data::digits(0.2, &device)?;
    let model = MlpConfig::new(64, &[64], 10).init(seed, &device)?;
    let validation = digits.validation.expect("a fifth was held out");
    let cluster = Cluster::default().bandwidth(1e5);
    Ok(Trainer::new(model, digits.train, strategy)
        .validation(validation)
        .cluster(cluster)
        .eval_every(20))
}

fn main() -> Result<()> {
    let report = Sweep::new("runs/own-strategy")
        .seeds(3)
        .case("int8", |seed| trainer(Int8Ddp, seed))
        .case("ddp", |seed| trainer(Ddp::new(), seed))
        .case("diloco", |seed| trainer(Diloco::new(20), seed))
        .run()?;
    println!("{report}\n\nSee runs/own-strategy/report.html");
    Ok(())
}
