//! The operators on ONNX's sequences and optionals.
//!
//! All are declared impure, since a fact cannot hold their values and so they cannot be folded.

use demitasse_runtime::{
    Arguments, Call, Container, Fact, Inference, Operator, Registry, Result, Sequence, Value, data_type, ensure, fail,
};
use demitasse_tensor::{Bool, DType, Dim, Dims, Tensor, collect_vec, filled_vec};

use crate::support::axes::{SCALAR, resolve_axis};
use crate::support::compose::op;
use crate::support::imported::declare_onnx;
use crate::support::inputs::single_integer;

#[derive(Arguments)]
struct ElementType {
    /// ONNX's number of the type.
    dtype: i32,
}

impl ElementType {
    fn dtype(&self) -> Result<DType> {
        match data_type::from_onnx(self.dtype) {
            Some(dtype) => Ok(dtype),
            None => fail!("ONNX has no element type {}", self.dtype),
        }
    }
}

/// The position that an input holds, which counts from the end if it is negative. `last` is the highest, and the default.
fn position(call: &Call<'_>, input: usize, sequence: &Sequence, last: i64) -> Result<usize> {
    let length = sequence.length() as i64;
    let given = if input < call.input_count() { single_integer(&call.integers(input)?, "the position")? } else { last };
    let position = if given < 0 { given.saturating_add(length) } else { given };
    ensure!((0..=last).contains(&position), "the position {given} is outside a sequence of {length} tensors");
    Ok(position as usize)
}

fn held_position(call: &Call<'_>, sequence: &Sequence) -> Result<usize> {
    position(call, 1, sequence, sequence.length() as i64 - 1)
}

fn set_sequence(facts: &mut Inference<'_>, element: &Fact) -> Result<()> {
    facts.set_fact(0, Container::Sequence(Fact { value: None, ..element.clone() }).into())
}

#[derive(Arguments)]
struct SplitToSequence {
    #[default(0)]
    axis: i64,
    /// Without the input `split`, whether each part keeps the axis.
    #[default(true)]
    keepdims: bool,
}

impl SplitToSequence {
    /// The length of each part of an axis of this size.
    fn lengths(call: &Call<'_>, size: usize) -> Result<Vec<usize>> {
        if call.input_count() == 1 {
            return Ok(filled_vec(size, 1)?);
        }
        let split = call.integers(1)?;
        let Ok(lengths) = split.iter().map(|&length| usize::try_from(length)).collect::<Result<Vec<_>, _>>() else {
            fail!("the lengths {split:?} must not be negative")
        };
        if call.shape(1)?.is_empty() {
            let length = lengths[0];
            ensure!(length > 0, "the length of the parts is 0, but must be positive");
            return Ok(collect_vec((0..size).step_by(length).map(|start| length.min(size - start)))?);
        }
        let total = lengths.iter().copied().fold(0, usize::saturating_add);
        ensure!(total == size, "the lengths add up to {total}, but the axis has the size {size}");
        Ok(lengths)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.tensor(0)?;
        let axis = resolve_axis(self.axis, x.rank())?;
        let lengths = Self::lengths(call, x.shape()[axis])?;
        let mut parts = filled_vec(lengths.len(), Tensor::default())?;
        let mut start = 0;
        for (slot, length) in parts.iter_mut().zip(lengths) {
            let mut part = x.narrow(axis, start, length)?.deep_copy()?;
            if call.input_count() == 1 && !self.keepdims {
                part.reshape(&[&x.shape()[..axis], &x.shape()[axis + 1..]].concat())?;
            }
            *slot = part;
            start += length;
        }
        call.output_object(0, Sequence::new(x.dtype(), parts)?)
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let dtype = facts.dtype(0)?;
        set_sequence(facts, &Fact { dtype: Some(dtype), ..Fact::default() })?;
        let mut dims = Dims::from(facts.dims(0)?);
        let axis = resolve_axis(self.axis, dims.len())?;
        match (facts.input_count(), self.keepdims) {
            (1, false) => _ = dims.remove(axis),
            (1, true) => dims[axis] = Dim::ONE,
            _ => dims[axis] = Dim::UNKNOWN,
        }
        set_sequence(facts, &Fact::new(dtype, dims))
    }
}

#[derive(Arguments)]
struct ConcatFromSequence {
    axis: i64,
    #[default(false)]
    new_axis: bool,
}

impl ConcatFromSequence {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let mut parts = call.object::<Sequence>(0)?.tensors();
        ensure!(!parts.is_empty(), "the sequence is empty, so the result has no shape");
        let axis = resolve_axis(self.axis, parts[0].rank() + usize::from(self.new_axis))?;
        if self.new_axis {
            let shape = parts[0].shape().to_vec();
            for part in &mut parts {
                ensure!(part.shape() == shape, "{part} cannot be stacked on tensors of the shape {shape:?}");
                part.reshape(&[&shape[..axis], &[1], &shape[axis..]].concat())?;
            }
        }
        let mut concat = op("Concat").with("axis", axis as i64);
        concat.input = (0..parts.len()).map(|position| format!("tensor {position}")).collect();
        concat.output = vec![call.definition().output[0].clone(), "lengths".into()];
        let concat = Operator::new(crate::registry(), concat, None)?;
        *call.output_value(0)? = concat.evaluate(parts)?.swap_remove(0);
        Ok(())
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let mut joined = facts.input(0)?.element();
        if let Some(dims) = &mut joined.dims {
            let axis = resolve_axis(self.axis, dims.len() + usize::from(self.new_axis))?;
            if self.new_axis {
                dims.insert(axis, Dim::UNKNOWN);
            } else {
                dims[axis] = Dim::UNKNOWN;
            }
        }
        facts.set_fact(0, joined)
    }
}

