//! Losses and metrics.

mod cross_entropy;
mod hierarchical_softmax;
mod metrics;
mod ranking;
mod softmax;
mod spatial_softmax;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    cross_entropy::register(ops);
    hierarchical_softmax::register(ops);
    metrics::register(ops);
    ranking::register(ops);
    softmax::register(ops);
    spatial_softmax::register(ops);
}
