//! Encodings of positions in a sequence.

use demitasse_runtime::{Arguments, Registry};
use demitasse_tensor::{DType, Dim, Dims, Tensor, collect_vec};

#[derive(Arguments)]
struct SinusoidPositionEncoding {
    #[default(100)]
    embedding_size: usize,
    #[default(10000.0)]
    alpha: f32,
    #[default(1.0)]
    amplitude: f32,
}

impl SinusoidPositionEncoding {
    fn dims(&self, positions: &[Dim]) -> Dims {
        positions.iter().copied().chain([self.embedding_size.into()]).collect()
    }

    /// The frequency and the phase of each feature's wave.
    fn waves(&self) -> impl ExactSizeIterator<Item = (f64, f64)> {
        (0..self.embedding_size).map(|feature| {
            let frequency = f64::from(self.alpha).powf(-(feature as f64) / self.embedding_size as f64);
            (frequency, (feature % 2) as f64 * std::f64::consts::FRAC_PI_2)
        })
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<SinusoidPositionEncoding>(
        "For each position, sines and cosines in turn, with wavelengths from 1 to `alpha`.",
    )
    .inputs("positions")
    .run(|op, call| {
        let positions = call.integers(0)?;
        let y = call.output::<f32>(0, op.dims(call.dims(0)?))?;
        let waves = collect_vec(op.waves().take(y.len()))?;
        let angles =
            positions.iter().flat_map(|&at| waves.iter().map(move |(frequency, phase)| at as f64 * frequency + phase));
        y.iter_mut().zip(angles).for_each(|(y, angle)| *y = op.amplitude * angle.sin() as f32);
        Ok(())
    })
    .shape(|op, facts| facts.set(0, DType::F32, op.dims(facts.dims(0)?)))
    .onnx(|op, form| {
        let (frequencies, phases): (Vec<_>, Vec<_>) = collect_vec(op.waves())?.into_iter().unzip();
        let [frequencies, phases] = [frequencies, phases].map(|values| form.constant(Tensor::vector(&values)));
        let positions = form.input(0).cast(DType::F64).combine("Unsqueeze", form.integers([-1]));
        let waves = positions.combine("Mul", frequencies).combine("Add", phases).apply("Sin").cast(DType::F32);
        form.set(0, waves.combine("Mul", form.constant(Tensor::scalar(op.amplitude))))
    })
    .example(|e| e.values(&[2, 2], &[1, 1, 5, 9]).with("embedding_size", 5).with("amplitude", 2.0));
}
