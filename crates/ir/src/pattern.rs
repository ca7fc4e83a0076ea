//! Patterns, which are written like the formulas that they find.

use std::borrow::Cow;
use std::ops::{Add, Div, Index, Mul, Sub};
use std::rc::Rc;

use demitasse_ops::Broadcast;
use demitasse_runtime::Arguments;
use demitasse_tensor::{DType, Tensor};

use crate::{Graph, NodeId, ValueId};

/// How far a float32 constant may lie from a number in a pattern, as a share of that number.
const TOLERANCE: f64 = 1e-7;

/// A formula to find in a graph, such as `&x * x.op::<Sigmoid>()`. Sums and products match in either order.
#[derive(Clone)]
pub struct Pattern(Rc<Term>);

enum Term {
    Any,
    Number(f64),
    Named(&'static str, Pattern),
    Either(Pattern, Pattern),
    Operator { kind: Cow<'static, str>, inputs: Vec<Pattern> },
}

type Bindings = Vec<(&'static str, ValueId)>;

/// The values that the named parts of a pattern stand for. Index it by name.
pub struct Match<'g> {
    graph: &'g Graph,
    bindings: Bindings,
}

impl Pattern {
    /// Any value. Wherever the name appears, it stands for the same one.
    pub fn value(name: &'static str) -> Self {
        Self(Term::Any.into()).named(name)
    }

    /// The first output of the operator `A` on these inputs.
    pub fn call<A: Arguments>(inputs: impl IntoIterator<Item = Self>) -> Self {
        Self::operator(A::NAME, inputs.into_iter().collect())
    }

    /// [`Self::call`] for an operator that has no type of arguments to itself.
    pub fn operator(kind: impl Into<Cow<'static, str>>, inputs: Vec<Self>) -> Self {
        Self(Term::Operator { kind: kind.into(), inputs }.into())
    }

    /// The first output of the operator `A` on this alone.
    #[must_use]
    pub fn op<A: Arguments>(&self) -> Self {
        Self::call::<A>([self.clone()])
    }

    /// [`Self::op`], which also finds the `onnx::` name that a function has in imported models of float64.
    #[must_use]
    pub fn op_on_floats<A: Arguments>(&self) -> Self {
        self.op::<A>().or(Self::operator(format!("onnx::{}", A::NAME), vec![self.clone()]))
    }

    /// The same pattern, whose value has a name in the [`Match`].
    #[must_use]
    pub fn named(self, name: &'static str) -> Self {
        Self(Term::Named(name, self).into())
    }

    /// This pattern or another.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self(Term::Either(self, other).into())
    }

    /// The first way in which the node's first output is this formula.
    pub fn find<'g>(&self, graph: &'g Graph, node: NodeId) -> Option<Match<'g>> {
        self.find_all(graph, node).next()
    }

    /// Every way in which the node's first output is this formula.
    pub fn find_all<'g>(&self, graph: &'g Graph, node: NodeId) -> impl Iterator<Item = Match<'g>> + use<'g> {
        graph[node].outputs.first().map(|&output| self.find_all_of(graph, output)).into_iter().flatten()
    }

    /// Every way in which a value is this formula.
    pub fn find_all_of<'g>(&self, graph: &'g Graph, value: ValueId) -> impl Iterator<Item = Match<'g>> + use<'g> {
        self.extend(graph, value, Bindings::new()).into_iter().map(move |bindings| Match { graph, bindings })
    }

    /// Every extension of `bindings` under which `value` matches.
    fn extend(&self, graph: &Graph, value: ValueId, mut bindings: Bindings) -> Vec<Bindings> {
        match &*self.0 {
            Term::Any => vec![bindings],
            Term::Number(wanted) => {
                let is_near = |found: f64| (found - wanted).abs() <= TOLERANCE * wanted.abs();
                let rounded = |dtype: DType| Tensor::scalar(*wanted).cast(dtype).ok()?.to_f64s().ok()?.pop();
                // A model in 16 bits has its constants rounded, even those that are now float32.
                let is_used = |dtype: DType| graph.facts.iter().any(|fact| fact.dtype == Some(dtype));
                let is_rounded = |found: f64| {
                    [DType::F16, DType::BF16].into_iter().any(|dtype| Some(found) == rounded(dtype) && is_used(dtype))
                };
                let fits = |found: f64| is_near(found) || is_rounded(found);
                if scalar(graph, value).is_some_and(fits) { vec![bindings] } else { Vec::new() }
            }
            Term::Named(name, inner) => match bindings.iter().find(|(bound, _)| bound == name) {
                Some(&(_, bound)) if bound == value => vec![bindings],
                Some(_) => Vec::new(),
                None => {
                    bindings.push((name, value));
                    inner.extend(graph, value, bindings)
                }
            },
            Term::Either(first, second) => {
                [first.extend(graph, value, bindings.clone()), second.extend(graph, value, bindings)].concat()
            }
            Term::Operator { kind, inputs } => {
                let Some(operands) = operands(graph, value, kind).filter(|found| found.len() == inputs.len()) else {
                    return Vec::new();
                };
                let mut found = Self::extend_all(inputs, graph, operands, bindings.clone());
                if let (&[a, b], "Add" | "Mul") = (operands, kind.as_ref()) {
                    found.extend(Self::extend_all(inputs, graph, &[b, a], bindings));
                }
                found
            }
        }
    }

    fn extend_all(patterns: &[Self], graph: &Graph, values: &[ValueId], bindings: Bindings) -> Vec<Bindings> {
        let mut found = vec![bindings];
        for (pattern, &value) in patterns.iter().zip(values) {
            found = found.into_iter().flat_map(|bindings| pattern.extend(graph, value, bindings)).collect();
        }
        found
    }
}

