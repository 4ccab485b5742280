//! From TOML and `--set` to everything that a run needs.

mod cluster;
mod data;
mod evolve;
mod league;
mod model;
mod muon;
mod optimizer;
mod rl;
mod settings;
mod source;
mod strategy;
mod train;

pub(super) use self::data::DataConfig;
pub(super) use self::evolve::{Aim, Evolve};
pub(super) use self::league::LeagueConfig;
pub(super) use self::model::ModelConfig;
pub(super) use self::rl::Rl;
pub(super) use self::settings::Settings;
pub(super) use self::source::{PATH_KEYS, Source};
pub(super) use self::strategy::names as strategy_names;
pub(super) use self::train::{Config, Length};
