//! Sizes that are expressions in symbols, such as `2*batch` or `floor((height + 1)/2)`.
//!
//! A [`Dim`] is one machine word, so it holds an expression as an index into a table that the process shares. Each
//! expression is in the table once and in a normal form, so equal expressions are equal words.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use super::Dim;

/// The table is never emptied, so it has a limit. Past it, a new expression is an unknown size.
const MAX_EXPRESSIONS: usize = 1 << 18;

/// An expression with more symbols and numbers than this is an unknown size.
const MAX_LENGTH: usize = 32;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Factor {
    Symbol(Arc<str>),
    /// A division that rounds down.
    Quotient(Expression, i64),
}

/// A sum of products. Each sorted list of factors has a coefficient that is not zero; the empty list's is the constant.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Expression(BTreeMap<Vec<Factor>, i64>);

#[derive(Default)]
struct Table {
    expressions: Vec<Expression>,
    indices: HashMap<Expression, usize>,
}

static TABLE: LazyLock<RwLock<Table>> = LazyLock::new(RwLock::default);

impl Expression {
    pub fn symbol(name: &str) -> Self {
        Self::term(vec![Factor::Symbol(name.into())], 1)
    }

    pub fn number(value: i64) -> Self {
        Self::term(Vec::new(), value)
    }

    fn term(factors: Vec<Factor>, coefficient: i64) -> Self {
        if coefficient == 0 { Self::default() } else { Self(BTreeMap::from([(factors, coefficient)])) }
    }

    /// The expression that a size stands for, or `None` if the size is unknown.
    pub fn of(dim: Dim) -> Option<Self> {
        if let Some(size) = dim.known() {
            return Some(Self::number(size as i64));
        }
        let index = dim.expression_index()?;
        TABLE.read().unwrap_or_else(PoisonError::into_inner).expressions.get(index).cloned()
    }

    pub fn into_dim(self) -> Dim {
        if self.0.keys().all(Vec::is_empty) {
            let constant = self.0.values().next().copied().unwrap_or(0);
            return usize::try_from(constant).map_or(Dim::UNKNOWN, Dim::from);
        }
        let mut table = TABLE.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(&index) = table.indices.get(&self) {
            return Dim::from_expression_index(index);
        }
        let index = table.expressions.len();
        if index == MAX_EXPRESSIONS || self.length() > MAX_LENGTH {
            return Dim::UNKNOWN;
        }
        table.expressions.push(self.clone());
        table.indices.insert(self, index);
        Dim::from_expression_index(index)
    }

    fn length(&self) -> usize {
        let factor_length = |factor: &Factor| match factor {
            Factor::Symbol(_) => 1,
            Factor::Quotient(dividend, _) => dividend.length() + 1,
        };
        self.0.len() + self.0.keys().flatten().map(factor_length).sum::<usize>()
    }

    /// The sum, or `None` if a coefficient overflows.
    pub fn plus(mut self, other: Self) -> Option<Self> {
        for (factors, coefficient) in other.0 {
            let sum = self.0.remove(&factors).unwrap_or(0).checked_add(coefficient)?;
            if sum != 0 {
                self.0.insert(factors, sum);
            }
        }
        Some(self)
    }

    /// The product, or `None` if a coefficient overflows.
    pub fn times(self, other: Self) -> Option<Self> {
        let mut product = Self::default();
        for (left, a) in &self.0 {
            for (right, b) in &other.0 {
                let mut factors = [left.as_slice(), right].concat();
                factors.sort();
                product = product.plus(Self::term(factors, a.checked_mul(*b)?))?;
            }
        }
        Some(product)
    }

    /// The quotient by a positive number, rounded down.
    pub fn floor_div(self, divisor: i64) -> Option<Self> {
        // Multiples of the divisor come out whole, and only the remainders stay under the division.
        let mut whole = Self::default();
        let mut remainder = Self::default();
        for (factors, coefficient) in self.0 {
            whole = whole.plus(Self::term(factors.clone(), coefficient.div_euclid(divisor)))?;
            remainder = remainder.plus(Self::term(factors, coefficient.rem_euclid(divisor)))?;
        }
        if remainder.0.keys().all(Vec::is_empty) {
            return Some(whole);
        }
        whole.plus(Self::term(vec![remainder.over(divisor)?], 1))
    }

    /// The quotient as one factor. `(a/b + c)/d` becomes `(a + b*c)/(b*d)`, so that strides do not nest.
    fn over(mut self, divisor: i64) -> Option<Factor> {
        let nested = self.0.iter().find_map(|(factors, &coefficient)| match factors.as_slice() {
            [Factor::Quotient(dividend, inner)] if coefficient == 1 => {
                Some((factors.clone(), dividend.clone(), *inner))
            }
            _ => None,
        });
        let Some((factors, dividend, inner)) = nested else { return Some(Factor::Quotient(self, divisor)) };
        self.0.remove(&factors);
        let dividend = dividend.plus(self.times(Self::number(inner))?)?;
        Some(Factor::Quotient(dividend, inner.checked_mul(divisor)?))
    }
}

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(name) => f.write_str(name),
            Self::Quotient(dividend, divisor) if dividend.0.len() == 1 => write!(f, "floor({dividend}/{divisor})"),
            Self::Quotient(dividend, divisor) => write!(f, "floor(({dividend})/{divisor})"),
        }
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (constant, terms): (Vec<_>, Vec<_>) = self.0.iter().partition(|(factors, _)| factors.is_empty());
        for (position, (factors, coefficient)) in terms.into_iter().chain(constant).enumerate() {
            let sign = match (position, coefficient.is_negative()) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            };
            let mut parts: Vec<_> = factors.iter().map(Factor::to_string).collect();
            if coefficient.unsigned_abs() != 1 || parts.is_empty() {
                parts.insert(0, coefficient.unsigned_abs().to_string());
            }
            write!(f, "{sign}{}", parts.join("*"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The value when every symbol is `size`.
    fn evaluate(expression: &Expression, size: i64) -> i64 {
        let factor = |factor: &Factor| match factor {
            Factor::Symbol(_) => size,
            Factor::Quotient(dividend, divisor) => evaluate(dividend, size).div_euclid(*divisor),
        };
        expression
            .0
            .iter()
            .map(|(factors, coefficient)| coefficient * factors.iter().map(factor).product::<i64>())
            .sum()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn expressions_agree_with_arithmetic(size in 0..200i64, steps in prop::collection::vec((0..5, 1..6i64), 0..7)) {
            let mut expression = Expression::symbol("n");
            let mut value = size;
            for (step, number) in steps {
                let (next, next_value) = match step {
                    0 => (expression.plus(Expression::number(number)), value + number),
                    1 => (expression.plus(Expression::number(-number)), value - number),
                    2 => (expression.times(Expression::number(number)), value * number),
                    3 => (expression.times(Expression::symbol("m")), value * size),
                    _ => (expression.floor_div(number), value.div_euclid(number)),
                };
                (expression, value) = (next.unwrap(), next_value);
            }
            prop_assert_eq!(evaluate(&expression, size), value);
        }
    }
}
