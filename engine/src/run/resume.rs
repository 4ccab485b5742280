//! What a run puts into a checkpoint, and how it takes it out again.

use std::collections::BTreeMap;

use super::Run;
use crate::checkpoint::{Entry, Manifest, StateFile};
use crate::{Checkpoints, Error, Model, Record, Result, Resumed};

const STATE_PREFIX: &str = "state.";
/// Stands for "no value" in the history: a NaN that no arithmetic gives.
const ABSENT: u64 = 0x7ff8_dead_0000_0000;

impl<M: Model> Run<M> {
    /// Saves checkpoints to a folder that has none yet.
    pub fn checkpoint_to(&mut self, checkpoints: Checkpoints) -> Result<()> {
        if !checkpoints.steps().is_empty() {
            return Err(Error::input(
                checkpoints.folder(),
                "holds checkpoints already; resume from them, or clear it",
            ));
        }
        self.resume_from(checkpoints).map(drop)
    }

    /// Goes on from the newest whole checkpoint in the folder, if it has any, and saves there.
    ///
    /// The run must have been set up as the first one was, on any device. On the same device it
    /// then gives the same bits as if it had never stopped.
    pub fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed> {
        checkpoints.check()?;
        let (newest, damaged) = checkpoints.newest()?;
        if let Some((manifest, state)) = newest {
            let identity = self.identity(&checkpoints);
            for (name, was) in &manifest.identity {
                let now = identity.get(name).map_or("not set", String::as_str);
                if now != was {
                    let problem =
                        format!("belongs to another run: `{name}` has changed from {was} to {now}");
                    return Err(Error::input(checkpoints.path(manifest.step), problem));
                }
            }
            self.restore(manifest, &state)?;
        }
        (self.checkpoints, self.saved_step) = (Some(checkpoints), self.fleet.step);
        Ok(Resumed { step: self.fleet.step, damaged })
    }

    fn identity(&self, checkpoints: &Checkpoints) -> BTreeMap<String, String> {
        let checksum = |words: Vec<usize>| {
            let words: Vec<_> = words.into_iter().map(|word| word as u64).collect();
            format!("{:08x}", crc32fast::hash(bytemuck::cast_slice(&words)))
        };
        let spans = self.fleet.layout.spans().iter().chain(self.workers.blueprint.buffers.spans());
        let shapes = spans.flat_map(|span| span.dims.iter().copied().chain([0]));
        let own = [
            ("nodes", self.settings.nodes.to_string()),
            ("steps", self.steps.to_string()),
            ("seed", self.settings.seed.to_string()),
            ("data.batch_size", self.settings.batch_size.to_string()),
            ("checksum of the model's shapes", checksum(shapes.collect())),
            ("checksum of the data's shard sizes", checksum(self.fleet.shard_sizes.clone())),
        ];
        own.into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .chain(checkpoints.identity.clone())
            .collect()
    }

    /// Writes a checkpoint, unless this step has one, or the run has no folder for it.
    pub(super) fn save(&mut self) -> Result<()> {
        let Some(checkpoints) =
            self.checkpoints.as_ref().filter(|_| self.saved_step != self.fleet.step)
        else {
            return Ok(());
        };
        let fleet = &self.fleet;
        fleet.status()?;
        fleet.check_finite_params()?;

        let cells = self.history.iter().flat_map(Record::values);
        let history = cells.map(|cell| cell.unwrap_or(f64::from_bits(ABSENT))).collect();
        let guard: Vec<_> = fleet.guard.save()?.into_iter().map(f64::from).collect();
        let mut entries = vec![
            ("history".to_owned(), Entry::Doubles(history, Record::COLUMNS.len())),
            ("guard".to_owned(), Entry::Doubles(guard, 1)),
            ("params".to_owned(), Entry::Rows(&fleet.params)),
            ("buffers".to_owned(), Entry::Rows(&fleet.buffers)),
            ("losses".to_owned(), Entry::Rows(&fleet.losses)),
        ];
        let state = fleet.state.buffers.iter();
        entries
            .extend(state.map(|(name, rows)| (format!("{STATE_PREFIX}{name}"), Entry::Rows(rows))));

        let columns = Record::COLUMNS.iter().map(|&name| name.to_owned()).collect();
        let manifest = Manifest::new(
            fleet.step,
            self.identity(checkpoints),
            self.network.clock.clone(),
            fleet.roster.clone(),
            columns,
        );
        checkpoints.save(manifest, &entries)?;
        self.saved_step = self.fleet.step;
        Ok(())
    }

    fn restore(&mut self, manifest: Manifest, file: &StateFile) -> Result<()> {
        let fleet = &mut self.fleet;
        fleet.params.write(file.array("params")?.0)?;
        fleet.buffers.write(file.array("buffers")?.0)?;
        fleet.losses.write(file.array("losses")?.0)?;
        let guard: Vec<_> =
            file.array::<f64>("guard")?.0.iter().map(|&value| value as f32).collect();
        fleet.guard.restore(&guard)?;

        let mut fresh = std::mem::take(&mut fleet.state.buffers);
        for stored in file.names()? {
            let Some(name) = stored.strip_prefix(STATE_PREFIX) else { continue };
            let (values, [rows, width]) = file.array(&stored)?;
            // State must be cut into the same segments as the buffers that it meets.
            let mut buffer = match fresh.remove(name) {
                Some(buffer) if [buffer.rows(), buffer.width()] == [rows, width] => buffer,
                _ => fleet.params.zeros_shaped(rows, width)?,
            };
            buffer.write(values)?;
            fleet.state.put(name, buffer);
        }

        let (cells, [_, width]) = file.array::<f64>("history")?;
        let record = |row: &[f64]| {
            Record::from_values(|name| {
                let at = manifest.history_columns.iter().position(|column| column == name)?;
                row.get(at).copied().filter(|cell| cell.to_bits() != ABSENT)
            })
        };
        self.history = cells.chunks(width.max(1)).map(record).collect();
        fleet.step = manifest.step;
        fleet.lr_factor =
            self.settings.schedule.factor(manifest.step.saturating_sub(1), self.steps);
        (self.network.clock, fleet.roster) = (manifest.clock, manifest.roster);
        self.tell_network_who_is_live();
        Ok(())
    }
}
