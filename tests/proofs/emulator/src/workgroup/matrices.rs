//! The instructions on matrices that a warp holds together, after NVIDIA's manual of PTX.

use super::Warp;
use crate::memory::{self, Memory};
use crate::number::{Rounding, Type};
use crate::opcode::Opcode;
use crate::program::{Instruction, Operand};
use crate::{Result, WARP};

pub(crate) fn execute(
    instruction: &Instruction,
    warp: &mut Warp,
    memory: &mut Memory,
) -> Result<()> {
    let opcode = &instruction.opcode;
    match opcode.name() {
        "ldmatrix" => load_squares(instruction, warp, memory),
        "mma" if !(opcode.has("m16n8k16") && opcode.parts[4..6] == ["row", "col"]) => {
            Err("an unknown shape".into())
        }
        "wmma" if !opcode.has("mma") => move_fragment(instruction, warp, memory),
        _ => multiply(instruction, warp),
    }
}

/// `ldmatrix`: threads `8i` to `8i + 7` name the rows of square `i`, which has 8 x 8 values of 16 bits.
fn load_squares(instruction: &Instruction, warp: &mut Warp, memory: &mut Memory) -> Result<()> {
    let targets = &instruction.operands[0].registers;
    let lanes = 0..8 * targets.len();
    let addresses: Vec<_> = lanes.map(|lane| warp.address(instruction, 1, lane)).collect();
    memory::require_no_bank_conflict(&addresses)?;
    let is_transposed = instruction.opcode.has("trans");
    for (&target, addresses) in targets.iter().zip(addresses.chunks(8)) {
        let rows = addresses.iter().map(|&address| memory.read(warp.first_thread, address, 16));
        let rows: Vec<_> = rows.collect::<Result<_>>()?;
        let value = |row: usize, column: usize| {
            let (row, column) = if is_transposed { (column, row) } else { (row, column) };
            u64::from((rows[row] >> (16 * column)) as u16)
        };
        warp.registers[target] = std::array::from_fn(|lane| {
            value(lane / 4, lane % 4 * 2) | value(lane / 4, lane % 4 * 2 + 1) << 16
        });
    }
    Ok(())
}

/// The left factor, the right one, or the sums.
#[derive(Clone, Copy)]
enum Role {
    A,
    B,
    C,
}

/// How a warp's registers hold a matrix.
struct Fragment {
    role: Role,
    rows: usize,
    columns: usize,
    ty: Type,
    /// The manual fixes the layout for `mma`. That of `wmma` is hidden, so any will do.
    is_for_mma: bool,
}

/// Where one value of a fragment lies.
struct Place {
    lane: usize,
    register: usize,
    shift: u32,
    row: usize,
    column: usize,
}

impl Fragment {
    fn new(opcode: &Opcode, role: Role, ty: Type) -> Result<Self> {
        let shape = |part: &str| {
            let sides = part.strip_prefix('m')?.split(['n', 'k']).map(|side| side.parse().ok());
            <[usize; 3]>::try_from(sides.collect::<Option<Vec<_>>>()?).ok()
        };
        let [m, n, k] = opcode.find(shape).ok_or("no shape")?;
        let (rows, columns) = match role {
            Role::A => (m, k),
            Role::B => (k, n),
            Role::C => (m, n),
        };
        Ok(Self { role, rows, columns, ty, is_for_mma: opcode.name() == "mma" })
    }

    /// The row and column of a thread's value number `at`.
    fn position(&self, lane: usize, at: usize) -> (usize, usize) {
        if !self.is_for_mma {
            let number = at * WARP + lane;
            return (number / self.columns, number % self.columns);
        }
        let group = lane / 4;
        let in_pair = lane % 4 * 2 + at % 2;
        match self.role {
            Role::A | Role::C => (group + at / 2 % 2 * 8, in_pair + at / 4 * 8),
            Role::B => (in_pair + at / 2 * 8, group),
        }
    }

    fn places(&self, operand: &Operand) -> impl Iterator<Item = Place> {
        let in_register = 4 / self.ty.bytes();
        (0..self.rows * self.columns).map(move |number| {
            let (at, lane) = (number / WARP, number % WARP);
            let (row, column) = self.position(lane, at);
            let shift = (at % in_register) as u32 * self.ty.bits();
            Place { lane, register: operand.registers[at / in_register], shift, row, column }
        })
    }

    /// Row after row.
    fn values(&self, operand: &Operand, warp: &Warp) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        for place in self.places(operand) {
            let bits = warp.registers[place.register][place.lane] >> place.shift;
            values[place.row * self.columns + place.column] = self.ty.float(bits) as f32;
        }
        values
    }
}

impl Place {
    fn set(&self, bits: u64, warp: &mut Warp) {
        let register = &mut warp.registers[self.register][self.lane];
        *register = (*register % (1 << self.shift)) | (bits << self.shift);
    }
}

fn multiply(instruction: &Instruction, warp: &mut Warp) -> Result<()> {
    let Instruction { opcode, operands, .. } = instruction;
    // `wmma` does not name factors that have `f16`.
    let factors = if opcode.types.len() == 2 { Type::F16 } else { opcode.types[1] };
    let a = Fragment::new(opcode, Role::A, factors)?;
    let b = Fragment::new(opcode, Role::B, factors)?;
    let c = Fragment::new(opcode, Role::C, opcode.types[0])?;
    let left = a.values(&operands[1], warp);
    let right = b.values(&operands[2], warp);
    let mut sums = c.values(&operands[3], warp);
    for (sums, left) in sums.chunks_mut(c.columns).zip(left.chunks(a.columns)) {
        for (left, right) in left.iter().zip(right.chunks(b.columns)) {
            sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
        }
    }
    for place in c.places(&operands[0]) {
        let sum = sums[place.row * c.columns + place.column];
        place.set(c.ty.round(sum.into(), Rounding::Nearest), warp);
    }
    Ok(())
}

/// `wmma.load` and `wmma.store`.
fn move_fragment(instruction: &Instruction, warp: &mut Warp, memory: &mut Memory) -> Result<()> {
    let Instruction { opcode, operands, .. } = instruction;
    let role = match opcode.parts[2].as_str() {
        "a" => Role::A,
        "b" => Role::B,
        _ => Role::C,
    };
    let fragment = Fragment::new(opcode, role, opcode.types[0])?;
    let stores = opcode.has("store");
    let start = warp.address(instruction, usize::from(!stores), 0);
    let bytes = fragment.ty.bytes();
    let stride = warp.value(&operands[2], 0) as u32 as usize * bytes;
    if !start.is_multiple_of(32) || !stride.is_multiple_of(16) {
        return Err(format!("rows at {start:#x}, {stride} bytes apart, are not aligned"));
    }
    let [of_row, of_column] = if opcode.has("row") { [stride, bytes] } else { [bytes, stride] };
    for place in fragment.places(&operands[usize::from(stores)]) {
        let address = start + (place.row * of_row + place.column * of_column) as u64;
        if stores {
            let bits = warp.registers[place.register][place.lane] >> place.shift;
            memory.write(warp.first_thread, address, bytes, bits.into())?;
        } else {
            place.set(memory.read(warp.first_thread, address, bytes)? as u64, warp);
        }
    }
    Ok(())
}
