//! What tells one run from another.

use std::collections::BTreeMap;

use manynode_base::settings::Description;

use super::Inventory;

/// Stands for the checksum of a data set that gives none.
pub const UNKNOWN_CHECKSUM: &str = "unknown";
/// The key under which a part describes its own code, if that can change without a new build. Only a resume
/// accepts another, since that may be the mending of what ended the run.
pub const CODE_CHECKSUM: &str = "code_checksum";

/// Everything that a run's result depends on. A folder goes on only with a run that has the identity
/// which the folder has noted. What is known on only one side is no change.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// The keys of its configuration, or those that a program has recorded. Checkpoints hold these too.
    pub settings: BTreeMap<String, String>,
    /// What its strategy, optimizer, model and other parts say of themselves.
    pub description: Description,
    /// Of the data and the weights that it starts from.
    pub checksums: BTreeMap<String, String>,
}

/// One thing in which a run differs from an earlier one.
pub(super) struct Change {
    pub(super) name: String,
    pub(super) was: String,
    pub(super) now: String,
}

impl Identity {
    pub(super) fn add_to(&self, inventory: &mut Inventory) {
        inventory.identity.extend(self.settings.clone());
        inventory.identity.extend(self.checksums.clone());
        inventory.description.extend(self.description.values().clone());
    }

    /// The most telling difference from the run that has left `earlier`.
    pub(super) fn change_since(&self, earlier: &Inventory) -> Option<Change> {
        let changes = changes(&earlier.identity, &self.settings)
            .chain(changes(&earlier.description, self.description.values()))
            .chain(changes(&earlier.identity, &self.checksums));
        // A kind says more than the settings that follow from it, and a setting more than a checksum.
        changes.min_by_key(|it| (it.name.starts_with("checksum"), !it.name.ends_with("kind")))
    }

    /// Why a change since the run that has left `earlier` could go unnoticed.
    pub(super) fn blind_spots(&self, earlier: &Inventory) -> Vec<String> {
        let mut notes = Vec::new();
        if earlier.description.is_empty() {
            notes.push(
                "the earlier run comes from a version that did not record all of its settings, so they are taken to be the same".into(),
            );
        }
        notes.extend(self.description.unknown_parts().map(|part| {
            format!("`{part}` does not describe its settings, so they are taken to be those of the earlier run")
        }));
        if self.checksums.values().any(|checksum| checksum == UNKNOWN_CHECKSUM) {
            notes.push(
                "a data set has no `checksum`, so it is taken to be that of the earlier run".into(),
            );
        }
        notes
    }
}

fn changes<'a>(
    earlier: &'a BTreeMap<String, String>,
    current: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = Change> + 'a {
    current.iter().filter_map(|(name, now)| {
        let was = earlier.get(name).filter(|was| *was != now)?;
        Some(Change { name: name.clone(), was: was.clone(), now: now.clone() })
    })
}
