//! The step of the nodes' own optimizer, wherever its state is kept.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Tensor};
use manynode_base::{Error, Result, require};
use manynode_cluster::Cluster;
use manynode_comm::{Collectives, Exchange, Shares, State};
use manynode_kernels::{Guard, RowStep, Rows, device};

use crate::optimizer::plan_state;
use crate::{Fleet, Layout, Moment, Optimizer, Order, Span, Update};

/// The scope of the inner optimizer's state.
pub(crate) const INNER: &str = "inner";
pub(super) const OF_SERVER: &str = "inner.server";

/// Where the inner optimizer's state is kept. The update is the same in each case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// Each node has all of it, on its device.
    #[default]
    Device,
    /// Each node has all of it in host memory, where the step is then taken.
    Host,
    /// Each node has an equal share: gradients are reduce-scattered, each node steps its share of the
    /// weights, and those are all-gathered. It needs a strategy in which all step with one gradient.
    Sharded,
}

manynode_base::choices!(Placement { "device" => Device, "host" => Host, "sharded" => Sharded });

impl Placement {
    pub(crate) fn check(self, steps_with_mean: bool, cluster: &Cluster) -> Result<()> {
        if self != Self::Sharded {
            return Ok(());
        }
        let problem =
            "can be \"sharded\" only if all nodes step with the mean gradient, as under `ddp`";
        if steps_with_mean {
            cluster.require_steady("sharded optimizer state")
        } else {
            Err(Error::setting("optimizer.state", problem))
        }
    }
}

/// The optimizers of a fleet.
#[derive(Clone)]
pub(crate) struct Inner {
    pub(crate) optimizer: Arc<dyn Optimizer>,
    pub(crate) placement: Placement,
    pub(crate) clip_norm: Option<f32>,
    /// Empty if `optimizer` takes whole rows.
    parts: Vec<Part>,
}

/// A run of columns with one optimizer, which holds either matrices or vectors.
#[derive(Clone)]
struct Part {
    columns: Range<usize>,
    optimizer: Arc<dyn Optimizer>,
    is_matrix: bool,
}

/// What a step is the same in for all parts.
#[derive(Clone, Copy)]
struct StepContext<'a> {
    scope: &'a str,
    lr_factor: f64,
    /// For each row, the number of its step, if it takes one.
    counts: &'a [Option<u64>],
    guard: Option<&'a Guard>,
}

