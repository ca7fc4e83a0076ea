//! Arithmetic, comparisons and reductions.

use demitasse_eager::{Binary, Operand, Reduction, Variable};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;

use super::Tensor;
use crate::operands::{compute, one_or_more, operand, operand_size, try_operand};

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// Which side of an operator this tensor stands on.
#[derive(Clone, Copy)]
enum Side {
    Left,
    Right,
}

impl Tensor {
    #[inline]
    fn combine(&self, operation: Binary, side: Side, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        let py = other.py();
        let own = Operand::Variable(self.variable().clone());
        let Some(other) = try_operand(other)? else { return Ok(py.NotImplemented()) };
        let (a, b) = if let Side::Left = side { (&own, &other) } else { (&other, &own) };
        Self::from(compute(py, operand_size(a).max(operand_size(b)), || operation.apply(a, b))?).into_py_any(py)
    }

    fn update(&self, operation: Binary, other: Any<'_, '_>) -> PyResult<()> {
        let py = other.py();
        let other = operand(other)?;
        compute(py, self.0.element_count(), || self.0.update(operation, &other))?;
        self.report_write(py)
    }

    fn product(&self, side: Side, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        let py = other.py();
        let Some(Operand::Variable(other)) = try_operand(other)? else { return Ok(py.NotImplemented()) };
        let (a, b) = if let Side::Left = side { (self.variable(), &other) } else { (&other, self.variable()) };
        Self::from(compute(py, a.element_count() + b.element_count(), || a.matmul(b))?).into_py_any(py)
    }

    fn reduce(&self, py: Python<'_>, reduction: Reduction, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Self> {
        let axes = dim.map(one_or_more).transpose()?.unwrap_or_default();
        self.derive(py, |variable| reduction.apply(variable, &axes, keepdim))
    }

    /// The extreme of all elements, or those along `dim` with their positions.
    fn extreme(
        &self,
        py: Python<'_>,
        of: [Reduction; 2],
        dim: Option<Any<'_, '_>>,
        keepdim: bool,
    ) -> PyResult<Py<PyAny>> {
        let values = self.reduce(py, of[0], dim, keepdim)?;
        if dim.is_none() {
            return values.into_py_any(py);
        }
        let pair = (values, self.reduce(py, of[1], dim, keepdim)?);
        Ok(py.import("demitasse._arrays")?.call_method1("Extremes", pair)?.unbind())
    }
}

fn refuse_modulus(modulus: Option<Any<'_, '_>>) -> PyResult<()> {
    modulus.map_or(Ok(()), |_| Err(PyTypeError::new_err("pow() of a tensor takes no modulus")))
}

