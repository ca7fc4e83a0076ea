//! [`super::update`] for a GPU: a rule on wires, applied to whole tables or to the rows that a sparse gradient names.

use demitasse_runtime::device::{ADD_ROWS, PUT_ROWS, ROUNDS};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::{DType, Dim};

/// An input with one element, as a scalar.
pub(crate) fn scalar<'f, 'a>(form: &'f Form<'a>, input: usize) -> Wire<'f, 'a> {
    form.input(input).reshape([])
}

/// Fails for a state that a program has started as integer zeros. The kernel takes that first step, and makes it floats.
pub(crate) fn expect_floats(form: &Form<'_>, input: usize) -> Result<()> {
    ensure!(form.dtype(input)?.is_float(), "the state holds integers");
    Ok(())
}

/// The number of rows of an input.
pub(crate) fn table_rows(form: &Form<'_>, input: usize) -> Result<Dim> {
    form.dims(input)?.first().copied().ok_or_else(|| Error::new("a table cannot be a scalar"))
}

/// An input as a list of int64 indices of the rows of a table.
pub(crate) fn row_indices<'f, 'a>(form: &'f Form<'a>, input: usize, table: usize) -> Result<Wire<'f, 'a>> {
    Ok(form.indices(input, table_rows(form, table)?).reshape([-1]).cast(DType::I64))
}

/// An input as a list of rows like those of a table.
pub(crate) fn as_rows<'f, 'a>(form: &'f Form<'a>, input: usize, table: usize) -> Result<Wire<'f, 'a>> {
    let sizes = form.dims(table)?.iter().skip(1).map(|&size| Ok(form.size(size)? as i64));
    let shape = std::iter::once(Ok(-1)).chain(sizes).collect::<Result<Vec<_>>>()?;
    Ok(form.input(input).reshape_to(form.integers(shape)))
}

/// The inputs of a dense step that is joined with those of other parameters. The first `count` must be alike.
pub(crate) fn alike<'f, 'a>(form: &'f Form<'a>, inputs: &[usize], count: usize) -> Result<Vec<Wire<'f, 'a>>> {
    let is_like_first = |&input: &usize| form.fact(input) == form.fact(inputs[0]);
    ensure!(inputs[..count].iter().all(is_like_first) && form.dtype(inputs[0])?.is_float(), "the tensors differ");
    Ok(inputs.iter().map(|&input| form.input(input)).collect())
}

/// The rows that a sparse gradient names, for a rule whose state is a running sum. All their turns are taken at once.
#[derive(Clone, Copy)]
pub(crate) struct Turns<'f, 'a> {
    form: &'f Form<'a>,
    indices: Wire<'f, 'a>,
}

impl<'f, 'a> Turns<'f, 'a> {
    pub(crate) fn new(form: &'f Form<'a>, parameter: usize, indices: usize) -> Result<Self> {
        Ok(Self { form, indices: row_indices(form, indices, parameter)? })
    }

    /// Takes `row = decay * row + term` in the table that an input is, which becomes the output at that position.
    ///
    /// Returns the row of each index after its own turn.
    pub(crate) fn accumulate(self, table: usize, terms: Wire<'f, 'a>, decay: f32) -> Result<Wire<'f, 'a>> {
        let old = self.form.input(table);
        let rows = self.form.node("RunningRows", [old, self.indices, terms]).with("decay", decay).outputs(2);
        self.form.set(table, self.form.node(PUT_ROWS, [old, self.indices, rows[1]]))?;
        Ok(rows[0])
    }

    /// An input with these steps added to its rows.
    pub(crate) fn add(self, table: usize, steps: Wire<'f, 'a>) -> Wire<'f, 'a> {
        self.form.node(ADD_ROWS, [self.form.input(table), self.indices, steps])
    }
}

/// The part of a parameter that a gradient covers, for any rule.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'f, 'a> {
    form: &'f Form<'a>,
    parameter: usize,
    /// The positions in the gradient that this round takes, and the rows that they name.
    round: Option<[Wire<'f, 'a>; 2]>,
}

impl<'f, 'a> Rows<'f, 'a> {
    /// Selects the part. With indices, all later nodes run in rounds, so that a row that is named twice is updated in
    /// order.
    pub(crate) fn new(form: &'f Form<'a>, parameter: usize, indices: Option<usize>) -> Result<Self> {
        let round = indices.map(|input| row_indices(form, input, parameter)).transpose()?.map(|indices| {
            let positions = indices.apply(ROUNDS);
            [positions, indices.combine("Gather", positions)]
        });
        Ok(Self { form, parameter, round })
    }

    /// An input that is laid out as the gradient is.
    pub(crate) fn gradient(self, input: usize) -> Result<Wire<'f, 'a>> {
        let Some([positions, _]) = self.round else { return self.form.input(input).shaped_as(self.parameter) };
        Ok(as_rows(self.form, input, self.parameter)?.combine("Gather", positions))
    }

    pub(crate) fn table(self, input: usize) -> Wire<'f, 'a> {
        self.round.map_or(self.form.input(input), |[_, rows]| self.form.input(input).combine("Gather", rows))
    }

    /// Gives the first outputs the first inputs, with new values for the part.
    pub(crate) fn set<const N: usize>(self, values: [Wire<'f, 'a>; N]) -> Result<()> {
        values.into_iter().enumerate().try_for_each(|(table, values)| self.form.set(table, self.put(table, values)))
    }

    /// A table with new values for the part.
    pub(crate) fn put(self, input: usize, values: Wire<'f, 'a>) -> Wire<'f, 'a> {
        self.round.map_or(values, |[_, rows]| self.form.node(PUT_ROWS, [self.form.input(input), rows, values]))
    }
}
