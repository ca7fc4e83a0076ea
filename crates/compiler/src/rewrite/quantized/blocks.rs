//! A product with constant weights that are quantised in blocks keeps them packed.

use demitasse_ir::{Graph, NodeId, Patch, ValueId};
use demitasse_kernels::int8::{BlockLayout, BlockWeights, Codes};
use demitasse_ops::quantized::{BlockProduct, MatMulNBits};
use demitasse_tensor::{DType, Tensor};

use super::epilogue::{operands, per_channel};
use super::layers::matrix_product;
use super::{constant, output, rank, written_by};

/// The `accuracy_level` from which inputs may be rounded to bytes.
const INT8_ACCURACY: usize = 4;

/// Weights as the graph holds them.
struct Parts<'g> {
    layout: BlockLayout,
    codes: (ValueId, Codes),
    /// The number of codes in a column, which may fill its last block.
    depth: usize,
    scales: (ValueId, [usize; 2]),
    zero_points: Option<(&'g [u8], Codes)>,
}

impl Parts<'_> {
    fn patch(self, graph: &Graph, x: ValueId, rounds_inputs: bool) -> Option<Patch> {
        let Self { layout, codes: (weights_value, codes), depth, scales: (scales_value, strides), zero_points } = self;
        let weights = constant(graph, weights_value)?;
        let scales = constant(graph, scales_value)?;
        if !layout.is_valid() || graph.facts[x].dtype != Some(DType::F32) {
            return None;
        }
        let given = BlockWeights {
            codes: (weights.as_bytes().ok()?, codes),
            scales: (scales.as_slice().ok()?, strides),
            zero_points,
        };
        let mut packed = Tensor::zeros(DType::I32, &[layout.words()]).ok()?;
        layout.pack(given, depth, packed.as_mut_slice().ok()?);
        let patch = Patch::replace(graph, [x], |[x]| {
            x.builder.emit(BlockProduct::of(layout, rounds_inputs), &[x, x.builder.constant(packed.clone())])
        })?;

        let (dtype, shape, words) = (weights.dtype(), weights.shape().to_vec(), packed.clone());
        let patch = patch.packing(weights_value, move || {
            let mut weights = Tensor::zeros(dtype, &shape)?;
            layout.unpack_codes(words.as_slice()?, codes, depth, weights.as_mut_bytes()?);
            Ok(weights)
        });
        let shape = scales.shape().to_vec();
        Some(patch.packing(scales_value, move || {
            let mut scales = Tensor::zeros(DType::F32, &shape)?;
            layout.unpack_scales(packed.as_slice()?, strides, scales.as_mut_slice()?);
            Ok(scales)
        }))
    }
}

/// `MatMulNBits`.
pub(super) fn from_packed(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (product, arguments) = written_by::<MatMulNBits>(graph, output(graph, node)?)?;
    let MatMulNBits { depth, columns, bits, block_size: block, accuracy_level } = *arguments;
    let blocks = arguments.blocks().ok()?;
    let bytes = |value: ValueId, codes: usize| {
        let bytes = constant(graph, value)?.as_slice::<u8>().ok()?;
        (bytes.len() == columns * codes * bits / 8).then_some(bytes)
    };
    bytes(product.inputs[1], blocks * block)?;
    constant(graph, product.inputs[2]).filter(|scales| scales.len() == columns * blocks)?;
    // Codes of 2 bits are packed as 4, with their middle moved to the middle of those.
    let codes = |count: usize| Codes { bits, strides: [count, 1], shift: if bits == 2 { 6 } else { 0 } };
    let zero_points = match product.inputs.get(3) {
        Some(&zero_points) => {
            let count = blocks.next_multiple_of(8 / bits);
            Some((bytes(zero_points, count)?, codes(count)))
        }
        None => None,
    };
    let parts = Parts {
        layout: BlockLayout { depth, columns, block, bits: bits.max(4), has_zero_points: zero_points.is_some() },
        codes: (product.inputs[1], codes(blocks * block)),
        depth: blocks * block,
        scales: (product.inputs[2], [blocks, 1]),
        zero_points,
    };
    parts.patch(graph, product.inputs[0], accuracy_level == INT8_ACCURACY)
}

/// A float product with weights that are dequantised in blocks along its depth.
pub(super) fn from_floats(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (x, factor) = matrix_product(graph, node)?;
    let block = factor.granularity.block_size;
    if block == 0 || factor.granularity.axis != i64::from(factor.is_transposed) {
        return None;
    }
    let inputs = &factor.node.inputs;
    let weights = constant(graph, inputs[0])?;
    let &[rows, row_length] = weights.shape() else { return None };
    let (depth, columns) = if factor.is_transposed { (row_length, rows) } else { (rows, row_length) };
    let blocks = depth.div_ceil(block);
    let strides = |count: usize| if factor.is_transposed { [count, 1] } else { [1, columns] };
    let has_blocks = |value: &ValueId| constant(graph, *value).is_some_and(|tensor| tensor.len() == blocks * columns);
    if !inputs[1..].iter().all(has_blocks) {
        return None;
    }
    let given_zeros = inputs.get(2).and_then(|&zeros| constant(graph, zeros)?.as_bytes().ok());

    // The import holds integers of 4 bits as bytes, so their values tell what they were.
    let is_signed = weights.dtype() == DType::I8;
    let half_range = |bits: usize| if is_signed { 1 << (bits - 1) } else { 0 };
    let fits_four = |bytes: &[u8]| bytes.iter().all(|byte| byte.wrapping_add(half_range(4)) < 16);
    let bits = if fits_four(weights.as_bytes().ok()?) && given_zeros.is_none_or(fits_four) { 4 } else { 8 };
    let shift = half_range(bits);
    let zero_points = match given_zeros {
        Some(zeros) => (zeros, Codes { bits: 8, strides: strides(blocks), shift }),
        None => (&[0][..], Codes { bits: 8, strides: [0, 0], shift }),
    };
    let has_zero_points = zero_points.0.iter().any(|zero| zero.wrapping_add(shift) != 1 << (bits - 1));
    let parts = Parts {
        layout: BlockLayout { depth, columns, block, bits, has_zero_points },
        codes: (inputs[0], Codes { bits: 8, strides: strides(depth), shift }),
        depth,
        scales: (inputs[1], strides(blocks)),
        zero_points: has_zero_points.then_some(zero_points),
    };
    parts.patch(graph, x, false)
}

pub(super) fn bias(graph: &Graph, node: NodeId) -> Option<Patch> {
    operands(graph, output(graph, node)?, "Add").find_map(|(result, bias)| {
        let (product, arguments) =
            written_by::<BlockProduct>(graph, result).filter(|_| graph.reader_count(result) == 1)?;
        let bias = per_channel(constant(graph, bias)?, rank(graph, result)?, 0, arguments.columns)?;
        Patch::replace(graph, product.inputs.as_slice().try_into().ok()?, |[x, packed]| {
            let bias = x.builder.constant(Tensor::vector(&bias));
            x.builder.emit(product.operator.definition().clone(), &[x, packed, bias])
        })
    })
}
