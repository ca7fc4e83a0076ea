//! [`super::update`] for a GPU: a rule on wires, applied to whole tables or to the rows that a sparse gradient names.

use demitasse_runtime::Result;
use demitasse_runtime::device::PUT_ROWS;
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_tensor::DType;

/// An input with one element, as a scalar.
pub(crate) fn scalar<'f, 'a>(form: &'f Form<'a>, input: usize) -> Wire<'f, 'a> {
    form.input(input).reshape([])
}

/// The part of a parameter that a gradient covers.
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
    pub(crate) fn new(form: &'f Form<'a>, parameter: usize, indices: Option<usize>) -> Self {
        let round = indices.map(|input| {
            let indices = form.input(input).reshape([-1]).cast(DType::I64);
            let positions = indices.apply("Rounds");
            [positions, indices.combine("Gather", positions)]
        });
        Self { form, parameter, round }
    }

    /// An input that is laid out as the gradient is.
    pub(crate) fn gradient(self, input: usize) -> Result<Wire<'f, 'a>> {
        let Some([positions, _]) = self.round else { return self.form.input(input).shaped_as(self.parameter) };
        let sizes = self.form.dims(self.parameter)?.iter().skip(1).map(|&size| Ok(self.form.size(size)? as i64));
        let shape = std::iter::once(Ok(-1)).chain(sizes).collect::<Result<Vec<_>>>()?;
        Ok(self.form.input(input).reshape_to(self.form.integers(shape)).combine("Gather", positions))
    }

    pub(crate) fn table(self, input: usize) -> Wire<'f, 'a> {
        self.round.map_or(self.form.input(input), |[_, rows]| self.form.input(input).combine("Gather", rows))
    }

    /// Gives the first outputs the first inputs, with new values for the part.
    pub(crate) fn set<const N: usize>(self, values: [Wire<'f, 'a>; N]) -> Result<()> {
        values.into_iter().enumerate().try_for_each(|(table, values)| self.form.set(table, self.put(table, values)))
    }

    /// Replaces this round's part of an input that has a row for each index.
    pub(crate) fn put_gradient(self, input: usize, values: Wire<'f, 'a>) -> Wire<'f, 'a> {
        self.round
            .map_or(values, |[positions, _]| self.form.node(PUT_ROWS, [self.form.input(input), positions, values]))
    }

    /// A table with new values for the part.
    pub(crate) fn put(self, input: usize, values: Wire<'f, 'a>) -> Wire<'f, 'a> {
        self.round.map_or(values, |[_, rows]| self.form.node(PUT_ROWS, [self.form.input(input), rows, values]))
    }
}
