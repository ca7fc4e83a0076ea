//! The operators that a model puts in the place of quantised convolutions and matrix products, however they are spelled.
//!
//! They take unsigned bytes with the channels last, and weights that the compiler has packed.

use demitasse_kernels::int8::{self as kernels, Bytes, Layer, Layout, Link, Order, Residual, Target, Weights};
use demitasse_kernels::math::Curve;
use demitasse_kernels::{Axis, Filter, Window};
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{
    ArgumentInfo, Arguments, Call, Error, Example, Fact, Inference, Registry, Result, ensure, fail,
};
use demitasse_tensor::{DType, Dim, Dims, Extents, Tensor};

use super::bytes::{Step, float_sum, sum_dims};
use crate::compose::op;
use crate::support::window::{Slides, WindowArguments};

/// The position of the input that is added to a layer's result.
const ADDEND: usize = 6;

/// `onnx::QuantizedLayer`. Its scales are one or one for each channel, and its bias may be empty.
#[derive(Arguments)]
pub struct QuantizedLayer {
    /// `[outputs, inputs / group, kernel...]`. With no kernel, it is a matrix product on the input's last axis.
    pub filter: Vec<usize>,
    #[flatten]
    window: WindowArguments,
    #[default(1)]
    group: usize,
    /// Whether the results are the sums themselves, as int32.
    #[default(false)]
    pub gives_sums: bool,
    /// The rounding of results that are bytes. The others are floats.
    pub rounding: Option<Step>,
    /// Whether the last input is floats that are added, with broadcasting, to results that have no activation.
    #[default(false)]
    pub adds_floats: bool,
    /// The bounds of float results.
    pub min: Option<f32>,
    /// See `min`.
    pub max: Option<f32>,
    /// `gelu` or `swish`, for float results.
    pub curve: Option<String>,
    /// The scale and the zero point of the bytes that are added.
    pub addend: Option<Step>,
    /// A rounding that comes before that sum.
    pub first_rounding: Option<Step>,
}

impl QuantizedLayer {
    /// The operator's type.
    pub const KIND: &str = "onnx::QuantizedLayer";

    /// The number of spatial axes.
    pub fn spatial_rank(&self) -> usize {
        self.filter.len().saturating_sub(2)
    }

    /// Whether its results are floats to which nothing has been applied but the bias.
    pub fn is_linear(&self) -> bool {
        let has_activation = self.min.or(self.max).is_some() || self.curve.is_some();
        !self.gives_sums && self.rounding.is_none() && !self.adds_floats && !has_activation
    }

    /// The bounds of float results.
    pub fn bounds(&self) -> [f32; 2] {
        [self.min.unwrap_or(f32::NEG_INFINITY), self.max.unwrap_or(f32::INFINITY)]
    }

    fn slides(&self) -> Result<Option<Slides>> {
        let is_sound = (2..=4).contains(&self.filter.len())
            && self.filter.iter().chain([&self.group]).try_fold(1, |volume: usize, &size| volume.checked_mul(size))
                < Some(1 << 40)
            && self.filter.iter().chain([&self.group]).all(|size| (1..1 << 30).contains(size));
        ensure!(is_sound, "the filter {:?} in {} groups is not that of a layer", self.filter, self.group);
        (self.spatial_rank() > 0).then(|| self.window.slides(&self.filter[2..])).transpose()
    }

    /// How the weights are packed.
    pub fn layout(&self) -> Result<Layout> {
        let slides = self.slides()?.map(|slides| slides.0).unwrap_or_default();
        let axes = slides.iter().map(|slide| Axis { kernel: slide.kernel, dilation: slide.dilation, ..Axis::UNIT });
        let order = demitasse_kernels::Order::ChannelsLast;
        let filter = Filter { inputs: self.filter[1] * self.group, outputs: self.filter[0], groups: self.group, order };
        let layout = Layout::new(filter, &Window::new(&axes.collect::<smallvec::SmallVec<[_; 2]>>()));
        layout
            .ok_or_else(|| Error::new(format!("the filter {:?} cannot be cut into {} groups", self.filter, self.group)))
    }

    /// Packs weights of uint8 or int8, with one zero point or one for each output channel.
    pub fn pack(&self, weights: &Tensor, order: Order, zero_points: &[i32]) -> Result<Tensor> {
        let layout = self.layout()?;
        let mut packed = Tensor::zeros(DType::I32, &[layout.words()])?;
        let is_signed = weights.dtype() == DType::I8;
        layout.pack(Weights { values: weights.as_bytes()?, is_signed, order, zero_points }, packed.as_mut_slice()?);
        Ok(packed)
    }

