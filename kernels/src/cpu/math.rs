//! Arithmetic without branches or library calls, which the compiler can vectorise.

use burn::tensor::bf16;

/// The same value.
#[inline(always)]
pub(crate) fn widen(half: bf16) -> f32 {
    f32::from_bits(u32::from(half.to_bits()) << 16)
}

/// `e^x` for `x <= 0`, within two units in the last place. Below `e^-87` it is zero.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let power = shifted - ROUND;
    let rest = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, x));
    let mut series: f32 = 1.0 / 5040.0;
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, term);
    }
    let two_to_the_power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * two_to_the_power }
}

/// `1 / (1 + e^-x)`. Only `e^-|x|` is taken, which cannot overflow.
#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// The hyperbolic tangent, with a relative error below 4e-7. It is a ratio of two polynomials, with the
/// minimax coefficients that Eigen publishes.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let x = x.clamp(-7.998_811_7, 7.998_811_7);
    let square = x * x;
    let mut above = -2.760_768_4e-16f32;
    let mut below = 1.198_258_4e-6f32;
    for term in [
        2.000_188e-13,
        -8.604_672e-11,
        5.122_297_3e-8,
        1.485_722_35e-5,
        6.372_619_5e-4,
        4.893_524_6e-3,
    ] {
        above = above.mul_add(square, term);
    }
    for term in [1.185_347_1e-4, 2.268_434_7e-3, 4.893_525e-3] {
        below = below.mul_add(square, term);
    }
    x * above / below
}

/// The natural logarithm of a positive, normal `x`.
#[inline(always)]
pub(crate) fn ln(x: f32) -> f32 {
    // Splits `x` into a power of two and a rest from 1/√2 to √2.
    let power = (x.to_bits() as i32 - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let rest = f32::from_bits((x.to_bits() as i32 - (power << 23)) as u32);
    let ratio = (rest - 1.0) / (rest + 1.0);
    let mut series: f32 = 2.0 / 9.0;
    for term in [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        series = series.mul_add(ratio * ratio, term);
    }
    (power as f32).mul_add(std::f32::consts::LN_2, ratio * series)
}

/// The normal distribution's tail is a polynomial in `1 / (1 + TAIL_SCALE · |x|)`, times its density
/// (Abramowitz and Stegun, formula 7.1.26). The terms start with the highest.
pub(crate) const TAIL_SCALE: f32 = 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2;
pub(crate) const TAIL_TERMS: [f32; 5] =
    [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6];

/// The distribution and density of the standard normal at `x`, within 3e-7.
#[inline(always)]
pub(crate) fn normal_cdf_and_density(x: f32) -> (f32, f32) {
    use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
    let bell = exp(-0.5 * x * x);
    let t = 1.0 / x.abs().mul_add(TAIL_SCALE, 1.0);
    let [mut series, terms @ ..] = TAIL_TERMS;
    for term in terms {
        series = series.mul_add(t, term);
    }
    let tail = 0.5 * series * t * bell;
    (if x < 0.0 { tail } else { 1.0 - tail }, bell * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for step in 0..87_000 {
            let x = step as f32 * -1e-3;
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn tanh_and_ln_are_right_to_seven_digits() {
        for x in (1..100_000).map(|step| (step as f32 * 4e-5).powi(2)) {
            let errors = [
                f64::from(tanh(-x)) / f64::from(-x).tanh() - 1.0,
                (f64::from(ln(x)) - f64::from(x).ln()) / f64::from(x).ln().abs().max(1e-3),
            ];
            assert!(errors.iter().all(|error| error.abs() < 4e-7), "{x}: {errors:?}");
        }
        assert!(tanh(f32::INFINITY) == 1.0 && tanh(f32::NAN).is_nan());
    }
}
