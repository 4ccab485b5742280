//! The forward and backward pass of every node.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_base::{Error, Key, Result};
use manynode_kernels::layers::Parameters;
use manynode_kernels::{Block, Porter, Precision, Rows, Storage, device};

use super::evaluate::scalar;
use super::global_rng;
use super::grouping::Grouping;
use crate::data::Sampler;
use crate::model::precision::Precisions;
use crate::model::{Blueprint, Foreign, ForeignPass, Statistics};
use crate::trainer::SharedData;
use crate::{Arrangement, Fleet, Model, Pass};

/// Computes the nodes' gradients, a group of nodes in each pass.
pub(super) struct Workers<M: Model> {
    pub(super) blueprint: Blueprint<M>,
    /// One for all nodes, or one for each.
    data: Vec<SharedData<M::Batch>>,
    pub(super) sampler: Sampler,
    pub(super) device: Device,
    key: Key,
    pub(super) grouping: Grouping,
    pub(super) arrangement: Arrangement,
    /// Copies groups to the device and back while another works.
    pub(super) porter: Option<Porter>,
    precisions: Precisions,
    pub(super) uses_global_rng: bool,
    /// Batches that were made during the step before, on the guess that the same nodes step again.
    ahead: Mutex<HashMap<Turn, Batches<M::Batch>>>,
    _releases_memory: ReleasesMemory,
}

/// The next run counts on the memory that these passes had.
struct ReleasesMemory;

impl Drop for ReleasesMemory {
    fn drop(&mut self) {
        device::release_host_memory();
    }
}

/// What a group of nodes trains on in one step.
struct Batches<Batch> {
    /// The micro-batches, each with the share that it has in each node's loss.
    parts: Vec<(Batch, Vec<f32>)>,
    /// The terms of each node's loss.
    terms: Vec<usize>,
}

/// Some consecutive nodes, and the number of the step that each is to take.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Turn {
    first_node: usize,
    steps: Vec<u64>,
}

impl Turn {
    fn nodes(&self) -> impl Iterator<Item = (usize, u64)> {
        (self.first_node..).zip(self.steps.iter().copied())
    }
}

/// What all passes of a step read.
struct StepInputs<'a> {
    params: &'a Rows,
    buffers: &'a Rows,
    loss_scale: Option<Tensor<1>>,
}

/// What a group's passes leave besides their gradients.
struct Leftovers {
    first_row: usize,
    losses: Tensor<1>,
    terms: Vec<usize>,
    buffers: Vec<Tensor<2>>,
}

impl<M: Model> Workers<M> {
    pub(super) fn new(
        blueprint: Blueprint<M>,
        data: Vec<SharedData<M::Batch>>,
        sampler: Sampler,
        grouping: Grouping,
        arrangement: Arrangement,
        precision: Precision,
        fleet: &Fleet,
    ) -> Result<Self> {
        let device = fleet.params.device().clone();
        let key = fleet.key.with("passes");
        let overlaps_copies = arrangement.overflow.iter().any(|it| it.overlaps_copies);
        let porter = overlaps_copies.then(|| Porter::new(&device)).transpose()?;
        let mut workers = Self {
            precisions: Precisions { products: precision, stored: blueprint.precision },
            blueprint,
            data,
            sampler,
            device,
            key,
            grouping,
            porter,
            arrangement,
            uses_global_rng: false,
            ahead: Mutex::default(),
            _releases_memory: ReleasesMemory,
        };
        workers.uses_global_rng =
            global_rng::is_used_by(&workers.device, || workers.rehearse(fleet))?;
        Ok(workers)
    }

    /// Runs node 0's first micro-batch and throws the result away.
    fn rehearse(&self, fleet: &Fleet) -> Result<()> {
        let turn = Turn { first_node: 0, steps: vec![1] };
        let fetched = fleet.params.waiting().map(|_| fleet.params.fetch(0..1)).transpose()?;
        let params = fetched.as_ref().unwrap_or(&fleet.params);
        let inputs = StepInputs { params, buffers: &fleet.buffers, loss_scale: None };
        let rehearsal = |block: &Block| {
            let (batch, terms) = self.batch(&turn, 0);
            let batches = Batches { parts: vec![(batch, vec![1.0])], terms };
            self.run_group(block, &turn, &inputs, batches)
        };
        let mut gradients = params.zeros_like(1)?;
        Block::fill_each(&mut gradients, std::slice::from_ref(&(0..1)), false, rehearsal).map(drop)
    }

