//! The quantised twins of float operators.

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Example, Result, ensure, read_argument};
use demitasse_tensor::{DType, MAX_RANK};

use crate::support::axes::Order;

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    /// The float operator only moves elements, so it runs on the bytes.
    OnBytes,
    /// The float operator runs between a dequantisation and a quantisation.
    OnFloats,
    /// Like `OnFloats`, but the zero point is taken off after the float operator, as Caffe2 does where it blends
    /// pixels.
    OnUncentered,
    Product,
    Relu,
    Sum,
}

pub(super) struct Entry {
    /// The float operator's name. The quantised operator has `Int8` before it.
    pub name: &'static str,
    pub doc: &'static str,
    pub inputs: &'static str,
    pub outputs: &'static str,
    /// The number of leading inputs that are quantised. Of the outputs, only the first is quantised.
    pub quantized_inputs: usize,
    /// Whether the result must have the scale and zero point of the input.
    pub keeps_quantization: bool,
    /// Whether the operator also exists with `Relu` after its name.
    pub has_relu: bool,
    pub kernel: Kernel,
    /// Translates the quantised operator's arguments into the float operator's.
    pub adapt: fn(OperatorDef) -> Result<OperatorDef>,
    pub example: fn(Example) -> Example,
}

fn without(mut definition: OperatorDef, name: &str) -> OperatorDef {
    definition.arg.retain(|argument| argument.name() != name);
    definition
}

fn channels_last(definition: OperatorDef) -> Result<OperatorDef> {
    let order = read_argument(&definition, "order", Some(Order::Nhwc))?;
    ensure!(order == Order::Nhwc, "the order is NCHW, but quantised images must be NHWC");
    Ok(without(definition, "order").with("order", "NHWC"))
}

/// PyTorch's exporter states the bounds along one axis, as `dim`, `start_idx` and `end_idx`.
fn one_axis_as_lists(definition: OperatorDef) -> Result<OperatorDef> {
    if ["dim", "start_idx", "end_idx"].iter().all(|name| definition.argument(name).is_none()) {
        return Ok(definition);
    }
    let axis: usize = read_argument(&definition, "dim", None)?;
    ensure!(axis < MAX_RANK, "dim is {axis}, but no tensor has more than {MAX_RANK} dimensions");
    let mut starts = vec![0i64; axis];
    let mut ends = vec![-1i64; axis];
    starts.push(read_argument(&definition, "start_idx", None)?);
    ends.push(read_argument(&definition, "end_idx", None)?);
    Ok(without(without(definition, "starts"), "ends").with("starts", starts).with("ends", ends))
}

/// Caffe2's server operators would take the range of each result, where a model must know it beforehand.
fn with_stated_result(definition: OperatorDef) -> Result<OperatorDef> {
    if definition.argument("Y_scale").is_none() && !read_argument(&definition, "dequantize_output", Some(false))? {
        return Err(
            Error::unsupported("its result has no scale").help("give Y_scale and Y_zero_point, or dequantize_output=1")
        );
    }
    Ok(definition)
}

fn without_result(definition: OperatorDef) -> OperatorDef {
    ["Y_scale", "Y_zero_point", "dequantize_output"].into_iter().fold(definition, without)
}

fn in_test_mode(definition: OperatorDef) -> Result<OperatorDef> {
    ensure!(read_argument(&definition, "is_test", Some(true))?, "is_test is 0, but a quantised operator cannot train");
    with_stated_result(without(definition, "is_test").with("is_test", true))
}

fn image(example: Example) -> Example {
    example.quantized(&[2, 3, 4, 4], DType::U8, 0.02, 120).with("Y_scale", 0.02).with("Y_zero_point", 120)
}

fn weighted(example: Example, weights: &[usize], channels: usize) -> Example {
    image(example).quantized(weights, DType::U8, 0.001, 130).quantized(&[channels], DType::I32, 2e-5, 0)
}

