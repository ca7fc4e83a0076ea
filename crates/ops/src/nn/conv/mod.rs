//! Convolution and its transpose.

mod deformable;
mod gradient;
mod locally_connected;
mod transposed;

use demitasse_kernels::{Epilogue, Filter, PackedConv, Window};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Error, Fact, Inference, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Shape, Tensor};

pub use self::transposed::ConvTranspose;
use crate::support::axes::Order;
use crate::support::packed::Packed;
use crate::support::roles::{DeclareRoles, Operands, Primitive};
use crate::support::window::{Sizes, Slides, WindowArguments};

/// The arguments of `Conv`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct Conv {
    #[flatten]
    pub window: WindowArguments,
    #[default(1)]
    pub group: usize,
    #[default(false)]
    no_gradient_to_input: bool,
    #[state]
    packed: Packed<PackedConv>,
}

/// A convolution, resolved for one shape of input and of weights.
///
/// For `ConvTranspose`, the filter and the window are those of the convolution that it is the transpose of.
#[allow(missing_docs)]
pub struct ConvGeometry {
    pub batch: usize,
    pub filter: Filter,
    pub window: Window,
    /// The shape of the result, in the operator's order.
    pub output: Shape,
}

/// The parts in which `Conv` and `ConvTranspose` differ.
trait Convolution: Arguments {
    const TRANSPOSED: bool;

    fn common(&self) -> &Conv;
    fn output_dims(&self, input: &[Dim], weights: &[Dim]) -> Result<Dims>;
    fn resolve(&self, input: &[usize], weights: &[usize]) -> Result<ConvGeometry>;
}

impl Conv {
    /// Checks the shapes against the arguments, and resolves the window.
    pub fn geometry(&self, input: &[usize], weights: &[usize]) -> Result<ConvGeometry> {
        let order = self.window.order;
        let output = known(&self.output_dims(input.dims(), weights.dims())?)?;
        self.check_channels(input.dims(), weights.dims(), false)?;
        let (batch, inputs, spatial) = order.split(input)?;
        let filter = Filter { inputs, outputs: weights[0], groups: self.group, order: order.into() };
        Ok(ConvGeometry { batch, filter, window: self.slides(input.dims(), weights.dims())?.window(spatial)?, output })
    }

    /// The kernel's sizes, which come from the weights if no argument gives them.
    fn kernels(&self, input: &[Dim], weights: &[Dim]) -> Result<Sizes> {
        ensure!(input.len() == weights.len(), "the input {input:?} and the weights {weights:?} differ in rank");
        let (_, _, sizes) = self.window.order.split(weights)?;
        let Some(kernels) = self.window.kernels(sizes.len())? else { return known(sizes) };
        let fits = sizes.iter().zip(&kernels).all(|(size, &kernel)| size.may_equal(kernel));
        ensure!(fits, "the kernel is {kernels:?}, but that of the weights {weights:?} is {sizes:?}");
        Ok(kernels)
    }

    fn slides(&self, input: &[Dim], weights: &[Dim]) -> Result<Slides> {
        self.window.slides(&self.kernels(input, weights)?)
    }

    fn check_channels(&self, input: &[Dim], weights: &[Dim], transposed: bool) -> Result<()> {
        let order = self.window.order;
        let group = self.group;
        let wanted = if transposed { weights[0] } else { order.split(weights)?.1 * group.into() };
        let divides = group > 0 && weights[0].known().is_none_or(|count| count.is_multiple_of(group));
        ensure!(divides, "the weights {weights:?} cannot be cut into {group} groups");
        let found = input[order.channel_axis(input.len())];
        if found.may_equal(wanted) {
            return Ok(());
        }
        let groups = if group == 1 { String::new() } else { format!(" in {group} groups") };
        let error = Error::new(format!(
            "the input {input:?} has {found} channels, but the weights {weights:?}{groups} need {wanted}"
        ));
        Err(match order {
            Order::Nchw if input[input.len() - 1] == wanted => {
                error.help("the channels seem to come last; transpose to NCHW")
            }
            Order::Nhwc if input[1] == wanted => error.help("the channels seem to come first; transpose to NHWC"),
            _ => error,
        })
    }

