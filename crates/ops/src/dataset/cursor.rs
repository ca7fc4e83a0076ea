//! Reading a dataset in batches, in order or shuffled.

use std::sync::Arc;

use demitasse_proto::BlobProto;
use demitasse_runtime::{Arguments, Call, Declare, Object, Registry, Result, ensure, fail, saved};
use demitasse_tensor::{DType, Dim, Tensor};
use parking_lot::Mutex;
use rand::seq::SliceRandom;

use super::{Columns, Schema, Span};
use crate::support::indices::Indices;

const SAVED_CURSOR: &str = "std::unique_ptr<TreeCursor>";

struct TreeCursor {
    schema: Schema,
    /// For each level, the next row to read.
    offsets: Mutex<Vec<usize>>,
}

impl TreeCursor {
    fn new(schema: Schema, mut offsets: Vec<usize>) -> Self {
        offsets.resize(schema.lengths.len() + 1, 0);
        Self { schema, offsets: offsets.into() }
    }

    fn position(&self) -> Vec<i64> {
        self.offsets.lock().iter().map(|&offset| offset as i64).collect()
    }
}

impl Object for TreeCursor {
    fn description(&self) -> &'static str {
        "a dataset's cursor"
    }

    fn save(&self) -> Result<BlobProto> {
        let position = self.position();
        let has_moved = position.iter().any(|&offset| offset > 0);
        let offsets = has_moved.then(|| saved::tensor_to_proto(&Tensor::vector(&position))).transpose()?;
        // Caffe2 drops a name that no space follows.
        let names: String = self.schema.names.iter().map(|name| format!("{name} ")).collect();
        Ok(BlobProto { tensor: offsets, content: Some(names.into()), ..saved::blob_proto(SAVED_CURSOR) })
    }
}

fn restore(blob: &BlobProto) -> Result<Arc<dyn Object>> {
    let names = String::from_utf8_lossy(blob.content.as_deref().unwrap_or_default());
    let schema = Schema::new(names.split_whitespace().map(String::from).collect())?;
    let offsets = blob.tensor.iter().flat_map(|tensor| &tensor.int64_data).map(|&offset| offset.max(0) as usize);
    Ok(Arc::new(TreeCursor::new(schema, offsets.collect())))
}

#[derive(Arguments)]
struct Batch {
    #[default(1)]
    batch_size: usize,
    /// Whether a last batch that is smaller is dropped.
    #[default(false)]
    enforce_batch_size: bool,
}

impl Batch {
    fn read(&self, call: &Call<'_>, cursor: &TreeCursor) -> Result<()> {
        let columns = Columns::new(&cursor.schema, call, 1)?;
        let span = columns.advance(&mut cursor.offsets.lock(), self.batch_size)?;
        let is_dropped = self.enforce_batch_size && span[0].len() < self.batch_size;
        if is_dropped { columns.write(&[]) } else { columns.write(&[span]) }
    }
}

#[derive(Arguments)]
struct ReadRandomBatch {
    #[flatten]
    batch: Batch,
    #[default(false)]
    loop_over: bool,
}

impl ReadRandomBatch {
    fn read(&self, call: &Call<'_>, cursor: &TreeCursor) -> Result<()> {
        let columns = Columns::new(&cursor.schema, call, 3)?;
        let starts = call.input::<i64>(2)?;
        let levels = columns.limits.len();
        let size = self.batch.batch_size;
        call.expect_shape(2, [columns.limits[0] + 1, levels])?;
        let order = Indices::below(call, 1, columns.limits[0])?;
        let positions = {
            let next = &mut cursor.offsets.lock()[0];
            let least = if self.batch.enforce_batch_size { size } else { 1 };
            let has_batch = |start: &usize| order.len().saturating_sub(*start) >= least;
            let start =
                [Some(*next), self.loop_over.then_some(0)].into_iter().flatten().find(has_batch).unwrap_or(order.len());
            *next = order.len().min(start.saturating_add(size));
            start..*next
        };
        let span = |record: usize| -> Span {
            (record * levels..(record + 1) * levels)
                .map(|at| starts[at] as usize..starts[at + levels] as usize)
                .collect()
        };
        columns.write(&Vec::from_iter(positions.map(|position| span(order.at(position)))))
    }
}

