//! Reads an optimizer by its `kind`.

use std::sync::Arc;

use manynode_base::settings::{Description, Field, SearchRange, Section, Settings, check};
use manynode_base::{Error, Result};

use super::{Adagrad, Adam, Optimizer, RmsProp, Sgd, Update};
use crate::Muon;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Sgd,
    Adam,
    AdamW,
    RmsProp,
    Adagrad,
    Muon,
}

impl Kind {
    /// Those that `tune` searches.
    fn learning_rates(self) -> SearchRange {
        match self {
            Self::Adam | Self::AdamW | Self::RmsProp => SearchRange::log(1e-4, 1e-1),
            Self::Sgd | Self::Adagrad => SearchRange::log(1e-3, 1.0),
            Self::Muon => SearchRange::log(1e-3, 0.2),
        }
    }
}

/// Muon is last, because an outer optimizer cannot be one.
const KINDS: [(&str, Kind); 6] = [
    ("sgd", Kind::Sgd),
    ("adam", Kind::Adam),
    ("adamw", Kind::AdamW),
    ("rmsprop", Kind::RmsProp),
    ("adagrad", Kind::Adagrad),
    ("muon", Kind::Muon),
];

/// The defaults that depend on what an optimizer is for.
#[derive(Clone)]
pub struct OptimizerDefaults {
    kind: Kind,
    sgd: Sgd,
    adam: Adam,
    /// The Muon that the strategy needs for the matrices, whatever the `kind`.
    muon: Option<Muon>,
}

/// The nodes' optimizer, and what strategies need to know of it.
pub struct InnerOptimizer {
    /// A strategy may replace it.
    pub optimizer: Arc<dyn Optimizer>,
    /// That of its settings.
    pub weight_decay: f64,
    /// The Muon that the strategy needs, if the optimizer is another.
    missing_muon: Option<Muon>,
}

/// The optimizer of weights that all nodes share, as a setting. Any [`Optimizer`] converts into it.
#[derive(Clone)]
pub struct OuterOptimizer(Arc<dyn Optimizer>);

impl Default for OptimizerDefaults {
    /// AdamW, and PyTorch's defaults.
    fn default() -> Self {
        Self { kind: Kind::AdamW, sgd: Sgd::default(), adam: Adam::default(), muon: None }
    }
}

impl OptimizerDefaults {
    /// This Adam. SGD has the same rate.
    pub fn adam(adam: Adam) -> Self {
        Self { kind: Kind::Adam, sgd: Sgd::new(adam.learning_rate()), adam, muon: None }
    }

    /// Sets the Muon that the strategy needs, if it needs one.
    #[must_use]
    pub fn needing_muon(self, muon: Option<Muon>) -> Self {
        Self { muon, ..self }
    }

    /// The optimizer that has all these defaults.
    pub fn optimizer(&self) -> Arc<dyn Optimizer> {
        Section::read(toml::Table::new(), |section| self.read(section)).value.optimizer
    }

    /// Reads the keys of `[optimizer]` that describe the optimizer itself.
    pub fn read(&self, section: &mut Section) -> InnerOptimizer {
        self.read_one_of(section, &KINDS)
    }

    fn read_one_of(&self, section: &mut Section, kinds: &[(&'static str, Kind)]) -> InnerOptimizer {
        let kind = section.choice_or("kind", self.kind, kinds);
        section.tune("lr", kind.learning_rates());
        let optimizer: Arc<dyn Optimizer> = match kind {
            Kind::Sgd => Arc::new(self.sgd.read_settings(section)),
            Kind::Adam => Arc::new(self.adam.read_settings(section)),
            Kind::AdamW => Arc::new(self.adam.with_decoupled_decay().read_settings(section)),
            Kind::RmsProp => Arc::new(RmsProp::default().read_settings(section)),
            Kind::Adagrad => Arc::new(Adagrad::default().read_settings(section)),
            Kind::Muon => Arc::new(self.muon.clone().unwrap_or_default().read(section)),
        };
        // Checked here, where its keys are known: a strategy may wrap it in another optimizer.
        if let Err(Error::Setting { key, problem, .. }) = optimizer.check("") {
            section.refuse(key.trim_start_matches('.'), problem);
        }
        let nesterov_key = if kind == Kind::Sgd { "muon_nesterov" } else { "nesterov" };
        let missing_muon = self.muon.clone().filter(|_| kind != Kind::Muon);
        InnerOptimizer {
            optimizer,
            weight_decay: section.resolved_number("weight_decay").unwrap_or_default(),
            missing_muon: missing_muon.map(|muon| muon.read_form(section, nesterov_key)),
        }
    }
}

impl InnerOptimizer {
    /// Gives the matrices to the Muon that the strategy needs, at the rate that `[strategy]` has for it.
    pub fn add_missing_muon(&mut self, strategy: &mut Section) {
        if let Some(muon) = self.missing_muon.take() {
            let lr = strategy.get("muon_lr", muon.learning_rate());
            strategy.tune("muon_lr", Kind::Muon.learning_rates());
            strategy.keep_error(check::non_negative(&strategy.dotted("muon_lr"), lr));
            let muon = muon.lr(lr).weight_decay(self.weight_decay).rest(self.optimizer.clone());
            self.optimizer = Arc::new(muon);
        }
    }
}

impl OuterOptimizer {
    /// Takes a step. In a plan it only makes its state, so the optimizer is never given rows without values.
    pub fn step(&self, update: Update) -> Result<()> {
        if update.params.has_values() {
            return self.0.update(update);
        }
        super::plan_state(&*self.0, update.params, update.state, None)
    }
}

impl<O: Optimizer + 'static> From<O> for OuterOptimizer {
    fn from(optimizer: O) -> Self {
        Self(Arc::new(optimizer))
    }
}

impl std::ops::Deref for OuterOptimizer {
    type Target = dyn Optimizer;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Field for OuterOptimizer {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        // Only an SGD can lend its values as defaults. Any other stays, unless its table is given.
        let sgd = self.as_sgd().copied();
        if sgd.is_none() && section.peek(key).is_none() {
            return section.section(key, |_| self);
        }
        let defaults = OptimizerDefaults {
            kind: Kind::Sgd,
            sgd: sgd.unwrap_or_default(),
            ..Default::default()
        };
        let without_muon = &KINDS[..KINDS.len() - 1];
        section.section(key, |outer| {
            let optimizer = defaults.read_one_of(outer, without_muon).optimizer;
            // At a rate of 1 and without momentum, an outer SGD is the plain mean.
            if optimizer.as_sgd().is_some() {
                outer.tune("lr", SearchRange::log(0.2, 1.5));
                outer.tune("momentum", SearchRange::linear(0.0, 0.95));
            }
            Self(optimizer)
        })
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn check(&self, key: &str) -> Result<()> {
        self.0.check(key)
    }
}
