//! The strategies, models and data that a configuration can name.

use std::sync::Arc;

use manynode_base::settings::{Section, Settings};
use manynode_data::{CsvConfig, DataKind, kinds};
use manynode_models::families::Families;
use manynode_models::{CnnConfig, Family, MlpConfig, ModelKind};
use manynode_train::{InnerOptimizer, Muon, Strategy};

use crate::kinds::{DataConfig, ModelConfig};

type ReadStrategy = dyn Fn(&mut Section, &InnerOptimizer) -> Arc<dyn Strategy> + Send + Sync;
type ReadModel = dyn Fn(&mut Section) -> ModelConfig + Send + Sync;
type ReadData = dyn Fn(&mut Section, &ModelConfig) -> DataConfig + Send + Sync;

/// The strategies, models and data that a configuration can name by their `kind`.
///
/// The default has the built-in ones. Each of your own is added with a value that holds its defaults,
/// and takes the place of any that has its name.
#[derive(Clone)]
#[must_use]
pub struct Registry {
    strategies: Kinds<StrategyKind>,
    models: Kinds<Arc<ReadModel>>,
    data: Kinds<Arc<ReadData>>,
}

#[derive(Clone)]
struct StrategyKind {
    read: Arc<ReadStrategy>,
    muon: Option<Muon>,
}

/// Each kind's name, with what reads its keys.
#[derive(Clone)]
struct Kinds<Read>(Vec<(&'static str, Read)>);

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self {
            strategies: Kinds(Vec::new()),
            models: Kinds(Vec::new()),
            data: Kinds(Vec::new()),
        };
        for kind in manynode_strategies::KINDS {
            let muon = kind.muon.map(|muon| muon());
            registry.strategies.insert(kind.name, StrategyKind { read: Arc::new(kind.read), muon });
        }
        let mut registry = registry
            .model("mlp", MlpConfig::default())
            .model("cnn", CnnConfig::default())
            .with_all_families()
            .data("digits", kinds::Digits::default())
            .data("csv", CsvConfig::new(""))
            .data("idx", kinds::Idx::default())
            .data("text", kinds::Text::default())
            .data("tokens", kinds::Tokens::default());
        registry.data.insert("synthetic", Arc::new(read_synthetic));
        registry
    }
}

impl Registry {
    /// Adds a `strategy.kind`, whose settings are the other keys of `[strategy]`.
    pub fn strategy(
        self,
        kind: &'static str,
        defaults: impl Strategy + Settings + 'static,
    ) -> Self {
        self.add_strategy(kind, defaults, None)
    }

    /// The same for a strategy whose nodes step their matrices with this Muon, as MuLoCo's do. Its rate is
    /// then the key `strategy.muon_lr`, unless `optimizer.kind` is `muon`.
    pub fn strategy_with_muon(
        self,
        kind: &'static str,
        defaults: impl Strategy + Settings + 'static,
        muon: Muon,
    ) -> Self {
        self.add_strategy(kind, defaults, Some(muon))
    }

    fn add_strategy(
        mut self,
        kind: &'static str,
        defaults: impl Strategy + Settings + 'static,
        muon: Option<Muon>,
    ) -> Self {
        let read = move |section: &mut Section, _: &InnerOptimizer| -> Arc<dyn Strategy> {
            Arc::new(read_checked(&defaults, section))
        };
        self.strategies.insert(kind, StrategyKind { read: Arc::new(read), muon });
        self
    }

    /// Adds a `model.kind`, whose settings are the other keys of `[model]`.
    pub fn model(mut self, kind: &'static str, defaults: impl ModelKind) -> Self {
        let read = move |section: &mut Section| ModelConfig::new(read_checked(&defaults, section));
        self.models.insert(kind, Arc::new(read));
        self
    }

    /// Adds a `data.kind`, whose settings are keys of `[data]`.
    pub fn data(mut self, kind: &'static str, defaults: impl DataKind) -> Self {
        let read = move |section: &mut Section, _: &ModelConfig| {
            DataConfig::new(read_checked(&defaults, section))
        };
        self.data.insert(kind, Arc::new(read));
        self
    }

    /// The Muon that the configured strategy needs. `[optimizer]` depends on it, and is read first.
    pub(crate) fn needed_muon(&self, top: &Section) -> Option<Muon> {
        let wanted = top.peek("strategy.kind")?.as_str()?.trim();
        let (_, kind) =
            self.strategies.0.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
        kind.muon.clone()
    }

    /// Reads `[strategy]`, and also gives the name of its kind.
    pub(crate) fn read_strategy(
        &self,
        section: &mut Section,
        default: &str,
        inner: &mut InnerOptimizer,
    ) -> (&'static str, Arc<dyn Strategy>) {
        let (name, kind) = self.strategies.choose(section, default);
        inner.add_missing_muon(section);
        (name, (kind.read)(section, inner))
    }

    pub(crate) fn read_model(&self, section: &mut Section, default: &str) -> ModelConfig {
        let (_, read) = self.models.choose(section, default);
        read(section)
    }

    pub(crate) fn read_data(&self, section: &mut Section, model: &ModelConfig) -> DataConfig {
        let (_, read) = self.data.choose(section, "digits");
        read(section, model)
    }
}

/// Every `strategy.kind` that `registry` has.
pub fn strategy_names(registry: &Registry) -> Vec<&'static str> {
    registry.strategies.0.iter().map(|&(name, _)| name).collect()
}

impl Families for Registry {
    fn with_family(self, defaults: impl Family + Settings) -> Self {
        self.model(defaults.kind(), defaults)
    }
}

/// Reads the keys of a table, and keeps what is wrong with their values for the end.
pub(crate) fn read_checked<S: Settings>(defaults: &S, section: &mut Section) -> S {
    let settings = defaults.clone().read_settings(section);
    section.keep_error(settings.check_settings(section.dotted("").trim_end_matches('.')));
    settings
}

/// Synthetic data takes the form that the model needs.
fn read_synthetic(section: &mut Section, model: &ModelConfig) -> DataConfig {
    if model.context().is_some() {
        DataConfig::new(kinds::SyntheticTokens::default().read_settings(section))
    } else {
        DataConfig::new(kinds::SyntheticClasses::default().read_settings(section))
    }
}

impl<Read> Kinds<Read> {
    fn insert(&mut self, kind: &'static str, read: Read) {
        self.0.retain(|(name, _)| !name.eq_ignore_ascii_case(kind));
        self.0.push((kind, read));
    }

    fn choose(&self, section: &mut Section, default: &str) -> (&'static str, &Read) {
        let options: Vec<_> = self.0.iter().map(|(name, read)| (*name, read)).collect();
        section.named_choice("kind", default, &options)
    }
}
