//! Sixteen floats, in as many registers as the instruction set needs for them.
//!
//! The compiler vectorises a plain loop well only if it is long. This is for short rows, and for sums whose
//! order must be the same on every processor.

use std::ops::{Add, Div, Index, IndexMut, Mul, Sub};

use pulp::{MemMask, Simd};

/// The floats in a cache line.
pub(crate) const LINE: usize = 16;

/// Adding this rounds to an integer, and leaves the exponent of that power of two in the low bits.
const ROUND: f32 = 12_582_912.0 + 127.0;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(super) struct Aligned(pub(super) [f32; LINE]);

#[derive(Clone, Copy)]
pub(crate) struct Line<S> {
    simd: S,
    values: Aligned,
}

/// Makes lines for one instruction set. [`with_lines`] gives one.
#[derive(Clone, Copy)]
pub(crate) struct Lines<S>(pub(crate) S);

/// As [`vectorised`](super::vectorised), for a block that needs [`Lines`].
macro_rules! with_lines {
    (|$lines:ident| $body:block) => {
        match $crate::cpu::instructions::best() {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4(simd) => with_lines!(simd, $lines, $body),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3(simd) => with_lines!(simd, $lines, $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon(simd) => with_lines!(simd, $lines, $body),
            _ => with_lines!(pulp::Scalar::new(), $lines, $body),
        }
    };
    ($simd:expr, $lines:ident, $body:block) => {{
        let $lines = $crate::cpu::line::Lines($simd);
        $lines.compile(
            #[inline(always)]
            || $body,
        )
    }};
}
pub(crate) use with_lines;

impl<S: Simd> Lines<S> {
    /// See [`dispatch`](super::dispatch) for the bound.
    #[inline(always)]
    pub(crate) fn compile<T>(self, body: impl FnOnce() -> T) -> T {
        self.0.vectorize(body)
    }

    #[inline(always)]
    pub(crate) fn of(self, values: [f32; LINE]) -> Line<S> {
        Line { simd: self.0, values: Aligned(values) }
    }

    #[inline(always)]
    pub(crate) fn splat(self, value: f32) -> Line<S> {
        let mut line = self.of([0.0; LINE]);
        line.vectors().fill(self.0.splat_f32s(value));
        line
    }

    /// The first sixteen values. If there are fewer, zeros follow them.
    #[inline(always)]
    pub(crate) fn read(self, values: &[f32]) -> Line<S> {
        let mut line = self.splat(0.0);
        let is_whole = values.len() >= LINE;
        for (at, vector) in line.vectors().iter_mut().enumerate() {
            let start = at * S::F32_LANES;
            if is_whole || start + S::F32_LANES <= values.len() {
                let values = &values[start..start + S::F32_LANES];
                *vector = bytemuck::pod_read_unaligned(bytemuck::cast_slice(values));
            } else if start < values.len() {
                *vector = load_part(self.0, &values[start..]);
            }
        }
        line
    }

    /// The sum of the products of `left` and `right`, which have one length.
    #[inline(always)]
    pub(crate) fn dot(self, left: &[f32], right: &[f32]) -> f32 {
        let mut sums = self.splat(0.0);
        for_lines!(at in left.len() => {
            sums = self.read(&left[at]).mul_add(self.read(&right[at]), sums);
        });
        sums.sum()
    }
}

/// A vector that starts with these few values, and goes on with zeros.
#[inline(always)]
pub(super) fn load_part<S: Simd>(simd: S, values: &[f32]) -> S::f32s {
    if S::F32_LANES < LINE {
        return simd.partial_load_f32s(values);
    }
    // SAFETY: the mask has only the lanes of `values`.
    unsafe { simd.mask_load_ptr_f32s(mask_of_first(simd, values.len()), values.as_ptr()) }
}

/// Writes as much of a vector as `out` has room for.
#[inline(always)]
pub(super) fn store_part<S: Simd>(simd: S, out: &mut [f32], vector: S::f32s) {
    if S::F32_LANES < LINE {
        return simd.partial_store_f32s(out, vector);
    }
    // SAFETY: the mask has only the lanes of `out`.
    unsafe { simd.mask_store_ptr_f32s(mask_of_first(simd, out.len()), out.as_mut_ptr(), vector) }
}

/// Given only the mask, `pulp` uses one instruction in place of a call. That is faster with AVX-512 alone.
#[inline(always)]
fn mask_of_first<S: Simd>(simd: S, lanes: usize) -> MemMask<S::m32s> {
    MemMask::new(simd.mask_between_m32s(0, lanes.min(LINE) as u32).mask())
}

/// Applies an expression to the vectors of some lines, which it knows by the lines' names.
macro_rules! each_vector {
    ($simd:expr, [$($line:ident),+] => $vector:expr) => {{
        let mut result = Lines($simd).splat(0.0);
        $(let mut $line = $line;)+
        for (at, out) in result.vectors().iter_mut().enumerate() {
            $(let $line = $line.vectors()[at];)+
            *out = $vector;
        }
        result
    }};
}

/// Joins the upper half of a line's lanes to the lower, until one is left. The steps are written out, since a
/// loop over them may go through memory.
macro_rules! fold {
    ($line:expr, |$lower:ident, $upper:ident| $joined:expr) => {{
        let mut line = $line;
        fold!(line, 8, |$lower, $upper| $joined);
        fold!(line, 4, |$lower, $upper| $joined);
        fold!(line, 2, |$lower, $upper| $joined);
        fold!(line, 1, |$lower, $upper| $joined);
        // Were it read from the line, the compiler would keep that lane apart in the loop that made the line.
        bytemuck::cast_slice::<_, f32>(&[line.vectors()[0]])[0]
    }};
    ($line:ident, $half:literal, |$lower:ident, $upper:ident| $joined:expr) => {{
        let simd = $line.simd;
        let vectors = $line.vectors();
        for at in 0..usize::div_ceil($half, S::F32_LANES) {
            let $lower = vectors[at];
            let $upper = match $half / S::F32_LANES {
                0 => simd.rotate_left_f32s($lower, $half),
                apart => vectors[at + apart],
            };
            vectors[at] = $joined;
        }
    }};
}

impl<S: Simd> Line<S> {
    #[inline(always)]
    fn vectors(&mut self) -> &mut [S::f32s] {
        let vectors = std::ptr::from_mut(&mut self.values).cast();
        // SAFETY: a vector is plain floats, at most sixteen, and is aligned to no more than its size.
        unsafe { std::slice::from_raw_parts_mut(vectors, LINE / S::F32_LANES) }
    }

    #[inline(always)]
    pub(crate) fn values(self) -> [f32; LINE] {
        self.values.0
    }

    /// Writes as many values as `out` has room for.
    #[inline(always)]
    pub(crate) fn write(mut self, out: &mut [f32]) {
        let simd = self.simd;
        let is_whole = out.len() >= LINE;
        for (at, &mut vector) in self.vectors().iter_mut().enumerate() {
            let start = at * S::F32_LANES;
            if is_whole || start + S::F32_LANES <= out.len() {
                out[start..start + S::F32_LANES].copy_from_slice(bytemuck::cast_slice(&[vector]));
            } else if start < out.len() {
                store_part(simd, &mut out[start..], vector);
            }
        }
    }

    /// `self * factor + term`, rounded once.
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, term: Self) -> Self {
        let (simd, own) = (self.simd, self);
        each_vector!(simd, [own, factor, term] => simd.mul_add_f32s(own, factor, term))
    }

    /// `then` in the lanes that are below `limit`, and `otherwise` in the others, as in those with a NaN.
    #[inline(always)]
    pub(crate) fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        let (simd, own) = (self.simd, self);
        each_vector!(simd, [own, limit, then, otherwise] => {
            simd.select_f32s(simd.less_than_f32s(own, limit), then, otherwise)
        })
    }

    /// The larger in each lane. A NaN in `other` is passed over.
    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        self.if_below(other, other, self)
    }

    /// Its first `count` lanes, and then those of `rest`.
    #[inline(always)]
    pub(crate) fn first(self, count: usize, rest: Self) -> Self {
        const SET_THEN_CLEAR: [[u32; LINE]; 2] = [[u32::MAX; LINE], [0; LINE]];
        let (simd, own) = (self.simd, self);
        // The compiler would turn a selection into a masked store, which is slow on AMD's processors.
        let bits = &SET_THEN_CLEAR.as_flattened()[LINE - count.min(LINE)..][..LINE];
        let mask = Lines(simd).read(bytemuck::cast_slice(bits));
        each_vector!(simd, [own, rest, mask] => {
            simd.or_f32s(simd.and_f32s(mask, own), simd.and_f32s(simd.not_f32s(mask), rest))
        })
    }

    #[inline(always)]
    pub(crate) fn sum(self) -> f32 {
        let simd = self.simd;
        fold!(self, |lower, upper| simd.add_f32s(lower, upper))
    }

    #[inline(always)]
    pub(crate) fn largest(self) -> f32 {
        let simd = self.simd;
        fold!(self, |lower, upper| simd.select_f32s(
            simd.less_than_f32s(lower, upper),
            upper,
            lower
        ))
    }

    /// `2^x` for `x` up to 127, within two units in the last place. Below `2^-126` it is zero.
    #[inline(always)]
    pub(crate) fn exp2(self) -> Self {
        let lines = Lines(self.simd);
        let rounded = self + lines.splat(ROUND);
        let power = rounded.power_of_two(self - (rounded - lines.splat(ROUND)));
        self.if_below(lines.splat(-126.0), lines.splat(0.0), power)
    }

    /// `e^x` for `x` up to 88, within two units in the last place. Below `e^-87` it is zero.
    #[inline(always)]
    pub(crate) fn exp(self) -> Self {
        const HIGH: f32 = std::f32::consts::LOG2_E;
        const LOW: f32 = (std::f64::consts::LOG2_E - HIGH as f64) as f32;
        let lines = Lines(self.simd);
        let rounded = self.mul_add(lines.splat(HIGH), lines.splat(ROUND));
        let rest = self.mul_add(lines.splat(HIGH), lines.splat(ROUND) - rounded);
        let power = rounded.power_of_two(self.mul_add(lines.splat(LOW), rest));
        self.if_below(lines.splat(-87.0), lines.splat(0.0), power)
    }

    /// `2^(whole + rest)`, where `self` is `whole + ROUND` and `rest` lies from -1/2 to 1/2.
    #[inline(always)]
    fn power_of_two(self, rest: Self) -> Self {
        let (simd, own) = (self.simd, self);
        // The polynomial with the least relative error there.
        let mut series = Lines(simd).splat(1.326_472_7e-3);
        #[expect(clippy::approx_constant, reason = "the fit moves this term away from ln 2")]
        for term in [9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0] {
            series = series.mul_add(rest, Lines(simd).splat(term));
        }
        let power = each_vector!(simd, [own] => {
            let bits = simd.transmute_u32s_f32s(own);
            simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(23)))
        });
        series * power
    }
}

