//! Nodes that are several machines, each of which holds some of the model's layers.

mod schedule;

use std::collections::HashMap;

use manynode_base::settings::{Either, Section};
use manynode_base::{Error, Result, require};
use serde::{Deserialize, Serialize};

use self::schedule::Schedule;
use crate::checks::{check_bandwidth, check_duration};
use crate::links::Link;
use crate::{Cluster, Cost, PerNode};

const MOST_STAGES: usize = 256;
/// No link inside a data centre is worse than this.
const WORST_NEAR_LINK: Link = Link { latency: 1e-3, bandwidth: 10e9 / 8.0 };

/// How a model can be cut into stages.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layers {
    /// The layers, which are taken to be equal.
    pub count: usize,
    /// The values of one example that pass from a layer to the next.
    pub values_between: usize,
}

/// One machine of a pipeline.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    /// Its share of the layers.
    pub share: f64,
    /// The most micro-batches whose activations it keeps: one for itself and each later stage.
    pub most_in_flight: usize,
}

impl Layers {
    /// Deals them out. Later stages keep fewer activations, and so take those that are left over.
    pub fn stages(self, count: usize) -> impl Iterator<Item = Stage> {
        (0..count).map(move |stage| Stage {
            share: ((self.count + stage) / count) as f64 / self.count as f64,
            most_in_flight: count - stage,
        })
    }
}

/// What passes through a pipeline in a step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageLoad {
    /// Those of the model.
    pub layers: Layers,
    /// The parts of a batch.
    pub micro_batches: usize,
    /// The activations of one part between two layers. Their gradients take as many.
    pub message_bytes: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pipeline {
    stages: usize,
    link: Link,
    /// Absent until the model is known.
    load: Option<StageLoad>,
    /// The time of each node's step, once the schedule has been played.
    step_time: Option<PerNode>,
    /// Whether the messages between its stages leave a site. Absent for a run that began when they were not
    /// counted, and bubbles counted as computing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) crosses_sites: Option<bool>,
}

impl Pipeline {
    fn new(stages: usize, link: Link) -> Self {
        let crosses_sites = Some(link.slower(WORST_NEAR_LINK) != WORST_NEAR_LINK);
        Self { stages, link, load: None, step_time: None, crosses_sites }
    }

    /// `None` if a node is one machine.
    pub(crate) fn read(section: &mut Section) -> Option<Self> {
        let Some(stages) = section.optional::<usize>("stages") else {
            for key in ["stage_bandwidth", "stage_latency", "stages_across_sites"] {
                if section.optional::<Either<String, bool>>(key).is_some() {
                    section.refuse(key, "needs `cluster.stages`, the machines of each node");
                }
            }
            return None;
        };
        let link = Link::read(section, "stage_bandwidth", "stage_latency");
        let mut pipeline = Self::new(stages, link);
        pipeline.crosses_sites = section.optional("stages_across_sites").or(pipeline.crosses_sites);
        section.keep_error(pipeline.check());
        (stages > 1).then_some(pipeline)
    }

    fn check(&self) -> Result<()> {
        let Self { stages, link, .. } = self;
        let allowed = format!("from 1 to {MOST_STAGES}");
        require((1..=MOST_STAGES).contains(stages), "cluster.stages", allowed, stages)?;
        check_bandwidth("cluster.stage_bandwidth", link.bandwidth)?;
        check_duration("cluster.stage_latency", link.latency)
    }

    /// For a cluster whose machines have changed.
    pub(crate) fn unplayed(self) -> Self {
        Self { step_time: None, ..self }
    }

