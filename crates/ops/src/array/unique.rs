//! Distinct values and repeated ones.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::hash::Hash;

use demitasse_runtime::{Arguments, Call, Inference, Registry, Result};
use demitasse_tensor::{DType, Dim, Dims, Element, Extents, Number, by_size};

use crate::support::axes::{around, resolve_axis};
use crate::support::imported::declare_onnx;
use crate::support::inputs::expect_vector;
use crate::support::ordering::ascending;
use crate::support::wide::{widened, write_narrowed};

fn unique<T: Number + Ord>(call: &Call<'_>) -> Result<()> {
    let values = call.input::<T>(0)?;
    expect_vector(call, 0)?;
    let mut distinct = values.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    call.output_vector(0, &distinct)?;
    for (place, value) in call.optional_output::<i32>(1, values.shape)?.into_iter().flatten().zip(values.data) {
        *place = distinct.partition_point(|other| other < value) as i32;
    }
    Ok(())
}

fn duplicates<T: Element + Eq + Hash>(call: &Call<'_>) -> Result<()> {
    let values = call.tensor(0)?.bits::<T>()?;
    let mut seen = HashSet::new();
    call.expect_shape(0, [values.len()])?;
    let repeats: Vec<i64> =
        (0..).zip(values).filter(|&(_, value)| !seen.insert(value)).map(|(place, _)| place).collect();
    call.output_vector(0, &repeats)
}

#[derive(Arguments)]
struct OnnxUnique {
    /// The axis whose slices are compared. Without it, the elements are.
    axis: Option<i64>,
    /// Whether the results ascend. Otherwise they keep the order in which they first appear.
    #[default(true)]
    sorted: bool,
}

impl OnnxUnique {
    /// The input's shape, which is flat if there is no axis, and the axis in it.
    fn arrangement(&self, dims: &[Dim]) -> Result<(Dims, usize)> {
        Ok(match self.axis {
            Some(axis) => (dims.into(), resolve_axis(axis, dims.len())?),
            None => (Dims::from_elem(dims.volume(), 1), 0),
        })
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        (1..4).try_for_each(|output| facts.set(output, DType::I64, [Dim::UNKNOWN]))?;
        let (mut dims, axis) = self.arrangement(facts.dims(0)?)?;
        facts.set(2, DType::I64, [dims[axis]])?;
        dims[axis] = Dim::UNKNOWN;
        facts.set(0, facts.dtype(0)?, dims)
    }

    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (mut dims, axis) = self.arrangement(call.dims(0)?)?;
        let (outer, size, inner) = around(dims.sizes().unwrap_or_default(), axis);
        let values = widened::<T>(call, 0)?;
        let values = values.as_slice::<T>()?;
        let run = |block: usize, index: usize| &values[(block * size + index) * inner..][..inner];
        let slice = |index: usize| (0..outer).flat_map(move |block| run(block, index));
        let compare = |&a: &usize, &b: &usize| {
            let mut orders = slice(a).zip(slice(b)).map(|(&a, &b)| ascending(a, b));
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        let mut order = demitasse_tensor::collect_vec(0..size)?;
        order.sort_by(compare);
        let mut groups: Vec<_> = order.chunk_by(|a, b| compare(a, b).is_eq()).collect();
        if !self.sorted {
            groups.sort_unstable_by_key(|group| group[0]);
        }

        dims[axis] = groups.len().into();
        write_narrowed(call, 0, call.dtype(0)?, dims, |distinct: &mut [T]| {
            let runs = (0..outer).flat_map(|block| groups.iter().flat_map(move |group| run(block, group[0])));
            distinct.iter_mut().zip(runs).for_each(|(slot, &value)| *slot = value);
            Ok(())
        })?;
        call.output_vector(1, &Vec::from_iter(groups.iter().map(|group| group[0] as i64)))?;
        let places = call.output::<i64>(2, [size])?;
        for (place, group) in (0..).zip(&groups) {
            group.iter().for_each(|&index| places[index] = place);
        }
        call.output_vector(3, &Vec::from_iter(groups.iter().map(|group| group.len() as i64)))
    }
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<OnnxUnique>(ops, "Unique", "X")
        .outputs("distinct, first_indices, places, counts")
        .shape(OnnxUnique::infer)
        .run(|op, call| by_wide_type!(call, 0, T => op.run::<T>(call)))
        .onnx_stand_in(|dtype, _| (dtype == DType::BF16).then_some(DType::F32))
        .onnx(|op, form| {
            let node = form.input(0).apply("Unique").with("sorted", op.sorted);
            let node = op.axis.map_or(node, |axis| node.with("axis", axis));
            node.outputs(4).into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
        })
        .example(|example| example.values(&[2, 3], &[3i64, 1, 3, 2, 1, 1]).with("sorted", false))
        .example(|example| example.values(&[2, 3], &[3i64, 1, 3, 2, 5, 2]).with("axis", 1));

    ops.declare_as::<()>("Unique", "The distinct values in ascending order, and where each input value is among them.")
        .inputs("indices")
        .outputs("distinct, places?")
        .shape(|(), facts| {
            facts.set(0, facts.dtype(0)?, [facts.dims(0)?.volume().map(|count| (count <= 1).then_some(count))])?;
            if facts.output_count() > 1 { facts.set(1, DType::I32, facts.dims(0)?) } else { Ok(()) }
        })
        .run(|(), call| by_dtype!(call, 0, [i32, i64], T => unique::<T>(call)))
        .onnx(|(), form| {
            let results = form.input(0).cast(DType::I64).apply("Unique").outputs(3);
            form.set(0, results[0].cast(form.dtype(0)?))?;
            if form.output_count() > 1 { form.set(1, results[2].cast(DType::I32)) } else { Ok(()) }
        })
        .example(|example| example.values(&[4], &[3, 1, 3, 2]).outputs(2));

    ops.declare_as::<()>("FindDuplicateElements", "The positions of the values that have come before.")
        .run(|(), call| by_size!(call.dtype(0)?, T => duplicates::<T>(call)))
        .shape(|(), facts| facts.set(0, DType::I64, [Dim::UNKNOWN]))
        .no_gradient()
        .example(|e| e.values(&[3], &[4, 7, 4]));
}
