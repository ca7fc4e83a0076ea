//! Object detection, as in Detectron.

mod boxes;
mod keypoint;
mod limit;
mod losses;
mod non_max;
mod proposals;
mod pyramid;
mod roi_align;
mod roi_pool;
mod sampling;
mod suppression;
mod zero_even;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    keypoint::register(ops);
    limit::register(ops);
    losses::register(ops);
    non_max::register(ops);
    proposals::register(ops);
    pyramid::register(ops);
    roi_align::register(ops);
    roi_pool::register(ops);
    sampling::register(ops);
    zero_even::register(ops);
}
