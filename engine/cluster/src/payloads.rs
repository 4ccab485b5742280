//! What a larger model would send where a stand-in sends something.

use std::collections::HashMap;

use crate::{Collective, Event, Ledger};

/// Turns a stand-in's payloads into those of the real model. By default they stay as they are.
#[derive(Clone, Debug)]
pub struct Payloads {
    own_values: u64,
    real_values: u64,
    /// Those that are known, and need not grow with the model: the factors of a matrix, for one.
    known: HashMap<u64, u64>,
}

impl Default for Payloads {
    fn default() -> Self {
        Self::in_proportion(1, 1)
    }
}

impl Payloads {
    /// Each grows as a model of `own_values` does to one of `real_values`.
    pub fn in_proportion(own_values: usize, real_values: usize) -> Self {
        let own_values = own_values.max(1) as u64;
        Self { own_values, real_values: real_values as u64, known: HashMap::new() }
    }

    /// Takes over what the records of the same steps with both models show.
    #[must_use]
    pub fn as_recorded(self, own: &Ledger, real: &Ledger) -> Self {
        let mut counterparts = HashMap::<u64, Vec<u64>>::new();
        for (own, real) in own.replay().zip(real.replay()) {
            let own = Vec::from_iter(own.cloned().flat_map(payloads_of));
            let real = Vec::from_iter(real.cloned().flat_map(payloads_of));
            if own.len() == real.len() {
                for (own, real) in own.into_iter().zip(real) {
                    counterparts.entry(own).or_default().push(real);
                }
            }
        }
        let mean = |all: Vec<u64>| {
            (all.iter().copied().map(u128::from).sum::<u128>() / all.len() as u128) as u64
        };
        let known = counterparts.into_iter().map(|(own, real)| (own, mean(real))).collect();
        Self { known, ..self }
    }

    /// The bytes of a plain copy of as large a share of the real model.
    pub fn of_copy(&self, bytes: u64) -> u64 {
        let real = u128::from(bytes) * u128::from(self.real_values) / u128::from(self.own_values);
        real.try_into().unwrap_or(u64::MAX)
    }

    pub(crate) fn in_event(&self, mut event: Event) -> Event {
        for bytes in payloads_in(&mut event) {
            *bytes = self.known.get(bytes).copied().unwrap_or_else(|| self.of_copy(*bytes));
        }
        event
    }
}

fn payloads_of(mut event: Event) -> Vec<u64> {
    payloads_in(&mut event).map(|bytes| *bytes).collect()
}

fn payloads_in(event: &mut Event) -> impl Iterator<Item = &mut u64> {
    let payloads = match event {
        Event::Collective { kind: Collective::Server { reply }, payload, .. } => {
            [Some(payload), Some(reply)]
        }
        Event::Collective { payload, .. } | Event::Gossip { payload, .. } => [Some(payload), None],
        _ => [None, None],
    };
    payloads.into_iter().flatten()
}
