//! Stages of shared memory that are filled in turn, while earlier ones are multiplied.

use cubecl::prelude::*;

use super::{Generation, commit_copies, wait_for_copies};

/// Counts arrivals and copied bytes in shared memory, and starts a new phase once all are there.
/// Only Hopper's kernels use it.
#[derive(Clone, Copy, CubeType)]
pub(crate) struct Barrier {
    pub(super) address: usize,
}

const BARRIER_BYTES: usize = 8;

#[cube]
impl Barrier {
    fn init(&self, #[comptime] arrivals: usize) {
        gpu_asm!("mbarrier.init.shared::cta.b64 [{}], {arrivals};", in(_) self.address);
    }

    pub(super) fn expect_bytes(&self, #[comptime] bytes: usize) {
        gpu_asm!("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [{}], {bytes};", in(_) self.address);
    }

    pub(crate) fn arrive(&self) {
        gpu_asm!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(_) self.address);
    }

    /// Waits for the end of this phase, which is the current one or the one before.
    fn wait(&self, phase: usize) {
        gpu_asm!(
            "{{ .reg .pred is_over;",
            "again: mbarrier.try_wait.parity.shared::cta.b64 is_over, [{address}], {parity};",
            "@!is_over bra again; }}",
            address = in(_) self.address, parity = in(_) phase % 2,
        );
    }
}

/// Turn `t` of a kernel's loop uses stage `t % stages`.
#[derive(CubeType)]
pub(crate) struct Ring {
    start: usize,
    #[cube(comptime)]
    stages: usize,
    #[cube(comptime)]
    stage_bytes: usize,
    #[cube(comptime)]
    generation: Generation,
}

impl Ring {
    /// The shared memory that a ring takes: its stages, and two barriers for each.
    pub(crate) fn bytes(stages: usize, stage_bytes: usize) -> usize {
        stages * (stage_bytes + 2 * BARRIER_BYTES)
    }
}

#[cube]
impl Ring {
    /// On Hopper, `readers` threads release each stage. The whole workgroup must call this.
    pub(crate) fn new(
        start: usize,
        #[comptime] stages: usize,
        #[comptime] stage_bytes: usize,
        #[comptime] readers: usize,
        #[comptime] generation: Generation,
    ) -> Ring {
        let ring = Ring { start, stages, stage_bytes, generation };
        if comptime!(generation.is_hopper()) {
            if UNIT_POS == 0 {
                #[unroll]
                for turn in 0..stages {
                    ring.filled(turn).init(1usize);
                    ring.released(turn).init(readers);
                }
                gpu_asm!("fence.proxy.async.shared::cta;");
            }
            sync_cube();
        }
        ring
    }

    /// The address of this turn's stage.
    pub(crate) fn stage(&self, turn: usize) -> usize {
        self.start + turn % self.stages * self.stage_bytes
    }

    /// Copies into the stage report here, and the thread that began them arrives after the last.
    pub(crate) fn filled(&self, turn: usize) -> Barrier {
        let first = self.start + comptime!(self.stages * self.stage_bytes);
        Barrier { address: first + turn % self.stages * comptime!(2 * BARRIER_BYTES) }
    }

    /// Each reader arrives here when it has done with the stage.
    pub(crate) fn released(&self, turn: usize) -> Barrier {
        Barrier { address: self.filled(turn).address + BARRIER_BYTES }
    }

    /// Whether this thread begins copies, in a kernel that is one warpgroup.
    pub(crate) fn fills_here(&self) -> bool {
        comptime!(!self.generation.is_hopper()) || UNIT_POS == 0
    }

    /// Such a kernel's threads all call this for every turn, also for those past the last.
    pub(crate) fn finish_filling(&self, turn: usize, has_copied: bool) {
        if comptime!(self.generation.is_hopper()) {
            if has_copied {
                self.filled(turn).arrive();
            }
        } else {
            commit_copies();
        }
    }

    pub(crate) fn wait_until_filled(&self, turn: usize) {
        if comptime!(self.generation.is_hopper()) {
            self.filled(turn).wait(turn / self.stages);
        } else {
            wait_for_copies(comptime!(self.stages - 1));
        }
    }

    /// Waits until the stage's last readers have released it.
    pub(crate) fn wait_until_free(&self, turn: usize) {
        // A new barrier takes the odd phase before its first for over.
        self.released(turn).wait(turn / self.stages + 1);
    }
}
