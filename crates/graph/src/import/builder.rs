//! Collects operators, folding those on constants and inferring the types and shapes of the rest.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Error, Fact, Operator, Registry, Result};
use demitasse_tensor::{DType, Tensor};

use super::Val;
use crate::dataflow::either;

type Weights = Vec<(String, Tensor)>;

pub(super) struct Known {
    /// The ONNX value that it is, if any, or else the one that it is a step towards.
    pub name: String,
    pub is_named: bool,
    pub fact: Fact,
    /// Its fact can also have a value that follows from the declared shapes.
    pub is_weight: bool,
    pub writer: Option<Rc<Made>>,
}

/// An operator that does not yet name its blobs.
pub(super) struct Made {
    pub definition: OperatorDef,
    pub inputs: Vec<usize>,
    outputs: Vec<usize>,
    branches: Vec<(&'static str, Vec<Rc<Made>>)>,
}

/// Its methods cannot fail, so that rules read as formulas. It keeps the first error for [`Self::check`].
pub(super) struct Builder<'r> {
    registry: &'r Registry,
    pub values: RefCell<Vec<Known>>,
    operators: RefCell<Vec<Rc<Made>>>,
    stem: RefCell<String>,
    failure: RefCell<Option<Error>>,
}

/// An operator without blobs, for [`Builder::emit`].
pub(super) fn op(kind: &str) -> OperatorDef {
    OperatorDef::new(kind, [""; 0], [""; 0])
}

impl<'r> Builder<'r> {
    pub fn new(registry: &'r Registry) -> Self {
        Self {
            registry,
            values: Vec::new().into(),
            operators: Vec::new().into(),
            stem: String::new().into(),
            failure: None.into(),
        }
    }

    pub fn name_after(&self, stem: &str) {
        self.stem.replace(stem.into());
    }

    pub fn fail(&self, error: Error) {
        self.failure.borrow_mut().get_or_insert(error);
    }

