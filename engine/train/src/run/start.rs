//! Sets up the run that a [`Trainer`] describes.

use std::sync::Arc;

use burn::tensor::Device;
use manynode_base::{Key, Result, require};
use manynode_cluster::Ledger;
use manynode_comm::{Network, World};
use manynode_kernels::{Rows, Storage};
use manynode_store::History;

use super::evaluate::Evaluator;
use super::gradients::Workers;
use super::resize::Resizes;
use super::sizing::{Fit, Sizing};
use super::{Outcome, Run, global_rng};
use crate::data::Sampler;
use crate::fleet::Inner;
use crate::model::Blueprint;
use crate::model::precision::{self, Precisions};
use crate::step::Timetable;
use crate::trainer::Settings;
use crate::{
    Fleet, Model, ModelSize, Optimizer, Order, Plan, Quota, Record, Strategy, Trainer,
    require_bindable,
};

/// What every part of a run is made from.
struct Setup {
    /// Their `nodes` are those that hold weights.
    settings: Settings,
    strategy: Arc<dyn Strategy>,
    optimizer: Arc<dyn Optimizer>,
    special_optimizers: Vec<(String, Arc<dyn Optimizer>)>,
    device: Device,
    world: World,
}

impl<M: Model> Trainer<M> {
    /// Trains to the end.
    pub fn train(self) -> Result<Outcome<M>> {
        self.start()?.train(&mut [])
    }

    /// Checks the settings and sets up the nodes, without taking a step.
    pub fn start(mut self) -> Result<Run<M>> {
        let world = World::of_process();
        self.check(world)?;
        let device = self.checked_device()?;
        let own_flops = self.settings.step_flops(self.model.flops_per_example());
        let step_flops = self.settings.real.as_ref().map_or(own_flops, |real| real.steps.flops);
        let assumed_card = self.settings.assumed_card(step_flops);
        self.settings.cluster = self.settings.cluster_with_assumed_step(step_flops);
        let description = self.describe();

        let Self { model, source, validation, strategy, optimizer, special_optimizers, .. } = self;
        let mut settings = self.settings;
        let (data, sampler) = settings.deal(source, &*strategy)?;
        let population = &sampler.population;
        let examples = population.sizes.iter().sum();
        let quota =
            settings.quota(population.examples_per_step(), examples, model.tokens_per_example())?;
        settings.nodes = population.nodes();
        let setup = Setup { settings, strategy, optimizer, special_optimizers, device, world };

        let blueprint = setup.blueprint(model)?;
        let validation_examples = validation.as_ref().map_or(0, |it| it.examples());
        let fit = setup.fit(&blueprint, data.len() == 1, validation_examples)?;
        let network = setup.network(&blueprint, &sampler, quota, fit.grouping.micro_batches)?;
        let fleet = setup.fleet(&blueprint, &sampler, &network, &fit)?;
        let data_sets = data.iter().chain(&validation).cloned().collect();
        let Fit { footprint, grouping, arrangement, .. } = fit;
        let precision = setup.settings.precision;
        let workers =
            Workers::new(blueprint, data, sampler, grouping, arrangement, precision, &fleet)?;
        let evaluator = validation.map(|data| Evaluator::new(data, &workers)).transpose()?;

        let run = Run {
            settings: setup.settings,
            description,
            assumed_card,
            quota,
            steps: quota.steps,
            has_ended: false,
            before_ending: None,
            fleet,
            footprint,
            network,
            timetable: Timetable::default(),
            strategy: setup.strategy,
            workers,
            evaluator,
            further_figures: None,
            evaluates_start: false,
            data_sets,
            history: Vec::new(),
            history_table: History::with_columns(&Record::columns()),
            distance_before_exchange: None,
            resizes: Resizes::default(),
            checkpoints: None,
            saved_step: 0,
        };
        run.require_same_on_all_ranks()?;
        Ok(run)
    }

    fn check(&self, world: World) -> Result<()> {
        let Self { settings, strategy, .. } = self;
        settings.check_for(&**strategy)?;
        self.optimizer.check("optimizer")?;
        settings.optimizer_state.check(strategy.steps_with_mean(), &settings.cluster)?;
        if let Some(seats) = strategy.cohort().and_then(|cohort| cohort.size) {
            let allowed = format!("at least the number of ranks, {}", world.count());
            require(seats >= world.count(), "strategy.clients_per_round", allowed, seats)?;
        }
        if strategy.is_asynchronous() {
            settings.cluster.require_honest("an asynchronous strategy")?;
            let why = "it is asynchronous, and its order of arrivals exists only in simulated time";
            world.require_alone("strategy", why)?;
        }
        Ok(())
    }

