//! Operators that make a tensor from their arguments.

use std::sync::Arc;

use demitasse_proto::Argument;
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::saved::PlainString;
use demitasse_runtime::{Arguments, Call, Declare, FromArgument, Inference, Registry, Result, Value, ensure, fail};
use demitasse_tensor::{ByteString, DType, Dim, Dims, Extents, Number, Tensor, by_number, by_size, contiguous_strides};

use crate::support::axes::signed;

/// The arguments that give a fill its shape: `shape`, or the first input's shape or values followed by `extra_shape`.
#[derive(Arguments)]
pub(crate) struct FillShape {
    shape: SizeList,
    extra_shape: Vec<usize>,
    #[default(false)]
    input_as_shape: bool,
}

/// A list of sizes. A single number is refused, since it is more likely a slip than the length of a vector.
struct SizeList(Vec<usize>);

impl FromArgument for SizeList {
    const KIND: &'static str = Vec::<usize>::KIND;

    fn read(argument: &Argument) -> Option<Self> {
        if argument.i.is_some() || argument.f.is_some() {
            return None;
        }
        Vec::read(argument).map(Self)
    }

    fn absent() -> Option<Self> {
        Some(Self(Vec::new()))
    }
}

/// An argument that the kernel reads from the operator itself, since it may hold all of a model's weights.
struct ReadByKernel;

impl FromArgument for ReadByKernel {
    const KIND: &'static str = "a list";

    fn read(_: &Argument) -> Option<Self> {
        Some(Self)
    }

    fn absent() -> Option<Self> {
        Some(Self)
    }
}

impl FillShape {
    fn resolve(&self, from_input: Option<Dims>) -> Result<Dims> {
        let Some(mut dims) = from_input else {
            ensure!(
                self.extra_shape.is_empty() && !self.input_as_shape,
                "extra_shape and input_as_shape need an input"
            );
            return Ok(self.shape.0.dims().into());
        };
        ensure!(self.shape.0.is_empty(), "the shape is given twice, as an argument and by an input");
        dims.extend_from_slice(self.extra_shape.dims());
        Ok(dims)
    }

    pub(crate) fn of_call(&self, call: &Call<'_>) -> Result<Dims> {
        self.resolve(match call.input_count() {
            0 => None,
            _ if self.input_as_shape => Some(sizes(&call.integers(0)?)?),
            _ => Some(call.dims(0)?.into()),
        })
    }

    pub(crate) fn of_facts(&self, facts: &Inference<'_>) -> Result<Dims> {
        self.resolve(match facts.input_count() {
            0 => None,
            _ if self.input_as_shape => Some(listed_dims(facts, 0, sizes)?),
            _ => Some(facts.dims(0)?.into()),
        })
    }

    pub(crate) fn of_form<'f, 'a>(&self, form: &'f Form<'a>) -> Wire<'f, 'a> {
        let given = match form.input_count() {
            0 => return form.integers(signed(&self.shape.0)),
            _ if self.input_as_shape => form.input(0).cast(DType::I64),
            _ => form.input(0).apply("Shape"),
        };
        given.combine("Concat", form.integers(signed(&self.extra_shape))).with("axis", 0)
    }
}

/// Checks that listed sizes are not negative, and returns them as a shape.
pub(crate) fn sizes(values: &[i64]) -> Result<Dims> {
    ensure!(values.iter().all(|&size| size >= 0), "the sizes {values:?} cannot be negative");
    Ok(values.iter().map(|&size| Dim::from(size as usize)).collect())
}

/// The shape that an input lists: `resolve` of its values if it is constant, and otherwise just a rank.
pub(crate) fn listed_dims(
    facts: &Inference<'_>,
    input: usize,
    resolve: impl FnOnce(&[i64]) -> Result<Dims>,
) -> Result<Dims> {
    match (&facts.input(input)?.value, facts.dims(input)?.volume().known()) {
        (None, Some(rank @ ..=demitasse_tensor::MAX_RANK)) => Ok(Dims::from_elem(Dim::UNKNOWN, rank)),
        _ => resolve(&facts.integers(input)?),
    }
}