    fn output_dims(&self, input: &[Dim]) -> Result<Dims> {
        let slides = self.slides()?;
        let channels = self.filter[1] * self.group;
        let has_rank = slides.is_none() || input.len() == self.filter.len();
        let fits = has_rank && input.last().is_some_and(|size| size.may_equal(channels));
        ensure!(
            fits,
            "the input is {input:?} with its channels last, but the weights {:?} need {channels}",
            self.filter
        );
        let mut dims = Dims::from_slice(input);
        let last = dims.len() - 1;
        if let Some(slides) = slides {
            dims[1..last].copy_from_slice(&slides.output(&input[1..last])?);
        }
        dims[last] = self.filter[0].into();
        Ok(dims)
    }

    fn dtype(&self) -> DType {
        match self.rounding {
            _ if self.gives_sums => DType::I32,
            Some(_) => DType::U8,
            None => DType::F32,
        }
    }

    /// The window over an input that [`Self::output_dims`] accepts.
    fn window(&self, input: &[usize]) -> Result<Window> {
        let last = input.len() - 1;
        match self.slides()? {
            Some(slides) => slides.window(&input[1..last]),
            None => {
                let rows = input[..last].iter().product();
                Ok(Window::new(&[Axis { input: rows, output: rows, ..Axis::UNIT }]))
            }
        }
    }

    /// The layer whose packed weights, scales and bias are the inputs from `first` on.
    fn layer<'a>(&self, call: &Call<'a>, first: usize) -> Result<Layer<'a>> {
        let layout = self.layout()?;
        call.expect_shape(first, [layout.words()])?;
        let scales = call.input(first + 1)?.data;
        let bias = call.input(first + 2)?.data;
        let outputs = layout.outputs();
        let fits = [1, outputs].contains(&scales.len()) && [0, outputs].contains(&bias.len());
        ensure!(fits, "there are {} scales and {} biases for {outputs} channels", scales.len(), bias.len());
        Ok(Layer { layout, packed: call.input(first)?.data, scales, offsets: &[], bias })
    }

    /// The sum with the last input, if there is to be one.
    fn residual<'a>(&self, call: &Call<'a>, output: &[Dim]) -> Result<Option<Residual<'a>>> {
        let Some(Step(addend)) = self.addend else { return Ok(None) };
        let last = call.input_count() - 1;
        call.expect_shape(last, output)?;
        let rounding = self.first_rounding.map(|step| step.0);
        Ok(Some(Residual { addend: addend.bytes(call.input(last)?.data), rounding }))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = input(call)?;
        let output = self.output_dims(call.dims(0)?)?;
        let layer = self.layer(call, 3)?;
        let window = self.window(call.shape(0)?)?;
        let target = match self.rounding {
            _ if self.gives_sums => Target::Sums(call.output(0, &output)?),
            Some(Step(rounding)) => {
                Target::Bytes { residual: self.residual(call, &output)?, values: call.output(0, &output)?, rounding }
            }
            None if !self.adds_floats => self.floats(call.output(0, &output)?, None)?,
            None if call.dims(ADDEND)? == &output[..] => {
                self.floats(call.output(0, &output)?, Some(call.input(ADDEND)?.data))?
            }
            None => {
                let mut product = Tensor::zeros(DType::F32, output.sizes().unwrap_or_default())?;
                layer.run(&window, x, self.floats(product.as_mut_slice()?, None)?);
                let mut results = float_sum()?.evaluate([product, call.tensor(ADDEND)?.clone()])?;
                let sums = results[0].make_tensor();
                call.output::<f32>(0, sums.shape())?.copy_from_slice(sums.as_slice()?);
                return Ok(());
            }
        };
        layer.run(&window, x, target);
        Ok(())
    }

    fn floats<'a>(&self, values: &'a mut [f32], addend: Option<&'a [f32]>) -> Result<Target<'a>> {
        let curve = match self.curve.as_deref() {
            None => None,
            Some("gelu") => Some(Curve::Gelu),
            Some("swish") => Some(Curve::Swish),
            Some(other) => fail!("the curve is {other:?}, but gelu or swish is wanted"),
        };
        Ok(Target::Floats { values, addend, bounds: self.bounds(), curve })
    }

    fn shape(&self, facts: &mut Inference<'_>) -> Result<()> {
        facts.set_fact(0, Fact { dtype: Some(self.dtype()), ..Fact::default() })?;
        let mut dims = self.output_dims(facts.dims(0)?)?;
        if self.adds_floats {
            dims = sum_dims(&dims, facts.dims(ADDEND)?)?;
        }
        facts.set(0, self.dtype(), dims)
    }

    fn flops(&self, output: &[Dim]) -> Dim {
        Dim::from(2) * output.volume() * self.filter.get(1..).unwrap_or_default().dims().volume()
    }
}

