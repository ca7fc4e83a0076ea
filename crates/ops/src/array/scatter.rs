//! Writing to some elements or rows of a tensor, by index.

use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, Named, OutGrad};
use demitasse_runtime::device::{ADD_ROWS, PUT_ROWS};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, FromArgument, Registry, Result, ensure};
use demitasse_tensor::{DType, Number, by_size, filled_vec};

use crate::optimizer::device::{as_rows, row_indices, scalar};
use crate::optimizer::update::Update;
use crate::support::axes::{column_shape, resolve_axis};
use crate::support::imported::declare_onnx;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, expect_dtype, matrix};
use crate::support::ordering::{maximum, minimum};
use crate::support::selection::Selection;
use crate::support::wide::{widened, write_narrowed};

/// The kernel of `ScatterWeightedSum`. `add` adds one input of slices, times its weight, to the table.
fn weighted_sum<T: Number>(call: &Call<'_>, add: impl Fn(Update<'_>, &mut [T], &[T], f32)) -> Result<()> {
    ensure!(call.input_count() % 2 == 1, "it has {} inputs, but each of the slices needs a weight", call.input_count());
    let update = Update::new(call, 0, Some(2), 3)?;
    let own_weight = f64::from(call.scalar::<f32>(1)?);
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
    let update = Update::new(call, 0, Some(1), 2)?;
    let slices = call.tensor(2)?;
    let dtype = call.dtype(0)?;
    expect_dtype(call, 2, dtype)?;
    let table = call.update_tensor(0, 0)?;
    by_size!(dtype, T => {
        let table = table.bits_mut::<T>()?;
        let slices = slices.bits::<T>()?;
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
        // Unlike ONNX, Caffe2 has no negative indices, and reads only a corner of updates that are larger.
        Indices::below(call, 1, call.shape(0)?[resolve_axis(self.axis, call.shape(0)?.len())?])?;
        let region = call.shape(1)?;
        let updates = call.tensor(2)?;
        let fits =
            updates.rank() == region.len() && region.iter().zip(updates.shape()).all(|(used, size)| used <= size);
        ensure!(fits, "the indices {region:?} reach outside the updates {:?}", updates.shape());
        expect_dtype(call, 2, call.dtype(0)?)?;
        let corner = updates.as_strided(region, &updates.strides(), updates.storage_offset())?.contiguous()?;
        Selection::of_elements(call, self.axis)?.scatter(&corner, call.update_tensor(0, 0)?)
    }
}

/// How ONNX's scatters combine an update with the value that is there.
#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    None,
    Add,
    Mul,
    Max,
    Min,
    /// The mean of the value and all its updates. The mean of integers rounds down.
    Mean,
}

const REDUCTIONS: [(&str, Reduction); 6] = [
    ("none", Reduction::None),
    ("add", Reduction::Add),
    ("mul", Reduction::Mul),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("mean", Reduction::Mean),
];

impl FromArgument for Reduction {
    const KIND: &'static str = "none, add, mul, max, min or mean";

    fn read(argument: &Argument) -> Option<Self> {
        let text = String::read(argument)?;
        REDUCTIONS.iter().find(|(name, _)| *name == text).map(|&(_, reduction)| reduction)
    }
}

#[derive(Arguments)]
struct OnnxScatter {
    #[default(0)]
    axis: i64,
    #[default(Reduction::None)]
    reduction: Reduction,
}

impl OnnxScatter {
    fn run(&self, call: &Call<'_>, selection: &Selection) -> Result<()> {
        call.expect_shape(2, &selection.dims)?;
        expect_dtype(call, 2, call.dtype(0)?)?;
        if self.reduction == Reduction::None {
            return selection.scatter(call.tensor(2)?, call.update_tensor(0, 0)?);
        }
        by_wide_type!(call, 0, T => write_narrowed(call, 0, call.dtype(0)?, call.dims(0)?, |values| {
            values.copy_from_slice(widened::<T>(call, 0)?.as_slice()?);
            self.reduce::<T>(selection, widened::<T>(call, 2)?.as_slice()?, values)
        }))
    }

