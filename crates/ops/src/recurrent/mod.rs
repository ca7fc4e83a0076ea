//! Recurrent nets, their cells, and the decoders of their results.

mod backward;
mod cudnn;
mod decoders;
mod export;
mod inference_lstm;
mod layer;
mod links;
mod network;
mod onnx;
mod real;
mod units;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    backward::register(ops);
    cudnn::register(ops);
    decoders::register(ops);
    inference_lstm::register(ops);
    links::register(ops);
    network::register(ops);
    onnx::register(ops);
    units::register(ops);
}
