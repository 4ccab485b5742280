use std::path::PathBuf;

use clap::{Parser, Subcommand};
use manynode_base::settings::{Dimension, Quantity, Setting, Size, Time};
use manynode_experiment::Source;

/// The end of a help text.
macro_rules! examples {
    ($($line:literal),+ $(,)?) => { concat!("Examples:", $("\n  manynode ", $line),+) };
}

/// Trains models under simulated multi-node strategies on one device.
#[derive(Debug, Parser)]
#[command(version, after_help = examples!(
    "compare",
    "train --strategy diloco --nodes 8 --set strategy.sync_every=50",
    "plan --params 10e9 --nodes 1000",
    "help train",
))]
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
    #[command(after_help = examples!("train --nodes 16 --set cluster.bandwidth=10Mbit/s", "train shakespeare.toml --device wgpu --out runs/gpt"))]
    Train(RunArgs),
    /// Train under several strategies, settings and seeds, rank them, and write a page
    #[command(after_help = examples!("compare --strategies ddp,diloco --seeds 3", "compare --sweep nodes=2,4,8 --total-batch 128", "compare --sweep ddp:optimizer.lr=1e-3,1e-2 --sweep diloco:strategy.outer.lr=0.4,0.7"))]
    Compare(CompareArgs),
    /// Search each strategy's settings with the same budget, and confirm the best on other seeds
    #[command(after_help = examples!("tune --strategies ddp,diloco --trials 30", "tune run.toml --time-budget 60s --range diloco:strategy.sync_every=20,100,500"))]
    Tune(TuneArgs),
    /// Continue a run from its newest checkpoint
    #[command(after_help = examples!("resume runs/gpt", "resume runs/gpt --device cpu", "resume runs/gpt --steps 2000"))]
    Resume(ResumeArgs),
    /// Write one HTML page about finished runs, or time them again on another network
    #[command(after_help = examples!("report runs/a runs/b --out both.html", "report runs/compare-001 --set cluster.bandwidth=1Mbit/s", "report runs/tune-001 --params 1B --set cluster.step_time=2s"))]
    Report(ReportArgs),
    /// Predict the bytes, memory, time and cost of a run that is too large to train here
    #[command(after_help = examples!("plan llama/config.json --tokens 20e9 --nodes 8 --set cluster.accelerator=h100", "plan --params 10e9 --nodes 1000 --steps 20000 --set cluster.preset=cross-region --set cluster.step_time=4s"))]
    Plan(PlanArgs),
    /// Fit loss against size, and predict each strategy's loss for a larger model
    #[command(after_help = examples!("forecast losses.csv --params 10B", "forecast runs/ladder --params 1B --tokens 20B"))]
    Forecast(ForecastArgs),
    /// Choose a strategy for a real run, with its days, its cost and how sure that is
    #[command(after_help = examples!("advise llama-1b.toml --set data.path=corpus.txt --budget 10min", "advise run.toml --strategies diloco,sparse-loco --budget 8h --out runs/advice"))]
    Advise(AdviseArgs),
    /// Fit the simulated clock to measured runs
    #[command(after_help = examples!("calibrate measured.csv --out rig.toml", "calibrate runs/mpi-slow runs/mpi-fast --out rig.toml"))]
    Calibrate(CalibrateArgs),
    /// Evolve a policy across nodes that exchange only fitness values
    #[command(after_help = examples!("evolve --set env=acrobot", "evolve --set env=pendulum --set optimizer.kind=nsga2"))]
    Evolve(RunArgs),
    /// Train a policy with PPO, on learners under any strategy
    #[command(after_help = examples!("rl --set env=pendulum", "rl --nodes 4 --strategy diloco"))]
    Rl(RunArgs),
    /// Approach the equilibrium of a two-player game with a league of policies
    #[command(after_help = examples!("league", "league --set oracle=learned"))]
    League(RunArgs),
    /// Score the model that a run has saved, or a published one
    #[command(after_help = examples!("eval runs/mine --set data.validation=test.csv", "eval hf:distilbert/distilgpt2 --choices hellaswag.jsonl", "eval runs/rl-001 --save-policy policy.safetensors"))]
    Eval(EvalArgs),
    /// Generate text with a run's language model, or a published one
    #[command(after_help = examples!("sample runs/gpt --prompt ROMEO: --temperature 0.8", "sample hf:distilbert/distilgpt2 --prompt Hello", "sample runs/chat --chat --prompt Hello"))]
    Sample(SampleArgs),
    /// Write a run's language model as a folder that `transformers` loads, or its LoRA adapter for PEFT
    #[command(after_help = examples!("export runs/tuned --out tuned", "export runs/tuned --out adapter --adapter"))]
    Export(ExportArgs),
    /// Describe a run: settings, model, data, memory and checkpoints
    #[command(after_help = examples!("inspect runs/gpt"))]
    Inspect(InspectArgs),
    /// Take the mean of safetensors files
    #[command(after_help = examples!("average runs/a runs/b --out mean.safetensors"))]
    Average(AverageArgs),
    /// List the devices that can be used
    Devices,
    /// Compare every kernel and a short training run on a device with the CPU
    #[command(after_help = examples!("check", "check --device cuda:1 --json"))]
    Check(CheckArgs),
    /// Measure the kernels' bandwidth and the speed of whole training steps
    #[command(after_help = examples!("bench --device wgpu", "bench --only gpt-124m --precision bf16", "bench --only mlp,all-reduce --json"))]
    Bench(BenchArgs),
    /// Print a script that lets a shell complete these commands
    #[command(after_help = examples!("completions bash > ~/.local/share/bash-completion/completions/manynode"))]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Debug, clap::Args)]
