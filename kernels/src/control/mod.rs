//! Whole episodes of the classic control tasks under a population of small perceptrons.

mod cpu;
mod dynamics;
mod gpu;

use std::sync::Arc;

use cubecl::prelude::BufferArg;

pub(crate) use self::dynamics::sin_cos;
pub use self::dynamics::{Control, OBSERVATIONS, State};
use crate::launch::{Buffer, Gpu, Kernel, launch};
use crate::{Error, Result, Rows};

// The places in an episode's record, which starts with the four values of its state.
const IS_OVER: usize = 4;
const REWARD: usize = 5;
const STEPS: usize = 6;
const EFFORT: usize = 7;
const SUMS: usize = 8;
const SQUARES: usize = SUMS + OBSERVATIONS;
const RECORD: usize = SQUARES + OBSERVATIONS;

/// The loop turns that one GPU thread takes in a launch; some drivers end it after 65,535.
const TURNS: usize = 60_000;

/// A perceptron whose parameters are a row: each layer's `[inputs, outputs]` weights, and then each
/// layer's biases.
#[derive(Clone, Debug)]
pub struct Perceptron {
    /// The widths from the observation to the output.
    pub sizes: Vec<usize>,
    /// Whether hidden layers apply ReLU, or else the hyperbolic tangent.
    pub is_relu: bool,
    /// An observation enters as `(value - shift) * scale`.
    pub shift: [f32; OBSERVATIONS],
    /// See `shift`.
    pub scale: [f32; OBSERVATIONS],
}

/// How one episode went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Episode {
    /// The sum of its rewards; NaN if the policy gave an output that is not finite.
    pub reward: f32,
    /// Its steps, the last included.
    pub steps: u32,
    /// The sum of the squared pushes.
    pub effort: f32,
    /// The sums of the observations that were acted on, after the shift and before the scale.
    pub sums: [f32; OBSERVATIONS],
    /// The sums of their squares.
    pub squares: [f32; OBSERVATIONS],
}

impl Perceptron {
    /// Whether it is small enough for [`roll_out`].
    pub fn fits(&self) -> bool {
        self.turns_per_step() <= TURNS && self.widest() <= 256
    }

    fn weights(&self) -> usize {
        self.sizes.windows(2).map(|layer| layer[0] * layer[1]).sum()
    }

    fn params(&self) -> usize {
        self.weights() + self.sizes.iter().skip(1).sum::<usize>()
    }

    fn widest(&self) -> usize {
        self.sizes.iter().copied().fold(OBSERVATIONS, usize::max)
    }

    fn turns_per_step(&self) -> usize {
        self.weights() + 4 * self.sizes.iter().map(|size| size + 1).sum::<usize>()
    }
}

/// Plays one episode from each of `starts` with each row of `members`, and returns them member after
/// member. An episode does not depend on which others are played with it.
pub fn roll_out(
    control: Control,
    policy: &Perceptron,
    members: &Rows,
    starts: &[State],
) -> Result<Vec<Episode>> {
    let ends = (policy.sizes.first().copied(), policy.sizes.last().copied());
    let fits = policy.fits() && ends == (Some(control.observations()), Some(control.outputs()));
    let ([segment], true) =
        (members.segments(), fits && policy.params() == members.width() && !starts.is_empty())
    else {
        let expected = format!("a small perceptron for {control:?} in one segment, and a start");
        return Err(Error::mismatch(
            "roll out",
            expected,
            format!("{:?} in {} columns", policy.sizes, members.width()),
        ));
    };
    let mut records = vec![0.0; members.rows() * starts.len() * RECORD];
    for (record, start) in records.chunks_exact_mut(RECORD).zip(starts.iter().cycle()) {
        record[..start.len()].copy_from_slice(start);
    }
    let episodes = records.len() / RECORD;
    let mut records = Buffer::from_values(&records, members.device());
    let policy = Arc::new(policy.clone());
    let stride = segment.stride;
    let kernel = Rollout { control, policy, stride, episodes, per_member: starts.len() };
    launch(kernel, [&mut records], [&segment.buffer]);
    let episode = |record: &[f32]| Episode {
        reward: if record[IS_OVER] > 1.0 { f32::NAN } else { record[REWARD] },
        steps: record[STEPS] as u32,
        effort: record[EFFORT],
        sums: std::array::from_fn(|at| record[SUMS + at]),
        squares: std::array::from_fn(|at| record[SQUARES + at]),
    };
    Ok(records.read()?.chunks_exact(RECORD).map(episode).collect())
}

/// `IS_OVER` becomes 1 when an episode terminates, and 2 when its policy breaks down.
struct Rollout {
    control: Control,
    policy: Arc<Perceptron>,
    stride: usize,
    episodes: usize,
    per_member: usize,
}

impl Kernel<1, 1> for Rollout {
    fn cpu(&self, [records]: [&mut [f32]; 1], [members]: [&[f32]; 1]) {
        cpu::play(self, records, members);
    }

    fn gpu(&self, gpu: &Gpu, [records]: [BufferArg; 1], [members]: [BufferArg; 1]) {
        gpu::play(self, gpu, records, members);
    }
}
