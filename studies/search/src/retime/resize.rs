//! Lets a small run stand in for the same run with a larger model.

use manynode_base::{Error, Result};
use manynode_cluster::{longest_computing, longest_step, needs_step_flops, require_same_members};
use manynode_experiment::plan::{STEP_TIME, USUAL_CONTEXT, stand_in_size};
use manynode_experiment::{Config, REAL, Registry, Source};
use manynode_figures::format::{count, duration};
use manynode_store::Folder;
use manynode_train::{Cluster, Ledger, TimedSteps};

use super::rehearsal::{about_failures, rehearse, summary_of};

/// Besides those of `[cluster]`, the keys that may be set for the larger model. They decide its step's time.
pub(crate) const STEP_KEYS: [&str; 2] = ["data.batch_size", "model.context"];

/// A run with the larger model.
pub(crate) struct Resized {
    pub(crate) config: Config,
    /// On which a step of that model has its time.
    pub(crate) cluster: Cluster,
    /// What training that model would record.
    pub(crate) ledger: Ledger,
    /// What does not carry over, and what was assumed.
    pub(crate) caveats: Vec<String>,
}

/// The run in `folder`, which was trained on `original` and now has `source`, with `params` parameters. Its
/// strategy is played for that size, as a plan does.
pub(crate) fn resize(
    folder: &Folder,
    original: Cluster,
    mut source: Source,
    params: usize,
    registry: &Registry,
) -> Result<Resized> {
    let own_params = summary_of(folder)?.params;
    // A default that suits the small model is none for the large one. Older runs do not say what was chosen.
    let is_chosen = |source: &Source, key| {
        source.overridden(key).is_some() || folder.was_chosen(key) == Some(true)
    };
    let has_default_step = folder.was_chosen(STEP_TIME).is_some()
        || longest_step(&original) == longest_step(&Cluster::default());
    if !is_chosen(&source, STEP_TIME) && has_default_step {
        source.remove(STEP_TIME);
    }
    source.remove(REAL);
    let config = Config::new(&source, registry)?;
    let has_own_context = is_chosen(&source, "model.context") || source.has("model.init");
    let context =
        config.model.context().map(|own| if has_own_context { own } else { USUAL_CONTEXT });
    let size = stand_in_size(params, context)?;
    let timed = config.trainer.timed_steps(&size, config.micro_batches())?;

    require_same_members(&original, &timed.cluster)?;
    let ledger = rehearse(folder, &size, &timed, registry)?;
    let about_failures = about_failures(&original, &timed);
    let TimedSteps { cluster, flops: step_flops, .. } = timed;

    let time = duration(longest_computing(&cluster));
    let sequences = format!(
        "{} sequences of {} tokens",
        config.trainer.batches(),
        context.unwrap_or(USUAL_CONTEXT)
    );
    let about_step = if needs_step_flops(&config.trainer.cluster) {
        format!(
            "A step of {sequences} takes a node's accelerators {time}; `data.batch_size` and `model.context` set those."
        )
    } else if let Some(card) = config.trainer.assumed_card(step_flops) {
        format!(
            "A step of {sequences} takes {time} on one {card} in each node; `cluster.accelerator` or `cluster.step_time` gives yours."
        )
    } else {
        refuse_idle_keys(&source)?;
        format!("A step takes {time}, as `cluster.step_time` says.")
    };
    let mut caveats = about_size(own_params, params).to_vec();
    caveats.extend([about_step].into_iter().chain(about_failures));
    Ok(Resized { config, cluster, ledger, caveats })
}

/// What does not carry over from a model of `own_params` parameters to one of `params`.
pub(super) fn about_size(own_params: usize, params: usize) -> [String; 2] {
    let [own_params, params] = [own_params, params].map(count);
    [
        format!("Only the bytes and the times are those of {params} parameters. The loss is the small model's, at {own_params} parameters, and so is the number of steps that reach it."),
        "Small models overstate DiLoCo's penalty in loss, so at full size it may do better against DDP than it does here.".into(),
    ]
}

fn refuse_idle_keys(source: &Source) -> Result<()> {
    let key = STEP_KEYS.into_iter().find(|key| source.overridden(key).is_some());
    let problem = "changes nothing here, since `cluster.step_time` gives the time of a step";
    key.filter(|_| source.has(STEP_TIME)).map_or(Ok(()), |key| Err(Error::setting(key, problem)))
}
