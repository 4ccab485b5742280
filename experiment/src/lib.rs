//! From TOML and `--set` to everything that a run needs.

mod data;
mod evolve;
mod league;
mod model;
mod registry;
mod rl;
mod settings;
mod source;
mod train;

pub(super) use self::data::Data;
pub(super) use self::evolve::{Aim, Evolve};
pub(super) use self::league::LeagueConfig;
pub(super) use self::model::{ModelConfig, Setup};
pub(super) use self::registry::Registry;
pub(super) use self::rl::Rl;
pub(super) use self::settings::Settings;
pub(super) use self::source::{PATH_KEYS, Source};
pub(super) use self::train::{Config, Training};
