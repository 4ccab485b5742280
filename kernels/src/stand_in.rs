//! Lets the CPU stand in for a GPU that is not there, to see which kernels that GPU would be given.
//!
//! While a stand-in is set, layers plan by its properties, and their GPU kernels go to its client.
//! Nothing is computed, so all results are arbitrary. Only `.ci/prove-gpu` builds this.

use std::sync::{PoisonError, RwLock};

use burn::backend::{TensorMetadata, cubecl::dtype_to_storage_type, flex::FlexTensor};
use cubecl::client::Client;
use cubecl::prelude::BufferArg;

use crate::launch::{Gpu, Kernel};

static CLIENT: RwLock<Option<Client>> = RwLock::new(None);

/// Sends every later kernel to `client`.
pub fn set(client: Client) {
    *CLIENT.write().unwrap_or_else(PoisonError::into_inner) = Some(client);
}

pub(crate) fn client() -> Option<Client> {
    CLIENT.read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Returns false, and does nothing, if no stand-in is set.
pub(crate) fn launch<const WRITES: usize, const READS: usize>(
    kernel: &impl Kernel<WRITES, READS>,
    writes: &[FlexTensor; WRITES],
    reads: &[FlexTensor; READS],
) -> bool {
    let Some(client) = client() else { return false };
    let bind = |tensor: &FlexTensor| {
        let len = tensor.shape().num_elements();
        // SAFETY: the handle has room for this many values.
        unsafe { BufferArg::from_raw_parts(client.empty(len * tensor.dtype().size()), len) }
    };
    let types = writes.iter().chain(reads).map(|it| dtype_to_storage_type(it.dtype())).collect();
    let gpu = Gpu { client: client.clone(), types };
    kernel.gpu(&gpu, writes.each_ref().map(bind), reads.each_ref().map(bind));
    true
}
