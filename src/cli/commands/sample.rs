use manynode_base::Result;
use manynode_experiment::{LanguageModel, Registry};
use manynode_models::Sampling;

use crate::cli::args::SampleArgs;
use crate::cli::output;

pub(in crate::cli) fn run(args: &SampleArgs, registry: &Registry, json: bool) -> Result<()> {
    let mut sampling = Sampling::default();
    sampling.temperature = args.temperature;
    sampling.top_k = args.top_k;
    sampling.seed = args.seed;
    let model = LanguageModel::open(&args.dir, &args.device, registry)?;
    let sample = model.sample(args.prompt.as_deref(), args.tokens, &sampling)?;
    output::result(&sample, json, |sample| sample.text.clone())
}
