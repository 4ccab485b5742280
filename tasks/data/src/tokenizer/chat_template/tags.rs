//! Rewrites a template's `{% … %}` tags. Its text and its lines stay as they are.

use super::bounds::CHECK;

/// The same without the tags that only `transformers` knows, and with a check wherever a value gets a name.
pub(super) fn rewritten(source: &str) -> String {
    let mut result = String::new();
    let mut rest = source;
    while let Some(start) = rest.find('{') {
        let (text, opened) = rest.split_at(start);
        result.push_str(text);
        let length = match opened.as_bytes().get(1) {
            Some(b'#') => opened.find("#}").map(|end| end + 2),
            Some(b'{') => tag_length(opened, "}}"),
            Some(b'%') => tag_length(opened, "%}"),
            _ => Some(1),
        };
        // The parser will say what is not closed.
        let (piece, after) = opened.split_at(length.unwrap_or(opened.len()));
        rest = after;
        let Some(inside) = piece.strip_prefix("{%").and_then(|it| it.strip_suffix("%}")) else {
            result.push_str(piece);
            continue;
        };
        let statement = inside.trim_matches(['-', '+']).trim();
        let (before, after) = piece.split_once(statement).unwrap_or((piece, ""));
        result.extend([before, &in_place_of(statement), after]);
        if statement == "raw" {
            let (raw, after) = rest.split_at(rest.find("endraw").unwrap_or(rest.len()));
            result.push_str(raw);
            rest = after;
        }
    }
    result + rest
}

/// The bytes up to and with the `closing` of the tag that `opened` starts with.
fn tag_length(opened: &str, closing: &str) -> Option<usize> {
    let mut braces = 0;
    for (at, letter) in outside_strings(opened).skip(2) {
        match letter {
            _ if braces == 0 && opened[at..].starts_with(closing) => return Some(at + 2),
            '{' => braces += 1,
            '}' => braces -= 1,
            _ => {}
        }
    }
    None
}

/// Each letter with its place, without those of strings after their opening quote.
fn outside_strings(code: &str) -> impl Iterator<Item = (usize, char)> {
    let mut letters = code.char_indices();
    std::iter::from_fn(move || {
        let (at, first) = letters.next()?;
        while ['"', '\''].contains(&first) {
            match letters.next()?.1 {
                '\\' => drop(letters.next()),
                letter if letter == first => break,
                _ => {}
            }
        }
        Some((at, first))
    })
}

/// One statement or several, to stand between the original's delimiters.
fn in_place_of(statement: &str) -> String {
    let code = String::from_iter(outside_strings(statement).map(|(_, letter)| letter));
    let (keyword, rest) = code.split_at(code.find(|it| !is_in_name(it)).unwrap_or(code.len()));
    let names = match keyword {
        // These mark the answers, and change no text.
        "generation" => return "if true".into(),
        "endgeneration" => return "endif".into(),
        // A block in place of `=` gives a text, which the fuel bounds.
        "set" => rest.split_once('=').map(|(targets, _)| targets).filter(|it| !it.contains('|')),
        "for" if rest.ends_with("recursive") => rest.split_once(" in ").map(|(targets, _)| targets),
        "macro" => rest.split_once('(').map(|(_, parameters)| parameters),
        "call" if rest.trim_start().starts_with('(') => rest.split(')').next(),
        "with" => Some(rest),
        _ => None,
    };
    // Only a namespace keeps a value from one turn of a loop to the next, so that gets the copy.
    let check = |name: &str| match keyword {
        "set" if name.contains('.') => format!(" %}}{{% set {name} = {CHECK}({name})"),
        _ => format!(" %}}{{% do {CHECK}({name})"),
    };
    names.into_iter().flat_map(names_in).map(check).fold(statement.into(), |all, it| all + &it)
}

/// The names in a list such as `a, (b, c.d), e=1`.
fn names_in(list: &str) -> impl Iterator<Item = &str> {
    let names = list.split(',').filter_map(|item| item.split('=').next());
    let names =
        names.map(|name| name.trim_matches(|it: char| it.is_whitespace() || "()".contains(it)));
    names.filter(|name| !name.is_empty() && name.chars().all(|it| is_in_name(it) || it == '.'))
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}
