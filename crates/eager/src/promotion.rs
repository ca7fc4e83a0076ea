//! The type of a result, by PyTorch's rules.

use demitasse_runtime::{Error, Result, ensure, fail};
use demitasse_tensor::{Bool, DType, Tensor};

/// A number that has a kind but no width, as Python's have.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Scalar {
    Bool(bool),
    Integer(i64),
    Float(f64),
}

impl Scalar {
    /// The number's type when no tensor decides it.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Integer(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    /// Whether an integer type holds the number without wrapping. Other types take any number.
    pub(crate) fn fits(self, dtype: DType) -> bool {
        let bits = 8 * dtype.size() as u32;
        let signed = is_signed(dtype);
        let range = || if signed { -(1i128 << (bits - 1))..1 << (bits - 1) } else { 0..1 << bits };
        match self {
            Self::Integer(value) if dtype.is_integer() => range().contains(&value.into()),
            Self::Float(value) if dtype.is_integer() => value.is_finite() && range().contains(&(value as i128)),
            _ => true,
        }
    }

    /// The number as a tensor with no dimensions.
    pub fn to_tensor(self, dtype: DType) -> Result<Tensor> {
        ensure!(self.fits(dtype), "{self} is outside the range of {dtype}");
        Ok(match (self, dtype) {
            (Self::Float(value), DType::F32) => Tensor::scalar(value as f32),
            (Self::Integer(value), DType::F32) => Tensor::scalar(value as f32),
            (Self::Bool(value), _) => Tensor::scalar(Bool::from(value)).cast(dtype)?,
            (Self::Integer(value), _) => Tensor::scalar(value).cast(dtype)?,
            (Self::Float(value), _) => Tensor::scalar(value).cast(dtype)?,
        })
    }
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
        }
    }
}

fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64)
}

/// The rank of a type in promotion. Booleans rank below integers, and those below floating-point numbers.
pub(crate) fn kind(dtype: DType) -> u8 {
    if dtype.is_float() { 2 } else { u8::from(dtype.is_integer()) }
}

/// The smallest type that holds the values of both types.
pub(crate) fn promote(a: DType, b: DType) -> Result<DType> {
    let wider = if (kind(a), a.size()) >= (kind(b), b.size()) { a } else { b };
    Ok(match (a, b) {
        _ if a == b => a,
        (DType::String, _) | (_, DType::String) => fail!("{a} and {b} have no common type"),
        _ if kind(a) != kind(b) => wider,
        _ if a.is_float() => {
            if a.size() == b.size() {
                DType::F32
            } else {
                wider
            }
        }
        _ if is_signed(a) == is_signed(b) || (is_signed(wider) && a.size() != b.size()) => wider,
        _ => match wider.size() {
            1 => DType::I16,
            2 => DType::I32,
            4 => DType::I64,
            _ => fail!("{a} and {b} have no common type"),
        },
    })
}

/// The type that operators compute in on behalf of `dtype`.
#[inline]
pub(crate) fn working_type(dtype: DType) -> Result<DType> {
    match dtype {
        DType::F32 | DType::F16 | DType::BF16 => Ok(DType::F32),
        DType::F64 | DType::I64 => Ok(dtype),
        DType::U32 => Ok(DType::I64),
        DType::I32 | DType::I16 | DType::I8 | DType::U16 | DType::U8 | DType::Bool => Ok(DType::I32),
        _ => Err(Error::unsupported(format!("there is no arithmetic on {dtype}")).help("convert it with to() first")),
    }
}
