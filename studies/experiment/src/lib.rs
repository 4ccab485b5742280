//! A run described as a value: its configuration, and the registry that builds its parts.
//!
//! Everything that the command line does with a configuration or a run's folder is done here.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod average;
mod axis;
mod calibration;
mod comparison;
mod concurrent;
mod evaluate;
mod experiment;
mod export;
mod heritage;
mod inspect;
pub mod job;
mod language_model;
mod launch;
mod model_note;
mod plan;
mod registry;
mod resize;
mod resolved;
mod retime;
mod sample;
mod saved_run;
mod source;
mod training;
mod tuning;
mod unfinished;
mod workflows;

pub use average::{Averaged, average};
pub use calibration::{CalibratedRow, Calibration, Errors, calibrate};
pub use comparison::{Compared, ComparedRun, Comparison};
pub use evaluate::Scores;
pub use experiment::{Command, Experiment};
pub use export::{Export, Exported};
pub use inspect::{Inspection, TrainingFacts};
pub use language_model::LanguageModel;
pub use launch::{Controls, Destination, Ended};
pub use plan::{NodeMemory, Planned, Plans};
pub use registry::Registry;
pub use resolved::Resolved;
pub use retime::{report, report_for_params};
pub use sample::Sample;
pub use saved_run::SavedRun;
pub use source::Source;
pub use training::{Config, Data, ModelConfig, Training};
pub use tuning::{Tuned, TunedStrategy, Tuning};
