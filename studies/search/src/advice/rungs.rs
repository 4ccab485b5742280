//! The sizes of the stand-ins. They do not depend on the budget, so that more time only adds to them.

use toml::Table;

use super::candidate::Candidate;
use super::real_run::set;

/// Widths and layers. Each has about two or three times the parameters of the last.
const SHAPES: [[usize; 2]; 17] = [
    [16, 1],
    [24, 1],
    [32, 1],
    [32, 2],
    [48, 2],
    [64, 3],
    [96, 3],
    [128, 4],
    [192, 5],
    [256, 7],
    [384, 8],
    [512, 12],
    [768, 14],
    [1024, 20],
    [1536, 24],
    [2048, 32],
    [3072, 36],
];
/// A forecast needs this many sizes.
pub(super) const LEAST_RUNGS: usize = 3;
/// Beyond those, no stand-in has more than this share of the real model: it would cost as much.
const LARGEST_SHARE: f64 = 0.25;
/// The smallest stand-in takes at least so many rounds of the most promising candidate, so many of any other,
/// and so many steps.
const FIRST_ROUNDS: u64 = 10;
const LEAST_ROUNDS: u64 = 4;
const FIRST_STEPS: u64 = 600;
const FIRST_CONTEXT: f64 = 16.0;
/// The examples in its step: of all nodes together, and at least of each.
const FIRST_EXAMPLES: f64 = 16.0;
const LEAST_BATCH: f64 = 2.0;

/// One size of stand-in.
pub(super) struct Rung {
    pub(super) width: usize,
    layers: usize,
    pub(super) vocab: usize,
    pub(super) params: usize,
    context: usize,
    /// One for each node.
    batches: Vec<usize>,
    pub(super) steps: u64,
}

/// Steps, context and batch each grow as a power of the size, so that the ladder points at the real run.
/// `candidates` has the baseline, and then the most promising first.
pub(super) fn rungs(candidates: &[Candidate], vocab: usize) -> Vec<Rung> {
    let real = &candidates[0].plan;
    let longest_round = candidates.iter().map(Candidate::round).max().unwrap_or(1);
    let best_round = candidates.get(1).map_or(1, Candidate::round);
    let params_of = |[width, layers]: [usize; 2]| {
        width * (2 * vocab + 1) + layers * (13 * width * width + 2 * width)
    };
    let smallest = params_of(SHAPES[0]) as f64;
    let batch_of = |node: usize| real.batch_sizes[node % real.batch_sizes.len()] as f64;
    let mean_batch = (0..real.nodes).map(batch_of).sum::<f64>() / real.nodes as f64;
    let first_batch = (FIRST_EXAMPLES / real.nodes as f64).max(LEAST_BATCH);
    let first_steps =
        (FIRST_ROUNDS * best_round).max(LEAST_ROUNDS * longest_round).max(FIRST_STEPS);

    let rung = |shape @ [width, layers]: [usize; 2]| {
        let params = params_of(shape);
        let growth = params as f64 / smallest;
        let way = (growth.ln() / (real.params as f64 / smallest).ln().max(1.0)).min(1.0);
        // None grows faster than the width, however near the real run is.
        let between = |first: f64, real: f64| {
            let first = first.min(real);
            first * (real / first).powf(way).min(growth.sqrt())
        };
        let scale = between(first_batch, mean_batch) / mean_batch;
        let batches = (0..real.nodes).map(|node| (scale * batch_of(node)).round().max(1.0));
        let context = between(FIRST_CONTEXT, real.context.unwrap_or(1) as f64).round() as usize;
        let steps = between(first_steps as f64, real.steps as f64);
        let rounds = (steps / longest_round as f64).round().max(1.0) as u64;
        let batches = batches.map(|batch| batch as usize).collect();
        Rung { width, layers, vocab, params, context, batches, steps: rounds * longest_round }
    };
    let is_wanted = |(at, rung): &(usize, Rung)| {
        *at < LEAST_RUNGS || rung.params as f64 <= LARGEST_SHARE * real.params as f64
    };
    SHAPES.into_iter().map(rung).enumerate().take_while(is_wanted).map(|(_, rung)| rung).collect()
}

impl Rung {
    /// Those of all nodes in so many steps.
    pub(super) fn tokens_in(&self, steps: u64) -> f64 {
        steps as f64 * (self.context * self.batches.iter().sum::<usize>()) as f64
    }

    /// Those of a whole run.
    pub(super) fn tokens(&self) -> f64 {
        self.tokens_in(self.steps)
    }

    /// The arithmetic of one token, forwards and backwards.
    pub(super) fn operations_per_token(&self) -> f64 {
        (6 * self.params + 12 * self.layers * self.width * self.context) as f64
    }

    /// Its nodes, model and batches.
    pub(super) fn settings(&self) -> Table {
        let head_width = match self.width {
            ..32 => self.width,
            32..96 => 16,
            96..256 => 32,
            _ => 64,
        };
        let sizes = [
            ("nodes", self.batches.len()),
            ("model.layers", self.layers),
            ("model.heads", self.width / head_width),
            ("model.width", self.width),
            ("model.mlp_width", 3 * self.width),
            ("model.context", self.context),
            ("data.batch_size", self.batches[0]),
        ];
        let mut settings = Table::new();
        set(&mut settings, "model.kind", "llama");
        // With tied ones, a narrow model sticks at the letters' frequencies for a random number of steps.
        set(&mut settings, "model.tie_embeddings", false);
        sizes.into_iter().for_each(|(key, size)| set(&mut settings, key, size as i64));
        if self.batches.iter().any(|&batch| batch != self.batches[0]) {
            let batches = self.batches.iter().map(|&batch| batch as i64);
            set(&mut settings, "data.batch_size", Vec::from_iter(batches));
        }
        settings
    }
}
