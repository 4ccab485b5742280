//! What a run would cost, found without training it.

mod traffic;

use std::sync::Arc;

use burn::tensor::Device;
use manynode_kernels::Policy;
use serde::Serialize;

pub use self::traffic::Traffic;
use crate::cluster::Timing;
use crate::fleet::Inner;
use crate::{
    Adam, Asynchronous, Cluster, Error, Fleet, Footprint, Layout, NodeTime, Optimizer, Placement,
    Result, Rows, Strategy, require,
};

/// About how many steps of single nodes are played through the clock before the rest is scaled up.
const PLAYED: u64 = 1 << 20;

/// A model and a cluster on paper. It predicts cost, not loss.
#[must_use]
pub struct Plan {
    layout: Layout,
    nodes: usize,
    steps: u64,
    cluster: Cluster,
    optimizer: Arc<dyn Optimizer>,
    placement: Placement,
}

/// What a [`Plan`] costs under one strategy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// By all nodes together.
    pub bytes_sent: f64,
    /// The time that the run takes.
    pub sim_seconds: f64,
    /// The share of that time in which nodes compute.
    pub utilisation: Option<f64>,
    /// Weights, gradients, and the state of optimizer and strategy, in `f32`; no activations.
    pub memory_per_node_bytes: u64,
}

impl Plan {
    /// `steps` steps on each of `nodes` nodes, for a model whose trainable tensors have these shapes.
    pub fn new(shapes: &[Vec<usize>], nodes: usize, steps: u64, cluster: Cluster) -> Self {
        let optimizer = Arc::new(Adam::decoupled(1e-3));
        Self {
            layout: Layout::of_shapes(shapes),
            nodes,
            steps,
            cluster,
            optimizer,
            placement: Placement::Device,
        }
    }

    /// Shapes that stand for a transformer of `params` parameters: square matrices, whose side is the
    /// width of one that is 128 times as wide as deep.
    pub fn transformer_shapes(params: usize) -> Vec<Vec<usize>> {
        let side = ((params as f64 * 128.0 / 12.0).cbrt() as usize).max(1).next_multiple_of(64);
        let rest = params % (side * side);
        let mut shapes = vec![vec![side, side]; params / (side * side)];
        shapes.extend([
            vec![rest / side / 64 * 64, side],
            vec![rest % (64 * side) / 64, 64],
            vec![rest % 64],
        ]);
        shapes
    }

    /// Sets the optimizer, whose state counts towards memory; by default AdamW, on the device.
    pub fn optimizer(self, optimizer: impl Optimizer + 'static, placement: Placement) -> Self {
        Self { optimizer: Arc::new(optimizer), placement, ..self }
    }

    /// Plays the strategy's [`Traffic`] through the clock that training uses.
    pub fn estimate(&self, strategy: &dyn Strategy) -> Result<Estimate> {
        self.check(strategy)?;
        let (bytes_sent, sim_seconds, utilisation) = match strategy.asynchronous() {
            Some(strategy) => self.at_steady_rates(strategy),
            None => self.played(strategy)?,
        };
        let width = self.layout.width();
        let footprint =
            Footprint::new(self.nodes, width, &*self.optimizer, self.placement, strategy);
        let state = (strategy.state_rows(1) * width * size_of::<f32>()) as u64;
        Ok(Estimate {
            bytes_sent,
            sim_seconds,
            utilisation,
            memory_per_node_bytes: footprint.bytes_per_node() + state,
        })
    }

    /// Lets the strategy check its settings on a fleet with a tiny model.
    fn check(&self, strategy: &dyn Strategy) -> Result<()> {
        let Self { nodes, steps, cluster, .. } = self;
        require(
            (1..=1 << 50).contains(&self.layout.width()),
            "params",
            "from 1 to 1e15",
            self.layout.width(),
        )?;
        require(*steps > 0, "steps", "1 or more", steps)?;
        crate::Network::new(cluster, *nodes, 0)?;
        require(!cluster.has_failures(), "cluster", "without failures in a plan", "with them")?;
        self.placement.check(strategy, cluster)?;
        let layout = Layout::of_shapes(&[vec![32, 32]]);
        let inner = Inner::new(self.optimizer.clone(), &[], self.placement, None, &layout)?;
        let params = Rows::zeros(*nodes, layout.width(), &Device::flex())?;
        strategy.start(&mut Fleet::new(
            params,
            layout.into(),
            inner,
            vec![1; *nodes],
            Policy::default(),
            cluster,
            0,
        )?)
    }

