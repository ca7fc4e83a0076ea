//! Writing to some elements or rows of a tensor, by index.

use demitasse_runtime::Port::{In, InGrad, Named, OutGrad};
use demitasse_runtime::device::PUT_ROWS;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Number, by_size, contiguous_strides};

use crate::optimizer::device::{Rows, scalar};
use crate::optimizer::update::Update;
use crate::support::axes::{column_shape, resolve_axis};
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, expect_dtype, matrix};

/// `add` adds one input of slices, times its weight, to the table.
fn weighted_sum<T: Number>(call: &Call<'_>, add: impl Fn(Update<'_>, &mut [T], &[T], f32)) -> Result<()> {
    ensure!(call.input_count() % 2 == 1, "it has {} inputs, but each of the slices needs a weight", call.input_count());
    let (update, own_weight) = (Update::new(call, 0, Some(2), 3)?, f64::from(call.scalar::<f32>(1)?));
    let table = call.update::<T>(0, 0)?;
    if own_weight != 1.0 {
        update
            .spans()
            .flat_map(|(_, row, _)| row)
            .for_each(|at| table[at] = T::from_f64(table[at].to_f64() * own_weight));
    }
    for input in (3..call.input_count()).step_by(2) {
        expect_count(call, input, call.tensor(3)?.len())?;
        add(update, table, &call.input(input)?, call.scalar(input + 1)?);
    }
    Ok(())
}

fn add_singles(update: Update<'_>, table: &mut [f32], slices: &[f32], weight: f32) {
    update.by_elements([table], slices, move |[value], added| [value + weight * added]);
}

fn add_doubles(update: Update<'_>, table: &mut [f64], slices: &[f64], weight: f32) {
    update
        .spans()
        .flat_map(|(_, row, part)| row.zip(part))
        .for_each(|(at, from)| table[at] += f64::from(weight) * slices[from]);
}

fn assign(call: &Call<'_>) -> Result<()> {
    let (update, slices, dtype) = (Update::new(call, 0, Some(1), 2)?, call.tensor(2)?, call.dtype(0)?);
    expect_dtype(call, 2, dtype)?;
    let table = call.update_tensor(0, 0)?;
    by_size!(dtype, T => {
        let (table, slices) = (table.bits_mut::<T>()?, slices.bits::<T>()?);
        update.spans().for_each(|(_, row, part)| table[row].clone_from_slice(&slices[part]));
    });
    Ok(())
}

#[derive(Arguments)]
struct Scatter {
    #[default(1)]
    axis: i64,
}

impl Scatter {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (shape, region, updates) = (call.shape(0)?, call.shape(1)?, call.tensor(2)?);
        let axis = resolve_axis(self.axis, shape.len())?;
        let fits = region.len() == shape.len()
            && updates.rank() == shape.len()
            && (0..shape.len()).all(|at| region[at] <= updates.shape()[at] && (at == axis || region[at] <= shape[at]));
        ensure!(fits, "the indices {region:?} reach outside the data {shape:?} or the updates {:?}", updates.shape());
        expect_dtype(call, 2, call.dtype(0)?)?;
        let (indices, strides) =
            (Indices::below(call, 1, shape[axis])?, [contiguous_strides(shape), updates.strides()]);
        let moves = indices.iter().enumerate().map(|(mut rest, index)| {
            let (mut to, mut from) = (0, 0);
            for at in (0..shape.len()).rev() {
                to += strides[0][at] as usize * if at == axis { index } else { rest % region[at] };
                from += strides[1][at] as usize * (rest % region[at]);
                rest /= region[at];
            }
            (to, from)
        });
        let y = call.update_tensor(0, 0)?;
        by_size!(y.dtype(), T => {
            let (y, updates) = (y.bits_mut::<T>()?, updates.bits::<T>()?);
            moves.for_each(|(to, from)| y[to].clone_from(&updates[from]));
        });
        Ok(())
    }
}

