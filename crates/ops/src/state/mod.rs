//! Blobs that keep state between runs, or share it.

mod alias;
mod counter;
pub(crate) mod dictionary;
pub(crate) mod totals;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    alias::register(ops);
    counter::register(ops);
    dictionary::register(ops);
    totals::register(ops);
}