    /// The device that was asked for, or else the model's.
    fn checked_device(&self) -> Result<Device> {
        let device = self.device.clone().or_else(|| self.model.devices().into_iter().next());
        let device = device.unwrap_or_else(Device::flex).without_autodiff();
        precision::check(self.settings.precision, &device)?;
        require_bindable(&self.model, &device)?;
        Ok(device)
    }
}

impl Setup {
    /// Finds the model's tensors.
    fn blueprint<M: Model>(&self, model: M) -> Result<Blueprint<M>> {
        let Self { settings, device, .. } = self;
        let blueprint = global_rng::exclusively(device, || {
            // Burn draws a parameter's initial values when it is first used, which is here.
            for device in model.devices() {
                device.seed(Key::new(settings.seed).with("initial weights").bits());
            }
            let has_stacked_form = model.stacked_activations().is_some();
            let precisions = Precisions::of(settings.precision, has_stacked_form, device);
            Blueprint::new(model, precisions, device)
        });
        let has_params = blueprint.params.width() > 0;
        require(has_params, "model", "a module with trainable parameters", "one with none")?;
        Ok(blueprint)
    }

    fn fit<M: Model>(
        &self,
        blueprint: &Blueprint<M>,
        shares_data: bool,
        validation_examples: usize,
    ) -> Result<Fit> {
        let Self { settings, strategy, optimizer, device, .. } = self;
        let model = ModelSize::of(blueprint);
        let mut sizing = Sizing::new(&model, settings, strategy, optimizer, device);
        sizing.has_special_optimizers = !self.special_optimizers.is_empty();
        sizing.shares_data = shares_data;
        sizing.validation_examples = validation_examples;
        sizing.fit()
    }

    fn network<M: Model>(
        &self,
        blueprint: &Blueprint<M>,
        sampler: &Sampler,
        quota: Quota,
        micro_batches: usize,
    ) -> Result<Network> {
        let Settings { real, nodes, seed, clip_norm, optimizer_state, .. } = &self.settings;
        let own_size = ModelSize::of(blueprint);
        let size = real.as_ref().map_or(&own_size, |real| &real.size);
        let steps = match real {
            Some(real) => real.steps.clone(),
            None => self.settings.timed_steps(size, micro_batches)?,
        };
        let plan = Plan::new(&[], *nodes, quota.steps, steps.cluster.clone())
            .model(&own_size)
            .population(&sampler.population)
            .seed(*seed)
            .clipping(clip_norm.is_some())
            .optimizer(self.optimizer.clone(), *optimizer_state);
        let cluster = plan.clone().model(size).scheduled_cluster(&*self.strategy)?;
        let mut network = Network::new(&cluster, *nodes, *seed, self.world)?;
        network.node_weights = sampler.population.batches.weights();
        if real.is_some() {
            network.timing.payloads = plan.payloads_of(size, &*self.strategy)?;
        }
        let ledger = &mut network.timing.ledger;
        steps.note_in(ledger);
        ledger.is_of_cohort = sampler.population.is_drawn();
        ledger.model_values = Some(size.layout.width() + size.buffer_values);
        if self.strategy.is_asynchronous() {
            ledger.give_up(Ledger::ASYNCHRONOUS);
        }
        Ok(network)
    }

    /// This process's nodes, each with a copy of the model, and with the strategy started.
    fn fleet<M: Model>(
        &self,
        blueprint: &Blueprint<M>,
        sampler: &Sampler,
        network: &Network,
        fit: &Fit,
    ) -> Result<Fleet> {
        let Self { settings, device, .. } = self;
        let layout = blueprint.params.clone();
        let inner = Inner::new(
            self.optimizer.clone(),
            &self.special_optimizers,
            settings.optimizer_state,
            settings.clip_norm,
            &layout,
        )?;
        let policy = settings.policy();
        let rows = network.local_nodes().len();
        let waiting = fit.waiting()?;
        let params = match &waiting {
            Some(waiting) => blueprint.rows(&layout, 1, device)?.repeated(rows, waiting)?,
            None => blueprint.rows(&layout, rows, device)?,
        };
        let shard_sizes = sampler.shard_sizes();
        let mut fleet =
            Fleet::new(params, layout, inner, shard_sizes, policy, network, settings.seed)?;
        fleet.buffers = blueprint.rows(&blueprint.buffers, rows, device)?;
        if let Some(real) = &settings.real {
            fleet.timed_layout = real.size.layout.clone().into();
        }
        fleet.order = fit.arrangement.order;
        if waiting.is_some() && fleet.order != Order::Steps {
            // Only the group that is at work has gradients.
            fleet.gradients = Rows::without_values(rows, fleet.params.width())?;
        }
        fleet.has_clients = sampler.population.are_clients;
        fleet.cohort = sampler.population.cohort;
        self.strategy.start(&mut fleet)?;
        Ok(fleet)
    }
}
