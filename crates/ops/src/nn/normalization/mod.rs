//! Normalisations, one file for each set of values that is normalised together.

mod affine;
mod batch;
mod group;
mod layer;
mod length;
mod local;
mod moments;
mod rms;

use demitasse_kernels::{Activation, Channels, Scratch};
use demitasse_runtime::{Call, Registry, Result};

pub use self::affine::AffineChannel;
pub use self::batch::SpatialBN;
pub use self::layer::LayerNorm;

pub(super) fn register(ops: &Registry) {
    affine::register(ops);
    batch::register(ops);
    group::register(ops);
    layer::register(ops);
    length::register(ops);
    local::register(ops);
    moments::register(ops);
    rms::register(ops);
}

/// An input with one value for each channel.
fn per_channel<'a>(call: &Call<'a>, input: usize, channels: usize) -> Result<&'a [f32]> {
    let values = call.input::<f32>(input)?;
    if values.len() != channels {
        call.expect_shape(input, [channels])?;
    }
    Ok(values.data)
}

fn computed(count: usize, value: impl Fn(usize) -> f32) -> Scratch {
    let mut values = Scratch::new(count);
    values.iter_mut().enumerate().for_each(|(index, slot)| *slot = value(index));
    values
}

fn scale_and_shift(channels: Channels, x: Option<&[f32]>, scale: &[f32], shift: &[f32], y: &mut [f32]) {
    channels.affine(x, scale, shift, Activation::None, y);
}