#[pymethods]
impl Tensor {
    fn __add__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Add, Side::Left, other)
    }

    fn __radd__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Add, Side::Right, other)
    }

    fn __iadd__(&self, other: Any<'_, '_>) -> PyResult<()> {
        self.update(Binary::Add, other)
    }

    fn __sub__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Subtract, Side::Left, other)
    }

    fn __rsub__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Subtract, Side::Right, other)
    }

    fn __isub__(&self, other: Any<'_, '_>) -> PyResult<()> {
        self.update(Binary::Subtract, other)
    }

    fn __mul__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Multiply, Side::Left, other)
    }

    fn __rmul__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Multiply, Side::Right, other)
    }

    fn __imul__(&self, other: Any<'_, '_>) -> PyResult<()> {
        self.update(Binary::Multiply, other)
    }

    fn __truediv__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Divide, Side::Left, other)
    }

    fn __rtruediv__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Divide, Side::Right, other)
    }

    fn __itruediv__(&self, other: Any<'_, '_>) -> PyResult<()> {
        self.update(Binary::Divide, other)
    }

    fn __and__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::And, Side::Left, other)
    }

    fn __rand__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::And, Side::Right, other)
    }

    fn __iand__(&self, other: Any<'_, '_>) -> PyResult<()> {
        self.update(Binary::And, other)
    }

    fn __or__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Or, Side::Left, other)
    }

    fn __ror__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Or, Side::Right, other)
    }

    fn __ior__(&self, other: Any<'_, '_>) -> PyResult<()> {
        self.update(Binary::Or, other)
    }

    fn __xor__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Xor, Side::Left, other)
    }

    fn __rxor__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.combine(Binary::Xor, Side::Right, other)
    }

    fn __ixor__(&self, other: Any<'_, '_>) -> PyResult<()> {
        self.update(Binary::Xor, other)
    }

    fn __pow__(&self, other: Any<'_, '_>, modulus: Option<Any<'_, '_>>) -> PyResult<Py<PyAny>> {
        refuse_modulus(modulus)?;
        self.combine(Binary::Power, Side::Left, other)
    }

    fn __rpow__(&self, other: Any<'_, '_>, modulus: Option<Any<'_, '_>>) -> PyResult<Py<PyAny>> {
        refuse_modulus(modulus)?;
        self.combine(Binary::Power, Side::Right, other)
    }

    fn __ipow__(&self, other: Any<'_, '_>, modulus: Option<Any<'_, '_>>) -> PyResult<()> {
        refuse_modulus(modulus)?;
        self.update(Binary::Power, other)
    }

    fn __matmul__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.product(Side::Left, other)
    }

    fn __rmatmul__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        self.product(Side::Right, other)
    }

    fn __richcmp__(&self, other: Any<'_, '_>, comparison: CompareOp) -> PyResult<Py<PyAny>> {
        let operation = match comparison {
            CompareOp::Lt => Binary::Less,
            CompareOp::Le => Binary::LessOrEqual,
            CompareOp::Eq => Binary::Equal,
            CompareOp::Ne => Binary::NotEqual,
            CompareOp::Gt => Binary::Greater,
            CompareOp::Ge => Binary::GreaterOrEqual,
        };
        self.combine(operation, Side::Left, other)
    }

    fn __neg__(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, Variable::negative)
    }

    fn __abs__(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, Variable::absolute)
    }

    fn __invert__(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, Variable::invert)
    }

    /// The absolute values.
    fn abs(&self, py: Python<'_>) -> PyResult<Self> {
        self.__abs__(py)
    }

    /// `self += other`.
    fn add_<'py>(this: Bound<'py, Self>, other: Any<'_, 'py>) -> PyResult<Bound<'py, Self>> {
        this.get().update(Binary::Add, other).map(|()| this)
    }

    /// `self -= other`.
    fn sub_<'py>(this: Bound<'py, Self>, other: Any<'_, 'py>) -> PyResult<Bound<'py, Self>> {
        this.get().update(Binary::Subtract, other).map(|()| this)
    }

    /// `self *= other`.
    fn mul_<'py>(this: Bound<'py, Self>, other: Any<'_, 'py>) -> PyResult<Bound<'py, Self>> {
        this.get().update(Binary::Multiply, other).map(|()| this)
    }

    /// `self /= other`.
    fn div_<'py>(this: Bound<'py, Self>, other: Any<'_, 'py>) -> PyResult<Bound<'py, Self>> {
        this.get().update(Binary::Divide, other).map(|()| this)
    }

    /// The sum over `dim`, or over all. That of integers is int64.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn sum(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Self> {
        self.reduce(py, Reduction::Sum, dim, keepdim)
    }

    /// The mean over `dim`, or over all.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn mean(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Self> {
        self.reduce(py, Reduction::Mean, dim, keepdim)
    }

    /// Whether any element along `dim`, or any at all, is true.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn any(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Self> {
        self.reduce(py, Reduction::Any, dim, keepdim)
    }

    /// Whether every element along `dim`, or every one, is true.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn all(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Self> {
        self.reduce(py, Reduction::All, dim, keepdim)
    }

    /// The first position of the maximum along `dim`, or among all elements.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn argmax(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Self> {
        self.reduce(py, Reduction::ArgMax, dim, keepdim)
    }

    /// The first position of the minimum along `dim`, or among all elements.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn argmin(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Self> {
        self.reduce(py, Reduction::ArgMin, dim, keepdim)
    }

    /// The maximum of all elements, or `(values, indices)` along `dim`. Elements that tie each get the whole gradient.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn max(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Py<PyAny>> {
        self.extreme(py, [Reduction::Max, Reduction::ArgMax], dim, keepdim)
    }

    /// The minimum of all elements, or `(values, indices)` along `dim`. Elements that tie each get the whole gradient.
    #[pyo3(signature = (dim = None, keepdim = false))]
    fn min(&self, py: Python<'_>, dim: Option<Any<'_, '_>>, keepdim: bool) -> PyResult<Py<PyAny>> {
        self.extreme(py, [Reduction::Min, Reduction::ArgMin], dim, keepdim)
    }
}
