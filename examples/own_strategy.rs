//! A new strategy, DDP with gradients of one byte, beside plain DDP.
//!
//! `cargo run --release --example own_strategy`

use manynode::models::MlpConfig;
use manynode::prelude::*;
use manynode::{Result, data};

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

fn train(name: &str, strategy: impl Strategy + 'static) -> Result<()> {
    let device = DeviceInfo::find("auto")?.open()?;
    let digits = data::digits(0.2, &device)?;
    let model = MlpConfig::new(64, &[64], 10).init(0, &device)?;
    let validation = digits.validation.expect("a fifth was held out");

    let last = Trainer::new(model, digits.train, strategy).validation(validation).train()?.last;
    let accuracy = last.evaluation.and_then(|it| it.val_accuracy).unwrap_or_default();
    println!("{name}: {:.1} % correct, {} bytes", 100.0 * accuracy, last.bytes_sent);
    Ok(())
}

fn main() -> Result<()> {
    train("ddp", Ddp::new())?;
    train("int8", Int8Ddp)
}
