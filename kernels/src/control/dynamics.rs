//! The equations of Gymnasium's classic control tasks, in `f32`.
//!
//! Each function is compiled twice: as plain Rust, without branches so that it vectorises, and by CubeCL.

use std::f32::consts::{FRAC_2_PI, PI, TAU};

use cubecl::prelude::*;

/// The most values in an observation.
pub const OBSERVATIONS: usize = 6;

/// A task's state; one with two values leaves the others zero.
pub type State = [f32; 4];

/// A classic control task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "they have Gymnasium's names")]
pub enum Control {
    CartPole,
    Pendulum,
    Acrobot,
    MountainCar,
}

impl Control {
    /// The values in an observation.
    #[inline(always)]
    pub fn observations(self) -> usize {
        [4, 3, 6, 2][self as usize]
    }

    /// The discrete actions, or 1 for a continuous one.
    #[inline(always)]
    pub fn outputs(self) -> usize {
        [2, 1, 3, 1][self as usize]
    }

    /// The steps after which an episode is truncated.
    #[inline(always)]
    pub fn time_limit(self) -> usize {
        [500, 200, 500, 999][self as usize]
    }

    /// What a policy sees of `state`, followed by zeros.
    #[inline(always)]
    pub fn observe(self, [a, b, c, d]: State) -> [f32; OBSERVATIONS] {
        observe(a, b, c, d, self).into()
    }

    /// The next state, the reward, and whether the episode has terminated. `push` is -1, 0 or 1 for a
    /// discrete action, and otherwise the action as a share of its limit.
    #[inline(always)]
    pub fn step(self, [a, b, c, d]: State, push: f32) -> (State, f32, bool) {
        let (a, b, c, d, reward, is_over) = step(a, b, c, d, push, self);
        ([a, b, c, d], reward, is_over)
    }
}

/// The sine and cosine, within 2e-7 for angles up to a few hundred.
#[cube]
#[inline(always)]
pub(crate) fn sin_cos(angle: f32) -> (f32, f32) {
    let quarters = (angle * FRAC_2_PI + 0.5f32).floor();
    // π/2 in two parts, of which the first has few enough bits for an exact product.
    let x = (angle - quarters * 1.570_312_5f32) - quarters * 4.838_268e-4f32;
    let q = x * x;
    let sine = x + x
        * q
        * (-1.666_666_7e-1f32
            + q * (8.333_334e-3f32 + q * (-1.984_127e-4f32 + q * 2.755_732e-6f32)));
    let cosine = 1.0f32
        + q * (-0.5f32
            + q * (4.166_666_8e-2f32 + q * (-1.388_888_9e-3f32 + q * 2.480_158_8e-5f32)));
    let quadrant = quarters - 4.0f32 * (quarters * 0.25f32).floor();
    let is_odd = (quadrant == 1.0f32) | (quadrant == 3.0f32);
    let first = select(is_odd, cosine, sine);
    let second = select(is_odd, -sine, cosine);
    (select(quadrant >= 2.0f32, -first, first), select(quadrant >= 2.0f32, -second, second))
}

#[cube]
#[inline(always)]
pub(super) fn limit(value: f32, bound: f32) -> f32 {
    select(value > bound, bound, select(value < -bound, -bound, value))
}

/// The same angle, from -π to π.
#[cube]
#[inline(always)]
fn wrap(angle: f32) -> f32 {
    angle - TAU * ((angle + PI) / TAU).floor()
}

#[cube]
#[inline(always)]
pub(super) fn observe(
    a: f32,
    b: f32,
    c: f32,
    d: f32,
    #[comptime] control: Control,
) -> (f32, f32, f32, f32, f32, f32) {
    let (sin_a, cos_a) = sin_cos(a);
    let (sin_b, cos_b) = sin_cos(b);
    // Outside a pendulum's state, `c` and `d` are zero.
    match control {
        Control::Pendulum => (cos_a, sin_a, b, c, c, c),
        Control::Acrobot => (cos_a, sin_a, cos_b, sin_b, c, d),
        _ => (a, b, c, d, a * 0.0f32, a * 0.0f32),
    }
}

#[cube]
#[inline(always)]
pub(super) fn step(
    a: f32,
    b: f32,
    c: f32,
    d: f32,
    push: f32,
    #[comptime] control: Control,
) -> (f32, f32, f32, f32, f32, bool) {
    match control {
        Control::CartPole => cart_pole(a, b, c, d, push),
        Control::Pendulum => pendulum(a, b, c, push),
        Control::Acrobot => acrobot(a, b, c, d, push),
        Control::MountainCar => mountain_car(a, b, c, push),
    }
}

/// A pole of 0.1 kg and 1 m on a cart of 1 kg that is pushed with 10 N, by Euler steps of 20 ms.
#[cube]
#[inline(always)]
fn cart_pole(
    place: f32,
    speed: f32,
    angle: f32,
    spin: f32,
    push: f32,
) -> (f32, f32, f32, f32, f32, bool) {
    let (sine, cosine) = sin_cos(angle);
    let drive = (10.0f32 * push + 0.05f32 * spin * spin * sine) / 1.1f32;
    let turning = (9.8f32 * sine - cosine * drive)
        / (0.5f32 * (1.333_333_4f32 - 0.1f32 * cosine * cosine / 1.1f32));
    let moving = drive - 0.05f32 * turning * cosine / 1.1f32;
    let next_place = place + 0.02f32 * speed;
    let next_angle = angle + 0.02f32 * spin;
    let is_over = (next_place.abs() > 2.4f32) | (next_angle.abs() > 0.209_439_51f32);
    (
        next_place,
        speed + 0.02f32 * moving,
        next_angle,
        spin + 0.02f32 * turning,
        select(is_over, 1.0f32, 1.0f32),
        is_over,
    )
}