    pub fn check(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    fn value(&'r self, fact: Fact, is_weight: bool) -> Val<'r> {
        let mut values = self.values.borrow_mut();
        let name = format!("{}_{}", self.stem.borrow(), values.len());
        values.push(Known { name, is_named: false, fact, is_weight, writer: None });
        Val { builder: self, id: values.len() - 1 }
    }

    pub fn source(&'r self, fact: Fact) -> Val<'r> {
        self.value(fact, false)
    }

    pub fn constant(&'r self, tensor: Tensor) -> Val<'r> {
        self.value(Fact::constant(tensor), true)
    }

    pub fn integers(&'r self, values: &[i64]) -> Val<'r> {
        self.constant(Tensor::vector(values))
    }

    pub fn integer(&'r self, value: i64) -> Val<'r> {
        self.constant(Tensor::scalar(value))
    }

    /// Stands for an input that is left out.
    pub fn nothing(&'r self) -> Val<'r> {
        self.integers(&[]).cast(DType::F32)
    }

    pub fn emit(&'r self, definition: OperatorDef, inputs: &[Val<'r>]) -> Val<'r> {
        self.emit_all(definition, inputs, 1)[0]
    }

    pub fn emit_all(&'r self, definition: OperatorDef, inputs: &[Val<'r>], count: usize) -> Vec<Val<'r>> {
        let is_weight = inputs.iter().all(|input| input.constant().is_some());
        let facts = self.facts(&definition, inputs, count).unwrap_or_else(|error| {
            self.fail(error);
            vec![Fact::default(); count]
        });
        let outputs: Vec<_> = facts.into_iter().map(|fact| self.value(fact, is_weight)).collect();
        if !is_weight {
            self.push(definition, inputs, &outputs, Vec::new());
        }
        outputs
    }

    fn facts(&self, definition: &OperatorDef, inputs: &[Val<'r>], count: usize) -> Result<Vec<Fact>> {
        let input = inputs.iter().map(|input| self.values.borrow()[input.id].name.clone()).collect();
        let output = vec![self.stem.borrow().clone(); count];
        let operator = Operator::new(self.registry, OperatorDef { input, output, ..definition.clone() }, None)?;
        let facts: Vec<_> = inputs.iter().map(|input| input.fact()).collect();
        match facts.iter().map(Fact::to_value).collect::<Option<Vec<_>>>() {
            Some(values) => Ok(operator.evaluate(values)?.iter().map(Fact::from).collect()),
            None => {
                let mut found = operator.infer(&facts.iter().collect::<Vec<_>>())?;
                found[0].dtype = found[0].dtype.or_else(|| usual_type(definition.kind(), &facts));
                Ok(found)
            }
        }
    }

    fn push(
        &self,
        definition: OperatorDef,
        inputs: &[Val<'r>],
        outputs: &[Val<'r>],
        branches: Vec<(&'static str, Vec<Rc<Made>>)>,
    ) {
        let [inputs, outputs] = [inputs, outputs].map(|values| values.iter().map(|value| value.id).collect());
        let made = Rc::new(Made { definition, inputs, outputs, branches });
        made.outputs.iter().for_each(|&output| self.values.borrow_mut()[output].writer = Some(made.clone()));
        self.operators.borrow_mut().push(made);
    }

    /// Adds an `If` around what each function adds.
    pub fn branch<F: FnOnce() -> Result<Vec<Val<'r>>>>(
        &'r self,
        condition: Val<'r>,
        then: F,
        otherwise: F,
    ) -> Result<Vec<Val<'r>>> {
        let outer = self.operators.take();
        let (first, first_operators) = (then()?, self.operators.take());
        let (second, second_operators) = (otherwise()?, self.operators.take());
        let outputs: Vec<_> =
            first.iter().zip(&second).map(|(a, b)| self.source(either(&a.fact(), &b.fact()))).collect();
        let branches = [("then_net", first, first_operators), ("else_net", second, second_operators)];
        let branches = branches.map(|(name, results, operators)| {
            self.operators.replace(operators);
            results.iter().zip(&outputs).for_each(|(&from, &to)| self.push(op("Copy"), &[from], &[to], Vec::new()));
            (name, self.operators.take())
        });
        self.operators.replace(outer);
        self.push(op("If"), &[condition], &outputs, branches.into());
        Ok(outputs)
    }

    /// The operators that give a named value, and the weights that they read.
    pub fn finish(&self, outputs: &[Val<'r>]) -> Result<(Vec<OperatorDef>, Weights)> {
        self.check()?;
        let mut values = self.values.take();
        let mut order: Vec<_> = (0..values.len()).collect();
        order.sort_by_key(|&id| (!outputs.iter().any(|output| output.id == id), !values[id].is_named));
        let mut taken = HashSet::new();
        for id in order {
            while !taken.insert(values[id].name.clone()) {
                values[id].name += "_";
            }
        }
        let mut wanted: Vec<_> = values.iter().map(|value| value.is_named && !value.is_weight).collect();
        outputs.iter().for_each(|output| wanted[output.id] = true);
        let operators = definitions(&self.operators.take(), &values, &mut wanted);
        let weights = values.into_iter().zip(wanted).filter(|(value, wanted)| *wanted && value.is_weight);
        Ok((operators, weights.filter_map(|(value, _)| Some((value.name, value.fact.value?))).collect()))
    }
}

/// The type of an operator's first output, for when an unknown rank has ended its shape function early.
fn usual_type(kind: &str, inputs: &[Fact]) -> Option<DType> {
    match kind.trim_start_matches("onnx::") {
        "EQ" | "LT" | "LE" | "GE" | "Equal" | "Less" | "LessOrEqual" | "GreaterOrEqual" | "IsNaN" => Some(DType::Bool),
        "Shape" | "Size" | "NonZero" | "ArgMax" | "ArgMin" => Some(DType::I64),
        "Cast" => None,
        "Where" => inputs[1].dtype,
        _ => inputs[0].dtype,
    }
}

fn definitions(operators: &[Rc<Made>], values: &[Known], wanted: &mut [bool]) -> Vec<OperatorDef> {
    let (names, mut result) = (|ids: &[usize]| ids.iter().map(|&id| values[id].name.clone()).collect(), Vec::new());
    for made in operators.iter().rev() {
        if made.outputs.iter().any(|&output| wanted[output]) {
            made.inputs.iter().chain(&made.outputs).for_each(|&id| wanted[id] = true);
            let (input, output) = (names(&made.inputs), names(&made.outputs));
            result.push(made.branches.iter().fold(
                OperatorDef { input, output, ..made.definition.clone() },
                |def, (name, inner)| {
                    def.with(name, NetDef { op: definitions(inner, values, wanted), ..NetDef::default() })
                },
            ));
        }
    }
    result.reverse();
    result
}
