mod cases;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use manynode::{Error, Report, Result, Summary};
use manynode_report::{AnyRun, Filing, Folder, run_case};
use serde::Serialize;

use self::cases::{Case, cases};
use super::runs::{filing, init_checksum, inputs, spare_inputs};
use super::train::{for_training, warn};
use crate::cli::args::CompareArgs;
use crate::cli::config::Config;
use crate::cli::job::Job;
use crate::cli::{output, progress};

const PAGE: &str = "report.html";
/// Marks a comparison under `runs/` that has not ended. It holds the settings of all its runs.
const UNFINISHED: &str = ".unfinished";

#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    summary: Summary,
    sweep: &'a toml::Table,
}

pub(in crate::cli) fn run(args: &CompareArgs, json: bool) -> Result<()> {
    let (cases, mut jobs) = (cases(args)?, Jobs::default());
    let mut seen = std::collections::HashSet::new();
    let distinct: Vec<_> = cases.iter().filter(|case| seen.insert(&case.folder)).collect();
    let identity: String = distinct.iter().map(|case| case.config.resolved.to_string()).collect();
    let chosen = args.run.out.clone().or_else(|| unfinished(&identity));
    if let Some(root) = chosen.as_ref().filter(|root| Folder::at(root).config().exists()) {
        return Err(Error::input(root, "holds a single run; choose another --out"));
    }
    if let Some(root) = &chosen {
        Report::require_writable(root.join(PAGE))?;
    }
    let inputs = distinct.iter().flat_map(|case| inputs(&case.config)).collect();
    // A bad setting or a taken folder of the last run must show before the first one trains.
    for case in &distinct {
        let folder = chosen.as_ref().map(|root| root.join(&case.folder)).filter(|it| it.exists());
        if folder.is_some() || case.config.trainer.seed == distinct[0].config.trainer.seed {
            let (filing, mut run) =
                jobs.prepare(case, folder.as_deref().unwrap_or(&case.folder), args)?;
            match folder {
                Some(_) if args.run.overwrite => {
                    spare_inputs(&filing.folder, &inputs)?;
                    filing.folder.require_writable(&filing.settings)?;
                }
                Some(_) => filing.check(&mut *run)?,
                None => {}
            }
        }
    }

    let root = chosen.map_or_else(|| Folder::fresh("compare").map(|it| it.path().into()), Ok)?;
    if args.run.out.is_none() {
        fs::write(root.join(UNFINISHED), identity).map_err(|error| Error::output(&root, error))?;
    }
    let taken = distinct
        .iter()
        .map(|case| root.join(&case.folder))
        .filter(|it| args.run.overwrite && it.exists());
    taken.map(Folder::at).try_for_each(|folder| folder.clear(&folder.lock()?))?;
    let mut summaries = BTreeMap::new();
    for case in distinct.iter().take_while(|_| !progress::is_interrupted()) {
        let (mut filing, mut run) = jobs.prepare(case, &root.join(&case.folder), args)?;
        let checkpoints = filing.reopen()?;
        let summary = run_case(&mut filing, &mut *run, checkpoints)?;
        drop(filing);
        warn(&summary, &case.config);
        summary.error.iter().for_each(|error| {
            output::note(format!("warning: {}, seed {}: {error}", case.label, summary.seed))
        });
        summaries.insert(&case.folder, summary);
    }

    let folders: Vec<_> = distinct
        .iter()
        .filter(|case| summaries.contains_key(&case.folder))
        .map(|case| root.join(&case.folder))
        .collect();
    let (report, page) = (args.target.apply(Report::of(&folders)?), root.join(PAGE));
    report.write(&page)?;
    let has_ended = |summary: &Summary| summary.status == "finished" || summary.error.is_some();
    if summaries.len() == distinct.len() && summaries.values().all(has_ended) {
        // If the mark stays, the same command only finds nothing left to do.
        let _ = fs::remove_file(root.join(UNFINISHED));
        output::note(format!("wrote {}", page.display()));
    } else {
        output::note(format!(
            "wrote {}; the same command without --overwrite continues the comparison",
            page.display()
        ));
    }
    let entries: Vec<_> = cases
        .iter()
        .filter_map(|case| {
            Some(Entry { summary: summaries.get(&case.folder)?.clone(), sweep: &case.swept })
        })
        .collect();
    output::result(&entries, json, |_| report.to_string())?;
    match !summaries.is_empty() && summaries.values().all(|summary| summary.error.is_some()) {
        true => Err(Error::Contract("every run failed".into())),
        false => Ok(()),
    }
}

fn unfinished(identity: &str) -> Option<PathBuf> {
    let folders = fs::read_dir("runs").ok()?.flatten().map(|entry| entry.path());
    folders
        .filter(|folder| fs::read_to_string(folder.join(UNFINISHED)).is_ok_and(|it| it == identity))
        .max()
}

/// The data that was loaded last, which most cases share.
#[derive(Default)]
struct Jobs(Option<(String, Rc<Job>)>);

impl Jobs {
    fn load(&mut self, config: &Config) -> Result<Rc<Job>> {
        let mut settings = config.resolved.clone();
        // The size of a synthetic pool follows from the nodes.
        let is_synthetic = settings["data"]["kind"].as_str() == Some("synthetic");
        settings.retain(|key, _| {
            ["device", "data", "model"].contains(&key) || (key == "nodes" && is_synthetic)
        });
        if let Some((_, job)) = self.0.as_ref().filter(|loaded| loaded.0 == settings.to_string()) {
            return Ok(job.clone());
        }
        self.0 = None;
        Ok(self.0.insert((settings.to_string(), Rc::new(Job::load(config)?))).1.clone())
    }

    fn prepare(
        &mut self,
        case: &Case,
        folder: &Path,
        args: &CompareArgs,
    ) -> Result<(Filing, Box<dyn AnyRun>)> {
        let (config, job) = (&case.config, self.load(&case.config)?);
        let (run, label) = (job.start_anew(config)?, Some(case.label.clone()));
        let filing = Filing {
            label,
            chosen_keys: Some(config.chosen.clone()),
            checksums: init_checksum(config)?,
            stop_after: args.run.stop_after,
            ..filing(Folder::at(folder), &case.label, config, &job.device_info.name)
        };
        Ok((for_training(filing, &job, config, &*run), run))
    }
}
