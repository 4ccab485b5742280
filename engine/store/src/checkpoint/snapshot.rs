//! What any kind of run puts into a checkpoint, and gets back.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::time::Instant;

use manynode_base::{Error, Result};
use manynode_cluster::{Clock, Ledger, Timing, have_same_machines};
use manynode_comm::world::first_difference;
use manynode_comm::{Network, State, World};
use manynode_kernels::Rows;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::journal::{Logs, json_pieces};
use super::{Checkpoint, Checkpoints, Entry, Manifest, Resumed, StateFile, ranks, state_file};
use crate::History;
use crate::resizing::{follows_nodes, has_other_nodes};

/// Stands for "no value" in a history: a NaN that no arithmetic gives.
const ABSENT: u64 = 0x7ff8_dead_0000_0000;
const HISTORY: &str = "history";
/// Logs go to a journal once they would add more than this share to the rest of a checkpoint.
const JOURNAL_SHARE: f64 = 0.125;

/// The content of a checkpoint that is about to be saved. All ranks must build it alike.
#[derive(Default)]
pub struct Snapshot {
    values: Map<String, Value>,
    entries: Vec<(String, Entry)>,
    logs: Vec<Log>,
}

/// Something that grows with the run.
struct Log {
    name: String,
    /// What the state file holds of it, if no journal does.
    entry: Entry,
    /// Its bytes, cut so that each piece grows at its end.
    pieces: Vec<Vec<u8>>,
}

/// A checkpoint that has been checked. All ranks must take the same things from it, in the same order.
pub struct Stored {
    path: PathBuf,
    manifest: Manifest,
    file: StateFile,
    logs: BTreeMap<String, Vec<u8>>,
}

impl Snapshot {
    /// Adds something small to the manifest. Its numbers must be finite.
    pub fn value(&mut self, name: &str, value: &impl Serialize) {
        self.values.insert(name.into(), serde_json::to_value(value).expect("state is plain data"));
    }

    /// As [`value`](Self::value), for something that would swamp the manifest.
    pub fn long_value(&mut self, name: &str, value: &impl Serialize) {
        self.entries.push((
            name.into(),
            Entry::Bytes(serde_json::to_vec(value).expect("state is plain data")),
        ));
    }

    /// As [`long_value`](Self::long_value), for something that grows with the run at the ends of lists,
    /// each of which lies in `depth` other lists or structs.
    pub(crate) fn growing_value(&mut self, name: &str, value: &impl Serialize, depth: i64) {
        let json = serde_json::to_vec(value).expect("state is plain data");
        let pieces = json_pieces(&json, depth);
        self.logs.push(Log { name: name.into(), entry: Entry::Bytes(json), pieces });
    }

    /// Adds numbers, finite or not.
    pub fn doubles(&mut self, name: &str, values: Vec<f64>) {
        self.entries.push((name.into(), Entry::Doubles(values, 1)));
    }

    /// Adds a buffer that is the same on all ranks.
    pub fn rows(&mut self, name: &str, rows: &Rows) {
        self.entries.push((name.into(), Entry::Rows(rows.clone())));
    }

    /// Adds a buffer of a fleet of `nodes`, which has either a row for each local node or rows that all
    /// nodes share. If every rank has one node, the two look alike, and equal rows are saved as one.
    pub fn rows_of_nodes(&mut self, name: &str, rows: &Rows, nodes: usize) -> Result<()> {
        self.entries.push((name.into(), Entry::Spread { own: rows.clone(), nodes }));
        Ok(())
    }

    /// Adds every buffer of a state that is the same on all ranks.
    pub fn state(&mut self, prefix: &str, state: &State) {
        state.iter().for_each(|(name, rows)| self.rows(&format!("{prefix}{name}"), rows));
    }

    /// Adds a network's clock, timeline and ledger.
    pub fn network(&mut self, network: &Network) {
        let Timing { clock, ledger, .. } = &network.timing;
        self.value("clock", clock);
        self.growing_value("timeline", &clock.timeline, 2);
        self.growing_value("ledger", ledger, 1);
    }

    /// Adds the logged figures.
    pub fn history(&mut self, history: &History) {
        let width = history.columns.len();
        let absent = f64::from_bits(ABSENT);
        let mut cells = Vec::with_capacity(history.len() * width);
        for row in &history.rows {
            let end = cells.len() + width;
            cells.extend(row.iter().map(|cell| cell.unwrap_or(absent)));
            cells.resize(end, absent);
        }
        self.logs.push(Log {
            name: HISTORY.into(),
            pieces: vec![bytemuck::cast_slice(&cells).to_vec()],
            entry: Entry::Doubles(cells, width.max(1)),
        });
        self.value("history_columns", &history.columns);
    }

