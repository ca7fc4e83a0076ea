//! Datasets: nested records that lie in a workspace, with one tensor for each column.
//!
//! The columns' names give the nesting. One whose name ends in `lengths` says how many rows of the columns beside and
//! below it belong to each row of its own. Those columns form a level, and level 0 has a row for each record.

mod collect;
mod cursor;

use std::ops::Range;

use demitasse_proto::{Message, TensorProtos};
use demitasse_runtime::{
    ArgumentInfo, Arguments, Call, Example, OperatorDef, Registry, Result, ensure, fail, read_argument, saved,
};
use demitasse_tensor::{ByteString, DType, Dim, Tensor};

use crate::sparse::Lengths;
use crate::support::inputs::rows_and_width;
use crate::support::rows::{join, output_runs, with_rows};

#[derive(Clone)]
struct Schema {
    names: Vec<String>,
    /// The level of each column.
    levels: Vec<usize>,
    /// For each level after the first, the column of its lengths.
    lengths: Vec<usize>,
}

impl Schema {
    fn new(names: Vec<String>) -> Result<Self> {
        let prefix =
            |column: usize| names[column].strip_suffix("lengths").filter(|rest| rest.is_empty() || rest.ends_with(':'));
        let lengths: Vec<_> = (0..names.len()).filter(|&column| prefix(column).is_some()).collect();
        let level = |column: usize| {
            let is_owner = |&(_, &owner): &(usize, &usize)| {
                owner != column && prefix(owner).is_some_and(|prefix| names[column].starts_with(prefix))
            };
            match (1..).zip(&lengths).filter(is_owner).max_by_key(|&(_, &owner)| names[owner].len()) {
                Some((_, &owner)) if owner > column => {
                    fail!("the field {:?} comes before its {:?}", names[column], names[owner])
                }
                found => Ok(found.map_or(0, |(level, _)| level)),
            }
        };
        Ok(Self { levels: (0..names.len()).map(level).collect::<Result<_>>()?, lengths, names })
    }
}

impl Arguments for Schema {
    const NAME: &'static str = "";

    fn parse(definition: &OperatorDef) -> Result<Self> {
        Self::new(read_argument(definition, "fields", Some(Vec::new()))?)
    }

    fn describe(list: &mut Vec<ArgumentInfo>) {
        list.push(ArgumentInfo::of::<Vec<String>>("fields", None));
    }
}

/// The columns of a dataset, which are the last inputs of an operator.
struct Columns<'s, 'a> {
    schema: &'s Schema,
    call: &'s Call<'a>,
    first: usize,
    /// For each level, the rows of its shortest column.
    limits: Vec<usize>,
}

/// For each level, the rows that belong to some records.
type Span = Vec<Range<usize>>;

impl<'s, 'a> Columns<'s, 'a> {
    fn new(schema: &'s Schema, call: &'s Call<'a>, first: usize) -> Result<Self> {
        let count = call.input_count() - first;
        ensure!(
            count == schema.names.len() && count > 0,
            "there are {count} columns, but the fields {:?}",
            schema.names
        );
        let mut limits = vec![usize::MAX; schema.lengths.len() + 1];
        for (column, &level) in schema.levels.iter().enumerate() {
            limits[level] = limits[level].min(rows_and_width(call, first + column)?.0);
        }
        Ok(Self { schema, call, first, limits })
    }

    fn start(&self) -> Vec<usize> {
        vec![0; self.limits.len()]
    }

