//! Scores a model that no run has made, as it is.

use std::collections::BTreeSet;
use std::path::Path;

use manynode_base::{Error, Result, listener};
use manynode_data::kind_of_data;

use crate::job::Job;
use crate::saved_model::Described;
use crate::{Config, Registry, SavedRun, Scores, Source};

const VALIDATION: &str = "data.validation";

/// Scores a model on a validation set, as `manynode eval` does. Each of `settings` is a `KEY=VALUE`.
///
/// `model` is a run's folder, or else a published model's folder or `hf:NAME`. Those need
/// `data.validation=FILE`, and get the loss that a run which starts from them has at step 0.
pub fn evaluate(model: impl AsRef<Path>, settings: &[&str], registry: &Registry) -> Result<Scores> {
    let model = model.as_ref();
    if let Ok(run) = SavedRun::open(model, registry) {
        return settings.iter().copied().fold(run, SavedRun::set).evaluate();
    }
    Described::of(model)?;
    let given = settings.iter().copied().try_fold(Source::default(), Source::with)?;
    let has_training_data = given.has_data();
    let config = Config::new(&starting_from(model, given)?, registry)?;
    let job = if has_training_data { Job::load(&config)? } else { load_validation(&config)? };
    job.scores(&config, job.initial_weights(model, &config)?)
}

/// The settings of the smallest run that starts from `model`.
fn starting_from(model: &Path, given: Source) -> Result<Source> {
    let mut source = given.with_text("model.init", &model.to_string_lossy());
    if !source.has_data() {
        let Some(file) = source.overridden(VALIDATION).and_then(|it| it.as_str()) else {
            let problem = "must name a file to score a published model on: give --set data.validation=FILE, or --choices FILE";
            return Err(Error::setting(VALIDATION, problem));
        };
        if !source.has("data.kind") {
            let has_tokens = kind_of_data(file.as_ref()) == Some("tokens");
            source = source.with_text("data.kind", if has_tokens { "tokens" } else { "text" });
        }
        // Without a path, the validation set stands in for the training set.
        source = source.with_text("data.path", "");
    }
    // Untrained adapters add nothing, and the model beside them is held once and without gradients.
    for (key, value) in [("model.lora.rank", 1), ("data.batch_size", 1)] {
        if !source.has(key) {
            source = source.with(&format!("{key}={value}"))?;
        }
    }
    Ok(source)
}

/// Loads a validation set that is read as the training set too, and says nothing twice.
fn load_validation(config: &Config) -> Result<Job> {
    let job = Job::load_quietly(config).map_err(|error| match error {
        Error::Setting { key, problem, .. } => {
            Error::setting(key, problem.replace("training tokens", "validation tokens"))
        }
        other => other,
    })?;
    BTreeSet::from_iter(&job.data.notes).into_iter().for_each(listener::note);
    BTreeSet::from_iter(&job.data.warnings).into_iter().for_each(listener::warn);
    Ok(job)
}
