//! The quantised operators that have weights. A fully connected layer is a convolution of single pixels.

use demitasse_kernels::int8::{Overflow, PackedConv, Weights};
use demitasse_kernels::{Axis, Filter, Order, Window};
use demitasse_runtime::{Call, Error, Result, ensure, fail};

use super::twin::Twin;
use super::{bytes, quantized, rounding, write};
use crate::linalg::fully_connected::FullyConnected;
use crate::nn::conv::{Conv, ConvGeometry, ConvTranspose};

/// The convolution, and whether it is to be transposed.
fn geometry(op: &Twin, input: &[usize], weights: &[usize]) -> Result<(ConvGeometry, bool)> {
    if let Some(layer) = op.float.arguments::<FullyConnected>() {
        let layer = layer.geometry(input, weights, false)?;
        let filter = Filter { inputs: layer.depth, outputs: layer.columns, groups: 1, order: Order::ChannelsLast };
        let output = layer.output.iter().filter_map(|size| size.known()).collect();
        return Ok((ConvGeometry { batch: layer.rows, filter, window: Window::new(&[Axis::UNIT]), output }, false));
    }
    ensure!(input.len() == 4, "the input's shape is {input:?}, but [N, H, W, C] is wanted");
    match (op.float.arguments::<Conv>(), op.float.arguments::<ConvTranspose>()) {
        (Some(conv), _) => Ok((conv.geometry(input, weights)?, false)),
        (_, Some(conv)) => Ok((conv.geometry(input, weights)?, true)),
        _ => fail!("its float twin has no weights"),
    }
}

pub(super) fn run(op: &Twin, call: &Call<'_>) -> Result<()> {
    let (x, x_scale, x_zero) = bytes(call, 0)?;
    let (values, weight_scale, zero_point) = bytes(call, 1)?;
    let weights = quantized::<u8>(call, 1)?.0;
    let biases = quantized::<i32>(call, 2)?.0.as_slice::<i32>()?;
    let (ConvGeometry { filter, window, output, .. }, transposed) =
        geometry(op, quantized::<u8>(call, 0)?.0.shape(), weights.shape())?;
    let channels = output[output.len() - 1];
    ensure!(biases.len() == channels, "{:?} has {} values, but {channels} are wanted", call.name(2), biases.len());
    ensure!(!values.is_empty(), "the weights {:?} are empty", call.name(1));

    let pack = || PackedConv::new(filter, &window, Weights { values, zero_point }, transposed);
    let fits = |packed: &PackedConv| packed.fits(filter, &window, zero_point, transposed);
    let packed = op.packed.get(weights, fits, |packed| *packed = pack(), pack);
    let rounding = rounding(x_scale * weight_scale, op.output.stated(), op.relu)?;
    write(call, &output, op.output.stated(), |y| {
        packed.run(&window, (x, x_zero), biases, rounding, y).map_err(|Overflow(channel)| {
            Error::unsupported(format!("the weights and bias of channel {channel} could overflow its 32-bit sum"))
        })
    })
}