    /// The time of each node's step, if one of its machines would take the `cluster`'s for all of it.
    fn play(&self, cluster: &Cluster) -> Result<PerNode> {
        self.check()?;
        let problem = "needs the model's layers, which are known for a transformer or an MLP, and not in the record of an older run";
        let load = self.load.ok_or_else(|| Error::setting("cluster.stages", problem))?;
        let allowed = format!("at most the model's {} layers", load.layers.count);
        require(self.stages <= load.layers.count, "cluster.stages", allowed, self.stages)?;
        let play = |seconds: f64, share: f64| {
            // A smaller batch has fewer parts, which are equal.
            let parts = (share * load.micro_batches as f64).ceil();
            let message_bytes = load.message_bytes * (share * load.micro_batches as f64 / parts);
            let schedule = Schedule {
                stages: load.layers.stages(self.stages).collect(),
                message_seconds: self.link.latency + message_bytes / self.link.bandwidth,
            };
            schedule.step_seconds(parts as usize, share * seconds)
        };
        let mut played = HashMap::new();
        let of_node = |node: usize| {
            let seconds = cluster.step_time.of(node);
            let share = cluster.batch_share(node);
            let key = [seconds, share].map(f64::to_bits);
            *played.entry(key).or_insert_with(|| play(seconds, share))
        };
        Ok(PerNode(cluster.telling_nodes().map(of_node).collect()))
    }
}

impl Cluster {
    /// Makes each node a pipeline of `count` machines, with a link of this bandwidth and latency from each to
    /// the next. The model must say its layers, as transformers and MLPs do.
    #[must_use]
    pub fn stages(self, count: usize, bytes_per_second: f64, latency: f64) -> Self {
        let pipeline = Pipeline::new(count, Link { latency, bandwidth: bytes_per_second });
        Self { pipeline: (count != 1).then_some(pipeline), ..self }
    }

    pub(crate) fn with_played_pipeline(mut self) -> Result<Self> {
        if let Some(pipeline) = self.pipeline.take_if(|it| it.step_time.is_none()) {
            self.pipeline = Some(Pipeline { step_time: Some(pipeline.play(&self)?), ..pipeline });
        }
        Ok(self)
    }

    /// The planned time of a node's step, with the bubbles and messages of its pipeline.
    pub(crate) fn whole_step(&self, node: usize) -> f64 {
        match self.pipeline.as_ref().and_then(|it| it.step_time.as_ref()) {
            Some(played) => played.of(node),
            None => self.step_time.of(node) * self.batch_share(node),
        }
    }
}

/// The same cluster, whose pipelines carry this load, if it has any and that is known.
#[must_use]
pub fn with_stage_load(mut cluster: Cluster, load: Option<StageLoad>) -> Cluster {
    if let Some(pipeline) = cluster.pipeline.as_mut().filter(|_| load.is_some()) {
        pipeline.load = load;
        pipeline.step_time = None;
    }
    cluster
}

/// The machines of each node.
pub fn stage_count(cluster: &Cluster) -> usize {
    cluster.pipeline.as_ref().map_or(1, |pipeline| pipeline.stages)
}

/// The seconds that the slowest node is planned to take for a step, with the bubbles and messages of its pipeline.
pub fn longest_whole_step(cluster: &Cluster) -> f64 {
    cluster.telling_nodes().map(|node| cluster.whole_step(node)).fold(0.0, f64::max)
}

/// The bytes that pass between a node's stages in so many steps. Their time is part of the steps'.
pub fn stage_traffic(cluster: &Cluster, node: usize, steps: u64) -> Cost {
    let Some(Pipeline { stages, load: Some(load), crosses_sites: Some(crosses), .. }) =
        &cluster.pipeline
    else {
        return Cost::default();
    };
    let batch_bytes = load.message_bytes * load.micro_batches as f64 * cluster.batch_share(node);
    let bytes = ((2 * (stages - 1)) as f64 * batch_bytes).round() as u64;
    let bytes = bytes.saturating_mul(steps);
    Cost { bytes, cross_site_bytes: if *crosses { bytes } else { 0 }, ..Cost::default() }
}

/// The share of a node's step in which its machines compute. A pipeline's wait for the rest of it.
pub fn busy_share(cluster: &Cluster, node: usize) -> f64 {
    match &cluster.pipeline {
        Some(Pipeline { stages, crosses_sites: Some(_), .. }) if cluster.whole_step(node) > 0.0 => {
            let computing = cluster.step_time.of(node) * cluster.batch_share(node) / *stages as f64;
            (computing / cluster.whole_step(node)).min(1.0)
        }
        _ => 1.0,
    }
}
