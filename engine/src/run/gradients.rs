//! The forward and backward pass of every node.

use std::ops::Range;
use std::sync::Mutex;

use burn::tensor::{Device, Tensor, TensorData};
use manynode_kernels::Block;

use super::global_rng;
use super::plan::Plan;
use crate::data::Sampler;
use crate::layers::Weight;
use crate::model::Blueprint;
use crate::trainer::SharedData;
use crate::{Error, Fleet, Key, Model, Pass, Precision, Result, Rows, device};

/// Computes the nodes' gradients, a group of nodes in each pass.
pub(super) struct Workers<M: Model> {
    pub(super) blueprint: Blueprint<M>,
    /// One for all nodes, or one for each.
    data: Vec<SharedData<M::Batch>>,
    sampler: Sampler,
    pub(super) device: Device,
    key: Key,
    nodes: usize,
    pub(super) plan: Plan,
    pub(super) uses_global_rng: bool,
    /// The batches of each group for the given step, made during the step before.
    ahead: Option<(u64, Vec<Slot<M::Batch>>)>,
}

/// A group's micro-batches, each with the share that it has in each node's loss.
type Batches<Batch> = Vec<(Batch, Vec<f32>)>;
/// Batches that wait for the one pass that takes them.
type Slot<Batch> = Mutex<Option<Batches<Batch>>>;

/// What all passes of a step read.
struct StepInputs<'a> {
    params: &'a Rows,
    buffers: &'a Rows,
    step: u64,
    loss_scale: Option<Tensor<1>>,
}

/// What a group's passes leave besides their gradients.
struct Leftovers {
    first_row: usize,
    losses: Tensor<1>,
    buffers: Vec<Tensor<2>>,
}

impl<M: Model> Workers<M> {
    pub(super) fn new(
        blueprint: Blueprint<M>,
        data: Vec<SharedData<M::Batch>>,
        sampler: Sampler,
        plan: Plan,
        fleet: &Fleet,
    ) -> Result<Self> {
        let (device, key, nodes) =
            (fleet.params.device().clone(), fleet.key.with("passes"), fleet.nodes());
        let mut workers = Self {
            blueprint,
            data,
            sampler,
            device,
            key,
            nodes,
            plan,
            uses_global_rng: false,
            ahead: None,
        };
        workers.uses_global_rng =
            global_rng::is_used_by(&workers.device, || workers.rehearse(fleet))?;
        Ok(workers)
    }

    /// Runs node 0's first micro-batch and throws the result away.
    fn rehearse(&self, fleet: &Fleet) -> Result<()> {
        let rehearsal = |block: &Block| {
            let batches = vec![(self.batch(0..1, 0).0, vec![1.0])];
            self.run_group(
                block,
                &StepInputs {
                    params: &fleet.params,
                    buffers: &fleet.buffers,
                    step: 1,
                    loss_scale: None,
                },
                batches,
            )
            .map(drop)
        };
        fleet.params.zeros_like(1)?.fill_blocks(1, false, rehearsal).map(drop)
    }

    /// Fills the fleet's gradients and losses for its current step, and updates its buffers.
    pub(super) fn compute_gradients(&mut self, fleet: &mut Fleet) -> Result<()> {
        let Fleet { params, gradients, buffers, losses, step, guard, .. } = fleet;
        let step = *step;
        let ahead = self.ahead.take().filter(|(made_for, _)| *made_for == step).map(|it| it.1);
        let (this, inputs) =
            (&*self, StepInputs { params, buffers, step, loss_scale: guard.loss_scale() });
        let run_group = |block: &Block| {
            let made = ahead
                .as_ref()
                .and_then(|it| it[block.rows().start / this.plan.group_size].lock().ok()?.take());
            let batches = made.unwrap_or_else(|| this.batches(block.rows(), step));
            if this.uses_global_rng {
                this.device.seed(this.key.at(block.rows().start as u64).at(step).bits());
            }
            this.run_group(block, &inputs, batches)
        };
        let mut run_all =
            || gradients.fill_blocks(this.plan.group_size, !this.uses_global_rng, run_group);

        let mut next = None;
        let results = rayon::in_place_scope(|scope| {
            // On the CPU every core is busy already, and a batch is best made where it is used.
            if !device::is_cpu(&this.device) && !this.data.iter().all(|data| data.is_on_device()) {
                scope.spawn(|_| next = Some((step + 1, this.all_batches(step + 1))));
            }
            if this.uses_global_rng {
                global_rng::exclusively(&this.device, run_all)
            } else {
                run_all()
            }
        })?;
        self.ahead = next;

        for Leftovers { first_row, losses: values, buffers: statistics } in results {
            losses.assign(first_row, 0, values.unsqueeze_dim(1))?;
            for (span, values) in self.blueprint.buffers.spans().iter().zip(statistics) {
                buffers.assign(first_row, span.columns.start, values)?;
            }
        }
        Ok(())
    }

