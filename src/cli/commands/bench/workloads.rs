//! Whole training steps on synthetic data, through the same code as any other run.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use burn::tensor::Device;
use manynode::models::{GptConfig, LlamaConfig};
use manynode::{DeviceInfo, Record, Result};
use manynode_base::listener;
use manynode_experiment::{Config, ModelConfig, Registry, Source};
use manynode_train::device::{is_cpu, peak_operations};
use serde::Serialize;

use super::memory;
use super::timing::Spread;
use crate::cli::args::BenchArgs;
use crate::cli::job::Job;

struct Workload {
    name: &'static str,
    size: Size,
    settings: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Size {
    Small,
    /// A language model that a CPU can train.
    Middle,
    /// A language model for a GPU.
    Large,
    /// One that only the largest GPUs hold.
    Huge,
}

const WORKLOADS: [Workload; 11] = [
    Workload {
        name: "mlp",
        size: Size::Small,
        settings: "nodes=8 data.batch_size=64 data.features=784 model.hidden=256",
    },
    Workload {
        name: "swarm",
        size: Size::Small,
        settings: "nodes=1024 data.batch_size=16 data.features=64 model.hidden=32",
    },
    Workload {
        name: "cnn",
        size: Size::Small,
        settings: "nodes=4 data.batch_size=32 data.features=784 model.kind=cnn",
    },
    Workload {
        name: "gpt-tiny",
        size: Size::Small,
        settings: "nodes=4 data.batch_size=8 model.kind=gpt model.layers=2 model.width=64",
    },
    Workload {
        name: "gpt-small",
        size: Size::Small,
        settings: "nodes=4 data.batch_size=12 model.kind=gpt model.layers=4 model.width=128",
    },
    Workload {
        name: "gpt-long",
        size: Size::Middle,
        settings: "nodes=2 data.batch_size=2 data.vocab=65 model.kind=gpt model.context=1024
            model.layers=2 model.width=128 model.heads=4",
    },
    Workload {
        name: "gpt-vocab",
        size: Size::Middle,
        settings: "nodes=2 data.batch_size=4 data.vocab=50257 model.kind=gpt model.context=256
            model.layers=2 model.width=128 model.heads=4",
    },
    Workload {
        name: "llama-small",
        size: Size::Middle,
        settings: "nodes=2 data.batch_size=4 data.vocab=4096 model.kind=llama model.context=256
            model.layers=4 model.width=256 model.heads=4 model.kv_heads=2 model.mlp_width=704",
    },
    Workload {
        name: "gpt-124m",
        size: Size::Large,
        settings: "nodes=4 data.batch_size=8 data.vocab=50304 model.kind=gpt model.context=1024
            model.layers=12 model.width=768 model.heads=12 data.micro_batches=auto",
    },
    Workload {
        name: "llama-135m",
        size: Size::Large,
        settings: "nodes=4 data.batch_size=8 data.vocab=49152 model.kind=llama model.context=1024
            model.layers=30 model.width=576 model.heads=9 model.kv_heads=3 model.mlp_width=1536
            data.micro_batches=auto",
    },
    Workload {
        name: "llama-1b",
        size: Size::Huge,
        settings: "nodes=1 data.batch_size=4 data.vocab=128256 model.kind=llama model.context=2048
            model.layers=16 model.width=2048 model.heads=32 model.kv_heads=8 model.mlp_width=8192
            data.micro_batches=auto",
    },
];
const COMMON: &str = "data.kind=synthetic data.validation=0 eval.every=0 steps=1000000";

impl Size {
    /// Each logged step waits for the device, and ends a round with one synchronisation.
    fn strategies(self) -> &'static [&'static str] {
        match self {
            Self::Small => &[
                "strategy.kind=diloco strategy.sync_every=10 log.every=10",
                "strategy.kind=ddp log.every=10",
            ],
            Self::Middle | Self::Large | Self::Huge => {
                &["strategy.kind=diloco strategy.sync_every=4 log.every=4"]
            }
        }
    }

    /// Whether it ends within minutes on this device, and so runs without being named.
    fn suits(self, info: &DeviceInfo, device: &Device) -> bool {
        match self {
            Self::Small => true,
            Self::Middle => !info.is_software,
            Self::Large => !info.is_software && !is_cpu(device),
            Self::Huge => false,
        }
    }
}

const LEAST_ROUNDS: usize = 3;

