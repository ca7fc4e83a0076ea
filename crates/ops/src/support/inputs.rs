//! Checks on the types and shapes of an operator's inputs.

use demitasse_runtime::{Call, Inference, Result, fail};
use demitasse_tensor::{DType, Dim, Number};

/// The number of rows of an input, and the number of elements in each.
pub(crate) fn rows_and_width(call: &Call<'_>, input: usize) -> Result<(usize, usize)> {
    match call.shape(input)? {
        [rows, rest @ ..] => Ok((*rows, rest.iter().product())),
        [] => fail!("{:?} is a scalar, but a tensor with rows is wanted", call.name(input)),
    }
}

/// Fails unless an input has this many elements, in any shape.
pub(crate) fn expect_count(call: &Call<'_>, input: usize, wanted: usize) -> Result<()> {
    if call.shape(input)?.iter().product::<usize>() == wanted {
        Ok(())
    } else {
        fail!("{:?} is {}, but {wanted} elements are wanted", call.name(input), call.describe(input))
    }
}

/// The rows and columns of an input that must be a matrix.
pub(crate) fn matrix(call: &Call<'_>, input: usize) -> Result<[usize; 2]> {
    match *call.shape(input)? {
        [rows, columns] => Ok([rows, columns]),
        _ => fail!("{:?} is {}, but a matrix is wanted", call.name(input), call.describe(input)),
    }
}

/// Fails unless an input has one dimension.
pub(crate) fn expect_vector(call: &Call<'_>, input: usize) -> Result<()> {
    match call.shape(input)? {
        [_] => Ok(()),
        _ => fail!("{:?} is {}, but a vector is wanted", call.name(input), call.describe(input)),
    }
}

/// Fails unless an input has this type.
pub(crate) fn expect_dtype(call: &Call<'_>, input: usize, wanted: DType) -> Result<()> {
    if call.dtype(input)? == wanted { Ok(()) } else { Err(call.wrong_dtype(input, &[wanted])) }
}

/// The number of rows of an input, as far as it is known.
pub(crate) fn rows_of(facts: &Inference<'_>, input: usize) -> Result<Dim> {
    Ok(facts.dims(input)?.first().copied().unwrap_or(Dim::UNKNOWN))
}

/// The values of all inputs, or their magnitudes.
pub(crate) fn all_values<T: Number>(call: &Call<'_>, magnitudes: bool) -> Result<Vec<T>> {
    let mut values = Vec::new();
    (0..call.input_count()).try_for_each(|input| call.input::<T>(input).map(|x| values.extend_from_slice(&x)))?;
    let negative = values.iter_mut().filter(|value| magnitudes && **value < T::default());
    negative.for_each(|value| *value = T::default().minus(*value));
    Ok(values)
}

/// The one integer in a list, which is `what`.
pub(crate) fn single_integer(values: &[i64], what: &str) -> Result<i64> {
    match values {
        &[value] => Ok(value),
        _ => fail!("{what} has {} elements, but one is wanted", values.len()),
    }
}
