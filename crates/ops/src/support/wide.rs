//! Arithmetic on numbers of every type, with kernels for only five.
//!
//! A narrow type is converted to a wide one that holds all its values, and the result is converted back. Integers wrap
//! on the way back, as they would have in the narrow type.

use std::borrow::Cow;

use demitasse_runtime::{Call, Result, fail};
use demitasse_tensor::{DType, Extents, Number, Tensor};

/// The type that an input is computed in: float32, float64, int32, int64 or uint64.
#[inline]
pub(crate) fn wide_type(call: &Call<'_>, input: usize) -> Result<DType> {
    Ok(match call.dtype(input)? {
        DType::String => fail!("{:?} is {}, but numbers are wanted", call.name(input), call.describe(input)),
        DType::F16 | DType::BF16 => DType::F32,
        DType::Bool | DType::I8 | DType::U8 | DType::I16 | DType::U16 => DType::I32,
        DType::U32 => DType::I64,
        wide => wide,
    })
}

/// An input as a tensor of `T`, converted if it is narrower.
#[inline]
pub(crate) fn widened<'a, T: Number>(call: &Call<'a>, input: usize) -> Result<Cow<'a, Tensor>> {
    let tensor = call.tensor(input)?;
    Ok(if tensor.dtype() == T::DTYPE { Cow::Borrowed(tensor) } else { Cow::Owned(tensor.cast(T::DTYPE)?) })
}

/// Gives an output this type and shape, and has `write` fill it with values of `T`, which are narrowed if need be.
#[inline]
pub(crate) fn write_narrowed<T: Number>(
    call: &Call<'_>,
    output: usize,
    dtype: DType,
    shape: impl Extents,
    write: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<()> {
    let output = call.output_tensor(output, dtype, shape)?;
    if dtype == T::DTYPE {
        return write(output.as_mut_slice()?);
    }
    let mut wide = Tensor::zeros(T::DTYPE, output.shape())?;
    write(wide.as_mut_slice()?)?;
    Ok(output.convert_from(&wide)?)
}

/// The lowest and the highest value of `dtype`, in a type that is at least as wide. Those of a float are infinite.
pub(crate) fn extremes<T: Number>(dtype: DType) -> (T, T) {
    if dtype.is_float() {
        return (T::from_f64(f64::NEG_INFINITY), T::from_f64(f64::INFINITY));
    }
    let unused_bits = 64 - 8 * dtype.size();
    let (lowest, highest) = match dtype {
        DType::Bool => (0, 1),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => (i64::MIN >> unused_bits, i64::MAX >> unused_bits),
        _ => (0, (u64::MAX >> unused_bits) as i64),
    };
    (T::from_i64(lowest), T::from_i64(highest))
}
