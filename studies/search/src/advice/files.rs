//! The files that advice writes, besides its journal.

use std::path::{Path, PathBuf};

use manynode_base::Result;
use manynode_figures::format::{csv, inert};
use manynode_figures::row;
use manynode_store::Written;

use super::climb::Climb;
use super::conclusion::{Conclusion, PAGE, config_path};
use super::journal::Contents;
use super::page;
use crate::sweep;

const LADDER: &str = "ladder.csv";

/// Refuses a folder in which advice on candidates with these labels would replace a file that is not its own.
pub(super) fn require_room(folder: &Path, labels: &[String]) -> Result<()> {
    sweep::require_no_run(folder)?;
    let earlier = Contents::read(folder)?.configs;
    let names = earlier.iter().map(String::as_str).chain([PAGE, LADDER]);
    let configs = labels.iter().map(|label| config_path(folder, label));
    let written = Written::in_folder(folder, false)?;
    names.map(|name| folder.join(name)).chain(configs).try_for_each(|it| written.require_own(&it))
}

/// Also deletes the configurations of earlier advice.
pub(super) fn write(conclusion: &Conclusion, climb: &Climb) -> Result<()> {
    let Conclusion { advice, finalists } = conclusion;
    let folder = &advice.folder;
    let configs = advice.ranking.iter().zip(finalists);
    let mut files = Vec::from_iter(
        configs
            .map(|(row, finalist)| (row.config.clone(), finalist.config.to_string().into_bytes())),
    );
    let name = |(path, _): &(PathBuf, _)| Some(path.file_name()?.to_str()?.to_owned());
    let names = files.iter().filter_map(name).collect();
    files.push((folder.join(LADDER), ladder(climb)?));
    files.push((advice.page.clone(), page::of(conclusion, climb).into_bytes()));

    let mut journal = climb.lab.journal();
    let earlier = std::mem::replace(&mut journal.contents.configs, names);
    let earlier = Vec::from_iter(earlier.iter().map(|name| folder.join(name)));
    Written::in_folder(folder, false)?.replace(&files, &earlier)?;
    journal.save()
}

/// The runs with tuned settings, as `forecast` reads them.
fn ladder(climb: &Climb) -> Result<Vec<u8>> {
    let mut rows = vec![row!["strategy", "params", "tokens", "seed", "loss", "factor"]];
    for stand_in in climb.stand_ins {
        let evidence = climb.evidence(stand_in)?;
        for it in evidence.readings.iter().filter(|it| evidence.height > 0 && it.loss.is_finite()) {
            let rung = &climb.rungs[it.place.rung];
            let label = inert(&stand_in.label);
            rows.push(row![label, rung.params, rung.tokens(), it.place.seed, it.loss, it.factor]);
        }
    }
    Ok(csv(rows))
}
