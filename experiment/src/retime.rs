use std::path::{Path, PathBuf};

use manynode::{Cluster, Error, Report, Result};
use manynode_engine::settings::table::{flatten, lookup, plain};
use manynode_report::Folder;

use crate::cli::args::ReportArgs;
use crate::cli::config::{Config, Registry, Source};
use crate::cli::output;

pub(in crate::cli) fn run(args: &ReportArgs, json: bool) -> Result<()> {
    if let Some(key) = Source::new(None, &args.set)?
        .overridden_keys()
        .into_iter()
        .find(|key| !key.starts_with("cluster."))
    {
        return Err(Error::setting(
            key,
            "cannot be changed without training again; only the keys of `cluster` can",
        ));
    }
    let mut report = args.target.apply(Report::of(&args.dirs)?);
    if !args.set.is_empty() {
        report = report.retime_each(|folder, _| changed_cluster(folder, &args.set))?;
    }
    let page = page(args);
    report.write(&page)?;
    report.notes().iter().for_each(|note| output::note(format!("note: {note}")));
    output::note(format!("wrote {}", page.display()));
    output::result(&report.standings(), json, |_| report.to_string())
}

/// A run's cluster with the overrides, and its settings.
fn changed_cluster(
    folder: &Path,
    overrides: &[String],
) -> Result<(Cluster, Vec<(String, String)>)> {
    let source = Source::of_run(&Folder::at(folder), overrides)?;
    if source.command() == Some("library") {
        return Err(Error::input(
            folder,
            "was made by a program, which can time it again with `Report::retime`",
        ));
    }
    let config = Config::new(
        &if gains_levels(&Folder::at(folder), &source)? {
            source.with("cluster.all_reduce=two-level")?
        } else {
            source
        },
        &Registry::default(),
    )?;
    let settings =
        flatten(&config.resolved).into_iter().filter(|(key, _)| key.starts_with("cluster."));
    Ok((config.trainer.cluster.clone(), settings.map(|(key, value)| (key, plain(value))).collect()))
}

/// Whether a run whose ring was only the default gains sites, under which the default is two levels.
fn gains_levels(folder: &Folder, changed: &Source) -> Result<bool> {
    const KEY: &str = "cluster.all_reduce";
    let before = folder.settings()?;
    let gains_sites = lookup(&before, "cluster.sites").is_none() && changed.has("cluster.sites");
    let keeps_ring = lookup(&before, KEY).is_some_and(|it| plain(it) == "ring")
        && changed.overridden(KEY).is_none();
    if !(gains_sites && keeps_ring) {
        return Ok(false);
    }
    let was_chosen = folder.was_chosen(KEY);
    if was_chosen.is_none() {
        output::note(format!(
            "note: {} does not say whether its ring was chosen, so two levels are assumed; set `{KEY}` to decide",
            folder.path().display()
        ));
    }
    Ok(was_chosen != Some(true))
}

fn page(args: &ReportArgs) -> PathBuf {
    let name = if args.set.is_empty() { "report.html" } else { "retimed.html" };
    let is_page = |path: &Path| {
        path.extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("html") || it.eq_ignore_ascii_case("htm"))
    };
    match (&args.out, &args.dirs[..]) {
        (Some(out), _) if is_page(out) => out.clone(),
        (Some(folder), _) | (None, [folder]) => folder.join(name),
        (None, _) => name.into(),
    }
}
