//! The figures of a table of losses, as papers and spreadsheets write them.

/// What tables have in place of a figure.
const BLANKS: [&str; 9] = ["-", "–", "—", "nan", "na", "n/a", "none", "null", "inf"];
const SUFFIXES: [(char, f64); 4] = [('k', 1e3), ('m', 1e6), ('b', 1e9), ('t', 1e12)];
/// Beside a comma or a point, these may stand between thousands.
const SPACERS: [char; 6] = [' ', '_', '\'', '\u{2019}', '\u{a0}', '\u{202f}'];

pub(super) fn is_blank(cell: &str) -> bool {
    BLANKS.contains(&cell.to_lowercase().as_str())
}

/// A number without thousands, whose comma or point is therefore its decimal mark.
pub(super) fn decimal(cell: &str) -> Option<f64> {
    cell.replace(',', ".").parse().ok().filter(|it: &f64| it.is_finite())
}

/// Parameters or tokens, as in `35M`, `1.3 B`, `35e6` or `35,000,000`.
pub(super) fn count(cell: &str) -> Option<f64> {
    let cell = cell.to_lowercase();
    let with_suffix = |(suffix, size)| Some((cell.strip_suffix(suffix)?.trim_end(), size));
    match SUFFIXES.into_iter().find_map(with_suffix) {
        // `1,300M` may mean either of two sizes.
        Some((digits, _)) if digits.contains(',') && grouped(digits).is_some() => None,
        Some((digits, size)) => Some((decimal(digits)? * size).round()),
        None => grouped(&cell).or_else(|| decimal(&cell)),
    }
}

/// A whole number with marks between its thousands. A single point is more likely a decimal one.
fn grouped(cell: &str) -> Option<f64> {
    let groups: Vec<_> = cell.split(|it| it == ',' || it == '.' || SPACERS.contains(&it)).collect();
    let [first, rest @ ..] = &groups[..] else { return None };
    let is_grouped = !rest.is_empty()
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.iter().all(|group| group.len() == 3)
        && groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()))
        && cell.matches('.').count() != 1;
    groups.concat().parse().ok().filter(|_| is_grouped)
}