fn copy_row(call: &Call<'_>) -> Result<()> {
    let ([rows, width], row) = (matrix(call, 0)?, call.tensor(2)?);
    ensure!(row.shape() == [width], "the width of input tensor should match lengths of row: {width} and {row}");
    expect_dtype(call, 2, call.dtype(0)?)?;
    let (indices, table) = (Indices::below(call, 1, rows)?, call.update_tensor(0, 0)?);
    by_size!(row.dtype(), T => {
        let (table, row) = (table.bits_mut::<T>()?, row.bits::<T>()?);
        indices.iter().for_each(|index| table[index * width..][..width].clone_from_slice(row));
    });
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Scatter>("Writes each update at its own position, but along `axis` at its index.")
        .inputs("data, indices, updates")
        .updates(&[(0, 0)])
        .run(Scatter::run)
        .shape_like(&[0])
        .no_gradient()
        .onnx(|op, form| form.set(0, form.node("ScatterElements", form.inputs()).with("axis", op.axis)))
        .example(|example| example.floats(&[3, 4]).values(&[2, 2], &[3, 0, 1, 2]).floats(&[2, 2]));

    ops.declare_as::<()>("CopyRowsToTensor", "Writes one row over each of the rows that `indices` names.")
        .inputs("table, indices, row")
        .updates(&[(0, 0)])
        .run(|(), call| copy_row(call))
        .shape_like(&[0])
        .gradient(|gradient| {
            let zeros = format!("{}_zeros", gradient.name(In(2))?);
            gradient.add("ConstantFill", &[In(2)], &[Named(&zeros)])?;
            gradient.add("CopyRowsToTensor", &[OutGrad(0), In(1), Named(&zeros)], &[InGrad(0)]).map(drop)
        })
        .example(|example| example.floats(&[3, 2]).values(&[2], &[2i64, 0]).floats(&[2]));

    ops.declare_as::<()>("ScatterWeightedSum", "`WeightedSum` on the rows of `table` that `indices` names.")
        .inputs("table, table_weight, indices, slices, weight, more_slices_and_weights?...")
        .outputs("table")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(|(), call| match call.dtype(0)? {
            DType::F64 => weighted_sum(call, add_doubles),
            _ => weighted_sum(call, add_singles),
        })
        .device(|(), form| {
            // As in the kernel, a row is scaled once for each time that it is named, before anything is added.
            let (indices, rank) = (form.input(2).reshape([-1]).cast(DType::I64), form.dims(0)?.len());
            let factors = scalar(form, 1).combine("Pow", indices.apply("Occurrences"));
            let old = form.input(0).combine("Gather", indices) * factors.reshape(column_shape(rank));
            let mut table = form.node(PUT_ROWS, [form.input(0), indices, old]);
            for input in (3..form.input_count() - 1).step_by(2) {
                let slices = form.input(input).reshape_to(old.apply("Shape")) * scalar(form, input + 1);
                table = form.node("AddRows", [table, indices, slices]);
            }
            form.set(0, table)
        })
        .example(|example| example.floats(&[3, 2]).floats(&[1]).values(&[3], &[2, 0, 2]).floats(&[3, 2]).floats(&[1]));

    ops.declare_as::<()>("ScatterAssign", "Replaces the rows of `table` that `indices` names. The last one wins.")
        .inputs("table, indices, slices")
        .outputs("table")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(|(), call| assign(call))
        .device(|(), form| {
            let rows = Rows::new(form, 0, Some(1));
            rows.set([rows.gradient(2)?])
        })
        .onnx(|(), form| {
            let indices = form.input(1).cast(DType::I64).combine("Unsqueeze", form.integers([-1]));
            form.set(0, form.node("ScatterND", [form.input(0), indices, form.input(2)]))
        })
        .example(|example| example.floats(&[3, 2]).values(&[2], &[2, 0]).floats(&[2, 2]));
}
