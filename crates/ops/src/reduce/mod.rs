//! Operators that reduce many values to a few.

pub(crate) mod axes;
mod cumulative;
mod ends;
mod histogram;
mod statistics;
mod top_k;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    axes::register(ops);
    cumulative::register(ops);
    ends::register(ops);
    histogram::register(ops);
    statistics::register(ops);
    top_k::register(ops);
}
