//! Refuses, while a model loads, the types of input that a kernel would refuse when it runs.

use demitasse_runtime::{Result, ensure};
use demitasse_tensor::DType;

use super::Node;

/// What a class of types is called, and whether a type is in it.
type Class = (&'static str, fn(DType) -> bool);

const FLOATS: Class = ("a float", |dtype| dtype.is_float());
const NARROW_FLOATS: Class = ("a float of 16 or 32 bits", |dtype| dtype.is_float() && dtype != DType::F64);
const INTEGERS: Class = ("an integer", |dtype| dtype.is_integer());
const BYTES: Class = ("uint8 or int8", |dtype| matches!(dtype, DType::U8 | DType::I8));
const INDICES: Class = ("int32 or int64", |dtype| matches!(dtype, DType::I32 | DType::I64));
const TRUTHS: Class = ("bool", |dtype| dtype == DType::Bool);

/// Types of node, the positions of some of their inputs, and the class that those must be in.
const CLASSES: &[(&str, &[usize], Class)] = &[
    ("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh", &[0], FLOATS),
    ("Ceil Exp Expm1 Floor IsNaN Log Log1p Round Sqrt", &[0], FLOATS),
    ("Celu Elu GeGLU Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Sigmoid", &[0], FLOATS),
    ("Softplus Softsign SwiGLU Swish ThresholdedRelu Hardmax LogSoftmax Softmax", &[0], FLOATS),
    ("BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LRN", &[0], FLOATS),
    ("LpNormalization MeanVarianceNormalization RMSNormalization", &[0], FLOATS),
    ("Attention Conv ConvTranspose GroupedMatMul MaxRoiPool RoiAlign RotaryEmbedding", &[0, 1], FLOATS),
    ("CausalConvWithState DynamicQuantizeLinear LinearAttention", &[0, 1, 2, 3, 4, 5], NARROW_FLOATS),
    ("BitShift", &[0, 1], INTEGERS),
    ("ConvInteger MatMulInteger", &[0, 1, 2, 3], BYTES),
    ("QLinearConv QLinearMatMul", &[0, 2, 3, 5, 7], BYTES),
    ("And Not Or Xor", &[0, 1], TRUTHS),
    ("Where", &[0], TRUTHS),
    ("ConstantOfShape TfIdfVectorizer", &[0], INDICES),
    ("CumProd CumSum Expand Gather GatherElements GatherND Reshape Tile", &[1], INDICES),
    ("Scatter ScatterElements ScatterND", &[1], INDICES),
    ("GroupedMatMul", &[2], INDICES),
    ("RotaryEmbedding", &[3], INDICES),
    ("Slice", &[1, 2, 3, 4], INDICES),
];

/// Types of node, and the positions of inputs that must have one type.
const ALIKE: &[(&str, &[usize])] = &[
    ("Add Sub Mul Div Mod BitShift Max Min Mean Sum PRelu MatMul GeGLU SwiGLU", &[0, 1]),
    ("Equal Less LessOrEqual Greater GreaterOrEqual Concat Attention GroupedMatMul", &[0, 1]),
    ("Clip Conv ConvTranspose Gemm Range", &[0, 1, 2]),
    ("Scatter ScatterElements ScatterND", &[0, 2]),
    ("Where", &[1, 2]),
    ("ConvInteger DequantizeLinear MatMulInteger QLinearConv QLinearMatMul", &[0, 2]),
    ("ConvInteger MatMulInteger", &[1, 3]),
    ("QLinearConv QLinearMatMul", &[3, 5]),
];

/// Checks the inputs of a standard node, as far as their types are known.
pub(super) fn check(node: &Node<'_>) -> Result<()> {
    let applies = |kinds: &str| kinds.split(' ').any(|kind| kind == node.kind);
    let types = |positions: &[usize]| -> Vec<(usize, DType)> {
        positions.iter().filter_map(|&position| Some((position, node.optional(position)?.fact().dtype?))).collect()
    };
    for (_, positions, (wanted, holds)) in CLASSES.iter().filter(|row| applies(row.0)) {
        for (position, dtype) in types(positions) {
            ensure!(holds(dtype), "its input {position} is {dtype}, but {wanted} is wanted");
        }
    }
    for (_, positions) in ALIKE.iter().filter(|row| applies(row.0)) {
        for pair in types(positions).windows(2) {
            let ((first, a), (second, b)) = (pair[0], pair[1]);
            ensure!(a == b, "its inputs {first} and {second} are {a} and {b}, but one type is wanted");
        }
    }
    Ok(())
}
