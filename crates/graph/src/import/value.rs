//! A value of the net that is being built, and the words that rules compose with.

use std::ops::{Add, Div, Mul, Neg, Sub};

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Fact, Result, data_type, fail};
use demitasse_tensor::{DType, Tensor};

use super::builder::{Builder, op};

#[derive(Clone, Copy)]
pub(super) struct Val<'b> {
    pub builder: &'b Builder<'b>,
    pub id: usize,
}

impl PartialEq for Val<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// An axis of a tensor of this rank. A negative one counts from the end.
pub(super) fn resolve(axis: i64, rank: i64) -> Result<i64> {
    match axis {
        _ if (-rank..rank).contains(&axis) => Ok(axis.rem_euclid(rank)),
        _ => fail!("there is no axis {axis} in {rank} dimensions"),
    }
}

impl<'b> Val<'b> {
    pub fn fact(self) -> Fact {
        self.builder.values.borrow()[self.id].fact.clone()
    }

    pub fn name(self) -> Option<String> {
        let known = &self.builder.values.borrow()[self.id];
        known.is_named.then(|| known.name.clone())
    }

    /// The value under this name: itself, or a copy if it has another.
    pub fn named(self, name: &str) -> Self {
        let value = if self.name().is_some_and(|own| own != name) { self.apply("Copy") } else { self };
        let known = &mut self.builder.values.borrow_mut()[value.id];
        (known.name, known.is_named) = (name.into(), true);
        value
    }

    pub fn constant(self) -> Option<Tensor> {
        let known = &self.builder.values.borrow()[self.id];
        known.fact.value.clone().filter(|_| known.is_weight)
    }

    pub fn integers(self) -> Option<Vec<i64>> {
        self.constant()?.cast(DType::I64).ok()?.to_vec().ok()
    }

    /// The number in a constant scalar.
    pub fn number(self) -> Option<f64> {
        self.constant().filter(|value| value.rank() == 0)?.to_f64s().ok()?.pop()
    }

    /// The operator that wrote it and its inputs, if that is of this type.
    pub fn made_by(self, kind: &str) -> Option<(OperatorDef, Vec<Self>)> {
        let made =
            self.builder.values.borrow()[self.id].writer.clone().filter(|made| made.definition.kind() == kind)?;
        Some((made.definition.clone(), made.inputs.iter().map(|&id| Self { id, ..self }).collect()))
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
        let unknown = || Error::unsupported("the rank of an input is not known before the model runs");
        self.fact().dims.map(|dims| dims.len() as i64).ok_or_else(unknown)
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
