//! DiLoCo's outer step in one pass.

use cubecl::prelude::*;
use rayon::prelude::*;

use super::reduction::{Form, Grid, Plan, Strip, TILE, gather, locate, scatter};
use crate::cpu::{strips, vectorised};
use crate::launch::{Gpu, Kernel, LANES, Lanes, dispatch, launch};
use crate::rows::{Piece, for_pieces};
use crate::{Error, Reduction, Result, Rows};

/// The outer optimizer that [`outer_step`] applies.
#[derive(Clone, Copy, Debug)]
pub struct OuterSgd {
    /// The learning rate.
    pub lr: f32,
    /// The momentum; with 0 this is plain SGD.
    pub momentum: f32,
    /// Whether the step looks ahead along the momentum.
    pub nesterov: bool,
    /// The share of the weights that is added to their gradient.
    pub weight_decay: f32,
}

/// Takes a step of SGD on `shared` with the gradient `shared - mean(rows)`, and sets the rows to the
/// result. `mean` has one group; `shared` and `velocity` have one row.
pub fn outer_step(
    rows: &mut Rows,
    shared: &mut Rows,
    velocity: &mut Rows,
    mean: &Reduction,
    sgd: OuterSgd,
) -> Result<()> {
    const OPERATION: &str = "outer step";
    mean.check(OPERATION, rows.rows())?;
    if mean.groups.len() != 1 {
        return Err(Error::mismatch(OPERATION, "one group", mean.groups.len()));
    }
    rows.check_like(OPERATION, shared, 1)?;
    rows.check_like(OPERATION, velocity, 1)?;
    let OuterSgd { lr, momentum, nesterov, weight_decay } = sgd;
    let [of_gradient, of_velocity] = if nesterov { [1.0, momentum] } else { [0.0, 1.0] };
    let sgd = Coefficients { lr, momentum, weight_decay, of_gradient, of_velocity };
    let reach = |_: &[&Rows]| mean.reach_in_place();
    for_pieces([rows, shared, velocity], [], reach, |Piece { stride, .. }, buffers, []| {
        launch(OuterStep { mean: mean.clone(), stride, sgd }, buffers, []);
    })
}

struct OuterStep {
    mean: Reduction,
    stride: usize,
    sgd: Coefficients,
}

#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct Coefficients {
    lr: f32,
    momentum: f32,
    weight_decay: f32,
    /// How much of the gradient and of the velocity make up the step's direction.
    of_gradient: f32,
    of_velocity: f32,
}

/// A shared weight and its velocity after the step. It is compiled both as plain Rust and by CubeCL.
#[cube]
#[inline(always)]
fn descend(shared: f32, velocity: f32, mean: f32, sgd: &Coefficients) -> (f32, f32) {
    let gradient = (shared - mean) + sgd.weight_decay * shared;
    let velocity = sgd.momentum * velocity + gradient;
    (shared - sgd.lr * (sgd.of_gradient * gradient + sgd.of_velocity * velocity), velocity)
}

impl Kernel<3, 0> for OuterStep {
    fn cpu(&self, [data, shared, velocity]: [&mut [f32]; 3], []: [&[f32]; 0]) {
        let strips = strips(data, self.stride);
        let width = strips[0].1[0].len();
        let state = shared.par_chunks_mut(width).zip(velocity.par_chunks_mut(width));
        strips.into_par_iter().zip(state).for_each(|((_, rows), (shared, velocity))| {
            vectorised!({
                let sgd = self.sgd;
                self.mean.groups[0].apply(
                    &mut Strip::new(rows),
                    #[inline(always)]
                    |start, tile| {
                        let state = shared[start..][..TILE].iter_mut().zip(&mut velocity[start..]);
                        for (mean, (shared, velocity)) in tile.iter_mut().zip(state) {
                            (*shared, *velocity) = descend(*shared, *velocity, *mean, &sgd);
                            *mean = *shared;
                        }
                    },
                );
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [data, shared, velocity]: [BufferArg; 3], []: [BufferArg; 0]) {
        let Plan { threads, table, grid, form } = self.mean.plan(gpu, self.stride);
        let Coefficients { lr, momentum, weight_decay, of_gradient, of_velocity } = self.sgd;
        let sgd = CoefficientsLaunch::new(lr, momentum, weight_decay, of_gradient, of_velocity);
        // SAFETY: the group was checked against the rows, `locate` bounds the columns, and the
        // state has one row of the same stride.
        unsafe {
            dispatch!(
                gpu,
                threads,
                outer_step_kernel(data, shared, velocity, table, grid, sgd, form)
            )
        }
    }
}

#[cube(launch_unchecked)]
fn outer_step_kernel(
    data: &mut [Lanes],
    shared: &mut [Lanes],
    velocities: &mut [Lanes],
    table: &[u32],
    grid: &Grid,
    sgd: &Coefficients,
    #[comptime] form: Form,
) {
    let place = locate(grid, form);
    let mut value = gather(&*data, table, grid, &place, form);
    if place.is_inside && place.member == 0 {
        let before = shared[place.column];
        let mut velocity = velocities[place.column];
        #[unroll]
        for lane in 0..LANES {
            let (after, kept) =
                descend(before.extract(lane), velocity.extract(lane), value.extract(lane), sgd);
            value.insert(lane, after);
            velocity.insert(lane, kept);
        }
        velocities[place.column] = velocity;
        shared[place.column] = value;
    }
    scatter(data, table, grid, &place, value, form);
}
