//! Reports of small runs as the run that a plan's file describes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result, require};
use manynode_experiment::plan::settings_of_plan;
use manynode_experiment::{Config, PROGRAM, Planned, Registry, Source};
use manynode_figures::format::count;
use manynode_report::{Report, Retiming, WholeRun, tailor};
use manynode_store::Folder;
use manynode_train::RealModel;

use super::rehearsal::{about_failures, rehearse, summary_of};
use super::resize::about_size;
use super::{read, retiming, with_caveats};

/// What a report cannot change, since the runs' losses follow from it.
const TRAINED_WITH: [&str; 4] = ["strategy", "optimizer", "schedule", "seed"];

/// As [`report`](super::report), with the bytes and times of the model and the cluster in the file `plan`,
/// whose settings `overrides` change. Each row also gets the time and the cost of that plan's whole run.
pub fn report_for_plan(
    folders: &[PathBuf],
    plan: &Path,
    overrides: &[String],
    registry: &Registry,
) -> Result<Report> {
    let source = Source::new(Some(plan), overrides)?;
    let is_fixed = |key: &String| TRAINED_WITH.contains(&key.split('.').next().unwrap_or_default());
    if let Some(key) = source.overridden_keys().into_iter().find(is_fixed) {
        return Err(Error::setting(key, "cannot be changed without training again"));
    }
    let real_run = RealRun { plan: settings_of_plan(source, registry)?, registry };

    let mut caveats = Vec::new();
    let mut whole_runs = HashMap::new();
    let mut params = 0;
    let report = tailor::with_whole_runs(read(folders)?, |path| {
        let folder = Folder::at(path);
        let config = real_run.config_of(&folder)?;
        params = model_of(&config)?.size.layout.width();
        caveats.extend(about_size(summary_of(&folder)?.params, params));
        let tried = ["strategy", "optimizer"].map(|table| config.resolved[table].to_string());
        Ok(*match whole_runs.entry(tried) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let planned = config.plan_real_run()?.ok_or_else(without_model)?;
                caveats.extend(about_whole_run(&planned));
                place.insert(WholeRun { days: planned.days, cost: planned.cost })
            }
        })
    })?;
    let report = tailor::retime_others(
        tailor::for_params(report, params),
        |path| real_run.has_timed(&Folder::at(path)),
        |path, own| {
            let folder = Folder::at(path);
            let config = real_run.config_of(&folder)?;
            let RealModel { size, steps } = model_of(&config)?;
            caveats.extend(about_failures(&own, steps));
            let stand_in = Some(rehearse(&folder, size, steps, registry)?);
            Ok(Retiming { cluster: steps.cluster.clone(), stand_in, ..retiming(&config) })
        },
    )?;
    Ok(with_caveats(report, caveats))
}

struct RealRun<'a> {
    plan: Source,
    registry: &'a Registry,
}

impl RealRun<'_> {
    /// The settings of the run in `folder`, had it stood in for this one.
    fn config_of(&self, folder: &Folder) -> Result<Config> {
        let source = Source::of_run(folder, &[])?;
        if source.command() == Some(PROGRAM) {
            let problem = "was made by a program, whose strategy a plan's file cannot run";
            return Err(Error::input(folder.path(), problem));
        }
        let nodes = Config::new(&source, self.registry)?.trainer.nodes;
        let planned = Config::new(&Source::default().standing_for(&self.plan), self.registry)?;
        let allowed = format!("the same in the plan as in {}, {nodes}", folder.path().display());
        require(planned.trainer.nodes == nodes, "nodes", allowed, planned.trainer.nodes)?;
        Config::new(&source.standing_for(&self.plan), self.registry)
    }

    /// Whether the run in `folder` was trained on its clock.
    fn has_timed(&self, folder: &Folder) -> Result<bool> {
        let trained = Config::new(&Source::of_run(folder, &[])?, self.registry)?;
        let Some(own) = &trained.trainer.real else { return Ok(false) };
        let config = self.config_of(folder)?;
        let wanted = model_of(&config)?;
        let has_model = own.size.layout.spans() == wanted.size.layout.spans();
        Ok(has_model && own.steps.cluster == wanted.steps.cluster)
    }
}

fn model_of(config: &Config) -> Result<&RealModel> {
    config.trainer.real.as_deref().ok_or_else(without_model)
}

fn without_model() -> Error {
    Error::setting("--plan", "must be a file with a `[model]`")
}

fn about_whole_run(planned: &Planned) -> impl Iterator<Item = String> {
    let Planned { strategy, tokens, steps, problem, .. } = planned;
    let length =
        tokens.map_or(format!("{steps} steps"), |it| format!("{} tokens", count(it as usize)));
    let whole = format!(
        "The whole run is the plan's {length}, whatever loss each strategy reaches with those."
    );
    let problem = problem.as_ref().map(|problem| format!("At full size, {strategy} {problem}."));
    [whole].into_iter().chain(problem)
}