    /// Finds the buffers that all ranks have alike, which are saved once.
    fn find_shared_rows(&mut self, world: World) -> Result<()> {
        for (_, entry) in &mut self.entries {
            if let Entry::Spread { own, nodes } = entry
                && (world.is_alone()
                    || world.any(own.rows() != world.local_nodes(*nodes)?.len())?
                    || (*nodes == world.count() && ranks::is_same_on_all(world, own)?))
            {
                *entry = Entry::Rows(own.clone());
            }
        }
        Ok(())
    }

    /// Writes it as the checkpoint of `step`, which shares no file with another.
    pub fn save(mut self, checkpoints: &Checkpoints, step: u64) -> Result<()> {
        self.find_shared_rows(checkpoints.world)?;
        self.keep_logs_in_state_file();
        self.write(checkpoints, step)
    }

    /// As [`save`](Self::save), for a run that goes on and so will save again. Long logs go to a journal.
    pub fn save_in_passing(mut self, checkpoints: &Checkpoints, step: u64) -> Result<()> {
        self.find_shared_rows(checkpoints.world)?;
        let log_bytes: usize = self.logs.iter().map(|log| log.entry.bytes()).sum();
        let other_bytes: usize = self.entries.iter().map(|(_, entry)| entry.bytes()).sum();
        if log_bytes as f64 <= JOURNAL_SHARE * other_bytes as f64 {
            self.keep_logs_in_state_file();
        }
        self.write(checkpoints, step)
    }

    fn keep_logs_in_state_file(&mut self) {
        self.entries.extend(self.logs.drain(..).map(|log| (log.name, log.entry)));
    }

    /// The logs that are left go to a journal.
    fn write(mut self, checkpoints: &Checkpoints, step: u64) -> Result<()> {
        state_file::sort(&mut self.entries);
        let world = checkpoints.world;
        if world.is_first() {
            let manifest = Manifest::new(step, checkpoints.identity.clone(), self.values);
            let logs: Logs = self.logs.into_iter().map(|log| (log.name, log.pieces)).collect();
            let saved = checkpoints.save(manifest, &self.entries, logs);
            ranks::dismiss(world)?;
            saved?;
        } else {
            ranks::serve(world, &self.entries)?;
        }
        *checkpoints.last_save.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        Ok(())
    }
}

impl Stored {
    /// The newest whole checkpoint, if there is any, which must have the identity of `checkpoints`.
    pub fn newest(checkpoints: &Checkpoints) -> Result<(Option<Self>, Resumed)> {
        checkpoints.check()?;
        let world = checkpoints.world;
        world.require_same(&checkpoints.identity)?;
        world.require_same(&checkpoints.cadence.settings())?;
        let (mut newest, damaged) = checkpoints.newest()?;
        if !world.is_alone() {
            newest = from_first_rank(newest, world)?;
        }
        let stored = newest.map(|Checkpoint { manifest, state, logs }| Self {
            path: checkpoints.path(manifest.step),
            manifest,
            file: state,
            logs,
        });
        let mut pinned = stored.as_ref().map(|it| it.manifest.identity.clone()).unwrap_or_default();
        let is_resized =
            checkpoints.is_resizable && has_other_nodes(&pinned, &checkpoints.identity);
        pinned.retain(|name, _| {
            !(checkpoints.unpinned.contains(&name.as_str()) || is_resized && follows_nodes(name))
        });
        if let Some(stored) = &stored
            && let Some((name, was, now)) = first_difference(&pinned, &checkpoints.identity)
        {
            return Err(stored.misfit(format!(
                "belongs to another run: `{name}` has changed from {was} to {now}"
            )));
        }
        let step = stored.as_ref().map_or(0, Self::step);
        Ok((stored, Resumed { step, damaged, warning: None }))
    }

    /// As [`newest`](Self::newest), in a folder that must have one. `pin` gives the identity.
    pub fn required(folder: &Path, pin: impl FnOnce(Checkpoints) -> Checkpoints) -> Result<Self> {
        let missing = || Error::input(folder, "holds no checkpoint");
        if World::of_process().is_first() && Checkpoints::steps_in(folder).is_empty() {
            return Err(missing());
        }
        Self::newest(&pin(Checkpoints::open(folder)?))?.0.ok_or_else(missing)
    }

    /// The step that it was saved after.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// The steps that its run was to take, if that is a training run.
    pub fn planned_steps(&self) -> Option<u64> {
        self.pinned("steps")?.parse().ok()
    }

    /// What its run had for this part of its identity.
    pub fn pinned(&self, name: &str) -> Option<&str> {
        self.manifest.identity.get(name).map(String::as_str)
    }

    /// An error that names it.
    pub fn misfit(&self, problem: impl std::fmt::Display) -> Error {
        Error::input(&self.path, problem)
    }

