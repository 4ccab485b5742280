//! The table `[strategy.compression]`.

use manynode_base::Result;
use manynode_base::settings::{Description, Field, Section};
use manynode_kernels::Codec;

use super::Compression;

const TOP_K: &str = "top-k";

/// How a strategy's compressed values travel, which decides whether `round_result` is a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// They are added up on the way, and the result comes back in the same form.
    AllReduce,
    /// To neighbours, or to a server that answers with whole values.
    Direct,
}

impl Route {
    /// Reads a compression for this route, for the `read` clause of [`settings!`](manynode_base::settings!).
    pub fn reader(self) -> impl FnOnce(Compression, &mut Section, &'static str) -> Compression {
        move |default, section, key| {
            section.section(key, |section| default.read_table(section, self))
        }
    }
}

impl Compression {
    fn kinds() -> [(&'static str, Self); 10] {
        [
            ("none", Self::default()),
            ("f16", Self::f16()),
            ("bf16", Self::bf16()),
            ("fp8", Self::fp8()),
            ("fp4", Self::fp4()),
            ("int8", Self::bits(8)),
            ("int4", Self::bits(4)),
            ("int2", Self::bits(2)),
            ("sign", Self::sign()),
            (TOP_K, Self::top_k(0.03, 4096)),
        ]
    }

    /// `None` for a number of bits that only a program can ask for.
    fn kind(&self) -> Option<&'static str> {
        if self.is_sparse {
            return Some(TOP_K);
        }
        let mut dense = Self::kinds().into_iter().filter(|(_, kind)| !kind.is_sparse);
        dense.find(|(_, kind)| kind.codec == self.codec).map(|(name, _)| name)
    }

    fn read_table(self, section: &mut Section, route: Route) -> Self {
        if self.kind().is_none() && section.peek("kind").is_none() {
            return self;
        }
        let (kind, plain) =
            section.named_choice("kind", self.kind().unwrap_or("none"), &Self::kinds());
        let mut compression = if self.kind() == Some(kind) { self } else { plain };
        if compression.is_none() {
            return compression;
        }
        if compression.is_sparse {
            compression = compression.read_top_k(section);
        } else if route == Route::AllReduce {
            let default = compression.rounds_result.then_some(true);
            compression.rounds_result = section.field("round_result", default).unwrap_or(false);
        }
        let has_feedback = section.get("error_feedback", compression.feedback.is_some());
        let decay = compression.feedback.unwrap_or(1.0);
        Self { feedback: has_feedback.then(|| section.get("decay", decay)), ..compression }
    }

    /// Reads the keys `density`, `chunk` and `bits` of a top-k, with its own values as the defaults.
    #[must_use]
    pub fn read_top_k(mut self, section: &mut Section) -> Self {
        self.codec.density = section.get("density", self.codec.density);
        self.codec.run = section.get("chunk", self.codec.run);
        let bits = section.get("bits", self.bits_per_value());
        let Ok(bits) = bits.try_into() else {
            section.refuse("bits", format!("must be from 1 to 8, or 32, not {bits}"));
            return self;
        };
        self.value_bits(bits)
    }

    fn bits_per_value(&self) -> u64 {
        self.codec.rounding.bits().into()
    }
}

impl Field for Compression {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        Route::AllReduce.reader()(self, section, key)
    }

    fn describe(&self) -> Description {
        let Self { codec: Codec { run, density, .. }, feedback, rounds_result, .. } = self;
        Description::new(self.kind().unwrap_or("int"))
            .with("density", density)
            .with("chunk", run)
            .with("bits", &self.bits_per_value())
            .with("error_feedback", feedback)
            .with("round_result", rounds_result)
    }

    fn check(&self, key: &str) -> Result<()> {
        Compression::check(self, key)
    }
}
