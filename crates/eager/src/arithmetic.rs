//! Arithmetic, comparisons and products, with broadcasting and type promotion.

use demitasse_runtime::{Result, ensure};
use demitasse_tensor::{DType, Shape};

use crate::function::{Function, cached, define};
use crate::promotion::{kind, promote, working_type};
use crate::{Scalar, Variable};

/// One side of a [`Binary`] operation.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Operand {
    Variable(Variable),
    Scalar(Scalar),
}

impl Operand {
    /// The operand's type, and its priority in promotion: lowest for a number, highest for a tensor with dimensions.
    #[inline]
    fn type_and_priority(&self) -> (DType, u8) {
        match self {
            Self::Scalar(scalar) => (scalar.dtype(), 0),
            Self::Variable(variable) => {
                variable.inspect(|values| (values.dtype(), if values.rank() == 0 { 1 } else { 2 }))
            }
        }
    }

    /// The operand as a variable of that type.
    #[inline]
    pub fn to(&self, dtype: DType) -> Result<Variable> {
        match self {
            Self::Scalar(scalar) => Variable::new(scalar.to_tensor(dtype)?),
            Self::Variable(variable) => variable.cast(dtype),
        }
    }
}

/// An operation on pairs of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    /// True division: integers give floating-point numbers.
    Divide,
    Power,
    And,
    Or,
    Xor,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Binary {
    #[inline]
    fn function(self) -> &'static Function {
        match self {
            Self::Add => cached!(define("Add", 2)),
            Self::Subtract => cached!(define("Sub", 2)),
            Self::Multiply => cached!(define("Mul", 2)),
            Self::Divide => cached!(define("Div", 2)),
            Self::Power => cached!(define("Pow", 2)),
            Self::And => cached!(define("BitwiseAnd", 2)),
            Self::Or => cached!(define("BitwiseOr", 2)),
            Self::Xor => cached!(define("BitwiseXor", 2)),
            Self::Equal => cached!(define("EQ", 2)),
            Self::NotEqual => cached!(define("NE", 2)),
            Self::Less => cached!(define("LT", 2)),
            Self::LessOrEqual => cached!(define("LE", 2)),
            Self::Greater => cached!(define("GT", 2)),
            Self::GreaterOrEqual => cached!(define("GE", 2)),
        }
    }

    fn compares(self) -> bool {
        use Binary::*;
        matches!(self, Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual)
    }

    /// Applies the operation, and returns a new variable.
    pub fn apply(self, a: &Operand, b: &Operand) -> Result<Variable> {
        let (left, left_priority) = a.type_and_priority();
        let (right, right_priority) = b.type_and_priority();
        let dtype = match left_priority.cmp(&right_priority) {
            std::cmp::Ordering::Greater if kind(left) >= kind(right) => left,
            std::cmp::Ordering::Less if kind(right) >= kind(left) => right,
            _ => promote(left, right)?,
        };
        let dtype = if self == Self::Divide && !dtype.is_float() { DType::F32 } else { dtype };
        let is_bitwise = matches!(self, Self::And | Self::Or | Self::Xor);
        ensure!(!(is_bitwise && dtype.is_float()), "{self:?} takes integers or truth values, but these are {dtype}");
        ensure!(!(self == Self::Subtract && dtype == DType::Bool), "truth values cannot be subtracted; use ^ or ~");
        let mut working = working_type(dtype)?;
        if let (Operand::Variable(a), Operand::Variable(b)) = (a, b)
            && (left, right) == (working, working)
        {
            return self.function().apply([a, b]);
        }
        let (a, b) = match (self, b) {
            (Self::Power, Operand::Scalar(Scalar::Integer(2) | Scalar::Float(2.0))) => {
                let base = a.to(working)?;
                return Self::Multiply.function().apply([&base, &base])?.cast(dtype);
            }
            // A number must round as the tensor's elements did, or `half == 0.1` would never hold.
            _ if self.compares() && dtype.is_float() => (a.to(dtype)?.cast(working)?, b.to(dtype)?.cast(working)?),
            _ => {
                let is_wide = |operand: &Operand| match operand {
                    Operand::Scalar(scalar) => !scalar.fits(working),
                    Operand::Variable(variable) => matches!(variable.dtype(), DType::I64 | DType::U32),
                };
                if self.compares() && (is_wide(a) || is_wide(b)) {
                    working = DType::I64;
                }
                (a.to(working)?, b.to(working)?)
            }
        };
        let result = self.function().apply([&a, &b])?;
        if self.compares() || working == dtype { Ok(result) } else { result.cast(dtype) }
    }
}

