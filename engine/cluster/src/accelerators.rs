//! The accelerators of the nodes, from which the time of a step follows.

use manynode_base::settings::{Either, Quantity, Section, Size};
use manynode_base::{Error, Result, require};
use serde::{Deserialize, Serialize};

use super::{Cluster, PerNode};

/// Large language models reach from 0.2 to 0.6, and well-tuned ones about this.
const USUAL_MFU: f64 = 0.4;

/// One device, with its maker's figures. docs/planning.md gives their sources.
struct Card {
    name: &'static str,
    /// Another name, without its spaces.
    alias: &'static str,
    /// Its dense peak in `bf16`.
    tflops: f64,
    gigabytes: f64,
}

#[rustfmt::skip]
const CARDS: [Card; 11] = [
    Card { name: "h100", alias: "h100sxm", tflops: 989.0, gigabytes: 80.0 },
    Card { name: "h200", alias: "h200sxm", tflops: 989.0, gigabytes: 141.0 },
    Card { name: "b200", alias: "b200sxm", tflops: 2250.0, gigabytes: 180.0 },
    Card { name: "a100", alias: "a10080gb", tflops: 312.0, gigabytes: 80.0 },
    Card { name: "l40s", alias: "nvidial40s", tflops: 362.0, gigabytes: 48.0 },
    Card { name: "l4", alias: "nvidial4", tflops: 121.0, gigabytes: 24.0 },
    Card { name: "rtx-4090", alias: "4090", tflops: 165.2, gigabytes: 24.0 },
    Card { name: "rtx-3090", alias: "3090", tflops: 71.2, gigabytes: 24.0 },
    Card { name: "mi300x", alias: "amdmi300x", tflops: 1300.0, gigabytes: 192.0 },
    Card { name: "tpu-v5e", alias: "v5e", tflops: 197.0, gigabytes: 16.0 },
    Card { name: "m1-max", alias: "applem1max", tflops: 10.6, gigabytes: 64.0 },
];

/// The card of a node whose step time and accelerator are both not given.
pub const USUAL_CARD: &str = CARDS[0].name;

/// The operations that this card does in a second of training.
pub const USUAL_SPEED: f64 = CARDS[0].tflops * 1e12 * USUAL_MFU;

fn find(name: &str) -> Option<&'static Card> {
    let plain = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
    CARDS.iter().find(|card| [plain(card.name), card.alias.into()].contains(&plain(name)))
}

/// The devices in each node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Accelerators {
    count: PerNode,
    /// Operations per second, of one.
    peak: PerNode,
    /// Bytes, of one.
    memory: PerNode,
    /// The share of the peak that training reaches. Absent once the time of a step is known.
    mfu: Option<PerNode>,
}

impl Accelerators {
    /// `None` if `accelerator` is not set.
    pub(super) fn read(section: &mut Section) -> Option<Self> {
        section.displaces("accelerator", &["step_time"]);
        let Some(names) = one_or_each::<String>(section, "accelerator") else {
            for key in ["accelerators_per_node", "mfu", "accelerator_tflops", "accelerator_memory"]
            {
                if section.optional::<Either<Vec<f64>, Vec<String>>>(key).is_some() {
                    section.refuse(key, "needs `cluster.accelerator`, such as \"h100\"");
                }
            }
            return None;
        };
        let cards: Option<Vec<_>> = names.iter().map(|name| find(name)).collect();
        let of_cards =
            |figure: fn(&Card) -> f64| Some(cards.as_ref()?.iter().map(|it| figure(it)).collect());
        let tflops = one_or_each::<f64>(section, "accelerator_tflops");
        let tflops: Option<Vec<_>> = tflops.or_else(|| of_cards(|card| card.tflops));
        let memory = one_or_each::<Quantity<Size>>(section, "accelerator_memory");
        let memory = memory.map(|sizes| sizes.iter().map(|size| size.value).collect());
        let memory: Option<Vec<_>> = memory.or_else(|| of_cards(|card| card.gigabytes * 1e9));
        let count = one_or_each::<u64>(section, "accelerators_per_node").unwrap_or(vec![1]);
        let mfu = one_or_each::<f64>(section, "mfu").unwrap_or(vec![USUAL_MFU]);
        section.keep_error(mfu.iter().try_for_each(|&mfu| check_mfu("cluster.mfu", mfu)));
        let (Some(tflops), Some(memory)) = (tflops, memory) else {
            let known: Vec<_> = CARDS.iter().map(|card| card.name).collect();
            let unknown = names.iter().find(|name| find(name).is_none())?;
            let problem = format!(
                "must be one of {}, not `{unknown}`; for another, also give `cluster.accelerator_tflops` and `cluster.accelerator_memory`",
                known.join(", ")
            );
            section.refuse("accelerator", problem);
            return None;
        };
        Some(Self {
            count: Vec::from_iter(count.into_iter().map(|count| count as f64)).into(),
            peak: Vec::from_iter(tflops.into_iter().map(|tflops| tflops * 1e12)).into(),
            memory: memory.into(),
            // A step time that was measured is better than one that is estimated.
            mfu: section.peek("step_time").is_none().then(|| mfu.into()),
        })
    }

