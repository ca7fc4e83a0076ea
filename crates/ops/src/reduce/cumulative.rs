//! Running sums and products along an axis.

use demitasse_runtime::onnx::Form;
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
        if call.dtype(0)?.is_float() { self.scan(call, start as f64, floats) } else { self.scan(call, start, integers) }
    }

    fn scan<T: Number>(&self, call: &Call<'_>, start: T, combine: fn(T, T) -> T) -> Result<()> {
        let x = widened::<T>(call, 0)?;
        let axis = resolve_axis(single_integer(&call.integers(1)?, "the axis")?, x.rank())?;
        let (_, size, inner) = around(x.shape(), axis);
        let block_length = (size * inner).max(1);
        write_narrowed(call, 0, call.dtype(0)?, x.shape(), |y| {
            for (x, y) in x.as_slice::<T>()?.chunks(block_length).zip(y.chunks_mut(block_length)) {
                for offset in 0..inner {
                    let mut total = start;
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

    fn onnx(&self, form: &Form<'_>, kind: &str) -> Result<()> {
        form.set(0, form.node(kind, form.inputs()).with("exclusive", self.exclusive).with("reverse", self.reverse))
    }
}

/// `log(exp(a) + exp(b))`, without overflow.
fn log_add_exp(a: f64, b: f64) -> f64 {
    // Two infinities of one sign have no difference.
    let gap = if a == b { 0.0 } else { (a - b).abs() };
    a.max(b) + (-gap).exp().ln_1p()
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<Cumulative>(ops, "CumProd", "X, axis")
        .shape_like(&[0])
        .run(|op, call| op.run(call, 1, f64::times, i64::times))
        .onnx_since(26, |op, form| op.onnx(form, "CumProd"))
        .example(|example| example.floats(&[2, 3]).values(&[], &[1i64]));

    declare_onnx::<()>(ops, "LogCumSumExp", "X, axis")
        .shape_like(&[0])
        .run(|(), call| Cumulative { exclusive: false, reverse: false }.scan(call, f64::NEG_INFINITY, log_add_exp))
        .onnx_since(29, |(), form| {
            form.set(
                0,
                form.input(0).apply("LogCumSumExp").with("axis", single_integer(&form.integer_values(1)?, "the axis")?),
            )
        })
        .example(|example| example.floats(&[2, 3]).values(&[], &[1i64]));

    declare_onnx::<Cumulative>(ops, "CumSum", "X, axis")
        .shape_like(&[0])
        .run(|op, call| op.run(call, 0, f64::plus, i64::plus))
        .onnx(|op, form| op.onnx(form, "CumSum"))
        .example(|example| example.floats(&[2, 3]).values(&[], &[1i64]).with("exclusive", true).with("reverse", true));
}
