//! The discrete Fourier transform, as ONNX defines it. The last axis holds a real value, or a real and an imaginary part.

use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::{Arguments, Call, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Tensor, element_count};
use num_complex::Complex;
use parking_lot::Mutex;
use rustfft::{FftDirection, FftPlannerScalar};

use crate::support::axes::{around, resolve_axis};
use crate::support::imported::{declare_onnx, given_inputs, is_given};
use crate::support::inputs::single_integer;
use crate::support::wide::{widened, write_narrowed};

const LENGTH: usize = 1;
const AXIS: usize = 2;

type Plan = std::sync::Arc<dyn rustfft::Fft<f64>>;

#[derive(Arguments)]
struct Dft {
    #[default(false)]
    inverse: bool,
    /// Whether the signal is real, and the spectrum only the half that does not mirror the other.
    #[default(false)]
    onesided: bool,
    /// The plan for the last length.
    #[state]
    plan: Mutex<Option<Plan>>,
}

fn signal_axis(axis: &[i64], rank: usize) -> Result<usize> {
    let axis = resolve_axis(single_integer(axis, "the axis")?, rank)?;
    ensure!(axis + 1 < rank, "the last axis holds the parts of complex numbers, and cannot be transformed");
    Ok(axis)
}

fn given_length(length: &[i64]) -> Result<Dim> {
    match usize::try_from(single_integer(length, "the length")?) {
        Ok(length @ 1..=0x4000_0000) => Ok(length.into()),
        _ => fail!("the length is {length:?}, but must be from 1 to 2^30"),
    }
}

impl Dft {
    fn gives_real_values(&self) -> bool {
        self.onesided && self.inverse
    }

    /// The length of the transform when none is given, for an axis of this size.
    fn usual_length(&self, size: Dim) -> Dim {
        if self.gives_real_values() { size.map(|size| Some(2 * size.saturating_sub(1))) } else { size }
    }

    fn output_dims(&self, input: &[Dim], axis: usize, length: Dim) -> Result<Dims> {
        let last = input.len() - 1;
        let (is_allowed, wanted) = match (self.onesided, self.inverse) {
            (false, _) => (input[last].may_equal(1) || input[last].may_equal(2), "1 or 2"),
            (true, false) => (input[last].may_equal(1), "1"),
            (true, true) => (input[last].may_equal(2), "2"),
        };
        ensure!(is_allowed, "the input has the shape {input:?}, but its last size must be {wanted}");
        ensure!(length != Dim::from(0), "the input has the shape {input:?}, which gives a transform of length 0");
        let mut dims = Dims::from(input);
        dims[axis] = if self.onesided && !self.inverse { length.offset_and_divide(2, 2) } else { length };
        dims[last] = if self.gives_real_values() { 1 } else { 2 }.into();
        Ok(dims)
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let input = facts.dims(0)?;
        facts.set(0, facts.dtype(0)?, Dims::from_elem(Dim::UNKNOWN, input.len()))?;
        let axis = signal_axis(&facts.integers(AXIS)?, input.len())?;
        let length = match facts.integers(LENGTH) {
            Ok(length) if length.is_empty() => self.usual_length(input[axis]),
            Ok(length) => given_length(&length)?,
            Err(_) => Dim::UNKNOWN,
        };
        facts.set(0, facts.dtype(0)?, self.output_dims(input, axis, length)?)
    }

    fn plan(&self, length: usize) -> Plan {
        let direction = if self.inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let mut last = self.plan.lock();
        last.take_if(|plan| plan.len() != length);
        last.get_or_insert_with(|| FftPlannerScalar::new().plan_fft(length, direction)).clone()
    }

    /// All types are transformed in float64, which keeps a long transform's small values exact to float32.
    fn run(&self, call: &Call<'_>) -> Result<()> {
        ensure!(call.dtype(0)?.is_float(), "the input is {}, but floats are wanted", call.describe(0));
        let shape = call.shape(0)?;
        let axis = signal_axis(&call.integers(AXIS)?, shape.len())?;
        let length = if is_given(call, LENGTH) {
            given_length(&call.integers(LENGTH)?)?
        } else {
            self.usual_length(shape[axis].into())
        };
        let dims = self.output_dims(shape.dims(), axis, length)?;
        let length = length.known().unwrap_or_default();
        let input_parts = shape[shape.len() - 1];
        let (outer, size, inner) = around(&shape[..shape.len() - 1], axis);
        if element_count(DType::F64, &[outer, inner, length, 2])? == 0 {
            return call.output_tensor(0, call.dtype(0)?, dims).map(drop);
        }

        let input = widened::<f64>(call, 0)?;
        let input = input.as_slice::<f64>()?;
        let mut signals = Tensor::zeros(DType::F64, &[outer, inner, length, 2])?;
        let signals: &mut [Complex<f64>] = bytemuck::cast_slice_mut(signals.as_mut_slice::<f64>()?);
        let plan = self.plan(length);
        let read = size.min(if self.gives_real_values() { length / 2 + 1 } else { length });
        parallel_chunks_mut(signals, length, 64 * length, |rows, signals| {
            for (row, signal) in rows.zip(signals.chunks_mut(length)) {
                for index in 0..read {
                    let parts = &input[((row / inner * size + index) * inner + row % inner) * input_parts..];
                    signal[index] = Complex::new(parts[0], if input_parts == 2 { parts[1] } else { 0.0 });
                    if self.gives_real_values() && index > 0 {
                        signal[length - index] = signal[index].conj();
                    }
                }
            }
            plan.process(signals);
        });

        let kept = dims[axis].known().unwrap_or_default();
        let output_parts = if self.gives_real_values() { 1 } else { 2 };
        let scale = if self.inverse { 1.0 / length as f64 } else { 1.0 };
        write_narrowed(call, 0, call.dtype(0)?, &dims, |output: &mut [f64]| {
            for (position, parts) in output.chunks_mut(output_parts).enumerate() {
                let row = position / (kept * inner) * inner + position % inner;
                let value = signals[row * length + position / inner % kept] * scale;
                parts.copy_from_slice(&[value.re, value.im][..output_parts]);
            }
            Ok(())
        })
    }
}

pub(super) fn register(ops: &Registry) {
    let along = |example: demitasse_runtime::Example, axis: i64| example.values::<i64>(&[0], &[]).values(&[], &[axis]);
    declare_onnx::<Dft>(ops, "DFT", "X, length, axis")
        .shape(Dft::infer)
        .run(Dft::run)
        .onnx(|op, form| {
            let axis = signal_axis(&form.integer_values(AXIS)?, form.dims(0)?.len())?;
            let transformed = form.node("DFT", given_inputs(form).into_iter().take(AXIS)).with("axis", axis);
            form.set(0, transformed.with("inverse", op.inverse).with("onesided", op.onesided))
        })
        .example(move |e| along(e.floats(&[2, 4, 3, 2]).cast(DType::F64), 1))
        .example(move |e| along(e.floats(&[2, 8, 2]).cast(DType::F64), -2).with("inverse", true))
        .example(|e| e.floats(&[2, 6, 1]).values(&[], &[8i64]).values(&[], &[1i64]).with("onesided", true));
}
