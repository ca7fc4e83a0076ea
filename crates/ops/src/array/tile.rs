//! Operators that repeat a tensor.

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, GradientPorts, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Strides, by_size, contiguous_strides, copy_strided};

use crate::array::fill::{listed_dims, sizes};
use crate::support::axes::resolve_axis;
use crate::support::broadcast::{align_numpy, sum_to};
use crate::support::imported::declare_onnx;
use crate::support::roles::DeclareRoles;

#[derive(Arguments)]
struct Tile {
    #[default(1)]
    tiles: i64,
    #[default(0)]
    axis: i64,
}

impl Tile {
    /// How often each axis is repeated. `given` yields the value of an input that overrides an argument.
    fn repeats(&self, rank: usize, inputs: usize, given: impl Fn(usize) -> Result<Vec<i64>>) -> Result<Dims> {
        let read = |input: usize, argument: i64| match (input < inputs).then(|| given(input)).transpose()?.as_deref() {
            None => Ok(argument),
            Some(&[value]) => Ok(value),
            Some(values) => fail!("input {input} is {values:?}, but one number is wanted"),
        };
        let mut repeats = Dims::from_elem(Dim::ONE, rank);
        repeats[resolve_axis(read(2, self.axis)?, rank)?] = sizes(&[read(1, self.tiles)?])?[0];
        Ok(repeats)
    }

    fn repeats_of_call(&self, call: &Call<'_>) -> Result<Dims> {
        self.repeats(call.shape(0)?.len(), call.input_count(), |input| Ok(call.integers(input)?.into()))
    }
}

fn tiled(dims: &[Dim], repeats: &[Dim]) -> Result<Dims> {
    ensure!(dims.len() == repeats.len(), "the shape is {dims:?}, so {repeats:?} must have {} counts", dims.len());
    Ok(dims.iter().zip(repeats).map(|(&size, &count)| size * count).collect())
}

/// Tiling as a broadcast: each axis gets one before it, of size one in the input and `repeats` in the output.
fn as_broadcast(dims: &[Dim], repeats: &[Dim]) -> (Dims, Dims) {
    dims.iter().zip(repeats).flat_map(|(&size, &count)| [(Dim::ONE, count), (size, size)]).unzip()
}

/// Broadcasts the first input from the shape `small` to `full`, and gives the result the shape `dims`.
fn broadcast(call: &Call<'_>, (small, full): (&[Dim], &[Dim]), dims: &[Dim]) -> Result<()> {
    let input = call.tensor(0)?;
    let output = call.output_tensor(0, call.dtype(0)?, dims)?;
    let (Some(small), Some(full), false) = (small.sizes(), full.sizes(), output.is_empty()) else { return Ok(()) };
    let strides: Strides = contiguous_strides(small)
        .iter()
        .zip(small)
        .map(|(&stride, &size)| if size == 1 { 0 } else { stride })
        .collect();
    by_size!(input.dtype(), T => copy_strided::<T>(full, (input.bits()?, 0, &strides), (output.bits_mut()?, 0, &contiguous_strides(full))));
    Ok(())
}

fn tile(call: &Call<'_>, repeats: &[Dim]) -> Result<()> {
    let (small, full) = as_broadcast(call.dims(0)?, repeats);
    broadcast(call, (&small, &full), &tiled(call.dims(0)?, repeats)?)
}

fn untiled(dims: &[Dim], repeats: &[Dim]) -> Result<Dims> {
    let part = |(size, count): (&Dim, &Dim)| match (size.known(), count.known()) {
        (Some(size), Some(count)) if count == 0 || size % count != 0 => {
            fail!("{dims:?} is not made of {repeats:?} tiles")
        }
        (_, count) => Ok(size.map(|size| size.checked_div(count?))),
    };
    dims.iter().zip(repeats).map(part).collect()
}

/// The shape that `Expand` broadcasts with. A size of 0 or -1 keeps the input's.
fn expansion(wanted: &[i64]) -> Result<Dims> {
    sizes(&wanted.iter().map(|&size| if size == -1 || size == 0 { 1 } else { size }).collect::<Vec<_>>())
}

