//! Lets the CPU stand in for a GPU that is not there, to see which kernels that GPU would be given.
//!
//! While a stand-in is set, layers plan by its properties, and their GPU kernels go to its client.
//! Nothing is computed, so all results are arbitrary. Only `.ci/prove-gpu` builds this.

use std::sync::{PoisonError, RwLock};

use cubecl::client::Client;

static CLIENT: RwLock<Option<Client>> = RwLock::new(None);

/// Sends every later kernel to `client`.
pub fn set(client: Client) {
    *CLIENT.write().unwrap_or_else(PoisonError::into_inner) = Some(client);
}

pub(crate) fn client() -> Option<Client> {
    CLIENT.read().unwrap_or_else(PoisonError::into_inner).clone()
}
