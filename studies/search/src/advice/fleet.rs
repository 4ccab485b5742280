//! Which nodes of a mixed fleet are worth having.

use manynode_base::settings::table::plain;
use manynode_base::settings::{Quantity, Rate, Setting};
use manynode_base::{Error, Result};
use rayon::prelude::*;
use toml::Value;

use super::real_run::{Kind, RealRun};
use super::screening::best_of;
use crate::tuning::number;

/// Nodes compute alike if they agree in these.
const SPEED_KEYS: [&str; 5] = [
    "cluster.accelerators_per_node",
    "cluster.accelerator",
    "cluster.accelerator_tflops",
    "cluster.mfu",
    "cluster.step_time",
];
/// With those, memory, and about the same bandwidth and price, they are of one sort.
const MEMORY: &str = "cluster.accelerator_memory";
const BANDWIDTH: &str = "cluster.bandwidth";
const PRICE: &str = "price.accelerator_hour";
/// Nodes without which the run would take this many times as long are worth having at any price.
const INDISPENSABLE: f64 = 2.0;
/// A fleet is judged by this many of the strategies that suit the whole of it best.
const PROBES: usize = 3;

/// The nodes that the advice is for.
pub(super) struct Fleet {
    /// The run on them.
    pub(super) real: RealRun,
    /// Their numbers in the user's file.
    pub(super) nodes: Vec<usize>,
    /// A sentence for each sort of node that was left out.
    pub(super) remarks: Vec<String>,
}

/// What a fleet is guessed to take under its best strategy.
#[derive(Clone, Copy)]
struct Outlook {
    hours: f64,
    cost: Option<f64>,
}

impl Fleet {
    /// Gives nodes batches by their speed, and leaves out those that are not worth having. The first of
    /// `kinds` is the baseline, which needs the least memory.
    pub(super) fn choose(mut whole: RealRun, kinds: &[Kind]) -> Result<Self> {
        let nodes = Vec::from_iter(0..kinds[0].config.trainer.nodes);
        let speeds = Vec::from_iter(nodes.iter().map(|&it| values(&whole, &SPEED_KEYS, it)));
        let has_batches = whole.get("data.batch_by_speed").is_some()
            || whole.get("data.batch_size").is_some_and(Value::is_array);
        if !has_batches && speeds.iter().any(|speed| *speed != speeds[0]) {
            whole.set("data.batch_by_speed", true);
        }
        let mut sorts = sorts(&whole, &nodes);
        let mut fleet = Self { real: whole.clone(), nodes, remarks: Vec::new() };

        let mut plan = whole.plan(&kinds[0].settings)?;
        while let (Some(problem), Some(node)) = (&plan.problem, plan.problem_node) {
            let at = sorts.iter().position(|sort| sort.contains(&fleet.nodes[node]));
            let Some(sort) = at.filter(|_| sorts.len() > 1).map(|at| sorts.remove(at)) else {
                let advice =
                    "try `recompute = true`, more accelerators in a node, or `cluster.stages`";
                return Err(Error::setting("model", format!("{problem}; {advice}")));
            };
            fleet.leave_out(&whole, &sort, "the model does not fit")?;
            if fleet.nodes.len() == 1 {
                let problem =
                    format!("fits only node {}, so there is no strategy to choose", fleet.nodes[0]);
                return Err(Error::setting("model", problem));
            }
            plan = fleet.real.plan(&kinds[0].settings)?;
        }
        if sorts.len() > 1 {
            fleet.leave_out_bad_buys(&whole, &sorts, kinds, plan.steps)?;
        }
        fleet.real.complete_schedule(fleet.real.plan(&kinds[0].settings)?.steps);
        Ok(fleet)
    }

    /// Takes the worst sort first, since the others may then be worth more.
    fn leave_out_bad_buys(
        &mut self,
        whole: &RealRun,
        sorts: &[Vec<usize>],
        kinds: &[Kind],
        steps: u64,
    ) -> Result<()> {
        let mut probes: Vec<_> = kinds[1..]
            .par_iter()
            .filter_map(|kind| Some((Outlook::of(&self.real, &[kind], steps)?, kind)))
            .collect();
        probes.sort_by(|a, b| a.0.hours.total_cmp(&b.0.hours));
        let Some(&(mut with, _)) = probes.first() else { return Ok(()) };
        let probes = Vec::from_iter(probes.iter().take(PROBES).map(|(_, kind)| *kind));
        let without = |fleet: &Self, sort: &[usize]| {
            let rest = fleet.nodes_without(sort);
            Outlook::of(&whole.on(&rest).ok().filter(|_| rest.len() >= 2)?, &probes, steps)
        };
        let judged = sorts.par_iter().filter_map(|sort| Some((without(self, sort)?, sort)));
        let mut judged: Vec<_> = judged.collect();
        judged.sort_by(|a, b| a.0.burden().total_cmp(&b.0.burden()));
        let mut is_whole = true;
        for (outlook, sort) in judged {
            let outlook = if is_whole { Some(outlook) } else { without(self, sort) };
            if let Some(outlook) = outlook.filter(|it| it.is_no_worse_than(with)) {
                self.leave_out(whole, sort, &with.against(outlook))?;
                with = outlook;
                is_whole = false;
            }
        }
        Ok(())
    }

