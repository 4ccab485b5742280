//! Reads the PTX that NVRTC writes for a module with one kernel.

use std::collections::HashMap;
use std::ops::Range;

use crate::arithmetic::{self, Function};
use crate::memory;
use crate::number::Type;
use crate::opcode::Opcode;

/// One register, or several in braces. Numbers and names of memory are registers that never change.
#[derive(Clone)]
pub(crate) struct Operand {
    pub(crate) registers: Vec<usize>,
    /// What an address adds to its register.
    pub(crate) offset: u64,
}

pub(crate) struct Instruction {
    pub(crate) text: String,
    /// A register, and the value that it must have.
    pub(crate) guard: Option<(usize, u64)>,
    pub(crate) opcode: Opcode,
    pub(crate) operands: Vec<Operand>,
    pub(crate) function: Option<Function>,
}

#[derive(Default)]
pub(crate) struct Program {
    pub(crate) name: String,
    /// The bytes of each.
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) local_bytes: usize,
    pub(crate) instructions: Vec<Instruction>,
    /// What each register starts with.
    pub(crate) initial: Vec<u64>,
    pub(crate) registers: HashMap<String, usize>,
}

impl Program {
    pub(crate) fn parse(text: &str) -> Self {
        let lines = text.lines().map(|line| line.split("//").next().unwrap_or_default());
        let text = lines.collect::<Vec<_>>().join("\n");
        let (globals, kernel) = text.split_once(".entry").expect("a module has a kernel");
        let (name, kernel) = kernel.split_once('(').expect("a kernel has parameters");
        let (parameters, kernel) = kernel.split_once(')').expect("the parameters end");
        let (_, body) = kernel.split_once('{').expect("a kernel has a body");

        let mut program = Self { name: name.trim().into(), ..Self::default() };
        globals.lines().for_each(|line| program.declare(line));
        parameters.split(',').for_each(|parameter| program.declare(parameter));
        let skipped = std::env::var("EMULATED_SKIP").ok();
        for statement in body.split(';') {
            let statement = program.after_labels(statement);
            if statement.starts_with('.') {
                program.declare(statement);
            } else if !skipped.as_ref().is_some_and(|start| statement.starts_with(start)) {
                let instruction = program.instruction(statement);
                program.instructions.extend(instruction);
            }
        }
        program
    }

    /// Scopes are passed over, since no name that they declare is used after them.
    fn after_labels<'a>(&mut self, statement: &'a str) -> &'a str {
        let statement = statement.trim_start_matches(['{', '}', ' ', '\t', '\n']);
        match statement.split_once(':') {
            Some((label, rest)) if !label.contains(['.', ' ']) => {
                self.define(label, self.instructions.len() as u64);
                self.after_labels(rest)
            }
            _ => statement,
        }
    }

    /// Gives a parameter or a piece of memory its address in its own space.
    fn declare(&mut self, declaration: &str) {
        let (declaration, content) = declaration.split_once('=').unwrap_or((declaration, ""));
        let words: Vec<_> =
            declaration.split([' ', '\t', '\n', ';']).filter(|it| !it.is_empty()).collect();
        let Some(ty) = words.iter().find_map(|word| Type::named(word.strip_prefix('.')?)) else {
            return;
        };
        let last = words[words.len() - 1];
        let (name, len) = last.trim_end_matches(']').split_once('[').unwrap_or((last, "1"));
        let bytes = ty.bytes() * len.parse().unwrap_or(0);
        let address = if words.contains(&".param") {
            let start = self.parameters.last().map_or(0, |it| it.end.next_multiple_of(16));
            self.parameters.push(start..start + bytes);
            start as u64
        } else if words.contains(&".local") {
            self.local_bytes = bytes;
            0
        } else if words.contains(&".shared") {
            assert!(words.contains(&".extern"), "CubeCL's shared memory is one dynamic block");
            0
        } else if words.contains(&".global") {
            let numbers = content.split(|it: char| !it.is_ascii_digit());
            memory::upload(bytes, numbers.filter_map(|number| number.parse().ok()))
        } else {
            return;
        };
        self.define(name, address);
    }

    fn instruction(&mut self, text: &str) -> Option<Instruction> {
        let (first, rest) = first_word(text)?;
        let (guard, (opcode, operands)) = match first.strip_prefix('@') {
            Some(guard) => {
                let register = self.register(guard.trim_start_matches('!'));
                (Some((register, u64::from(!guard.starts_with('!')))), first_word(rest)?)
            }
            None => (None, (first, rest)),
        };
        let parts: Vec<String> = opcode.split('.').map(Into::into).collect();
        let types = parts.iter().filter_map(|part| Type::named(part)).collect();
        let opcode = Opcode { parts, types };
        let mut is_in_braces = false;
        let operands = operands.split(|letter| {
            is_in_braces = letter == '{' || (is_in_braces && letter != '}');
            letter == ',' && !is_in_braces
        });
        Some(Instruction {
            text: text.into(),
            guard,
            function: arithmetic::function(&opcode),
            opcode,
            operands: operands.map(|operand| self.operand(operand)).collect(),
        })
    }

    fn operand(&mut self, text: &str) -> Operand {
        let text = text.trim_matches(['{', '}', '[', ']', ' ', '\t', '\n']);
        let (names, offset) = text.split_once('+').unwrap_or((text, "0"));
        let registers = names.split([',', '|']).map(|name| self.register(name.trim())).collect();
        Operand { registers, offset: number(offset.trim()).unwrap_or(0) }
    }

    fn register(&mut self, name: &str) -> usize {
        *self.registers.entry(name.into()).or_insert_with(|| {
            // A register that is read before it is written is not a number in any float type.
            self.initial.push(number(name).unwrap_or(u64::MAX));
            self.initial.len() - 1
        })
    }

    fn define(&mut self, name: &str, value: u64) {
        let register = self.register(name);
        self.initial[register] = value;
    }
}

fn first_word(text: &str) -> Option<(&str, &str)> {
    let text = text.trim();
    let end = text.find([' ', '\t', '\n', '{', '%', '[']).filter(|_| !text.starts_with('@'));
    let end = end.or(text.find(char::is_whitespace)).unwrap_or(text.len());
    (end > 0).then(|| text.split_at(end))
}

/// An integer, or the bits of a float.
fn number(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D" | "0x" | "0X", digits)) => {
            u64::from_str_radix(digits, 16).ok()
        }
        _ => text.parse::<i128>().ok().map(|value| value as u64),
    }
}
