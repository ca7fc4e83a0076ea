//! Operators that fill a tensor with random numbers.

use std::collections::HashSet;

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Error, Fact, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Number, f16};
use rand::Rng;
use rand_distr::StandardNormal;

use crate::array::fill::{FillShape, fill};
use crate::support::imported::declare_onnx;
use crate::support::inputs::matrix;

#[derive(Arguments)]
struct Uniform {
    #[flatten]
    shape: FillShape,
    #[default(0.0)]
    min: f32,
    #[default(1.0)]
    max: f32,
}

#[derive(Arguments)]
struct UniformInt {
    #[flatten]
    shape: FillShape,
    #[default(0)]
    min: i64,
    #[default(1)]
    max: i64,
    #[default(DType::I32)]
    dtype: DType,
}

#[derive(Arguments)]
struct Gaussian {
    #[flatten]
    shape: FillShape,
    #[default(0.0)]
    mean: f32,
    #[default(1.0)]
    std: f32,
}

/// The shape and the bounds, which are the second and third inputs if there are any. If such a minimum is above its
/// maximum, the result has no rows.
fn bounds<T: Number>(call: &Call<'_>, shape: &FillShape, (min, max): (T, T)) -> Result<(Dims, T, T)> {
    let mut dims = shape.of_call(call)?;
    if call.input_count() < 2 {
        ensure!(min <= max, "min is {min:?}, which is above max, {max:?}");
        return Ok((dims, min, max));
    }
    let (min, max) = (call.scalar::<T>(1)?, call.scalar::<T>(2)?);
    match dims.first_mut() {
        _ if min <= max => {}
        Some(rows) => *rows = 0.into(),
        None => fail!("min is {min:?}, which is above max, {max:?}"),
    }
    Ok((dims, min, max))
}

fn uniform<T: Number>(call: &Call<'_>, dims: &[Dim], min: f32, max: f32) -> Result<()> {
    let mut random = call.random();
    call.output::<T>(0, dims)?.fill_with(|| T::from_f64((min + (max - min) * random.random::<f32>()).into()));
    Ok(())
}

fn gaussian(call: &Call<'_>, dims: &[Dim], mean: f32, deviation: f32) -> Result<()> {
    let mut random = call.random();
    call.output::<f32>(0, dims)?.fill_with(|| mean + deviation * random.sample::<f32, _>(StandardNormal));
    Ok(())
}

/// The number of elements for each position along `axis`.
fn fan(dims: &[Dim], axis: usize) -> Result<f32> {
    ensure!(axis < dims.len(), "the shape is {dims:?}, but needs at least {} dimensions", axis + 1);
    Ok((dims[..axis].volume() * dims[axis + 1..].volume()).known().unwrap_or(0) as f32)
}

fn distinct<T: Number>(op: &UniformInt, call: &Call<'_>) -> Result<()> {
    let range = op.min..=op.max;
    let fits = [op.min, op.max].into_iter().all(|bound| T::from_i64(bound).to_i64() == bound);
    ensure!(fits, "min and max must fit {}", T::DTYPE);
    let avoided = if call.input_count() == 2 { call.integers(1)? } else { Default::default() };
    let mut taken: HashSet<i64> = avoided.iter().copied().filter(|value| range.contains(value)).collect();
    let values = call.output::<T>(0, op.shape.of_call(call)?)?;
    let mut random = call.random();
    let free = i128::from(op.max) - i128::from(op.min) + 1 - taken.len() as i128;
    ensure!(values.len() as i128 <= free, "{} values are wanted, but only {free} in {range:?} are free", values.len());
    values.fill_with(|| {
        loop {
            let value = random.random_range(range.clone());
            if taken.insert(value) {
                break T::from_i64(value);
            }
        }
    });
    Ok(())
}

/// The arguments of ONNX's random operators. Each reads its own.
#[derive(Arguments)]
struct OnnxRandom {
    #[default(0.0)]
    low: f32,
    #[default(1.0)]
    high: f32,
    #[default(0.0)]
    mean: f32,
    #[default(1.0)]
    scale: f32,
    #[default(1)]
    sample_size: usize,
    /// The seed as the file has it, for an export. The kernel's is in the device option.
    seed: Option<f32>,
}

impl OnnxRandom {
    fn node<'f, 'a>(&self, form: &'f Form<'a>, kind: &str, dtype: DType) -> Wire<'f, 'a> {
        let node = form.input(0).apply(kind).with("dtype", dtype);
        self.seed.map_or(node, |seed| node.with("seed", seed))
    }

    fn multinomial(&self, call: &Call<'_>) -> Result<()> {
        let [rows, classes] = matrix(call, 0)?;
        ensure!(classes > 0, "there is no class to draw");
        let logits = call.input::<f32>(0)?;
        let draws = call.output::<i64>(0, [rows, self.sample_size])?;
        let mut random = call.random();
        for (logits, draws) in logits.chunks(classes).zip(draws.chunks_mut(self.sample_size.max(1))) {
            let largest = demitasse_kernels::math::max(logits);
            let weights = logits.iter().map(|logit| f64::from(logit - largest).exp());
            let Ok(distribution) = rand::distr::weighted::WeightedIndex::new(weights) else {
                fail!("a row's largest logit is {largest}, but must be finite")
            };
            draws.fill_with(|| random.sample(&distribution) as i64);
        }
        Ok(())
    }
}