fn expand(call: &Call<'_>, dims: &[Dim]) -> Result<()> {
    let aligned = align_numpy(call.dims(0)?, dims)?;
    broadcast(call, (&aligned.a, &aligned.result), &aligned.result)
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Tile>("Repeats a tensor `tiles` times along `axis`.")
        .inputs("X, tiles?, axis?")
        .shape(|op, facts| {
            let dims = facts.dims(0)?;
            facts.set(0, facts.dtype(0)?, Dims::from_elem(Dim::UNKNOWN, dims.len()))?;
            let repeats = op.repeats(dims.len(), facts.input_count(), |input| facts.integers(input))?;
            facts.set(0, facts.dtype(0)?, tiled(dims, &repeats)?)
        })
        .run(|op, call| tile(call, &op.repeats_of_call(call)?))
        .varying_gradient_operator(
            |_, count| GradientPorts::new([OutGrad(0)].into_iter().chain((1..count).map(In)), [InGrad(0)]),
            |gradient| gradient.input.len(),
        )
        .onnx(|op, form| {
            let repeats = op.repeats(form.dims(0)?.len(), form.input_count(), |input| form.integer_values(input))?;
            let repeats = repeats.into_iter().filter_map(Dim::known).map(|count| count as i64);
            form.set(0, form.input(0).combine("Tile", form.integers(repeats)))
        })
        .example(|example| example.floats(&[2, 3]).with("tiles", 2).with("axis", -1))
        .example(|example| example.floats(&[2, 3]).values(&[1], &[3]).values(&[1], &[0]));

    ops.declare_as::<Tile>("TileGradient", "The sum of the tiles.")
        .inputs("dY, tiles?, axis?")
        .shape(|op, facts| {
            let repeats = op.repeats(facts.dims(0)?.len(), facts.input_count(), |input| facts.integers(input))?;
            facts.set(0, facts.dtype(0)?, untiled(facts.dims(0)?, &repeats)?)
        })
        .run(|op, call| {
            let repeats = op.repeats_of_call(call)?;
            let dims = untiled(call.dims(0)?, &repeats)?;
            let (small, full) = as_broadcast(&dims, &repeats);
            by_dtype!(call, 0, T => sum_to(&call.input::<T>(0)?, &full, call.output(0, dims)?, &small));
            Ok(())
        });

    ops.declare_as::<()>("NumpyTile", "Repeats a tensor along every axis.")
        .inputs("X, repeats")
        .shape(|_, facts| facts.set(0, facts.dtype(0)?, tiled(facts.dims(0)?, &listed_dims(facts, 1, sizes)?)?))
        .run(|_, call| tile(call, &sizes(&call.integers(1)?)?))
        .onnx(|_, form| form.set(0, form.input(0).combine("Tile", form.input(1).cast(DType::I64))))
        .example(|example| example.floats(&[2, 3]).values(&[2], &[2i64, 3]));

    ops.declare_as::<()>("Expand", "Broadcasts a tensor together with `shape`, as NumPy would.")
        .inputs("X, shape")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(0)?, align_numpy(facts.dims(0)?, &listed_dims(facts, 1, expansion)?)?.result)
        })
        .run(|_, call| expand(call, &expansion(&call.integers(1)?)?))
        .gradient_operator(&[OutGrad(0), In(0)], &[InGrad(0)])
        .onnx(|_, form| {
            form.set(
                0,
                form.input(0).combine("Expand", form.input(1).cast(DType::I64).combine("Max", form.integers([1]))),
            )
        })
        .example(|example| example.floats(&[3, 1]).values(&[3], &[2i64, -1, 2]));

    ops.declare_as::<()>("ExpandGradient", "Sums `dY` over the axes that were broadcast.")
        .inputs("dY, X")
        .shape_like(&[1])
        .run(|_, call| {
            let aligned = align_numpy(call.dims(1)?, call.dims(0)?)?;
            call.expect_shape(0, aligned.result.dims())?;
            by_dtype!(call, 0, T => sum_to(&call.input::<T>(0)?, &aligned.result, call.output(0, call.dims(1)?)?, &aligned.a));
            Ok(())
        });

    // In ONNX, 0 is a size like any other.
    declare_onnx::<()>(ops, "Expand", "X, shape")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(0)?, align_numpy(facts.dims(0)?, &listed_dims(facts, 1, sizes)?)?.result)
        })
        .run(|_, call| expand(call, &sizes(&call.integers(1)?)?))
        .onnx_as("Expand")
        .broadcasts()
        .example(|example| example.floats(&[3, 1]).values(&[3], &[2i64, 1, 2]));
}
