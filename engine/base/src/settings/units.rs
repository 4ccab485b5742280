//! Quantities with units. The unit is required and its letter case counts: `Mbit/s` is not `MB/s`.

use std::marker::PhantomData;

use toml::Value;

use super::values::Setting;

/// A kind of quantity.
pub trait Dimension {
    /// A quantity for an error message.
    const EXAMPLE: &str;
    /// Each unit with its size in the base unit.
    const UNITS: &[(&str, f64)];
}

/// In seconds.
pub struct Time;
/// In bytes per second.
pub struct Rate;
/// In bytes.
pub struct Size;

impl Dimension for Time {
    const EXAMPLE: &str = "20 ms";
    const UNITS: &[(&str, f64)] = &[
        ("ns", 1e-9),
        ("us", 1e-6),
        ("µs", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("min", 60.0),
        ("h", 3600.0),
    ];
}

impl Dimension for Rate {
    const EXAMPLE: &str = "100 Mbit/s";
    #[rustfmt::skip]
    const UNITS: &[(&str, f64)] = &[
        ("bit/s", 0.125), ("kbit/s", 125.0), ("Mbit/s", 125e3), ("Gbit/s", 125e6), ("Tbit/s", 125e9),
        ("kbps", 125.0), ("Mbps", 125e3), ("Gbps", 125e6), ("Tbps", 125e9),
        ("B/s", 1.0), ("kB/s", 1e3), ("MB/s", 1e6), ("GB/s", 1e9), ("TB/s", 1e12),
        ("KiB/s", 1024.0), ("MiB/s", 1_048_576.0), ("GiB/s", 1_073_741_824.0),
    ];
}

impl Dimension for Size {
    const EXAMPLE: &str = "8 GB";
    #[rustfmt::skip]
    const UNITS: &[(&str, f64)] = &[
        ("B", 1.0), ("kB", 1e3), ("MB", 1e6), ("GB", 1e9), ("TB", 1e12),
        ("KiB", 1024.0), ("MiB", 1_048_576.0), ("GiB", 1_073_741_824.0),
    ];
}

/// A quantity in its base unit, with the text that it was given as.
pub struct Quantity<D> {
    /// In the base unit.
    pub value: f64,
    text: String,
    dimension: PhantomData<D>,
}

impl<D: Dimension> Quantity<D> {
    fn parse(text: &str) -> Option<Self> {
        let in_unit = |&(unit, size): &(&str, f64)| {
            let number: f64 = text.trim().strip_suffix(unit)?.trim().parse().ok()?;
            (number >= 0.0).then_some(number * size)
        };
        Some(Self {
            value: D::UNITS.iter().find_map(in_unit)?,
            text: text.into(),
            dimension: PhantomData,
        })
    }

    /// A quantity that is written in the source.
    pub fn literal(text: &'static str) -> Self {
        Self::parse(text).expect("a built-in quantity is well formed")
    }
}

impl<D: Dimension> Setting for Quantity<D> {
    fn expected() -> String {
        let units: Vec<_> = D::UNITS.iter().map(|(unit, _)| *unit).collect();
        format!(
            "a number of 0 or more with a unit, such as \"{}\" (in {})",
            D::EXAMPLE,
            units.join(", ")
        )
    }

    fn from_toml(value: &Value) -> Option<Self> {
        Self::parse(value.as_str()?)
    }

    fn to_toml(&self) -> Value {
        self.text.as_str().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_strictly() {
        let rate = |text| Quantity::<Rate>::parse(text).map(|it| it.value);
        assert_eq!(
            [rate("100 Mbit/s"), rate("100MB/s"), rate("1e1 Gbps")],
            [Some(12.5e6), Some(1e8), Some(1.25e9)]
        );
        for text in
            ["100", "100 mbit/s", "100 Mb/s", "100 MBps", "-1 B/s", "nan B/s", "1,5 GB/s", "MB/s"]
        {
            assert_eq!(rate(text), None, "{text}");
        }
        let time = |text| Quantity::<Time>::parse(text).map(|it| it.value);
        assert_eq!([time("20 ms"), time("2 min"), time("2 m")], [Some(0.02), Some(120.0), None]);
    }
}