    /// The rank and the channels of the images that weights of this shape take.
    fn expected_input(&self, weights: Option<&[Dim]>) -> Option<Fact> {
        let weights = weights.filter(|dims| dims.len() >= 2)?;
        let axis = self.window.order.channel_axis(weights.len());
        let mut dims = Dims::from_elem(Dim::UNKNOWN, weights.len());
        dims[axis] = weights[axis] * self.group.into();
        Some(Fact::new(DType::F32, dims))
    }

    fn onnx<'f, 'a>(&self, form: &'f Form<'a>) -> Result<Wire<'f, 'a>> {
        let order = self.window.order;
        let any_image = Dims::from_elem(Dim::UNKNOWN, form.dims(1)?.len());
        let input = form.dims(0).unwrap_or(&any_image);
        let slides = self.slides(input, form.dims(1)?)?;
        let [x, weights] = [0, 1].map(|index| order.to_onnx(form.input(index), input.len()));
        let node = slides.onnx(form, "Conv", vec![x, weights, form.input(2)], order.split(input)?.2)?;
        let node = node.with("dilations", slides.each(|slide| slide.dilation)).with("group", self.group);
        Ok(order.restore(node, input.len()))
    }

    /// Convolves `source`, with the transposed weights if asked.
    fn apply(
        &self,
        geometry: &ConvGeometry,
        transposed: bool,
        weights: &Tensor,
        source: &[f32],
        bias: Option<&[f32]>,
        result: &mut [f32],
    ) -> Result<()> {
        let &ConvGeometry { batch, filter, ref window, .. } = geometry;
        let values = weights.as_slice()?;
        let pack = if transposed { PackedConv::transposed } else { PackedConv::new };
        let packed = self.packed.get(
            weights,
            |packed| packed.fits(filter, window, batch),
            |packed| packed.repack(values, None),
            || pack(filter, window, batch, values, None),
        );
        let (from, to) = if transposed { (filter.outputs, filter.inputs) } else { (filter.inputs, filter.outputs) };
        let order = self.window.order;
        packed.run(
            window,
            order.images(source, batch, from),
            order.images(result, batch, to),
            &Epilogue::with_bias(bias),
        );
        Ok(())
    }
}

impl Convolution for Conv {
    const TRANSPOSED: bool = false;

    fn common(&self) -> &Conv {
        self
    }

    fn output_dims(&self, input: &[Dim], weights: &[Dim]) -> Result<Dims> {
        let order = self.window.order;
        let slides = self.slides(input, weights)?;
        let (batch, _, spatial) = order.split(input)?;
        Ok(order.join(batch, weights[0], &slides.output(spatial)?))
    }

    fn resolve(&self, input: &[usize], weights: &[usize]) -> Result<ConvGeometry> {
        self.geometry(input, weights)
    }
}

fn known(dims: &[Dim]) -> Result<Shape> {
    let kind = demitasse_runtime::ErrorKind::Undetermined;
    dims.sizes().map(Shape::from_slice).ok_or_else(|| Error::of_kind(kind, format!("the shape {dims:?} is not known")))
}

fn convolve<'a, C: Convolution>(op: &C, call: &Call<'a>) -> Result<&'a mut [f32]> {
    let x = call.input::<f32>(0)?;
    let weights = call.input::<f32>(1)?;
    let bias = call.optional_input::<f32>(2)?;
    let geometry = op.resolve(x.shape, weights.shape)?;
    if bias.is_some() {
        call.expect_shape(2, [op.common().window.order.split(&geometry.output)?.1])?;
    }
    let y = call.output(0, &geometry.output)?;
    op.common().apply(&geometry, C::TRANSPOSED, call.tensor(1)?, &x, bias.map(|bias| bias.data), y)?;
    Ok(y)
}

fn run<C: Convolution>(op: &C, call: &Call<'_>) -> Result<()> {
    convolve(op, call).map(drop)
}

fn primitive<C: Convolution>(op: &C, operands: Operands<'_>) -> Option<Primitive> {
    let ConvGeometry { filter, window, .. } = op.resolve(operands.shape(0)?, operands.shape(1)?).ok()?;
    Some(Primitive::Conv { filter, window, order: op.common().window.order, transposed: C::TRANSPOSED })
}