const ON_FLOATS: Entry = Entry {
    name: "",
    doc: "",
    inputs: "X",
    outputs: "Y",
    quantized_inputs: 1,
    keeps_quantization: false,
    has_relu: false,
    kernel: Kernel::OnFloats,
    adapt: Ok,
    example: image,
};
const ON_BYTES: Entry = Entry { keeps_quantization: true, kernel: Kernel::OnBytes, ..ON_FLOATS };
const PRODUCT: Entry =
    Entry { inputs: "X, W, bias", quantized_inputs: 3, kernel: Kernel::Product, adapt: channels_last, ..ON_FLOATS };
const SUM: Entry = Entry {
    doc: "Adds two quantised tensors of one shape.",
    inputs: "A, B",
    quantized_inputs: 2,
    has_relu: true,
    kernel: Kernel::Sum,
    example: |example| image(example).quantized(&[2, 3, 4, 4], DType::U8, 0.01, 7),
    ..ON_FLOATS
};
const POOL: Entry =
    Entry { has_relu: true, example: |example| image(example).with("kernel", 2).with("pad", 1), ..ON_FLOATS };
const SERVER: Entry = Entry { adapt: with_stated_result, ..ON_FLOATS };
const SERVER_PAIR: Entry = Entry {
    inputs: "A, B",
    quantized_inputs: 2,
    example: |example| image(example).quantized(&[2, 3, 4, 4], DType::U8, 0.01, 7),
    ..SERVER
};
const SERVER_AFFINE: Entry = Entry { inputs: "X, scale, bias", quantized_inputs: 3, ..SERVER };

