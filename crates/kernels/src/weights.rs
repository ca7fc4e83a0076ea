//! The formats that packed weights are stored in, and the choice between them.
//!
//! Many published weights were trained or shipped in 16 bits, whatever type their file states. If narrowing changes no
//! value, they are stored narrow and widened in registers. That halves their memory, and the time of a product that is
//! bound by reading them.

use std::str::FromStr;
use std::sync::{Mutex, PoisonError};

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::aligned::{Aligned, Arena};
use crate::simd::InstructionSet;

/// The type that the factors of products are rounded to. Sums are float32 in either case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is rounded.
    #[default]
    Float32,
    /// Fully connected layers and dense convolutions keep 8 bits of each factor, and are up to twice as fast.
    BFloat16,
}

impl Precision {
    /// Whether this processor multiplies in it. Bfloat16 needs AVX-512 with BF16.
    pub fn is_available(self) -> bool {
        self == Self::Float32 || InstructionSet::current().multiplies_bfloat16()
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "float32" => Ok(Self::Float32),
            "bfloat16" => Ok(Self::BFloat16),
            _ => Err(format!("the precision is {name:?}, but \"float32\" or \"bfloat16\" is wanted")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    F32,
    F16,
    /// Two rows of a panel are interleaved, so that a 32-bit lane holds two steps along the depth.
    Bf16,
    /// The layout of `Bf16`. The other factor is rounded too, and the CPU multiplies pairs.
    Bf16Products,
}

impl Format {
    /// With shorter runs, rounding the other factor takes as long as it saves.
    const MIN_RUN_TO_ROUND: usize = 32;

    pub(crate) fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Whether rows that consist of runs of this length are multiplied in bfloat16.
    pub(crate) fn rounds(precision: Precision, run: usize) -> bool {
        precision == Precision::BFloat16
            && precision.is_available()
            && run >= Self::MIN_RUN_TO_ROUND
            && run.is_multiple_of(2)
    }

    /// The format for these weights, if they multiply rows that consist of runs of this length.
    pub(crate) fn choose(weights: &[f32], run: usize, precision: Precision) -> Self {
        if Self::rounds(precision, run) {
            Self::Bf16Products
        } else if run.is_multiple_of(2) && weights.chunks(BLOCK).all(fits_bf16) {
            Self::Bf16
        } else if weights.chunks(BLOCK).all(fits_f16) {
            Self::F16
        } else {
            Self::F32
        }
    }

    /// Stores rows of a panel, each of `width` values.
    pub(crate) fn encode(self, rows: &[f32], width: usize, target: &mut [u8]) {
        match self {
            Self::F32 => target.copy_from_slice(bytemuck::cast_slice(rows)),
            Self::F16 => bytemuck::cast_slice_mut::<u8, f16>(target).convert_from_f32_slice(rows),
            Self::Bf16 | Self::Bf16Products => {
                let lanes = bytemuck::cast_slice_mut::<u8, u32>(target).chunks_exact_mut(width);
                let bits = |value: f32| u32::from(bf16::from_f32(value).to_bits());
                for (lanes, pair) in lanes.zip(rows.chunks_exact(2 * width)) {
                    for ((lane, &first), &second) in lanes.iter_mut().zip(pair).zip(&pair[width..]) {
                        *lane = bits(first) | bits(second) << 16;
                    }
                }
            }
        }
    }

    /// Undoes [`Self::encode`].
    fn decode(self, source: &[u8], width: usize, rows: &mut [f32]) {
        match self {
            Self::F32 => rows.copy_from_slice(bytemuck::cast_slice(source)),
            Self::F16 => bytemuck::cast_slice::<u8, f16>(source).convert_to_f32_slice(rows),
            Self::Bf16 | Self::Bf16Products => {
                let lanes = bytemuck::cast_slice::<u8, u32>(source).chunks_exact(width);
                for (lanes, pair) in lanes.zip(rows.chunks_exact_mut(2 * width)) {
                    let (first, second) = pair.split_at_mut(width);
                    for ((lane, first), second) in lanes.iter().zip(first).zip(second) {
                        *first = f32::from_bits(lane << 16);
                        *second = f32::from_bits(lane & 0xFFFF_0000);
                    }
                }
            }
        }
    }
}

/// The values that are tested at a time. Weights that need all their bits are found out in the first block.
const BLOCK: usize = 256;

fn fits_bf16(values: &[f32]) -> bool {
    values.iter().fold(true, |fits, value| fits & (value.to_bits() & 0xFFFF == 0) & !value.is_nan())
}

fn fits_f16(values: &[f32]) -> bool {
    let narrow = &mut [0_u16; BLOCK][..values.len()];
    let wide = &mut [0.0; BLOCK][..values.len()];
    narrow.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
    narrow.reinterpret_cast::<f16>().convert_to_f32_slice(wide);
    values.iter().zip(wide).fold(true, |fits, (value, again)| fits & (value == again) & value.is_finite())
}

/// Packed weights, from some value on.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
}

impl<'a> From<&'a [f32]> for Panels<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self { format: Format::F32, bytes: bytemuck::cast_slice(values) }
    }
}

impl<'a> Panels<'a> {
    pub(crate) fn new(format: Format, memory: &'a Aligned, length: usize) -> Self {
        Self { format, bytes: memory.values(length * format.size()) }
    }

    pub(crate) fn len(self) -> usize {
        self.bytes.len() / self.format.size()
    }

    pub(crate) fn skip(self, values: usize) -> Self {
        Self { bytes: &self.bytes[values * self.format.size()..], ..self }
    }

    /// Widens the first rows of a panel that is `width` values wide.
    pub(crate) fn decode(self, width: usize, rows: &mut [f32]) {
        self.format.decode(&self.bytes[..rows.len() * self.format.size()], width, rows);
    }

    /// The values, for a kernel whose weights are never narrowed.
    pub(crate) fn floats(self) -> &'a [f32] {
        assert_eq!(self.format, Format::F32);
        bytemuck::cast_slice(self.bytes)
    }
}

/// Where and how the weights of one model are packed. They never change afterwards.
#[derive(Default)]
pub struct WeightStore {
    pub(crate) precision: Precision,
    arena: Mutex<Arena>,
}

impl WeightStore {
    pub fn new(precision: Precision) -> Self {
        Self { precision, arena: Mutex::default() }
    }

    pub(crate) fn allocate(&self, format: Format, length: usize) -> Aligned {
        self.arena.lock().unwrap_or_else(PoisonError::into_inner).allocate(length * format.size())
    }
}