fn input<'a>(call: &Call<'a>) -> Result<Bytes<'a>> {
    Ok(Bytes { values: call.input(0)?.data, scale: call.scalar(1)?, zero_point: call.scalar(2)? })
}

/// `onnx::QuantizedStrips`: convolutions that give bytes, one after the other, a few lines at a time.
///
/// It has the first one's inputs, then the weights, scales and bias of each other, and then the last one's addend.
pub struct QuantizedStrips {
    layers: Vec<QuantizedLayer>,
}

impl Arguments for QuantizedStrips {
    const NAME: &'static str = "onnx::QuantizedStrips";

    fn parse(definition: &OperatorDef) -> Result<Self> {
        let net: NetDef = demitasse_runtime::read_argument(definition, "layers", None)?;
        let layers = net.op.iter().map(QuantizedLayer::parse).collect::<Result<Vec<_>>>()?;
        let are_convolutions = !layers.is_empty() && layers.iter().all(|layer| layer.spatial_rank() > 0);
        ensure!(are_convolutions, "its layers must be convolutions");
        Ok(Self { layers })
    }

    fn describe(list: &mut Vec<ArgumentInfo>) {
        list.push(ArgumentInfo::of::<NetDef>("layers", None));
    }
}

impl QuantizedStrips {
    /// The operator for these layers.
    pub fn of(layers: Vec<OperatorDef>) -> OperatorDef {
        op(Self::NAME).with("layers", NetDef { op: layers, ..NetDef::default() })
    }

    /// The shape of the result, and the number of operations.
    fn measure(&self, facts: &Inference<'_>) -> Result<(Dims, Dim)> {
        let mut dims = Dims::from_slice(facts.dims(0)?);
        let mut flops = Dim::from(0);
        for layer in &self.layers {
            dims = layer.output_dims(&dims)?;
            flops = flops + layer.flops(&dims);
        }
        Ok((dims, flops))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let mut dims = Dims::from_slice(call.dims(0)?);
        let mut links = smallvec::SmallVec::<[_; 3]>::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let output = layer.output_dims(&dims)?;
            let (Some(Step(rounding)), Some(shape)) = (layer.rounding, dims.sizes()) else {
                fail!("its layer {index} gives no bytes")
            };
            links.push(Link { layer: layer.layer(call, 3 + 3 * index)?, window: layer.window(shape)?, rounding });
            dims = output;
        }
        let residual = self.layers[links.len() - 1].residual(call, &dims)?;
        kernels::run_strips(&links, input(call)?, residual, call.output(0, &dims)?);
        Ok(())
    }
}

fn example_layer() -> OperatorDef {
    op(QuantizedLayer::KIND).with("filter", [3, 2, 1, 2]).with("rounding", Step(kernels::Rounding::new(0.5, 99)))
}

fn example_inputs(example: Example) -> Example {
    let weights = Tensor::vector(&[1i8, -2, 3, 4, -128, 6, 7, 127, 9, 0, -11, 12]);
    let packed = QuantizedLayer::parse(&example_layer()).and_then(|op| op.pack(&weights, Order::ChannelsFirst, &[1]));
    let x = example.values(&[1, 2, 2, 2], &[0u8, 9, 200, 255, 1, 2, 3, 4]).values(&[], &[0.5f32]).values(&[], &[7u8]);
    x.tensor(packed.unwrap_or_default()).values(&[1], &[0.01f32]).floats(&[3])
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<QuantizedLayer>(QuantizedLayer::KIND, "A convolution or a matrix product of bytes.")
        .inputs("X, x_scale, x_zero_point, packed, scales, bias, addend?")
        .shape(QuantizedLayer::shape)
        .flops(|op, facts| Ok(op.flops(facts.output_dims(0)?)))
        .run(QuantizedLayer::run)
        .example(|e| example_inputs(e).with("filter", [3, 2, 1, 2]).with("gives_sums", true));
    ops.declare_as::<QuantizedStrips>(QuantizedStrips::NAME, "Convolutions of bytes, a few lines at a time.")
        .inputs("X, x_scale, x_zero_point, weights...")
        .shape(|op, facts| facts.set(0, DType::U8, op.measure(facts)?.0))
        .flops(|op, facts| Ok(op.measure(facts)?.1))
        .run(QuantizedStrips::run)
        .example(|e| example_inputs(e).with("layers", NetDef { op: vec![example_layer()], ..NetDef::default() }));
}
