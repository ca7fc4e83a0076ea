//! Arithmetic on numbers of any type, through two wide ones.

use demitasse_runtime::{Error, Result};
use demitasse_tensor::{DType, Tensor, collect_vec};

/// An element of a tensor, without loss.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Exact {
    Float(f64),
    Integer(i128),
}

/// A function of two floats, and of two integers, for which `None` means a division by zero.
#[derive(Clone, Copy)]
pub(super) struct Operation(pub fn(f64, f64) -> f64, pub fn(i128, i128) -> Option<i128>);

pub(super) const ADD: Operation = Operation(|a, b| a + b, |a, b| Some(a.wrapping_add(b)));
pub(super) const MUL: Operation = Operation(|a, b| a * b, |a, b| Some(a.wrapping_mul(b)));
pub(super) const DIV: Operation = Operation(|a, b| a / b, i128::checked_div);
pub(super) const MAX: Operation = Operation(|a, b| if a > b || a.is_nan() { a } else { b }, |a, b| Some(a.max(b)));
pub(super) const MIN: Operation = Operation(|a, b| if a < b || a.is_nan() { a } else { b }, |a, b| Some(a.min(b)));

impl Operation {
    pub fn apply(self, a: Exact, b: Exact) -> Result<Exact> {
        match (a, b) {
            (Exact::Float(a), Exact::Float(b)) => Ok(Exact::Float(self.0(a, b))),
            (Exact::Integer(a), Exact::Integer(b)) => {
                self.1(a, b).map(Exact::Integer).ok_or_else(|| Error::new("an integer is divided by zero"))
            }
            _ => Err(Error::new("floats are mixed with integers, but one type is wanted")),
        }
    }
}

impl Exact {
    /// `value` in a tensor of this type. An infinity stands for the limit of an integer type.
    pub fn within(dtype: DType, value: f64) -> Self {
        let bits = if dtype == DType::Bool { 1 } else { 8 * dtype.size().min(8) };
        let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let lowest = if is_signed { -(1 << (bits - 1)) } else { 0 };
        match dtype.is_float() {
            true => Self::Float(value),
            false => Self::Integer((value as i128).clamp(lowest, lowest + (1 << bits) - 1)),
        }
    }

    pub fn read(tensor: &Tensor) -> Result<Vec<Self>> {
        Ok(match tensor.dtype() {
            dtype if dtype.is_float() => collect_vec(tensor.to_f64s()?.into_iter().map(Self::Float)),
            DType::U64 => collect_vec(tensor.to_vec::<u64>()?.into_iter().map(|x| Self::Integer(x.into()))),
            _ => collect_vec(tensor.cast(DType::I64)?.to_vec::<i64>()?.into_iter().map(|x| Self::Integer(x.into()))),
        }?)
    }

    /// Overwrites a tensor of the same length. Integers wrap.
    pub fn write(values: &[Self], tensor: &mut Tensor) -> Result<()> {
        let both = |value: &Self| match *value {
            Self::Float(x) => (x, x as i64),
            Self::Integer(x) => (x as f64, x as i64),
        };
        let mut wide = Tensor::zeros(if tensor.dtype().is_float() { DType::F64 } else { DType::I64 }, &[values.len()])?;
        match wide.dtype() {
            DType::F64 => wide.as_mut_slice()?.iter_mut().zip(values).for_each(|(to, value)| *to = both(value).0),
            _ => wide.as_mut_slice()?.iter_mut().zip(values).for_each(|(to, value)| *to = both(value).1),
        }
        Ok(tensor.convert_from(&wide)?)
    }
}