fn shape<C: Convolution>(op: &C, facts: &mut Inference<'_>, weights: usize) -> Result<()> {
    let (input, weights) = (facts.dims(0)?, facts.dims(weights)?);
    facts.set(0, facts.float_dtype(0)?, op.output_dims(input, weights)?)?;
    op.common().check_channels(input, weights, C::TRANSPOSED)
}

/// The number of operations. Each weight is multiplied once for each pixel of `images`.
fn flops(op: &Conv, images: &[Dim], weights: &[Dim]) -> Result<Dim> {
    let (batch, _, spatial) = op.window.order.split(images)?;
    Ok(Dim::from(2) * batch * spatial.volume() * weights.volume())
}

pub(super) fn register(ops: &Registry) {
    deformable::register(ops);
    const DOC: &str = "Convolves images of 1 to 3 dimensions with the weights, and adds the bias.";
    let declare = |name: &str| {
        gradient::declare::<Conv>(ops, name);
        ops.declare_as::<Conv>(name, DOC)
            .inputs("X, filter, bias?")
            .run(run)
            .shape(|op, facts| shape(op, facts, 1))
            .flops(|op, facts| flops(op, facts.output_dims(0)?, facts.dims(1)?))
            .gradient(gradient::define)
            .onnx(|op, form| form.set(0, op.onnx(form)?))
            .primitive(primitive)
            .convolves()
            .weights(&[1, 2])
            .expects(Conv::expected_input)
    };
    declare("Conv")
        .example(|e| e.floats(&[2, 2, 4, 5]).floats(&[3, 2, 3, 3]).floats(&[3]).with("kernel", 3).with("pad", 1))
        .example(|e| {
            let e = e.floats(&[1, 5, 6, 4]).floats(&[2, 2, 3, 2]).with("order", "NHWC").with("group", 2);
            e.with("kernel_h", 2).with("kernel_w", 3).with("strides", [2, 1]).with("pads", [0, 2, 1, 0])
        })
        .example(|e| e.floats(&[1, 1, 5, 6]).floats(&[2, 1, 3, 3]).with("stride", 2).with("legacy_pad", 2))
        .example(|e| e.floats(&[1, 1, 7, 8]).floats(&[2, 1, 1, 1]).with("stride", 4).with("legacy_pad", 2))
        .example(|e| e.floats(&[0, 2, 3, 3]).floats(&[2, 2, 1, 1]).floats(&[2]).with("kernel", 1));
    declare("Conv1D").example(|e| e.floats(&[2, 2, 7]).floats(&[2, 2, 2]).with("kernels", [2]).with("dilations", [3]));
    declare("Conv2D").example(|e| {
        let e = e.floats(&[1, 3, 4, 4]).floats(&[3, 1, 3, 3]).floats(&[3]).with("kernel", 3);
        e.with("group", 3).with("pad", 1).with("stride", 2).with("no_gradient_to_input", 1)
    });
    declare("Conv3D").example(|e| e.floats(&[1, 2, 3, 3, 3]).floats(&[2, 2, 2, 1, 2]).with("kernels", [2, 1, 2]));
    ops.declare_as::<Conv>("ConvRelu", "`Conv`, and then `Relu`.")
        .inputs("X, filter, bias?")
        .run(|op, call| {
            convolve(op, call).map(|y| y.iter_mut().for_each(|y| *y = crate::clamp(*y, 0.0, f32::INFINITY)))
        })
        .shape(|op, facts| shape(op, facts, 1))
        .flops(|op, facts| flops(op, facts.output_dims(0)?, facts.dims(1)?))
        .onnx(|op, form| form.set(0, op.onnx(form)?.apply("Relu")))
        .fusion_of("Conv", "Relu")
        .weights(&[1, 2])
        .expects(Conv::expected_input)
        .example(|e| e.floats(&[1, 2, 3, 3]).floats(&[2, 2, 2, 2]).floats(&[2]).with("kernel", 2));
    locally_connected::register(ops);
    transposed::register(ops);
}
