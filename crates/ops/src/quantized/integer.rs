//! ONNX's products of bytes with exact sums. A model gives those with constant weights to [`super::QuantizedLayer`].

use demitasse_kernels::int8::{self as kernels, Bytes, Layer, Layout, Order, Target, Weights};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Error, Fact, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents};

use super::linear::{byte_input, flipped};
use crate::compose::{self, Val};
use crate::nn::conv::{Conv, ConvGeometry};
use crate::roles::DeclareRoles;
use crate::support::imported::declare_onnx;
use crate::support::window::Slides;

/// The most products of bytes whose sum float32 holds exactly.
const MAX_FLOAT_DEPTH: usize = (1 << 24) / (255 * 255);

/// `onnx::MatMulInteger`.
#[derive(Arguments)]
pub struct MatMulInteger {}

impl MatMulInteger {
    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let &[a, b, mut a_zero, b_zero] = inputs else { fail!("four inputs are wanted") };
        if a_zero.rank()? == 1 && a.rank()? > 1 {
            a_zero = a_zero.unsqueeze(&[1]);
        }
        let is_shallow = a.declared_size(-1).is_some_and(|depth| depth <= MAX_FLOAT_DEPTH);
        let dtype = if is_shallow { DType::F32 } else { DType::F64 };
        let product = (a.cast(dtype) - a_zero.cast(dtype)).matmul(b.cast(dtype) - b_zero.cast(dtype));
        let product = if a.rank()? == 1 && b.rank()? == 1 { product.reshape(&[]) } else { product };
        Ok(vec![if is_shallow { product } else { product.cast(DType::I64) }.cast(DType::I32)])
    }

    fn shape(&self, facts: &mut Inference<'_>) -> Result<()> {
        facts.set_fact(0, Fact { dtype: Some(DType::I32), ..Fact::default() })?;
        let inputs = (0..4).map(|input| facts.input(input)).collect::<Result<Vec<_>>>()?;
        inputs.iter().try_for_each(|fact| fact.known_dtype().and(fact.known_dims()).map(drop))?;
        let fragment = compose::decompose(Self::decompose, self, &inputs, 1)?;
        fragment.outputs[0].map_or(Ok(()), |output| facts.set_fact(0, fragment.values[output].1.clone()))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        (0..4).try_for_each(|input| byte_input(call, input).map(drop))?;
        compose::run(Self::decompose, self, call)
    }
}

/// `onnx::ConvInteger`, which has the arguments of `Conv`, on images of one or two dimensions.
#[derive(Arguments)]
pub struct ConvInteger {
    #[flatten]
    conv: Conv,
}

impl ConvInteger {
    fn slides(&self, input: &[Dim], weights: &[Dim]) -> Result<Slides> {
        ensure!(self.conv.window.order == crate::Order::Nchw, "the order is NHWC, but NCHW is wanted");
        ensure!(input.len() == weights.len() && input.len() > 2, "the weights {weights:?} do not fit {input:?}");
        let given = self.conv.window.kernels(input.len() - 2)?;
        let Some(kernels) = given.as_deref().or(weights[2..].sizes()) else { fail!("no kernel is given") };
        self.conv.window.slides(kernels)
    }

    fn shape(&self, facts: &mut Inference<'_>) -> Result<()> {
        facts.set_fact(0, Fact { dtype: Some(DType::I32), ..Fact::default() })?;
        let (input, weights) = (facts.dims(0)?, facts.dims(1)?);
        let sizes = self.slides(input, weights)?.output(&input[2..])?;
        facts.set(0, DType::I32, crate::Order::Nchw.join(input[0], weights[0], &sizes))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        self.slides(call.dims(0)?, call.dims(1)?)?;
        let ConvGeometry { filter, window, output, .. } = self.conv.geometry(call.shape(0)?, call.shape(1)?)?;
        let unsupported = || Error::unsupported("the weights are empty, or the images have three dimensions");
        let layout = Layout::new(filter, &window).ok_or_else(unsupported)?;
        let (x, has_signed_input) = byte_input(call, 0)?;
        let (values, is_signed) = byte_input(call, 1)?;
        for (zero_point, owner, count) in [(2, 0, 1), (3, 1, filter.outputs)] {
            let tensor = call.tensor(zero_point)?;
            let fits = tensor.dtype() == call.dtype(owner)? && [1, count].contains(&tensor.len());
            ensure!(fits, "the zero point {tensor} does not fit {:?}", call.name(owner));
        }
        let zero_points = &call.tensor(3)?.cast(DType::I32)?.to_vec()?;
        let mut packed = vec![0; layout.words()];
        layout.pack(Weights { values, is_signed, order: Order::ChannelsFirst, zero_points }, &mut packed);

        let mut pixels = vec![0; x.len()];
        kernels::transpose(x, &mut pixels, filter.inputs, window.input_pixels());
        let mut zero_point = byte_input(call, 2)?.0[0];
        if has_signed_input {
            pixels = flipped(&pixels);
            zero_point ^= 0x80;
        }
        let y = call.output::<i32>(0, &output)?;
        let mut sums = demitasse_kernels::Scratch::new(y.len());
        let layer = Layer { layout, packed: &packed, scales: &[1.0], offsets: &[], bias: &[] };
        layer.run(&window, Bytes { values: &pixels, scale: 1.0, zero_point }, Target::Sums(&mut sums));
        let length = window.output_pixels() * filter.outputs;
        for (index, y) in y.iter_mut().enumerate() {
            let (channel, pixel) = (index % length / window.output_pixels(), index % window.output_pixels());
            *y = sums[index - index % length + pixel * filter.outputs + channel];
        }
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let input = form.dims(0)?;
        let slides = self.slides(input, form.dims(1)?)?;
        let node = slides.onnx(form, "ConvInteger", form.inputs(), &input[2..])?;
        form.set(0, node.with("dilations", slides.each(|slide| slide.dilation)).with("group", self.conv.group))
    }
}

pub(super) fn register(ops: &Registry) {
    const INPUTS: &str = "X, W, x_zero_point, w_zero_point";
    declare_onnx::<MatMulInteger>(ops, "MatMulInteger", INPUTS)
        .shape(MatMulInteger::shape)
        .run(MatMulInteger::run)
        .decomposition(MatMulInteger::decompose)
        .onnx_as("MatMulInteger")
        .example(|e| {
            let e = e.values(&[2, 2], &[0u8, 9, 200, 255]).values(&[2, 3], &[1u8, 255, 3, 4, 0, 128]);
            e.values(&[], &[7u8]).values(&[3], &[0u8, 1, 200])
        });
    declare_onnx::<ConvInteger>(ops, "ConvInteger", INPUTS)
        .shape(ConvInteger::shape)
        .run(ConvInteger::run)
        .onnx(ConvInteger::onnx)
        .example(|e| {
            let e = e.values(&[1, 1, 2, 2], &[0u8, 9, 200, 255]).values(&[2, 1, 1, 2], &[1u8, 255, 3, 4]);
            e.values(&[], &[7u8]).values(&[], &[100u8]).with("kernels", [1, 2]).with("pads", [0, 1, 1, 0])
        });
}
