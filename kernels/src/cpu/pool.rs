//! Host memory that is used again, so that a step takes no page faults.
//!
//! Each thread keeps small buffers for itself, since they may still be in its cache. All share the others, since
//! a large pass may run on another thread in each step.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;

use super::line::{Aligned, LINE};

/// From this size on, memory is put on huge pages, and no thread keeps it for itself.
const HUGE_BYTES: usize = 4 << 20;
/// The most that one thread keeps.
const OWN_BYTES: usize = 32 << 20;
/// The most that is held beyond what was ever in use at once. A larger buffer is never kept.
const SLACK_BYTES: usize = 256 << 20;

/// Whole cache lines.
pub(super) enum Memory {
    Heap(Vec<Aligned>),
    Mapped(MmapMut),
}

impl Memory {
    /// On huge pages, memory comes with few faults, and a pass over it does not wait for address translation.
    pub(super) fn zeros(floats: usize) -> Self {
        let lines = floats.div_ceil(LINE);
        let bytes = lines.saturating_mul(size_of::<Aligned>());
        let Some(map) = (bytes >= HUGE_BYTES).then(|| MmapMut::map_anon(bytes).ok()).flatten()
        else {
            return Self::Heap(vec![Aligned([0.0; LINE]); lines]);
        };
        // It is only advice, which a system may have turned off.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Self::Mapped(map)
    }

    #[inline(always)]
    pub(super) fn floats(&self) -> &[f32] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            Self::Mapped(map) => bytemuck::cast_slice(map),
        }
    }

    #[inline(always)]
    pub(super) fn floats_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice_mut(lines),
            Self::Mapped(map) => bytemuck::cast_slice_mut(map),
        }
    }

    fn bytes(&self) -> usize {
        size_of_val(self.floats())
    }
}

/// Room for this many floats, with whatever its last user left in it.
pub(super) fn take(floats: usize) -> Memory {
    let bytes = floats.div_ceil(LINE).saturating_mul(size_of::<Aligned>());
    let own = OWN.with_borrow_mut(|own| own.take(bytes));
    own.or_else(|| shared().take(bytes)).unwrap_or_else(|| Memory::zeros(floats))
}

/// For memory from [`take`].
pub(super) fn give_back(memory: Memory) {
    // While a thread exits, its own pool may be gone already.
    if memory.bytes() < HUGE_BYTES && OWN.try_with(|_| ()).is_ok() {
        OWN.with_borrow_mut(|own| own.put(memory));
    } else {
        shared().put(memory);
    }
}

/// Gives the system the host's memory that waits to be used again, but for a little on each thread.
pub fn release_host_memory() {
    let mut shared = shared();
    *shared = Shared { lent: shared.lent, ..Shared::EMPTY };
}

thread_local! {
    static OWN: RefCell<Own> = RefCell::default();
}

#[derive(Default)]
struct Own {
    by_size: BTreeMap<usize, Vec<Memory>>,
    bytes: usize,
}

impl Own {
    fn take(&mut self, bytes: usize) -> Option<Memory> {
        self.by_size.get_mut(&bytes)?.pop().inspect(|_| self.bytes -= bytes)
    }

    fn put(&mut self, memory: Memory) {
        if self.bytes + memory.bytes() > OWN_BYTES {
            *self = Self::default();
        }
        self.bytes += memory.bytes();
        self.by_size.entry(memory.bytes()).or_default().push(memory);
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        let mut shared = shared();
        std::mem::take(&mut self.by_size).into_values().flatten().for_each(|it| shared.put(it));
    }
}

fn shared() -> MutexGuard<'static, Shared> {
    static SHARED: Mutex<Shared> = Mutex::new(Shared::EMPTY);
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Its sizes count bytes. What a thread keeps for itself counts as lent.
struct Shared {
    /// By size, and then by the turn in which it came back.
    spare: BTreeMap<(usize, u64), Memory>,
    turn: u64,
    idle: usize,
    lent: usize,
    most_lent: usize,
}

impl Shared {
    const EMPTY: Self = Self { spare: BTreeMap::new(), turn: 0, idle: 0, lent: 0, most_lent: 0 };

    /// Without a buffer of this size, it makes room for the one that the caller will ask the system for.
    fn take(&mut self, bytes: usize) -> Option<Memory> {
        self.lent = self.lent.saturating_add(bytes);
        self.most_lent = self.most_lent.max(self.lent);
        if let Some((&newest, _)) = self.spare.range((bytes, 0)..=(bytes, self.turn)).next_back() {
            self.idle -= bytes;
            return self.spare.remove(&newest);
        }
        let unused = self.most_lent - self.lent;
        if self.idle > unused + SLACK_BYTES {
            self.free_oldest(unused + SLACK_BYTES / 2);
        }
        None
    }

    fn put(&mut self, memory: Memory) {
        let bytes = memory.bytes();
        self.lent -= bytes;
        if bytes <= SLACK_BYTES {
            self.idle += bytes;
            self.turn += 1;
            self.spare.insert((bytes, self.turn), memory);
        }
    }

    fn free_oldest(&mut self, kept: usize) {
        let mut keys = Vec::from_iter(self.spare.keys().copied());
        keys.sort_unstable_by_key(|&(_, turn)| std::cmp::Reverse(turn));
        while self.idle > kept
            && let Some(oldest) = keys.pop()
        {
            self.idle -= oldest.0;
            self.spare.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has buffers of these megabytes at once, and says how many of them the system had to give.
    fn pass(pool: &mut Shared, megabytes: &[usize]) -> usize {
        let taken = Vec::from_iter(megabytes.iter().map(|size| (size, pool.take(size << 20))));
        let fresh = taken.iter().filter(|(_, memory)| memory.is_none()).count();
        for (size, memory) in taken {
            pool.put(memory.unwrap_or_else(|| Memory::zeros(size << 18)));
        }
        fresh
    }

    #[test]
    fn a_pass_of_any_size_gets_its_memory_again() {
        let mut pool = Shared::EMPTY;
        let sizes = [100, 100, 100, 60, 60, 200];
        assert_eq!([pass(&mut pool, &sizes), pass(&mut pool, &sizes)], [6, 0]);
    }

    #[test]
    fn sizes_that_never_return_do_not_pile_up() {
        let mut pool = Shared::EMPTY;
        for size in 10..100 {
            assert_eq!(pass(&mut pool, &[size, 5]), if size == 10 { 2 } else { 1 });
            let held: usize = pool.spare.values().map(Memory::bytes).sum();
            assert!(held == pool.idle && held <= ((size + 5) << 20) + SLACK_BYTES, "{held}");
        }
    }
}
