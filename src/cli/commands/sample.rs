use manynode_engine::Result;
use manynode_experiment::{Registry, SavedRun};
use manynode_tasks::models::Sampling;

use crate::cli::args::SampleArgs;
use crate::cli::output;

pub(in crate::cli) fn run(args: &SampleArgs, registry: &Registry, json: bool) -> Result<()> {
    let mut sampling = Sampling::default();
    sampling.temperature = args.temperature;
    sampling.top_k = args.top_k;
    sampling.seed = args.seed;
    let run = SavedRun::open(&args.dir, registry)?.set(&format!("device={}", args.device));
    let sample = run.sample(args.prompt.as_deref(), args.tokens, &sampling)?;
    output::result(&sample, json, |sample| sample.text.clone())
}
