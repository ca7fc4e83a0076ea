//! Every operator, one file per family.

#[macro_use]
mod dispatch;

mod activation;
mod alias;
mod arithmetic;
mod axes;
mod broadcast;
mod concat;
mod copy;
mod fill;
mod gather;
mod logic;
mod math;
mod pad;
mod prelu;
mod random;
mod reduce;
mod reduce_ends;
mod resample;
mod reshape;
mod resize;
mod slice;
mod tile;
mod transpose;
mod unary;
mod variadic;

use std::sync::LazyLock;

pub use activation::{Clip, LeakyRelu, ReluN};
pub use axes::Order;
pub use broadcast::Broadcast;
pub use concat::{Concat, Split};
use demitasse_runtime::Registry;
pub use math::Scale;
pub use prelu::PRelu;
pub use random::Dropout;
pub use reduce::Reduce;
pub use transpose::{ChannelShuffle, Transpose};

/// The operators of this process: the built-in ones, and any that have been declared in it since.
pub fn registry() -> &'static Registry {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        let ops = Registry::default();
        activation::register(&ops);
        alias::register(&ops);
        arithmetic::register(&ops);
        concat::register(&ops);
        copy::register(&ops);
        fill::register(&ops);
        gather::register(&ops);
        logic::register(&ops);
        math::register(&ops);
        pad::register(&ops);
        prelu::register(&ops);
        random::register(&ops);
        reduce::register(&ops);
        reduce_ends::register(&ops);
        reshape::register(&ops);
        resize::register(&ops);
        slice::register(&ops);
        tile::register(&ops);
        transpose::register(&ops);
        variadic::register(&ops);
        ops
    });
    &REGISTRY
}
