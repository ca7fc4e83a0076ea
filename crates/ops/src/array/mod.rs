//! Operators that make tensors, or move and pick their elements.

pub(crate) mod concat;
mod copy;
pub(crate) mod fill;
mod gather;
mod mask;
pub(crate) mod one_hot;
mod pad;
mod random;
mod range;
pub(crate) mod reshape;
pub(crate) mod sampling;
mod scatter;
mod search;
mod sequence;
mod slice;
pub(crate) mod tile;
pub(crate) mod transpose;
mod unique;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    concat::register(ops);
    copy::register(ops);
    fill::register(ops);
    gather::register(ops);
    mask::register(ops);
    one_hot::register(ops);
    pad::register(ops);
    random::register(ops);
    range::register(ops);
    reshape::register(ops);
    sampling::register(ops);
    scatter::register(ops);
    search::register(ops);
    sequence::register(ops);
    slice::register(ops);
    tile::register(ops);
    transpose::register(ops);
    unique::register(ops);
}
