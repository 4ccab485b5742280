//! One thread for each episode.

use cubecl::prelude::*;

use super::dynamics::{choose, limit, observe, step};
use super::{
    Control, EFFORT, IS_OVER, OBSERVATIONS, RECORD, REWARD, Rollout, SQUARES, STEPS, SUMS, TURNS,
};
use crate::launch::{Gpu, again, dispatch, thread};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    control: Control,
    widest: usize,
    is_relu: bool,
}

#[derive(CubeLaunch, CubeType)]
struct Counts {
    episodes: usize,
    per_member: usize,
    stride: usize,
    layers: usize,
    weights: usize,
    steps: usize,
}

pub(super) fn play(rollout: &Rollout, gpu: &Gpu, records: BufferArg, members: BufferArg) {
    let Rollout { control, ref policy, stride, episodes, per_member } = *rollout;
    let form = Form { control, widest: policy.widest(), is_relu: policy.is_relu };
    let sizes = gpu.upload(&Vec::from_iter(policy.sizes.iter().map(|&size| size as u32)));
    let normaliser = gpu.upload([policy.shift, policy.scale].as_flattened());
    let layers = policy.sizes.len() - 1;
    let most = TURNS / policy.turns_per_step();
    for done in (0..control.time_limit()).step_by(most) {
        let steps = most.min(control.time_limit() - done);
        let counts =
            CountsLaunch::new(episodes, per_member, stride, layers, policy.weights(), steps);
        let [records, members, sizes, normaliser] =
            [&records, &members, &sizes, &normaliser].map(again);
        // SAFETY: the kernel stays below `episodes`, and the sizes were checked against the rows.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(episodes),
                rollout_kernel(records, members, sizes, normaliser, counts, form)
            )
        }
    }
}

#[cube(launch_unchecked)]
fn rollout_kernel(
    records: &mut [f32],
    members: &[f32],
    sizes: &[u32],
    normaliser: &[f32],
    counts: &Counts,
    #[comptime] form: Form,
) {
    let episode = thread();
    if episode < counts.episodes {
        let mut record = Array::<f32>::new(RECORD);
        #[unroll]
        for at in 0..RECORD {
            record[at] = records[episode * RECORD + at];
        }
        let mut values = Array::<f32>::new(comptime![2 * form.widest]);
        let member = episode / counts.per_member * counts.stride;
        for _ in 0..counts.steps {
            if record[IS_OVER] != 0.0f32 {
                break;
            }
            let (a, b, c, d, e, f) =
                observe(record[0], record[1], record[2], record[3], form.control);
            values[0] = a;
            values[1] = b;
            values[2] = c;
            values[3] = d;
            values[4] = e;
            values[5] = f;
            #[unroll]
            for at in 0..comptime![form.control.observations()] {
                let shifted = values[at] - normaliser[at];
                record[SUMS + at] += shifted;
                record[SQUARES + at] += shifted * shifted;
                values[at] = shifted * normaliser[OBSERVATIONS + at];
            }

            let output = forward(&mut values, members, sizes, member, counts, form);
            let first = values[output];
            let second = values[output + comptime![1usize.min(form.control.outputs() - 1)]];
            let third = values[output + comptime![form.control.outputs() - 1]];
            let push = choose(first, second, third, form.control);
            let (place, speed, angle, spin, reward, is_over) =
                step(record[0], record[1], record[2], record[3], push, form.control);
            record[0] = place;
            record[1] = speed;
            record[2] = angle;
            record[3] = spin;
            record[REWARD] += reward;
            record[STEPS] += 1.0f32;
            record[EFFORT] += push * push;
            record[IS_OVER] =
                select(is_finite(first + second + third), select(is_over, 1.0f32, 0.0f32), 2.0f32);
        }
        #[unroll]
        for at in 0..RECORD {
            records[episode * RECORD + at] = record[at];
        }
    }
}

#[cube]
fn is_finite(value: f32) -> bool {
    u32::reinterpret(value) & 0x7f80_0000u32 != 0x7f80_0000u32
}

/// Layers write to the two halves of `values` in turn. Returns where the last one wrote.
#[cube]
fn forward(
    values: &mut Array<f32>,
    members: &[f32],
    sizes: &[u32],
    member: usize,
    counts: &Counts,
    #[comptime] form: Form,
) -> usize {
    let mut weight = member;
    let mut bias = member + counts.weights;
    for layer in 0..counts.layers {
        let inputs = sizes[layer] as usize;
        let outputs = sizes[layer + 1] as usize;
        let from = layer % 2 * form.widest;
        let to = (layer + 1) % 2 * form.widest;
        for output in 0..outputs {
            let mut sum = members[bias + output];
            for input in 0..inputs {
                sum += values[from + input] * members[weight + input * outputs + output];
            }
            if layer + 1 < counts.layers && is_finite(sum) {
                if form.is_relu {
                    sum = select(sum < 0.0f32, 0.0f32, sum);
                } else {
                    // Some drivers overflow inside `tanh`.
                    sum = limit(sum, 10.0f32).tanh();
                }
            }
            values[to + output] = sum;
        }
        weight += inputs * outputs;
        bias += outputs;
    }
    counts.layers % 2 * form.widest
}