/// A rod of 1 kg and 1 m under a torque of at most 2, by steps of 50 ms. It never terminates.
#[cube]
#[inline(always)]
fn pendulum(angle: f32, spin: f32, zero: f32, push: f32) -> (f32, f32, f32, f32, f32, bool) {
    let torque = 2.0f32 * limit(push, 1.0f32);
    let (sine, _) = sin_cos(angle);
    let cost = wrap(angle) * wrap(angle) + 0.1f32 * spin * spin + 0.001f32 * torque * torque;
    let next_spin = limit(spin + (15.0f32 * sine + 3.0f32 * torque) * 0.05f32, 8.0f32);
    (angle + 0.05f32 * next_spin, next_spin, zero, zero, -cost, cost < 0.0f32)
}

/// The angular accelerations of two links of 1 kg and 1 m, as in Sutton and Barto's book.
#[cube]
#[inline(always)]
fn swing(upper: f32, lower: f32, upper_spin: f32, lower_spin: f32, torque: f32) -> (f32, f32) {
    let (sine, cosine) = sin_cos(lower);
    let (upper_sine, _) = sin_cos(upper);
    let (tip_sine, _) = sin_cos(upper + lower);
    let inertia = 3.5f32 + cosine;
    let coupling = 1.25f32 + 0.5f32 * cosine;
    let lower_pull = 4.9f32 * tip_sine;
    let upper_pull =
        14.7f32 * upper_sine + lower_pull - sine * lower_spin * (0.5f32 * lower_spin + upper_spin);
    let lower_change = (torque + coupling / inertia * upper_pull
        - 0.5f32 * upper_spin * upper_spin * sine
        - lower_pull)
        / (1.25f32 - coupling * coupling / inertia);
    (-(coupling * lower_change + upper_pull) / inertia, lower_change)
}

/// One Runge-Kutta step of 0.2 s.
#[cube]
#[inline(always)]
fn acrobot(a: f32, b: f32, c: f32, d: f32, torque: f32) -> (f32, f32, f32, f32, f32, bool) {
    let (dc1, dd1) = swing(a, b, c, d, torque);
    let c2 = c + 0.1f32 * dc1;
    let d2 = d + 0.1f32 * dd1;
    let (dc2, dd2) = swing(a + 0.1f32 * c, b + 0.1f32 * d, c2, d2, torque);
    let c3 = c + 0.1f32 * dc2;
    let d3 = d + 0.1f32 * dd2;
    let (dc3, dd3) = swing(a + 0.1f32 * c2, b + 0.1f32 * d2, c3, d3, torque);
    let c4 = c + 0.2f32 * dc3;
    let d4 = d + 0.2f32 * dd3;
    let (dc4, dd4) = swing(a + 0.2f32 * c3, b + 0.2f32 * d3, c4, d4, torque);

    let upper = wrap(a + (c + 2.0f32 * (c2 + c3) + c4) / 30.0f32);
    let lower = wrap(b + (d + 2.0f32 * (d2 + d3) + d4) / 30.0f32);
    let upper_spin = limit(c + (dc1 + 2.0f32 * (dc2 + dc3) + dc4) / 30.0f32, 4.0f32 * PI);
    let lower_spin = limit(d + (dd1 + 2.0f32 * (dd2 + dd3) + dd4) / 30.0f32, 9.0f32 * PI);
    let (_, upper_depth) = sin_cos(upper);
    let (_, lower_depth) = sin_cos(upper + lower);
    let is_over = upper_depth + lower_depth < -1.0f32;
    (upper, lower, upper_spin, lower_spin, select(is_over, 0.0f32, -1.0f32), is_over)
}

/// The cost is that of the push as it was given, before it is limited.
#[cube]
#[inline(always)]
fn mountain_car(place: f32, speed: f32, zero: f32, push: f32) -> (f32, f32, f32, f32, f32, bool) {
    let (_, slope) = sin_cos(3.0f32 * place);
    let free_speed = limit(speed + 0.0015f32 * limit(push, 1.0f32) - 0.0025f32 * slope, 0.07f32);
    let free_place = place + free_speed;
    let is_at_wall = free_place <= -1.2f32;
    let next_place = select(is_at_wall, -1.2f32, select(free_place > 0.6f32, 0.6f32, free_place));
    let next_speed = select(is_at_wall & (free_speed < 0.0f32), 0.0f32, free_speed);
    let is_over = (next_place >= 0.45f32) & (next_speed >= 0.0f32);
    (
        next_place,
        next_speed,
        zero,
        zero,
        select(is_over, 100.0f32, 0.0f32) - 0.1f32 * push * push,
        is_over,
    )
}

/// The push that a policy's first three outputs choose: the first largest, or the only one, limited.
#[cube]
#[inline(always)]
pub(super) fn choose(first: f32, second: f32, third: f32, #[comptime] control: Control) -> f32 {
    match control {
        Control::CartPole => select(second > first, 1.0f32, -1.0f32),
        Control::Acrobot => select(
            (third > first) & (third > second),
            1.0f32,
            select(second > first, 0.0f32, -1.0f32),
        ),
        _ => limit(first, 1.0f32),
    }
}