    fn all_batches(&self, step: u64) -> Vec<Slot<M::Batch>> {
        let group = |first| self.batches(first..self.nodes.min(first + self.plan.group_size), step);
        (0..self.nodes)
            .step_by(self.plan.group_size)
            .map(|first| Mutex::new(Some(group(first))))
            .collect()
    }

    fn batches(&self, nodes: Range<usize>, step: u64) -> Batches<M::Batch> {
        let batch_size = (self.plan.micro_batches * self.plan.micro_batch_size) as u64;
        let first = (step - 1) * batch_size;
        let starts = (first..first + batch_size).step_by(self.plan.micro_batch_size);
        let parts: Vec<_> = starts.map(|start| self.batch(nodes.clone(), start)).collect();
        let total =
            |node| parts.iter().map(|(_, terms): &(_, Vec<usize>)| terms[node]).sum::<usize>();
        let totals: Vec<_> = (0..nodes.len()).map(|node| total(node).max(1) as f32).collect();
        let shares = |terms: Vec<usize>| {
            terms.iter().zip(&totals).map(|(&it, total)| it as f32 / total).collect()
        };
        parts.into_iter().map(|(batch, terms)| (batch, shares(terms))).collect()
    }

    /// One micro-batch of each node's stream from `start` on, and the terms of each node's loss.
    fn batch(&self, nodes: Range<usize>, start: u64) -> (M::Batch, Vec<usize>) {
        let data = &self.data[nodes.start % self.data.len()];
        let mut examples = Vec::with_capacity(nodes.len() * self.plan.micro_batch_size);
        for node in nodes {
            self.sampler.draw(node, start, self.plan.micro_batch_size, &mut examples);
        }
        let terms =
            examples.chunks(self.plan.micro_batch_size).map(|part| data.terms(part)).collect();
        (data.batch(&examples, &self.device.clone().autodiff()), terms)
    }

    fn run_group(
        &self,
        block: &Block,
        inputs: &StepInputs,
        batches: Batches<M::Batch>,
    ) -> Result<Leftovers> {
        let StepInputs { params, buffers, step, loss_scale } = inputs;
        let (rows, is_whole) = (block.rows(), batches.len() == 1);
        let views = self.blueprint.param_views(params, rows.clone())?;
        let mut statistics = self.blueprint.buffer_views(buffers, rows.clone())?;
        let mut parts = Vec::new();
        for (index, (batch, shares)) in batches.into_iter().enumerate() {
            let leaves: Vec<_> =
                views.iter().map(|view| view.clone().autodiff().require_grad()).collect();
            let keys = rows.clone().map(|node| self.key.at(node as u64).at(*step).at(index as u64));
            let weights: Vec<_> =
                leaves.iter().map(|leaf| self.blueprint.precision.cast(leaf.clone())).collect();
            let pass = self.pass(block, &weights, keys.collect());
            let mut losses =
                Precision::F32.cast(self.forward(batch, &pass, &weights, &mut statistics)?);
            if !is_whole {
                let shares = TensorData::new(shares, [rows.len()]);
                losses = losses.clone() * Tensor::from_data(shares, (&self.device, losses.dtype()));
            }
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
        Ok(Leftovers { first_row: rows.start, losses, buffers: statistics })
    }

    fn pass(&self, block: &Block, leaves: &[Tensor<2>], keys: Vec<Key>) -> Pass {
        let layout = &self.blueprint.params;
        // A reparameterised tensor is not the values in its span; only its module can compute it.
        let spans =
            layout.spans().iter().zip(leaves).filter(|_| !self.blueprint.is_reparameterised);
        let weights = spans.map(|(span, leaf)| {
            Weight::of_nodes(leaf.clone(), &span.dims, Some((block.clone(), span.columns.start)))
        });
        Pass::training(layout.clone(), weights.collect(), keys, self.blueprint.precision)
    }

    /// Each node's loss. Running statistics are updated in `statistics`.
    fn forward(
        &self,
        batch: M::Batch,
        pass: &Pass,
        leaves: &[Tensor<2>],
        statistics: &mut Vec<Tensor<2>>,
    ) -> Result<Tensor<1>> {
        let losses = if self.plan.is_stacked {
            self.blueprint.module().loss(batch, pass)
        } else {
            let replica = self.blueprint.for_training(leaves, statistics);
            let losses = replica.loss(batch, pass);
            *statistics = self.blueprint.buffers_of(&replica);
            losses
        };
        let ([got], nodes) = (losses.dims(), pass.nodes());
        let broken = match pass.unused_weight() {
            Some(name) if self.plan.is_stacked => {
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
