//! Vectors whose length comes from the input. `vec!` and `collect` would abort the process when memory runs out.

use crate::{Result, TensorError};

/// `length` copies of a value.
pub fn filled_vec<T: Clone>(length: usize, value: T) -> Result<Vec<T>> {
    let mut values = reserved(length)?;
    values.resize(length, value);
    Ok(values)
}

/// The items of an iterator.
pub fn collect_vec<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut values = reserved(items.len())?;
    values.extend(items);
    Ok(values)
}

fn reserved<T>(length: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(length).map_err(|_| TensorError::NoMemory(length))?;
    Ok(values)
}
