//! Fully connected layers.

use demitasse_kernels::{Channels, Epilogue, Matrix, Order, PackedMatrix, matmul, matmul_packed, packing_pays};
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Fact, Inference, Registry, Result, ensure};
use demitasse_tensor::sharing::version;
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::linalg::matmul::{as_matrix, flattened, weight_matrix};
use crate::support::axes::resolve_axis;
use crate::support::packed::Packed;
use crate::support::roles::DeclareRoles;

/// The arguments of `FC` and `FCTransposed`.
#[derive(Arguments)]
pub struct FullyConnected {
    /// The input's dimensions from this one on make a row.
    #[default(1)]
    pub axis: i64,
    /// The weights' dimensions from this one on make a row.
    #[default(1)]
    pub axis_w: i64,
    #[state]
    packed: Packed<PackedMatrix>,
}

/// The operator `FCTransposed`, whose arguments are those of `FC`.
#[derive(Arguments)]
pub struct FCTransposed {}

/// A fully connected layer as the product of `[rows, depth]` and `[depth, columns]`.
#[allow(missing_docs)]
pub struct FullyConnectedGeometry {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The shape of the result.
    pub output: Dims,
    transposed: bool,
}

impl FullyConnectedGeometry {
    /// The weights as the right side of the product.
    pub fn weights<'a>(&self, values: &'a [f32]) -> Matrix<'a> {
        if self.transposed {
            Matrix::new(values, self.depth, self.columns)
        } else {
            Matrix::new(values, self.columns, self.depth).transposed()
        }
    }
}

impl FullyConnected {
    /// Checks the shapes against each other. `transposed` is for `FCTransposed`, whose weights are `[depth, columns]`.
    pub fn geometry(&self, input: &[usize], weights: &[usize], transposed: bool) -> Result<FullyConnectedGeometry> {
        let (sizes, output) = self.sizes(input.dims(), weights.dims(), transposed)?;
        let [rows, depth, columns] = sizes.map(|size| size.known().unwrap_or(0));
        Ok(FullyConnectedGeometry { rows, depth, columns, output, transposed })
    }

    #[inline]
    fn sizes(&self, input: &[Dim], weights: &[Dim], transposed: bool) -> Result<([Dim; 3], Dims)> {
        let [rows, depth] = as_matrix(input, self.axis, false)?;
        let [columns, wanted] = as_matrix(weights, self.axis_w, transposed)?;
        ensure!(
            depth.may_equal(wanted),
            "the input {input:?} has rows of {depth} values, but the weights {weights:?} need {wanted}"
        );
        let mut output = Dims::from_slice(&input[..resolve_axis(self.axis, input.len())?]);
        output.push(columns);
        Ok(([rows, depth, columns], output))
    }

