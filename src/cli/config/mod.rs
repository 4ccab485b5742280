//! From TOML and `--set` to everything that a run needs.

mod cluster;
mod data;
mod model;
mod optimizer;
mod reader;
mod source;
mod strategy;
mod units;
mod values;

use std::path::PathBuf;
use std::sync::Arc;

use manynode::strategies::Ddp;
use manynode::{Cluster, Error, Optimizer, Precision, Result, Schedule, Strategy};
use toml::Table;

pub(super) use self::data::{Batching, DataConfig};
pub(super) use self::model::ModelConfig;
use self::reader::{Findings, Section};
pub(super) use self::source::{PATH_KEYS, Source, flatten, lookup};
use self::units::{Quantity, Size};

/// A run's settings. Their types are checked here, and their ranges by what they configure.
pub(super) struct Config {
    pub(super) device: String,
    pub(super) nodes: usize,
    pub(super) length: Length,
    pub(super) seed: u64,
    pub(super) precision: Precision,
    pub(super) skip_non_finite: bool,
    pub(super) memory: Option<u64>,
    pub(super) model: ModelConfig,
    pub(super) init: Option<PathBuf>,
    pub(super) data: DataConfig,
    pub(super) batching: Batching,
    pub(super) optimizer: Arc<dyn Optimizer>,
    pub(super) clip_norm: Option<f64>,
    pub(super) schedule: Schedule,
    pub(super) strategy_name: &'static str,
    pub(super) strategy: Arc<dyn Strategy>,
    pub(super) cluster: Cluster,
    pub(super) log_every: u64,
    pub(super) eval_every: u64,
    pub(super) checkpoint_every: u64,
    pub(super) checkpoint_keep: usize,
    /// Every setting, with the defaults filled in.
    pub(super) resolved: Table,
    /// The keys that have no default and were not set.
    pub(super) absent: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Length {
    Steps(u64),
    Epochs(f64),
}

impl Config {
    pub(super) fn new(source: &Source) -> Result<Self> {
        Ok(Self::several(std::slice::from_ref(source))?.remove(0))
    }

    /// The settings of runs that are compared. A key is unknown only if none of them has it.
    pub(super) fn several(sources: &[Source]) -> Result<Vec<Self>> {
        let (configs, mut findings): (Vec<_>, Vec<_>) =
            sources.iter().map(Self::read_source).unzip();
        let is_unknown_in = |key: &str, findings: &Findings| {
            findings.unknown.iter().any(|(it, _)| is_within(key, it))
        };
        let mut unknown = findings
            .iter()
            .enumerate()
            .flat_map(|(run, it)| (0..it.unknown.len()).map(move |at| (run, at)));
        // Of several complaints about a key, the one that has a suggestion is the most useful.
        let mut everywhere: Vec<_> = (unknown.by_ref())
            .filter(|&(run, at)| {
                findings.iter().all(|other| is_unknown_in(&findings[run].unknown[at].0, other))
            })
            .collect();
        everywhere.sort_by_key(|&(run, at)| {
            !findings[run].unknown[at].1.to_string().contains("did you mean")
        });
        if let Some(&(run, at)) = everywhere.first() {
            return Err(findings[run].unknown.swap_remove(at).1);
        }
        findings.into_iter().flat_map(|it| it.invalid).next().map_or(Ok(configs), Err)
    }

    /// Turns them into the settings of the smallest run that holds the model, for looking at it.
    pub(super) fn for_one_node(&mut self) {
        (self.nodes, self.precision, self.memory) = (1, Precision::F32, None);
        (self.strategy, self.cluster) = (Arc::new(Ddp::new()), Cluster::default());
        self.batching.micro_batches = None;
    }

    /// When an override changes a choice that the file made, such as a `kind`, the file's keys for
    /// its own choice are dropped without complaint.
    fn read_source(source: &Source) -> (Self, Findings) {
        let (config, resolved, mut findings) = Section::read(source.merged(), Self::read);
        let mut as_filed = source.merged();
        source::merge(&mut as_filed, source.file.clone());
        let unknown_as_filed = Section::read(as_filed, Self::read).2.unknown;
        let (mut kept, _): (Vec<_>, Vec<_>) = findings.unknown.into_iter().partition(|(key, _)| {
            lookup(&source.overrides, key).is_some()
                || unknown_as_filed.iter().any(|(other, _)| other == key)
        });
        // A mistake inside a table that is dropped is still a mistake.
        let is_new = |(key, _): &(String, Error)| {
            lookup(&source.overrides, key).is_none() && lookup(&resolved, key).is_none()
        };
        kept.extend(unknown_as_filed.into_iter().filter(is_new));
        findings.unknown = kept;
        (Self { resolved, absent: std::mem::take(&mut findings.absent), ..config }, findings)
    }

    fn read(top: &mut Section) -> Self {
        let device = top.get("device", "auto".to_owned());
        let nodes = top.get("nodes", 4);
        let length = read_length(top);
        let seed = top.get("seed", 0);
        let precisions =
            [("f32", Precision::F32), ("f16", Precision::F16), ("bf16", Precision::Bf16)];
        let precision = top.choice("precision", "f32", &precisions);
        let skip_non_finite =
            top.choice("on_non_finite", "stop", &[("stop", false), ("skip", true)]);
        let memory = top.optional::<Quantity<Size>>("memory").map(|size| size.value as u64);

        let has_tokens = data::has_tokens(top);
        let (model, init) = top.section("model", |section| model::read(section, has_tokens));
        let (data, batching) = top.section("data", |section| data::read(section, &model));
        let (mut inner, clip_norm) = top.section("optimizer", |section| {
            (optimizer::inner(section), section.optional("clip_norm"))
        });
        let schedule = top.section("schedule", optimizer::schedule);
        let (strategy_name, strategy) =
            top.section("strategy", |section| strategy::read(section, &mut inner));
        let cluster = top.section("cluster", |section| cluster::read(section, nodes));
        let log_every = top.section("log", |section| section.get("every", 10));
        let eval_every = top.section("eval", |section| section.get("every", 100));
        let (checkpoint_every, checkpoint_keep) = top.section("checkpoint", |section| {
            let (every, keep) = (section.get("every", 100), section.get("keep", 2));
            if keep == 0 {
                section.refuse("keep", "must be 1 or more, not 0");
            }
            (every, keep)
        });
        Self {
            device,
            nodes,
            length,
            seed,
            precision,
            skip_non_finite,
            memory,
            model,
            init,
            data,
            batching,
            optimizer: inner.optimizer,
            clip_norm,
            schedule,
            strategy_name,
            strategy,
            cluster,
            log_every,
            eval_every,
            checkpoint_every,
            checkpoint_keep,
            resolved: Table::new(),
            absent: Vec::new(),
        }
    }
}

/// Whether `key` is `outer` or lies in the table `outer`.
fn is_within(key: &str, outer: &str) -> bool {
    key.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn read_length(top: &mut Section) -> Length {
    match top.optional("epochs") {
        Some(epochs) => {
            if top.optional::<u64>("steps").is_some() {
                top.refuse("epochs", "cannot be set together with `steps`");
            }
            Length::Epochs(epochs)
        }
        None => Length::Steps(top.get("steps", 600)),
    }
}