    /// Plays a start, a stretch of whole periods that is repeated as often as fits, and the rest.
    fn played(&self, strategy: &dyn Strategy) -> Result<(f64, f64, Option<f64>)> {
        let unknown = || {
            Error::setting(
                "strategy",
                "does not describe its traffic; implement `Strategy::traffic`",
            )
        };
        let traffic = strategy.traffic(self.nodes, &self.layout).ok_or_else(unknown)?;
        let (mut timing, period) = (Timing::new(&self.cluster, self.nodes, 0), traffic.period());
        timing.ledger.give_up("it is a plan");
        // Short enough for its bytes to be counted in 64 bits.
        let countable = 2e18 / (4.0 * self.layout.width() as f64 * (self.nodes as f64).powi(2));
        let stretch =
            (PLAYED / 2 / self.nodes as u64).min(countable as u64).max(1).next_multiple_of(period);
        let repeats = (self.steps / stretch).saturating_sub(2);
        let (mut marks, mut done) = (Vec::new(), 0);
        for end in
            [stretch, 2 * stretch, u64::MAX].map(|end| end.min(self.steps - repeats * stretch))
        {
            (done + 1..=end).try_for_each(|step| traffic.charge(step, &mut timing))?;
            let seconds = timing.latest();
            let computing =
                NodeTime::utilisation(&timing.node_times(seconds)).unwrap_or(0.0) * seconds;
            marks.push([timing.clock.bytes_sent() as f64, seconds, computing]);
            done = end;
        }
        require(
            timing.clock.bytes_sent() < u64::MAX,
            "params",
            "few enough for the bytes of a round to be counted",
            self.layout.width(),
        )?;
        let [bytes, seconds, computing] =
            [0, 1, 2].map(|at| marks[2][at] + repeats as f64 * (marks[1][at] - marks[0][at]));
        Ok((bytes, seconds, (seconds > 0.0).then(|| computing / seconds)))
    }

    /// Each node repeats its round at its own pace, unless a bound on its lead or the server slows it.
    fn at_steady_rates(&self, strategy: &dyn Asynchronous) -> (f64, f64, Option<f64>) {
        let (cluster, width) = (&self.cluster, self.layout.width());
        let bytes = if self.nodes == 1 {
            0.0
        } else {
            (strategy.upload_bytes(width) + width * size_of::<f32>()) as f64
        };
        let round = |(node, speed): (usize, f64)| {
            let steps = strategy.round_steps(speed).max(1) as f64;
            let talking =
                if self.nodes == 1 { 0.0 } else { cluster.outer_link(&[node]).seconds(2.0, bytes) };
            (steps, cluster.mean_step_seconds(node), talking)
        };
        let rounds: Vec<_> = cluster.relative_speeds(self.nodes).enumerate().map(round).collect();
        // Steps per second, bytes per second and busy nodes, if each round queues for `wait` seconds.
        let rates = |wait: f64| {
            let own = |&(steps, step, talking): &(f64, f64, f64)| {
                1.0 / (step + (talking + wait) / steps).max(1e-100)
            };
            let slowest = rounds.iter().map(own).fold(f64::INFINITY, f64::min);
            rounds.iter().fold([0.0; 3], |sums, round| {
                let rate = if strategy.max_lead().is_some() { slowest } else { own(round) };
                [sums[0] + rate, sums[1] + rate / round.0 * bytes, sums[2] + rate * round.1]
            })
        };
        // The queue grows until the server keeps up, which it does once each waits for all.
        let (mut too_short, mut wait) = (0.0, 0.0);
        if strategy.queues_at_server() && rates(0.0)[1] > cluster.server_bandwidth() {
            wait = self.nodes as f64 * bytes / cluster.server_bandwidth();
            for _ in 0..f64::MANTISSA_DIGITS {
                let middle = f64::midpoint(too_short, wait);
                match rates(middle)[1] > cluster.server_bandwidth() {
                    true => too_short = middle,
                    false => wait = middle,
                }
            }
        }
        let [steps_per_second, bytes_per_second, busy_nodes] = rates(wait);
        let seconds = self.steps as f64 * self.nodes as f64 / steps_per_second;
        (bytes_per_second * seconds, seconds, Some(busy_nodes / self.nodes as f64))
    }
}