pub(super) struct SettingArgs {
    /// A TOML file of settings, or a published model's config.json; without one, the built-in defaults
    pub(super) config: Option<PathBuf>,
    /// Change a setting, as in optimizer.lr=3e-3; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// auto, cpu, wgpu, vulkan, metal or cuda, with :N for an index
    #[arg(long)]
    device: Option<String>,
    /// The number of simulated nodes
    #[arg(long, allow_negative_numbers = true)]
    nodes: Option<String>,
    /// The steps that each node takes; or generations, steps of the environment, or rounds
    #[arg(long, allow_negative_numbers = true)]
    steps: Option<String>,
    /// The tokens that all nodes together train on, as in 2e9, in place of steps
    #[arg(long, allow_negative_numbers = true, conflicts_with = "steps")]
    tokens: Option<String>,
    /// The kind of strategy
    #[arg(long)]
    strategy: Option<String>,
    /// The seed of every random choice
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    pub(super) settings: SettingArgs,
    /// The folder to write to [default: the next free one under runs/]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
    /// Replace a run that the folder already holds
    #[arg(long)]
    pub(super) overwrite: bool,
    /// End with a checkpoint after step, generation, update or round N, with the schedule unchanged
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) stop_after: Option<u64>,
}

impl SettingArgs {
    /// The file, with the `--set`s and shorthands on top. `--steps` stands for the length of a run of `command`.
    /// A `text` of TOML takes the place of the file.
    pub(super) fn source(
        &self,
        command: manynode_experiment::Command,
        text: Option<&str>,
    ) -> manynode::Result<Source> {
        let shorthands = [
            ("device", &self.device),
            ("nodes", &self.nodes),
            (command.length_key(), &self.steps),
            ("tokens", &self.tokens),
            ("strategy.kind", &self.strategy),
            ("seed", &self.seed),
        ];
        let given = shorthands
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key}={}", value.as_ref()?)));
        let overrides = Vec::from_iter(self.set.iter().cloned().chain(given));
        if let Some(text) = text {
            return overrides.iter().try_fold(Source::of_text(text)?, |source, it| source.with(it));
        }
        match &self.config {
            Some(path) if path.ends_with("config.json") => Source::of_model(path, &overrides),
            Some(path) if path.join("config.json").is_file() => {
                Source::of_model(&path.join("config.json"), &overrides)
            }
            path => Source::new(path.as_deref(), &overrides),
        }
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct CompareArgs {
    #[command(flatten)]
    pub(super) run: RunArgs,
    /// The strategies to run [default: those that have a grid, or else ddp,fedavg,diloco,sparta,sparta-diloco]
    #[arg(long, value_delimiter = ',', conflicts_with = "strategy")]
    pub(super) strategies: Vec<String>,
    /// Try each of these values of a setting; may be repeated, and all are crossed. With a strategy, they
    /// are its own grid, and only the best is shown
    #[arg(long, value_name = "[STRATEGY:]KEY=V1,V2")]
    pub(super) sweep: Vec<String>,
    /// Repeat every run for this many seeds, from `seed` on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub(super) seeds: u64,
    /// Give the nodes of every run this many examples in a step, together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) total_batch: Option<u64>,
    #[command(flatten)]
    pub(super) target: TargetArgs,
}

#[derive(Debug, clap::Args)]
pub(super) struct TuneArgs {
    #[command(flatten)]
    pub(super) settings: SettingArgs,
    /// The strategies to tune [default: those that `compare` would run]
    #[arg(long, value_delimiter = ',', conflicts_with = "strategy")]
    pub(super) strategies: Vec<String>,
    /// The trials of each strategy
    #[arg(long, value_name = "N", default_value_t = 30)]
    pub(super) trials: usize,
    /// Search these values of a setting, in place of its usual range; may be repeated. A setting that
    /// --set gives is not searched
    #[arg(long, value_name = "[STRATEGY:]KEY=LOW..HIGH|V1,V2")]
    pub(super) range: Vec<String>,
    /// Confirm the best settings on this many seeds, from the one after `seed` on
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub(super) seeds: u64,
    /// Search for the least simulated time to this loss, in place of the lowest final loss
    #[arg(long, value_name = "LOSS", allow_negative_numbers = true, value_parser = finite)]
    pub(super) target_loss: Option<f64>,
    /// Search for the lowest loss within this simulated time, as in 90s
    #[arg(long, value_name = "TIME", value_parser = quantity::<Time>)]
    pub(super) time_budget: Option<f64>,
    /// Search for the lowest loss within these bytes of all nodes together, as in 50MB
    #[arg(long, value_name = "BYTES", value_parser = quantity::<Size>)]
    pub(super) byte_budget: Option<f64>,
    /// The folder to write to [default: the next free one under runs/]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
    /// Replace a search that the folder already holds
    #[arg(long)]
    pub(super) overwrite: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct TargetArgs {
    /// The loss to which time and bytes are counted [default: the best that most runs reach]
    #[arg(long, value_name = "LOSS", allow_negative_numbers = true, value_parser = finite)]
    pub(super) target_loss: Option<f64>,
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("must be a finite number")
}

/// A number with a unit, in seconds or bytes.
fn quantity<D: Dimension>(text: &str) -> Result<f64, String> {
    let quantity = Quantity::<D>::from_toml(&text.into());
    quantity.map(|it| it.value).ok_or_else(|| format!("must be {}", Quantity::<D>::expected()))
}

/// `10e9`, `10B`, `125M` or `4810`.
fn count(text: &str) -> Result<usize, &'static str> {
    let sizes = [("k", 1e3), ("m", 1e6), ("b", 1e9), ("t", 1e12), ("", 1.0)];
    let read =
        |(suffix, size)| Some(finite(text.to_lowercase().strip_suffix(suffix)?).ok()? * size);
    let number =
        sizes.into_iter().find_map(read).filter(|number: &f64| (1.0..=1e15).contains(number));
    number.map(|number| number.round() as usize).ok_or("must be from 1 to 1e15, as in 10e9 or 125M")
}

#[derive(Debug, clap::Args)]
pub(super) struct ReportArgs {
    /// Folders of runs, or folders with runs below them
    #[arg(required = true, value_name = "DIR")]
    pub(super) dirs: Vec<PathBuf>,
    /// The page to write, or a folder for it [default: report.html, or with --set, --params or --plan retimed.html; inside DIR if there is one]
    #[arg(long, value_name = "PATH")]
    pub(super) out: Option<PathBuf>,
    /// Time the runs as if their model had this many parameters, as in 1B; the losses stay their own
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) params: Option<usize>,
    /// Time the runs with the model and the cluster of a file that `plan` takes, and give its days and cost
    #[arg(long, value_name = "FILE", conflicts_with = "params")]
    pub(super) plan: Option<PathBuf>,
    /// Time the runs again with this setting of the cluster, as in cluster.latency=80ms; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    #[command(flatten)]
    pub(super) target: TargetArgs,
}