    /// Fills the gradients and losses of those of `nodes` that `fleet` holds, and updates their buffers. The
    /// nodes are in rising order, and their rows on the device.
    pub(super) fn compute_gradients(&self, fleet: &mut Fleet, nodes: &[usize]) -> Result<()> {
        let rows = fleet.rows_of(nodes);
        let first_node = fleet.local_nodes().start;
        let Fleet { params, gradients, buffers, losses, guard, roster, terms, .. } = fleet;
        let step_at = |node: usize| {
            let status = &roster.nodes[node];
            self.sampler.step_at(node, status.steps, status.round_steps)
        };
        let batch_len = |row: usize| self.batch_len(first_node + row, step_at(first_node + row));
        let runs = rows
            .chunk_by(|&row, &next| row + 1 == next && batch_len(row) == batch_len(next))
            .flat_map(|run| run.chunks(self.grouping.group_size));
        let groups: Vec<_> = runs.map(|run| run[0]..run[0] + run.len()).collect();
        let turn = |group: Range<usize>, later: u64| Turn {
            first_node: first_node + group.start,
            steps: group.map(|row| step_at(first_node + row) + later).collect(),
        };
        let inputs = StepInputs { params, buffers, loss_scale: guard.loss_scale() };
        let ahead = || self.ahead.lock().unwrap_or_else(PoisonError::into_inner);
        let run_group = |block: &Block| {
            let turn = turn(block.rows(), 0);
            let made = ahead().remove(&turn);
            let batches = made.unwrap_or_else(|| self.batches(&turn));
            if self.uses_global_rng {
                self.device.seed(self.key_of(turn.first_node, turn.steps[0]).bits());
            }
            self.run_group(block, &turn, &inputs, batches)
        };
        let mut run_all = || Block::fill_each(gradients, &groups, !self.uses_global_rng, run_group);

        let mut next = HashMap::new();
        let results = rayon::in_place_scope(|scope| {
            if self.makes_batches_ahead() {
                let turns = groups.iter().map(|group| turn(group.clone(), 1));
                scope.spawn(|_| next.extend(turns.map(|turn| (turn.clone(), self.batches(&turn)))));
            }
            if self.uses_global_rng {
                global_rng::exclusively(&self.device, run_all)
            } else {
                run_all()
            }
        })?;
        *ahead() = next;

        for Leftovers { first_row, losses: values, terms: counts, buffers: statistics } in results {
            terms[first_node + first_row..][..counts.len()].copy_from_slice(&counts);
            losses.assign(first_row, 0, values.unsqueeze_dim(1))?;
            for (span, values) in self.blueprint.buffers.spans().iter().zip(statistics) {
                buffers.assign(first_row, span.columns.start, values)?;
            }
        }
        Ok(())
    }

    /// Counts the terms of the losses that `nodes` have in the turn at hand.
    pub(super) fn count_terms_of(&self, fleet: &mut Fleet, nodes: impl Iterator<Item = usize>) {
        for node in nodes {
            let status = &fleet.roster.nodes[node];
            let step = self.sampler.step_at(node, status.steps, status.round_steps);
            fleet.terms[node] = self.terms_of(node, step);
        }
    }

    /// On the CPU every core is busy already, and a batch is best made where it is used. Under a cohort,
    /// the next step may be another client's.
    fn makes_batches_ahead(&self) -> bool {
        !device::is_cpu(&self.device)
            && self.sampler.seats.is_none()
            && !self.data.iter().all(|data| data.is_on_device())
    }

    fn data_of(&self, node: usize) -> &SharedData<M::Batch> {
        &self.data[self.sampler.client_at(node) % self.data.len()]
    }

    fn key_of(&self, node: usize, step: u64) -> Key {
        self.key.at(self.sampler.client_at(node) as u64).at(step)
    }

    fn batch_len(&self, node: usize, step: u64) -> usize {
        let places = self.sampler.batch_at(node, step);
        (places.end - places.start) as usize
    }

