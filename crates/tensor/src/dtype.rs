//! Element types at run time, and the macros that choose a Rust type by them.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F32,
    F64,
    F16,
    BF16,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
    /// Byte strings of any length.
    String,
}

impl DType {
    /// Every element type.
    pub const ALL: &[DType] = {
        use DType::*;
        &[F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, Bool, String]
    };

    /// Bytes per element. For a string that is the size of its handle.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::String => size_of::<crate::ByteString>(),
        }
    }

    /// The name that NumPy and PyTorch use, such as `float32`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::Bool => "bool",
            Self::String => "string",
        }
    }

    /// Whether this is a float of 16 bits.
    #[doc(hidden)]
    pub fn is_narrow_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a signed or unsigned integer type.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool | Self::String)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Evaluates `$body` with `$T` bound to the Rust type of `$dtype`, or `$other` for a string.
#[macro_export]
macro_rules! by_number {
    ($dtype:expr, $T:ident => $body:expr, else $other:expr) => {
        $crate::by_number!(@match $dtype, $T, $body, $other, F32 f32, F64 f64, F16 $crate::f16, BF16 $crate::bf16,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, Bool $crate::Bool)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $other:expr, $($name:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$name => { type $T = $type; $body })*
            _ => $other,
        }
    };
}

/// Evaluates `$body` with `$T` bound to a type as wide as `$dtype`, for code that only moves elements.
///
/// That makes five copies of the code instead of fourteen. Read the tensor with [`crate::Tensor::bits`].
#[macro_export]
macro_rules! by_size {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::by_size!(@match $dtype, $T, $body, 1 u8, 2 u16, 4 u32, 8 u64, _ $crate::ByteString)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $($size:tt $type:ty),*) => {
        match $crate::DType::size($dtype) {
            $($size => { type $T = $type; $body })*
        }
    };
}
