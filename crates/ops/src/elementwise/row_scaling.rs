//! Scaling each row of a batch by a value of its own.

use demitasse_runtime::Port::{In, InGrad, Named, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Call, Registry, Result};
use demitasse_tensor::DType;

use crate::support::axes::column_shape;
use crate::support::inputs::{expect_count, rows_and_width};

/// Multiplies each row of the first input by `factor` of its value in the second.
fn scale_rows(call: &Call<'_>, factor: fn(f32) -> f32) -> Result<()> {
    let (rows, width) = rows_and_width(call, 0)?;
    expect_count(call, 1, rows)?;
    let values = call.tensor(1)?.cast(DType::F32)?;
    for (row, &value) in call.update::<f32>(0, 0)?.chunks_mut(width.max(1)).zip(values.as_slice()?) {
        let factor = factor(value);
        row.iter_mut().for_each(|x| *x *= factor);
    }
    Ok(())
}

/// The second input, in the shape that gives one value to each row of the first.
fn per_row<'f, 'a>(form: &'f Form<'a>) -> Result<Wire<'f, 'a>> {
    Ok(form.input(1).cast(DType::F32).reshape(column_shape(form.dims(0)?.len())))
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("RowMul", "Multiplies each row by its weight.")
        .inputs("X, weights")
        .updates(&[(0, 0)])
        .run(|(), call| scale_rows(call, |weight| weight))
        .shape_like(&[0])
        .gradient(|gradient| {
            let products = format!("{}_grad_products", gradient.name(In(1))?);
            gradient.add("Mul", &[OutGrad(0), In(0)], &[Named(&products)])?;
            gradient.add("ReduceTailSum", &[Named(&products)], &[InGrad(1)])?;
            gradient.add("RowMul", &[OutGrad(0), In(1)], &[InGrad(0)]).map(drop)
        })
        .onnx(|(), form| form.set(0, form.input(0).combine("Mul", per_row(form)?)))
        .example(|e| e.floats(&[2, 3, 2]).floats(&[2]));

    ops.declare_as::<()>("SquareRootDivide", "Divides each row by the square root of its value, unless that is zero.")
        .inputs("X, values")
        .updates(&[(0, 0)])
        .run(|(), call| scale_rows(call, |value| if value == 0.0 { 1.0 } else { value.sqrt().recip() }))
        .shape_like(&[0])
        .gradient(|gradient| gradient.add("SquareRootDivide", &[OutGrad(0), In(1)], &[InGrad(0)]).map(drop))
        .onnx(|(), form| {
            let values = per_row(form)?;
            let divisor =
                form.node("Where", [values.combine("Equal", form.scalar(0)?), form.scalar(1)?, values.apply("Sqrt")]);
            form.set(0, form.input(0).combine("Div", divisor))
        })
        .example(|e| e.floats(&[3, 2]).values(&[3], &[4, 0, 3]));
}