    /// The parts of a turn's batches, which are equally long. A client's short batch has fewer.
    fn micro_batches(&self, turn: &Turn) -> usize {
        self.batch_len(turn.first_node, turn.steps[0]).div_ceil(self.grouping.micro_batch_size)
    }

    fn terms_of(&self, node: usize, step: u64) -> usize {
        let turn = Turn { first_node: node, steps: vec![step] };
        let data = self.data_of(node);
        (0..self.micro_batches(&turn)).map(|part| data.terms(&self.examples(&turn, part))).sum()
    }

    fn batches(&self, turn: &Turn) -> Batches<M::Batch> {
        let micro_batches = self.micro_batches(turn);
        if micro_batches == 1 {
            let (batch, terms) = self.batch(turn, 0);
            return Batches { parts: vec![(batch, vec![1.0; turn.steps.len()])], terms };
        }
        let parts: Vec<_> = (0..micro_batches).map(|part| self.batch(turn, part)).collect();
        let total =
            |node| parts.iter().map(|(_, terms): &(_, Vec<usize>)| terms[node]).sum::<usize>();
        let totals: Vec<_> = (0..turn.steps.len()).map(total).collect();
        let shares = |terms: Vec<usize>| {
            terms.iter().zip(&totals).map(|(&it, &total)| it as f32 / total.max(1) as f32).collect()
        };
        let parts = parts.into_iter().map(|(batch, terms)| (batch, shares(terms))).collect();
        Batches { parts, terms: totals }
    }

    /// One micro-batch of each node, and the terms of each node's loss.
    fn batch(&self, turn: &Turn, part: usize) -> (M::Batch, Vec<usize>) {
        let data = self.data_of(turn.first_node);
        let examples = self.examples(turn, part);
        let terms = examples
            .chunks(examples.len() / turn.steps.len())
            .map(|part| data.terms(part))
            .collect();
        (data.batch(&examples, &self.device.clone().autodiff()), terms)
    }

    /// Those of one micro-batch, node after node.
    fn examples(&self, turn: &Turn, part: usize) -> Vec<usize> {
        let size = self.grouping.micro_batch_size;
        let mut examples = Vec::with_capacity(turn.steps.len() * size);
        for (node, step) in turn.nodes() {
            let batch = self.sampler.batch_at(node, step);
            let start = batch.start + (part * size) as u64;
            self.sampler.draw(node, start, size.min((batch.end - start) as usize), &mut examples);
        }
        examples
    }

    fn run_group(
        &self,
        block: &Block,
        turn: &Turn,
        inputs: &StepInputs,
        batches: Batches<M::Batch>,
    ) -> Result<Leftovers> {
        if let Some(model) = self.blueprint.module().foreign() {
            return self.run_foreign(model, block, turn, inputs, batches);
        }
        let StepInputs { params, buffers, loss_scale } = inputs;
        let rows = block.rows();
        // The stacked form takes its weights from the pass. Only a replica needs tensors for them.
        let views = if self.grouping.is_stacked {
            Vec::new()
        } else {
            self.blueprint.params.views(params, rows.clone())?
        };
        let mut statistics = self.blueprint.buffers.views(buffers, rows.clone())?;
        let mut parts = Vec::new();
        for (index, (batch, shares)) in batches.parts.into_iter().enumerate() {
            let leaves: Vec<_> =
                views.iter().map(|view| view.clone().autodiff().require_grad()).collect();
            let keys = turn.nodes().map(|(node, step)| self.key_of(node, step).at(index as u64));
            let weights: Vec<_> =
                leaves.iter().map(|leaf| self.blueprint.precision.cast(leaf.clone())).collect();
            let pass = |statistics| self.pass(params, block, statistics, keys.collect());
            let losses = self.forward(batch, pass, &weights, &mut statistics)?;
            let losses = weigh(Precision::F32.cast(losses), shares);
            let mut gradients = match loss_scale {
                Some(scale) => (losses.clone() * scale.clone()).backward(),
                None => losses.backward(),
            };
            for (span, leaf) in self.blueprint.params.spans().iter().zip(&leaves) {
                if let Some(gradient) = leaf.grad_remove(&mut gradients) {
                    block.add(span.columns.start, gradient);
                }
            }
            parts.push(losses.without_autodiff());
        }
        let losses = parts.into_iter().reduce(|sum, part| sum + part).expect("a batch has a part");
        Ok(Leftovers { first_row: rows.start, losses, terms: batches.terms, buffers: statistics })
    }

