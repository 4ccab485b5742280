//! Trains Burn models under simulated multi-node strategies on one device.
//!
//! All replicas really train. Whatever they exchange is charged in bytes and simulated seconds, so
//! a run tells what loss a cluster would reach, and when.
//!
//! ```
//! use manynode::prelude::*;
//! use manynode::{data, models::MlpConfig};
//!
//! let device = Device::flex();
//! let digits = data::digits(0.2, &device)?;
//! let model = MlpConfig::new(64, &[64], 10).init(0, &device)?;
//!
//! let outcome = Trainer::new(model, digits.train, Diloco::new(20))
//!     .validation(digits.validation.unwrap())
//!     .nodes(4)
//!     .steps(600)
//!     .train()?;
//!
//! assert!(outcome.last.evaluation.unwrap().val_accuracy.unwrap() > 0.94);
//! assert_eq!(outcome.last.bytes_sent, 30 * 2 * 3 * 4 * outcome.params as u64);
//! # Ok::<(), manynode::Error>(())
//! ```
//!
//! Implement [`Model`] and [`Dataset`] to train your own module, and [`Strategy`] or
//! [`Communication`] for your own algorithm. A [`Sweep`] compares several and writes a [`Report`], and a
//! [`Plan`] costs a cluster on paper. [`evolution`], [`rl`] and the parameter [`server`] stand on the same core.
//!
//! An [`Experiment`] is a run as a file describes it, and a [`Registry`] lets such a file name your own
//! strategies, models and data.

// The command line names the library as any other program does.
#[cfg(feature = "cli")]
extern crate self as manynode;

#[cfg(feature = "cli")]
pub mod cli;

pub use burn;
pub use manynode_base::listener::{Level, Listener, Message, listen};
pub use manynode_base::{DeviceError, Error, Key, Result, choices, require};
pub use manynode_control::Normaliser;
pub use manynode_experiment::{Experiment, LanguageModel, Registry, RunFolder, SavedRun};
pub use manynode_report::{Report, Standing};
pub use manynode_rl::server;
pub use manynode_search::{Advisor, Comparison, Sweep, Tuning};
pub use manynode_train::device::DeviceInfo;
pub use manynode_train::weights::Weights;
pub use manynode_train::workflow::{Resize, Summary};
pub use manynode_train::world::Ranks;
pub use manynode_train::{
    Adagrad, Adam, Aggregation, AllGather, AllReduce, Arrangement, Asynchronous, Chain,
    Checkpoints, Cluster, Cohort, Collectives, Communication, Compression, Corruption, DataSource,
    Dataset, Decay, Estimate, Evaluation, Exchange, Failure, Fleet, History, Layout, Mask,
    Measured, Model, Moment, Muon, MuonMatrices, MuonPolynomial, MuonScale, NodeTime, Observer,
    Optimizer, Order, Outcome, OuterOptimizer, Overflow, Overheads, Partition, Pass, PassMemory,
    PerNode, Placement, Plan, Precision, Probe, Record, Resumed, RmsProp, Rows, Run, Schedule,
    Scope, Score, Sgd, Span, Spread, State, StateKind, Strategy, Syncer, Timescale, Trainer,
    Update,
};

// A glob brings the macro `settings!`, and leaves the name of the module to the list below.
pub use self::macros::*;
mod macros {
    pub use manynode_base::settings;
}

/// What [`settings!`] and a part that reads its keys by hand need.
pub mod settings {
    pub use manynode_base::settings::{
        Description, Field, Quantity, Rate, SearchRange, Section, Setting, Settings, Size, Time,
        check, if_given, no_key, required, toml,
    };
}

/// The built-in data sets, the readers of files, and what a kind of data of your own implements.
pub mod data {
    pub use manynode_data::{
        ChatTemplate, CsvConfig, DataKind, DataRequest, DecimalMark, Examples, Loaded, Schema,
        Sequences, StartOfText, Table, TargetScale, Targets, Task, TokenType, Tokenizer,
        Validation, Windows, digits, read_characters, read_idx, read_tokens, synthetic_classes,
        synthetic_tokens,
    };
}

