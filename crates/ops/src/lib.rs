//! Every operator, one file per family.

#[macro_use]
mod dispatch;

mod activation;
mod alias;
mod arithmetic;
mod axes;
mod broadcast;
mod concat;
mod control;
mod conv;
mod copy;
mod counter;
mod data;
mod detection;
mod diagnostics;
mod distance;
mod fill;
mod fully_connected;
mod gather;
mod images;
mod indices;
mod int8;
mod logic;
mod loss;
mod mask;
mod math;
mod matmul;
mod normalization;
mod one_hot;
mod onnx;
mod optimizer;
mod packed;
mod pad;
mod picking;
mod pool;
mod prelu;
mod random;
mod recurrent;
mod reduce;
mod reduce_ends;
mod resample;
mod reshape;
mod resize;
mod rows;
mod scatter;
mod segment;
mod sequence;
mod slice;
mod softmax;
mod spatial_loss;
mod statistics;
mod stylizer;
mod tile;
mod transpose;
mod unary;
mod variadic;
mod window;

use std::sync::LazyLock;

pub use activation::{Clip, LeakyRelu, ReluN, clamp};
pub use axes::Order;
pub use broadcast::Broadcast;
pub use concat::{Concat, Split};
pub use conv::{Conv, ConvGeometry, ConvTranspose};
pub use data::read_saved_tensors;
use demitasse_runtime::Registry;
pub use fully_connected::{FullyConnected, FullyConnectedGeometry};
pub use math::Scale;
pub use matmul::{BatchMatMul, MatMul};
pub use normalization::{AffineChannel, SpatialBN};
pub use onnx::Slice as OnnxSlice;
pub use pool::{Pool, PoolGeometry};
pub use prelu::PRelu;
pub use random::Dropout;
pub use reduce::Reduce;
pub use transpose::{ChannelShuffle, Transpose};
pub use window::WindowArguments;

/// The operators of this process: the built-in ones, and any that have been declared in it since.
pub fn registry() -> &'static Registry {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        let ops = Registry::default();
        activation::register(&ops);
        alias::register(&ops);
        arithmetic::register(&ops);
        concat::register(&ops);
        conv::register(&ops);
        control::register(&ops);
        copy::register(&ops);
        counter::register(&ops);
        data::register(&ops);
        detection::register(&ops);
        diagnostics::register(&ops);
        distance::register(&ops);
        fill::register(&ops);
        fully_connected::register(&ops);
        gather::register(&ops);
        int8::register(&ops);
        logic::register(&ops);
        loss::register(&ops);
        mask::register(&ops);
        math::register(&ops);
        matmul::register(&ops);
        normalization::register(&ops);
        one_hot::register(&ops);
        onnx::register(&ops);
        optimizer::register(&ops);
        pad::register(&ops);
        pool::register(&ops);
        prelu::register(&ops);
        random::register(&ops);
        recurrent::register(&ops);
        reduce::register(&ops);
        reduce_ends::register(&ops);
        reshape::register(&ops);
        resize::register(&ops);
        scatter::register(&ops);
        segment::register(&ops);
        sequence::register(&ops);
        slice::register(&ops);
        softmax::register(&ops);
        spatial_loss::register(&ops);
        statistics::register(&ops);
        stylizer::register(&ops);
        tile::register(&ops);
        transpose::register(&ops);
        variadic::register(&ops);
        ops
    });
    &REGISTRY
}
