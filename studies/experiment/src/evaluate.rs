//! Scores the model that a run has saved.

use std::path::Path;

use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result};
use manynode_train::weights::Weights;

use crate::job::{DATA_CHECKSUM, Job, open_device};
use crate::kinds::Standardisation;
use crate::model_note::ModelNote;
use crate::workflows::{Evolve, LeagueConfig, Rl, WorkflowConfig};
use crate::{Command, Config, Controls, Request, SavedRun, Scores, Source, data_paths};

impl SavedRun {
    /// Scores its saved model, as `manynode eval` does.
    pub fn evaluate(&self) -> Result<Scores> {
        let model = self.folder.existing_model()?;
        let request = self.request(Controls::default(), "only that program can evaluate it")?;
        match request.command {
            Command::Train => self.score_training(&request.source, &model),
            Command::Evolve => score_workflow::<Evolve>(&request, &model),
            Command::Rl => score_workflow::<Rl>(&request, &model),
            Command::League => score_workflow::<LeagueConfig>(&request, &model),
        }
    }

    fn score_training(&self, source: &Source, model: &Path) -> Result<Scores> {
        let config = Config::new(source, &self.registry)?;
        let trained = Config::new(&Source::of_run(&self.folder, &[])?, &self.registry)?;
        let held_out = |config: &Config| lookup(&config.resolved, "data.validation")?.as_float();
        if held_out(&config).is_some() && held_out(&config) != held_out(&trained) {
            let problem =
                "can be changed only to a file: another fraction would score training rows";
            return Err(Error::setting("data.validation", problem));
        }
        if config.resolved["model"].get("lora") != trained.resolved["model"].get("lora") {
            return Err(Error::setting("model.lora", "cannot be changed for a saved model"));
        }
        let mut job = Job::load(&config)?;
        job.require_validation()?;
        let weights = job.read_weights(model, &config)?;
        let note = ModelNote::of(&weights);
        match source.overridden("data.validation").and_then(|it| it.as_str()) {
            Some(file) => self.require_untrained(Path::new(file), source)?,
            None => self.require_same_data(&job, &config, note.as_ref())?,
        }
        if let Some(ModelNote { data, .. }) = note {
            let own = &job.data.schema;
            if data.features != own.features || data.mean.len() != own.mean.len() {
                let problem = "was trained on other columns, or with another `data.normalize`";
                return Err(Error::input(model, problem));
            }
            let standardisation = Standardisation { mean: data.mean, deviation: data.deviation };
            job.data.standardise(&standardisation, &job.device)?;
        }
        job.scores(&config, weights)
    }

    /// What is held out of other data than the run had may have been trained on.
    fn require_same_data(
        &self,
        job: &Job,
        config: &Config,
        note: Option<&ModelNote>,
    ) -> Result<()> {
        let paths = data_paths::trained_on(&config.resolved);
        if paths.is_empty() {
            return Ok(());
        }
        let was = note
            .and_then(|note| note.data_checksum.clone())
            .or_else(|| self.folder.identity().remove(DATA_CHECKSUM))
            .or_else(|| self.folder.checkpoint_identity().remove(DATA_CHECKSUM));
        let now = job.data_checksum();
        let Some(was) = was.filter(|was| *was != now) else { return Ok(()) };
        let problem = format!(
            "is not what the run had: `{DATA_CHECKSUM}` has changed from {was} to {now}, so training rows \
             could be scored; restore it, or name a file of other rows with --set data.validation=FILE"
        );
        Err(Error::input(paths.join(" or "), problem))
    }

    /// Refuses a `validation` file or folder that is a part of the folder which the run was trained on.
    fn require_untrained(&self, validation: &Path, source: &Source) -> Result<()> {
        let settings = source.merged();
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let is_inside = |inner: &Path, outer: &Path| {
            inner.starts_with(outer) || real(inner).starts_with(real(outer))
        };
        let holds_it = |folder: &&str| {
            is_inside(validation, folder.as_ref()) && !is_inside(folder.as_ref(), validation)
        };
        if !data_paths::trained_on(&settings).iter().any(holds_it) {
            return Ok(());
        }
        let mut as_trained = Source::of_run(&self.folder, &[])?.with_text("device", "cpu");
        // The data may have moved.
        if let Some(folder) = lookup(&settings, "data.path").and_then(|it| it.as_str()) {
            as_trained = as_trained.with_text("data.path", folder);
        }
        let config = Config::new(&as_trained, &self.registry)?;
        let files = Job::load_quietly(&config)?.data.files;
        match files.iter().find(|file| is_inside(file, validation)) {
            Some(file) => {
                Err(Error::input(file, "was trained on, so it cannot be `data.validation`"))
            }
            None => Ok(()),
        }
    }
}

impl Job {
    fn require_validation(&self) -> Result<()> {
        if self.data.validation_examples == 0 {
            let problem = "is 0, so there is nothing to evaluate on; give a file with --set";
            return Err(Error::setting("data.validation", problem));
        }
        Ok(())
    }

    /// How a model with these weights does on the validation set.
    pub(crate) fn scores(&self, config: &Config, weights: Weights) -> Result<Scores> {
        self.require_validation()?;
        let evaluation = self.evaluate(&config.for_one_node(), weights)?;
        Ok(Scores::Training {
            examples: self.data.validation_examples,
            val_loss: evaluation.val_loss,
            val_accuracy: evaluation.val_accuracy,
            client_accuracy: evaluation.client_accuracy,
            metrics: evaluation.figures,
        })
    }
}

fn score_workflow<Kind: WorkflowConfig>(request: &Request, model: &Path) -> Result<Scores> {
    let changed = request.source.overridden_keys();
    if let Some(key) = changed.iter().find(|key| key.starts_with("model.")) {
        return Err(Error::setting(key.as_str(), "cannot be changed for a saved model"));
    }
    let config = Kind::resolve(&request.source, &request.registry)?;
    let (_, device) = open_device(config.text("device").unwrap_or_default())?;
    config.score(device, model)
}
