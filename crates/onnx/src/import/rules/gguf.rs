//! `DequantizePacked`, which decodes the blocks of GGUF's formats. Constant weights are decoded once, at load.

use demitasse_ops::compose::Val;
use demitasse_runtime::{Error, Result, ensure, fail};
use demitasse_tensor::{DType, Tensor, f16};

use super::{Node, Rules};

pub(super) const RULES: Rules = &[("DequantizePacked", dequantize_packed)];

/// Each format's name, the elements and the bytes of its block, and its decoder.
const FORMATS: &[(&str, i64, i64, Decoder)] = &[
    ("gguf:q4_0", 32, 18, |block| (block.nibbles(2, f32::from) - block.like(8)) * block.half(0)),
    ("gguf:q4_1", 32, 20, |block| block.nibbles(4, f32::from) * block.half(0) + block.half(2)),
    ("gguf:q5_0", 32, 22, |block| (block.five_bits(2) - block.like(16)) * block.half(0)),
    ("gguf:q5_1", 32, 24, |block| block.five_bits(4) * block.half(0) + block.half(2)),
    ("gguf:q8_0", 32, 34, |block| block.look_up(2, 32, |byte| f32::from(byte as i8)) * block.half(0)),
    ("gguf:iq4_nl", 32, 18, |block| block.nibbles(2, |code| UNEVEN_LEVELS[usize::from(code)].into()) * block.half(0)),
    ("gguf:mxfp4", 32, 17, mxfp4),
    ("gguf:q2_k", 256, 84, q2_k),
];

type Decoder = for<'b> fn(Blocks<'b>) -> Val<'b>;

const UNEVEN_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the value of each float of four bits.
const DOUBLED_FLOATS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The bytes as int32, with a row for each block. Each method gives float32 with such rows.
#[derive(Clone, Copy)]
struct Blocks<'b>(Val<'b>);

impl<'b> Blocks<'b> {
    fn like(self, number: u8) -> Val<'b> {
        self.0.builder.constant(Tensor::scalar(f32::from(number)))
    }

    fn bytes(self, first: i64, count: i64) -> Val<'b> {
        self.0.slice(1, first, first + count, 1)
    }

    fn table(self, values: impl Iterator<Item = f32>) -> Val<'b> {
        self.0.builder.constant(Tensor::vector(&Vec::from_iter(values)))
    }

    fn look_up(self, first: i64, count: i64, value: impl Fn(u8) -> f32) -> Val<'b> {
        self.table((0..=u8::MAX).map(value)).gather(0, self.bytes(first, count))
    }

    /// The little-endian float16 at this byte.
    fn half(self, first: i64) -> Val<'b> {
        let bits = self.bytes(first, 1) + self.bytes(first + 1, 1) * self.0.like(256);
        self.table((0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32())).gather(0, bits)
    }

    /// The low halves of sixteen bytes, and then their high halves.
    fn nibbles(self, first: i64, value: impl Fn(u8) -> f32) -> Val<'b> {
        Val::concat(&[0, 4].map(|shift| self.look_up(first, 16, |byte| value(byte >> shift & 15))), 1)
    }

    /// Four bytes with each element's highest bit, and then the nibbles.
    fn five_bits(self, first: i64) -> Val<'b> {
        let bits = (0..=u8::MAX).flat_map(|byte| (0..8).map(move |bit| f32::from((byte >> bit & 1) << 4)));
        let highest = self.table(bits).reshape(&[256, 8]).gather(0, self.bytes(first, 4));
        highest.reshape(&[-1, 32]) + self.nibbles(first + 4, f32::from)
    }
}

/// One byte of exponent scales 32 floats of four bits.
fn mxfp4(block: Blocks<'_>) -> Val<'_> {
    let scale = block.look_up(0, 1, |exponent| 2_f64.powi(i32::from(exponent) - 128) as f32);
    block.nibbles(1, |code| DOUBLED_FLOATS[usize::from(code)].into()) * scale
}

/// Each group of 16 codes of two bits has a scale and an offset of four bits, which two float16 scale in turn.
fn q2_k(block: Blocks<'_>) -> Val<'_> {
    let scales = block.look_up(0, 16, |byte| (byte & 15).into()) * block.half(80);
    let offsets = block.look_up(0, 16, |byte| (byte >> 4).into()) * block.half(82);
    let codes = |part: i64| block.look_up(16 + part / 4 * 32, 32, |byte| (byte >> (part % 4 * 2) & 3).into());
    let codes = Val::concat(&Vec::from_iter((0..8).map(codes)), 1).reshape(&[-1, 16, 16]);
    codes * scales.unsqueeze(&[2]) - offsets.unsqueeze(&[2])
}

fn dequantize_packed<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let name = node.text("format").unwrap_or_default();
    let Some(&(_, elements, bytes, decode)) = FORMATS.iter().find(|format| format.0 == name) else {
        let names = Vec::from_iter(FORMATS.iter().map(|format| format.0));
        return Err(Error::unsupported(format!("the format is {name:?}, but one of {names:?} is wanted")));
    };
    let dtype = node.dtype("output_dtype")?.unwrap_or(DType::F32);
    let shape = node.ints("shape").unwrap_or_default();
    let count = shape.iter().try_fold(1_i64, |count, &size| count.checked_mul(size).filter(|_| size >= 0));
    let Some(count) = count.filter(|_| shape.last().is_some_and(|last| last % elements == 0)) else {
        fail!("the shape is {shape:?}, but sizes that end with a multiple of {elements} are wanted")
    };
    let length = (count / elements).saturating_mul(bytes);
    let fits = x.is(DType::U8) && x.declared_size(0).is_none_or(|size| size as i64 == length);
    ensure!(fits, "the input is {}, but {length} values of uint8 are wanted", x.fact());
    if count == 0 {
        let shape = Vec::from_iter(shape.iter().map(|&size| size as usize));
        return Ok(node.builder.constant(Tensor::zeros(dtype, &shape)?));
    }
    let blocks = Blocks(x.cast(DType::I32).reshape(&[count / elements, bytes]));
    Ok(decode(blocks).reshape(&shape).cast(dtype))
}
