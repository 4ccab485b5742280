//! A run described as a value: its configuration, and the registry that builds its parts.
//!
//! Everything that the command line does with one configuration or one run's folder is done here.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod any_outcome;
mod average;
mod command;
mod controls;
mod data_paths;
mod driver;
mod evaluate;
mod experiment;
mod export;
mod heritage;
mod initial_weights;
mod inspect;
pub mod job;
mod kinds;
mod language_model;
mod launch;
mod model_note;
pub mod plan;
mod published;
mod questions;
mod registry;
mod request;
mod resolved;
mod run_folder;
mod sample;
mod saved_model;
mod saved_run;
mod scores;
mod source;
mod training;
mod workflows;

pub use any_outcome::AnyOutcome;
pub use average::{Averaged, average};
pub use command::{Command, PROGRAM};
pub use controls::{Controls, Notice};
pub use driver::{Driver, Ended, SummaryFile};
pub use experiment::Experiment;
pub use export::{Export, Exported};
pub use inspect::{Inspection, TrainingFacts};
pub use kinds::{Data, ModelConfig};
pub use language_model::LanguageModel;
pub use launch::Destination;
pub use plan::{NodeMemory, Planned, Plans};
pub use published::evaluate;
pub use registry::{Registry, strategy_names};
pub use request::Request;
pub use resolved::Resolved;
pub use run_folder::{RunFolder, start_in};
pub use sample::Sample;
pub use saved_run::{SavedRun, resume};
pub use scores::Scores;
pub use source::{GRID, PATH_KEYS, REAL, Source, read_value};
pub use training::{Config, Training};
