//! Figures as text.

use comfy_table::{CellAlignment, Table, presets};

/// Aligned columns, of which the first `text_columns` are set left and the others right.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>, text_columns: usize) -> String {
    let printable_cells = |row: Vec<String>| Vec::from_iter(row.iter().map(|cell| printable(cell)));
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows.into_iter().map(printable_cells));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < text_columns {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}

/// A row of a [`table`].
#[macro_export]
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

/// A loss, or a dash.
pub fn loss(value: Option<f64>) -> String {
    value.map_or_else(
        || "-".into(),
        |value| match value.abs() {
            0.0 | 1e-3..1e6 => format!("{value:.4}"),
            _ => format!("{value:.2e}"),
        },
    )
}

/// A share, or a dash.
pub fn percent(share: Option<f64>) -> String {
    share.map_or_else(|| "-".into(), |share| format!("{:.1} %", 100.0 * share))
}

/// A time in a unit that suits it.
pub fn duration(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..600.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

/// A number of parameters, to three digits, as in `1.24B`.
pub fn count(count: usize) -> String {
    let rounded = format!("{:.2e}", count as f64).parse().unwrap_or(count as f64);
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M")];
    let unit = units.into_iter().find(|(size, _)| rounded >= *size);
    unit.map_or_else(|| count.to_string(), |(size, unit)| format!("{}{unit}", rounded / size))
}

/// An amount in any currency, with hundredths only if it is small.
pub fn money(amount: f64) -> String {
    if amount < 100.0 { format!("{amount:.2}") } else { format!("{amount:.0}") }
}

/// Bytes per second as bits, to two digits.
pub fn bandwidth(bytes_per_second: f64) -> String {
    let bits = 8.0 * bytes_per_second;
    let bits = format!("{bits:.1e}").parse().unwrap_or(bits);
    let units = [(1e9, "Gbit/s"), (1e6, "Mbit/s")];
    let (size, unit) = units.into_iter().find(|(size, _)| bits >= *size).unwrap_or((1e3, "kbit/s"));
    format!("{} {unit}", bits / size)
}

/// Text that a spreadsheet will not take for a formula.
pub fn inert(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}")
    } else {
        text.into()
    }
}

/// Text without the control characters that a terminal would obey and XML forbids.
pub fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

/// Rows of cells as a CSV file.
pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<u8> {
    let mut writer = ::csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
    rows.into_iter().for_each(|row| writer.write_record(row).expect("memory takes all"));
    writer.into_inner().expect("memory takes all")
}
