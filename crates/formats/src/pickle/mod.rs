//! Reads NumPy arrays out of a pickle, of any protocol, from Python 2 or 3.
//!
//! Nothing is ever called. The few names that arrays and plain data need are understood, and any other is an error.

mod heap;
mod input;
mod machine;
mod opcode;

use demitasse_tensor::Tensor;

use self::heap::Object;
use crate::error::Outcome;

const DAMAGED: &str = "the pickle is damaged or cut off";

/// This error has no size, so boxing it needs no memory either.
#[derive(Debug, thiserror::Error)]
#[error("there is no memory to read it")]
struct NoMemory;

/// Whether these are the first bytes of a pickled dictionary. Protocols 0 and 1 have no header.
pub(crate) fn is_pickle(head: &[u8]) -> bool {
    use opcode::{BINPUT, DICT, EMPTY_DICT, GLOBAL, MARK, PROTO, PUT};
    match head {
        [PROTO, 2..=5, ..] | [MARK, DICT, PUT, ..] | [EMPTY_DICT, BINPUT, 0 | 1, ..] => true,
        [GLOBAL, name @ ..] => name.starts_with(b"collections\n") || name.starts_with(b"collections\r\n"),
        _ => false,
    }
}

/// The arrays of numbers in a pickled dictionary, or in the dictionary that it holds under `blobs`.
pub(crate) fn arrays(bytes: &[u8]) -> Outcome<Vec<(String, Tensor)>> {
    let (heap, top) = machine::run(bytes)?;
    let mut entries = heap.entries(top)?;
    if let Some(&(_, blobs)) = entries.iter().find(|(name, _)| *name == b"blobs")
        && matches!(heap.get(blobs), Object::Dictionary(_))
    {
        entries = heap.entries(blobs)?;
    }
    collect(entries.into_iter().filter_map(|(name, id)| match heap.get(id) {
        Object::Array(tensor) => Some((String::from_utf8_lossy(name).into(), tensor.clone())),
        _ => None,
    }))
}

/// Adds items to a list whose length the file decides. Running out of memory is an error, not an abort.
fn extend<T>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) -> Outcome<()> {
    for item in items {
        list.try_reserve(1).or(Err(NoMemory))?;
        list.push(item);
    }
    Ok(())
}

/// [`extend`], into a new list.
fn collect<T>(items: impl IntoIterator<Item = T>) -> Outcome<Vec<T>> {
    let mut list = Vec::new();
    extend(&mut list, items)?;
    Ok(list)
}
