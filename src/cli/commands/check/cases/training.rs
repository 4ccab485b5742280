//! A few steps of each transformer under DiLoCo.

use burn::tensor::Device;
use manynode::data::{self, Sequences};
use manynode::models::{GptConfig, LlamaConfig};
use manynode::strategies::Diloco;
use manynode::{Model, Precision, Result, Sgd, Trainer};

use super::{Case, Results};

const VOCAB: usize = 101;
const CONTEXT: usize = 32;
const STEPS: u64 = 4;

pub(super) const CASES: [Case; 2] = [
    Case { name: "training a GPT", compute: gpt },
    Case { name: "training a Llama", compute: llama },
];

fn gpt(device: &Device, precision: Precision) -> Result<Results> {
    let mut config = GptConfig::new(VOCAB);
    config.context = CONTEXT;
    config.bias = true;
    config.dropout = 0.1;
    train(config.init(0, device)?, device, precision)
}

fn llama(device: &Device, precision: Precision) -> Result<Results> {
    let mut config = LlamaConfig::new(VOCAB);
    config.context = CONTEXT;
    config.kv_heads = 2;
    config.tie_embeddings = false;
    train(config.init(0, device)?, device, precision)
}

/// The losses, and how far each weight has moved. SGD keeps a rounding error small, where Adam would
/// blow up that of a gradient near zero.
fn train(
    model: impl Model<Batch = Sequences>,
    device: &Device,
    precision: Precision,
) -> Result<Results> {
    let data = data::synthetic_tokens(64, VOCAB, CONTEXT, 0.0, device)?.train;
    let trainer = Trainer::new(model, data, Diloco::new(2)).nodes(2).batch_size(2).steps(STEPS);
    let mut run = trainer.optimizer(Sgd::new(0.1)).clip_norm(1.0).precision(precision).start()?;
    let before = run.fleet().params.to_vec()?;
    let mut losses = Vec::new();
    for _ in 0..STEPS {
        run.step()?;
        losses.extend(run.fleet().losses()?);
    }
    let after = run.fleet().params.to_vec()?;
    Ok(vec![losses, after.iter().zip(before).map(|(after, before)| after - before).collect()])
}
