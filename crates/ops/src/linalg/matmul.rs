//! Products of matrices and of batches of them.

use std::borrow::Cow;

use demitasse_kernels::{Epilogue, Matrix, matmul, parallel_chunks_mut, threads};
use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Error, Gradient, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Number};

use crate::support::axes::resolve_axis;
use crate::support::broadcast::{Aligned, align_numpy};
use crate::support::roles::{DeclareRoles, WeightMatrix};

/// The rows and columns of a tensor whose dimensions from `axis` on make a row.
#[inline]
pub(crate) fn as_matrix(dims: &[Dim], axis: i64, transposed: bool) -> Result<[Dim; 2]> {
    let (before, after) = dims.split_at(resolve_axis(axis, dims.len())?);
    Ok(if transposed { [after.volume(), before.volume()] } else { [before.volume(), after.volume()] })
}

/// Weights of this shape as the right side of a product, flattened as by [`as_matrix`].
pub(crate) fn weight_matrix(shape: &[usize], axis: i64, transposed: bool) -> Option<WeightMatrix> {
    let [depth, columns] = as_matrix(shape.dims(), axis, transposed).ok()?;
    Some(WeightMatrix { depth: depth.known()?, columns: columns.known()?, transposed })
}

/// An input of an ONNX form, flattened as by [`as_matrix`].
pub(crate) fn flattened<'f, 'a>(form: &'f Form<'a>, input: usize, axis: i64) -> Result<Wire<'f, 'a>> {
    let rank = form.dims(input)?.len();
    Ok(match resolve_axis(axis, rank)? {
        1 if rank == 2 => form.input(input),
        axis => form.input(input).apply("Flatten").with("axis", axis),
    })
}

/// A matrix that has these sizes once it is transposed, if it is to be.
fn operand(values: &[f32], rows: usize, columns: usize, transposed: bool) -> Matrix<'_> {
    if transposed { Matrix::new(values, columns, rows).transposed() } else { Matrix::new(values, rows, columns) }
}

fn inner_sizes(a: &[Dim], b: &[Dim], [rows, depth]: [Dim; 2], [wanted, columns]: [Dim; 2]) -> Result<[Dim; 3]> {
    ensure!(
        depth.may_equal(wanted),
        "{a:?} and {b:?} give the matrices [{rows}, {depth}] and [{wanted}, {columns}], whose inner sizes differ"
    );
    Ok([rows, depth, columns])
}

pub(super) fn numbers(sizes: [Dim; 3]) -> [usize; 3] {
    sizes.map(|size| size.known().unwrap_or(0))
}

/// Adds the two products that make the gradients of a product. With `axes`, they are those of `MatMul`.
fn differentiate(gradient: &mut Gradient<'_>, transposed: [bool; 2], axes: Option<[i64; 2]>) -> Result<()> {
    let kind = gradient.definition().kind();
    for input in 0..2 {
        // dA = dY * Bᵀ and dB = Aᵀ * dY. For an input that was transposed, the whole product is transposed.
        let other = 1 - input;
        let mut factors = [(OutGrad(0), false, None), (In(other), !transposed[other], axes.map(|axes| axes[other]))];
        if (input == 1) != transposed[input] {
            factors.swap(0, 1);
        }
        let shape_giver = axes.map(|_| In(input));
        let inputs: Vec<_> = factors.iter().map(|factor| factor.0).chain(shape_giver).collect();
        let operator = gradient.omit_arguments().add(kind, &inputs, &[InGrad(input)])?;
        for (name, (_, flips, _)) in ["trans_a", "trans_b"].into_iter().zip(factors) {
            operator.arg.extend((flips != transposed[input]).then(|| Argument::new(name, 1)));
        }
        for (name, (_, _, axis)) in ["axis_a", "axis_b"].into_iter().zip(factors) {
            operator.arg.extend(axis.map(|axis| Argument::new(name, axis)));
        }
    }
    Ok(())
}

/// The arguments of `MatMul`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct MatMul {
    #[default(1)]
    pub axis_a: i64,
    #[default(1)]
    pub axis_b: i64,
    #[default(false)]
    pub trans_a: bool,
    #[default(false)]
    pub trans_b: bool,
}

impl MatMul {
    fn sizes(&self, a: &[Dim], b: &[Dim]) -> Result<[Dim; 3]> {
        inner_sizes(a, b, as_matrix(a, self.axis_a, self.trans_a)?, as_matrix(b, self.axis_b, self.trans_b)?)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let a = call.input::<f32>(0)?;
        let b = call.input::<f32>(1)?;
        let [rows, depth, columns] = numbers(self.sizes(a.shape.dims(), b.shape.dims())?);
        let shape = if call.input_count() == 3 { call.shape(2)? } else { &[rows, columns] };
        let fits = shape.volume() == [rows, columns].volume();
        ensure!(fits, "the product is [{rows}, {columns}], which cannot take the third input's shape {shape:?}");
        let a = operand(&a, rows, depth, self.trans_a);
        let b = operand(&b, depth, columns, self.trans_b);
        matmul(a, b, call.output(0, shape)?, columns, &Epilogue::default());
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let y = form.node("Gemm", [flattened(form, 0, self.axis_a)?, flattened(form, 1, self.axis_b)?]);
        let y = y.with("transA", self.trans_a).with("transB", self.trans_b);
        form.set(0, if form.input_count() == 3 { y.reshape_to(form.input(2).apply("Shape")) } else { y })
    }
}