    /// What [`Snapshot::value`] or [`Snapshot::long_value`] added.
    pub fn value<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let value = match self.manifest.values.get(name) {
            Some(value) => T::deserialize(value),
            None => serde_json::from_slice(&self.bytes(name)?),
        };
        value.map_err(|error| self.misfit(format!("has an unexpected `{name}`: {error}")))
    }

    fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.logs.get(name).cloned().map_or_else(|| self.file.values(name), Ok)
    }

    /// What [`Snapshot::doubles`] added.
    pub fn doubles(&self, name: &str) -> Result<Vec<f64>> {
        self.file.values(name)
    }

    /// The names of the arrays that start with `prefix`, without it.
    pub fn names(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self
            .file
            .names()
            .filter_map(|name| Some(name.strip_prefix(prefix)?.to_owned()))
            .collect())
    }

    /// A whole buffer, on the device of `like` and cut into the same segments.
    pub fn rows(&self, name: &str, like: &Rows) -> Result<Rows> {
        let [height, width] = self.file.shape(name)?;
        let mut rows = like.zeros_shaped(height, width)?;
        self.file.fill(name, 0, &mut rows)?;
        Ok(rows)
    }

    /// The rows and the width of a buffer.
    pub fn shape(&self, name: &str) -> Result<[usize; 2]> {
        self.file.shape(name)
    }

    /// Overwrites `rows` with those of a buffer of that width from `first_row` on, as far as it has any.
    pub fn fill(&self, name: &str, first_row: usize, rows: &mut Rows) -> Result<()> {
        self.file.fill(name, first_row, rows)
    }

    /// This process's part of what [`Snapshot::rows_of_nodes`] added. `fresh` is that buffer in a run
    /// that has just started, if it has one; otherwise the result lies beside `like`.
    pub fn rows_of_nodes(
        &self,
        name: &str,
        nodes: usize,
        fresh: Option<Rows>,
        like: &Rows,
    ) -> Result<Rows> {
        let [height, width] = self.file.shape(name)?;
        let part = if height == nodes { self.file.world.local_nodes(nodes)? } else { 0..height };
        let mut rows = match fresh.filter(|rows| rows.width() == width) {
            // Equal rows that were saved as one.
            Some(mut rows) if height == 1 && rows.rows() > 1 => {
                rows.copy_from(&self.rows(name, &rows)?)?;
                return Ok(rows);
            }
            Some(rows) if rows.rows() <= part.len() => rows,
            _ => like.zeros_shaped(part.len(), width)?,
        };
        self.file.fill(name, part.start, &mut rows)?;
        Ok(rows)
    }

    /// What [`Snapshot::state`] added.
    pub fn state(&self, prefix: &str, like: &Rows) -> Result<State> {
        let mut state = State::default();
        for name in self.names(prefix)? {
            state.put(&name, self.rows(&format!("{prefix}{name}"), like)?);
        }
        Ok(state)
    }

    /// The clock that [`Snapshot::network`] added.
    pub fn clock(&self) -> Result<Clock> {
        let mut clock: Clock = self.value("clock")?;
        clock.timeline = self.value("timeline")?;
        Ok(clock)
    }

    /// Takes `network` back to what [`Snapshot::network`] added.
    pub fn restore_network(&self, network: &mut Network) -> Result<()> {
        let clock = self.clock()?;
        let ledger: Ledger = self.value("ledger")?;
        if !have_same_machines(ledger.cluster(), &network.timing.cluster) {
            return Err(self.misfit("belongs to another run: the cluster has changed"));
        }
        network.restore(clock, ledger);
        Ok(())
    }

    /// What [`Snapshot::history`] added.
    pub fn history(&self) -> Result<History> {
        let columns: Vec<String> = self.value("history_columns")?;
        let cells = match self.logs.get(HISTORY) {
            Some(bytes) => bytemuck::pod_collect_to_vec(bytes),
            None => self.doubles(HISTORY)?,
        };
        let row = |row: &[f64]| {
            row.iter().map(|&cell| (cell.to_bits() != ABSENT).then_some(cell)).collect()
        };
        let rows = cells.chunks(columns.len().max(1)).map(row).collect();
        Ok(History { columns, rows })
    }
}

/// Tells every MPI rank of the checkpoint that the first has found, if there is one.
fn from_first_rank(own: Option<Checkpoint>, world: World) -> Result<Option<Checkpoint>> {
    let outline = own.as_ref().map(|it| (&it.manifest, Vec::from_iter(it.logs.keys())));
    let json = world.of_first(&serde_json::to_vec(&outline).unwrap_or_default())?;
    let Ok(Some((manifest, names))) = serde_json::from_slice::<Option<(_, Vec<String>)>>(&json)
    else {
        return Ok(None);
    };
    let log = |name: String| {
        let bytes = world.of_first(own.as_ref().map_or(&[][..], |it| &it.logs[&name]))?;
        Ok((name, bytes))
    };
    let logs = names.into_iter().map(log).collect::<Result<_>>()?;
    Ok(Some(Checkpoint {
        manifest,
        state: StateFile::shared(own.map(|it| it.state), world)?,
        logs,
    }))
}