pub(super) static TABLE: [Entry; 26] = [
    Entry {
        name: "Conv",
        doc: "`Conv` on quantised NHWC images. The bias counts in the product of the other two scales.",
        has_relu: true,
        example: |example| weighted(example, &[6, 3, 3, 2], 6).with("kernel", 3).with("pad", 1).with("group", 2),
        ..PRODUCT
    },
    Entry {
        name: "ConvTranspose",
        doc: "`ConvTranspose` on quantised NHWC images.",
        example: |example| weighted(example, &[4, 3, 3, 5], 5).with("kernel", 3).with("stride", 2),
        ..PRODUCT
    },
    Entry {
        name: "FC",
        doc: "`FC` on quantised tensors.",
        has_relu: true,
        adapt: Ok,
        example: |example| weighted(example, &[5, 48], 5),
        ..PRODUCT
    },
    Entry { name: "Add", ..SUM },
    Entry {
        name: "Sum",
        doc: "Adds quantised tensors of one shape.",
        inputs: "X...",
        quantized_inputs: usize::MAX,
        ..SUM
    },
    Entry { name: "Relu", doc: "Raises bytes to their zero point.", kernel: Kernel::Relu, ..ON_BYTES },
    Entry { name: "LeakyRelu", doc: "`LeakyRelu` on a quantised tensor.", ..ON_FLOATS },
    Entry { name: "Sigmoid", doc: "`Sigmoid` on a quantised tensor.", ..ON_FLOATS },
    Entry { name: "Softmax", doc: "`Softmax` on a quantised tensor.", ..ON_FLOATS },
    Entry {
        name: "MaxPool",
        doc: "`MaxPool` on quantised NHWC images.",
        keeps_quantization: true,
        adapt: channels_last,
        ..POOL
    },
    Entry {
        name: "AveragePool",
        doc: "`AveragePool` on quantised NHWC images. The padding always counts.",
        adapt: |definition| channels_last(without(definition, "count_include_pad").with("count_include_pad", true)),
        ..POOL
    },
    Entry {
        name: "ResizeNearest",
        doc: "`ResizeNearest` on quantised NHWC images.",
        keeps_quantization: true,
        adapt: |definition| match definition.argument("output_size") {
            Some(_) => {
                Err(Error::unsupported("output_size is not supported").help("give height_scale and width_scale"))
            }
            None => channels_last(definition),
        },
        example: |example| image(example).with("height_scale", 2.0).with("width_scale", 1.5),
        ..ON_FLOATS
    },
    Entry {
        name: "RoIAlign",
        doc: "`RoIAlign` on quantised NHWC images. The boxes are floats.",
        inputs: "X, rois",
        kernel: Kernel::OnUncentered,
        adapt: |definition| channels_last(definition.with("_weight_steps", 255)),
        example: |example| image(example).values(&[1, 5], &[1f32, 0.5, 0.0, 3.0, 2.0]).with("pooled_h", 2),
        ..ON_FLOATS
    },
    Entry {
        name: "Concat",
        doc: "`Concat` on tensors that are quantised alike.",
        inputs: "X...",
        outputs: "Y, split_info?",
        quantized_inputs: usize::MAX,
        adapt: |definition| {
            Ok(if definition.argument("axis").is_some() { without(definition, "order") } else { definition })
        },
        example: |example| image(example).quantized(&[2, 3, 4, 1], DType::U8, 0.02, 120).with("order", "NHWC"),
        ..ON_BYTES
    },
    Entry {
        name: "ChannelShuffle",
        doc: "`ChannelShuffle` on quantised NHWC images.",
        adapt: channels_last,
        example: |example| image(example).with("group", 2),
        ..ON_BYTES
    },
    Entry { name: "Flatten", doc: "`Flatten` on a quantised tensor.", ..ON_BYTES },
    Entry {
        name: "Reshape",
        doc: "`Reshape` on a quantised tensor.",
        inputs: "X, shape?",
        outputs: "Y, old_shape?",
        example: |example| image(example).with("shape", [0, -1, 2]).outputs(2),
        ..ON_BYTES
    },
    Entry {
        name: "Slice",
        doc: "`Slice` on a quantised tensor, or along `dim` alone from `start_idx` to `end_idx`.",
        inputs: "X, starts?, ends?",
        adapt: one_axis_as_lists,
        example: |example| image(example).with("starts", [0, 1]).with("ends", [-1, 3]),
        ..ON_BYTES
    },
    Entry { name: "Transpose", doc: "`Transpose` on a quantised tensor.", ..ON_BYTES },
    Entry {
        name: "Gather",
        doc: "`Gather` from a quantised tensor.",
        inputs: "X, indices",
        adapt: |definition| Ok(without_result(definition)),
        example: |example| image(example).values(&[3], &[1, 0, 1]),
        ..ON_BYTES
    },
    Entry {
        name: "Tanh",
        doc: "`Tanh` on a quantised tensor. The result always has the scale 1/127 and the zero point 128.",
        adapt: |definition| Ok(without_result(definition).with("Y_scale", 1.0 / 127.0).with("Y_zero_point", 128)),
        ..ON_FLOATS
    },
    Entry { name: "Mul", doc: "`Mul` on quantised tensors.", ..SERVER_PAIR },
    Entry { name: "BatchMatMul", doc: "`BatchMatMul` on quantised tensors.", ..SERVER_PAIR },
    Entry {
        name: "SpatialBN",
        doc: "`SpatialBN` on quantised images, with frozen statistics.",
        inputs: "X, scale, bias, mean, variance",
        quantized_inputs: 5,
        has_relu: true,
        adapt: in_test_mode,
        example: |example| image(example).floats(&[3]).floats(&[3]).floats(&[3]).values(&[3], &[0.5f32, 1.0, 2.0]),
        ..SERVER
    },
    Entry {
        name: "GroupNorm",
        doc: "`GroupNorm` on quantised images.",
        example: |example| image(example).floats(&[3]).floats(&[3]).with("group", 3),
        ..SERVER_AFFINE
    },
    Entry {
        name: "ElementwiseLinear",
        doc: "`ElementwiseLinear` on a quantised tensor.",
        example: |example| image(example).floats(&[4]).floats(&[4]).with("axis", 3),
        ..SERVER_AFFINE
    },
];
