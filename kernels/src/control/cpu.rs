//! Sixteen episodes side by side in SIMD lanes, each with weights of its own.

use std::array::from_fn;

use pulp::Simd;
use rayon::prelude::*;

use super::dynamics::choose;
use super::{
    Control, EFFORT, IS_OVER, OBSERVATIONS, Perceptron, RECORD, REWARD, Rollout, SQUARES, STEPS,
    SUMS,
};
use crate::cpu::{math, vectorised};

const LANES: usize = crate::cpu::line::LINE;
/// Outputs that are summed at once, to hide the latency of each sum.
const OUTPUTS: usize = 8;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Lanes([f32; LANES]);

const ZERO: Lanes = Lanes([0.0; LANES]);

pub(super) fn play(rollout: &Rollout, records: &mut [f32], members: &[f32]) {
    let policy = &*rollout.policy;
    records.par_chunks_mut(LANES * RECORD).enumerate().for_each(|(index, records)| {
        let mut params = vec![ZERO; policy.params()];
        let mut fields = [ZERO; RECORD];
        fields[IS_OVER].0.fill(1.0);
        for (lane, record) in records.chunks_exact(RECORD).enumerate() {
            let member = &members[(index * LANES + lane) / rollout.per_member * rollout.stride..];
            params.iter_mut().zip(member).for_each(|(lanes, &value)| lanes.0[lane] = value);
            fields.iter_mut().zip(record).for_each(|(lanes, &value)| lanes.0[lane] = value);
        }
        // Each arm is compiled for its own task.
        match rollout.control {
            Control::CartPole => {
                vectorised!({ episodes(Control::CartPole, policy, &params, &mut fields) })
            }
            Control::Pendulum => {
                vectorised!({ episodes(Control::Pendulum, policy, &params, &mut fields) })
            }
            Control::Acrobot => {
                vectorised!({ episodes(Control::Acrobot, policy, &params, &mut fields) })
            }
            Control::MountainCar => {
                vectorised!({ episodes(Control::MountainCar, policy, &params, &mut fields) })
            }
        }
        for (lane, record) in records.chunks_exact_mut(RECORD).enumerate() {
            record.iter_mut().zip(&fields).for_each(|(value, lanes)| *value = lanes.0[lane]);
        }
    });
}

/// Runs `body` for each lane. The length is hidden from the compiler, which then vectorises the loop
/// instead of unrolling it.
#[inline(always)]
fn each_lane(mut body: impl FnMut(usize)) {
    for lane in 0..std::hint::black_box(LANES).min(LANES) {
        body(lane);
    }
}

#[inline(always)]
fn episodes(control: Control, policy: &Perceptron, params: &[Lanes], fields: &mut [Lanes; RECORD]) {
    let mut values = vec![ZERO; policy.widest()];
    let mut spare = vec![ZERO; policy.widest()];
    let (weights, biases) = params.split_at(policy.weights());
    let shift = policy.shift;
    let scale = policy.scale;
    let arch = pulp::Arch::new();
    for _ in 0..control.time_limit() {
        let mut seen = [ZERO; OBSERVATIONS];
        each_lane(
            #[inline(always)]
            |lane| {
                let observation = control.observe(from_fn(|at| fields[at].0[lane]));
                for at in 0..control.observations() {
                    let shifted = observation[at] - shift[at];
                    let counted = if fields[IS_OVER].0[lane] == 0.0 { shifted } else { 0.0 };
                    fields[SUMS + at].0[lane] += counted;
                    fields[SQUARES + at].0[lane] += counted * counted;
                    seen[at].0[lane] = shifted * scale[at];
                }
            },
        );
        values[..OBSERVATIONS].copy_from_slice(&seen);

        let mut weights = weights;
        let mut biases = biases;
        for (index, sizes) in policy.sizes.windows(2).enumerate() {
            let inputs = &mut values[..sizes[0]];
            let outputs = &mut spare[..sizes[1]];
            if index > 0 {
                activate(inputs, policy.is_relu);
            }
            arch.dispatch(Product { inputs, weights, biases, outputs });
            (weights, biases) = (&weights[sizes[0] * sizes[1]..], &biases[sizes[1]..]);
            std::mem::swap(&mut values, &mut spare);
        }

        let [first, second, third] = from_fn(|at| values[at.min(control.outputs() - 1)].0);
        each_lane(
            #[inline(always)]
            |lane| {
                let push = choose(first[lane], second[lane], third[lane], control);
                let (state, reward, is_over) = control.step(from_fn(|at| fields[at].0[lane]), push);
                let is_sound = (first[lane] + second[lane] + third[lane]).is_finite();
                let ending = if is_sound { f32::from(is_over) } else { 2.0 };
                let was = fields[IS_OVER].0[lane];
                for (at, gain) in
                    [(REWARD, reward), (STEPS, 1.0), (EFFORT, push * push), (IS_OVER, ending)]
                {
                    fields[at].0[lane] += if was == 0.0 { gain } else { 0.0 };
                }
                for (at, value) in state.into_iter().enumerate() {
                    fields[at].0[lane] = if was == 0.0 { value } else { 0.0 };
                }
            },
        );
        if fields[IS_OVER].0.iter().all(|&ending| ending != 0.0) {
            break;
        }
    }
}

#[inline(always)]
fn activate(values: &mut [Lanes], is_relu: bool) {
    // SAFETY: `Lanes` is sixteen floats, with no padding.
    let values: &mut [f32] =
        unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), LANES * values.len()) };
    if is_relu {
        values.iter_mut().for_each(|value| *value = if *value < 0.0 { 0.0 } else { *value })
    } else {
        values.iter_mut().for_each(
            #[inline(always)]
            |value| *value = math::tanh(*value),
        )
    }
}

/// Sets `outputs` to `inputs · weights + biases`, in each lane.
struct Product<'a> {
    inputs: &'a [Lanes],
    weights: &'a [Lanes],
    biases: &'a [Lanes],
    outputs: &'a mut [Lanes],
}

impl pulp::WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let tiled = self.outputs.len() / OUTPUTS * OUTPUTS;
        // Narrower instruction sets take the lanes in several parts.
        for part in 0..LANES / S::F32_LANES {
            for first in (0..tiled).step_by(OUTPUTS) {
                self.tile::<S, OUTPUTS>(simd, part, first);
            }
            for first in (tiled..self.outputs.len()).step_by(2) {
                match self.outputs.len() - first {
                    1 => self.tile::<S, 1>(simd, part, first),
                    _ => self.tile::<S, 2>(simd, part, first),
                }
            }
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn tile<S: Simd, const N: usize>(&mut self, simd: S, part: usize, first: usize) {
        let vector = |lanes: &Lanes| S::as_simd_f32s(&lanes.0).0[part];
        let stride = self.outputs.len();
        let outputs = &mut self.outputs[first..][..N];
        let mut sums: [_; N] = from_fn(|at| vector(&self.biases[first + at]));
        for (index, input) in self.inputs.iter().enumerate() {
            let weights = &self.weights[index * stride + first..][..N];
            for at in 0..N {
                sums[at] = simd.mul_add_f32s(vector(input), vector(&weights[at]), sums[at]);
            }
        }
        for (output, sum) in outputs.iter_mut().zip(sums) {
            S::as_mut_simd_f32s(&mut output.0).0[part] = sum;
        }
    }
}