macro_rules! operator {
    ($name:ident, $method:ident, $of_vectors:ident) => {
        impl<S: Simd> $name for Line<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                let (simd, own) = (self.simd, self);
                each_vector!(simd, [own, other] => simd.$of_vectors(own, other))
            }
        }
    };
}
operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);

/// Runs a block for the [`Span`] of each line in `0..len`. It is compiled once for whole lines, whose length is
/// then known, and once for a shorter last one.
macro_rules! for_lines {
    ($at:ident in $len:expr => $body:block) => {{
        let len: usize = $len;
        let whole = len / $crate::cpu::line::LINE;
        for line in 0..whole {
            let $at = $crate::cpu::line::Span::whole(line);
            $body
        }
        if !len.is_multiple_of($crate::cpu::line::LINE) {
            let $at = $crate::cpu::line::Span::last(len);
            $body
        }
    }};
}
pub(crate) use for_lines;

/// The place of a line in a row, by which slices can be indexed.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Span {
    #[inline(always)]
    pub(crate) fn whole(line: usize) -> Self {
        Self { start: line * LINE, len: LINE }
    }

    /// What a row of `len` has after its whole lines.
    #[inline(always)]
    pub(crate) fn last(len: usize) -> Self {
        Self { start: len / LINE * LINE, len: len % LINE }
    }

    /// The same line of a row that begins at `start`.
    #[inline(always)]
    pub(crate) fn after(self, start: usize) -> Self {
        Self { start: start + self.start, ..self }
    }
}

