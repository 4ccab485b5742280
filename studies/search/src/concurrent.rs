//! Trains several runs at the same time. One small run cannot keep all cores busy.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use manynode_base::Result;

/// Calls `work` on each item, in their order and on at most `most` at a time.
///
/// The calls share the threads that kernels use, so a thread without a run of its own helps the
/// others. No further item is started after an error, or after a result that `is_last`; those have `None`.
pub(crate) fn map_concurrently<Item: Sync, T: Send + Sync>(
    items: &[Item],
    most: usize,
    work: impl Fn(&Item) -> Result<T> + Sync,
    is_last: impl Fn(&T) -> bool + Sync,
) -> Result<Vec<Option<T>>> {
    let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let has_ended = AtomicBool::new(false);
    let take_items = || {
        while !has_ended.load(Ordering::Relaxed) {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { break };
            let result = results[index].get_or_init(|| work(item));
            has_ended.fetch_or(result.as_ref().map_or(true, &is_last), Ordering::Relaxed);
        }
    };
    match most.min(items.len()).min(rayon::current_num_threads()) {
        0 | 1 => take_items(),
        workers => rayon::scope(|scope| (0..workers).for_each(|_| scope.spawn(|_| take_items()))),
    }
    results.into_iter().map(|result| result.into_inner().transpose()).collect()
}
