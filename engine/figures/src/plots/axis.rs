use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

/// What an axis measures, from which its labels follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A number on a linear scale.
    Count,
    /// A number, on a logarithmic scale if it spans more than a factor of 20.
    Level,
    /// Bytes, as a level.
    Bytes,
    /// Bytes per second, shown in bits, as a level.
    Bandwidth,
    /// Seconds on a linear scale.
    Seconds,
    /// Seconds, as a level.
    Duration,
}

pub(super) struct Axis {
    range: Range<f64>,
    is_log: bool,
    unit: Unit,
}

impl Axis {
    /// An axis that spans `values`, which are finite.
    pub(super) fn spanning(values: impl Iterator<Item = f64>, unit: Unit) -> Self {
        let widen = |[low, least, high]: [f64; 3], it: f64| {
            [low.min(it), if it > 0.0 { least.min(it) } else { least }, high.max(it)]
        };
        let [low, least_positive, high] = values.fold([f64::MAX, f64::MAX, f64::MIN], widen);
        // Nothing has been sent before the first exchange, which a logarithmic axis leaves out.
        let is_log = !matches!(unit, Unit::Count | Unit::Seconds)
            && (low > 0.0 || unit == Unit::Bytes)
            && high > 20.0 * least_positive;
        let margin = if high > low {
            0.03 * (high / 2.0 - low / 2.0) * 2.0
        } else {
            0.05 * high.abs().max(1e-9)
        };
        let range = match unit {
            _ if low > high => 0.0..1.0,
            _ if is_log => least_positive / 1.1..high * 1.1,
            Unit::Seconds if high > 0.0 => 0.0..high,
            _ if low >= 0.0 => (low - margin).max(0.0)..high + margin,
            _ => low - margin..high + margin,
        };
        Self { range, is_log, unit }
    }

    pub(super) fn shows(&self, value: f64) -> bool {
        !self.is_log || value > 0.0
    }

    /// What the labels count in, as its size in the base unit.
    fn scale(&self) -> (f64, &'static str) {
        match (self.unit, self.range.end) {
            (Unit::Bandwidth, _) => (0.125, ""),
            (Unit::Seconds | Unit::Duration, 18_000.0..) if !self.is_log => (3600.0, " (h)"),
            (Unit::Seconds | Unit::Duration, 1200.0..) if !self.is_log => (60.0, " (min)"),
            (Unit::Seconds | Unit::Duration, _) => (1.0, " (s)"),
            _ => (1.0, ""),
        }
    }

    pub(super) fn title(&self, name: &str) -> String {
        format!("{}{}", crate::format::printable(name), self.scale().1)
    }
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

impl Ranged for Axis {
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
        let scale = self.scale().0;
        let most = hint.max_num_points();
        let low = self.range.start / scale;
        let high = self.range.end / scale;
        let ticks = if self.is_log {
            let decades = low.log10().floor() as i32..=high.log10().ceil() as i32;
            let with = |steps: &[f64]| {
                let all = decades
                    .clone()
                    .flat_map(|decade| steps.iter().map(move |step| step * 10f64.powi(decade)));
                all.filter(|tick| (low..=high).contains(tick)).collect::<Vec<_>>()
            };
            let ticks = [&[1.0, 2.0, 5.0][..], &[1.0, 3.0]]
                .map(with)
                .into_iter()
                .find(|ticks| ticks.len() <= most)
                .unwrap_or_else(|| with(&[1.0]));
            ticks
                .iter()
                .copied()
                .step_by(ticks.len().div_ceil(most.max(1)).max(1))
                .take(most)
                .collect()
        } else if (high - low).is_finite() && high - low > 1e-12 * high.abs() {
            RangedCoordf64::from(low..high).key_points(most)
        } else {
            vec![low, high]
        };
        ticks.into_iter().map(|tick| tick * scale).collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        let value = value / self.scale().0;
        let suffix = match self.unit {
            Unit::Bytes => "B",
            Unit::Bandwidth => "bit/s",
            _ => return tidy(value),
        };
        let thousands = (((value * 1.0001).log10() / 3.0) as usize).min(6);
        format!(
            "{} {}{suffix}",
            tidy(value / 1e3f64.powi(thousands as i32)),
            ["", "k", "M", "G", "T", "P", "E"][thousands]
        )
    }
}
