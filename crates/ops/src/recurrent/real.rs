//! The arithmetic of a recurrent layer in each type: the tuned kernels for float32, and plain loops for float64.

use demitasse_kernels::{Epilogue, Matrix, PackedMatrix, Residual, math, matmul_packed};
use demitasse_tensor::Number;
use num_traits::Float;

/// Rows of values that start `stride` values apart.
pub(super) struct Rows<S> {
    pub values: S,
    pub stride: usize,
}

pub(super) trait Real: Number + Float {
    /// A matrix of weights, in the form that [`Self::project`] reads.
    type Weights: Send + Sync;

    /// Prepares `[outputs, depth]` weights, which `values` starts with.
    fn pack(values: &[Self], outputs: usize, depth: usize) -> Self::Weights;

    /// Writes, for each of the `count` rows of `input`, its products with the weights plus the bias and its addend.
    fn project(
        input: &[Self],
        count: usize,
        weights: &Self::Weights,
        bias: Option<&[Self]>,
        addend: Option<Rows<&[Self]>>,
        output: Rows<&mut [Self]>,
    );

    fn sigmoid_in_place(values: &mut [Self]);

    fn tanh_in_place(values: &mut [Self]);
}

impl Real for f32 {
    type Weights = PackedMatrix;

    fn pack(values: &[f32], outputs: usize, depth: usize) -> PackedMatrix {
        PackedMatrix::new(Matrix::new(values, outputs, depth).transposed())
    }

    fn project(
        input: &[f32],
        count: usize,
        weights: &PackedMatrix,
        bias: Option<&[f32]>,
        addend: Option<Rows<&[f32]>>,
        output: Rows<&mut [f32]>,
    ) {
        let residual =
            addend.map_or(Residual::None, |Rows { values, stride }| Residual::Values { data: values, stride });
        let epilogue = Epilogue { residual, ..Epilogue::with_bias(bias) };
        matmul_packed(Matrix::new(input, count, weights.shape()[0]), weights, output.values, output.stride, &epilogue);
    }

    fn sigmoid_in_place(values: &mut [f32]) {
        math::sigmoid_in_place(values);
    }

    fn tanh_in_place(values: &mut [f32]) {
        math::tanh_in_place(values);
    }
}

impl Real for f64 {
    /// The weights of each output.
    type Weights = Vec<Vec<f64>>;

    fn pack(values: &[f64], outputs: usize, depth: usize) -> Self::Weights {
        (0..outputs).map(|output| values[output * depth..][..depth].to_vec()).collect()
    }

    fn project(
        input: &[f64],
        count: usize,
        weights: &Self::Weights,
        bias: Option<&[f64]>,
        addend: Option<Rows<&[f64]>>,
        output: Rows<&mut [f64]>,
    ) {
        for row in 0..count {
            for (column, weights) in weights.iter().enumerate() {
                let mut sum: f64 =
                    weights.iter().zip(&input[row * weights.len()..]).map(|(weight, x)| weight * x).sum();
                sum += bias.map_or(0.0, |bias| bias[column]);
                sum += addend.as_ref().map_or(0.0, |addend| addend.values[row * addend.stride + column]);
                output.values[row * output.stride + column] = sum;
            }
        }
    }

    fn sigmoid_in_place(values: &mut [f64]) {
        values.iter_mut().for_each(|x| *x = 1.0 / (1.0 + (-*x).exp()));
    }

    fn tanh_in_place(values: &mut [f64]) {
        values.iter_mut().for_each(|x| *x = x.tanh());
    }
}
