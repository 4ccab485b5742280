use std::path::{Path, PathBuf};

use manynode::{Cluster, Error, Report, Result};
use manynode_report::Folder;
use manynode_report::settings::{flatten, plain};

use crate::cli::args::ReportArgs;
use crate::cli::config::{Config, Source};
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
    // The file has every default filled in, but that of `all_reduce` goes by whether there are sites.
    let before = Config::new(&Source::of_run(&Folder::at(folder), &[])?)?;
    let is_plain_ring = ["sites", "all_reduce"]
        .map(|key| before.resolved["cluster"].get(key).map(plain))
        == [None, Some("ring".into())];
    let gains_levels = is_plain_ring
        && source.has("cluster.sites")
        && source.overridden("cluster.all_reduce").is_none();
    let config = Config::new(&if gains_levels {
        source.with("cluster.all_reduce=two-level")?
    } else {
        source
    })?;
    let settings =
        flatten(&config.resolved).into_iter().filter(|(key, _)| key.starts_with("cluster."));
    Ok((config.cluster.clone(), settings.map(|(key, value)| (key, plain(value))).collect()))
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
