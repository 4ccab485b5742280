//! Takes one field out of a JSON object, and passes over the others without keeping them. As a tree of
//! values, a record of many small ones would take dozens of times its size.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The most names of other fields that are kept for a message.
const MOST_NAMES: usize = 20;

pub(super) enum Field {
    Text(String),
    /// As it is written, without a fraction of zero.
    Number(String),
    Null,
    List,
    /// Any other value, or a number too long to be read exactly.
    Other,
    /// The object lacks it, and starts with these.
    Absent(Vec<String>),
}

/// The field at `path`, which with dots may name one inside another.
pub(super) fn find(json: &str, path: &str) -> serde_json::Result<Field> {
    let mut parser = serde_json::Deserializer::from_str(json);
    let field = Seek(Some(path)).deserialize(&mut parser)?;
    parser.end().map(|()| field)
}

/// Looks for this path in a value, or with none takes the value itself.
struct Seek<'a>(Option<&'a str>);

impl Seek<'_> {
    fn leaf<E>(self, field: impl FnOnce() -> Field) -> Result<Field, E> {
        Ok(if self.0.is_none() { field() } else { Field::Absent(Vec::new()) })
    }
}

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = Field;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Field, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = Field;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Field, A::Error> {
        let mut names = Vec::new();
        let mut found = None;
        let mut found_inside = None;
        while let Some(name) = map.next_key::<String>()? {
            let rest = self.0.and_then(|path| path.strip_prefix(&name));
            match (rest, rest.and_then(|rest| rest.strip_prefix('.'))) {
                (Some(""), _) => found = Some(map.next_value_seed(Seek(None))?),
                (_, Some(inner)) => found_inside = Some(map.next_value_seed(Seek(Some(inner)))?),
                _ => map.next_value().map(|IgnoredAny| ())?,
            }
            if names.len() < MOST_NAMES {
                names.push(name);
            }
        }
        let found = found.or(found_inside.filter(|it| !matches!(it, Field::Absent(_))));
        Ok(found.unwrap_or(if self.0.is_none() { Field::Other } else { Field::Absent(names) }))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Field, A::Error> {
        IgnoredAny.visit_seq(list)?;
        self.leaf(|| Field::List)
    }

    fn visit_str<E>(self, text: &str) -> Result<Field, E> {
        self.leaf(|| Field::Text(text.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Field, E> {
        self.leaf(|| Field::Number(number.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Field, E> {
        self.leaf(|| Field::Number(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Field, E> {
        let is_exact = number.abs() < (1_u64 << f64::MANTISSA_DIGITS) as f64;
        self.leaf(|| if is_exact { Field::Number(number.to_string()) } else { Field::Other })
    }

    fn visit_bool<E>(self, _: bool) -> Result<Field, E> {
        self.leaf(|| Field::Other)
    }

    fn visit_unit<E>(self) -> Result<Field, E> {
        self.leaf(|| Field::Null)
    }
}
