//! `InferenceLSTM`: a whole `torch.nn.LSTM`, as PyTorch exported it to Caffe2.

use demitasse_kernels::{Epilogue, Matrix, PackedMatrix, matmul};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{Dim, Dims};

use super::layer::{Activation, Batch, Cell, GateOrder, Layer};

#[derive(Arguments)]
struct InferenceLSTM {
    #[default(1)]
    num_layers: usize,
    #[default(false)]
    bidirectional: bool,
    #[default(true)]
    has_biases: bool,
    #[default(false)]
    batch_first: bool,
}

impl InferenceLSTM {
    fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }

    fn output_dims(&self, x: &[Dim], hidden: &[Dim]) -> Result<Dims> {
        match (x, hidden) {
            (&[first, second, _], &[_, _, size]) => Ok([first, second, size * self.directions().into()][..].into()),
            _ => fail!("the input is {x:?} and the state {hidden:?}, but both must have three dimensions"),
        }
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let y = call.output::<f32>(0, self.output_dims(call.dims(0)?, call.dims(1)?)?)?;
        let x = call.input::<f32>(0)?;
        let size = call.shape(1)?[2];
        let directions = self.directions();
        let (steps, batch) = if self.batch_first { (x.shape[1], x.shape[0]) } else { (x.shape[0], x.shape[1]) };
        let cells = self.num_layers.saturating_mul(directions);
        let each = if self.has_biases { 4 } else { 2 };
        (1..3).try_for_each(|input| call.expect_shape(input, [cells, batch, size]))?;
        let found = call.input_count() - 3;
        ensure!(cells > 0 && found == cells * each, "it has {found} parameters, but {cells} cells take {each} each");
        let hidden = call.update::<f32>(1, 1)?;
        let cell = call.update::<f32>(2, 2)?;

        let (rows, gates, stride) = (steps * batch, 4 * size, directions * size);
        let mut input = x.to_vec();
        let mut depth = x.shape[2];
        let mut projected = vec![0.0; rows * gates];
        let sequences = Batch { steps, sequences: batch, is_batch_first: self.batch_first, lengths: None };
        for index in 0..cells {
            let first = 3 + index * each;
            let direction = index % directions;
            if index > 0 && direction == 0 {
                input = y.to_vec();
                depth = stride;
            }
            let wanted: [&[usize]; 4] = [&[gates, depth], &[gates, size], &[gates], &[gates]];
            (0..each).try_for_each(|part| call.expect_shape(first + part, wanted[part]))?;
            let part =
                |part: usize| (part < each).then(|| call.input::<f32>(first + part).map(|view| view.data)).transpose();
            let weights = Matrix::new(call.input(first)?.data, gates, depth).transposed();
            matmul(Matrix::new(&input, rows, depth), weights, &mut projected, gates, &Epilogue::with_bias(part(2)?));
            let weights = PackedMatrix::new(Matrix::new(call.input(first + 1)?.data, gates, size).transposed());
            let [hidden, cell] =
                [&mut *hidden, &mut *cell].map(|state| &mut state[index * batch * size..][..batch * size]);
            let layer = Layer {
                cell: Cell::Lstm { order: GateOrder::Torch, peepholes: None, couples_gates: false },
                size,
                weights: &weights,
                bias: part(3)?,
                activations: &[Activation::Sigmoid, Activation::Tanh, Activation::Tanh],
                clip: None,
                is_reversed: direction == 1,
            };
            let emit = |row: usize, state: &[f32]| y[row * stride + direction * size..][..size].copy_from_slice(state);
            layer.run(sequences, &projected, hidden, Some(cell), emit);
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<InferenceLSTM>("A stack of LSTM layers, with the parameters of `torch.nn.LSTM` in its order.")
        .inputs("X, hidden, cell, parameters...")
        .outputs("Y, hidden, cell")
        .run(InferenceLSTM::run)
        .shape(|op, facts| {
            (1..3).try_for_each(|state| facts.set_like(state, state))?;
            facts.set(0, facts.dtype(0)?, op.output_dims(facts.dims(0)?, facts.dims(1)?)?)
        })
        .no_gradient()
        .example(|e| {
            let states = e.floats(&[3, 2, 5]).floats(&[1, 2, 2]).floats(&[1, 2, 2]);
            states.floats(&[8, 5]).floats(&[8, 2]).floats(&[8]).floats(&[8])
        });
}
