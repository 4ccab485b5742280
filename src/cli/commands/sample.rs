use manynode_base::Result;
use manynode_experiment::LanguageModel;
use manynode_models::Sampling;

use crate::cli::args::SampleArgs;
use crate::cli::caller::Caller;

const USUAL_TOKENS: usize = 200;

pub(in crate::cli) fn run(args: &SampleArgs, caller: &Caller) -> Result<()> {
    let on_device = format!("device={}", args.device);
    let model = LanguageModel::open(&args.dir, &[on_device.as_str()], caller.registry)?;
    let count = args.tokens.or(model.max_new_tokens()?).unwrap_or(USUAL_TOKENS);
    let sample = match args.prompt.as_deref() {
        Some(question) if args.chat => {
            model.chat(question, count, &with_flags(model.chat_sampling()?, args))?
        }
        prompt => model.sample(prompt, count, &with_flags(model.sampling()?, args))?,
    };
    caller.result(&sample, |sample| sample.text.clone())
}

fn with_flags(mut sampling: Sampling, args: &SampleArgs) -> Sampling {
    // These flags would do nothing to a model that always takes the likeliest token.
    let asks_for_draws = args.top_k.is_some() || args.top_p.is_some() || args.seed.is_some();
    if asks_for_draws && sampling.temperature == 0.0 {
        sampling.temperature = 1.0;
    }
    sampling.temperature = args.temperature.unwrap_or(sampling.temperature);
    sampling.top_k = args.top_k.or(sampling.top_k);
    sampling.top_p = args.top_p.or(sampling.top_p);
    sampling.repetition_penalty = args.repetition_penalty.unwrap_or(sampling.repetition_penalty);
    sampling.seed = args.seed.unwrap_or(sampling.seed);
    if args.ignore_end {
        sampling.end_tokens.clear();
    }
    sampling
}
