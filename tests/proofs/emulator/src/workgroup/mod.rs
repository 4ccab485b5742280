//! Runs a kernel: one workgroup after another, and each of its warps in turn up to the next barrier.

mod matrices;

use std::collections::VecDeque;

use crate::memory::{self, Memory};
use crate::program::{Instruction, Operand, Program};
use crate::{Result, WARP};

/// Where a thread is once it has returned.
const ENDED: usize = usize::MAX;

pub(crate) struct Launch<'a> {
    pub(crate) program: &'a Program,
    pub(crate) groups: [u64; 3],
    pub(crate) threads: [u64; 3],
    pub(crate) shared_bytes: usize,
    pub(crate) parameters: Vec<u8>,
}

fn position(number: u64, [x, y, _]: [u64; 3]) -> [u64; 3] {
    [number % x, number / x % y, number / x / y]
}

impl Launch<'_> {
    pub(crate) fn run(&self) -> Result<()> {
        let threads = self.threads.iter().product::<u64>() as usize;
        for group in 0..self.groups.iter().product() {
            let local = vec![vec![0xff; self.program.local_bytes]; threads];
            let mut memory = Memory::new(&self.parameters, local, self.shared_bytes);
            let firsts = (0..threads).step_by(WARP);
            let mut warps: Vec<_> = firsts.map(|first| self.warp(group, first, threads)).collect();
            while !warps.is_empty() {
                warps
                    .iter_mut()
                    .try_for_each(|warp| warp.run_to_barrier(self.program, &mut memory))?;
                warps.retain(|warp| warp.next != [ENDED; WARP]);
                memory.pass_barrier();
            }
        }
        Ok(())
    }

    fn warp(&self, group: u64, first_thread: usize, threads: usize) -> Warp {
        let mut registers: Vec<_> = self.program.initial.iter().map(|&it| [it; WARP]).collect();
        let mut set = |name: &str, value: &dyn Fn(usize) -> u64| {
            if let Some(&register) = self.program.registers.get(name) {
                registers[register] = std::array::from_fn(value);
            }
        };
        set("%laneid", &|lane| lane as u64);
        set("WARP_SZ", &|_| WARP as u64);
        for (at, axis) in ["x", "y", "z"].into_iter().enumerate() {
            let thread = |lane| position((first_thread + lane) as u64, self.threads)[at];
            set(&format!("%tid.{axis}"), &thread);
            set(&format!("%ntid.{axis}"), &|_| self.threads[at]);
            set(&format!("%ctaid.{axis}"), &|_| position(group, self.groups)[at]);
            set(&format!("%nctaid.{axis}"), &|_| self.groups[at]);
        }
        Warp {
            first_thread,
            registers,
            next: std::array::from_fn(|lane| if first_thread + lane < threads { 0 } else { ENDED }),
            open_copies: Vec::new(),
            committed_copies: VecDeque::new(),
        }
    }
}

/// What `cp.async` has read, and not yet written.
struct PendingCopy {
    thread: usize,
    to: u64,
    bytes: usize,
    value: u128,
}

pub(crate) struct Warp {
    pub(crate) first_thread: usize,
    pub(crate) registers: Vec<[u64; WARP]>,
    /// Each thread's next instruction.
    next: [usize; WARP],
    open_copies: Vec<PendingCopy>,
    committed_copies: VecDeque<Vec<PendingCopy>>,
}

/// Whether all threads of a warp must reach the instruction before any goes on.
fn is_collective(instruction: &Instruction) -> bool {
    let name = instruction.opcode.name();
    instruction.function.is_none() && matches!(name, "bar" | "shfl" | "ldmatrix" | "mma" | "wmma")
}

impl Warp {
    /// The threads that are furthest behind go first, which brings those that parted together again.
    fn run_to_barrier(&mut self, program: &Program, memory: &mut Memory) -> Result<()> {
        let mut lanes = Vec::with_capacity(WARP);
        loop {
            let live = || self.next.into_iter().filter(|&at| at != ENDED);
            let Some(first) = live().min() else { return Ok(()) };
            let is_free = |&at: &usize| !is_collective(&program.instructions[at]);
            let at = match is_free(&first) || live().all(|at| at == first) {
                true => first,
                false => {
                    live().filter(is_free).min().ok_or("a warp's threads wait for each other")?
                }
            };
            let instruction = &program.instructions[at];
            lanes.clear();
            for lane in 0..WARP {
                if self.next[lane] == at {
                    self.next[lane] += 1;
                    let holds =
                        |(guard, value): (usize, u64)| self.registers[guard][lane] & 1 == value;
                    if instruction.guard.is_none_or(holds) {
                        lanes.push(lane);
                    }
                }
            }
            if instruction.opcode.name() == "bar" && !instruction.opcode.has("warp") {
                return Ok(());
            }
            if !lanes.is_empty() {
                let done = self.execute(instruction, &lanes, memory);
                done.map_err(|fault| format!("{fault}, in `{}`", instruction.text))?;
            }
        }
    }

    pub(crate) fn value(&self, operand: &Operand, lane: usize) -> u64 {
        self.registers[operand.registers[0]][lane].wrapping_add(operand.offset)
    }

    /// The generic address. One in shared memory may come in a register of 32 bits.
    pub(crate) fn address(&self, instruction: &Instruction, operand: usize, lane: usize) -> u64 {
        let value = self.value(&instruction.operands[operand], lane);
        match memory::window(&instruction.opcode) {
            0 => value,
            window => window + u64::from(value as u32),
        }
    }

