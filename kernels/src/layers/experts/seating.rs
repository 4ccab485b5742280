//! Gives each choice a row among those of its expert, in the order of the tokens: a counting sort.

use cubecl::prelude::*;

use super::Sizes;
use crate::launch::{Buffer, Gpu, Kernel, again, dispatch, launch, thread};
use crate::ops::product::{GroupBounds, Groups};

#[derive(Clone)]
pub(super) struct Seating {
    pub(super) sizes: Sizes,
    /// Each choice's row among those of all nodes, as `u32`.
    pub(super) seats: Buffer,
    /// Each expert's rows.
    pub(super) groups: Groups,
    /// `[nodes, experts]`: the tokens that each expert got.
    pub(super) loads: Buffer,
}

impl Seating {
    pub(super) fn new(choices: &Buffer, sizes: Sizes, bounds: GroupBounds) -> Self {
        let Sizes { nodes, tokens, experts, active, .. } = sizes;
        let chunk = (tokens * active).isqrt();
        let plan = Plan {
            nodes,
            experts,
            choices: tokens * active,
            chunk,
            chunks: (tokens * active).div_ceil(chunk),
            multiple: bounds.multiple,
            rows: bounds.rows,
        };
        let device = choices.device();
        let mut seats = Buffer::scratch(sizes.all_choices(), &device);
        let mut starts = Buffer::scratch(nodes * (experts + 1), &device);
        let mut loads = Buffer::scratch(nodes * experts, &device);
        let mut counts = Buffer::scratch(plan.counts(), &device);
        launch(plan, [&mut seats, &mut starts, &mut loads, &mut counts], [choices]);
        Self { sizes, seats, groups: Groups { starts, bounds }, loads }
    }

    /// The rows of all nodes.
    pub(super) fn rows(&self) -> usize {
        self.sizes.nodes * self.groups.bounds.rows
    }
}

/// A GPU cuts each node's choices into chunks, and gives each chunk a thread for each expert.
#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct Plan {
    nodes: usize,
    experts: usize,
    /// Of each node.
    choices: usize,
    chunk: usize,
    chunks: usize,
    multiple: usize,
    /// Of each node.
    rows: usize,
}

impl Plan {
    fn counts(self) -> usize {
        self.nodes * self.chunks * self.experts
    }

    fn arg(self) -> PlanLaunch {
        let Self { nodes, experts, choices, chunk, chunks, multiple, rows } = self;
        PlanLaunch::new(nodes, experts, choices, chunk, chunks, multiple, rows)
    }
}

impl Kernel<4, 1> for Plan {
    fn cpu(&self, [seats, starts, loads, _]: [&mut [f32]; 4], [choices]: [&[f32]; 1]) {
        let seats: &mut [u32] = bytemuck::cast_slice_mut(seats);
        let starts: &mut [u32] = bytemuck::cast_slice_mut(starts);
        let choices: &[u32] = bytemuck::cast_slice(choices);
        for (node, choices) in choices.chunks(self.choices).enumerate() {
            let starts = &mut starts[node * (self.experts + 1)..];
            let mut taken = vec![0u32; self.experts];
            for (seat, &expert) in seats[node * self.choices..].iter_mut().zip(choices) {
                *seat = taken[expert as usize];
                taken[expert as usize] += 1;
            }
            starts[0] = 0;
            for (expert, &load) in taken.iter().enumerate() {
                loads[node * self.experts + expert] = load as f32;
                starts[expert + 1] = starts[expert] + load.next_multiple_of(self.multiple as u32);
            }
            for (seat, &expert) in seats[node * self.choices..].iter_mut().zip(choices) {
                *seat += (node * self.rows) as u32 + starts[expert as usize];
            }
        }
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [seats, starts, loads, counts]: [BufferArg; 4],
        [choices]: [BufferArg; 1],
    ) {
        let of_counts = || gpu.threads(self.counts());
        let of_experts = gpu.threads(self.nodes * self.experts);
        // SAFETY: the kernels stay below the plan's sizes, by which the buffers were made.
        unsafe {
            dispatch!(gpu, of_counts(), count_kernel(again(&counts), again(&choices), self.arg()));
            dispatch!(gpu, of_experts, add_up_kernel(again(&counts), again(&loads), self.arg()));
            dispatch!(
                gpu,
                of_counts(),
                seat_kernel(seats, starts, loads, counts, choices, self.arg())
            );
        }
    }
}

/// A thread's part of the choices.
#[derive(CubeType)]
struct Share {
    node: usize,
    expert: usize,
    first_choice: usize,
    end_choice: usize,
}

#[cube]
impl Plan {
    fn share(&self) -> Share {
        let node = thread() / self.experts / self.chunks;
        let first = thread() / self.experts % self.chunks * self.chunk;
        Share {
            node,
            expert: thread() % self.experts,
            first_choice: node * self.choices + first,
            end_choice: node * self.choices + (first + self.chunk).min(self.choices),
        }
    }

    /// The rows of an expert with this many tokens.
    fn rows_for(&self, load: f32) -> usize {
        (load as usize).div_ceil(self.multiple) * self.multiple
    }
}

/// Counts each expert's choices in each chunk.
#[cube(launch_unchecked)]
fn count_kernel(counts: &mut [u32], choices: &[u32], plan: &Plan) {
    let share = plan.share();
    if share.node < plan.nodes {
        let mut count = 0u32;
        for offset in 0..share.end_choice - share.first_choice {
            let expert = choices[share.first_choice + offset] as usize;
            count += select(expert == share.expert, 1u32, 0u32);
        }
        counts[thread()] = count;
    }
}

/// Replaces each count by the sum of those in the chunks before it.
#[cube(launch_unchecked)]
fn add_up_kernel(counts: &mut [u32], loads: &mut [f32], plan: &Plan) {
    let node = thread() / plan.experts;
    if node < plan.nodes {
        let mut sum = 0u32;
        for chunk in 0..plan.chunks {
            let at = (node * plan.chunks + chunk) * plan.experts + thread() % plan.experts;
            let count = counts[at];
            counts[at] = sum;
            sum += count;
        }
        loads[thread()] = sum as f32;
    }
}

#[cube(launch_unchecked)]
fn seat_kernel(
    seats: &mut [u32],
    starts: &mut [u32],
    loads: &[f32],
    counts: &[u32],
    choices: &[u32],
    plan: &Plan,
) {
    let share = plan.share();
    if share.node >= plan.nodes {
        terminate!();
    }
    let first_load = share.node * plan.experts;
    let mut start = 0usize;
    for earlier in 0..share.expert {
        start += plan.rows_for(loads[first_load + earlier]);
    }
    if share.first_choice == share.node * plan.choices {
        let at = share.node * (plan.experts + 1) + share.expert;
        starts[at] = start as u32;
        if share.expert + 1 == plan.experts {
            starts[at + 1] = (start + plan.rows_for(loads[first_load + share.expert])) as u32;
        }
    }
    let mut seat = (share.node * plan.rows + start) as u32 + counts[thread()];
    for at in share.first_choice..share.end_choice {
        if choices[at] as usize == share.expert {
            seats[at] = seat;
            seat += 1;
        }
    }
}