/// The arguments of `BatchMatMul`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct BatchMatMul {
    #[default(false)]
    pub trans_a: bool,
    #[default(false)]
    pub trans_b: bool,
    #[default(false)]
    pub broadcast: bool,
}

/// A matrix, and whether it is to be transposed.
pub(super) type Factor<'a, T> = (&'a [T], bool);
pub(super) type Product<T> = fn(Factor<'_, T>, Factor<'_, T>, [usize; 3], &mut [T]);

pub(super) fn tiled_product(a: Factor<'_, f32>, b: Factor<'_, f32>, [rows, depth, columns]: [usize; 3], y: &mut [f32]) {
    matmul(operand(a.0, rows, depth, a.1), operand(b.0, depth, columns, b.1), y, columns, &Epilogue::default());
}

/// The product for the types that have no tiled kernel.
pub(super) fn plain_product<T: Number>(
    a: Factor<'_, T>,
    b: Factor<'_, T>,
    [rows, depth, columns]: [usize; 3],
    y: &mut [T],
) {
    let (a, trans_a) = a;
    let (b, trans_b) = b;
    let at = |index: usize| b[index % columns * depth + index / columns];
    let b: Cow<'_, [T]> = if trans_b { (0..depth * columns).map(at).collect() } else { b[..depth * columns].into() };
    parallel_chunks_mut(y, columns, columns.saturating_mul(1 + depth), |range, y| {
        y.fill(T::default());
        for (row, sums) in range.zip(y.chunks_mut(columns)) {
            for (step, terms) in b.chunks(columns).enumerate() {
                let factor = a[if trans_a { step * rows + row } else { row * depth + step }];
                sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.plus(factor.times(term)));
            }
        }
    });
}

pub(super) struct Batched {
    pub batch: Aligned,
    pub sizes: [Dim; 3],
    pub output: Dims,
}

/// Which matrix of an input with the batch `own` makes matrix `index` of a result with the batch `full`.
pub(super) fn batch_position(mut index: usize, own: &[Dim], full: &[Dim]) -> usize {
    let (mut position, mut step) = (0, 1);
    for (own, full) in own.iter().zip(full).rev() {
        let own = own.known().unwrap_or(1);
        let full = full.known().unwrap_or(1);
        position += index % full % own * step;
        step *= own;
        index /= full;
    }
    position
}

impl BatchMatMul {
    pub(super) fn resolve(&self, a: &[Dim], b: &[Dim]) -> Result<Batched> {
        // Splits a shape into its batch and its matrix. A vector is a row on the left and a column on the right, and is
        // never transposed.
        fn split(dims: &[Dim], transposed: bool, is_left: bool) -> Result<(&[Dim], [Dim; 2])> {
            match *dims {
                [] => Err(Error::new("an input is a scalar, but at least 1 dimension is wanted")),
                [size] => Ok((&[], if is_left { [Dim::ONE, size] } else { [size, Dim::ONE] })),
                [ref batch @ .., rows, columns] => {
                    Ok((batch, if transposed { [columns, rows] } else { [rows, columns] }))
                }
            }
        }
        let (batch_a, left) = split(a, self.trans_a, true)?;
        let (batch_b, right) = split(b, self.trans_b, false)?;
        let sizes = inner_sizes(a, b, left, right)?;
        let batch = align_numpy(batch_a, batch_b)?;
        let same = batch.a.iter().zip(&batch.b).all(|(a, &b)| a.may_equal(b));
        ensure!(
            same || self.broadcast || a.len() == 1 || b.len() == 1,
            "the batches {batch_a:?} and {batch_b:?} differ, which needs broadcast=1"
        );
        let mut output = batch.result.clone();
        output.extend((a.len() > 1).then_some(sizes[0]));
        output.extend((b.len() > 1 || a.len() == 1).then_some(sizes[2]));
        Ok(Batched { batch, sizes, output })
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        if call.dtype(0)? != DType::F32 {
            return by_dtype!(call, 0, [f64, i32, i64], T => self.run_with::<T>(call, plain_product));
        }
        self.run_with(call, tiled_product)
    }

