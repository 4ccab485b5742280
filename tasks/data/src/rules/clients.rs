//! The clients that `data.client` names, and their examples that are held out.

use std::collections::HashMap;

use manynode_base::{Key, Result};
use manynode_train::Permutation;

use super::spellings::{Naming, Spellings};
use super::{Remarks, held_out};
use crate::Problem;

/// Numbers clients from 0, in the order in which their names first come.
pub(crate) struct ClientNumbers {
    numbers: HashMap<Box<str>, u32>,
    /// `None` if names are taken as they are.
    spellings: Option<Spellings>,
}

impl ClientNumbers {
    pub(crate) fn new(naming: Naming) -> Self {
        Self { numbers: HashMap::new(), spellings: Some(Spellings::new(naming)) }
    }

    /// For the clients of records, which the first edition took as they are.
    pub(crate) fn of_records(naming: Naming) -> Self {
        let spellings = (naming != Naming::FirstEdition).then(|| Spellings::new(naming));
        Self { numbers: HashMap::new(), spellings }
    }

    pub(crate) fn of(&mut self, name: &str) -> std::result::Result<u32, Problem> {
        let name = match &mut self.spellings {
            Some(spellings) => spellings.name(name)?,
            None => name.into(),
        };
        if let Some(&number) = self.numbers.get(&*name) {
            return Ok(number);
        }
        let number = self.numbers.len() as u32;
        self.numbers.insert(name.into(), number);
        Ok(number)
    }
}

/// Marks a `fraction` of some rows or records, which have these `clients`, as held out: always the same
/// ones, and never the last that a client has to train on. `items` is what they are called.
pub(crate) fn hold_out(
    clients: &[u32],
    fraction: f64,
    items: &str,
    remarks: &mut Remarks,
) -> Result<Vec<bool>> {
    let wanted = held_out(fraction, clients.len())?;
    let mut kept = vec![0_u32; clients.iter().max().map_or(0, |&last| last as usize + 1)];
    clients.iter().for_each(|&client| kept[client as usize] += 1);

    let order = Permutation::new(Key::new(0).with("validation"), clients.len() as u32);
    let mut is_held = vec![false; clients.len()];
    let mut held = 0;
    for item in (0..clients.len() as u32).map(|place| order.get(place) as usize) {
        let kept = &mut kept[clients[item] as usize];
        if held < wanted && *kept > 1 {
            *kept -= 1;
            is_held[item] = true;
            held += 1;
        }
    }
    if held < wanted {
        remarks.notes.push(format!(
            "{held} {items} are held out and not {wanted}, because every client keeps one to train on; `data.validation` can also name a file"
        ));
    }
    Ok(is_held)
}
