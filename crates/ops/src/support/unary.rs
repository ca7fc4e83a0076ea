//! The builder of operators that map each element by itself.

use demitasse_kernels::{parallel_chunks_mut, vectorized};
use demitasse_runtime::Port::{self, In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::Wire;
use demitasse_runtime::{Arguments, Call, Declare, Registry, Result, Transform};
use demitasse_tensor::{DType, Extents, Number};

use crate::support::imported::onnx_name;
use crate::support::inputs::expect_count;

/// Starts the declaration of an element-wise operator.
pub(crate) trait DeclareUnary {
    /// Declares an operator that is named as its arguments' struct.
    fn unary<A: Arguments>(&self, doc: &'static str) -> Declare<'_, A> {
        self.unary_as(A::NAME, doc)
    }

    fn unary_as<A: Arguments>(&self, name: &str, doc: &'static str) -> Declare<'_, A>;
}

impl DeclareUnary for Registry {
    fn unary_as<A: Arguments>(&self, name: &str, doc: &'static str) -> Declare<'_, A> {
        self.declare_as(name, doc)
            .elementwise()
            .updates(&[(0, 0)])
            .shape_like(&[0])
            .flops(|_, facts| Ok(facts.dims(0)?.volume()))
            .example(|example| example.between(&[3, 5], 0.1, 0.9))
    }
}

type Formula<A> = for<'f, 'a> fn(&A, Wire<'f, 'a>, Wire<'f, 'a>) -> Wire<'f, 'a>;

/// Gives an element-wise operator its kernel and its gradient operator.
pub(crate) trait Unary<A>: Sized {
    /// Sets the kernel from a function of one float32.
    fn forward(self, function: impl Fn(&A, f32) -> f32 + Send + Sync + 'static) -> Self;

    /// Sets the kernel from two functions on slices: one with a separate output, and one in place.
    fn forward_slices(self, apart: fn(&[f32], &mut [f32]), in_place: fn(&mut [f32])) -> Self;

    /// Sets the kernel from a function of float32 and one of float64, and adds the operator's `onnx::` name.
    fn forward_floats(self, single: impl Fn(f32) -> f32 + Send + Sync + 'static, double: fn(f64) -> f64) -> Self;

    /// [`Self::forward_floats`], with [`Self::forward_slices`] for float32.
    fn forward_float_slices(
        self,
        apart: fn(&[f32], &mut [f32]),
        in_place: fn(&mut [f32]),
        double: fn(f64) -> f64,
    ) -> Self;

    /// [`Self::forward_floats`], with a function that changes a float32 slice in place.
    fn forward_floats_in_place(self, in_place: fn(&mut [f32]), double: fn(f64) -> f64) -> Self;

    /// Declares `<Name>Gradient` with these inputs. `function` gets the first input that is not `dY`, and then `dY`.
    fn backward(
        self,
        inputs: &'static [Port<'static>],
        function: impl Fn(&A, f32, f32) -> f32 + Send + Sync + 'static,
    ) -> Self;

    /// Declares the gradient as a function of `y` and `dy`, which lets the operator run in place.
    fn backward_from_output(self, function: impl Fn(&A, f32, f32) -> f32 + Send + Sync + 'static) -> Self {
        self.backward(&[Out(0), OutGrad(0)], function)
    }

    /// Declares the gradient as a function of `x` and `dy`.
    fn backward_from_input(self, function: impl Fn(&A, f32, f32) -> f32 + Send + Sync + 'static) -> Self {
        self.backward(&[In(0), OutGrad(0)], function)
    }

    /// Sets the GPU's form of a gradient from `y` and `dy`. A gradient from `x` needs none, since the forward form can
    /// be differentiated.
    fn device_from_output(self, formula: Formula<A>) -> Self;

    /// Adds an example with values of both signs.
    fn signed_example(self) -> Self;
}

impl<A: Arguments> Unary<A> for Declare<'_, A> {
    fn forward(self, function: impl Fn(&A, f32) -> f32 + Send + Sync + 'static) -> Self {
        self.run(move |arguments, call| map(call, |x| function(arguments, x)))
    }

    fn forward_slices(self, apart: fn(&[f32], &mut [f32]), in_place: fn(&mut [f32])) -> Self {
        self.run(move |_, call| map_slices(call, &apart, &in_place))
    }

    fn forward_floats(self, single: impl Fn(f32) -> f32 + Send + Sync + 'static, double: fn(f64) -> f64) -> Self {
        with_doubles(self, move |call| map(call, &single), double)
    }

    fn forward_float_slices(
        self,
        apart: fn(&[f32], &mut [f32]),
        in_place: fn(&mut [f32]),
        double: fn(f64) -> f64,
    ) -> Self {
        with_doubles(self, move |call| map_slices(call, &apart, &in_place), double)
    }

    fn forward_floats_in_place(self, in_place: fn(&mut [f32]), double: fn(f64) -> f64) -> Self {
        with_doubles(self, move |call| map_in_place(call, &in_place), double)
    }

    fn backward(
        self,
        inputs: &'static [Port<'static>],
        function: impl Fn(&A, f32, f32) -> f32 + Send + Sync + 'static,
    ) -> Self {
        let gradient = inputs.iter().position(|port| matches!(port, OutGrad(_))).unwrap_or_default();
        let saved = usize::from(gradient == 0);
        let names = match inputs {
            [Out(_), _] => "Y, dY",
            [In(_), _] => "X, dY",
            [_, Out(_)] => "dY, Y",
            [_, In(_)] => "dY, X",
            _ => "X, Y, dY",
        };
        self.registry()
            .declare_as::<A>(
                format!("{}Gradient", self.name()),
                "The gradient of the element-wise operator of that name.",
            )
            .inputs(names)
            .outputs("dX")
            .updates_if(move |input, _| input == gradient)
            .shape(move |_, facts| facts.set_like(0, gradient))
            .run(move |arguments, call| map_with(call, saved, gradient, |x, dy| function(arguments, x, dy)));
        self.gradient_operator(inputs, &[InGrad(0)])
    }

    fn device_from_output(self, formula: Formula<A>) -> Self {
        self.device_gradient(move |arguments, form| {
            form.set(0, formula(arguments, form.input(0), form.input(1).shaped_as(0)?).shaped_as(1)?)
        })
    }

    fn signed_example(self) -> Self {
        self.example(|example| example.floats(&[4, 5]))
    }
}

/// Gives an operator a kernel for float32, a function for float64, and its name in imported models.
fn with_doubles<A: Arguments>(
    declaration: Declare<'_, A>,
    singles: impl Fn(&Call<'_>) -> Result<()> + Send + Sync + 'static,
    double: fn(f64) -> f64,
) -> Declare<'_, A> {
    let alias = onnx_name(declaration.name());
    declaration.alias(alias).run(move |_, call| match call.dtype(0)? {
        DType::F32 => singles(call),
        DType::F64 => map(call, double),
        _ => Err(call.wrong_dtype(0, &[DType::F32, DType::F64])),
    })
}

/// Writes `function` of each element of the first input to the first output.
pub(crate) fn map<T: Number>(call: &Call<'_>, function: impl Fn(T) -> T + Sync) -> Result<()> {
    map_slices(
        call,
        &|x: &[T], y: &mut [T]| {
            vectorized(
                #[inline(always)]
                || y.iter_mut().zip(x).for_each(|(y, &x)| *y = function(x)),
            )
        },
        &|y: &mut [T]| {
            vectorized(
                #[inline(always)]
                || y.iter_mut().for_each(|y| *y = function(*y)),
            )
        },
    )
}

type Apart<'a, T> = &'a (dyn Fn(&[T], &mut [T]) + Sync);

pub(crate) fn map_slices<T: Number>(
    call: &Call<'_>,
    apart: Apart<'_, T>,
    in_place: &(dyn Fn(&mut [T]) + Sync),
) -> Result<()> {
    match call.transform(0, 0)? {
        Transform::InPlace(y) => parallel_chunks_mut(y, 1, 1, |_, y| in_place(y)),
        Transform::Apart(x, y) => parallel_chunks_mut(y, 1, 1, |range, y| apart(&x[range], y)),
    }
    Ok(())
}

/// [`map_slices`] for a function that works only in place. It gets a block at a time, while that is in the cache.
pub(crate) fn map_in_place(call: &Call<'_>, in_place: &(dyn Fn(&mut [f32]) + Sync)) -> Result<()> {
    map_slices(call, &|x: &[f32], y: &mut [f32]| copy_and_change(x, y, in_place), in_place)
}

pub(crate) fn copy_and_change(x: &[f32], y: &mut [f32], change: &dyn Fn(&mut [f32])) {
    const BLOCK: usize = 1024;
    for (x, y) in x.chunks(BLOCK).zip(y.chunks_mut(BLOCK)) {
        y.copy_from_slice(x);
        change(y);
    }
}

/// Writes `function` of each pair from two float32 inputs to the first output, which may be the `updated` input.
pub(crate) fn map_with(
    call: &Call<'_>,
    read: usize,
    updated: usize,
    function: impl Fn(f32, f32) -> f32 + Sync,
) -> Result<()> {
    let a = call.input::<f32>(read)?;
    expect_count(call, updated, a.len())?;
    let (b, y) = source_and_target(call.transform::<f32>(updated, 0)?);
    parallel_chunks_mut(y, 1, 2, |range, y| {
        let pairs = y.iter_mut().zip(&a[range.clone()]);
        vectorized(
            #[inline(always)]
            || match b {
                None => pairs.for_each(|(y, &a)| *y = function(a, *y)),
                Some(b) => pairs.zip(&b[range]).for_each(|((y, &a), &b)| *y = function(a, b)),
            },
        );
    });
    Ok(())
}

/// The input, unless the output holds it, and the output.
pub(crate) fn source_and_target<T>(transform: Transform<'_, T>) -> (Option<&[T]>, &mut [T]) {
    match transform {
        Transform::InPlace(y) => (None, y),
        Transform::Apart(x, y) => (Some(x), y),
    }
}