    fn reduce<T: Number>(&self, selection: &Selection, updates: &[T], values: &mut [T]) -> Result<()> {
        let combine = match self.reduction {
            Reduction::Mul => T::times,
            Reduction::Max => maximum,
            Reduction::Min => minimum,
            _ => T::plus,
        };
        for (position, &update) in selection.positions().zip(updates) {
            values[position] = combine(values[position], update);
        }
        if self.reduction == Reduction::Mean {
            let mut counts = filled_vec(values.len(), 1)?;
            selection.positions().for_each(|position| counts[position] += 1);
            for (value, count) in values.iter_mut().zip(counts) {
                let count = T::from_i64(count);
                let mean = value.over(count);
                let rounded_up = !T::DTYPE.is_float() && mean.times(count) > *value;
                *value = if rounded_up { mean.minus(T::from_i64(1)) } else { mean };
            }
        }
        Ok(())
    }

    /// The reduction's name, if the operator set that is written has it.
    fn written_reduction(&self, form: &Form<'_>) -> Result<&str> {
        let name = REDUCTIONS[self.reduction as usize].0;
        let first_opset = match self.reduction {
            Reduction::None => 0,
            Reduction::Add | Reduction::Mul => 16,
            Reduction::Max | Reduction::Min => 18,
            Reduction::Mean => 29,
        };
        form.require_opset(first_opset, &format!("the reduction {name:?}"))?;
        Ok(name)
    }
}

fn copy_row(call: &Call<'_>) -> Result<()> {
    let [rows, width] = matrix(call, 0)?;
    let row = call.tensor(2)?;
    ensure!(row.shape() == [width], "the width of input tensor should match lengths of row: {width} and {row}");
    expect_dtype(call, 2, call.dtype(0)?)?;
    let indices = Indices::below(call, 1, rows)?;
    let table = call.update_tensor(0, 0)?;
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

    declare_onnx::<OnnxScatter>(ops, "ScatterElements", "data, indices, updates")
        .shape_like(&[0])
        .run(|op, call| op.run(call, &Selection::of_elements(call, op.axis)?))
        .onnx(|op, form| {
            let node = form.node("ScatterElements", form.inputs()).with("axis", op.axis);
            form.set(0, node.with("reduction", op.written_reduction(form)?))
        })
        .example(|e| e.floats(&[3, 2]).values(&[2, 1], &[2i64, 2]).floats(&[2, 1]).with("reduction", "add"));

    declare_onnx::<OnnxScatter>(ops, "ScatterND", "data, indices, updates")
        .shape_like(&[0])
        .run(|op, call| op.run(call, &Selection::of_slices(call, 0)?))
        .onnx(|op, form| {
            let node = form.node("ScatterND", [form.input(0), form.input_as(1, DType::I64), form.input(2)]);
            form.set(0, node.with("reduction", op.written_reduction(form)?))
        })
        .example(|example| example.floats(&[3, 2]).values(&[2, 1], &[2i64, 0]).floats(&[2, 2]));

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
            let indices = row_indices(form, 2, 0)?;
            let rank = form.dims(0)?.len();
            let factors = scalar(form, 1).combine("Pow", indices.apply("Occurrences"));
            let old = form.input(0).combine("Gather", indices) * factors.reshape(column_shape(rank));
            let mut table = form.node(PUT_ROWS, [form.input(0), indices, old]);
            for input in (3..form.input_count() - 1).step_by(2) {
                let slices = as_rows(form, input, 0)? * scalar(form, input + 1);
                table = form.node(ADD_ROWS, [table, indices, slices]);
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
            // Each index writes the slice of its last occurrence, so the order of the writes does not matter.
            let indices = row_indices(form, 1, 0)?;
            let slices = as_rows(form, 2, 0)?.combine("Gather", indices.apply("LastOccurrences"));
            form.set(0, form.node(PUT_ROWS, [form.input(0), indices, slices]))
        })
        .onnx(|(), form| {
            let indices = form.input(1).cast(DType::I64).combine("Unsqueeze", form.integers([-1]));
            form.set(0, form.node("ScatterND", [form.input(0), indices, form.input(2)]))
        })
        .example(|example| example.floats(&[3, 2]).values(&[2], &[2, 0]).floats(&[2, 2]));
}