impl Index<Span> for [f32] {
    type Output = [f32];

    #[inline(always)]
    fn index(&self, at: Span) -> &[f32] {
        &self[at.start..at.start + at.len]
    }
}

impl IndexMut<Span> for [f32] {
    #[inline(always)]
    fn index_mut(&mut self, at: Span) -> &mut [f32] {
        &mut self[at.start..at.start + at.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a line makes of `values`, in a buffer that is one longer.
    #[inline(always)]
    fn worked_out<S: Simd>(lines: Lines<S>, values: &[f32]) -> Vec<f32> {
        let line = lines.read(values);
        let mixed = (line.mul_add(line, line) / lines.splat(3.0)).max(line).first(5, line.exp2());
        let mut out = vec![line.sum(); values.len() + 1];
        mixed.write(&mut out[..values.len()]);
        out
    }

    #[test]
    fn every_width_of_vector_gives_the_same_bits_at_every_length() {
        for len in 0..=LINE {
            let values: Vec<_> = (0..len).map(|at| (at as f32 * 1.7).sin() * 3.0).collect();
            let expected = worked_out(Lines(pulp::Scalar::new()), &values);
            assert!((expected[len] - values.iter().sum::<f32>()).abs() < 1e-5);
            assert_eq!(with_lines!(|lines| { worked_out(lines, &values) }), expected);
            assert_eq!(worked_out(Lines(pulp::Scalar128b), &values), expected);
            assert_eq!(worked_out(Lines(pulp::Scalar512b), &values), expected);
        }
    }

    #[test]
    fn powers_are_within_two_units_in_the_last_place() {
        let exp2 = |x: f32| with_lines!(|lines| { lines.splat(x).exp2().largest() });
        let exp = |x: f32| with_lines!(|lines| { lines.splat(x).exp().largest() });
        for x in (-87_000..1000).map(|step| step as f32 / 1000.0) {
            let exact = f64::from(x);
            for ratio in [f64::from(exp2(x)) / exact.exp2(), f64::from(exp(x)) / exact.exp()] {
                assert!((ratio - 1.0).abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {ratio}");
            }
        }
        assert_eq!([0.0, f32::NEG_INFINITY].map(exp2), [1.0, 0.0]);
        assert_eq!([0.0, f32::NEG_INFINITY].map(exp), [1.0, 0.0]);
        assert!(exp2(f32::NAN).is_nan() && exp(f32::NAN).is_nan());
    }
}
