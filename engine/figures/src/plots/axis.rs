use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

use super::{FONT, text};

/// Amounts that differ by this factor get a logarithmic scale.
pub const HUNDREDFOLD: f64 = 100.0;
/// So do levels that differ by more than this one.
const WIDE_LEVELS: f64 = 20.0;
/// Values such as 1, 3 and 10, or 2, 4, 8 and 16, are meant to be evenly apart.
const WIDE_TICKS: f64 = 6.0;
/// Below a chart, in pixels.
const SHORTEST_AXIS: usize = 1050;
const MOST_TICKS: usize = 8;

/// What an axis measures, from which its scale and its labels follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit<'a> {
    /// A number on a linear scale.
    Count,
    /// A number on a linear scale from zero, or on a logarithmic one if it spans a hundredfold.
    Amount,
    /// A number, on a logarithmic scale if it spans more than a factor of 20.
    Level,
    /// A share of 1, shown in percent.
    Share,
    /// Parameters or tokens on a logarithmic scale, as in `30M`.
    Size,
    /// Tokens on a linear scale from zero.
    Tokens,
    /// Bytes, as a level.
    Bytes,
    /// Bytes per second, shown in bits, as a level.
    Bandwidth,
    /// Seconds on a linear scale from zero.
    Seconds,
    /// Seconds, as a level.
    Duration,
    /// These values alone, in rising order, on a logarithmic scale if they span a factor of 6.
    Marked(&'a [Tick]),
}

/// A named place on an axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Tick {
    /// Where it is.
    pub value: f64,
    /// What stands there.
    pub name: String,
}

impl Tick {
    /// Whether all names have room below a chart, if they are evenly apart.
    pub fn all_fit(ticks: &[Self]) -> bool {
        let room = |tick: &Self| text::width(&tick.name, FONT.1) + FONT.1 / 2;
        ticks.iter().all(|tick| room(tick) as usize * ticks.len() <= SHORTEST_AXIS)
    }
}

pub(super) struct Axis<'a> {
    range: Range<f64>,
    is_log: bool,
    unit: Unit<'a>,
    ticks: Vec<f64>,
}

impl<'a> Axis<'a> {
    /// An axis that spans `values`, which are finite. It has no ticks yet.
    pub(super) fn spanning(values: impl Iterator<Item = f64>, unit: Unit<'a>) -> Self {
        let widen = |[low, least, high]: [f64; 3], it: f64| {
            [low.min(it), if it > 0.0 { least.min(it) } else { least }, high.max(it)]
        };
        let [low, least_positive, high] = values.fold([f64::MAX, f64::MAX, f64::MIN], widen);
        let span = high / least_positive;
        let is_log = match unit {
            Unit::Count | Unit::Share | Unit::Tokens | Unit::Seconds => false,
            Unit::Marked(_) => low > 0.0 && span >= WIDE_TICKS,
            Unit::Amount => low > 0.0 && span >= HUNDREDFOLD,
            Unit::Level => low > 0.0 && span > WIDE_LEVELS,
            // These are zero at the start of a run, which a logarithmic axis leaves out.
            Unit::Bytes | Unit::Bandwidth | Unit::Duration => span > WIDE_LEVELS,
            Unit::Size => span > 1.0,
        };
        let margin = if high > low {
            0.03 * (high / 2.0 - low / 2.0) * 2.0
        } else {
            0.05 * high.abs().max(1e-9)
        };
        let range = match unit {
            _ if low > high => 0.0..1.0,
            // The first and the last name get as much room as the others.
            Unit::Marked(ticks @ [_, _, ..]) => {
                let share = 0.5 / (ticks.len() - 1) as f64;
                if is_log {
                    low / span.powf(share)..high * span.powf(share)
                } else {
                    low - share * (high - low)..high + share * (high - low)
                }
            }
            _ if is_log => least_positive / span.powf(0.03)..high * span.powf(0.03),
            Unit::Amount | Unit::Tokens | Unit::Bytes | Unit::Seconds
                if low >= 0.0 && high > 0.0 =>
            {
                0.0..1.02 * high
            }
            _ if low >= 0.0 && unit != Unit::Share => (low - margin).max(0.0)..high + margin,
            _ => low - margin..high + margin,
        };
        Self { range, is_log, unit, ticks: Vec::new() }
    }

    /// With as many ticks as have room for their labels side by side, in `length` pixels.
    pub(super) fn across(self, length: u32, font_size: u32) -> Self {
        self.with_ticks(length, |label| text::width(label, font_size) + font_size / 2)
    }

    /// The same for labels that stand above each other.
    pub(super) fn upright(self, length: u32, font_size: u32) -> Self {
        self.with_ticks(length, |_| font_size * 3 / 2)
    }

    fn with_ticks(self, length: u32, room: impl Fn(&str) -> u32) -> Self {
        let are_apart = |pair: &[f64]| {
            let [first, second] = [0, 1].map(|at| self.map(&pair[at], (0, length as i32)));
            let needed = room(&self.label(pair[0])) + room(&self.label(pair[1]));
            2 * first.abs_diff(second) >= needed
        };
        let ticks = if let Unit::Marked(ticks) = self.unit {
            let values = ticks.iter().map(|tick| tick.value);
            let mut values: Vec<_> = values.filter(|it| self.range.contains(it)).collect();
            values.dedup_by(|next, kept| !are_apart(&[*kept, *next]));
            values
        } else {
            let mut candidates = (1..=MOST_TICKS).rev().map(|most| self.round_values(most));
            candidates.find(|ticks| ticks.windows(2).all(are_apart)).unwrap_or_default()
        };
        Self { ticks, ..self }
    }

