//! Tells a header from a first row of data.

use super::inputs::is_missing;

pub(super) fn number(cell: &str) -> Option<f64> {
    cell.replace(',', ".").parse().ok()
}

/// Whether most cells of `first` fit in with the cells of their column in the rows `below`.
pub(super) fn looks_like_data(first: &[String], below: &[Vec<&str>]) -> bool {
    // pandas numbers the columns that have no names, and a label may follow them.
    let numbers = Vec::from_iter(first.iter().filter_map(|cell| number(cell)));
    let is_counting = numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
    if is_counting && numbers.len() >= (first.len() - 1).max(2) {
        return false;
    }
    let mut fitting = 0;
    let mut unfitting = 0;
    for (column, name) in first.iter().enumerate().filter(|(_, name)| !is_missing(name)) {
        let cells = below.iter().filter_map(|row| row.get(column).copied());
        let cells = Vec::from_iter(cells.filter(|cell| !is_missing(cell)));
        let values = Vec::from_iter(cells.iter().filter_map(|cell| number(cell)));
        let fits = match (number(name), 2 * values.len() > cells.len()) {
            (None, true) => return false,
            (Some(name), true) => is_near(name, &values),
            (_, false) => cells.contains(&name.as_str()),
        };
        if fits {
            fitting += 1;
        } else {
            unfitting += 1;
        }
    }
    fitting > unfitting
}

/// Whether `number` is no further from the range of `values` than that range is wide.
fn is_near(number: f64, values: &[f64]) -> bool {
    let least = values.iter().copied().fold(f64::INFINITY, f64::min);
    let most = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let width = most - least;
    (least - width..=most + width).contains(&number)
}