    fn run(&self, call: &Call<'_>, transposed: bool) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let bias = call.input::<f32>(2)?;
        let geometry = self.geometry(x.shape, weights.shape, transposed)?;
        let FullyConnectedGeometry { rows, depth, columns, .. } = geometry;
        call.expect_shape(2, [columns])?;
        let left = Matrix::new(&x, rows, depth);
        let right = geometry.weights(&weights);
        let y = call.output(0, &geometry.output)?;
        let epilogue = Epilogue::with_bias(Some(&bias));
        if packing_pays(rows, depth, columns) && version(call.tensor(1)?).is_some() {
            let fits = |packed: &PackedMatrix| packed.shape() == [depth, columns];
            let packed =
                self.packed.get(call.tensor(1)?, fits, |packed| packed.repack(right), || PackedMatrix::new(right));
            matmul_packed(left, &packed, y, columns, &epilogue);
        } else {
            matmul(left, right, y, columns, &epilogue);
        }
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>, transposed: bool) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let dy = call.input::<f32>(2)?;
        let geometry = self.geometry(x.shape, weights.shape, transposed)?;
        let FullyConnectedGeometry { rows, depth, columns, .. } = geometry;
        if dy.shape.volume() != geometry.output.volume() {
            call.expect_shape(2, &geometry.output)?;
        }
        let input = Matrix::new(&x, rows, depth);
        let gradient = Matrix::new(&dy, rows, columns);
        let plain = Epilogue::default();
        let (left, right, stride) = if transposed { (input, gradient, columns) } else { (gradient, input, depth) };
        matmul(left.transposed(), right, call.output(0, weights.shape)?, stride, &plain);
        Channels::new(rows, columns, 1, Order::ChannelsLast).sums(&dy, call.output(1, [columns])?);
        if let Some(dx) = call.optional_output(2, x.shape)? {
            matmul(gradient, geometry.weights(&weights).transposed(), dx, depth, &plain);
        }
        Ok(())
    }

    fn backward_on_device(&self, form: &Form<'_>, transposed: bool) -> Result<()> {
        let ([rows, _, columns], _) = self.sizes(form.dims(0)?, form.dims(1)?, transposed)?;
        let x = flattened(form, 0, self.axis)?;
        let weights = flattened(form, 1, self.axis_w)?;
        let is_matrix = |input: usize| form.dims(input).is_ok_and(|dims| dims.len() == 2);
        let mut dy = form.input(2);
        if form.dims(2)? != [rows, columns] {
            dy = dy.reshape_to(form.integers([form.size(rows)? as i64, form.size(columns)? as i64]));
        }
        let factors = if transposed { [x, dy] } else { [dy, x] };
        let dweights = form.node("Gemm", factors).with("transA", true);
        let dx = dy.combine("Gemm", weights).with("transB", transposed);
        form.set(0, if is_matrix(1) && self.axis_w == 1 { dweights } else { dweights.shaped_as(1)? })?;
        form.set(1, dy.combine("ReduceSum", form.integers([0])).with("keepdims", false))?;
        form.set(2, if is_matrix(0) && self.axis == 1 { dx } else { dx.shaped_as(0)? })
    }

    /// One call, where the rows lie along the last axis.
    fn on_device(&self, form: &Form<'_>, transposed: bool) -> Result<()> {
        let rank = form.dims(0)?.len();
        ensure!(resolve_axis(self.axis, rank)? + 1 == rank, "the rows have several axes");
        let weights = flattened(form, 1, self.axis_w)?;
        let weights = if transposed { weights.transpose(&[1, 0]) } else { weights };
        form.set(0, form.node("Linear", [form.input(0), weights, form.input(2)]))
    }

    /// The rows that weights of this shape take, if the layer is a plain `FC` on a matrix.
    fn expected_input(&self, weights: &[Dim], transposed: bool) -> Option<Fact> {
        let is_plain = !transposed && (self.axis, self.axis_w) == (1, 1) && weights.len() >= 2;
        is_plain.then(|| Fact::new(DType::F32, [Dim::UNKNOWN, weights[1..].volume()]))
    }

    fn infer(&self, facts: &Inference<'_>, transposed: bool) -> Result<([Dim; 3], Dims)> {
        self.sizes(facts.dims(0)?, facts.dims(1)?, transposed)
    }

    fn onnx(&self, form: &Form<'_>, transposed: bool) -> Result<()> {
        let weights = flattened(form, 1, self.axis_w)?;
        let rank = form.dims(0)?.len();
        let axis = resolve_axis(self.axis, rank)?;
        if axis > 1 && axis + 1 == rank {
            let weights = if transposed { weights } else { weights.transpose(&[1, 0]) };
            return form.set(0, form.input(0).combine("MatMul", weights).combine("Add", form.input(2)));
        }
        let y = form.node("Gemm", [flattened(form, 0, self.axis)?, weights, form.input(2)]).with("transB", !transposed);
        let shape = || form.input(0).sizes(0..axis).combine("Concat", y.sizes(1..2)).with("axis", 0);
        form.set(0, if axis == 1 { y } else { y.reshape_to(shape()) })
    }
}

pub(super) fn register(ops: &Registry) {
    let layers = [
        ("FC", "`X * Wᵀ + b`, with `X` and `W` seen as matrices.", false),
        ("FCTransposed", "`X * W + b`, with `X` and `W` seen as matrices.", true),
    ];
    for (name, doc, transposed) in layers {
        let weights = move |columns: usize, depth: usize| if transposed { [depth, columns] } else { [columns, depth] };
        ops.declare_as::<FullyConnected>(name, doc)
            .inputs("X, W, b")
            .run(move |op, call| op.run(call, transposed))
            .shape(move |op, facts| facts.set(0, facts.dtype(0)?, op.infer(facts, transposed)?.1))
            .flops(move |op, facts| {
                let ([rows, depth, columns], _) = op.infer(facts, transposed)?;
                Ok(rows * columns * (depth + depth + Dim::ONE))
            })
            .gradient_operator(&[In(0), In(1), OutGrad(0)], &[InGrad(1), InGrad(2), InGrad(0)])
            .onnx(move |op, form| op.onnx(form, transposed))
            .device(move |op, form| op.on_device(form, transposed))
            .linear(move |op, weights| weight_matrix(weights, op.axis_w, !transposed))
            .weights(&[1, 2])
            .expects(move |op, weights| op.expected_input(weights?, transposed))
            .example(move |e| e.floats(&[5, 3, 4]).floats(&weights(5, 12)).floats(&[5]))
            .example(move |e| e.floats(&[2, 2, 3]).floats(&weights(4, 3)).floats(&[4]).with("axis", -1))
            .example(|e| e.floats(&[2, 1, 2, 2]).floats(&[2, 2, 4]).floats(&[4]).with("axis", 2).with("axis_w", 2))
            .example(move |e| e.floats(&[0, 3]).floats(&weights(2, 3)).floats(&[2]));
        ops.declare_as::<FullyConnected>(
            format!("{name}Gradient"),
            "The gradients of the weights, the bias and the input.",
        )
        .inputs("X, W, dY")
        .outputs("dW, db, dX?")
        .run(move |op, call| op.run_backward(call, transposed))
        .device(move |op, form| op.backward_on_device(form, transposed))
        .shape(move |op, facts| {
            facts.set_like(0, 1)?;
            facts.set_like(2, 0)?;
            facts.set(1, facts.dtype(1)?, [op.infer(facts, transposed)?.0[2]])
        })
        .flops(move |op, facts| {
            let [rows, depth, columns] = op.infer(facts, transposed)?.0;
            Ok(rows * columns * (Dim::from(2 * (facts.output_count() - 1)) * depth + Dim::ONE))
        });
    }
}
