//! Labels, categories and clients: one name for each, however it was typed.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

use super::Edition;
use crate::Problem;

/// What counts as one name.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Naming {
    /// Two spellings that may or may not mean the same are refused.
    #[default]
    Guarded,
    /// They are two names.
    Exact,
    /// So they are, but any zeros after a point or comma are dropped, even those of `1,000`.
    FirstEdition,
}

impl Naming {
    pub(crate) fn new(edition: Edition, exact_names: Option<bool>) -> Self {
        match (edition, exact_names) {
            (Edition::First, _) => Self::FirstEdition,
            (_, Some(true)) => Self::Exact,
            _ => Self::Guarded,
        }
    }

    /// One form for each name: `1.0` and `1,0` are `1`, and accents are composed. Codes such as `01` and
    /// `1.10` stay as they are, and so does `1,000`.
    pub(crate) fn name(self, cell: &str) -> Cow<'_, str> {
        let is_whole = match self {
            Self::FirstEdition => true,
            // Where `1.000` is a thousand, `Spellings` meets it beside `1` before the two can merge.
            Self::Guarded => !may_be_thousands(cell) || cell.contains('.'),
            Self::Exact => !may_be_thousands(cell),
        };
        match without_zero_fraction(cell) {
            Some(whole) if is_whole => whole.into(),
            _ if cell.is_ascii() => cell.into(),
            _ => cell.nfc().collect::<String>().into(),
        }
    }
}

/// The spellings that one column or field has had so far.
#[derive(Default)]
pub(crate) struct Spellings {
    naming: Naming,
    seen: HashSet<Box<str>>,
    /// Each of those, by what is left of it without letter case, spaces and accents.
    by_outline: HashMap<String, Box<str>>,
}

impl Spellings {
    pub(crate) fn new(naming: Naming) -> Self {
        Self { naming, ..Self::default() }
    }

    /// The name in a cell, unless an earlier cell seems to have had it in another spelling.
    pub(crate) fn name<'a>(&mut self, cell: &'a str) -> Result<Cow<'a, str>, Problem> {
        let name = self.naming.name(cell);
        let spelling = if may_be_thousands(cell) { cell } else { &*name };
        if self.naming != Naming::Guarded || self.seen.contains(spelling) {
            return Ok(name);
        }
        if let Some(other) = self.by_outline.insert(outline(&name), spelling.into()) {
            return Err(format!(
                "`{other:.80}` and `{spelling:.80}` may be one name in two spellings; write both alike, or if they \
                 differ, set `data.exact_names = true`"
            ));
        }
        self.seen.insert(spelling.into());
        Ok(name)
    }
}

fn without_zero_fraction(cell: &str) -> Option<&str> {
    let (whole, zeros) = cell.split_once(['.', ','])?;
    let are_zeros = !zeros.is_empty() && zeros.bytes().all(|it| it == b'0');
    (are_zeros && whole.parse::<i64>().is_ok()).then_some(whole)
}

/// Such as `1,000` and `250.000`.
fn may_be_thousands(cell: &str) -> bool {
    without_zero_fraction(cell).is_some_and(|whole| {
        let digits = whole.trim_start_matches(['-', '+']);
        cell.len() == whole.len() + 4 && digits.len() <= 3 && !digits.starts_with('0')
    })
}

fn outline(name: &str) -> String {
    let is_grouped = name.split(',').skip(1).all(|group| group.len() == 3)
        && name.bytes().all(|it| it.is_ascii_digit() || it == b',');
    let is_dropped = |letter: char| {
        let is_accent = ('\u{300}'..='\u{36f}').contains(&letter);
        let is_unseen = matches!(letter, '\u{ad}' | '\u{200b}' | '\u{feff}');
        letter.is_whitespace() || is_accent || is_unseen || (is_grouped && letter == ',')
    };
    // By way of upper case, `ß` meets `SS`. Some tables end the labels of their test rows with a dot.
    let letters = name.trim_end_matches('.').chars().flat_map(char::to_uppercase);
    let outline: String =
        letters.flat_map(char::to_lowercase).nfkd().filter(|&it| !is_dropped(it)).collect();
    if outline.is_empty() { name.into() } else { outline }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(naming: Naming, cells: [&str; 2]) -> Result<[String; 2], Problem> {
        let mut spellings = Spellings::new(naming);
        Ok([spellings.name(cells[0])?.into(), spellings.name(cells[1])?.into()])
    }

    #[test]
    fn spellings_that_may_mean_the_same_are_named_or_kept_apart() {
        let pairs = [
            ["Anna", "ANNA"],
            ["New York", "New\u{a0} York"],
            ["José", "Jose"],
            ["Straße", "STRASSE"],
            [">50K", ">50K."],
            ["1", "1.000"],
            ["1000", "1,000"],
        ];
        for pair in pairs {
            let problem = names(Naming::Guarded, pair).unwrap_err();
            assert!(pair.iter().all(|name| problem.contains(&format!("`{name}`"))), "{problem}");
            assert_eq!(names(Naming::Exact, pair).unwrap(), pair);
        }
    }

    #[test]
    fn different_names_never_merge_and_equal_ones_do() {
        for pair in [["1", "1,000"], ["1.1", "1.10"], ["01", "1"], ["か", "が"], ["1,5", "15"]] {
            assert_eq!(names(Naming::Guarded, pair).unwrap(), pair);
        }
        for pair in [["é", "e\u{301}"], ["1", "1.0"], ["1", "1,00"], ["0", "0.000"]] {
            assert_eq!(names(Naming::Guarded, pair).unwrap(), [pair[0]; 2]);
        }
    }
}