#[derive(Serialize)]
pub(super) struct WorkloadResult {
    pub(super) workload: &'static str,
    pub(super) strategy: &'static str,
    pub(super) precision: &'static str,
    pub(super) nodes: usize,
    pub(super) params: usize,
    pub(super) node_steps_per_second: Spread,
    /// Of all nodes together, for a language model.
    pub(super) tokens_per_second: Option<Spread>,
    /// The operations of those tokens, over what the device can do when it does nothing else.
    pub(super) share_of_peak: Option<f64>,
    pub(super) peak_bytes: Option<u64>,
}

pub(super) fn names() -> Vec<&'static str> {
    WORKLOADS.iter().map(|workload| workload.name).collect()
}

/// The workloads that were asked for, each with its settings under every strategy.
pub(super) struct Selection(Vec<(&'static str, Vec<Config>)>);

impl Selection {
    pub(super) fn new(args: &BenchArgs, info: &DeviceInfo, device: &Device) -> Result<Self> {
        let is_named = |name: &str| args.only.iter().any(|it| it == name);
        let wants_all = args.only.is_empty() || is_named("workloads");
        let is_wanted =
            |it: &&Workload| is_named(it.name) || (wants_all && it.size.suits(info, device));
        let mut selected = Vec::new();
        for workload in WORKLOADS.iter().filter(is_wanted) {
            let config = |strategy: &&str| {
                let parts = [COMMON, workload.settings, strategy];
                let mut settings: Vec<_> = parts
                    .iter()
                    .flat_map(|part| part.split_whitespace())
                    .map(String::from)
                    .collect();
                settings.push(format!("device={}", info.name));
                settings.push(format!("precision={}", args.precision));
                settings.extend(args.nodes.map(|nodes| format!("nodes={nodes}")));
                Config::new(&Source::new(None, &settings)?, &Registry::default())
            };
            let configs = workload.size.strategies().iter().map(config).collect::<Result<_>>()?;
            selected.push((workload.name, configs));
        }
        Ok(Self(selected))
    }

    pub(super) fn measure(&self, device: &Device, budget: Duration) -> Result<Vec<WorkloadResult>> {
        let mut results = Vec::new();
        for (workload, configs) in &self.0 {
            let job = Job::load(&configs[0])?;
            for config in configs {
                listener::status(format!("measuring {workload} under {}", config.strategy_name));
                let (rounds, peak_bytes) =
                    memory::with_peak(device, || time_rounds(&job, config, budget));
                let Rounds { params, rates } = rounds?;
                let tokens = config
                    .model
                    .context()
                    .map(|context| context * config.trainer.batch_size.largest());
                let tokens_per_second =
                    tokens.map(|tokens| Spread::of(rates.iter().map(|rate| rate * tokens as f64)));
                let share = |rate: Spread| {
                    let operations = operations_per_token(&config.model, job.data.schema.outputs)?;
                    Some(
                        rate.median * operations
                            / peak_operations(device, config.trainer.precision)?,
                    )
                };
                results.push(WorkloadResult {
                    workload,
                    strategy: config.strategy_name,
                    precision: config.trainer.precision.name(),
                    nodes: config.trainer.nodes,
                    params,
                    node_steps_per_second: Spread::of(rates),
                    tokens_per_second,
                    share_of_peak: tokens_per_second.and_then(share),
                    peak_bytes,
                });
            }
        }
        Ok(results)
    }
}

/// Six for each weight that is multiplied, and those of the causal half of attention.
fn operations_per_token(model: &ModelConfig, vocab: usize) -> Option<f64> {
    let multiply_adds = if let Some(it) = model.as_kind::<GptConfig>() {
        it.width * (vocab + it.layers * (12 * it.width + it.context))
    } else {
        let it = model.as_kind::<LlamaConfig>()?;
        let kv_width = it.width / it.heads * it.kv_heads;
        let block = 2 * it.width + 2 * kv_width + 3 * it.mlp_width + it.context;
        it.width * (vocab + it.layers * block)
    };
    Some(6.0 * multiply_adds as f64)
}

struct Rounds {
    params: usize,
    /// Each round's node-steps in a second.
    rates: Vec<f64>,
}

/// The first round warms up, and each later one is a sample.
fn time_rounds(job: &Job, config: &Config, budget: Duration) -> Result<Rounds> {
    let mut run = job.start(config, None)?;
    let mut ends: Vec<Instant> = Vec::new();
    run.train(&mut [&mut |_: &Record| {
        ends.push(Instant::now());
        let is_enough = ends.len() > LEAST_ROUNDS && ends[0].elapsed() >= budget;
        Ok(if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }])?;
    let node_steps = (config.trainer.nodes as u64 * config.trainer.log_every) as f64;
    let rates = ends.windows(2).map(|round| node_steps / (round[1] - round[0]).as_secs_f64());
    Ok(Rounds { params: run.model_size.layout.width(), rates: rates.collect() })
}
