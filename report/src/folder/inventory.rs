//! Which files of a folder its run wrote, and from what. No others are ever replaced or deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use manynode_engine::durable::write_atomically;
use manynode_engine::{Checkpoints, Error, Result, world};
use serde::{Deserialize, Serialize};

use super::{CHECKPOINTS, CONFIG, Folder, LEDGER, METRICS, MODEL, SUMMARY, TIMELINE};
use manynode_engine::settings::table::lookup;

const INVENTORY: &str = "checkpoints/.inventory.json";
const BEST: &str = "best.safetensors";
const FRONT_TABLE: &str = "pareto.csv";
const FRONT_PLOT: &str = "pareto.svg";
const PAYOFFS: &str = "payoffs.csv";
/// What a run of any kind can write.
const RUN_FILES: [&str; 10] =
    [CONFIG, METRICS, SUMMARY, MODEL, TIMELINE, LEDGER, BEST, FRONT_TABLE, FRONT_PLOT, PAYOFFS];

/// What a run has noted of itself in its folder.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Inventory {
    /// A name is added before its file is created, so that a crash leaves none unlisted.
    files: BTreeSet<String>,
    /// The settings and checksums that it started with. A checkpoint has only some of them, and a run
    /// that diverged or crashed may have no checkpoint.
    identity: BTreeMap<String, String>,
    /// The keys that the user set. In `config.toml` they look like the defaults.
    chosen_keys: Option<BTreeSet<String>>,
}

/// The files that a run with these settings writes.
fn files_of(settings: &toml::Table) -> Vec<&'static str> {
    let text = |key| lookup(settings, key).and_then(toml::Value::as_str);
    let has = |key| lookup(settings, key).is_some();
    let own: &[_] = match text("command") {
        Some("evolve") if text("optimizer.kind") == Some("nsga2") => {
            &[BEST, FRONT_TABLE, FRONT_PLOT]
        }
        Some("evolve") => &[BEST],
        Some("league") => &[PAYOFFS],
        Some("rl") => &[],
        // A program's run shows its kind by the settings that are recorded for it.
        Some("library") if has("population") => &[BEST, FRONT_TABLE, FRONT_PLOT],
        Some("library") if has("positions") => &[PAYOFFS],
        Some("library") if has("ppo.envs") => &[],
        _ => &[LEDGER],
    };
    [&[CONFIG, METRICS, SUMMARY, MODEL, TIMELINE], own].concat()
}

impl Folder {
    /// `None` if no run has used the folder.
    fn inventory(&self) -> Option<Inventory> {
        self.read(INVENTORY).ok().flatten().or_else(|| self.inferred_inventory())
    }

    /// For a run that lists nothing: one of version 0.1.0, or one whose `checkpoints/` was deleted.
    fn inferred_inventory(&self) -> Option<Inventory> {
        let settings = self.settings().ok()?;
        let command = settings.get("command")?.as_str()?;
        // A run writes every setting, and a person hardly ever does.
        let is_resolved = command == "library" || lookup(&settings, "checkpoint.keep").is_some();
        let present = files_of(&settings).into_iter().filter(|name| self.has(name));
        (is_resolved && self.has(METRICS)).then(|| Inventory {
            files: present.map(String::from).collect(),
            ..Inventory::default()
        })
    }

    fn save_inventory(&self, inventory: &Inventory) -> Result<()> {
        let path = self.0.join(INVENTORY);
        let json = serde_json::to_vec(inventory).map_err(|error| Error::output(&path, error))?;
        write_atomically(&path, &json)
    }

    /// A link counts, even if it leads nowhere.
    fn has(&self, name: &str) -> bool {
        self.0.join(name).symlink_metadata().is_ok()
    }

    /// Whether a run has written its settings here.
    pub(crate) fn holds_run(&self) -> bool {
        self.has(CONFIG) && self.inventory().is_some_and(|it| it.files.contains(CONFIG))
    }

    /// Refuses a folder that has any of these files, or checkpoints, from something else than its run.
    fn require_no_foreign(&self, names: &[&str]) -> Result<()> {
        let inventory = self.inventory();
        let is_own = |name: &str| inventory.as_ref().is_some_and(|it| it.files.contains(name));
        let mut foreign: Vec<_> =
            names.iter().copied().filter(|name| self.has(name) && !is_own(name)).collect();
        if inventory.is_none() && Checkpoints::would_replace_in(self.0.join(CHECKPOINTS)) {
            foreign.push(CHECKPOINTS);
        }
        if foreign.is_empty() {
            return Ok(());
        }
        let problem = format!(
            "holds {}, which no run here wrote and a run keeps for its own files; move that away, or choose another --out",
            foreign.join(", ")
        );
        Err(Error::input(&self.0, problem))
    }