/// Starts the declaration of a fill. `describe` gives its shape arguments and its type.
pub(crate) fn fill<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    describe: impl Fn(&A) -> (&FillShape, DType) + Send + Sync + 'static,
) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc).inputs("like?").shapes_only(0..1).no_gradient().shape(move |arguments, facts| {
        let (shape, dtype) = describe(arguments);
        facts.set(0, dtype, shape.of_facts(facts)?)
    })
}

#[derive(Arguments)]
struct Constant {
    #[flatten]
    shape: FillShape,
    value: Option<Argument>,
    dtype: Option<DType>,
}

impl Constant {
    /// The type of the result. Without `dtype`, an integer value makes an int64 tensor.
    fn dtype(&self) -> DType {
        self.dtype.unwrap_or(if self.value.as_ref().is_some_and(|value| value.i.is_some()) {
            DType::I64
        } else {
            DType::F32
        })
    }

    fn number<T: Number>(&self) -> Result<T> {
        match &self.value {
            None => Ok(T::default()),
            Some(Argument { f: Some(value), .. }) => Ok(T::from_f64((*value).into())),
            Some(Argument { i: Some(value), .. }) => Ok(T::from_i64(*value)),
            _ => fail!("the argument \"value\" must be a number to fill {}", T::DTYPE),
        }
    }

    fn fill(&self, tensor: &mut Tensor) -> Result<()> {
        by_number!(tensor.dtype(), T => tensor.as_mut_slice()?.fill(self.number::<T>()?), else {
            let text = self.value.as_ref().map_or(Some(ByteString::new()), |value| value.s.clone());
            let Some(text) = text else { fail!("the argument \"value\" must be a string to fill strings") };
            tensor.as_mut_slice()?.fill(text);
        });
        Ok(())
    }

    fn run(&self, call: &Call<'_>, dtype: DType) -> Result<()> {
        let output = call.output_tensor(0, dtype, self.shape.of_call(call)?)?;
        if call.input_count() < 2 {
            return self.fill(output);
        }
        let value = call.tensor(1)?;
        ensure!(value.len() == 1 && value.dtype() == dtype, "{:?} is {value}, but one {dtype} is wanted", call.name(1));
        by_size!(dtype, T => output.bits_mut::<T>()?.fill(value.bits::<T>()?[0].to_owned()));
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>, dtype: DType) -> Result<()> {
        let mut value = Tensor::zeros(dtype, &[])?;
        self.fill(&mut value)?;
        let value = if form.input_count() < 2 { form.constant(value) } else { form.input(1).reshape([]) };
        form.set(0, value.combine("Expand", self.shape.of_form(form)))
    }
}

/// The arguments of the `GivenTensor` fills. The values stay in the definition, because a parsed copy would double the
/// memory that loading takes.
#[derive(Arguments)]
struct Given {
    #[name("values")]
    _values: ReadByKernel,
    #[flatten]
    shape: FillShape,
    dtype: Option<DType>,
}

#[derive(Arguments)]
struct FeedBlob {
    value: Argument,
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<FeedBlob>("A blob that is the string `value`.").inputs("").impure().no_gradient().run(|op, call| {
        let Some(text) = op.value.s.clone() else { fail!("the argument \"value\" must be a string") };
        *call.output_value(0)? = Value::Object(Arc::new(PlainString(text)));
        Ok(())
    });

    fill(ops, "ConstantFill", "A tensor full of `value`, or of the second input's one element.", |op: &Constant| {
        (&op.shape, op.dtype())
    })
    .inputs("like?, value?")
    .run(|op, call| op.run(call, op.dtype()))
    .onnx(|op, form| op.onnx(form, op.dtype()))
    .example(|example| example.with("shape", [2, 3]).with("value", 7))
    .example(|example| example.floats(&[2]).with("extra_shape", [3]).with("value", 1.5))
    .example(|example| example.values(&[2], &[3i64, 2]).values(&[1], &[4f32]).with("input_as_shape", true));

