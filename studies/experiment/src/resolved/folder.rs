//! What a run's settings mean for its folder.

use std::collections::BTreeMap;

use manynode_base::settings::table::{flatten, is_incidental, lookup, merge, nest};
use manynode_base::{Error, Result};
use manynode_store::{OutputFolder, RunWriter};
use manynode_train::Cadence;

use super::Resolved;
use crate::data_paths::{self, SOURCES};
use crate::initial_weights::{INIT_CHECKSUM, read_weights};
use crate::source::PATH_KEYS;
use crate::{Controls, Driver};

const NOT_SET: &str = "not set";

impl<T> Resolved<T> {
    /// Ties the folder to every setting that affects the result. Progress is shown under `label`.
    pub fn driver(
        &self,
        folder: OutputFolder,
        label: &str,
        device: &str,
        controls: Controls,
    ) -> Result<Driver> {
        let is_any_on_gpu = folder.world.any(device != "cpu")?;
        let cadence = self.checkpoints.cadence().or_default(is_any_on_gpu);
        let mut writer = RunWriter {
            settings: self.with_cadence(cadence),
            has_every_setting: true,
            chosen_keys: Some(self.chosen.clone()),
            cadence,
            keep: self.checkpoints.keep,
            ..RunWriter::new(folder)
        };
        writer.identity.settings = self.deciding_settings();
        Ok(Driver::new(writer, controls, label, device))
    }

    /// Those that the result depends on. A file may move, so its content counts and its path does not.
    pub fn deciding_settings(&self) -> BTreeMap<String, String> {
        // A key without a value is noted as such, so that setting it later is a change too.
        let mut settings: BTreeMap<_, _> =
            self.absent.iter().map(|key| (key.clone(), NOT_SET.to_owned())).collect();
        for (key, value) in flatten(&self.resolved) {
            let mut value = value.clone();
            if key == SOURCES {
                data_paths::change_in_sources(&mut value, String::clear);
            }
            if !(PATH_KEYS.contains(&key.as_str()) && value.is_str()) {
                settings.insert(key, value.to_string());
            }
        }
        settings.retain(|key, _| !is_incidental(key));
        settings
    }

    /// The resolved settings with the default of `[checkpoint]`, which is known only with the device.
    fn with_cadence(&self, cadence: Cadence) -> toml::Table {
        let mut resolved = self.resolved.clone();
        if cadence == self.checkpoints.cadence() {
            return resolved;
        }
        if let Some(steps) = cadence.every {
            merge(&mut resolved, nest("checkpoint.every", (steps as i64).into()));
        }
        if let Some(time) = cadence.interval {
            let seconds = format!("{} s", time.as_secs());
            merge(&mut resolved, nest("checkpoint.interval", seconds.into()));
        }
        resolved
    }

    /// The checksum of the weights in `model.init`, if that is set.
    pub fn init_checksum(&self) -> Result<BTreeMap<String, String>> {
        let checksum = match self.text("model.init") {
            Some(path) => read_weights(path.as_ref())?.checksum(),
            None => NOT_SET.into(),
        };
        Ok([(INIT_CHECKSUM.into(), checksum)].into())
    }

    /// Refuses to overwrite a run that wrote one of the files that this one reads.
    pub fn spare_inputs(&self, folder: &OutputFolder) -> Result<()> {
        for (key, path) in self.inputs() {
            if folder.would_delete(path.as_ref()) {
                let problem =
                    format!("is `{key}`, and --overwrite would delete it; choose another --out");
                return Err(Error::input(path, problem));
            }
        }
        Ok(())
    }

    /// The value of a setting that is text, such as a path.
    pub(crate) fn text(&self, key: &str) -> Option<&str> {
        lookup(&self.resolved, key)?.as_str()
    }

    /// The key and the path of each file that it reads, by which runs with the same inputs are known.
    pub fn inputs(&self) -> Vec<(&str, &str)> {
        let named = PATH_KEYS.into_iter().filter_map(|key| Some((key, self.text(key)?)));
        named.chain(data_paths::in_sources(&self.resolved).map(|path| (SOURCES, path))).collect()
    }
}
