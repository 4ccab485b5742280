//! Reports of finished runs, on their own network or on another.

mod real_run;
mod rehearsal;
mod resize;

use std::collections::HashSet;
use std::path::PathBuf;

use manynode_base::settings::table::{flatten, lookup, plain};
use manynode_base::{Error, Result, listener, require};
use manynode_cluster::{fails_in_time, longest_computing, longest_step, require_same_members};
use manynode_experiment::plan::{STEP_TIME, configured_size};
use manynode_experiment::{Config, PROGRAM, Registry, Source};
use manynode_figures::format::duration;
use manynode_report::{Report, Retiming, tailor};
use manynode_store::Folder;
use manynode_train::{Cluster, Ledger};

pub use self::real_run::report_for_plan;
use self::rehearsal::{about_failures, rehearse};
use self::resize::{Resized, STEP_KEYS, resize};
use crate::forecast::with_fit;
use crate::tuning::judged_as_searched;

/// Reads the runs in and below these folders, as `manynode report` does. With `overrides`, each of the
/// form `cluster.KEY=VALUE`, they are timed again on the cluster that those make of their own.
pub fn report(folders: &[PathBuf], overrides: &[String], registry: &Registry) -> Result<Report> {
    require_only_timing(overrides, &[])?;
    let report = read(folders)?;
    if overrides.is_empty() {
        return Ok(report);
    }
    let mut caveats = report.caveats().to_vec();
    let report = tailor::retime_each(report, |path, own| {
        let folder = Folder::at(path);
        let mut source = changed_source(&folder, overrides)?;
        let mut config = Config::new(&source, registry)?;
        // Among runs of several sizes, the report may have given it another step than its folder has.
        let keeps_step =
            source.overridden(STEP_TIME).is_none() && !source.has("cluster.accelerator");
        if keeps_step && longest_step(&config.trainer.cluster) != longest_step(&own) {
            source = source.with_step_time(Some(&format!("{} s", longest_step(&own))));
            config = Config::new(&source, registry)?;
        }
        let stand_in = with_failures_drawn_anew(&folder, &own, &config, registry, &mut caveats)?;
        Ok(Retiming { stand_in, ..retiming(&config) })
    })?;
    Ok(with_caveats(report, caveats))
}

/// The record that a run would have left under `config`, if its failures would strike at other steps there.
fn with_failures_drawn_anew(
    folder: &Folder,
    own: &Cluster,
    config: &Config,
    registry: &Registry,
    caveats: &mut Vec<String>,
) -> Result<Option<Ledger>> {
    if !fails_in_time(own) {
        return Ok(None);
    }
    require_same_members(own, &config.trainer.cluster)?;
    let (size, steps) = match &config.trainer.real {
        Some(real) => (real.size.clone(), real.steps.clone()),
        None => {
            let size = configured_size(config)?;
            let steps = config.trainer.timed_steps(&size, config.micro_batches())?;
            (size, steps)
        }
    };
    let Some(caveat) = about_failures(own, &steps) else { return Ok(None) };
    caveats.push(caveat);
    rehearse(folder, &size, &steps, registry).map(Some)
}

/// Each once.
fn with_caveats(report: Report, mut caveats: Vec<String>) -> Report {
    let mut seen = HashSet::new();
    caveats.retain(|caveat| seen.insert(caveat.clone()));
    tailor::with_caveats(report, caveats)
}

/// As [`report`], with the bytes and times that a transformer of `params` parameters would have in the
/// same runs. Its [`caveats`](Report::caveats) say what does not carry over.
pub fn report_for_params(
    folders: &[PathBuf],
    params: usize,
    overrides: &[String],
    registry: &Registry,
) -> Result<Report> {
    require((1..=1 << 50).contains(&params), "--params", "from 1 to 1e15", params)?;
    require_only_timing(overrides, &STEP_KEYS)?;
    let mut caveats = Vec::new();
    let report =
        tailor::retime_each(tailor::for_params(read(folders)?, params), |path, original| {
            let folder = Folder::at(path);
            let source = changed_source(&folder, overrides)?;
            let Resized { config, cluster, ledger, caveats: own } =
                resize(&folder, original, source, params, registry)?;
            caveats.extend(own);
            let Retiming { mut settings, .. } = retiming(&config);
            settings.push((STEP_TIME.into(), duration(longest_computing(&cluster))));
            Ok(Retiming { cluster, settings, stand_in: Some(ledger) })
        })?;
    Ok(with_caveats(report, caveats))
}

fn read(folders: &[PathBuf]) -> Result<Report> {
    Ok(with_fit(judged_as_searched(Report::of(folders)?, folders)))
}

/// Refuses a key that is neither one of `[cluster]` nor among `others`.
fn require_only_timing(overrides: &[String], others: &[&str]) -> Result<()> {
    let keys = Source::new(None, overrides)?.overridden_keys();
    let is_allowed = |key: &str| key.starts_with("cluster.") || others.contains(&key);
    let problem = "cannot be changed without training again; only the keys of `cluster` can";
    let refused = keys.into_iter().find(|key| !is_allowed(key));
    refused.map_or(Ok(()), |key| Err(Error::setting(key, problem)))
}

/// A run's settings with the overrides.
fn changed_source(folder: &Folder, overrides: &[String]) -> Result<Source> {
    let source = Source::of_run(folder, overrides)?;
    if source.command() == Some(PROGRAM) {
        let problem = "was made by a program, which can time it again with `Report::retime`";
        return Err(Error::input(folder.path(), problem));
    }
    if gains_levels(folder, &source)? {
        source.with("cluster.all_reduce=two-level")
    } else {
        Ok(source)
    }
}

fn retiming(config: &Config) -> Retiming {
    let settings =
        flatten(&config.resolved).into_iter().filter(|(key, _)| key.starts_with("cluster."));
    Retiming {
        cluster: config.trainer.cluster.clone(),
        settings: settings.map(|(key, value)| (key, plain(value))).collect(),
        stand_in: None,
    }
}

/// Whether a run whose ring was only the default gains sites, under which the default is two levels.
fn gains_levels(folder: &Folder, changed: &Source) -> Result<bool> {
    const KEY: &str = "cluster.all_reduce";
    const SITE_KEYS: [&str; 4] =
        ["cluster.sites", "cluster.regions", "cluster.bandwidth_matrix", "cluster.latency_matrix"];
    let before = folder.settings()?;
    let had_sites = SITE_KEYS.iter().any(|key| lookup(&before, key).is_some());
    let gains_sites = !had_sites && SITE_KEYS.iter().any(|key| changed.has(key));
    let keeps_ring = lookup(&before, KEY).is_some_and(|it| plain(it) == "ring")
        && changed.overridden(KEY).is_none();
    if !(gains_sites && keeps_ring) {
        return Ok(false);
    }
    let was_chosen = folder.was_chosen(KEY);
    if was_chosen.is_none() {
        listener::note(format!(
            "{} does not say whether its ring was chosen, so two levels are assumed; set `{KEY}` to decide",
            folder.path().display()
        ));
    }
    Ok(was_chosen != Some(true))
}
