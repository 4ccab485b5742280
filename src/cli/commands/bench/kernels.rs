//! Each kernel beside a plain in-place pass over the same buffers, and beside Burn's own operations.

use std::time::Duration;

use burn::tensor::{Device, Distribution, Tensor};
use manynode::{Result, Rows};
use manynode_base::{host_memory, listener};
use manynode_kernels::{self as kernels, Guard, Policy, Reduction, RowStep, device};
use serde::Serialize;

use super::cases::CASES;
use super::timing::{Spread, Timer};

/// Few wide rows, a middle, and many narrow ones; each is 64 MB, which every device can bind.
const SIZES: [[usize; 2]; 3] = [[8, 2_000_000], [64, 250_000], [1024, 15_600]];
const BUFFER_BYTES: u64 = 64_000_000;
/// A GPU whose driver does not say is taken to have this much memory.
const ASSUMED_GPU_BYTES: u64 = 4 << 30;
const SAMPLES: u32 = 15;
const BURN_SAMPLES: usize = 3;

#[derive(Serialize)]
pub(super) struct KernelResult {
    pub(super) kernel: &'static str,
    pub(super) nodes: usize,
    pub(super) width: usize,
    /// The bytes that the operation must read and write, over its time.
    pub(super) gb_per_second: Spread,
    pub(super) in_place_gb_per_second: Spread,
    /// The median ratio of the two above, taken sample by sample.
    pub(super) share: f64,
    pub(super) burn_gb_per_second: Option<Spread>,
}

/// The buffers of one kernel, as rows and as Burn's tensors.
pub(super) struct Buffers<T> {
    pub(super) fleet: Vec<T>,
    pub(super) single: [T; 2],
}

pub(super) struct Context {
    pub(super) mean: Reduction,
    pub(super) steps: Vec<Option<RowStep>>,
    pub(super) guard: Guard,
}

pub(super) type WithBurn = fn(&mut Buffers<Tensor<2>>);

pub(super) struct Case {
    pub(super) name: &'static str,
    /// The buffers with a row for each node.
    pub(super) buffers: usize,
    /// How many times it must move one such buffer, and one single row.
    pub(super) traffic: [f64; 2],
    pub(super) ours: fn(&mut Buffers<Rows>, &mut Context) -> Result<()>,
    /// `None` where Burn would have to sort on the host.
    pub(super) burn: Option<WithBurn>,
}

pub(super) fn names() -> Vec<&'static str> {
    CASES.iter().map(|case| case.name).collect()
}

pub(super) fn measure(
    device: &Device,
    budget: Duration,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<KernelResult>> {
    let wanted = CASES.iter().filter(|case| is_wanted(case.name));
    if device::is_cpu(device) || device::is_software(device) {
        let needed = wanted.clone().map(|case| case.copies() * BUFFER_BYTES).max().unwrap_or(0);
        host_memory::require_for_run(needed, None, "measure less with `--only`")?;
    }
    wanted
        .flat_map(|case| SIZES.map(|size| (case, size)))
        .map(|(case, [nodes, width])| {
            case.measure([nodes, width * case.widening(device)], device, budget)
        })
        .collect()
}

impl Case {
    /// Each buffer is there as rows and as a tensor, and Burn's operations make temporaries.
    fn copies(&self) -> u64 {
        2 * self.buffers as u64 + 4
    }

    /// The cache of a large GPU holds 64 MB, so there the rows are widened to 1 GB, or as far as fits.
    fn widening(&self, device: &Device) -> usize {
        if device::is_cpu(device) || device::is_software(device) {
            return 1;
        }
        let memory = device::gpu_memory(device).unwrap_or(ASSUMED_GPU_BYTES);
        let most = (memory * 3 / 4 / self.copies()).min(device::binding_limit(device) as u64);
        [16, 8, 4, 2].into_iter().find(|&factor| factor as u64 * BUFFER_BYTES <= most).unwrap_or(1)
    }

    fn measure(
        &self,
        [nodes, width]: [usize; 2],
        device: &Device,
        budget: Duration,
    ) -> Result<KernelResult> {
        listener::status(format!("measuring {} on {nodes} x {width}", self.name));
        let tensor = |rows| Tensor::random([rows, width], Distribution::Uniform(0.5, 1.0), device);
        let mut tensors = Buffers {
            fleet: (0..self.buffers).map(|_| tensor(nodes)).collect(),
            single: [tensor(1), tensor(1)],
        };
        let shape = Rows::zeros(nodes, width, device)?;
        let copy = |tensor: &Tensor<2>| -> Result<Rows> {
            let mut rows = shape.zeros_like(tensor.dims()[0])?;
            rows.assign(0, 0, tensor.clone())?;
            Ok(rows)
        };
        let single = [copy(&tensors.single[0])?, copy(&tensors.single[1])?];
        let mut rows =
            Buffers { fleet: tensors.fleet.iter().map(copy).collect::<Result<_>>()?, single };
        let mut context = Context {
            mean: Reduction::mean(&[(0..nodes).collect()]),
            steps: vec![Some(RowStep { lr: 1e-3, count: 10 }); nodes],
            guard: Guard::new(nodes, Policy::default(), device),
        };

        let mut ours = |rows: &mut Buffers<Rows>| (self.ours)(rows, &mut context);
        let in_place = |rows: &mut Buffers<Rows>| {
            Ok(rows.fleet.iter_mut().try_for_each(|buffer| kernels::scale(buffer, 1.0))?)
        };
        let mut burn = || {
            self.burn.iter().for_each(|burn| burn(&mut tensors));
            Ok(())
        };
        let sample = budget / (2 * SAMPLES);
        let timers = [
            Timer::new(device, sample, || ours(&mut rows))?,
            Timer::new(device, sample, || in_place(&mut rows))?,
        ];
        let row_gb = (width * size_of::<f32>()) as f64 / 1e9;
        let moved = (self.traffic[0] * nodes as f64 + self.traffic[1]) * row_gb;
        let passed = (2 * self.buffers * nodes) as f64 * row_gb;
        // The two take turns, so that both see the machine in the same mood.
        let pair = |_| {
            Ok((
                moved / timers[0].seconds(|| ours(&mut rows))?,
                passed / timers[1].seconds(|| in_place(&mut rows))?,
            ))
        };
        let pairs: Vec<_> = (0..SAMPLES).map(pair).collect::<Result<_>>()?;
        let burn_timer = Timer::new(device, sample, &mut burn)?;
        let of_burn: Vec<_> = (0..BURN_SAMPLES)
            .map(|_| Ok(moved / burn_timer.seconds(&mut burn)?))
            .collect::<Result<_>>()?;
        Ok(KernelResult {
            kernel: self.name,
            nodes,
            width,
            gb_per_second: Spread::of(pairs.iter().map(|pair| pair.0)),
            in_place_gb_per_second: Spread::of(pairs.iter().map(|pair| pair.1)),
            share: Spread::of(pairs.iter().map(|(ours, in_place)| ours / in_place)).median,
            burn_gb_per_second: self.burn.map(|_| Spread::of(of_burn)),
        })
    }
}
