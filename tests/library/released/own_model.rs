//! Trains your own Burn module on your own data under DiLoCo.
//!
//! `cargo run --release --example own_model`

use manynode::burn;
use manynode::burn::nn::{Linear, LinearConfig};
use manynode::prelude::*;

#[derive(Module, Debug)]
struct Curve {
    hidden: Linear,
    output: Linear,
}

impl Model for Curve {
    type Batch = (Tensor<2>, Tensor<2>);

    fn loss(&self, (x, y): Self::Batch, _: &Pass) -> Tensor<1> {
        let prediction = self.output.forward(self.hidden.forward(x).tanh());
        (prediction - y).square().mean()
    }
}

/// This many evenly spaced points of `sin(x)` from -3 to 3.
struct Sine(usize);

impl Dataset for Sine {
    type Batch = (Tensor<2>, Tensor<2>);

    fn examples(&self) -> usize {
        self.0
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Self::Batch {
        let x = examples.iter().map(|&at| 6.0 * at as f32 / self.0 as f32 - 3.0).collect();
        let x = Tensor::<2>::from_data(TensorData::new(x, [examples.len(), 1]), device);
        (x.clone(), x.sin())
    }
}

fn main() -> manynode::Result<()> {
    let device = DeviceInfo::find("auto")?.open()?;
    let model = Curve {
        hidden: LinearConfig::new(1, 32).init(&device),
        output: LinearConfig::new(32, 1).init(&device),
    };

    let outcome = Trainer::new(model, Sine(4096), Diloco::new(20))
        .validation(Sine(101))
        .nodes(8)
        .steps(600)
        .optimizer(Adam::decoupled(1e-2))
        .schedule(Schedule::cosine(0.0))
        .eval_every(100)
        .train()?;

    for record in &outcome.history {
        if let Some(loss) = record.evaluation.as_ref().and_then(|it| it.val_loss) {
            println!(
                "step {}: loss {loss:.5}, {} bytes, {:.1} s",
                record.step, record.bytes_sent, record.sim_seconds
            );
        }
    }
    Ok(())
}