    fn run_with<T: Number>(&self, call: &Call<'_>, product: Product<T>) -> Result<()> {
        let (a, b) = (call.input::<T>(0)?, call.input::<T>(1)?);
        let Batched { batch, sizes, output } = self.resolve(a.shape.dims(), b.shape.dims())?;
        let [mut rows, depth, columns] = numbers(sizes);
        let y = call.output::<T>(0, &output)?;
        let trans_a = self.trans_a && a.shape.len() > 1;
        let trans_b = self.trans_b && b.shape.len() > 1;
        if y.is_empty() {
            return Ok(());
        }
        // With one matrix on the right, the batch is just more rows.
        if batch.b.volume() == 1 && !trans_a {
            rows = y.len() / columns;
        }
        let position = |index: usize, own: &[Dim]| batch_position(index, own, &batch.result);
        let multiply = |indices: std::ops::Range<usize>, y: &mut [T]| {
            for (index, y) in indices.zip(y.chunks_mut(rows * columns)) {
                let left = (&a[position(index, &batch.a) * rows * depth..], trans_a);
                let right = (&b[position(index, &batch.b) * depth * columns..], trans_b);
                product(left, right, [rows, depth, columns], y);
            }
        };
        match y.len() / (rows * columns) {
            count if count < 2 * threads() => multiply(0..count, y),
            _ => parallel_chunks_mut(y, rows * columns, (rows * columns).saturating_mul(1 + depth / 4), multiply),
        }
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let factor = |input: usize, transposed: bool| -> Result<_> {
            let rank = form.dims(input)?.len();
            let axes = || (0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>();
            Ok(if transposed && rank > 1 { form.input(input).transpose(&axes()) } else { form.input(input) })
        };
        let y = factor(0, self.trans_a)?.combine("MatMul", factor(1, self.trans_b)?);
        form.set(0, if form.dims(0)?.len() == 1 && form.dims(1)?.len() == 1 { y.reshape([1]) } else { y })
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<MatMul>("The product of `A` and `B`, seen as matrices. A third input gives the result its shape.")
        .inputs("A, B, like?")
        .run(MatMul::run)
        .shape(|op, facts| {
            if facts.input_count() == 3 {
                return facts.set(0, facts.dtype(0)?, facts.dims(2)?);
            }
            let [rows, _, columns] = op.sizes(facts.dims(0)?, facts.dims(1)?)?;
            facts.set(0, facts.dtype(0)?, [rows, columns])
        })
        .flops(|op, facts| Ok(Dim::from(2) * op.sizes(facts.dims(0)?, facts.dims(1)?)?.volume()))
        .gradient(|gradient| {
            let op: MatMul = gradient.arguments()?;
            differentiate(gradient, [op.trans_a, op.trans_b], Some([op.axis_a, op.axis_b]))
        })
        .onnx(MatMul::onnx)
        .linear(|op, weights| if op.trans_a { None } else { weight_matrix(weights, op.axis_b, op.trans_b) })
        .example(|e| e.floats(&[2, 3]).floats(&[3, 4]))
        .example(|e| e.floats(&[3, 2]).floats(&[3, 4]).with("trans_a", 1))
        .example(|e| e.floats(&[3, 2]).floats(&[4, 3]).with("trans_a", 1).with("trans_b", 1))
        .example(|e| e.floats(&[2, 2, 3]).floats(&[2, 1, 3]).with("axis_a", 2).with("axis_b", -1).with("trans_b", 1))
        .example(|e| e.floats(&[2, 3]).floats(&[3, 4]).floats(&[2, 2, 2]));

    ops.declare::<BatchMatMul>("The products of the matrices in the last two dimensions, as NumPy's `matmul`.")
        .inputs("A, B")
        .run(BatchMatMul::run)
        .shape(|op, facts| facts.set(0, facts.dtype(0)?, op.resolve(facts.dims(0)?, facts.dims(1)?)?.output))
        .flops(|op, facts| {
            let Batched { batch, sizes, .. } = op.resolve(facts.dims(0)?, facts.dims(1)?)?;
            Ok(Dim::from(2) * batch.result.volume() * sizes.volume())
        })
        .gradient(|gradient| {
            let op: BatchMatMul = gradient.arguments()?;
            if op.broadcast {
                return gradient
                    .add("BatchMatMulGradient", &[In(0), In(1), OutGrad(0)], &[InGrad(0), InGrad(1)])
                    .map(drop);
            }
            differentiate(gradient, [op.trans_a, op.trans_b], None)
        })
        .gradient_ports(|_| Some(GradientPorts::new([In(0), In(1), OutGrad(0)], [InGrad(0), InGrad(1)])))
        .onnx(BatchMatMul::onnx)
        .example(|e| e.floats(&[2, 2, 3]).floats(&[2, 3, 4]))
        .example(|e| {
            e.values(&[2, 1], &[1i64, -2]).values(&[2, 2], &[3i64, 4, 5, 6]).with("trans_a", 1).with("trans_b", 1)
        })
        .example(|e| e.floats(&[3, 2, 3, 2]).floats(&[3, 2, 1, 3]).with("trans_a", 1).with("trans_b", 1))
        .example(|e| e.floats(&[3, 1, 2, 3]).floats(&[2, 3, 4]).with("broadcast", 1))
        .example(|e| e.floats(&[2, 4, 3]).floats(&[3]).with("trans_b", 1).not_differentiable())
        .example(|e| e.floats(&[3]).floats(&[2, 4, 3]).with("trans_b", 1).not_differentiable())
        .example(|e| e.floats(&[3]).floats(&[3]).not_differentiable());
}