#[derive(Debug, clap::Args)]
pub(super) struct PlanArgs {
    #[command(flatten)]
    pub(super) settings: SettingArgs,
    /// The parameters of a transformer, as in 10e9 [default: those of the configured model]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) params: Option<usize>,
    /// The strategies to cost [default: all that can run on the cluster]
    #[arg(long, value_delimiter = ',', conflicts_with = "strategy")]
    pub(super) strategies: Vec<String>,
    /// Cost each of these values of a setting; may be repeated, and all are crossed. With a strategy, they
    /// are its own
    #[arg(long, value_name = "[STRATEGY:]KEY=V1,V2")]
    pub(super) sweep: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct ForecastArgs {
    /// Tables with the columns strategy, params, loss and optionally tokens and seed, or folders of runs
    #[arg(required = true)]
    pub(super) sources: Vec<PathBuf>,
    /// The parameters to predict the loss for, as in 10B [default: ten times the largest size]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) params: Option<usize>,
    /// The tokens to predict it for [default: they grow with the size as in the runs]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) tokens: Option<usize>,
    /// The strategy that gaps are counted from [default: the data-parallel one, or else the first]
    #[arg(long, value_name = "NAME")]
    pub(super) baseline: Option<String>,
    /// Draw loss against size, with the fit and its band, into this SVG file
    #[arg(long, value_name = "FILE")]
    pub(super) plot: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "plot")]
    pub(super) overwrite: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct AdviseArgs {
    #[command(flatten)]
    pub(super) settings: SettingArgs,
    /// The real time to spend, as in 90s, 10min or 8h
    #[arg(long, value_name = "TIME", value_parser = quantity::<Time>, default_value = "10min")]
    pub(super) budget: f64,
    /// Take a GPT with about this many parameters, as in 10e9 [default: those of the configured model]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) params: Option<usize>,
    /// The strategies to hold against DDP [default: all]
    #[arg(long, value_delimiter = ',', conflicts_with = "strategy")]
    pub(super) strategies: Vec<String>,
    /// The folder to write to, and to go on from [default: the one under runs/ with these settings, or a new one]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub(super) struct CalibrateArgs {
    /// CSV files of measurements, or the folders of runs that were made under MPI
    #[arg(required = true)]
    pub(super) sources: Vec<PathBuf>,
    /// The file to write the table `[cluster]` to
    #[arg(long, value_name = "FILE")]
    pub(super) out: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "out")]
    pub(super) overwrite: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct ResumeArgs {
    /// The run's folder
    pub(super) dir: PathBuf,
    /// Continue on another device
    #[arg(long)]
    pub(super) device: Option<String>,
    /// Extend a training run to N steps, counted from its start
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(super) steps: Option<String>,
    /// Extend a language model's run to N tokens, counted from its start
    #[arg(long, value_name = "N", allow_negative_numbers = true, conflicts_with = "steps")]
    pub(super) tokens: Option<String>,
    /// Go on with N nodes; their cluster and batches may then be set anew
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(super) nodes: Option<String>,
    /// Change a setting that does not affect the result, such as a data.path that has moved
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    /// End with a checkpoint after step N, counted from the start of the run
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) stop_after: Option<u64>,
}

