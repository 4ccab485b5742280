//! Functions of single values, with their slopes.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use cubecl::ir::ElemType;
use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::{TASK, math, vectorised};
use crate::lanes::{load, reciprocal, sigmoid, store, vector_size};
use crate::launch::{Gpu, Kernel, LANES, Lanes, dispatch, thread};

/// What stands between two linear layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// As [`gelu`](crate::layers::gelu).
    Gelu,
    /// As [`gelu_tanh`](crate::layers::gelu_tanh).
    GeluTanh,
    /// As [`relu`](crate::layers::relu).
    Relu,
    /// As [`tanh`](crate::layers::tanh).
    Tanh,
}

/// The approximation of GELU is `x/2 · (1 + tanh(u))` with `u = ROOT · (x + CUBIC · x³)`. It is
/// computed as `x · sigmoid(2u)`, which loses fewer digits where `tanh` is near one.
pub(crate) const ROOT: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
pub(crate) const CUBIC: f32 = 0.044_715;

/// Replaces each value by the function's, and notes the slope there.
pub(crate) struct Activate {
    pub(crate) function: Function,
    pub(crate) len: usize,
}

impl Kernel<2, 0> for Activate {
    fn cpu(&self, [values, slopes]: [&mut [f32]; 2], []: [&[f32]; 0]) {
        let tasks = values.par_chunks_mut(TASK).zip(slopes.par_chunks_mut(TASK));
        tasks.for_each(|(values, slopes)| {
            let pairs = values.iter_mut().zip(slopes);
            vectorised!({
                match self.function {
                    Function::Gelu => {
                        for (x, slope) in pairs {
                            let (cdf, density) = math::normal_cdf_and_density(*x);
                            *slope = x.mul_add(density, cdf);
                            *x *= cdf;
                        }
                    }
                    Function::GeluTanh => {
                        for (x, slope) in pairs {
                            let square = *x * *x;
                            let open = math::sigmoid(2.0 * ROOT * *x * (1.0 + CUBIC * square));
                            let inner_slope = 2.0 * ROOT * (1.0 + 3.0 * CUBIC * square);
                            *slope = open + *x * open * (1.0 - open) * inner_slope;
                            *x *= open;
                        }
                    }
                    Function::Relu => {
                        for (x, slope) in pairs {
                            *slope = if *x <= 0.0 { 0.0 } else { 1.0 };
                            // A choice of zero would become a masked store, which is slow on AMD's processors.
                            *x = x.clamp(f32::MIN, f32::INFINITY).mul_add(*slope, 0.0);
                        }
                    }
                    Function::Tanh => {
                        for (x, slope) in pairs {
                            *x = math::tanh(*x);
                            *slope = x.mul_add(-*x, 1.0);
                        }
                    }
                }
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [values, slopes]: [BufferArg; 2], []: [BufferArg; 0]) {
        let [dtype] = gpu.types();
        let size = vector_size([self.len]);
        // SAFETY: the kernel stays below `len`, the length of both buffers.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(self.len.div_ceil(LANES)),
                activate_kernel(size, values, slopes, self.len, self.function, dtype)
            )
        }
    }
}

/// Some drivers compute `tanh` from `exp`, which overflows long after `tanh` has reached one.
#[cube]
fn bounded_tanh(x: Lanes) -> Lanes {
    let bound = Lanes::new(10.0f32);
    let bounded = select_many(x.greater_than(&bound), bound, x);
    select_many(x.less_than(&-bound), -bound, bounded).tanh()
}

/// As [`math::normal_cdf_and_density`]. Both share one power, so it costs about half as much as `erf` would.
#[cube]
fn normal_cdf_and_density(x: Lanes) -> (Lanes, Lanes) {
    let one = Lanes::new(1.0f32);
    let half = Lanes::new(0.5f32);
    let bell = (-half * x * x).exp();
    let t = reciprocal(one + x.abs() * Lanes::new(math::TAIL_SCALE));
    let mut series = Lanes::new(0.0f32);
    #[unroll]
    for at in 0..5usize {
        series = (series + Lanes::new(comptime!(math::TAIL_TERMS[at]))) * t;
    }
    let tail = half * series * bell;
    (
        select_many(x.less_than(&Lanes::new(0.0f32)), tail, one - tail),
        bell * half * Lanes::new(ROOT),
    )
}

/// The function's values, and its slopes there.
#[cube]
pub(crate) fn values_and_slopes(x: Lanes, #[comptime] function: Function) -> (Lanes, Lanes) {
    let one = Lanes::new(1.0f32);
    match function {
        Function::Gelu => {
            let (cdf, density) = normal_cdf_and_density(x);
            (x * cdf, cdf + x * density)
        }
        Function::GeluTanh => {
            let cubic = Lanes::new(CUBIC) * x * x;
            let twice_root = Lanes::new(2.0f32) * Lanes::new(ROOT);
            let open = sigmoid(twice_root * x * (one + cubic));
            let inner_slope = twice_root * (one + Lanes::new(3.0f32) * cubic);
            (x * open, open + x * open * (one - open) * inner_slope)
        }
        Function::Relu => {
            let zero = Lanes::new(0.0f32);
            let is_shut = x.less_equal(&zero);
            (select_many(is_shut, zero, x), select_many(is_shut, zero, one))
        }
        Function::Tanh => {
            let tanh = bounded_tanh(x);
            (tanh, one - tanh * tanh)
        }
    }
}

#[cube(launch_unchecked)]
fn activate_kernel<E: Float, N: Size>(
    values: &mut [Vector<E, N>],
    slopes: &mut [Vector<E, N>],
    len: usize,
    #[comptime] function: Function,
    #[define(E)] _dtype: ElemType,
) {
    let at = thread() * LANES;
    let (results, own_slopes) = values_and_slopes(load(&*values, 0usize, at, len), function);
    store(values, 0usize, at, len, results);
    store(slopes, 0usize, at, len, own_slopes);
}

pub(crate) struct Multiply {
    pub(crate) len: usize,
}

impl Kernel<1, 1> for Multiply {
    fn cpu(&self, [values]: [&mut [f32]; 1], [factors]: [&[f32]; 1]) {
        vectorised!({ values.iter_mut().zip(factors).for_each(|(value, it)| *value *= it) });
    }

    fn gpu(&self, gpu: &Gpu, [values]: [BufferArg; 1], [factors]: [BufferArg; 1]) {
        let [dtype] = gpu.types();
        // SAFETY: the kernel stays below `len`, the length of both buffers.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(self.len.div_ceil(LANES)),
                multiply_kernel(vector_size([self.len]), values, factors, self.len, dtype)
            )
        }
    }
}

#[cube(launch_unchecked)]
fn multiply_kernel<E: Float, N: Size>(
    values: &mut [Vector<E, N>],
    factors: &[Vector<E, N>],
    len: usize,
    #[define(E)] _dtype: ElemType,
) {
    let at = thread() * LANES;
    let product = load(&*values, 0usize, at, len) * load(factors, 0usize, at, len);
    store(values, 0usize, at, len, product);
}
