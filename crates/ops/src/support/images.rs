//! What the operators on batches of images share, in either order.

use demitasse_kernels::{self as kernels, Channels, Images};
use demitasse_runtime::onnx::Wire;
use demitasse_runtime::{Result, ensure};
use demitasse_tensor::{Dim, Dims};

use crate::support::axes::{Order, column_shape};

impl From<Order> for kernels::Order {
    fn from(order: Order) -> Self {
        match order {
            Order::Nchw => Self::ChannelsFirst,
            Order::Nhwc => Self::ChannelsLast,
        }
    }
}

impl Order {
    /// Takes a shape apart into its batch, its channels and its spatial sizes.
    pub(crate) fn split<T: Copy + std::fmt::Debug>(self, shape: &[T]) -> Result<(T, T, &[T])> {
        ensure!(shape.len() >= 2, "the shape {shape:?} lacks a batch or channels; at least 2 dimensions are wanted");
        Ok((shape[0], shape[self.channel_axis(shape.len())], &shape[self.spatial_axes(shape.len())]))
    }

    /// The reverse of [`Self::split`].
    pub(crate) fn join(self, batch: Dim, channels: Dim, spatial: &[Dim]) -> Dims {
        let mut dims: Dims = std::iter::once(batch).chain(spatial.iter().copied()).collect();
        dims.insert(self.channel_axis(spatial.len() + 2), channels);
        dims
    }

    pub(crate) fn channels(self, shape: &[usize]) -> Result<Channels> {
        let (batch, channels, spatial) = self.split(shape)?;
        Ok(Channels::new(batch, channels, spatial.iter().product(), self.into()))
    }

    pub(crate) fn images<D: AsRef<[f32]>>(self, data: D, batch: usize, channels: usize) -> Images<D> {
        Images::dense(data, batch, channels, self.into())
    }

    /// Transposes a value of this order to ONNX's, which has the channels first.
    pub(crate) fn to_onnx<'f, 'a>(self, wire: Wire<'f, 'a>, rank: usize) -> Wire<'f, 'a> {
        if self == Self::Nhwc && rank > 2 { wire.transpose(&Self::Nchw.permutation(rank)) } else { wire }
    }

    /// The reverse of [`Self::to_onnx`].
    pub(crate) fn restore<'f, 'a>(self, wire: Wire<'f, 'a>, rank: usize) -> Wire<'f, 'a> {
        if self == Self::Nhwc && rank > 2 { wire.transpose(&self.permutation(rank)) } else { wire }
    }

    /// Reshapes a vector with a value for each channel so that it broadcasts over images of this rank.
    pub(crate) fn per_channel<'f, 'a>(self, wire: Wire<'f, 'a>, rank: usize) -> Wire<'f, 'a> {
        if self == Self::Nchw && rank > 2 { wire.reshape(column_shape(rank - 1)) } else { wire }
    }
}
