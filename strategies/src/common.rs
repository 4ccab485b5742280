//! What several strategies share.

use manynode_engine::{
    Collectives, Compression, Error, Exchange, Fleet, Key, Permutation, Result, Rows, Scope, Sgd,
    Traffic, Transfer, require,
};

pub(crate) use manynode_engine::setters;

/// The outer optimizer of the DiLoCo paper.
pub(crate) fn nesterov(momentum: f64) -> Sgd {
    Sgd::new(0.7).momentum(momentum).nesterov(true)
}

pub(crate) fn check_rounds(sync_every: u64, compression: &Compression) -> Result<()> {
    require(sync_every > 0, "strategy.sync_every", "1 or more", sync_every)?;
    compression.check("strategy.compression")
}

/// Refuses a setting outside `[0, 1]`.
pub(crate) fn check_share(name: &str, share: f64) -> Result<()> {
    require((0.0..=1.0).contains(&share), &format!("strategy.{name}"), "from 0 to 1", share)
}

/// Refuses a setting that is negative or not finite.
pub(crate) fn check_size(name: &str, size: f64) -> Result<()> {
    require(
        (0.0..=f32::MAX.into()).contains(&size),
        &format!("strategy.{name}"),
        "a finite number, 0 or more",
        size,
    )
}

/// For a strategy that has no moment at which all nodes wait for one result.
pub(crate) fn refuse_deadline(fleet: &Fleet, strategy: &str) -> Result<()> {
    let problem = format!(
        "and `cluster.quorum` close rounds in which all nodes wait for one mean, and {strategy} has none"
    );
    if fleet.closes_rounds() { Err(Error::setting("cluster.deadline", problem)) } else { Ok(()) }
}

/// Weights nodes by their examples. An even split that leaves a remainder still counts as even.
pub(crate) fn weighted_by_shard(exchange: Exchange, fleet: &Fleet) -> Exchange {
    let sizes = fleet.shard_sizes();
    let smallest = sizes.iter().min().map_or(0, |&size| size);
    match sizes.iter().all(|size| size - smallest <= 1) {
        true => exchange,
        false => exchange.weighted(sizes.iter().map(|&size| size as f64).collect()),
    }
}

pub(crate) fn shuffled(nodes: &[usize], key: Key) -> Vec<usize> {
    let order = Permutation::new(key, nodes.len() as u32);
    (0..nodes.len() as u32).map(|place| nodes[order.get(place) as usize]).collect()
}

/// For each node of the cluster, its partner among the live ones, if it has one.
pub(crate) fn random_pairs(nodes: usize, live: &[usize], key: Key) -> Vec<Vec<usize>> {
    let mut partners = vec![Vec::new(); nodes];
    for &[first, second] in shuffled(live, key).as_chunks().0 {
        (partners[first], partners[second]) = (vec![second], vec![first]);
    }
    partners
}

/// The purpose of the key from which nodes are sampled.
const SAMPLING: &str = "participation";

/// Client sampling: the share of the nodes that works in each round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Participation(pub(crate) f64);

impl From<f64> for Participation {
    fn from(share: f64) -> Self {
        Self(share)
    }
}

impl Participation {
    /// Chooses the nodes of the round that starts after the fleet's current step.
    pub(crate) fn sample(self, fleet: &mut Fleet) -> Result<()> {
        require(
            self.0 > 0.0 && self.0 <= 1.0,
            "strategy.participation",
            "above 0 and at most 1",
            self.0,
        )?;
        if self.0 < 1.0 {
            let key = fleet.key(SAMPLING).at(fleet.step());
            let chosen = self.choose(fleet.nodes(), &fleet.live_nodes(), key);
            fleet.set_working_nodes(&chosen);
        }
        Ok(())
    }

    /// This share of `nodes` nodes, out of the live ones, in rising order.
    fn choose(self, nodes: usize, live: &[usize], key: Key) -> Vec<usize> {
        let mut chosen = shuffled(live, key);
        chosen.truncate(((self.0 * nodes as f64).round() as usize).max(1));
        chosen.sort_unstable();
        chosen
    }

    pub(crate) fn traffic(
        self,
        nodes: usize,
        every: u64,
        width: usize,
        compression: &Compression,
    ) -> Traffic {
        let compression = *compression;
        if self.0 >= 1.0 {
            let exchange = compression.charge(width, Exchange::everyone());
            return Traffic::reduction(every, width, exchange).with_buffers();
        }
        let working = move |step: u64, key: Key| {
            let round_start = (step - 1) / every * every;
            self.choose(nodes, &Vec::from_iter(0..nodes), key.with(SAMPLING).at(round_start))
        };
        let transfer = move |step, key| {
            let members = Exchange::among(working(step, key)).through_server();
            Transfer::reduction(width, compression.charge(width, members))
        };
        Traffic::varying(every, transfer).with_buffers().sampled(working)
    }

    /// Sampled nodes have no ring to join, so they go through a server.
    pub(crate) fn exchange(self, fleet: &Fleet) -> Exchange {
        if self.0 < 1.0 {
            Exchange::among(fleet.working_nodes()).through_server()
        } else {
            Exchange::everyone()
        }
    }
}

/// Compresses the live nodes' gradients, and returns `exchange` with their cost.
pub(crate) fn compress_gradients(
    fleet: &mut Fleet,
    compression: &Compression,
    exchange: Exchange,
) -> Result<Exchange> {
    // In a skipped step, a residual would be sent and then thrown away.
    let keeps_residuals = compression.state_rows(1) > 0 && fleet.is_step_skipped()?;
    let senders = if keeps_residuals { Vec::new() } else { fleet.live_nodes() };
    compression.apply(&mut fleet.gradients, &senders, fleet.state.scope("gradients"), exchange)
}

/// `mean (θ − θₖ)`, with each `θ − θₖ` of `senders` compressed. It leaves those in `weights`.
pub(crate) fn mean_delta(
    weights: &mut Rows,
    theta: &Rows,
    (compression, senders, residuals): (&Compression, &[usize], Scope),
    network: &mut dyn Collectives,
    exchange: Exchange,
) -> Result<Rows> {
    weights.combine(-1.0, 1.0, theta)?;
    let exchange = compression.apply(weights, senders, residuals, exchange)?;
    network.reduced(weights, &exchange)
}

/// Lets `mix` average weights that have no common origin to take a difference from. Each node keeps
/// what compression takes from its own, `x ← x − C(x) + mix(C(x))`, so the mean of all stays as it was.
pub(crate) fn mix_compressed(
    weights: &mut Rows,
    (compression, senders, residuals): (&Compression, &[usize], Scope),
    exchange: Exchange,
    mix: impl FnOnce(&mut Rows, &Exchange) -> Result<()>,
) -> Result<()> {
    if compression.is_none() {
        return mix(weights, &exchange);
    }
    let mut sent = weights.clone();
    let exchange = compression.apply(&mut sent, senders, residuals, exchange)?;
    weights.combine(1.0, -1.0, &sent)?;
    mix(&mut sent, &exchange)?;
    Ok(weights.combine(1.0, 1.0, &sent)?)
}

/// The rows that [`mix_compressed`] takes: a copy of what is sent, and any residuals.
pub(crate) fn mixing_rows(compression: &Compression, nodes: usize) -> usize {
    if compression.is_none() { 0 } else { nodes + compression.state_rows(nodes) }
}