impl Inner {
    /// `special` has the optimizers of the submodules with those names.
    pub(crate) fn new(
        optimizer: Arc<dyn Optimizer>,
        special: &[(String, Arc<dyn Optimizer>)],
        placement: Placement,
        clip_norm: Option<f64>,
        layout: &Layout,
    ) -> Result<Self> {
        let holds = |module: &str, span: &Span| {
            span.name
                .strip_prefix(module)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        for (module, optimizer) in special {
            optimizer.check(&format!("optimizer.{module}"))?;
            require(
                layout.spans().iter().any(|span| holds(module, span)),
                "optimizer",
                "for a part of the model",
                format!("for `{module}`"),
            )?;
        }
        let kind = |span: &Span| {
            (special.iter().rposition(|(module, _)| holds(module, span)), span.dims.len() >= 2)
        };
        let part = |spans: &[Span]| Part {
            columns: spans[0].columns.start..spans[spans.len() - 1].columns.end,
            optimizer: kind(&spans[0]).0.map_or(&optimizer, |at| &special[at].1).clone(),
            is_matrix: kind(&spans[0]).1,
        };
        let is_split = placement == Placement::Sharded || !special.is_empty();
        let parts: Vec<_> = layout
            .spans()
            .chunk_by(|a, b| kind(a) == kind(b))
            .filter(|_| is_split)
            .map(part)
            .collect();
        let allowed = "SGD, Adam, AdamW, RMSprop or Adagrad when its state is sharded or parts of the model have their own";
        require(
            parts.iter().all(|part| part.optimizer.is_fused()),
            "optimizer",
            allowed,
            "one that needs whole tensors",
        )?;
        Ok(Self { optimizer, placement, clip_norm: clip_norm.map(|norm| norm as f32), parts })
    }

    /// A buffer on the device that holds the state, if that is not the one of `params`.
    pub(crate) fn host(&self, params: &Rows) -> Result<Option<Rows>> {
        let is_elsewhere = self.placement == Placement::Host && !device::is_cpu(params.device());
        Ok(is_elsewhere.then(|| Rows::zeros(1, 1, &Device::flex())).transpose()?)
    }

    /// If the nodes' rows of the state with this name are shards, the columns that they have together.
    pub(crate) fn sharded_columns(&self, name: &str) -> Option<usize> {
        let index = name.strip_prefix(INNER)?.split('.').nth(1)?.parse::<usize>().ok()?;
        let part = self.parts.get(index).filter(|_| self.placement == Placement::Sharded)?;
        Some(part.columns.len())
    }

    /// Where each part's shard lies in a node's share of the weights.
    fn shard_places(&self, nodes: usize) -> Vec<Range<usize>> {
        let mut end = 0;
        let place = |part: &Part| {
            let start = end;
            end += part.columns.len().div_ceil(nodes);
            start..end
        };
        self.parts.iter().map(place).collect()
    }

    /// The columns of each node's shard of each part.
    fn shares(&self, nodes: usize) -> Shares {
        let of_part = |part: &Part| {
            let Range { start, end } = part.columns;
            let width = part.columns.len().div_ceil(nodes);
            let edge = move |node: usize| end.min(start + node * width);
            (0..nodes).map(move |node| (node, edge(node)..edge(node + 1)))
        };
        self.parts.iter().flat_map(of_part).collect()
    }

    fn update(
        &self,
        params: &mut Rows,
        gradients: &Rows,
        state: &mut State,
        layout: &Layout,
        context: StepContext,
    ) -> Result<()> {
        let Some(host) = self.host(params)? else {
            return self.update_in_place(params, gradients, state, layout, context);
        };
        let mut on_host = params.beside(&host)?;
        self.update_in_place(&mut on_host, &gradients.beside(&host)?, state, layout, context)?;
        Ok(params.write(&on_host.to_vec()?)?)
    }

    fn update_in_place(
        &self,
        params: &mut Rows,
        gradients: &Rows,
        state: &mut State,
        layout: &Layout,
        context: StepContext,
    ) -> Result<()> {
        if self.parts.is_empty() {
            return context.apply(
                &*self.optimizer,
                Update::new(params, gradients, state.scope(context.scope), 0.0, 1).of_model(layout),
            );
        }
        for (index, part) in self.parts.iter().enumerate() {
            let mut weights = params.columns(part.columns.clone())?;
            part.update(
                index,
                &mut weights,
                &gradients.columns(part.columns.clone())?,
                state,
                context,
            )?;
            params.set_columns(part.columns.start, &weights)?;
        }
        Ok(())
    }
}

impl Part {
    fn update(
        &self,
        index: usize,
        weights: &mut Rows,
        gradients: &Rows,
        state: &mut State,
        context: StepContext,
    ) -> Result<()> {
        let scope = format!("{}.{index}", context.scope);
        let mut update = Update::new(weights, gradients, state.scope(&scope), 0.0, 1);
        update.matrix_columns *= usize::from(self.is_matrix);
        context.apply(&*self.optimizer, update)
    }

    /// Cuts this part of the first row into a shard for each node, and keeps those of `local`.
    fn shards(&self, rows: &Rows, nodes: usize, local: Range<usize>) -> Result<Rows> {
        let width = self.columns.len().div_ceil(nodes);
        let padded = Tensor::zeros([1, nodes * width], rows.device())
            .slice_assign([0..1, 0..self.columns.len()], rows.view(0..1, self.columns.clone())?);
        let mut shards = rows.zeros_shaped(local.len(), width)?;
        Ok(shards
            .assign(0, 0, padded.reshape([nodes, width]).narrow(0, local.start, local.len()))
            .map(|()| shards)?)
    }
}

impl StepContext<'_> {
    fn apply(self, optimizer: &dyn Optimizer, update: Update) -> Result<()> {
        let lr = optimizer.learning_rate() * self.lr_factor;
        let rows: Vec<_> =
            self.counts.iter().map(|count| count.map(|count| RowStep { lr, count })).collect();
        let count = self.counts.iter().flatten().copied().max().unwrap_or(1);
        optimizer.update(Update {
            lr,
            count,
            lr_factor: self.lr_factor,
            guard: self.guard,
            rows: Some(&rows),
            ..update
        })
    }
}

impl Fleet {
    /// Clips each node's gradient in place, if the run clips, for a strategy that owns its update.
    pub fn clip_gradients(&mut self) -> Result<()> {
        let clip_norm = self.inner.clip_norm.filter(|_| self.gradients.has_values());
        let Some(max_norm) = clip_norm else { return Ok(()) };
        self.guard.clip(&self.gradients, max_norm)?;
        Ok(self.guard.apply_factors(&mut self.gradients)?)
    }