    /// For a cluster whose step time is known.
    pub(super) fn without_estimate(self) -> Self {
        Self { mfu: None, ..self }
    }

    pub(super) fn check(&self, nodes: usize) -> Result<()> {
        let above_zero = |key: &str, value: f64| {
            require(value > 0.0 && value.is_finite(), key, "above 0 and finite", value)
        };
        self.count.check("cluster.accelerators_per_node", nodes, above_zero)?;
        self.peak.check("cluster.accelerator", nodes, above_zero)?;
        self.memory.check("cluster.accelerator_memory", nodes, above_zero)?;
        self.mfu.iter().try_for_each(|mfu| mfu.check("cluster.mfu", nodes, check_mfu))
    }
}

fn check_mfu(key: &str, mfu: f64) -> Result<()> {
    require(mfu > 0.0 && mfu <= 1.0, key, "above 0 and at most 1, such as 0.4", mfu)
}

/// One value for all nodes, or a list with one for each. `config.toml` keeps the form that was given.
fn one_or_each<T: manynode_base::settings::Setting>(
    section: &mut Section,
    key: &'static str,
) -> Option<Vec<T>> {
    if section.peek(key).is_some_and(toml::Value::is_array) {
        section.optional(key)
    } else {
        section.optional(key).map(|one| vec![one])
    }
}

/// What one node has, or each stage of a node that is a pipeline.
#[derive(Clone, Copy, Debug)]
pub struct NodeHardware {
    /// Its accelerators.
    pub accelerators: usize,
    /// The bytes that they have together.
    pub memory: f64,
}

impl Cluster {
    /// Gives each node `count` accelerators with this peak in operations per second, and this many bytes
    /// each. A step then takes the model's operations over `count · peak · mfu`.
    #[must_use]
    pub fn accelerators(self, count: usize, peak: f64, memory: f64, mfu: f64) -> Self {
        let count = (count as f64).into();
        let mfu = Some(mfu.into());
        let accelerators = Accelerators { count, peak: peak.into(), memory: memory.into(), mfu };
        Self { accelerators: Some(accelerators), ..self }
    }

    /// The same with the time that its accelerators take for a step of this many operations, unless it
    /// has a step time of its own. If its nodes are pipelines, their schedule is played.
    pub fn for_step_of(&self, flops: Option<f64>) -> Result<Self> {
        self.with_computing_time(flops)?.with_played_pipeline()
    }

    pub(crate) fn with_computing_time(&self, flops: Option<f64>) -> Result<Self> {
        let Some(accelerators) = &self.accelerators else { return Ok(self.clone()) };
        let Accelerators { count, peak, mfu: Some(mfu), .. } = accelerators else {
            return Ok(self.clone());
        };
        let problem = "gives a step's time only if the model's operations are known, as they are when a built-in model trains; set `cluster.step_time`";
        let flops = flops.ok_or_else(|| Error::setting("cluster.accelerator", problem))?;
        let nodes = [count, peak, mfu].iter().map(|it| it.0.len()).max().unwrap_or(1);
        accelerators.check(nodes)?;
        let seconds = |node| flops / (count.of(node) * peak.of(node) * mfu.of(node));
        Ok(self.clone().step_time(Vec::from_iter((0..nodes).map(seconds))))
    }
}

/// Whether the time of a step is still to be found from the accelerators.
pub fn needs_step_flops(cluster: &Cluster) -> bool {
    cluster.accelerators.as_ref().is_some_and(|it| it.mfu.is_some())
}

/// `None` if its accelerators were not named.
pub fn node_hardware(cluster: &Cluster, node: usize) -> Option<NodeHardware> {
    let Accelerators { count, memory, .. } = cluster.accelerators.as_ref()?;
    let accelerators = count.of(node);
    Some(NodeHardware {
        accelerators: accelerators as usize,
        memory: accelerators * memory.of(node),
    })
}
