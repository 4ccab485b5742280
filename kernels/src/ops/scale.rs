//! The plainest in-place pass: the yardstick for the other kernels' bandwidth.

use cubecl::prelude::*;

use crate::launch::{Gpu, Kernel, LANES, Lanes, dispatch, launch, thread};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Result, Rows, cpu};

/// Multiplies every value by `factor`, which must be finite, reading and writing each once.
pub fn scale(rows: &mut Rows, factor: f32) -> Result<()> {
    let height = rows.rows();
    for_pieces([rows], [], Reach::alike, |Piece { stride, .. }, rows, []| {
        launch(Scale { factor, len: height * stride }, rows, []);
    })
}

struct Scale {
    factor: f32,
    len: usize,
}

impl Kernel<1, 0> for Scale {
    fn cpu(&self, [data]: [&mut [f32]; 1], []: [&[f32]; 0]) {
        cpu::scale(data, self.factor);
    }

    fn gpu(&self, gpu: &Gpu, [data]: [BufferArg; 1], []: [BufferArg; 0]) {
        let vectors = self.len / LANES;
        // SAFETY: the kernel stays below `vectors`, the buffer's length.
        unsafe { dispatch!(gpu, gpu.threads(vectors), scale_kernel(data, vectors, self.factor)) }
    }
}

#[cube(launch_unchecked)]
fn scale_kernel(data: &mut [Lanes], vectors: usize, factor: f32) {
    let at = thread();
    if at < vectors {
        data[at] *= Lanes::new(factor);
    }
}