    /// Clips each working node's gradient, if the run clips, and takes a step of the inner optimizer.
    pub fn local_step(&mut self) -> Result<()> {
        if self.inner.placement == Placement::Sharded {
            return Err(Error::Contract(
                "with sharded optimizer state, a strategy must step through `step_with_mean`"
                    .into(),
            ));
        }
        if !self.params.has_values() {
            return plan_state(
                &*self.inner.optimizer,
                &self.params,
                self.state.scope(INNER),
                Some(&self.layout),
            );
        }
        if !self.inner.optimizer.is_fused() || self.inner.host(&self.params)?.is_some() {
            return self.unguarded_step();
        }
        let counts = self.guarded_counts()?;
        let context = StepContext {
            scope: INNER,
            lr_factor: self.lr_factor,
            counts: &counts,
            guard: Some(&self.guard),
        };
        self.inner.update(&mut self.params, &self.gradients, &mut self.state, &self.layout, context)
    }

    /// Reduces the gradients and running statistics of all nodes, and lets each take a step with the
    /// result. A strategy that does only this says so in [`crate::Strategy::steps_with_mean`].
    pub fn step_with_mean(
        &mut self,
        network: &mut dyn Collectives,
        exchange: &Exchange,
    ) -> Result<()> {
        let is_sharded = self.inner.placement == Placement::Sharded;
        let is_scattered = is_sharded && exchange.is_all_reduce();
        // In one process, a reduce-scatter leaves the whole mean in every row.
        let is_partial = is_scattered && self.local_nodes().len() < self.nodes();
        let mut of_gradients = exchange.clone();
        of_gradients.has_gradients = true;
        if is_scattered {
            of_gradients.shares = is_partial.then(|| self.inner.shares(self.nodes()));
            network.reduce_scatter(&mut self.gradients, &of_gradients)?
        } else {
            network.all_reduce(&mut self.gradients, &of_gradients)?
        }
        self.average_buffers(network, exchange)?;
        if exchange.reaches_all() {
            self.note_equal_weights();
        }
        if let Some(turn) = self.backlog.last_mut().filter(|_| self.order == Order::OneReplica) {
            // The gradients have no values yet, so the exchange has only been charged.
            turn.mean = Some(of_gradients);
            return Ok(());
        }
        if is_sharded { self.sharded_step(network, is_partial) } else { self.local_step() }
    }

    /// For a strategy that takes only the learning rate from the inner optimizer: refuses settings that
    /// would then have no effect.
    pub fn refuse_optimizer_settings(&self, strategy: &str) -> Result<()> {
        let is_plain = self.inner.placement == Placement::Device && self.inner.parts.is_empty();
        let problem = format!(
            "can have no `state` and no parts of its own under {strategy}, which owns its update"
        );
        if is_plain { Ok(()) } else { Err(Error::setting("optimizer", problem)) }
    }

    /// A moment of the nodes' own optimizer, such as Adam's first, for a strategy that averages it. It is
    /// an error if that optimizer has no such moment, or does not keep it in whole rows on the device.
    pub fn moment(&mut self, moment: Moment) -> Result<&mut Rows> {
        let is_whole = self.inner.placement == Placement::Device && self.inner.parts.is_empty();
        if !is_whole {
            let problem = "can have no `state` and no parts of its own under a strategy that uses its moments";
            return Err(Error::setting("optimizer", problem));
        }
        if !self.inner.optimizer.moments().contains(&moment) {
            let problem = format!("must keep the moment `{moment:?}`, which the strategy uses");
            return Err(Error::setting("optimizer", problem));
        }
        // Before the first step it does not exist yet, and starts as zeros.
        self.state.scope(INNER).buffers([moment.name()], &self.params)?;
        self.state.get_mut(&format!("{INNER}.{}", moment.name()))
    }

    /// Step number `count` of the inner optimizer for a server, whose weights are one row.
    pub fn server_step(&mut self, params: &mut Rows, gradient: &Rows, count: u64) -> Result<()> {
        if !params.has_values() {
            return plan_state(
                &*self.inner.optimizer,
                params,
                self.state.scope(OF_SERVER),
                Some(&self.layout),
            );
        }
        let context = StepContext {
            scope: OF_SERVER,
            lr_factor: self.lr_factor,
            counts: &[Some(count)],
            guard: None,
        };
        self.inner.update(params, gradient, &mut self.state, &self.layout, context)
    }

    /// Leaves clipping and skipping to the guard, which the built-in kernels obey.
    fn guarded_counts(&mut self) -> Result<Vec<Option<u64>>> {
        // The strategy may have changed the gradients since they were inspected.
        if let Some(max_norm) = self.inner.clip_norm {
            self.guard.clip(&self.gradients, max_norm)?;
        }
        Ok(self.roster.counts(self.local_nodes(), 0))
    }