impl Variable {
    fn in_working_type(&self, work: impl FnOnce(Self) -> Result<Self>) -> Result<Self> {
        let dtype = self.dtype();
        ensure!(dtype != DType::Bool, "truth values have no sign; use ~ for their opposite");
        work(self.cast(working_type(dtype)?)?)?.cast(dtype)
    }

    /// `-x`.
    pub fn negative(&self) -> Result<Self> {
        self.in_working_type(|x| cached!(define("Negative", 1)).apply([&x]))
    }

    /// The absolute value.
    pub fn absolute(&self) -> Result<Self> {
        self.in_working_type(|x| match x.dtype() {
            // The gradient of `Abs` is float32 alone.
            DType::F64 => Binary::Multiply.function().apply([&x, &cached!(define("Sign", 1)).apply([&x.detach()])?]),
            _ => cached!(define("Abs", 1)).apply([&x]),
        })
    }

    /// Every bit flipped, or the opposite truth value.
    pub fn invert(&self) -> Result<Self> {
        let ones = if self.dtype() == DType::Bool { Scalar::Bool(true) } else { Scalar::Integer(-1) };
        Binary::Xor.apply(&Operand::Variable(self.clone()), &Operand::Scalar(ones))
    }

    /// The matrix product, with NumPy's rules for vectors and batches.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let left = self.values();
        let right = other.values();
        let dtype = promote(left.dtype(), right.dtype())?;
        let (batch_a, rows, depth) = match left.shape() {
            [batch @ .., rows, depth] => (batch, Some(*rows), Some(*depth)),
            vector => (&[][..], None, vector.first().copied()),
        };
        let (batch_b, wanted, columns) = match right.shape() {
            [batch @ .., depth, columns] => (batch, Some(*depth), Some(*columns)),
            vector => (&[][..], vector.first().copied(), None),
        };
        let (depth, batch) = match (depth, wanted, broadcast(batch_a, batch_b)) {
            (Some(depth), Some(wanted), Some(batch)) if depth == wanted => (depth, batch),
            _ => demitasse_runtime::fail!("{left} and {right} have no matrix product"),
        };
        let working = working_type(dtype)?;
        let factor = |variable: &Self, own: &[usize], matrix: [usize; 2], batch: &[usize]| {
            variable.cast(working)?.reshape(&[own, &matrix].concat())?.expand(&[batch, &matrix].concat())
        };
        let height = rows.unwrap_or(1);
        let width = columns.unwrap_or(1);
        let (a, b) = if batch_b.is_empty() {
            let height = height * batch.iter().product::<usize>();
            (factor(self, &[], [height, depth], &[])?, factor(other, &[], [depth, width], &[])?)
        } else {
            (factor(self, batch_a, [height, depth], &batch)?, factor(other, batch_b, [depth, width], &batch)?)
        };
        let shape: Shape = batch.into_iter().chain(rows).chain(columns).collect();
        cached!(define("BatchMatMul", 2)).apply([&a, &b])?.into_shape(&shape)?.cast(dtype)
    }
}

fn broadcast(a: &[usize], b: &[usize]) -> Option<Shape> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |axis| shape[axis]);
    let common = |axis| match (size(a, axis), size(b, axis)) {
        (1, size) | (size, 1) => Some(size),
        (a, b) => (a == b).then_some(a),
    };
    (0..rank).map(common).collect()
}
