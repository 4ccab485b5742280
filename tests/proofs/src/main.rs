//! `manynode-proofs FOLDER MODEL...` writes the code of every kernel that those cards would be given.

mod card;
#[path = "../../../src/cli/commands/check/cases/mod.rs"]
mod cases;
mod models;

use std::error::Error;
use std::fs;
use std::path::Path;

use manynode::models::{GptConfig, LlamaConfig};
use manynode::prelude::*;
use manynode::{Precision, data};
use manynode_kernels::{KernelFamily, stand_in};

use self::card::{SOURCES, Source};
use self::models::MODELS;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CONTEXT: usize = 1024;
const BATCH_SIZE: usize = 8;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or("name a folder, and the cards")?;
    for name in arguments {
        let model = MODELS.iter().position(|model| model.name == name).ok_or("an unknown card")?;
        let client = card::open(model);
        stand_in::set(client.clone());
        launch_everything()?;
        let folder = Path::new(&folder).join(name);
        fs::create_dir_all(&folder)?;
        for (number, Source { kernel, code }) in take_sources(&client).iter().enumerate() {
            let file = format!("{number:03}-{kernel}.{}", MODELS[model].extension());
            fs::write(folder.join(file), code)?;
        }
    }
    Ok(())
}

fn launch_everything() -> Result<()> {
    let device = Device::flex();
    let precisions = Vec::from_iter(Precision::ALL.iter().copied().filter(|it| it.is_on(&device)));
    // Nothing is computed, so no family could prove itself.
    for family in [KernelFamily::Plain, KernelFamily::Fragments] {
        KernelFamily::force(Some(family));
        for (case, precision) in cases::all(&precisions) {
            if case.has_families() || family == KernelFamily::Fragments {
                (case.compute)(&device, precision)?;
            }
        }
    }
    // One block has all the shapes of a large model.
    start(llama().init(0, &device)?, Precision::Bf16)?.step()?;
    start(gpt().init(0, &device)?, Precision::F16)?.step()?;
    Ok(())
}

fn llama() -> LlamaConfig {
    let mut config = LlamaConfig::new(49_152);
    config.layers = 1;
    config.width = 576;
    config.heads = 9;
    config.kv_heads = 3;
    config.mlp_width = 1536;
    config.context = CONTEXT;
    config
}

fn gpt() -> GptConfig {
    let mut config = GptConfig::new(50_304);
    config.layers = 1;
    config.width = 768;
    config.heads = 12;
    config.context = CONTEXT;
    config
}

fn start<M: Model<Batch = data::Sequences>>(
    model: M,
    precision: Precision,
) -> Result<manynode::Run<M>> {
    let data = data::synthetic_tokens(BATCH_SIZE, 2, CONTEXT, 0.0, &Device::flex())?.train;
    let trainer = Trainer::new(model, data, Diloco::new(100)).nodes(1).batch_size(BATCH_SIZE);
    Ok(trainer.precision(precision).memory(u64::MAX).start()?)
}

fn take_sources(client: &cubecl::client::Client) -> Vec<Source> {
    cubecl::future::block_on(client.sync()).expect("the card cannot fail");
    std::mem::take(&mut *SOURCES.lock().unwrap())
}
