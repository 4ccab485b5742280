//! Writes the CUDA source of every kernel that an A100 and an H100 would be given into the folder
//! that is named.

mod card;
#[path = "../../src/cli/commands/check/cases/mod.rs"]
#[expect(dead_code, reason = "only the command shows the cases' names")]
mod cases;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use manynode::models::{GptConfig, LlamaConfig};
use manynode::prelude::*;
use manynode::{Precision, data};
use manynode_kernels::stand_in;

use self::card::{SOURCES, Source};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CONTEXT: usize = 1024;
const BATCH_SIZE: usize = 8;

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("name a folder for the sources")?);
    let device = Device::flex();
    for version in [80, 90] {
        let client = card::open(version);
        stand_in::set(client.clone());
        for (case, precision) in cases::all(Precision::ALL) {
            (case.compute)(&device, precision)?;
        }
        // One block has all the shapes of a large model.
        let mut llama = LlamaConfig::new(49_152);
        llama.layers = 1;
        llama.width = 576;
        llama.heads = 9;
        llama.kv_heads = 3;
        llama.mlp_width = 1536;
        llama.context = CONTEXT;
        start(llama.init(0, &device)?, Precision::Bf16)?.step()?;
        for precision in [Precision::F32, Precision::Bf16] {
            start(gpt().init(0, &device)?, precision)?.step()?;
        }
        write_sources(&take_sources(&client), &folder.join(format!("sm_{version}")))?;
    }
    Ok(())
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

fn write_sources(sources: &[Source], folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (number, source) in sources.iter().enumerate() {
        fs::write(folder.join(format!("{number:03}-{}.cu", source.kernel)), &source.text)?;
    }
    Ok(())
}
