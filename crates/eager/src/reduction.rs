//! Reductions over any axes, with NumPy's answers for NaN and for no elements.

use demitasse_runtime::{Result, ensure};
use demitasse_tensor::{DType, Shape};

use crate::function::{Function, define};
use crate::promotion::working_type;
use crate::{Binary, Index, Operand, Scalar, Variable, resolve_axis};

/// Narrow types are widened this many elements at a time, so that the sum of a huge tensor of bytes fits in memory.
const MAX_WIDENED: usize = 1 << 24;

/// The way in which many elements are reduced to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
    Any,
    All,
    ArgMax,
    ArgMin,
}

impl Reduction {
    /// Reduces `axes`, or all if there are none. With `keeps_axes` they stay, with the size one.
    pub fn apply(self, input: &Variable, axes: &[isize], keeps_axes: bool) -> Result<Variable> {
        let values = input.values();
        let mut chosen = Shape::new();
        for &axis in axes {
            let axis = resolve_axis(axis, values.rank().max(1))?;
            ensure!(!chosen.contains(&axis), "the dimensions {axes:?} name one twice");
            chosen.push(axis);
        }
        let is_reduced = |axis: &usize| chosen.is_empty() || chosen.contains(axis);
        let size = |axis: usize| if is_reduced(&axis) { keeps_axes.then_some(1) } else { Some(values.shape()[axis]) };
        let shape: Shape = (0..values.rank()).filter_map(size).collect();
        let reduced: Shape = (0..values.rank()).filter(is_reduced).collect();
        let result = if reduced.len() == values.rank() {
            self.over(&input.reshape(&[values.len()])?, &[0])
        } else {
            self.over(input, &reduced)
        };
        result?.into_shape(&shape)
    }

    /// Reduces at least one axis, and keeps the reduced axes with the size one.
    fn over(self, input: &Variable, axes: &[usize]) -> Result<Variable> {
        let values = input.values();
        let dtype = values.dtype();
        let count = axes.iter().map(|&axis| values.shape()[axis]).product::<usize>();
        let working = working_type(dtype)?;
        let compare = |comparison: Binary, a: &Variable, b| {
            comparison.apply(&Operand::Variable(a.clone()), &Operand::Scalar(Scalar::Integer(b)))
        };
        match self {
            Self::Sum if dtype.is_float() => run("ReduceSum", input, working, axes)?.cast(dtype),
            Self::Sum => run("ReduceSum", input, DType::I64, axes),
            Self::Mean => {
                ensure!(dtype.is_float(), "the tensor holds {dtype}, but a mean needs floating-point numbers");
                let sum = Operand::Variable(run("ReduceSum", input, working, axes)?);
                Binary::Divide.apply(&sum, &Operand::Scalar(Scalar::Float(count as f64)))?.cast(dtype)
            }
            Self::Any | Self::All => {
                let found = Self::Sum.over(&input.cast(DType::Bool)?, axes)?;
                compare(Binary::GreaterOrEqual, &found, if self == Self::Any { 1 } else { count as i64 })
            }
            _ if count == 0 => {
                demitasse_runtime::fail!("{self:?} needs at least one element, but {values} has none there")
            }
            Self::Max | Self::Min => run(&format!("Reduce{self:?}"), input, working, axes)?.cast(dtype),
            Self::ArgMax | Self::ArgMin => {
                ensure!(axes.len() == 1, "{self:?} takes one dimension or none, but {axes:?} are given");
                let search = Function::new(define(&format!("{self:?}"), 1).with("axis", axes[0]))?;
                Variable::new(search.compute([values.cast(working)?])?)
            }
        }
    }
}

/// Runs an operator that gives the same result when it is applied to its own partial results.
fn run(kind: &str, input: &Variable, working: DType, axes: &[usize]) -> Result<Variable> {
    let function = Function::new(define(kind, 1).with("axes", axes.to_vec()))?;
    let values = input.values();
    if values.rank() > 1 || values.len() <= MAX_WIDENED || values.dtype() == working {
        return function.apply([&input.cast(working)?]);
    }
    let part = |start: usize| {
        let index = Index::Slice { start: start as isize, length: MAX_WIDENED.min(values.len() - start), step: 1 };
        function.apply([&input.index(&[index])?.cast(working)?])
    };
    let parts = (0..values.len()).step_by(MAX_WIDENED).map(part).collect::<Result<Vec<_>>>()?;
    function.apply([&Variable::concatenate(&parts, 0)?])
}
