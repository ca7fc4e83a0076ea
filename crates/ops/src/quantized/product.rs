//! Caffe2's quantised operators that have weights. A fully connected layer is a convolution of single pixels.

use demitasse_kernels::int8::{self as kernels, Layer, Layout, Target, Transposed, Weights};
use demitasse_kernels::{Axis, Filter, Order, Window};
use demitasse_runtime::{Call, Error, Result, ensure, fail};

use super::twin::Twin;
use super::{bytes, quantized, rounding, write};
use crate::linalg::fully_connected::FullyConnected;
use crate::nn::conv::{Conv, ConvGeometry, ConvTranspose};

/// The settings that decide how weights are packed.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Format {
    layout: Layout,
    transposed: Option<Transposed>,
    zero_point: u8,
}

pub(super) struct PackedWeights {
    format: Format,
    words: Vec<i32>,
    /// For each of the layout's channels, the sum of its weights' distances from their zero point.
    magnitudes: Vec<u64>,
}

impl PackedWeights {
    fn new(format: Format, values: &[u8]) -> Self {
        let Format { layout, transposed, zero_point } = format;
        let mut words = vec![0; layout.words()];
        let zero_points = &[zero_point.into()];
        match transposed {
            Some(transposed) => transposed.pack(values, zero_point, &mut words),
            None => {
                let order = kernels::Order::ChannelsLast;
                layout.pack(Weights { values, is_signed: false, order, zero_points }, &mut words);
            }
        }
        Self { format, magnitudes: layout.magnitudes(&words), words }
    }

    fn check_sums(&self, biases: &[i32], input_zero_point: u8) -> Result<()> {
        let farthest = u64::from(input_zero_point.max(u8::MAX - input_zero_point));
        let overflows =
            |(magnitude, bias): (&u64, &i32)| magnitude * farthest + u64::from(bias.unsigned_abs()) >= 1 << 31;
        match self.magnitudes.iter().zip(biases).position(overflows) {
            Some(channel) => Err(Error::unsupported(format!(
                "the weights and bias of channel {channel} could overflow its 32-bit sum"
            ))),
            None => Ok(()),
        }
    }
}

/// The convolution, and whether it is to be transposed.
fn geometry(op: &Twin, input: &[usize], weights: &[usize]) -> Result<(ConvGeometry, bool)> {
    if let Some(layer) = op.float.arguments::<FullyConnected>() {
        let layer = layer.geometry(input, weights, false)?;
        let filter = Filter { inputs: layer.depth, outputs: layer.columns, groups: 1, order: Order::ChannelsLast };
        let output = layer.output.iter().filter_map(|size| size.known()).collect();
        let window = Window::new(&[Axis { input: layer.rows, output: layer.rows, ..Axis::UNIT }]);
        return Ok((ConvGeometry { batch: 1, filter, window, output }, false));
    }
    ensure!(input.len() == 4, "the input's shape is {input:?}, but [N, H, W, C] is wanted");
    match (op.float.arguments::<Conv>(), op.float.arguments::<ConvTranspose>()) {
        (Some(conv), _) => Ok((conv.geometry(input, weights)?, false)),
        (_, Some(conv)) => Ok((conv.geometry(input, weights)?, true)),
        _ => fail!("its float twin has no weights"),
    }
}

pub(super) fn run(op: &Twin, call: &Call<'_>) -> Result<()> {
    let x = bytes(call, 0)?;
    let w = bytes(call, 1)?;
    let weights = quantized::<u8>(call, 1)?.0;
    let biases = quantized::<i32>(call, 2)?.0.as_slice::<i32>()?;
    let (ConvGeometry { filter, window, output, .. }, is_transposed) =
        geometry(op, quantized::<u8>(call, 0)?.0.shape(), weights.shape())?;
    let channels = output[output.len() - 1];
    ensure!(biases.len() == channels, "{:?} has {} values, but {channels} are wanted", call.name(2), biases.len());
    let transposed = is_transposed.then(|| Transposed::new(filter, &window)).flatten();
    let layout = if is_transposed { transposed.map(|it| it.layout) } else { Layout::new(filter, &window) };
    let Some(layout) = layout else { fail!("the weights {:?} are empty", call.name(1)) };

    let format = Format { layout, transposed, zero_point: w.zero_point };
    let pack = || PackedWeights::new(format, w.values);
    let packed = op.packed.get(weights, |packed| packed.format == format, |packed| *packed = pack(), pack);
    let spread = transposed.map(|transposed| transposed.spread(biases));
    let offsets = spread.as_deref().unwrap_or(biases);
    packed.check_sums(offsets, x.zero_point)?;
    let layer = Layer { layout, packed: &packed.words, scales: &[w.scale], offsets, bias: &[] };
    let rounding = rounding(op.output.stated(), op.relu)?;
    write(call, &output, op.output.stated(), |values| {
        match transposed {
            Some(transposed) => transposed.run(&layer, &window, x, rounding, values),
            None => layer.run(&window, x, Target::Bytes { values, rounding, residual: None }),
        }
        Ok(())
    })
}
