//! The layers of neural networks.

pub(crate) mod attention;
pub(crate) mod conv;
pub(crate) mod dropout;
mod grid_sample;
mod linear_attention;
mod log_softmax;
pub(crate) mod normalization;
mod patches;
pub(crate) mod pool;
mod position;
mod regions;
mod resize;
mod rotary;
pub(crate) mod softmax;
mod stylizer;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    attention::register(ops);
    conv::register(ops);
    dropout::register(ops);
    grid_sample::register(ops);
    linear_attention::register(ops);
    log_softmax::register(ops);
    normalization::register(ops);
    patches::register(ops);
    pool::register(ops);
    position::register(ops);
    regions::register(ops);
    resize::register(ops);
    rotary::register(ops);
    softmax::register(ops);
    stylizer::register(ops);
}
