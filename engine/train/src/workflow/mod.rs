//! A run of any kind as the driver sees it: training, evolution, RL or a league.

mod rounds;
mod summary;

use std::collections::BTreeMap;
use std::path::Path;

use manynode_base::settings::Description;
use manynode_base::{Error, Result, durable, format_bytes, listener};
use manynode_cluster::Timeline;
use manynode_store::folder::OutputFile;
use manynode_store::weights::Weights;
use manynode_store::{Checkpoints, History, Resumed, Snapshot, Stored, for_device};
use serde::Serialize;

pub use self::rounds::{Pace, summary_of_rounds};
pub use self::summary::{Resize, Summary};
use crate::Observer;

/// A run that can be kept in a folder, and taken from a checkpoint to its end. A step of one that is no
/// training run is a generation, an update or a round.
pub trait Workflow {
    /// What a program gets back, besides the summary.
    type Outcome: Serialize;

    /// The steps so far.
    fn steps_taken(&self) -> u64;

    /// The steps at its end, as far as that is known.
    fn steps_in_all(&self) -> u64;

    /// The figures of its logged steps. The first column is `step`; others are `bytes_sent` and `sim_seconds`.
    fn logged(&self) -> &History;

    /// The settings that its checkpoints are tied to.
    fn identity(&self) -> BTreeMap<String, String>;

    /// All other settings that change its result.
    fn describe(&self) -> Description;

    /// Of what it starts from. It is asked before its first step.
    fn checksums(&self) -> Result<BTreeMap<String, String>> {
        Ok(BTreeMap::new())
    }

    /// Whether its state is on a GPU, from which it is saved less often.
    fn is_on_gpu(&self) -> bool {
        false
    }

    /// The least that one of its checkpoints takes, if that can be much.
    fn checkpoint_bytes(&self) -> u64 {
        0
    }

    /// Its whole state but the history.
    fn snapshot(&self) -> Result<Snapshot>;

    /// Takes the state and the history of a checkpoint.
    fn go_back_to(&mut self, stored: &Stored) -> Result<()>;

    /// Refuses or warns of a length that is not that of the checkpoint which it has gone back to.
    fn check_length(&self, _stored: &Stored) -> Result<Option<String>> {
        Ok(None)
    }

    /// Goes to its end, or until it is told to stop, and saves a checkpoint there.
    fn advance(&mut self, supervision: Supervision) -> Result<Conclusion<Self::Outcome>>;

    /// Its model.
    fn weights(&self) -> Result<Weights>;

    /// What its nodes have spent their time on.
    fn timeline(&self) -> Timeline {
        Timeline::default()
    }

    /// What only its kind of run adds to a folder.
    fn files(&self) -> Result<Vec<OutputFile>> {
        Ok(Vec::new())
    }

    /// The summary to leave, if `failure` is a result of its own settings.
    fn summary_of_failure(&self, _failure: &Error) -> Option<Summary> {
        None
    }
}

/// Who saves and watches a run while it advances.
pub struct Supervision<'a, 'observer> {
    /// Where it saves.
    pub checkpoints: Option<&'a Checkpoints>,
    /// They see the records of a training run.
    pub observers: &'a mut [&'observer mut dyn Observer],
    /// Is given the steps taken and the history after each step, and says whether to stop. All MPI ranks
    /// must say the same.
    pub watch: &'a mut dyn FnMut(u64, &History) -> Result<bool>,
}

/// What a run has come to when it ends or stops.
pub struct Conclusion<T> {
    /// What a program gets back.
    pub outcome: T,
    /// Without what only the driver knows, such as the folder and the status.
    pub summary: Summary,
    /// Absent for training, which is ranked by its loss.
    pub ranking: Option<Ranking>,
}

/// How a report ranks a run.
#[derive(Clone, Copy, Serialize)]
pub struct Ranking {
    /// The column of its history.
    pub measure: &'static str,
    /// Which way that ranks.
    pub more_is_better: bool,
}

fn pinned(checkpoints: Checkpoints, run: &(impl Workflow + ?Sized)) -> Checkpoints {
    run.identity().into_iter().fold(checkpoints, |it, (name, value)| it.pin(name, value))
}

fn snapshot_with_history(run: &impl Workflow) -> Result<Snapshot> {
    let mut snapshot = run.snapshot()?;
    snapshot.history(run.logged());
    Ok(snapshot)
}

/// Takes `run` to the newest whole one of `checkpoints`, if there is any, and ties those to it.
pub fn resume(
    run: &mut (impl Workflow + ?Sized),
    checkpoints: Checkpoints,
) -> Result<(Checkpoints, Resumed)> {
    let checkpoints = for_device(pinned(checkpoints, run), run.is_on_gpu())?;
    let (newest, mut resumed) = Stored::newest(&checkpoints)?;
    if let Some(stored) = newest {
        run.go_back_to(&stored)?;
        resumed.warning = run.check_length(&stored)?;
    }
    if let Some(warning) = want_of_disk(run.checkpoint_bytes(), checkpoints.folder()) {
        listener::warn(warning);
    }
    Ok((checkpoints, resumed))
}

/// Nodes that wait can be more than a disk holds, which the first save would show only after hours.
fn want_of_disk(needed: u64, folder: &Path) -> Option<String> {
    let free = durable::free_bytes(folder);
    (needed > free).then(|| {
        let [needed, free] = [needed, free].map(format_bytes);
        format!(
            "a checkpoint takes at least {needed}, and {} has only {free} free; the run will fail when it saves one",
            folder.display()
        )
    })
}

/// Writes a checkpoint into `folder`.
pub fn save(run: &impl Workflow, folder: &Path) -> Result<()> {
    let checkpoints = pinned(Checkpoints::open(folder)?, run);
    snapshot_with_history(run)?.save(&checkpoints, run.steps_taken())
}

/// Goes back to the newest checkpoint in `folder`, which must have one.
pub fn restore(run: &mut impl Workflow, folder: &Path) -> Result<()> {
    run.go_back_to(&Stored::required(folder, |checkpoints| pinned(checkpoints, run))?)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_that_the_disk_cannot_hold_is_warned_of() {
        let folder = Path::new("not made yet");
        assert_eq!(want_of_disk(1, folder), None);
        let warning = want_of_disk(1 << 62, folder).unwrap();
        assert!(warning.contains("at least 4.61 EB, and not made yet has only"), "{warning}");
    }
}
