//! Reading quantised tables: whole, by rows, and summed over lists of rows.

use demitasse_kernels::{parallel_chunks_mut, prefetch, vectorized};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Call, Example, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Tensor};

use super::{RowFormat, ScaleStorage, Table};
use crate::sparse::{Lengths, forms};
use crate::support::axes::column_shape;
use crate::support::indices::{Indices, PREFETCH_DISTANCE};
use crate::support::inputs::{expect_count, expect_vector, rows_of};
use crate::support::rows::with_rows;

/// The rows that ids pick from a table, from which some rows may have been pruned.
#[derive(Clone, Copy)]
pub(in crate::sparse) struct PrunedRows<'a> {
    ids: Indices<'a>,
    /// The row of each id, or -1.
    mapping: Option<&'a [i32]>,
}

impl<'a> PrunedRows<'a> {
    pub fn new(call: &Call<'a>, ids: usize, mapping: Option<usize>, rows: usize) -> Result<Self> {
        let name = mapping.map(|input| call.name(input)).unwrap_or_default();
        // A mapping that is just `[0]` marks a table that was left whole.
        let mapping =
            mapping.map(|input| call.input::<i32>(input)).transpose()?.map(|view| view.data).filter(|map| *map != [0]);
        let ids = Indices::below(call, ids, mapping.map_or(rows, <[i32]>::len))?;
        let is_outside = |&row: &i32| row != -1 && !usize::try_from(row).is_ok_and(|row| row < rows);
        match mapping.and_then(|mapping| ids.iter().map(|id| mapping[id]).find(is_outside)) {
            Some(row) => fail!("{name:?} holds {row}, which is neither -1 nor a row of the table"),
            None => Ok(Self { ids, mapping }),
        }
    }

    #[inline(always)]
    pub fn at(self, item: usize) -> Option<usize> {
        let id = self.ids.at(item);
        self.mapping.map_or(Some(id), |mapping| mapping[id].try_into().ok())
    }
}

/// The shape of a table's values.
fn value_dims(format: RowFormat, table: &[Dim]) -> Dims {
    let mut dims = Dims::from(table);
    dims.last_mut().into_iter().for_each(|last| *last = format.width(*last));
    dims
}

/// Decodes the row that `pick` names for each row of `output`.
fn decode(table: Table<'_>, output: &mut [f32], pick: impl Fn(usize) -> usize + Sync) {
    parallel_chunks_mut(output, table.width, table.width, |rows, output| {
        vectorized(
            #[inline(always)]
            || {
                output.fill(0.0);
                for (row, values) in rows.zip(output.chunks_exact_mut(table.width)) {
                    table.add_row(pick(row), 1.0, values);
                }
            },
        );
    });
}

fn dequantize(call: &Call<'_>, format: RowFormat, dtype: DType) -> Result<()> {
    let table = Table::new(call, format)?;
    let output = call.output_tensor(0, dtype, value_dims(format, call.dims(0)?))?;
    if dtype == DType::F32 {
        decode(table, output.as_mut_slice()?, |row| row);
        return Ok(());
    }
    let mut wide = Tensor::zeros(DType::F32, output.shape())?;
    decode(table, wide.as_mut_slice()?, |row| row);
    Ok(output.convert_from(&wide)?)
}

/// A table whose first axis counts its rows.
fn indexed_table<'a>(call: &Call<'a>, format: RowFormat) -> Result<Table<'a>> {
    let fits = format.scale_storage == ScaleStorage::Apart || call.shape(0)?.len() == 2;
    ensure!(fits, "{:?} is {}, but a matrix is wanted", call.name(0), call.describe(0));
    Table::new(call, format)
}

#[derive(Clone, Copy)]
struct Lookup {
    format: RowFormat,
    is_weighted: bool,
    is_mean: bool,
    is_pruned: bool,
}

impl Lookup {
    fn ids_input(self) -> usize {
        1 + usize::from(self.is_weighted)
    }

