use std::path::PathBuf;

use clap::{Parser, Subcommand};

/// Trains models under simulated multi-node strategies on one device.
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "\
Examples:
  manynode compare
  manynode train --strategy diloco --nodes 8 --set strategy.sync_every=50
  manynode train shakespeare.toml --device wgpu --out runs/gpt
  manynode resume runs/gpt"
)]
pub(super) struct Args {
    #[command(subcommand)]
    pub(super) command: Command,
    /// Print the result as JSON, and nothing else on standard output
    #[arg(long, global = true)]
    pub(super) json: bool,
}

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Train one run
    Train(RunArgs),
    /// Train under several strategies and put the results side by side
    Compare(CompareArgs),
    /// Continue a run from its newest checkpoint
    Resume(ResumeArgs),
    /// Evaluate a run's model on its validation set
    Eval(EvalArgs),
    /// Generate text with a run's GPT
    Sample(SampleArgs),
    /// Describe a run: settings, model, data, memory and checkpoints
    Inspect(InspectArgs),
    /// Take the mean of safetensors files
    Average(AverageArgs),
    /// List the devices that can be used
    Devices,
    /// Measure the kernels' bandwidth and the speed of four workloads
    Bench(BenchArgs),
}

#[derive(Debug, Default, clap::Args)]
pub(super) struct RunArgs {
    /// A TOML file of settings; without one, an MLP learns the built-in digits
    pub(super) config: Option<PathBuf>,
    /// Change a setting, as in optimizer.lr=3e-3; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    /// The folder to write to [default: the next free one under runs/]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
    /// Replace a run that the folder already holds
    #[arg(long)]
    pub(super) overwrite: bool,
    /// auto, cpu, wgpu, vulkan, metal or cuda, with :N for an index
    #[arg(long)]
    pub(super) device: Option<String>,
    /// The number of simulated nodes
    #[arg(long, allow_negative_numbers = true)]
    pub(super) nodes: Option<String>,
    /// The steps that each node takes
    #[arg(long, allow_negative_numbers = true)]
    pub(super) steps: Option<String>,
    /// The kind of strategy
    #[arg(long)]
    pub(super) strategy: Option<String>,
    /// The seed of every random choice
    #[arg(long, allow_negative_numbers = true)]
    pub(super) seed: Option<String>,
    /// End with a checkpoint after step N, with the schedule unchanged
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) stop_after: Option<u64>,
}

impl RunArgs {
    /// The shorthands and `--set`s, as `KEY=VALUE`.
    pub(super) fn overrides(&self) -> Vec<String> {
        let shorthands = [
            ("device", &self.device),
            ("nodes", &self.nodes),
            ("steps", &self.steps),
            ("strategy.kind", &self.strategy),
            ("seed", &self.seed),
        ];
        let given = shorthands
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key}={}", value.as_ref()?)));
        self.set.iter().cloned().chain(given).collect()
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct CompareArgs {
    #[command(flatten)]
    pub(super) run: RunArgs,
    /// The strategies to run [default: ddp,fedavg,diloco,sparta,sparta-diloco]
    #[arg(long, value_delimiter = ',', conflicts_with = "strategy")]
    pub(super) strategies: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct ResumeArgs {
    /// The run's folder
    pub(super) dir: PathBuf,
    /// Continue on another device
    #[arg(long)]
    pub(super) device: Option<String>,
    /// Change a setting that does not affect the result, such as a data.path that has moved
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    /// End with a checkpoint after step N, counted from the start of the run
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) stop_after: Option<u64>,
}

#[derive(Debug, clap::Args)]
pub(super) struct EvalArgs {
    /// The run's folder
    pub(super) dir: PathBuf,
    /// The device to evaluate on
    #[arg(long, default_value = "auto")]
    pub(super) device: String,
    /// Change a setting, as in data.validation=test.csv
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct SampleArgs {
    /// The run's folder
    pub(super) dir: PathBuf,
    /// The text to continue, or token numbers if the model has no characters
    #[arg(long, allow_hyphen_values = true)]
    pub(super) prompt: Option<String>,
    /// How many tokens to generate
    #[arg(long, visible_alias = "length", default_value_t = 200)]
    pub(super) tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, default_value_t = 1.0, allow_negative_numbers = true)]
    pub(super) temperature: f64,
    /// Draw only from the K likeliest tokens
    #[arg(long, value_name = "K")]
    pub(super) top_k: Option<usize>,
    /// The seed of the draws
    #[arg(long, default_value_t = 0)]
    pub(super) seed: u64,
    /// The device to run on
    #[arg(long, default_value = "cpu")]
    pub(super) device: String,
}

#[derive(Debug, clap::Args)]
pub(super) struct InspectArgs {
    /// A run's folder, or a file of settings
    pub(super) dir: PathBuf,
}

#[derive(Debug, clap::Args)]
pub(super) struct AverageArgs {
    /// Files with the same tensors, or run folders
    #[arg(required = true)]
    pub(super) files: Vec<PathBuf>,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    pub(super) out: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    pub(super) overwrite: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct BenchArgs {
    /// auto, cpu, wgpu, vulkan, metal or cuda, with :N for an index
    #[arg(long, default_value = "auto")]
    pub(super) device: String,
    /// Measure only these kernels and workloads, or all `kernels` or all `workloads`
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    pub(super) only: Vec<String>,
    /// About how many seconds to spend on each figure
    #[arg(long, default_value_t = 1.0)]
    pub(super) seconds: f64,
}