fn register_onnx(ops: &Registry) {
    let like = |name: &str| {
        declare_onnx::<OnnxRandom>(ops, name, "like")
            .impure()
            .shape(|_, facts| {
                facts.set_fact(
                    0,
                    Fact { dtype: Some(DType::F32), dims: facts.input(0)?.dims.clone(), ..Fact::default() },
                )
            })
            .example(|example| example.floats(&[2, 3]))
    };
    like("RandomUniformLike").run(|op, call| uniform::<f32>(call, call.dims(0)?, op.low, op.high)).onnx(|op, form| {
        form.set(0, op.node(form, "RandomUniformLike", DType::F32).with("low", op.low).with("high", op.high))
    });
    like("RandomNormalLike").run(|op, call| gaussian(call, call.dims(0)?, op.mean, op.scale)).onnx(|op, form| {
        form.set(0, op.node(form, "RandomNormalLike", DType::F32).with("mean", op.mean).with("scale", op.scale))
    });

    declare_onnx::<OnnxRandom>(ops, "Multinomial", "logits")
        .impure()
        .shape(|op, facts| {
            let rows = facts.input(0)?.dims.as_ref().and_then(|dims| dims.first().copied());
            facts.set(0, DType::I64, [rows.unwrap_or(Dim::UNKNOWN), op.sample_size.into()])
        })
        .run(OnnxRandom::multinomial)
        .onnx(|op, form| form.set(0, op.node(form, "Multinomial", DType::I64).with("sample_size", op.sample_size)))
        .example(|example| example.floats(&[2, 3]).with("sample_size", 4));
}

pub(super) fn register(ops: &Registry) {
    register_onnx(ops);
    let sized = |example: demitasse_runtime::Example| example.with("shape", [2, 3]);
    // With bounds as inputs, the number of rows depends on their values.
    let loose = |shape: &FillShape, dtype, facts: &mut demitasse_runtime::Inference<'_>| {
        let mut dims = shape.of_facts(facts)?;
        let crossed = || Ok::<_, Error>(facts.value(1)?.to_f64s()? > facts.value(2)?.to_f64s()?);
        if let (Some(rows), 3) = (dims.first_mut(), facts.input_count()) {
            *rows = crossed().map_or(Dim::UNKNOWN, |crossed| if crossed { 0.into() } else { *rows });
        }
        facts.set(0, dtype, dims)
    };

    for (name, dtype) in [("UniformFill", DType::F32), ("Float16UniformFill", DType::F16)] {
        fill(ops, name, "Values drawn evenly from `min` to `max`.", move |op: &Uniform| (&op.shape, dtype))
            .inputs("like?, min?, max?")
            .impure()
            .shape(move |op, facts| loose(&op.shape, dtype, facts))
            .run(move |op, call| {
                let (dims, min, max) = bounds(call, &op.shape, (op.min, op.max))?;
                if dtype == DType::F32 {
                    uniform::<f32>(call, &dims, min, max)
                } else {
                    uniform::<f16>(call, &dims, min, max)
                }
            })
            .example(sized);
    }

    fill(ops, "UniformIntFill", "Integers drawn evenly from `min` to `max`, both included.", |op: &UniformInt| {
        (&op.shape, DType::I32)
    })
    .inputs("like?, min?, max?")
    .impure()
    .shape(move |op, facts| loose(&op.shape, DType::I32, facts))
    .run(|op, call| {
        let (Ok(min), Ok(max)) = (op.min.try_into(), op.max.try_into()) else { fail!("min and max must fit int32") };
        let (dims, min, max) = bounds::<i32>(call, &op.shape, (min, max))?;
        let mut random = call.random();
        call.output::<i32>(0, dims)?.fill_with(|| random.random_range(min..=max));
        Ok(())
    })
    .example(|example| example.floats(&[4]).values(&[], &[3]).values(&[], &[9]));

    fill(
        ops,
        "UniqueUniformFill",
        "Distinct integers from `min` to `max` that are not in `avoid`.",
        |op: &UniformInt| (&op.shape, op.dtype),
    )
    .inputs("like?, avoid?")
    .impure()
    .run(|op, call| match op.dtype {
        DType::I32 => distinct::<i32>(op, call),
        DType::I64 => distinct::<i64>(op, call),
        other => fail!("dtype is {other}, but int32 or int64 is wanted"),
    })
    .example(move |example| sized(example).with("max", 7));

    fill(ops, "GaussianFill", "Values drawn from a normal distribution.", |op: &Gaussian| (&op.shape, DType::F32))
        .impure()
        .run(|op, call| gaussian(call, &op.shape.of_call(call)?, op.mean, op.std))
        .example(sized);

    fill(ops, "XavierFill", "Even values with the variance 1 / fan-in.", |shape: &FillShape| (shape, DType::F32))
        .impure()
        .run(|shape, call| {
            let dims = shape.of_call(call)?;
            let bound = (3.0 / fan(&dims, 0)?).sqrt();
            uniform::<f32>(call, &dims, -bound, bound)
        })
        .example(sized);

    fill(ops, "MSRAFill", "Normal values with the variance 2 / fan-out.", |shape: &FillShape| (shape, DType::F32))
        .impure()
        .run(|shape, call| {
            let dims = shape.of_call(call)?;
            gaussian(call, &dims, 0.0, (2.0 / fan(&dims, 1)?).sqrt())
        })
        .example(sized);
}