    /// At most `most` of them.
    fn round_values(&self, most: usize) -> Vec<f64> {
        let scale = self.scale().0;
        let low = self.range.start / scale;
        let high = self.range.end / scale;
        let ticks = if self.is_log && high > 8.0 * low {
            round_on_log_scale(low, high, most)
        } else if (high - low).is_finite() && high - low > 1e-12 * high.abs() {
            RangedCoordf64::from(low..high).key_points(most)
        } else {
            vec![low]
        };
        ticks.into_iter().map(|tick| tick * scale).collect()
    }

    pub(super) fn shows(&self, value: f64) -> bool {
        !self.is_log || value > 0.0
    }

    /// The width of its widest label.
    pub(super) fn label_width(&self, font_size: u32) -> u32 {
        self.ticks.iter().map(|&tick| text::width(&self.label(tick), font_size)).max().unwrap_or(0)
    }

    /// What the labels count in, as its size in the base unit.
    fn scale(&self) -> (f64, &'static str) {
        // On a logarithmic scale, the unit must suit the short times too.
        let typical = if self.is_log { 100.0 * self.range.start } else { self.range.end };
        match (self.unit, typical) {
            (Unit::Bandwidth, _) => (0.125, ""),
            (Unit::Share, _) => (0.01, " (%)"),
            (Unit::Seconds | Unit::Duration, 432_000.0..) => (86_400.0, " (days)"),
            (Unit::Seconds | Unit::Duration, 18_000.0..) => (3600.0, " (h)"),
            (Unit::Seconds | Unit::Duration, 1200.0..) if !self.is_log => (60.0, " (min)"),
            (Unit::Seconds | Unit::Duration, _) => (1.0, " (s)"),
            _ => (1.0, ""),
        }
    }

    /// `name` and the unit, within `room` pixels.
    pub(super) fn title(&self, name: &str, room: u32, font_size: u32) -> String {
        text::shortened(&format!("{name}{}", self.scale().1), room, font_size)
    }

    fn label(&self, value: f64) -> String {
        let value = value / self.scale().0;
        let in_thousands = |names: &[&str], unit: &str| {
            let thousands = (((value * 1.0001).log10() / 3.0) as usize).min(names.len() - 1);
            format!("{}{}{unit}", tidy(value / 1e3f64.powi(thousands as i32)), names[thousands])
        };
        const PREFIXES: [&str; 7] = [" ", " k", " M", " G", " T", " P", " E"];
        const COUNTS: [&str; 5] = ["", "k", "M", "B", "T"];
        match self.unit {
            Unit::Bytes => in_thousands(&PREFIXES, "B"),
            Unit::Bandwidth => in_thousands(&PREFIXES, "bit/s"),
            Unit::Size | Unit::Tokens => in_thousands(&COUNTS, ""),
            Unit::Amount | Unit::Duration if self.range.end > 1e5 * self.scale().0 => {
                in_thousands(&COUNTS, "")
            }
            Unit::Marked(ticks) => {
                let named = ticks.iter().find(|tick| tick.value == value);
                named.map(|tick| crate::format::printable(&tick.name)).unwrap_or_default()
            }
            _ => tidy(value),
        }
    }
}

fn round_on_log_scale(low: f64, high: f64, most: usize) -> Vec<f64> {
    let decades = low.log10().floor().max(-320.0) as i32..=high.log10().ceil().min(308.0) as i32;
    let with = |steps: &[f64]| {
        let of_decade = |decade| steps.iter().map(move |step| step * 10f64.powi(decade));
        let all = decades.clone().flat_map(of_decade);
        all.filter(|tick| (low..=high).contains(tick)).collect::<Vec<_>>()
    };
    let mut fine = [&[1.0, 2.0, 5.0][..], &[1.0, 3.0]].map(with).into_iter();
    let ticks = fine.find(|ticks| ticks.len() <= most).unwrap_or_else(|| with(&[1.0]));
    ticks.iter().copied().step_by(ticks.len().div_ceil(most).max(1)).collect()
}

/// A number without the noise of its last digits.
fn tidy(value: f64) -> String {
    let rounded: f64 = format!("{value:.6e}").parse().unwrap_or(value);
    if rounded == 0.0 {
        "0".into()
    } else if (1e-4..1e7).contains(&rounded.abs()) {
        rounded.to_string()
    } else {
        format!("{rounded:e}")
    }
}

impl Ranged for Axis<'_> {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let [value, low, high] = [*value, self.range.start, self.range.end]
            .map(|it| if self.is_log { it.ln() } else { it });
        first
            + (((value - low) / (high - low)).clamp(0.0, 1.0) * f64::from(last - first)).round()
                as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis<'_> {
    fn format_ext(&self, value: &f64) -> String {
        self.label(*value)
    }
}
