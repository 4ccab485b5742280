//! Dropout masks from keys.

use cubecl::ir::ElemType;
use cubecl::prelude::*;
use manynode_base::Key;

use crate::cpu::vectorised;
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, again, dispatch, launch, thread};
use crate::random::{device_draw, draw, threshold};

/// Keys reach a GPU among a kernel's scalars, which saves an upload. This many go into one launch.
pub(crate) const KEYS_PER_LAUNCH: usize = 64;

/// For each node, `len` factors that are zero with some probability, and otherwise keep the mean.
#[derive(Clone, Debug, Default)]
pub(crate) struct Masks {
    /// Without any, every factor is one.
    keys: Vec<[u32; 2]>,
    len: usize,
    threshold: u32,
    factor: f32,
}

impl Masks {
    /// Masks for `values` values of all nodes together, or `None` if nothing would be dropped.
    pub(crate) fn new(probability: f64, keys: &[Key], values: usize) -> Option<Self> {
        assert!(
            (0.0..1.0).contains(&probability),
            "dropout: probability {probability} is outside [0, 1)"
        );
        if probability == 0.0 {
            return None;
        }
        let nodes = keys.len();
        assert!(
            values > 0 && values.is_multiple_of(nodes),
            "dropout: {values} values for {nodes} nodes"
        );
        let keep = 1.0 - probability;
        Some(Self {
            keys: keys.iter().map(|key| key.words()).collect(),
            len: values / nodes,
            threshold: threshold(keep),
            factor: (1.0 / keep) as f32,
        })
    }

    pub(crate) fn nodes(&self) -> usize {
        self.keys.len()
    }

    pub(crate) fn apply(&self, mut values: Buffer) -> Buffer {
        launch(self.clone(), [&mut values], []);
        values
    }

    /// Masks a run of one node's values, which is from `start` on among those of all nodes.
    #[inline(always)]
    pub(crate) fn apply_on_host(&self, start: usize, values: &mut [f32]) {
        let Some(&key) = self.keys.get(start / self.len.max(1)) else { return };
        let first = (start % self.len) as u32;
        for (index, value) in values.iter_mut().enumerate() {
            let is_kept = draw(key, first + index as u32) <= self.threshold;
            *value *= if is_kept { self.factor } else { 0.0 };
        }
    }

    /// The masks of up to [`KEYS_PER_LAUNCH`] nodes from `first_node` on.
    pub(crate) fn arg(&self, first_node: usize) -> DeviceMasksLaunch {
        let keys = &self.keys[first_node..];
        // Each number of keys is a kernel of its own, so there are few.
        let sizes = [0, 1, 8, KEYS_PER_LAUNCH];
        let count = sizes.into_iter().find(|&it| it >= keys.len()).unwrap_or(KEYS_PER_LAUNCH);
        let words =
            |half: usize| (0..count).map(|at| keys.get(at).map_or(0, |key| key[half])).collect();
        DeviceMasksLaunch::new(words(0), words(1), self.len, self.threshold, self.factor)
    }
}

/// [`Masks`] in a kernel.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct DeviceMasks {
    low_words: Sequence<u32>,
    high_words: Sequence<u32>,
    len: usize,
    threshold: u32,
    factor: f32,
}

/// The mask of a run of one node's values.
#[derive(CubeType)]
pub(crate) struct DeviceMask {
    low: u32,
    high: u32,
    first: usize,
}

#[cube]
impl DeviceMasks {
    /// For the run that is from `start` on among the values of all nodes.
    pub(crate) fn of_run(&self, start: usize) -> DeviceMask {
        let len = self.len.max(1usize);
        let mut low = 0u32;
        let mut high = 0u32;
        #[unroll]
        for node in 0..self.low_words.len() {
            low = select(start / len == node, self.low_words[node], low);
            high = select(start / len == node, self.high_words[node], high);
        }
        DeviceMask { low, high, first: start % len }
    }

    /// Masks the four values from `column` of the run on.
    pub(crate) fn apply(&self, mask: &DeviceMask, column: usize, values: Lanes) -> Lanes {
        let keys = self.low_words.len();
        let mut factors = Lanes::new(1.0f32);
        if comptime!(keys > 0) {
            #[unroll]
            for lane in 0..LANES {
                let bits = device_draw(mask.low, mask.high, (mask.first + column + lane) as u32);
                factors.insert(lane, select(bits <= self.threshold, self.factor, 0.0f32));
            }
        }
        values * factors
    }
}

impl Kernel<1, 0> for Masks {
    fn cpu(&self, [values]: [&mut [f32]; 1], []: [&[f32]; 0]) {
        for (node, values) in values.chunks_exact_mut(self.len).enumerate() {
            vectorised!({ self.apply_on_host(node * self.len, values) });
        }
    }

    fn gpu(&self, gpu: &Gpu, [values]: [BufferArg; 1], []: [BufferArg; 0]) {
        let [dtype] = gpu.types();
        for first_node in (0..self.nodes()).step_by(KEYS_PER_LAUNCH) {
            let nodes = KEYS_PER_LAUNCH.min(self.nodes() - first_node);
            let size = vector_size([self.len]);
            let masks = self.arg(first_node);
            // SAFETY: the kernel stays within these nodes, each of which has `len` values.
            unsafe {
                dispatch!(
                    gpu,
                    gpu.threads(nodes * self.len.div_ceil(LANES)),
                    dropout_kernel(size, again(&values), masks, first_node, nodes, dtype)
                )
            }
        }
    }
}

#[cube(launch_unchecked)]
fn dropout_kernel<E: Float, N: Size>(
    values: &mut [Vector<E, N>],
    masks: &DeviceMasks,
    first_node: usize,
    nodes: usize,
    #[define(E)] _dtype: ElemType,
) {
    let node = thread() / masks.len.div_ceil(LANES);
    let column = thread() % masks.len.div_ceil(LANES) * LANES;
    if node < nodes {
        let start = (first_node + node) * masks.len;
        let mask = masks.of_run(node * masks.len);
        let masked = masks.apply(&mask, column, load(&*values, start, column, masks.len));
        store(values, start, column, masks.len, masked);
    }
}
