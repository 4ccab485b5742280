//! A training run as the driver sees it.

use std::collections::BTreeMap;

use manynode_base::settings::Description;
use manynode_base::{Error, Result};
use manynode_cluster::{NodeTime, Timeline};
use manynode_kernels::device;
use manynode_store::folder::{LEDGER, OutputFile, UNKNOWN_CHECKSUM};
use manynode_store::weights::Weights;
use manynode_store::{History, Snapshot, Stored};

use super::internals::model_of_row;
use super::{Outcome, Run};
use crate::Model;
use crate::workflow::{Conclusion, Summary, Supervision, Workflow};

impl<M: Model> Workflow for Run<M> {
    type Outcome = ();

    fn steps_taken(&self) -> u64 {
        self.fleet.step
    }

    fn steps_in_all(&self) -> u64 {
        self.steps
    }

    fn logged(&self) -> &History {
        &self.history_table
    }

    fn identity(&self) -> BTreeMap<String, String> {
        self.pinned_settings()
    }

    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn checksums(&self) -> Result<BTreeMap<String, String>> {
        // Burn draws other initial weights on a GPU, and a run may move between devices.
        let place = if self.is_on_gpu() { "a GPU" } else { "the CPU" };
        let weights = Weights::of(&model_of_row(self, 0)?)?.checksum();
        let mut checksums =
            BTreeMap::from([(format!("checksum of the initial weights on {place}"), weights)]);
        let of_sets: Vec<_> = self.data_sets.iter().filter_map(|set| set.checksum()).collect();
        if !of_sets.is_empty() {
            let data = crc32fast::hash(bytemuck::cast_slice(&of_sets));
            checksums.insert("checksum of the data".into(), format!("{data:08x}"));
        }
        if of_sets.len() < self.data_sets.len() {
            checksums.insert("checksum of the other data".into(), UNKNOWN_CHECKSUM.into());
        }
        Ok(checksums)
    }

    fn checkpoint_bytes(&self) -> u64 {
        let weights = (self.fleet.params.width() * size_of::<f32>()) as u64;
        let of_node = weights + self.footprint.optimizer_bytes();
        // Ranks with one node each save equal rows as one.
        let rows = if self.fleet.params.rows() > 1 { self.fleet.nodes() } else { 1 };
        // Only the first rank sees the folder.
        if self.network.world.is_first() { of_node.saturating_mul(rows as u64) } else { 0 }
    }

    fn is_on_gpu(&self) -> bool {
        !device::is_cpu(self.fleet.params.device())
    }

    fn snapshot(&self) -> Result<Snapshot> {
        Run::snapshot(self)
    }

    fn go_back_to(&mut self, stored: &Stored) -> Result<()> {
        let history = stored.history()?;
        self.restore(stored)?;
        self.restore_history(history);
        self.saved_step = self.fleet.step;
        Ok(())
    }

    fn check_length(&self, stored: &Stored) -> Result<Option<String>> {
        self.check_new_length(stored)
    }

    fn advance(&mut self, supervision: Supervision) -> Result<Conclusion<()>> {
        let first_step = self.fleet.step;
        let outcome = self.train_in_place(supervision)?;
        Ok(Conclusion { outcome: (), summary: self.summary(&outcome, first_step), ranking: None })
    }

    fn weights(&self) -> Result<Weights> {
        Weights::of(&self.mean_model()?)
    }

    fn timeline(&self) -> Timeline {
        self.network.timing.timeline(self.sim_seconds())
    }

    fn files(&self) -> Result<Vec<OutputFile>> {
        let json = serde_json::to_vec(&self.network.timing.ledger);
        let bytes = json.map_err(|error| Error::output(LEDGER, error))?;
        Ok(vec![OutputFile { name: LEDGER, bytes }])
    }

    fn summary_of_failure(&self, failure: &Error) -> Option<Summary> {
        let (status, steps) = match *failure {
            Error::Diverged { step, .. } => ("diverged", step),
            Error::NoNodeLeft { step, .. } => ("failed", step),
            _ => return None,
        };
        let error = Some(failure.to_string());
        Some(Summary { status: status.into(), error, steps, ..self.blank_summary() })
    }
}

impl<M: Model> Run<M> {
    /// What is known of the run before it has trained.
    fn blank_summary(&self) -> Summary {
        Summary {
            nodes: self.population().sizes.len(),
            clients_per_round: self.population().cohort.and_then(|cohort| cohort.size),
            resizes: self.resizes.all.clone(),
            seed: self.settings.seed,
            precision: self.settings.precision.name().into(),
            assumed_accelerator: self.assumed_card.map(String::from),
            params: self.fleet.params.width(),
            micro_batches: self.micro_batches(),
            optimizer_bytes_per_node: self.footprint.optimizer_bytes(),
            optimizer_bytes_saved_per_node: self.footprint.saved_bytes(),
            ..Summary::default()
        }
    }

    /// This process has taken the steps after `first_step`.
    fn summary(&self, outcome: &Outcome<M>, first_step: u64) -> Summary {
        let Outcome { last, node_times, measured, .. } = outcome;
        let evaluation = last.evaluation.clone().unwrap_or_default();
        Summary {
            steps: last.step,
            tokens: outcome.tokens,
            round_steps: outcome.round_steps,
            train_loss: Some(last.train_loss),
            val_loss: evaluation.val_loss,
            val_accuracy: evaluation.val_accuracy,
            client_accuracy: evaluation.client_accuracy,
            local_val_loss: evaluation.local_val_loss,
            local_val_accuracy: evaluation.local_val_accuracy,
            consensus_distance: Some(evaluation.consensus_distance),
            correlation: evaluation.correlation,
            metrics: last
                .metrics
                .iter()
                .map(|(name, value)| (name.clone(), Some(*value)))
                .collect(),
            skipped_steps: last.skipped_steps,
            bytes_sent: last.bytes_sent,
            cross_site_bytes: outcome.cross_site_bytes,
            sim_seconds: last.sim_seconds,
            collection_seconds: last.collection_seconds,
            collection_bytes: last.collection_bytes,
            utilisation: NodeTime::utilisation(node_times),
            live_nodes: last.live_nodes,
            staleness: last.staleness,
            sim_communication_seconds: NodeTime::held_up(node_times),
            measured_communication_seconds: measured.map(|it| it.seconds),
            measured_bytes: measured.map(|it| it.bytes),
            measured_steps: measured.map(|_| last.step - first_step),
            node_times: node_times.clone(),
            node_steps_per_second: outcome.node_steps_per_second,
            tokens_per_second: outcome.tokens_per_second,
            peak_device_bytes: outcome.peak_device_bytes,
            ..self.blank_summary()
        }
    }
}