fn compute_offsets(call: &Call<'_>, cursor: &TreeCursor) -> Result<()> {
    let columns = Columns::new(&cursor.schema, call, 1)?;
    let mut offsets = columns.start();
    for row in call.output::<i64>(0, [columns.limits[0] + 1, offsets.len()])?.chunks_exact_mut(offsets.len()) {
        row.iter_mut().zip(columns.advance(&mut offsets, 1)?).for_each(|(start, rows)| *start = rows.start as i64);
    }
    cursor.offsets.lock().fill(0);
    Ok(())
}

#[derive(Arguments)]
struct SortAndShuffle {
    #[default(-1)]
    sort_by_field_idx: i64,
    #[default(1)]
    batch_size: usize,
    /// The number of batches among which records are shuffled.
    #[default(1)]
    shuffle_size: usize,
}

impl SortAndShuffle {
    fn run(&self, call: &Call<'_>, cursor: &TreeCursor) -> Result<()> {
        let count = Columns::new(&cursor.schema, call, 1)?.limits[0];
        let mut random = call.random();
        let window = self.batch_size.saturating_mul(self.shuffle_size);
        ensure!(window > 0, "batch_size and shuffle_size must be positive");
        let mut order = Vec::from_iter(0..count as i64);
        if let Ok(column) = usize::try_from(self.sort_by_field_idx) {
            let keys = match cursor.schema.levels.get(column) {
                Some(0) => call.integers(1 + column)?,
                _ => fail!("sort_by_field_idx is {column}, but must name a field that has a row for each record"),
            };
            ensure!(keys.len() >= count, "{:?} has no value for some records", call.name(1 + column));
            order.sort_by_key(|&record| keys[record as usize]);
        }
        order.chunks_mut(window).for_each(|records| records.shuffle(&mut random));
        let batches = order.chunks_exact(self.batch_size);
        let rest = batches.remainder();
        let mut batches = Vec::from_iter(batches);
        batches.shuffle(&mut random);
        call.output_vector(0, &[&batches.concat(), rest].concat())
    }
}

fn with_cursor<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    work: fn(&A, &Call<'_>, &TreeCursor) -> Result<()>,
) -> Declare<'r, A> {
    let run = move |op: &A, call: &Call<'_>| work(op, call, &*call.object(0)?);
    ops.declare_as::<A>(name, doc).inputs("cursor, columns...").impure().no_gradient().run(run)
}

pub(super) fn register(ops: &Registry) {
    ops.restore_with(SAVED_CURSOR, restore);
    ops.declare_as::<Schema>("CreateTreeCursor", "A position in a dataset whose columns have the names `fields`.")
        .inputs("")
        .outputs("cursor")
        .impure()
        .no_gradient()
        .run(|schema, call| call.output_object(0, TreeCursor::new(schema.clone(), Vec::new())));

    with_cursor(ops, "ResetCursor", "Moves a cursor back to the first record.", |(), _, cursor| {
        cursor.offsets.lock().fill(0);
        Ok(())
    })
    .inputs("cursor")
    .outputs("");
    with_cursor(ops, "GetCursorOffset", "The next row at each level of nesting.", |(), call, cursor| {
        call.output_vector(0, &cursor.position())
    })
    .inputs("cursor")
    .shape(|(), facts| facts.set(0, DType::I64, [Dim::UNKNOWN]));
    with_cursor(ops, "ReadNextBatch", "The next records. They are none at the end.", Batch::read).outputs("batch...");
    with_cursor(ops, "ComputeOffset", "Where each record starts at each level of nesting.", |(), call, cursor| {
        compute_offsets(call, cursor)
    });
    with_cursor(
        ops,
        "SortAndShuffle",
        "An order of the records: sorted, shuffled nearby, and then by whole batches.",
        SortAndShuffle::run,
    );
    with_cursor(ops, "ReadRandomBatch", "The next records in a given order.", ReadRandomBatch::read)
        .inputs("cursor, order, offsets, columns...")
        .outputs("batch...");
}