/// The inputs of the node whose first output is `value`, if it is of this type and broadcasts as NumPy does.
fn operands<'g>(graph: &'g Graph, value: ValueId, kind: &str) -> Option<&'g [ValueId]> {
    let node = graph.writer(value)?;
    let is_legacy = node.operator.arguments().is_some_and(Broadcast::is_legacy);
    let fits = node.kind() == kind && node.outputs.first() == Some(&value) && node.blob_names.is_none() && !is_legacy;
    fits.then_some(&node.inputs)
}

fn scalar(graph: &Graph, value: ValueId) -> Option<f64> {
    let constant = graph.facts[value].value.as_ref().filter(|constant| constant.rank() == 0)?;
    constant.to_f64s().ok()?.pop()
}

impl<'g> Match<'g> {
    /// A named value that only some of the alternatives have.
    pub fn get(&self, name: &str) -> Option<ValueId> {
        self.bindings.iter().find(|(bound, _)| *bound == name).map(|&(_, value)| value)
    }

    /// The arguments of the operator that writes a named value.
    pub fn arguments<A: Arguments>(&self, name: &str) -> Option<&'g A> {
        self.graph.writer(self[name])?.operator.arguments()
    }

    /// The number that a named value holds, if it is a constant scalar.
    pub fn number(&self, name: &str) -> Option<f64> {
        scalar(self.graph, self[name])
    }
}

impl Index<&str> for Match<'_> {
    type Output = ValueId;

    fn index(&self, name: &str) -> &ValueId {
        let found = self.bindings.iter().find(|(bound, _)| *bound == name);
        &found.expect("a rule asks only for the names in its pattern").1
    }
}

impl From<&Pattern> for Pattern {
    fn from(pattern: &Pattern) -> Self {
        pattern.clone()
    }
}

/// A constant scalar.
impl From<f64> for Pattern {
    fn from(number: f64) -> Self {
        Self(Term::Number(number).into())
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident),*) => {$(
        impl<P: Into<Pattern>> $name<P> for &Pattern {
            type Output = Pattern;

            fn $method(self, other: P) -> Pattern {
                Pattern::operator(stringify!($name), vec![self.clone(), other.into()])
            }
        }

        impl<P: Into<Pattern>> $name<P> for Pattern {
            type Output = Pattern;

            fn $method(self, other: P) -> Pattern {
                (&self).$method(other)
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