/// The built-in strategies.
pub mod strategies {
    pub use manynode_strategies::{
        AsyncDiloco, Consistency, Ddp, DecoupledDiloco, Demo, DesLoc, Diloco, FedAdam, FedAvg,
        Gossip, Grouping, Islands, MtDao, Noloco, OverlappedDiloco, PowerSgd, Selection, Selector,
        ServerSgd, Sparta, Split, StreamingDiloco, Topology, muloco, sparse_loco,
    };

    /// What the built-in strategies share, and yours may use too.
    pub mod parts {
        pub use manynode_strategies::{Compressor, DeltaCompression, Participation, SharedWeights};
    }
}

/// The built-in environments for evolution and reinforcement learning, and what one of your own implements.
pub mod environments {
    pub use manynode_control::environments::{Actions, Classic, Environment, SimpleSpread, Spec};
}

/// Two-player zero-sum games, for leagues.
pub mod games {
    pub use manynode_control::games::{Game, Kuhn, Turn};
}

/// Evolution across nodes, which exchange nothing but fitness values.
///
/// Each generation asks a [`Search`](evolution::Search) for a population, splits it over the nodes, scores
/// it, gathers the fitness and tells the search. Noise comes from shared seeds, so parameters never travel.
pub mod evolution {
    pub use manynode_evolution::{
        Ars, CmaEs, Direction, Episodes, Evolution, Evolved, Evolving, Fitness, Function, Lineage,
        Member, Members, Noise, Nsga2, Objective, OpenEs, Policy, Rollout, Search,
    };
}

/// Reinforcement learning: actors that play, learners that train under any strategy, and leagues.
pub mod rl {
    pub use manynode_rl::{
        Actor, ActorCritic, ActorCriticConfig, Agent, League, LeagueOutcome, LeagueRun,
        LeagueScore, Learned, MetaSolver, Networks, Oracle, Ppo, PpoSettings, Solution,
    };
}

/// Fused layers that take the weights of many nodes at once.
///
/// Each works in any Burn model, with or without autodiff. Given a [`Weight`](layers::Weight) of several
/// nodes, it splits the rows of its input evenly among them, in order. Sums are taken in `f32` and in a
/// fixed order. Like Burn's own operations, they panic when shapes do not fit.
pub mod layers {
    pub use manynode_kernels::layers::{
        Balance, Experts, Heads, Moments, Norm, Predictions, Residual, Rotary, Weight,
        add_positions, batch_norm_and_pool, convolution, cross_entropy, embedding, gelu, gelu_tanh,
        grouped_causal_attention, layer_norm, linear, linear_cross_entropy, linear_transposed,
        relu, rms_norm, swiglu, tanh,
    };
}

/// The rest of what the command line does, and the results of [`Experiment`] and its kin.
pub mod experiment {
    pub use manynode_experiment::{
        Averaged, Export, Exported, Inspection, NodeMemory, Planned, Plans, Sample, Scores,
        TrainingFacts, average, evaluate,
    };
    pub use manynode_search::{
        Advice, Advised, CalibratedRow, Calibration, Compared, ComparedRun, Errors, Forecast,
        Observation, Scaling, SetAside, Tuned, TunedStrategy, calibrate, report, report_for_params,
        report_for_plan,
    };
}

/// Built-in models. Their initial weights follow from a seed and are the same on every device.
pub mod models {
    pub use manynode_models::decoder::{Architecture, Block, Form, Hidden, Layer, Role, Routing};
    pub use manynode_models::hugging_face::Shape;
    pub use manynode_models::{
        Activation, ChoiceScores, Cnn, CnnConfig, ConfigFile, Decoder, Family, Gpt, GptConfig,
        Llama, LlamaConfig, Lora, Mlp, MlpConfig, ModelKind, RopeScaling, Sampling, Yarn,
    };
}

/// What most programs need.
pub mod prelude {
    pub use burn::module::Module;
    pub use burn::tensor::{Device, Int, Tensor, TensorData};

    pub use crate::strategies::{Ddp, Diloco, FedAvg, Selection, Sparta};
    pub use crate::{
        Adam, Cluster, Collectives, Communication, Dataset, DeviceInfo, Exchange, Fleet, Model,
        Pass, Schedule, Score, Sgd, Strategy, Trainer,
    };
}