    fill(ops, "Float16ConstantFill", "A float16 tensor full of `value`.", |op: &Constant| (&op.shape, DType::F16))
        .run(|op, call| op.run(call, DType::F16))
        .onnx(|op, form| op.onnx(form, DType::F16))
        .example(|example| example.with("shape", [2]).with("value", 0.5));

    fill(ops, "DiagonalFill", "Zeros, with `value` where all indices are equal.", |op: &Constant| {
        (&op.shape, op.dtype())
    })
    .run(|op, call| by_number!(op.dtype(), T => diagonal::<T>(op, call), else fail!("it cannot fill strings")))
    .example(|example| example.with("shape", [2, 3]).with("value", 2.0));

    register_given(ops);
}

fn register_given(ops: &Registry) {
    let kinds = [
        ("GivenTensorFill", DType::F32),
        ("GivenTensorDoubleFill", DType::F64),
        ("GivenTensorInt16Fill", DType::I16),
        ("GivenTensorIntFill", DType::I32),
        ("GivenTensorInt64Fill", DType::I64),
        ("GivenTensorBoolFill", DType::Bool),
        ("GivenTensorStringFill", DType::String),
        ("GivenTensorByteStringToUInt8Fill", DType::U8),
    ];
    for (name, default) in kinds {
        // Only the float operator heeds `dtype`.
        let dtype = move |op: &Given| if default == DType::F32 { op.dtype.unwrap_or(default) } else { default };
        fill(ops, name, "A tensor that holds the argument `values`.", move |op: &Given| (&op.shape, dtype(op)))
            .run(move |op, call| {
                let none = Argument::default();
                given(call, dtype(op), &op.shape.of_call(call)?, call.definition().argument("values").unwrap_or(&none))
            })
            .example(move |example| match default {
                DType::String => example.with("shape", [2]).with("values", ["a", "bc"]),
                DType::U8 => example.with("shape", [2]).with("values", ["ab"]),
                DType::F32 | DType::F64 => example.with("shape", [2, 1]).with("values", [0.5f32, -1.0]),
                _ => example.with("shape", [2, 1]).with("values", [0, 1]),
            });
    }
}

fn given(call: &Call<'_>, dtype: DType, shape: &[Dim], values: &Argument) -> Result<()> {
    let Argument { floats, ints, strings, .. } = values;
    let count = match (dtype, strings.as_slice()) {
        (DType::String, _) => strings.len(),
        (DType::U8, [bytes]) => bytes.len(),
        _ => floats.len() + ints.len(),
    };
    ensure!(shape.volume() == count, "it has {count} {dtype} values, but the shape {shape:?} needs {}", shape.volume());
    let output = call.output_tensor(0, dtype, shape)?;
    match (dtype, strings.as_slice()) {
        (DType::F32, _) if ints.is_empty() => output.as_mut_slice()?.copy_from_slice(floats),
        (DType::U8, [bytes]) => output.as_mut_slice()?.copy_from_slice(bytes),
        _ => by_number!(dtype, T => {
            let values = floats.iter().map(|&value| Number::from_f64(value.into())).chain(ints.iter().map(|&value| T::from_i64(value)));
            output.as_mut_slice::<T>()?.iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
        }, else output.as_mut_slice()?.clone_from_slice(strings)),
    }
    Ok(())
}

fn diagonal<T: Number>(op: &Constant, call: &Call<'_>) -> Result<()> {
    let output = call.output_tensor(0, T::DTYPE, op.shape.of_call(call)?)?;
    ensure!(output.rank() >= 2, "the shape is {:?}, but needs at least two dimensions", output.shape());
    let step = contiguous_strides(output.shape()).iter().sum::<isize>() as usize;
    let count = output.shape().iter().copied().min().unwrap_or(0);
    let values = output.as_mut_slice::<T>()?;
    let value = op.number()?;
    values.fill(T::default());
    values.iter_mut().step_by(step).take(count).for_each(|slot| *slot = value);
    Ok(())
}