    /// Moves the offsets past as many of `count` records as there are.
    fn advance(&self, offsets: &mut [usize], count: usize) -> Result<Span> {
        let start = offsets[0].min(self.limits[0]);
        let mut span = Span::new();
        span.push(start..self.limits[0].min(start.saturating_add(count)));
        for (level, &column) in (1..).zip(&self.schema.lengths) {
            let name = self.call.name(self.first + column);
            let lengths = &self.call.input::<i32>(self.first + column)?;
            let Some(lengths) = lengths.get(span[self.schema.levels[column]].clone()) else {
                fail!("{name:?} is too short")
            };
            let end = lengths.iter().try_fold(offsets[level], |end, &length| end.checked_add(length.try_into().ok()?));
            let Some(end) = end.filter(|&end| end <= self.limits[level]) else {
                fail!(
                    "{name:?} holds a negative length, or adds up to more than the {} rows that there are",
                    self.limits[level]
                );
            };
            span.push(offsets[level]..end);
        }
        offsets.iter_mut().zip(&span).for_each(|(offset, rows)| *offset = rows.end);
        Ok(span)
    }

    /// Makes the outputs the columns of these records.
    fn write(&self, spans: &[Span]) -> Result<()> {
        let found = self.call.output_count();
        let wanted = self.schema.names.len();
        ensure!(found == wanted, "there are {found} outputs for {wanted} fields");
        self.schema.levels.iter().enumerate().try_for_each(|(column, &level)| {
            output_runs(
                self.call,
                column,
                self.call.tensor(self.first + column)?,
                spans.iter().map(|span| span[level].clone()),
            )
        })
    }
}

fn check_consistency(schema: &Schema, call: &Call<'_>) -> Result<()> {
    let columns = Columns::new(schema, call, 0)?;
    for (column, &level) in schema.levels.iter().enumerate() {
        let wanted = if level == 0 { columns.limits[0] } else { Lengths::of(call, schema.lengths[level - 1])?.total() };
        let found = rows_and_width(call, column)?.0;
        ensure!(found == wanted, "the field {:?} has {found} rows, but the others need {wanted}", schema.names[column]);
    }
    Ok(())
}

#[derive(Arguments)]
struct TrimDataset {
    #[flatten]
    schema: Schema,
    #[default(1)]
    multiple_of: usize,
}

#[derive(Arguments)]
struct PackRecords {
    #[flatten]
    schema: Schema,
    /// Whether all records are packed into one element.
    #[default(false)]
    pack_to_single_shared_ptr: bool,
}

impl PackRecords {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let columns = Columns::new(&self.schema, call, 0)?;
        let (count, size) = if self.pack_to_single_shared_ptr { (1, usize::MAX) } else { (columns.limits[0], 1) };
        let mut offsets = columns.start();
        for packed in call.output::<ByteString>(0, [count])? {
            let span = columns.advance(&mut offsets, size)?;
            let part = |(column, &level): (usize, &usize)| {
                saved::tensor_to_proto(&call.tensor(column)?.narrow(0, span[level].start, span[level].len())?)
            };
            let protos = self.schema.levels.iter().enumerate().map(part).collect::<Result<_>>()?;
            *packed = TensorProtos { protos, ..TensorProtos::default() }.encode();
        }
        Ok(())
    }
}

/// The kernel of `UnPackRecords`. Further inputs give the columns' types and shapes, in case there are no records.
fn unpack(call: &Call<'_>) -> Result<()> {
    let mut columns = vec![Vec::new(); call.output_count()];
    for (column, input) in columns.iter_mut().zip(1..call.input_count()) {
        column.push(call.tensor(input)?.narrow(0, 0, 0)?);
    }
    for packed in call.input::<ByteString>(0)?.iter() {
        let protos = TensorProtos::decode(packed)?.protos;
        ensure!(
            protos.len() == columns.len(),
            "a record has {} fields, but there are {} outputs",
            protos.len(),
            columns.len()
        );
        for (column, proto) in columns.iter_mut().zip(&protos) {
            column.push(saved::tensor_from_proto(proto)?);
        }
    }
    columns.iter().enumerate().try_for_each(|(output, parts)| {
        ensure!(!parts.is_empty(), "there are no records, so each output needs an input that shows its type");
        *call.output_value(output)? = join(parts)?.into();
        Ok(())
    })
}