    /// Refuses a folder that holds a run, or any file with a name that runs use.
    pub fn require_vacant(&self) -> Result<()> {
        if !world::is_first() {
            return Ok(());
        }
        let Some(Inventory { files, .. }) = self.inventory() else {
            return self.require_no_foreign(&RUN_FILES);
        };
        let taken = RUN_FILES.into_iter().find(|name| files.contains(*name) && self.has(name));
        let Some(name) = taken.or((!self.checkpoint_steps().is_empty()).then_some(CHECKPOINTS))
        else {
            return self.require_no_foreign(&RUN_FILES);
        };
        // If another process is at work here, that is the more useful thing to hear.
        if self.0.join(CHECKPOINTS).is_dir() {
            self.lock()?;
        }
        let advice =
            "continue it with `manynode resume`, choose another --out, or pass --overwrite";
        Err(Error::input(&self.0, format!("already holds a run ({name}); {advice}")))
    }

    /// Refuses a folder in which a run with these settings would replace a file that no run wrote.
    pub fn require_writable(&self, settings: &toml::Table) -> Result<()> {
        if world::is_first() { self.require_no_foreign(&files_of(settings)) } else { Ok(()) }
    }

    /// Whether [`clear`](Self::clear) would delete this file. A run's folder stands for its model.
    pub fn would_delete(&self, path: &Path) -> bool {
        let Some(Inventory { files, .. }) = self.inventory() else { return false };
        let file = if path.is_dir() { path.join(MODEL) } else { path.to_owned() };
        let Ok(file) = file.canonicalize() else { return false };
        let checkpoints = self.0.join(CHECKPOINTS);
        let steps = self
            .checkpoint_steps()
            .into_iter()
            .map(|step| Checkpoints::path_in(&checkpoints, step));
        let own = files.iter().map(|name| self.0.join(name)).chain(steps);
        own.filter_map(|own| own.canonicalize().ok()).any(|own| file.starts_with(own))
    }

    /// Lists files that the run is about to write. The folder must be locked.
    pub(crate) fn claim(&self, names: &[&str]) -> Result<()> {
        if !world::is_first() {
            return Ok(());
        }
        let mut inventory = self.inventory().unwrap_or_default();
        if self.has(INVENTORY) && names.iter().all(|name| inventory.files.contains(*name)) {
            return Ok(());
        }
        self.require_no_foreign(names)?;
        inventory.files.extend(names.iter().map(|&name| name.to_owned()));
        self.save_inventory(&inventory)
    }

    /// The settings and checksums that its run started with; none for a run of version 0.1.0.
    pub(crate) fn identity(&self) -> BTreeMap<String, String> {
        self.inventory().map(|it| it.identity).unwrap_or_default()
    }

    /// Whether the user set this key for its run, if the run has noted that.
    pub fn was_chosen(&self, key: &str) -> Option<bool> {
        Some(self.inventory()?.chosen_keys?.contains(key))
    }

    /// Adds to the run's [`identity`](Self::identity), and notes the keys that were chosen unless it has
    /// some. The folder must be locked.
    pub(crate) fn note_origin(
        &self,
        identity: BTreeMap<String, String>,
        chosen_keys: Option<BTreeSet<String>>,
    ) -> Result<()> {
        if !world::is_first() {
            return Ok(());
        }
        let mut inventory = self.inventory().unwrap_or_default();
        inventory.identity.extend(identity);
        inventory.chosen_keys = inventory.chosen_keys.or(chosen_keys);
        self.save_inventory(&inventory)
    }

    /// Deletes an earlier run's files, and no others. The settings go first, so that what a crash
    /// leaves cannot be resumed.
    pub fn clear(&self, checkpoints: &Checkpoints) -> Result<()> {
        if !world::is_first() || self.inventory().is_none() {
            return Ok(());
        }
        self.remove(&RUN_FILES)?;
        checkpoints.clear()?;
        let path = self.0.join(INVENTORY);
        fs::remove_file(&path).map_err(|error| Error::output(&path, error))
    }

    /// Deletes the results of a run that goes on, so that a crash leaves no stale ones.
    pub(crate) fn remove_results(&self) -> Result<()> {
        let results = RUN_FILES.into_iter().filter(|name| ![CONFIG, METRICS].contains(name));
        if world::is_first() { self.remove(&Vec::from_iter(results)) } else { Ok(()) }
    }

    /// Deletes those of these files that the run wrote.
    fn remove(&self, names: &[&str]) -> Result<()> {
        // An inferred inventory must be on disk before the settings that it follows from are gone.
        self.claim(&[])?;
        let mut inventory = self.inventory().unwrap_or_default();
        let listed = inventory.files.len();
        for &name in names {
            if inventory.files.remove(name) && self.has(name) {
                let path = self.0.join(name);
                fs::remove_file(&path).map_err(|error| Error::output(&path, error))?;
            }
        }
        if inventory.files.len() < listed { self.save_inventory(&inventory) } else { Ok(()) }
    }
}