fn register_sequences(ops: &Registry) {
    declare_onnx::<ElementType>(ops, "SequenceEmpty", "")
        .impure()
        .shape(|op, facts| facts.set_fact(0, Container::EmptySequence(op.dtype()?).into()))
        .run(|op, call| call.output_object(0, Sequence::new(op.dtype()?, Vec::new())?))
        .onnx(|op, form| form.set(0, form.node("SequenceEmpty", []).with("dtype", op.dtype)));

    declare_onnx::<()>(ops, "SequenceConstruct", "X...")
        .impure()
        .shape(|(), facts| {
            let mut element = facts.input(0)?.clone();
            for input in 1..facts.input_count() {
                element = element.either(facts.input(input)?);
            }
            set_sequence(facts, &element)
        })
        .run(|(), call| {
            let tensors = (0..call.input_count()).map(|input| call.tensor(input).cloned()).collect::<Result<_>>()?;
            call.output_object(0, Sequence::new(call.dtype(0)?, tensors)?)
        })
        .onnx_as("SequenceConstruct");

    declare_onnx::<()>(ops, "SequenceInsert", "sequence, X, position?")
        .impure()
        .shape(|(), facts| {
            let added = Container::Sequence(Fact { value: None, ..facts.input(1)?.clone() });
            facts.set_fact(0, facts.input(0)?.either(&added.into()))
        })
        .run(|(), call| {
            let sequence = call.object::<Sequence>(0)?;
            let position = position(call, 2, &sequence, sequence.length() as i64)?;
            call.output_object(0, sequence.with(position, call.tensor(1)?.clone())?)
        })
        .onnx_as("SequenceInsert");

    declare_onnx::<()>(ops, "SequenceErase", "sequence, position?")
        .impure()
        .shape_like(&[0])
        .run(|(), call| {
            let sequence = call.object::<Sequence>(0)?;
            let mut tensors = sequence.tensors();
            tensors.remove(held_position(call, &sequence)?);
            call.output_object(0, Sequence::new(sequence.dtype(), tensors)?)
        })
        .onnx_as("SequenceErase");

    declare_onnx::<()>(ops, "SequenceAt", "sequence, position")
        .impure()
        .shape(|(), facts| facts.set_fact(0, facts.input(0)?.element()))
        .run(|(), call| {
            let sequence = call.object::<Sequence>(0)?;
            *call.output_value(0)? = sequence.get(held_position(call, &sequence)?).unwrap_or_default().into();
            Ok(())
        })
        .onnx_as("SequenceAt");

    declare_onnx::<()>(ops, "SequenceLength", "sequence")
        .impure()
        .shape(|(), facts| facts.set(0, DType::I64, SCALAR))
        .run(|(), call| call.output_scalar(0, call.object::<Sequence>(0)?.length() as i64))
        .onnx_as("SequenceLength");

    declare_onnx::<SplitToSequence>(ops, "SplitToSequence", "X, split?")
        .impure()
        .shape(SplitToSequence::infer)
        .run(SplitToSequence::run)
        .onnx(|op, form| {
            let split = form.node("SplitToSequence", form.inputs());
            form.set(0, split.with("axis", op.axis).with("keepdims", op.keepdims))
        });

    declare_onnx::<ConcatFromSequence>(ops, "ConcatFromSequence", "sequence")
        .impure()
        .shape(ConcatFromSequence::infer)
        .run(ConcatFromSequence::run)
        .onnx(|op, form| {
            let joined = form.input(0).apply("ConcatFromSequence");
            form.set(0, joined.with("axis", op.axis).with("new_axis", op.new_axis))
        });
}

/// The type of an optional that holds nothing.
#[derive(Arguments)]
struct EmptyOptional {
    #[flatten]
    element: ElementType,
    #[default(false)]
    of_sequence: bool,
}

impl EmptyOptional {
    fn content(&self) -> Result<Fact> {
        let dtype = self.element.dtype()?;
        if self.of_sequence {
            return Ok(Container::EmptySequence(dtype).into());
        }
        Ok(Fact { dtype: Some(dtype), ..Fact::default() })
    }
}

fn register_optionals(ops: &Registry) {
    declare_onnx::<()>(ops, "Optional", "X")
        .impure()
        .shape(|(), facts| {
            let content = Fact { value: None, ..facts.input(0)?.clone() };
            facts.set_fact(0, Container::Optional(content).into())
        })
        .run(|(), call| call.pass_on(0, 0))
        .onnx_as("Optional");

    ops.declare_as::<EmptyOptional>("onnx::EmptyOptional", "ONNX's `Optional` without an input.")
        .inputs("")
        .impure()
        .shape(|op, facts| facts.set_fact(0, Container::Optional(op.content()?).into()))
        .run(|_, call| call.output_value(0).map(|output| *output = Value::Empty))
        .onnx(|op, form| form.set(0, form.node("Optional", []).with("type", op.content()?)));

    declare_onnx::<()>(ops, "OptionalHasElement", "optional")
        .impure()
        .shape(|(), facts| facts.set(0, DType::Bool, SCALAR))
        .run(|(), call| call.output_scalar(0, Bool::from(!matches!(call.value(0)?, Value::Empty))))
        .onnx_as("OptionalHasElement");

    declare_onnx::<()>(ops, "OptionalGetElement", "optional")
        .impure()
        .shape(|(), facts| facts.set_fact(0, facts.input(0)?.content().clone()))
        .run(|(), call| {
            ensure!(!matches!(call.value(0)?, Value::Empty), "the optional {:?} holds nothing", call.name(0));
            call.pass_on(0, 0)
        })
        .onnx_as("OptionalGetElement");
}

pub(super) fn register(ops: &Registry) {
    register_sequences(ops);
    register_optionals(ops);
}
