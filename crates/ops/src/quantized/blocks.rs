//! Products with weights of a few bits that have a scale for each block of inputs.

use demitasse_kernels::int8::{BlockLayout, BlockWeights, Codes};
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Arguments, Call, Example, Inference, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Tensor};

use crate::compose::{self, Val, op};
use crate::roles::DeclareRoles;
use crate::support::imported::declare_onnx;

/// `onnx::MatMulNBits`, as ONNX Runtime defines it. A model gives it to [`BlockProduct`] where the weights are constant.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct MatMulNBits {
    #[name("K")]
    pub depth: usize,
    #[name("N")]
    pub columns: usize,
    #[default(4)]
    pub bits: usize,
    pub block_size: usize,
    /// 4 allows the inputs to be rounded to bytes.
    #[default(0)]
    pub accuracy_level: usize,
}

/// The codes of `bits` bits in the bytes of each row, as floats.
pub fn unpacked<'b>(bytes: Val<'b>, bits: usize) -> Result<Val<'b>> {
    let builder = bytes.builder;
    let places = Vec::from_iter((0..8).step_by(bits).map(|bit| 1 << bit));
    let shifted = bytes.cast(DType::I32).unsqueeze(&[bytes.rank()?]) / builder.integers(&places).cast(DType::I32);
    let codes = shifted.combine("onnx::Mod", shifted.like(1 << bits));
    let length = bytes.size(-1) * builder.integer(places.len() as i64);
    Ok(codes.cast(DType::F32).reshape_to(&[bytes.shape().slice(0, 0, -1, 1), length]))
}

impl MatMulNBits {
    /// The number of blocks in a column.
    pub fn blocks(&self) -> Result<usize> {
        let Self { depth, columns, bits, block_size, .. } = *self;
        ensure!(matches!(bits, 2 | 4 | 8), "the weights have {bits} bits, but 2, 4 or 8 are wanted");
        let is_sound = [depth, columns, block_size].iter().all(|size| (1..1 << 30).contains(size));
        ensure!(
            is_sound && block_size.is_multiple_of(8),
            "K, N and block_size are {depth}, {columns} and {block_size}"
        );
        Ok(depth.div_ceil(block_size))
    }

    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let [blocks, columns, block] = [self.blocks()?, self.columns, self.block_size].map(|size| size as i64);
        ensure!(inputs[1].is(DType::U8), "the weights are {}, but uint8 is wanted", inputs[1].fact());
        let codes = unpacked(inputs[1].reshape(&[columns, -1]), self.bits)?.reshape(&[columns, blocks, block]);
        let zero_points = match inputs.get(3) {
            None => codes.like(1 << (self.bits - 1)),
            Some(bytes) if bytes.is(DType::U8) => unpacked(bytes.reshape(&[columns, -1]), self.bits)?
                .slice(1, 0, blocks, 1)
                .reshape(&[columns, blocks, 1]),
            Some(numbers) => numbers.reshape(&[columns, blocks, 1]),
        };
        let weights = ((codes - zero_points) * inputs[2].reshape(&[columns, blocks, 1])).reshape(&[columns, -1]);
        Ok(vec![inputs[0].matmul(weights.slice(1, 0, self.depth as i64, 1).transpose(&[1, 0]))])
    }
}

fn product_dims(input: &[Dim], depth: usize, columns: usize) -> Result<Dims> {
    let fits = input.last().is_some_and(|size| size.may_equal(depth));
    ensure!(fits, "the input is {input:?}, but the weights need rows of {depth} values");
    Ok(input[..input.len() - 1].iter().copied().chain([columns.into()]).collect())
}

fn flops(facts: &Inference<'_>, depth: usize) -> Result<Dim> {
    Ok(Dim::from(2) * facts.output_dims(0)?.volume() * depth.into())
}

/// `onnx::BlockProduct`, whose inputs are the rows, the weights as the compiler has packed them, and perhaps a bias.
#[derive(Arguments)]
pub struct BlockProduct {
    depth: usize,
    /// The number of results in a row.
    pub columns: usize,
    block: usize,
    bits: usize,
    has_zero_points: bool,
    rounds_inputs: bool,
}

impl BlockProduct {
    const KIND: &str = "onnx::BlockProduct";

    /// The operator for weights of this layout.
    pub fn of(layout: BlockLayout, rounds_inputs: bool) -> OperatorDef {
        let BlockLayout { depth, columns, block, bits, has_zero_points } = layout;
        let sizes =
            op(Self::KIND).with("depth", depth).with("columns", columns).with("block", block).with("bits", bits);
        sizes.with("has_zero_points", has_zero_points).with("rounds_inputs", rounds_inputs)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Self { depth, columns, block, bits, has_zero_points, rounds_inputs } = *self;
        let layout = BlockLayout { depth, columns, block, bits, has_zero_points };
        ensure!(layout.is_valid(), "weights cannot be packed as {layout:?}");
        call.expect_shape(1, [layout.words()])?;
        let bias = call.optional_input::<f32>(2)?.map(|bias| bias.data);
        if bias.is_some() {
            call.expect_shape(2, [columns])?;
        }
        let x = call.input::<f32>(0)?;
        let y = call.output(0, product_dims(call.dims(0)?, depth, columns)?)?;
        layout.multiply(&call.input(1)?, &x, bias.unwrap_or_default(), rounds_inputs, y);
        Ok(())
    }
}

fn packed_example(mut example: Example) -> Example {
    let layout = BlockLayout { depth: 3, columns: 2, block: 8, bits: 4, has_zero_points: false };
    let codes = (&[1, 15, 0, 7, 9, 3][..], Codes { bits: 8, strides: [3, 1], shift: 0 });
    let mut packed = vec![0; layout.words()];
    layout.pack(BlockWeights { codes, scales: (&[0.5, 0.25], [1, 1]), zero_points: None }, 3, &mut packed);
    example.definition.arg = BlockProduct::of(layout, false).arg;
    example.floats(&[2, 3]).tensor(Tensor::vector(&packed))
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<MatMulNBits>(ops, "MatMulNBits", "A, B, scales, zero_points?")
        .shape(|op, facts| facts.set(0, DType::F32, product_dims(facts.dims(0)?, op.depth, op.columns)?))
        .flops(|op, facts| flops(facts, op.depth))
        .run(|op, call| compose::run(MatMulNBits::decompose, op, call))
        .decomposition(MatMulNBits::decompose)
        .example(|e| {
            let e = e.floats(&[2, 7]).values(&[2, 1, 4], &[0u8, 9, 200, 255, 17, 130, 77, 3]).floats(&[2, 1]);
            e.values(&[2, 1], &[3u8, 12]).with("K", 7).with("N", 2).with("block_size", 8)
        });
    ops.declare_as::<BlockProduct>(BlockProduct::KIND, "Multiplies floats by weights that are packed in blocks.")
        .inputs("X, packed, bias?")
        .shape(|op, facts| facts.set(0, DType::F32, product_dims(facts.dims(0)?, op.depth, op.columns)?))
        .flops(|op, facts| flops(facts, op.depth))
        .run(BlockProduct::run)
        .example(packed_example);
}