    fn run(self, call: &Call<'_>) -> Result<()> {
        let table = indexed_table(call, self.format)?;
        let ids = self.ids_input();
        expect_vector(call, ids)?;
        let lengths = Lengths::covering(call, ids + 1, ids)?;
        let width = table.width;
        let rows = PrunedRows::new(call, ids, self.is_pruned.then_some(ids + 2), table.rows)?;
        let count = rows.ids.len();
        let weights =
            self.is_weighted.then(|| expect_count(call, 1, count).and_then(|()| call.input::<f32>(1))).transpose()?;
        let output = call.output::<f32>(0, with_rows(&value_dims(self.format, call.dims(0)?), lengths.count())?)?;
        // A row that is picked by an index costs a wait for memory, on top of its additions.
        let cost = (1 + count / lengths.count().max(1)) * (width + 32);
        parallel_chunks_mut(output, width, cost, |lists, output| {
            vectorized(
                #[inline(always)]
                || {
                    for (run, totals) in lengths.runs().skip(lists.start).zip(output.chunks_exact_mut(width)) {
                        let share = if self.is_mean { 1.0 / run.len() as f32 } else { 1.0 };
                        totals.fill(0.0);
                        for item in run {
                            if let Some(coming) = rows.at((item + 2 * PREFETCH_DISTANCE).min(count - 1)) {
                                prefetch(table.row(coming));
                            }
                            if let Some(row) = rows.at(item) {
                                table.add_row(
                                    row,
                                    weights.as_ref().map_or(share, |weights| share * weights[item]),
                                    totals,
                                );
                            }
                        }
                    }
                },
            );
        });
        Ok(())
    }

    fn infer(self, facts: &mut Inference<'_>) -> Result<()> {
        facts.set(
            0,
            DType::F32,
            with_rows(&value_dims(self.format, facts.dims(0)?), rows_of(facts, self.ids_input() + 1)?)?,
        )
    }

    fn onnx(self, form: &Form<'_>) -> Result<()> {
        let ids = self.ids_input();
        let rank = form.dims(0)?.len();
        let pick = |input: usize| form.input(input).combine("Gather", form.input(ids));
        let mut rows = match self.format.scale_storage {
            ScaleStorage::Apart => scaled(form, pick(0), pick(ids + 2), rank),
            _ => self.format.decoded(form, pick(0)),
        };
        if self.is_weighted {
            rows = rows.combine("Mul", form.input(1).reshape(column_shape(rank)));
        }
        form.set(0, forms::reduce_lists(form, (rows, rank), form.input(ids + 1), self.is_mean))
    }

    fn example(self, example: Example) -> Example {
        let table = self.format.example(example);
        let lists = if self.is_weighted { table.floats(&[4]) } else { table };
        match (lists.values(&[4], &[3i64, 0, 3, 1]).values(&[3], &[3, 0, 1]), self.format.scale_storage) {
            (lists, _) if self.is_pruned => lists.values(&[4], &[-1, 0, 1, 2]),
            (lists, ScaleStorage::Apart) => lists.between(&[4, 2], 0.01, 0.1),
            (lists, _) => lists,
        }
    }

    fn register(self, ops: &Registry) {
        let Self { format: RowFormat { bits, scale_storage }, is_weighted, is_mean, is_pruned } = self;
        let reducer = [if is_weighted { "Weighted" } else { "" }, if is_mean { "Mean" } else { "Sum" }].concat();
        let (table, inputs, doc) = match scale_storage {
            ScaleStorage::Apart => (
                "8BitsRowwise".into(),
                ["table, indices, lengths, scale_bias", "table, weights, indices, lengths, scale_bias"],
                "Reduces lists of the rows of a table that `FloatToRowwiseQuantized8Bits` made.",
            ),
            _ if is_pruned => (
                format!("{bits}BitRowwiseSparse"),
                ["table, indices, lengths, rows_of_ids", "table, weights, indices, lengths, rows_of_ids"],
                "Reduces lists of the rows of a quantised and pruned table. An id whose row is -1 counts as zeros.",
            ),
            _ => (
                format!("Fused{bits}BitRowwise"),
                ["table, indices, lengths", "table, weights, indices, lengths"],
                "Reduces lists of the rows of a table whose rows end with their scale and bias.",
            ),
        };
        let declaration = ops
            .declare_as::<()>(format!("SparseLengths{reducer}{table}"), doc)
            .inputs(inputs[usize::from(is_weighted)])
            .no_gradient()
            .shape(move |(), facts| self.infer(facts))
            .run(move |(), call| self.run(call))
            .example(move |example| self.example(example));
        if !is_pruned {
            declaration.onnx(move |(), form| self.onnx(form));
        }
    }
}

