//! Evolution across nodes, which exchange nothing but fitness values.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod ars;
mod cma_es;
mod episodes;
mod evolution;
mod fitness;
mod function;
mod generation;
mod member;
mod memory;
mod noise;
mod nsga2;
mod open_es;
mod outcome;
pub mod pareto;
mod problem;
mod search;

pub use ars::Ars;
pub use cma_es::CmaEs;
pub use episodes::{Episodes, Policy, Rollout};
pub use evolution::{Evolution, defaults};
pub use fitness::{Direction, Fitness, Objective};
pub use function::Function;
pub use generation::Evolving;
pub use member::Member;
pub use noise::Noise;
pub use nsga2::Nsga2;
pub use open_es::OpenEs;
pub use outcome::Evolved;
pub use problem::Problem;
pub use search::{Lineage, Members, Search};
