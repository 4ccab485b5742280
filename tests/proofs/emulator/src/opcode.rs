//! The name of an instruction, with its modifiers and types.

use crate::number::Type;

/// Such as `ld.global.v4.f32`.
pub(crate) struct Opcode {
    pub(crate) parts: Vec<String>,
    pub(crate) types: Vec<Type>,
}

impl Opcode {
    pub(crate) fn name(&self) -> &str {
        &self.parts[0]
    }

    pub(crate) fn has(&self, part: &str) -> bool {
        self.parts.iter().any(|it| it == part)
    }

    pub(crate) fn find<T>(&self, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        self.parts.iter().find_map(|part| read(part))
    }

    pub(crate) fn is_on_pairs(&self) -> bool {
        self.has("f16x2") || self.has("bf16x2")
    }
}