/// The ONNX form of decoding codes whose scales and biases are apart.
fn scaled<'f, 'a>(form: &'f Form<'a>, codes: Wire<'f, 'a>, pairs: Wire<'f, 'a>, rank: usize) -> Wire<'f, 'a> {
    let part = |column| pairs.combine("Gather", form.integers([column])).with("axis", 1).reshape(column_shape(rank));
    codes.cast(DType::F32).combine("Mul", part(0)).combine("Add", part(1))
}

pub(super) fn register(ops: &Registry) {
    for format in [RowFormat::FUSED_8, RowFormat::FUSED_4, RowFormat::FUSED_2] {
        for (is_weighted, is_mean) in [(false, false), (true, false), (false, true)] {
            [false, true]
                .into_iter()
                .for_each(|is_pruned| Lookup { format, is_weighted, is_mean, is_pruned }.register(ops));
        }
    }
    for (is_weighted, is_mean) in [(false, false), (true, false), (false, true), (true, true)] {
        Lookup { format: RowFormat::APART_8, is_weighted, is_mean, is_pruned: false }.register(ops);
    }

    for (format, stem, half) in [
        (RowFormat::FUSED_8, "Fused8BitRowwiseQuantized", "HalfFloat"),
        (RowFormat::FUSED_8_HALF, "Fused8BitRowwiseQuantizedHalfScaleBias", "HalfFloat"),
        (RowFormat::FUSED_4, "Fused4BitRowwiseQuantized", "Half"),
        (RowFormat::FUSED_2, "Fused2BitRowwiseQuantized", "Half"),
    ] {
        // Whatever its name says, Caffe2 gives float32 for one of these operators, and nets rely on that.
        let narrow = if format == RowFormat::FUSED_8_HALF { DType::F32 } else { DType::F16 };
        for (dtype, target) in [(DType::F32, "Float"), (narrow, half)] {
            ops.declare_as::<()>(
                format!("{stem}To{target}"),
                "The values of a table whose rows end with their scale and bias.",
            )
            .inputs("table")
            .no_gradient()
            .shape(move |(), facts| facts.set(0, dtype, value_dims(format, facts.dims(0)?)))
            .run(move |(), call| dequantize(call, format, dtype))
            .onnx(move |(), form| {
                let table = form.input(0);
                let last = form.dims(0)?.len().saturating_sub(1);
                let shape = table.sizes(0..last).combine("Concat", form.integers([-1])).with("axis", 0);
                let values = format.decoded(form, table.apply("Flatten").with("axis", last));
                form.set(0, values.combine("Reshape", shape).cast(dtype))
            })
            .example(move |example| format.example(example));
        }
    }

    ops.declare_as::<()>("Rowwise8BitQuantizedToFloat", "Undoes `FloatToRowwiseQuantized8Bits`.")
        .inputs("table, scale_bias")
        .no_gradient()
        .shape(|(), facts| facts.set(0, DType::F32, facts.dims(0)?.dims()))
        .run(|(), call| dequantize(call, RowFormat::APART_8, DType::F32))
        .onnx(|(), form| form.set(0, scaled(form, form.input(0), form.input(1), form.dims(0)?.len())))
        .example(|example| RowFormat::APART_8.example(example).between(&[4, 2], 0.01, 0.1));

    ops.declare_as::<()>(
        "GatherFused8BitRowwise",
        "The values of the rows that `indices` picks from a fused 8-bit table.",
    )
    .inputs("table, indices")
    .no_gradient()
    .shape(|(), facts| {
        facts.set(0, DType::F32, with_rows(&value_dims(RowFormat::FUSED_8, facts.dims(0)?), rows_of(facts, 1)?)?)
    })
    .run(|(), call| {
        expect_vector(call, 1)?;
        let table = indexed_table(call, RowFormat::FUSED_8)?;
        let rows = Indices::below(call, 1, table.rows)?;
        decode(table, call.output(0, [rows.len(), table.width])?, |item| rows.at(item));
        Ok(())
    })
    .onnx(|(), form| form.set(0, RowFormat::FUSED_8.decoded(form, form.input(0).combine("Gather", form.input(1)))))
    .example(|example| RowFormat::FUSED_8.example(example).values(&[3], &[3, 0, 3]));
}
