//! Writes the CUDA source of every kernel that an A100 and an H100 would be given into the folder
//! that is named, and prints what one node-step of `gpt-124m` would move and compute there.

mod card;
#[path = "../../src/cli/commands/check/cases/mod.rs"]
#[expect(dead_code, reason = "only the command shows the cases' names")]
mod cases;

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use manynode::models::{GptConfig, LlamaConfig};
use manynode::prelude::*;
use manynode::{Precision, data};
use manynode_kernels::stand_in;

use self::card::{RECORD, Record};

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
            start(gpt(1).init(0, &device)?, precision)?.step()?;
        }
        write_sources(&take_record(&client), &folder.join(format!("sm_{version}")))?;
    }

    let client = card::open(90);
    let mut run = start(gpt(12).init(0, &device)?, Precision::Bf16)?;
    take_record(&client);
    stand_in::take_operations();
    run.step()?;
    print_traffic(&take_record(&client), 4 * run.fleet().params.width() as u64);
    println!(
        "Operations in products and attention: {:.2}e12",
        stand_in::take_operations() as f64 / 1e12
    );
    Ok(())
}

fn gpt(layers: usize) -> GptConfig {
    let mut config = GptConfig::new(50_304);
    config.layers = layers;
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

fn take_record(client: &cubecl::client::Client) -> Record {
    cubecl::future::block_on(client.sync()).expect("the card cannot fail");
    std::mem::take(&mut *RECORD.lock().unwrap())
}

fn write_sources(record: &Record, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (number, source) in record.sources.iter().enumerate() {
        fs::write(folder.join(format!("{number:03}-{}.cu", source.kernel)), &source.text)?;
    }
    Ok(())
}

/// Counts each buffer of a launch as read or written once, or both. A layer binds the whole row of
/// weights or gradients but touches one tensor in it, so those two count once for all layers.
fn print_traffic(record: &Record, row_bytes: u64) {
    #[derive(Default)]
    struct Total {
        launches: usize,
        bytes: u64,
    }

    let mut totals = BTreeMap::from([(
        "weights and their gradients",
        Total { launches: 0, bytes: 2 * row_bytes },
    )]);
    for launch in &record.launches {
        let kernel = launch.kernel.split("_kernel").next().unwrap_or_default();
        let kernel = if kernel.starts_with("matmul") { "matmul" } else { kernel };
        let takes_whole_rows = ["update", "sum_squares"].contains(&kernel);
        let counted = launch.buffers.iter().filter(|it| takes_whole_rows || it.bytes < row_bytes);
        let total = totals.entry(kernel).or_default();
        total.launches += 1;
        total.bytes += counted.map(|it| it.bytes * it.passes).sum::<u64>();
    }
    println!("| Kernel | Launches | GB |\n| --- | ---: | ---: |");
    for (kernel, Total { launches, bytes }) in &totals {
        println!("| {kernel} | {launches} | {:.2} |", *bytes as f64 / 1e9);
    }
    let bytes: u64 = totals.values().map(|total| total.bytes).sum();
    println!("| all | {} | {:.1} |", record.launches.len(), bytes as f64 / 1e9);
}