    fn nodes_without(&self, sort: &[usize]) -> Vec<usize> {
        self.nodes.iter().copied().filter(|node| !sort.contains(node)).collect()
    }

    fn leave_out(&mut self, whole: &RealRun, sort: &[usize], why: &str) -> Result<()> {
        self.nodes = self.nodes_without(sort);
        self.real = whole.on(&self.nodes)?;
        let numbers = Vec::from_iter(sort.iter().map(usize::to_string)).join(", ");
        let what = describe(whole, sort[0]);
        let [subject, verb] = if sort.len() == 1 { ["Node", "is"] } else { ["Nodes", "are"] };
        self.remarks.push(format!("{subject} {numbers} ({what}) {verb} not worth having: {why}."));
        Ok(())
    }
}

impl Outlook {
    /// `None` if none of `kinds` can run.
    fn of(real: &RealRun, kinds: &[&Kind], steps: u64) -> Option<Self> {
        let best = kinds.iter().filter_map(|kind| best_of(real, kind, steps).ok());
        let outlooks = best.map(|it| Self {
            hours: it[0].guessed_hours(),
            cost: it[0].plan.cost.map(|cost| cost * it[0].penalty()),
        });
        outlooks.min_by(|a, b| a.hours.total_cmp(&b.hours))
    }

    /// Less is better. So nodes are worth having if they take more off the time than they add to the cost.
    fn burden(self) -> f64 {
        self.hours * self.cost.unwrap_or(1.0)
    }

    /// Where both are free, the time decides.
    fn is_no_worse_than(self, other: Self) -> bool {
        let is_better_buy =
            self.burden() < other.burden() && self.hours < INDISPENSABLE * other.hours;
        is_better_buy || (self.hours <= other.hours && self.burden() <= other.burden())
    }

    fn against(self, without: Self) -> String {
        let change = |with: f64, without: f64| match with / without {
            f64::INFINITY => "money, where without them it is free".into(),
            times @ 2.0.. => format!("{times:.1} times as much"),
            times @ 1.0.. => format!("{:.0} % more", 100.0 * (times - 1.0)),
            times => format!("{:.0} % less", 100.0 * (1.0 - times)),
        };
        let cost = self
            .cost
            .filter(|&cost| cost > 0.0)
            .zip(without.cost)
            .map(|(with, without)| change(with, without));
        let cost = cost.map(|change| format!(", and cost {change}")).unwrap_or_default();
        format!("the run would take {} time{cost}", change(self.hours, without.hours))
    }
}

/// What a node has of a key, which is one value or a list by node.
fn value<'a>(real: &'a RealRun, key: &str, node: usize) -> Option<&'a Value> {
    real.get(key).and_then(|value| value.as_array().map_or(Some(value), |list| list.get(node)))
}

fn values(real: &RealRun, keys: &[&str], node: usize) -> Vec<Option<String>> {
    keys.iter().map(|key| value(real, key, node).map(|it| plain(it).to_lowercase())).collect()
}

/// The nodes that are alike, in groups.
fn sorts(real: &RealRun, nodes: &[usize]) -> Vec<Vec<usize>> {
    let mut sorts = std::collections::BTreeMap::<_, Vec<usize>>::new();
    for &node in nodes {
        let bandwidth = value(real, BANDWIDTH, node).and_then(Quantity::<Rate>::from_toml);
        let magnitude = bandwidth.map(|it| (8.0 * it.value).log10().round() as i64);
        let price = value(real, PRICE, node).and_then(number).map(|it| it.log2().round() as i64);
        let alike = [values(real, &SPEED_KEYS, node), values(real, &[MEMORY], node)];
        let sort = (alike, magnitude, price);
        sorts.entry(sort).or_default().push(node);
    }
    sorts.into_values().collect()
}

/// As in `8 x h100, 10 Gbit/s`.
fn describe(real: &RealRun, node: usize) -> String {
    let text = |key| value(real, key, node).map(plain);
    let count = text("cluster.accelerators_per_node").unwrap_or_else(|| "1".into());
    let cards = text("cluster.accelerator").map(|card| format!("{count} x {card}"));
    let step = text("cluster.step_time").map(|time| format!("steps of {time}"));
    let price = text(PRICE).map(|price| format!("{price} an hour"));
    Vec::from_iter([cards, step, price, text(BANDWIDTH)].into_iter().flatten()).join(", ")
}
