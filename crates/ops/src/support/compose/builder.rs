//! Collects operators, folding those on constants and inferring the types and shapes of the rest.

use std::cell::{Cell, RefCell};

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Fact, Operator, Result};
use demitasse_tensor::{DType, MAX_RANK, Tensor};

use super::{Fragment, Origin, Part, Val};

/// A longer constant holds data, and no shape function looks at its values.
const MAX_SIZES: usize = 2 * MAX_RANK;

pub(super) struct Entry {
    name: String,
    origin: Origin,
    pub fact: Fact,
    /// Whether it is the same in every run. A fact can also have a value that only follows from declared shapes.
    pub is_constant: bool,
    /// Whether anything but an operator at run time has read its values.
    pub is_inlined: bool,
}

/// Builds a [`Fragment`]. Its methods cannot fail, so that rules read as formulas: [`Self::finish`] gives the first error.
pub struct Builder {
    /// What errors call the values that it makes.
    stem: String,
    input_count: Cell<usize>,
    pub(super) values: RefCell<Vec<Entry>>,
    parts: RefCell<Vec<Part>>,
    failure: RefCell<Option<Error>>,
}

impl Builder {
    /// An empty builder. Errors name the values that it makes after `stem`.
    pub fn new(stem: &str) -> Self {
        Self {
            stem: stem.into(),
            input_count: Cell::new(0),
            values: RefCell::default(),
            parts: RefCell::default(),
            failure: RefCell::default(),
        }
    }

    /// Keeps an error, unless there has been one before.
    pub fn fail(&self, error: Error) {
        self.failure.borrow_mut().get_or_insert(error);
    }

