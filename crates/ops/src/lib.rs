//! Every operator, one file per family.

#[macro_use]
mod dispatch;

mod activation;
mod arithmetic;
mod axes;
mod broadcast;
mod fill;
mod math;
mod unary;

use std::sync::LazyLock;

pub use activation::{Clip, LeakyRelu, ReluN};
pub use axes::Order;
pub use broadcast::Broadcast;
use demitasse_runtime::Registry;

/// The operators of this process: the built-in ones, and any that have been declared in it since.
pub fn registry() -> &'static Registry {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        let ops = Registry::default();
        activation::register(&ops);
        arithmetic::register(&ops);
        fill::register(&ops);
        math::register(&ops);
        ops
    });
    &REGISTRY
}
