//! A value of the fragment that is being built, and the operators that rules compose it with.

#![allow(missing_docs, reason = "most methods add the operator that they are named after")]
#![allow(clippy::return_self_not_must_use, reason = "the graph drops a value that nothing reads")]

use std::ops::{Add, Div, Mul, Neg, Sub};

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Fact, Result, data_type, fail};
use demitasse_tensor::{DType, Tensor};

use super::{Builder, op};

#[derive(Clone, Copy)]
pub struct Val<'b> {
    pub builder: &'b Builder,
    pub(super) id: usize,
}

/// An axis of a tensor of this rank. A negative one counts from the end.
pub fn resolve(axis: i64, rank: i64) -> Result<i64> {
    match axis {
        _ if (-rank..rank).contains(&axis) => Ok(axis.rem_euclid(rank)),
        _ => fail!("there is no axis {axis} in {rank} dimensions"),
    }
}

impl Val<'_> {
    pub fn fact(self) -> Fact {
        self.builder.values.borrow()[self.id].fact.clone()
    }

    /// The tensor, if it is a constant. A rule may rely on its type and shape only, since a weight can be fed anew.
    pub fn constant(self) -> Option<Tensor> {
        let entry = &self.builder.values.borrow()[self.id];
        if entry.is_constant { entry.fact.value.clone() } else { None }
    }

    /// Notes that the fragment holds only for the values that this constant has now.
    pub(super) fn mark_inlined(self) {
        self.builder.values.borrow_mut()[self.id].is_inlined = true;
    }

    /// The values of a constant, which is inlined from now on.
    pub fn integers(self) -> Option<Vec<i64>> {
        let values = self.constant()?.cast(DType::I64).ok()?.to_vec().ok()?;
        self.mark_inlined();
        Some(values)
    }

    /// The number in a constant scalar, which is inlined from now on.
    pub fn number(self) -> Option<f64> {
        let number = self.constant().filter(|value| value.rank() == 0)?.to_f64s().ok()?.pop()?;
        self.mark_inlined();
        Some(number)
    }

    pub fn is(self, dtype: DType) -> bool {
        self.fact().dtype == Some(dtype)
    }

    pub fn dtype(self) -> DType {
        self.fact().dtype.unwrap_or_else(|| {
            self.builder.fail(Error::unsupported("the type of an input is not known before the model runs"));
            DType::F32
        })
    }

    /// Whether Caffe2's arithmetic takes its type.
    pub fn is_common(self) -> bool {
        [DType::F32, DType::F64, DType::I32, DType::I64].into_iter().any(|dtype| self.is(dtype))
    }

    pub fn rank(self) -> Result<i64> {
        Ok(self.fact().known_dims()?.len() as i64)
    }

    pub fn axis(self, axis: i64) -> Result<i64> {
        resolve(axis, self.rank()?)
    }

    /// The size of an axis as the model declares it.
    pub fn declared_size(self, axis: i64) -> Option<usize> {
        self.fact().dims?[self.axis(axis).ok()? as usize].known()
    }

    /// A constant scalar of the same type.
    pub fn like(self, value: impl Into<f64>) -> Self {
        self.builder.constant(Tensor::scalar(value.into())).cast(self.dtype())
    }

    pub fn through(self, definition: OperatorDef) -> Self {
        self.builder.emit(definition, &[self])
    }

    pub fn apply(self, kind: &str) -> Self {
        self.through(op(kind))
    }

    pub fn combine(self, kind: &str, other: Self) -> Self {
        self.builder.emit(op(kind), &[self, other])
    }

    /// Caffe2's operator where it takes the type, and else ONNX's.
    pub fn binary(self, own: &str, onnx: &str, other: Self) -> Self {
        if self.is_common() { self.combine(own, other) } else { self.combine(&format!("onnx::{onnx}"), other) }
    }

    /// A function that Caffe2 has for float32 alone.
    pub fn math(self, name: &str) -> Self {
        if self.is(DType::F32) { self.apply(name) } else { self.apply(&format!("onnx::{name}")) }
    }

    pub fn less(self, other: Self) -> Self {
        self.binary("LT", "Less", other)
    }

    pub fn equals(self, other: Self) -> Self {
        self.binary("EQ", "Equal", other)
    }

    pub fn max(self, other: Self) -> Self {
        self.combine("onnx::Max", other)
    }

    pub fn min(self, other: Self) -> Self {
        self.combine("onnx::Min", other)
    }

    pub fn abs(self) -> Self {
        if self.is(DType::F32) { self.apply("Abs") } else { self.less(self.like(0)).select(-self, self) }
    }

    pub fn select(self, then: Self, otherwise: Self) -> Self {
        self.builder.emit(op("onnx::Where"), &[self, then, otherwise])
    }

    pub fn cast(self, dtype: DType) -> Self {
        match data_type::to_caffe2(dtype) {
            _ if self.is(dtype) => self,
            Some(code) => self.through(op("Cast").with("to", code)),
            None => self.through(op("onnx::Cast").with("to", data_type::to_onnx(dtype))),
        }
    }

    pub fn matmul(self, other: Self) -> Self {
        self.builder.emit(op("BatchMatMul").with("broadcast", true), &[self, other])
    }

    pub fn transpose(self, axes: &[i64]) -> Self {
        self.through(op("Transpose").with("axes", axes))
    }

    pub fn shape(self) -> Self {
        self.apply("Shape")
    }

    /// The size of an axis at run time, as a scalar.
    pub fn size(self, axis: i64) -> Self {
        self.shape().gather(0, self.builder.integer(axis))
    }

    pub fn gather(self, axis: i64, indices: Self) -> Self {
        self.builder.emit(op("Gather").with("axis", axis).with("wrap_indices", true), &[self, indices])
    }

    /// A reshape in which 0 keeps a size, and -1 stands for the rest.
    pub fn reshape(self, shape: &[i64]) -> Self {
        match shape {
            [_, ..] if !shape.contains(&0) => self.builder.emit_all(op("Reshape").with("shape", shape), &[self], 2)[0],
            _ => self.combine("onnx::Reshape", self.builder.integers(shape)),
        }
    }

    /// A reshape to these scalars and vectors, one after the other.
    pub fn reshape_to(self, sizes: &[Self]) -> Self {
        self.builder.emit(op("onnx::Reshape").with("allowzero", true), &[self, Self::list(sizes)])
    }

    /// The vector of these scalars and vectors, of which there is at least one.
    pub fn list(parts: &[Self]) -> Self {
        Self::concat(&parts.iter().map(|part| part.reshape(&[-1])).collect::<Vec<_>>(), 0)
    }

    pub fn concat(parts: &[Self], axis: i64) -> Self {
        match parts {
            [only] => *only,
            _ => parts[0].builder.emit_all(op("Concat").with("axis", axis), parts, 2)[0],
        }
    }

    pub fn unsqueeze(self, axes: &[i64]) -> Self {
        match axes {
            [] => self,
            _ if axes.iter().all(|&axis| axis >= 0) => self.through(op("ExpandDims").with("dims", axes)),
            _ => self.combine("onnx::Unsqueeze", self.builder.integers(axes)),
        }
    }

    pub fn slice(self, axis: i64, start: i64, end: i64, step: i64) -> Self {
        let [axis, start, end, step] = [axis, start, end, step].map(|value| self.builder.integers(&[value]));
        self.builder.emit(op("onnx::Slice"), &[self, start, end, axis, step])
    }

    /// A slice between two computed positions.
    pub fn between(self, axis: i64, start: Self, end: Self) -> Self {
        let [axis, step] = [axis, 1].map(|value| self.builder.integers(&[value]));
        self.builder.emit(op("onnx::Slice"), &[self, start.reshape(&[1]), end.reshape(&[1]), axis, step])
    }

    /// Pads with a number: first before each axis, then after each.
    pub fn pad(self, pads: Self, value: f64) -> Self {
        self.builder.emit(op("onnx::Pad"), &[self, pads, self.like(value)])
    }

    /// The integers from zero up to this one.
    pub fn count_up(self) -> Self {
        self.builder.emit(op("onnx::Range"), &[self.builder.integer(0), self, self.builder.integer(1)])
    }

    /// Reduces by `Sum`, `Mean`, `Max` or `Min`, and keeps the axes.
    pub fn reduce(self, kind: &str, axes: &[i64]) -> Self {
        match axes {
            [] => self,
            _ if self.is_common() => self.through(op(&format!("Reduce{kind}")).with("axes", axes)),
            _ => self.combine(&format!("onnx::Reduce{kind}"), self.builder.integers(axes)),
        }
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident),*) => {$(
        impl $name for Val<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(stringify!($name), stringify!($name), other)
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self * self.like(-1)
    }
}