    /// The passes of one node through a model that takes its own gradient.
    fn run_foreign(
        &self,
        model: &dyn Foreign<M::Batch>,
        block: &Block,
        turn: &Turn,
        inputs: &StepInputs,
        batches: Batches<M::Batch>,
    ) -> Result<Leftovers> {
        let rows = block.rows();
        let loss_scale = inputs.loss_scale.clone().map_or(Ok(1.0), scalar)? as f32;
        let mut statistics = self.blueprint.buffers.views(inputs.buffers, rows.clone())?;
        let mut loss = 0.0;
        for (index, (batch, shares)) in batches.parts.into_iter().enumerate() {
            let pass = ForeignPass {
                layout: &self.blueprint.params,
                weights: inputs.params,
                gradients: block,
                scale: shares[0] * loss_scale,
                statistics_layout: &self.blueprint.buffers,
                statistics: &mut statistics,
                key: self.key_of(turn.first_node, turn.steps[0]).at(index as u64),
                precision: self.precisions.products,
                nodes: self.sampler.population.nodes(),
            };
            loss += shares[0] * model.train(batch, pass)?;
        }
        let losses = Tensor::from_data([loss], (&self.device, DType::F32));
        Ok(Leftovers { first_row: rows.start, losses, terms: batches.terms, buffers: statistics })
    }

    fn pass(&self, params: &Rows, block: &Block, statistics: Statistics, keys: Vec<Key>) -> Pass {
        let Blueprint { params: layout, is_reparameterised, .. } = &self.blueprint;
        // A reparameterised tensor is not the values in its span; only its module can compute it.
        let parameters = (!is_reparameterised).then(|| Parameters::new(params, block));
        Pass::training(
            layout.clone(),
            parameters,
            statistics,
            keys,
            self.precisions,
            self.grouping.recomputes,
        )
    }

    /// Each node's loss. Running statistics are updated in `statistics`.
    fn forward(
        &self,
        batch: M::Batch,
        pass_with: impl FnOnce(Statistics) -> Pass,
        leaves: &[Tensor<2>],
        statistics: &mut Vec<Tensor<2>>,
    ) -> Result<Tensor<1>> {
        let pass;
        let losses;
        if self.grouping.is_stacked {
            let of_nodes =
                Statistics::new(self.blueprint.buffers.clone(), std::mem::take(statistics));
            pass = pass_with(of_nodes.clone());
            losses = self.blueprint.module().loss(batch, &pass);
            *statistics = of_nodes.into_values();
        } else {
            let replica = self.blueprint.for_training(leaves, statistics);
            pass = pass_with(Statistics::default());
            losses = replica.loss(batch, &pass);
            *statistics = self.blueprint.buffers_of(&replica);
        }
        let [got] = losses.dims();
        let nodes = pass.nodes();
        let broken = match pass.unused_weight() {
            Some(name) if self.grouping.is_stacked => {
                format!("offers the stacked form, but did not take `{name}` from `Pass::weight`")
            }
            _ if got != nodes => format!("returned {got} losses for {nodes} nodes"),
            _ if !losses.is_tracked() => {
                "returned a loss that no trainable parameter affects".into()
            }
            _ => return Ok(losses),
        };
        Err(Error::Contract(format!("the model {broken}")))
    }
}

/// Each node's loss times its share. Shares are mostly equal, and then need no upload.
fn weigh(losses: Tensor<1>, shares: Vec<f32>) -> Tensor<1> {
    if shares.iter().all(|&share| share == 1.0) {
        losses
    } else if shares.iter().all(|&share| share == shares[0]) {
        losses * shares[0]
    } else {
        let shares = TensorData::new(shares, losses.dims());
        let device = losses.device().without_autodiff();
        losses * Tensor::from_data(shares, (&device, DType::F32))
    }
}