    /// Does on the host what the guard does on the device: skipping, clipping, and for a user's optimizer
    /// leaving idle rows alone.
    fn unguarded_step(&mut self) -> Result<()> {
        let status = self.guard.policy().may_skip().then(|| self.guard.status()).transpose()?;
        if status.is_some_and(|status| status.is_held) {
            return Ok(());
        }
        self.clip_gradients()?;
        let idle = self.rows_of(&self.roster.those(|node| !node.is_stepping));
        let must_restore = !idle.is_empty() && !self.inner.optimizer.skips_idle_rows();
        let before = must_restore.then(|| (self.params.clone(), self.state.clone()));
        let counts =
            self.roster.counts(self.local_nodes(), status.map_or(0, |status| status.skipped));
        let context =
            StepContext { scope: INNER, lr_factor: self.lr_factor, counts: &counts, guard: None };
        self.inner.update(
            &mut self.params,
            &self.gradients,
            &mut self.state,
            &self.layout,
            context,
        )?;

        let Some((params, state)) = before else { return Ok(()) };
        self.params.copy_into(&idle, &params)?;
        let own = self
            .state
            .iter()
            .filter(|(name, rows)| name.starts_with(INNER) && rows.rows() == params.rows());
        for name in Vec::from_iter(own.map(|(name, _)| name.to_owned())) {
            let rows = self.state.get_mut(&name)?;
            let old = state.get(&name).cloned().or_else(|_| rows.zeros_like(1))?;
            rows.copy_into(&idle, &old)?;
        }
        Ok(())
    }

    /// If `is_partial`, the gradients are the mean only in the shards of this process's nodes.
    fn sharded_step(&mut self, network: &mut dyn Collectives, is_partial: bool) -> Result<()> {
        let rows = self.params.rows();
        let everyone = Exchange::everyone();
        if let Some(max_norm) = self.inner.clip_norm {
            self.clip_shards(max_norm, network, is_partial)?;
        }
        let places = self.inner.shard_places(self.nodes());
        let mut own = self.params.zeros_shaped(rows, places.last().map_or(0, |it| it.end))?;
        if !own.has_values() {
            return network.all_gather(&own, &everyone).map(drop);
        }
        self.step_shards(&mut own, &places)?;
        let all = network.all_gather(&own, &everyone)?;
        self.join_shards(&all, &places)
    }

    /// Tells the guard how to scale the shards, by the norm of the whole mean gradient.
    fn clip_shards(
        &mut self,
        max_norm: f32,
        network: &mut dyn Collectives,
        is_partial: bool,
    ) -> Result<()> {
        let mut squares = self.losses.zeros_like(self.params.rows())?;
        let sum = Exchange::everyone().sum();
        if !is_partial {
            // The norm can be taken here, but real shards would have to exchange their parts of it.
            network.all_reduce(&mut squares, &sum)?;
            if self.gradients.has_values() {
                self.guard.clip(&self.gradients, max_norm)?;
            }
            return Ok(());
        }
        let mut square = Tensor::zeros([1, 1], self.params.device());
        let local = self.local_nodes();
        for part in &self.inner.parts {
            let shards = part.shards(&self.gradients, self.nodes(), local.clone())?;
            let values = shards.view(0..shards.rows(), 0..shards.width())?;
            square = square + (values.clone() * values).sum().reshape([1, 1]);
        }
        squares.assign(0, 0, square)?;
        network.all_reduce(&mut squares, &sum)?;
        squares.map(Tensor::sqrt)?;
        Ok(self.guard.clip(&squares, max_norm)?)
    }

    /// Writes each local node's share of the new weights to `own`.
    fn step_shards(&mut self, own: &mut Rows, places: &[Range<usize>]) -> Result<()> {
        let nodes = self.nodes();
        let local = self.local_nodes();
        let counts = self.roster.counts(local.clone(), 0);
        let context = StepContext {
            scope: INNER,
            lr_factor: self.lr_factor,
            counts: &counts,
            guard: Some(&self.guard),
        };
        for ((index, part), place) in self.inner.parts.iter().enumerate().zip(places) {
            let mut weights = part.shards(&self.params, nodes, local.clone())?;
            let gradients = part.shards(&self.gradients, nodes, local.clone())?;
            part.update(index, &mut weights, &gradients, &mut self.state, context)?;
            own.set_columns(place.start, &weights)?;
        }
        Ok(())
    }

    /// Gives every node the weights whose shares are the rows of `all`.
    fn join_shards(&mut self, all: &Rows, places: &[Range<usize>]) -> Result<()> {
        let nodes = self.nodes();
        let mut whole = self.params.zeros_like(1)?;
        for (part, place) in self.inner.parts.iter().zip(places) {
            let joined = all.view(0..nodes, place.clone())?.reshape([1, nodes * place.len()]);
            whole.assign(0, part.columns.start, joined.narrow(1, 0, part.columns.len()))?;
        }
        Ok(self.params.copy_from(&whole)?)
    }
}
