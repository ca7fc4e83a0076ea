//! `Pack` and `Unpack`, which store small codes side by side in words, least significant first.

use demitasse_ops::compose::Val;
use demitasse_runtime::{Result, fail};
use demitasse_tensor::DType;

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("Pack", |node| {
        let codes = Digits::of_codes(node)?;
        let dtype = node.dtype("output_type")?.unwrap_or(DType::U8);
        let word = Digits::of_word(dtype)?;
        Ok(along_axis(node, |x| word.join(codes.bits().split(codes.join(x))))?.cast(dtype))
    }),
    ("Unpack", |node| {
        let codes = Digits::of_codes(node)?;
        let word = Digits::of_word(node.input(0)?.dtype())?;
        let count = node.input(1)?;
        let unpack = |x| codes.split(codes.bits().join(word.split(x))).between(-1, count.like(0), count);
        Ok(along_axis(node, unpack)?.cast(DType::U8))
    }),
];

/// Applies a function of int64 rows along the node's axis.
fn along_axis<'b>(node: &Node<'b>, function: impl FnOnce(Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?.cast(DType::I64);
    let last = x.rank()? - 1;
    let axis = x.axis(node.int("axis").unwrap_or(-1))?;
    if axis == last {
        return Ok(function(x));
    }
    let mut swap = Vec::from_iter(0..=last);
    swap.swap(axis as usize, last as usize);
    Ok(function(x.transpose(&swap)).transpose(&swap))
}

/// A way to write numbers: with `count` digits in the base `radix`.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: u32,
}

impl Digits {
    /// A group of codes, which is stored as one number.
    fn of_codes(node: &Node<'_>) -> Result<Self> {
        match (node.int("bits"), node.int("radix"), node.int("group_size")) {
            (Some(bits @ 1..=8), None, None) => Ok(Self { radix: 1 << bits, count: 1 }),
            (None, Some(radix @ 2..=256), Some(count @ 1..=62)) if radix.checked_pow(count as u32).is_some() => {
                Ok(Self { radix, count: count as u32 })
            }
            given => fail!(
                "bits, radix and group_size are {given:?}, but codes of 1 to 8 bits in groups of up to 63 bits are wanted"
            ),
        }
    }

    fn of_word(dtype: DType) -> Result<Self> {
        match dtype {
            DType::U8 | DType::U32 => Ok(Self { radix: 2, count: 8 * dtype.size() as u32 }),
            other => fail!("the words are {other}, but uint8 or uint32 is wanted"),
        }
    }

    /// The same numbers in binary.
    fn bits(self) -> Self {
        Self { radix: 2, count: (self.radix.pow(self.count) - 1).ilog2() + 1 }
    }

    fn weights(self) -> Vec<i64> {
        (0..self.count).map(|place| self.radix.pow(place)).collect()
    }

    /// The numbers that the digits on the last axis make. Zeros complete the last of them.
    fn join(self, digits: Val<'_>) -> Val<'_> {
        let builder = digits.builder;
        let count = builder.integer(self.count.into());
        let numbers = (digits.size(-1) + count - builder.integer(1)) / count;
        let zeros = builder.integers(&vec![0; 2 * digits.rank().unwrap_or(1) as usize - 1]);
        let whole = digits.pad(Val::list(&[zeros, numbers * count - digits.size(-1)]), 0.0);
        whole.reshape_to(&[leading_sizes(digits), numbers, count]).matmul(builder.integers(&self.weights()))
    }

    /// The digits of the numbers on the last axis, one number after the other.
    fn split(self, numbers: Val<'_>) -> Val<'_> {
        let builder = numbers.builder;
        let shifted = numbers.unsqueeze(&[-1]) / builder.integers(&self.weights());
        let digits = shifted.combine("onnx::Mod", builder.integer(self.radix));
        digits.reshape_to(&[leading_sizes(numbers), numbers.size(-1) * builder.integer(self.count.into())])
    }
}

fn leading_sizes(x: Val<'_>) -> Val<'_> {
    x.shape().slice(0, 0, -1, 1)
}
