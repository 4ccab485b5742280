mod cases;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use manynode::{Error, Report, Result, Summary};
use manynode_runs::{OutputFolder, RunWriter, Swept, train_cases};
use serde::Serialize;

use self::cases::{Case, cases};
use super::runs::{init_checksum, inputs, spare_inputs, writer};
use super::train::{for_training, warn};
use crate::cli::args::CompareArgs;
use crate::cli::config::Config;
use crate::cli::job::Job;
use crate::cli::output;

const PAGE: &str = Swept::PAGE;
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
    if let Some(root) = chosen.as_ref().filter(|root| OutputFolder::at(root).config().exists()) {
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
            let mut started =
                jobs.prepare(case, folder.as_deref().unwrap_or(&case.folder), args)?;
            match folder {
                Some(_) if args.run.overwrite => {
                    spare_inputs(&started.writer.folder, &inputs)?;
                    started.writer.folder.require_writable(&started.writer.settings)?;
                }
                Some(_) => started.check()?,
                None => {}
            }
        }
    }

    let root =
        chosen.map_or_else(|| OutputFolder::fresh("compare").map(|it| it.path().into()), Ok)?;
    if args.run.out.is_none() {
        fs::write(root.join(UNFINISHED), identity).map_err(|error| Error::output(&root, error))?;
    }
    let taken = distinct
        .iter()
        .map(|case| root.join(&case.folder))
        .filter(|it| args.run.overwrite && it.exists());
    taken.map(OutputFolder::at).try_for_each(|folder| folder.lock_and_clear().map(drop))?;
    let page = root.join(PAGE);
    let started = distinct.iter().map(|case| jobs.prepare(case, &root.join(&case.folder), args));
    let Swept { summaries, report } =
        train_cases(started, &page, args.target.target_loss, |index, summary| {
            let case = distinct[index];
            warn(summary, &case.config);
            if let Some(error) = &summary.error {
                output::note(format!("warning: {}, seed {}: {error}", case.label, summary.seed));
            }
        })?;
    let summaries: BTreeMap<_, _> =
        distinct.iter().map(|case| &case.folder).zip(summaries).collect();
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
    ) -> Result<manynode_runs::Case> {
        let (config, job) = (&case.config, self.load(&case.config)?);
        let (run, label) = (job.start_anew(config)?, Some(case.label.clone()));
        let mut writer = RunWriter {
            label,
            chosen_keys: Some(config.chosen.clone()),
            stop_after: args.run.stop_after,
            ..writer(OutputFolder::at(folder), &case.label, config, &job.device_info.name)
        };
        writer.identity.checksums = init_checksum(config)?;
        Ok(manynode_runs::Case { writer: for_training(writer, &job, config, &*run), run })
    }
}
