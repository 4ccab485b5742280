//! Keeps the values that a template builds small and shallow.
//!
//! Fuel does not see a list that is added to itself, since that is lazy, nor one that is put into another.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

/// The name by which a template calls [`checked`].
pub(super) const CHECK: &str = "manynode_checked";
/// More than JSON's reader allows a record.
const DEEPEST: usize = 160;
/// Of one value. A text counts once for every [`TEXT_BYTES`].
const MOST_ITEMS: usize = 1 << 20;
const TEXT_BYTES: usize = 128;
/// The items that are looked at for one unit of fuel.
const ITEMS_FOR_FUEL: u64 = 8;

/// A copy of a value that is within the bounds. It has no lazy parts, whose depth would not show.
pub(super) fn checked(state: &State, value: &Value) -> Result<Value, Error> {
    let mut copier = Copier::default();
    let copy = copier.copy(value, 0)?;
    state.consume_fuel(copier.items as u64 / ITEMS_FOR_FUEL)?;
    Ok(copy)
}

#[derive(Default)]
struct Copier {
    items: usize,
    text_bytes: usize,
}

impl Copier {
    fn copy(&mut self, value: &Value, depth: usize) -> Result<Value, Error> {
        let refuse = |problem: String| Err(Error::new(ErrorKind::InvalidOperation, problem));
        self.items += 1;
        self.text_bytes += value.as_str().map_or(0, str::len);
        if depth > DEEPEST {
            return refuse(format!("it nests a value more than {DEEPEST} levels deep"));
        }
        if self.items + self.text_bytes / TEXT_BYTES > MOST_ITEMS {
            let mebibytes = (MOST_ITEMS * TEXT_BYTES) >> 20;
            return refuse(format!(
                "it builds a value of more than {MOST_ITEMS} items or {mebibytes} MiB"
            ));
        }
        let mut inner = |item: Value| self.copy(&item, depth + 1);
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(inner).collect::<Result<Vec<_>, _>>()?;
                Ok(if value.is_tuple() { Tuple::from(items).into() } else { items.into() })
            }
            ValueKind::Map => {
                let pair = |key: Value| Ok((inner(key.clone())?, inner(value.get_item(&key)?)?));
                let pairs = value.try_iter()?.map(pair).collect::<Result<Vec<_>, Error>>()?;
                Ok(Value::from_pairs(pairs))
            }
            _ => Ok(value.clone()),
        }
    }
}