    /// The registers' lowest `bits` each, with those of the first lowest.
    fn packed(&self, operand: &Operand, bits: usize, lane: usize) -> u128 {
        let part = |&register: &usize| u128::from(self.registers[register][lane]) % (1 << bits);
        operand.registers.iter().rev().fold(0, |packed, register| packed << bits | part(register))
    }

    fn unpack(&mut self, value: u128, operand: &Operand, bits: usize, lane: usize) {
        for (at, &register) in operand.registers.iter().enumerate() {
            self.registers[register][lane] = ((value >> (at * bits)) % (1 << bits)) as u64;
        }
    }

    fn execute(
        &mut self,
        instruction: &Instruction,
        lanes: &[usize],
        memory: &mut Memory,
    ) -> Result<()> {
        let Instruction { opcode, operands, .. } = instruction;
        let target = operands[0].registers[0];
        if let Some(function) = &instruction.function {
            let sources =
                [1, 2, 3, 4].map(|at| operands.get(at).map_or(target, |it| it.registers[0]));
            for &lane in lanes {
                self.registers[target][lane] = function(sources.map(|it| self.registers[it][lane]));
            }
            return Ok(());
        }
        match opcode.name() {
            "bar" | "membar" | "fence" => {}
            "bra" => {
                lanes.iter().for_each(|&it| self.next[it] = self.registers[target][it] as usize)
            }
            "ret" | "exit" => lanes.iter().for_each(|&lane| self.next[lane] = ENDED),
            "activemask" => {
                self.registers[target] = [lanes.iter().map(|lane| 1 << lane).sum(); WARP]
            }
            "shfl" => self.shuffle(instruction)?,
            "cp" => self.copy(instruction, lanes, memory)?,
            "ldmatrix" | "mma" | "wmma" if lanes.len() == WARP => {
                matrices::execute(instruction, self, memory)?;
            }
            _ => lanes.iter().try_for_each(|&lane| self.move_bits(instruction, lane, memory))?,
        }
        Ok(())
    }

    fn move_bits(
        &mut self,
        instruction: &Instruction,
        lane: usize,
        memory: &mut Memory,
    ) -> Result<()> {
        let Instruction { opcode, operands, .. } = instruction;
        let (Some(ty), [to, from]) = (opcode.types.first(), &operands[..]) else {
            return Err("an unknown instruction".into());
        };
        let bits = ty.bits() as usize;
        let thread = self.first_thread + lane;
        match opcode.name() {
            "mov" => {
                let value = self.packed(from, bits / from.registers.len(), lane);
                self.unpack(value, to, bits / to.registers.len(), lane);
            }
            "cvta" => {
                let window = memory::window(opcode);
                let shift = if opcode.has("to") { window.wrapping_neg() } else { window };
                self.registers[to.registers[0]][lane] = self.value(from, lane).wrapping_add(shift);
            }
            "ld" => {
                let address = self.address(instruction, 1, lane);
                let value = memory.read(thread, address, ty.bytes() * to.registers.len())?;
                for (at, &register) in to.registers.iter().enumerate() {
                    self.registers[register][lane] =
                        ty.integer((value >> (at * bits)) as u64) as u64;
                }
            }
            "st" => {
                let address = self.address(instruction, 0, lane);
                let bytes = ty.bytes() * from.registers.len();
                memory.write(thread, address, bytes, self.packed(from, bits, lane))?;
            }
            _ => return Err("an unknown instruction".into()),
        }
        Ok(())
    }

    fn shuffle(&mut self, instruction: &Instruction) -> Result<()> {
        let Instruction { opcode, operands, .. } = instruction;
        let values = self.registers[operands[1].registers[0]];
        for lane in 0..WARP {
            let other = self.value(&operands[2], lane) as usize % WARP;
            let source = match opcode.parts[2].as_str() {
                "idx" => other,
                "bfly" => lane ^ other,
                _ => return Err("an unknown shuffle".into()),
            };
            self.registers[operands[0].registers[0]][lane] = values[source];
        }
        Ok(())
    }

    /// `cp.async`. Each copy lands as late as it may.
    fn copy(
        &mut self,
        instruction: &Instruction,
        lanes: &[usize],
        memory: &mut Memory,
    ) -> Result<()> {
        let Instruction { opcode, operands, .. } = instruction;
        if opcode.has("commit_group") {
            self.committed_copies.push_back(std::mem::take(&mut self.open_copies));
        } else if opcode.has("wait_group") {
            let running = self.value(&operands[0], 0) as usize;
            let done = self.committed_copies.len().saturating_sub(running);
            for copy in self.committed_copies.drain(..done).flatten() {
                memory.end_copy(copy.thread, copy.to, copy.bytes, copy.value)?;
            }
        } else {
            let targets: Vec<_> =
                lanes.iter().map(|&lane| self.address(instruction, 0, lane)).collect();
            memory::require_no_bank_conflict(&targets)?;
            for (&lane, to) in lanes.iter().zip(targets) {
                let thread = self.first_thread + lane;
                let bytes = self.value(&operands[2], lane) as usize;
                let value = match self.value(&operands[operands.len() - 1], lane) as u32 {
                    0 => 0,
                    read => memory.read(thread, self.value(&operands[1], lane), read as usize)?,
                };
                memory.start_copy(thread, to, bytes)?;
                self.open_copies.push(PendingCopy { thread, to, bytes, value });
            }
        }
        Ok(())
    }
}
