//! The card's memory, and the checks on how a workgroup uses its shared part.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::Result;
use crate::opcode::Opcode;

/// A generic address has its space in the highest byte. Global addresses are the host's.
const SHARED: u64 = 1 << 56;
const LOCAL: u64 = 2 << 56;
const PARAMETERS: u64 = 3 << 56;
const ALIGNMENT: usize = 512;

static ALLOCATIONS: Mutex<BTreeMap<u64, Vec<u8>>> = Mutex::new(BTreeMap::new());

pub(crate) fn allocate(bytes: usize) -> u64 {
    upload(bytes, [].into_iter())
}

/// The address of `bytes` new bytes, which start with `content`.
pub(crate) fn upload(bytes: usize, content: impl Iterator<Item = u8>) -> u64 {
    let mut memory = vec![0; bytes + ALIGNMENT];
    let start = memory.as_ptr().align_offset(ALIGNMENT);
    memory[start..].iter_mut().zip(content).for_each(|(place, byte)| *place = byte);
    let address = memory[start..].as_mut_ptr() as u64;
    ALLOCATIONS.lock().unwrap().insert(address, memory);
    address
}

pub(crate) fn free(address: u64) {
    ALLOCATIONS.lock().unwrap().remove(&address);
}

/// What makes a generic address of one in the instruction's space.
pub(crate) fn window(opcode: &Opcode) -> u64 {
    let of_space = |space: &str| match space {
        "shared" => Some(SHARED),
        "local" => Some(LOCAL),
        "param" => Some(PARAMETERS),
        _ => None,
    };
    opcode.find(of_space).unwrap_or(0)
}

/// The warps that have used two bytes of shared memory, as one bit each.
#[derive(Clone, Copy, Default)]
struct Uses {
    /// The barrier after which they did.
    barrier: u32,
    readers: u32,
    writers: u32,
    awaits_copy: bool,
}

/// What a workgroup can reach.
pub(crate) struct Memory {
    global: Vec<Range<u64>>,
    parameters: Vec<u8>,
    local: Vec<Vec<u8>>,
    shared: Vec<u8>,
    uses: Vec<Uses>,
    barriers: u32,
}

impl Memory {
    pub(crate) fn new(parameters: &[u8], local: Vec<Vec<u8>>, shared_bytes: usize) -> Self {
        let allocations = ALLOCATIONS.lock().unwrap();
        let range = |(&start, it): (&u64, &Vec<u8>)| start..start + (it.len() - ALIGNMENT) as u64;
        Self {
            global: allocations.iter().map(range).collect(),
            parameters: parameters.into(),
            local,
            // What was never written is not a number.
            shared: vec![0xff; shared_bytes],
            uses: vec![Uses::default(); shared_bytes.div_ceil(2)],
            barriers: 0,
        }
    }

    pub(crate) fn pass_barrier(&mut self) {
        self.barriers += 1;
    }

    pub(crate) fn read(&mut self, thread: usize, address: u64, bytes: usize) -> Result<u128> {
        let mut value = [0; 16];
        value[..bytes].copy_from_slice(self.access(thread, address, bytes, false)?);
        Ok(u128::from_le_bytes(value))
    }

    pub(crate) fn write(
        &mut self,
        thread: usize,
        address: u64,
        bytes: usize,
        value: u128,
    ) -> Result<()> {
        self.access(thread, address, bytes, true)?.copy_from_slice(&value.to_le_bytes()[..bytes]);
        Ok(())
    }

    /// A copy may land at any time until it is waited for, so it counts as a write at both ends.
    pub(crate) fn start_copy(&mut self, thread: usize, address: u64, bytes: usize) -> Result<()> {
        self.access(thread, address, bytes, true)?;
        self.uses_of(address, bytes).iter_mut().for_each(|uses| uses.awaits_copy = true);
        Ok(())
    }

    pub(crate) fn end_copy(
        &mut self,
        thread: usize,
        address: u64,
        bytes: usize,
        value: u128,
    ) -> Result<()> {
        self.uses_of(address, bytes).iter_mut().for_each(|uses| uses.awaits_copy = false);
        self.write(thread, address, bytes, value)
    }

    fn uses_of(&mut self, address: u64, bytes: usize) -> &mut [Uses] {
        let start = (address - SHARED) as usize;
        &mut self.uses[start / 2..(start + bytes).div_ceil(2)]
    }

    fn access(
        &mut self,
        thread: usize,
        address: u64,
        bytes: usize,
        writes: bool,
    ) -> Result<&mut [u8]> {
        if !address.is_multiple_of(bytes as u64) {
            return Err(format!("{address:#x} is not a multiple of {bytes}"));
        }
        let start = (address % SHARED) as usize;
        let found = match address - start as u64 {
            SHARED if start + bytes <= self.shared.len() => {
                self.note_use(thread, address, bytes, writes)?;
                self.shared.get_mut(start..start + bytes)
            }
            LOCAL => self.local[thread].get_mut(start..start + bytes),
            PARAMETERS => self.parameters.get_mut(start..start + bytes),
            _ if self
                .global
                .iter()
                .any(|it| it.contains(&address) && address + bytes as u64 <= it.end) =>
            {
                // SAFETY: the bytes lie in an allocation, which the caller leaves alone during a launch.
                Some(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) })
            }
            _ => None,
        };
        found.ok_or_else(|| format!("there is no memory at {address:#x}"))
    }

    fn note_use(&mut self, thread: usize, address: u64, bytes: usize, writes: bool) -> Result<()> {
        let warp = 1 << (thread / crate::WARP);
        let barrier = self.barriers;
        for uses in self.uses_of(address, bytes) {
            if uses.awaits_copy {
                return Err(format!("a copy to {address:#x} has not been waited for"));
            }
            if uses.barrier != barrier {
                *uses = Uses { barrier, ..Uses::default() };
            }
            let rivals = if writes { uses.writers | uses.readers } else { uses.writers };
            if rivals & !warp != 0 {
                return Err(format!("two warps race on {address:#x}"));
            }
            *(if writes { &mut uses.writers } else { &mut uses.readers }) |= warp;
        }
        Ok(())
    }
}

/// Eight neighbouring threads reach their 16 bytes at once only if no two of those share banks.
pub(crate) fn require_no_bank_conflict(addresses: &[u64]) -> Result<()> {
    for together in addresses.chunks(8) {
        let banks = together.iter().fold(0u8, |banks, address| banks | 1 << (address / 16 % 8));
        if (banks.count_ones() as usize) < together.len() {
            return Err(format!("a bank conflict among {together:x?}"));
        }
    }
    Ok(())
}