/// Appends the second half of the inputs from `first` on to the first half, which become the outputs.
fn append(call: &Call<'_>, first: usize) -> Result<()> {
    let count = call.output_count();
    ensure!(
        call.input_count() == first + 2 * count,
        "there are {} inputs, but {count} outputs need {}",
        call.input_count(),
        first + 2 * count
    );
    // All columns are checked first, so that a dataset is never left with some columns longer.
    for input in first..first + count {
        let shape = call.shape(input)?;
        let more = call.tensor(input + count)?;
        let fits =
            shape.contains(&0) || (call.dtype(input)? == more.dtype() && shape.get(1..) == more.shape().get(1..));
        ensure!(
            fits && !shape.is_empty() && more.rank() > 0,
            "{more} cannot be appended to {:?}, which is {}",
            call.name(input),
            call.describe(input)
        );
    }
    (0..count).try_for_each(|column| {
        append_rows(call.update_tensor(first + column, column)?, call.tensor(first + count + column)?)
    })
}

/// Appends rows. An empty tensor first takes on their type and shape.
fn append_rows(target: &mut Tensor, more: &Tensor) -> Result<()> {
    if target.is_empty() && (target.dtype() != more.dtype() || target.shape().get(1..) != more.shape().get(1..)) {
        return Ok(target.copy_from(more)?);
    }
    Ok(target.append(more)?)
}

pub(crate) fn register(ops: &Registry) {
    collect::register(ops);
    cursor::register(ops);

    let records = |example: Example| {
        example
            .floats(&[3, 2])
            .values(&[3], &[2, 0, 1])
            .values(&[3], &[7i64, 8, 9])
            .with("fields", ["x", "ids:lengths", "ids:values"])
    };
    ops.declare_as::<Schema>(
        "CheckDatasetConsistency",
        "Fails unless the columns have the rows that their lengths say.",
    )
    .inputs("columns...")
    .outputs("")
    .impure()
    .no_gradient()
    .run(check_consistency)
    .example(move |example| records(example).not_differentiable());

    ops.declare::<TrimDataset>("Drops the last records, so that `multiple_of` divides their number.")
        .inputs("columns...")
        .outputs("columns...")
        .no_gradient()
        .shape(|_, facts| {
            (0..facts.output_count()).try_for_each(|column| {
                facts.set(column, facts.dtype(column)?, with_rows(facts.dims(column)?, Dim::UNKNOWN)?)
            })
        })
        .run(|op, call| {
            ensure!(op.multiple_of > 0, "multiple_of is 0, but must be positive");
            let columns = Columns::new(&op.schema, call, 0)?;
            columns
                .write(&[columns.advance(&mut columns.start(), columns.limits[0] / op.multiple_of * op.multiple_of)?])
        })
        .example(move |example| records(example).with("multiple_of", 2).outputs(3));

    ops.declare::<PackRecords>("One string for each record, so that operators on rows can move whole records.")
        .inputs("columns...")
        .outputs("records")
        .no_gradient()
        .shape(|_, facts| facts.set(0, DType::String, [Dim::UNKNOWN]))
        .run(PackRecords::run)
        .example(records);
    ops.declare_as::<()>("UnPackRecords", "Undoes `PackRecords`. Further inputs show the columns' types.")
        .inputs("records, prototypes?...")
        .outputs("columns...")
        .impure()
        .no_gradient()
        .run(|(), call| unpack(call));

    ops.declare_as::<()>("Append", "Adds rows to the end of a tensor. In place, it keeps room for more.")
        .inputs("data, rows")
        .outputs("data")
        .updates(&[(0, 0)])
        .no_gradient()
        .shape(|(), facts| facts.set(0, facts.dtype(1)?, with_rows(facts.dims(1)?, Dim::UNKNOWN)?))
        .run(|(), call| append(call, 0))
        .example(|example| example.floats(&[3, 2]).floats(&[2, 2]));
    ops.declare_as::<()>("AtomicAppend", "`Append` for several columns in one step.")
        .inputs("mutex, columns..., rows...")
        .outputs("columns...")
        .updates_if(|input, output| input == output + 1)
        .impure()
        .no_gradient()
        .run(|(), call| append(call, 1));
}