#[derive(Debug, clap::Args)]
pub(super) struct EvalArgs {
    /// The run's folder, or a published model's folder or hf:NAME
    pub(super) dir: PathBuf,
    /// Score multiple choice, from JSON lines with `query`, `choices` and `gold`
    #[arg(long, value_name = "FILE", conflicts_with = "save_policy")]
    pub(super) choices: Option<PathBuf>,
    /// The device to evaluate on
    #[arg(long, default_value = "auto")]
    pub(super) device: String,
    /// Change a setting, as in data.validation=test.csv
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    /// For a run of `rl`, also write its policy without the critic to this new file
    #[arg(long, value_name = "FILE")]
    pub(super) save_policy: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub(super) struct SampleArgs {
    /// The run's folder, or a published model's folder or hf:NAME
    pub(super) dir: PathBuf,
    /// The text to continue, or token numbers if the model has no tokenizer
    #[arg(long, allow_hyphen_values = true)]
    pub(super) prompt: Option<String>,
    /// Put the prompt through the model's chat template, and print the answer
    #[arg(long, requires = "prompt")]
    pub(super) chat: bool,
    /// The most tokens to generate [default: the model's, or 200]
    #[arg(long, visible_alias = "length")]
    pub(super) tokens: Option<usize>,
    /// Go on past the model's end tokens
    #[arg(long)]
    pub(super) ignore_end: bool,
    /// Divides the logits; 0 always takes the likeliest token [default: the model's, or 1]
    #[arg(long, allow_negative_numbers = true)]
    pub(super) temperature: Option<f64>,
    /// Draw only from the K likeliest tokens [default: the model's]
    #[arg(long, value_name = "K")]
    pub(super) top_k: Option<usize>,
    /// Draw only from the likeliest tokens that together have the probability P [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub(super) top_p: Option<f64>,
    /// Above 1, makes a token less likely to come again [default: the model's, or 1]
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    pub(super) repetition_penalty: Option<f64>,
    /// The seed of the draws [default: 0]
    #[arg(long)]
    pub(super) seed: Option<u64>,
    /// The device to run on
    #[arg(long, default_value = "cpu")]
    pub(super) device: String,
}

#[derive(Debug, clap::Args)]
pub(super) struct ExportArgs {
    /// The run's folder
    pub(super) dir: PathBuf,
    /// The folder to write to
    #[arg(long, value_name = "FOLDER")]
    pub(super) out: PathBuf,
    /// Write only the adapters of LoRA, in place of merging them into the model
    #[arg(long)]
    pub(super) adapter: bool,
    /// The type of the tensors
    #[arg(long, value_parser = ["f32", "bf16"], default_value = "f32")]
    pub(super) dtype: String,
    /// Cut a larger model into files of this size
    #[arg(long, value_name = "BYTES", value_parser = quantity::<Size>, default_value = "5GB")]
    pub(super) shard_size: f64,
    /// Replace an earlier export in that folder
    #[arg(long)]
    pub(super) overwrite: bool,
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
pub(super) struct CheckArgs {
    /// auto, cpu, wgpu, vulkan, metal or cuda, with :N for an index
    #[arg(long, default_value = "auto")]
    pub(super) device: String,
    /// Run only the checks whose names contain one of these
    #[arg(long, value_delimiter = ',', value_name = "WORDS")]
    pub(super) only: Vec<String>,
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
    /// The workloads' precision: f32, tf32, f16 or bf16
    #[arg(long, default_value = "f32")]
    pub(super) precision: String,
    /// The workloads' number of nodes, in place of their own
    #[arg(long)]
    pub(super) nodes: Option<usize>,
}