    fn add_value(&self, origin: Origin, fact: Fact) -> Val<'_> {
        let mut values = self.values.borrow_mut();
        let id = values.len();
        let name = format!("{}_{id}", self.stem);
        values.push(Entry { name, origin, fact, is_constant: origin == Origin::Constant, is_inlined: false });
        Val { builder: self, id }
    }

    /// Adds the next input.
    pub fn input(&self, name: &str, fact: Fact) -> Val<'_> {
        let position = self.input_count.replace(self.input_count.get() + 1);
        let value = self.add_value(Origin::Input(position), fact);
        self.values.borrow_mut()[value.id].name = name.into();
        value
    }

    /// Adds the next input, which is a weight. Operators on it alone are folded.
    pub fn weight(&self, name: &str, tensor: Tensor) -> Val<'_> {
        let value = self.input(name, Fact::constant(tensor));
        self.values.borrow_mut()[value.id].is_constant = true;
        value
    }

    /// Adds a constant.
    pub fn constant(&self, tensor: Tensor) -> Val<'_> {
        self.add_value(Origin::Constant, Fact::constant(tensor))
    }

    /// Adds a constant int64 vector.
    pub fn integers(&self, values: &[i64]) -> Val<'_> {
        self.constant(Tensor::vector(values))
    }

    /// Adds a constant int64 scalar.
    pub fn integer(&self, value: i64) -> Val<'_> {
        self.constant(Tensor::scalar(value))
    }

    /// An empty vector, which stands for an input that is left out.
    pub fn nothing(&self) -> Val<'_> {
        self.constant(Tensor::vector::<f32>(&[]))
    }

    /// Adds an operator with one output.
    pub fn emit(&self, definition: OperatorDef, inputs: &[Val<'_>]) -> Val<'_> {
        self.emit_all(definition, inputs, 1)[0]
    }

    /// Adds an operator with `count` outputs. Where its shape rule gives no type, the first has the usual one.
    pub fn emit_all(&self, definition: OperatorDef, inputs: &[Val<'_>], count: usize) -> Vec<Val<'_>> {
        let usual = usual_type(definition.kind(), inputs);
        let outputs = self.emit_inferred(definition, inputs, count);
        let first = &mut self.values.borrow_mut()[outputs[0].id].fact;
        first.dtype = first.dtype.or(usual);
        outputs
    }

    /// [`Self::emit_all`] for an operator of any kind, whose outputs have only the types that its shape rule gives.
    pub fn emit_inferred(&self, definition: OperatorDef, inputs: &[Val<'_>], count: usize) -> Vec<Val<'_>> {
        let input = inputs.iter().map(|input| self.values.borrow()[input.id].name.clone()).collect();
        let definition = OperatorDef { input, output: vec![self.stem.clone(); count], ..definition };
        let facts = self.output_facts(&definition, inputs).unwrap_or_else(|error| {
            self.fail(error);
            vec![Fact::default(); count]
        });
        let is_folded = is_pure(&definition) && inputs.iter().all(|input| input.constant().is_some());
        let origin = if is_folded { Origin::Constant } else { Origin::Part };
        let outputs: Vec<_> = facts.into_iter().map(|fact| self.add_value(origin, fact)).collect();
        if !is_folded {
            let ids = |values: &[Val<'_>]| values.iter().map(|value| value.id).collect();
            self.parts.borrow_mut().push(Part { definition, inputs: ids(inputs), outputs: ids(&outputs) });
        }
        outputs
    }

    fn output_facts(&self, definition: &OperatorDef, inputs: &[Val<'_>]) -> Result<Vec<Fact>> {
        let operator = Operator::new(crate::registry(), definition.clone(), None)?;
        let facts: Vec<_> = inputs.iter().map(|input| input.fact()).collect();
        if let Some(values) = facts.iter().map(Fact::to_value).collect::<Option<Vec<_>>>()
            && operator.declaration().is_pure
        {
            inputs.iter().for_each(|input| input.mark_inlined());
            return Ok(operator.evaluate(values)?.iter().map(Fact::from).collect());
        }
        let found = operator.infer(&Vec::from_iter(&facts))?;
        // A constant that decides a shape is inlined too, since later rules rely on that shape.
        for (position, input) in inputs.iter().enumerate() {
            if input.constant().is_some_and(|constant| constant.len() <= MAX_SIZES) {
                let unknown = Fact { value: None, ..facts[position].clone() };
                let mut without_value = Vec::from_iter(&facts);
                without_value[position] = &unknown;
                if !operator.infer(&without_value).is_ok_and(|other| other == found) {
                    input.mark_inlined();
                }
            }
        }
        Ok(found)
    }

    /// The fragment that computes these outputs. The builder is empty afterwards.
    pub fn finish<'b>(&'b self, outputs: impl IntoIterator<Item = Option<Val<'b>>>) -> Result<Fragment> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| Some(output?.id)).collect();
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        let entries = self.values.take();
        let parts = self.parts.take();
        let inlined_input = |entry: &Entry| match entry.origin {
            Origin::Input(position) if entry.is_inlined && entry.is_constant => Some(position),
            _ => None,
        };
        let inlined_inputs = entries.iter().filter_map(inlined_input).collect();
        let values = entries.into_iter().map(|entry| (entry.origin, entry.fact)).collect();
        Ok(Fragment { values, parts, outputs, inlined_inputs })
    }
}

fn is_pure(definition: &OperatorDef) -> bool {
    crate::registry().find(definition.kind()).is_some_and(|declaration| declaration.is_pure)
}

/// The type of an operator's first output, for when an unknown rank has ended its shape function early.
fn usual_type(kind: &str, inputs: &[Val<'_>]) -> Option<DType> {
    match kind.trim_start_matches("onnx::") {
        "EQ" | "LT" | "LE" | "GE" | "Equal" | "Less" | "LessOrEqual" | "GreaterOrEqual" | "IsNaN" => Some(DType::Bool),
        "Shape" | "Size" | "NonZero" | "ArgMax" | "ArgMin" => Some(DType::I64),
        "Cast" => None,
        "Where" => inputs.get(1)?.fact().dtype,
        _ => inputs.first()?.fact().dtype,
    }
}
