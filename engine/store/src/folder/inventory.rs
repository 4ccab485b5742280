//! Which files of a folder its run wrote, and what that run started from.

use std::collections::{BTreeMap, BTreeSet};

use manynode_base::settings::table::lookup;
use serde::{Deserialize, Serialize};

use super::{CONFIG, Folder, LEDGER, METRICS, MODEL, SUMMARY, TIMELINE};
use crate::migrations;

/// The file that holds the [`Inventory`].
pub const INVENTORY: &str = "checkpoints/.inventory.json";
const BEST: &str = "best.safetensors";
const FRONT_TABLE: &str = "pareto.csv";
const FRONT_PLOT: &str = "pareto.svg";
const PAYOFFS: &str = "payoffs.csv";
/// What a run of any kind can write.
pub const RUN_FILES: [&str; 10] =
    [CONFIG, METRICS, SUMMARY, MODEL, TIMELINE, LEDGER, BEST, FRONT_TABLE, FRONT_PLOT, PAYOFFS];

/// What a run has noted of itself in its folder.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    /// A name is added before its file is created, so that a crash leaves none unlisted.
    pub files: BTreeSet<String>,
    /// The settings and checksums that it started with. A checkpoint has only some of them, and a run
    /// that diverged or crashed may have no checkpoint.
    pub identity: BTreeMap<String, String>,
    /// The settings that its strategy, optimizer, model and other parts gave of themselves.
    pub description: BTreeMap<String, String>,
    /// The keys that the user set. In `config.toml` they look like the defaults.
    pub chosen_keys: Option<BTreeSet<String>>,
}

/// The files that a run with these settings writes.
pub fn files_of(settings: &toml::Table) -> Vec<&'static str> {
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
    pub fn inventory(&self) -> Option<Inventory> {
        self.read(INVENTORY).ok().flatten().or_else(|| self.inferred_inventory())
    }

    /// For a run that lists nothing: one of version 0.1.0, or one whose `checkpoints/` was deleted.
    fn inferred_inventory(&self) -> Option<Inventory> {
        let settings = self.settings().ok()?;
        let present = files_of(&settings).into_iter().filter(|name| self.has(name));
        (migrations::are_of_a_run(&settings) && self.has(METRICS)).then(|| Inventory {
            files: present.map(String::from).collect(),
            ..Inventory::default()
        })
    }

    /// Whether it has a file of this name. A link counts, even if it leads nowhere.
    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).symlink_metadata().is_ok()
    }

    /// Whether a run has written its settings here.
    pub fn holds_run(&self) -> bool {
        self.has(CONFIG) && self.inventory().is_some_and(|it| it.files.contains(CONFIG))
    }

    /// The settings and checksums that its run started with; none for a run of version 0.1.0.
    pub fn identity(&self) -> BTreeMap<String, String> {
        self.inventory().map(|it| it.identity).unwrap_or_default()
    }

    /// Whether the user set this key for its run, if the run has noted that.
    pub fn was_chosen(&self, key: &str) -> Option<bool> {
        Some(self.inventory()?.chosen_keys?.contains(key))
    }
}
