//! Every operator, in a folder for its kind and a file for its family.

#[macro_use]
mod support;

mod array;
mod collective;
mod control;
mod data;
mod dataset;
mod detection;
mod elementwise;
mod left_out;
mod linalg;
mod loss;
mod nn;
mod optimizer;
pub mod quantized;
mod recurrent;
mod reduce;
mod sparse;
mod state;

use std::sync::LazyLock;

pub use array::transpose::Transpose;
pub use collective::{Collective, Transport, install_transport};
pub use data::{FrameRequest, Video, VideoDecoder, install_video_decoder, read_saved_tensors};
use demitasse_runtime::Registry;
pub use elementwise::activation::{Gelu, HardSigmoid, HardSwish, Sigmoid, Swish, clamp};
pub use elementwise::math::{Erf, Exp, Log, Sqr, Sqrt};
pub use linalg::fully_connected::FCTransposed;
pub use linalg::matmul::BatchMatMul;
pub use nn::attention::Attention;
pub use nn::conv::Conv;
pub use nn::normalization::{AffineChannel, LayerNorm, SpatialBN};
pub use nn::softmax::Softmax;
pub use reduce::axes::{Reduce, ReduceMean, ReduceSum};
pub use support::axes::Order;
pub use support::broadcast::Broadcast;
pub use support::rearranged::Rearranged;
pub use support::{compose, roles};

/// The operators of this process: the built-in ones, and any that have been declared in it since.
pub fn registry() -> &'static Registry {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        let ops = Registry::default();
        array::register(&ops);
        collective::register(&ops);
        control::register(&ops);
        data::register(&ops);
        dataset::register(&ops);
        detection::register(&ops);
        elementwise::register(&ops);
        left_out::register(&ops);
        linalg::register(&ops);
        loss::register(&ops);
        nn::register(&ops);
        optimizer::register(&ops);
        recurrent::register(&ops);
        reduce::register(&ops);
        sparse::register(&ops);
        state::register(&ops);
        quantized::register(&ops);
        ops
    });
    &REGISTRY
}
