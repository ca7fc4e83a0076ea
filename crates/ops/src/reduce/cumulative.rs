//! Running sums and products along an axis.

use demitasse_runtime::{Arguments, Call, Registry, Result};
use demitasse_tensor::Number;

use crate::support::axes::{around, resolve_axis};
use crate::support::imported::declare_onnx;
use crate::support::inputs::single_integer;
use crate::support::wide::{widened, write_narrowed};

#[derive(Arguments)]
struct Cumulative {
    /// Whether each total leaves out the value at its own position.
    #[default(false)]
    exclusive: bool,
    #[default(false)]
    reverse: bool,
}

impl Cumulative {
    /// Totals are kept in 64 bits, so that the rounding errors of a long axis do not add up.
    fn run(
        &self,
        call: &Call<'_>,
        start: i64,
        floats: fn(f64, f64) -> f64,
        integers: fn(i64, i64) -> i64,
    ) -> Result<()> {
        if call.dtype(0)?.is_float() { self.scan(call, start, floats) } else { self.scan(call, start, integers) }
    }

    fn scan<T: Number>(&self, call: &Call<'_>, start: i64, combine: fn(T, T) -> T) -> Result<()> {
        let x = widened::<T>(call, 0)?;
        let axis = resolve_axis(single_integer(&call.integers(1)?, "the axis")?, x.rank())?;
        let (_, size, inner) = around(x.shape(), axis);
        let block_length = (size * inner).max(1);
        write_narrowed(call, 0, call.dtype(0)?, x.shape(), |y| {
            for (x, y) in x.as_slice::<T>()?.chunks(block_length).zip(y.chunks_mut(block_length)) {
                for offset in 0..inner {
                    let mut total = T::from_i64(start);
                    for step in 0..size {
                        let at = offset + inner * if self.reverse { size - 1 - step } else { step };
                        let next = combine(total, x[at]);
                        y[at] = if self.exclusive { total } else { next };
                        total = next;
                    }
                }
            }
            Ok(())
        })
    }
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<Cumulative>(ops, "CumProd", "X, axis")
        .shape_like(&[0])
        .run(|op, call| op.run(call, 1, f64::times, i64::times))
        .example(|example| example.floats(&[2, 3]).values(&[], &[1i64]));

    declare_onnx::<Cumulative>(ops, "CumSum", "X, axis")
        .shape_like(&[0])
        .run(|op, call| op.run(call, 0, f64::plus, i64::plus))
        .onnx(|op, form| {
            form.set(0, form.node("CumSum", form.inputs()).with("exclusive", op.exclusive).with("reverse", op.reverse))
        })
        .example(|example| example.floats(&[2, 3]).values(&[], &[1i64]).with("exclusive", true).with("reverse", true));
}
